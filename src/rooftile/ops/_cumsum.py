"""Running sums. A long line is cut into chunks, each of which starts from the sum before it.

Every sum here is `before + within`, where `before` is the very float that the part before ended
on. Rounding keeps order, so a sum of non-negative numbers cannot fall, and none moves at a zero.

A float sum has a spare: the same sum times `SHRINK`, which stands in once the plain one overflows.
"""

from __future__ import annotations

from typing import Any

import rooftile as rt
from rooftile import tile
from rooftile.ops import _axes
from rooftile.ops._arguments import (
    NUMBERS,
    Call,
    computed_in,
    device_for,
    listed,
    scratch,
    streaming,
)
from rooftile.ops._exponents import SHRINK, is_finite, mended, shrunk
from rooftile.ops._reductions import summed_type
from rooftile.ops._tiling import (
    Config,
    any_of,
    batch_of,
    configs,
    lines,
    partitioning,
    require_32_bits,
    side_by_side,
    store,
)
from rooftile.tile import Partitioning, Region, Tile, View

Ends = tuple[Any, ...]  # an array of sums along its last axis, and for floats one of their spares

_GROUP = 128  # chunks, or groups of them, whose totals one unit adds in order


def _by_line(ends: Any, cube: Region, index: Any) -> View:
    return tile.view(ends[batch_of(ends, cube)][:, index], "m").at(cube)


def _starts(levels: tuple[Ends, ...], which: int, cube: Region, chunk: Any) -> list[Tile]:
    """The sum of what comes before a chunk in its group, before that group, and so on."""
    places = [(ends[which], chunk // _GROUP**depth) for depth, ends in enumerate(levels)]
    return [_by_line(ends, cube, at - 1).load(mask=at % _GROUP > 0) for ends, at in places]


def _advance(carry: Tile, values: Tile, starts: list[Tile]) -> tuple[Tile, Tile]:
    """The running sums over one step, and the carry after it."""
    within = values.cumsum("n", partial=True)
    sums = carry + within
    for start in starts:
        sums = start + sums
    return sums, carry + within[:, -1]


@rt.kernel(checked=False)
def scan_lines(
    p: Partitioning, x: rt.Tensor, levels: tuple[Ends, ...], out: rt.Tensor, totals: Ends
) -> None:
    """Write the running sums to `out`, or with None only each chunk's `totals`.

    `levels` are the running sums of chunks within their groups, then of groups, and so on.
    """
    dtype = computed_in((totals[0] if out is None else out).dtype)
    for cube in p:
        chunk = cube.origin("n") // cube.shape("n")["n"]
        carry = spare = tile.full(0, dtype, **cube.shape("m"))
        before = _starts(levels, 0, cube, chunk)
        for step in cube if p.walks() else (cube,):
            values = lines(x, step).load(fill=0).astype(dtype)
            sums, after = _advance(carry, values, before)
            if dtype.is_float and any_of(~is_finite(after if out is None else sums)):
                smaller = lines(x, step).load(fill=0).astype(dtype) * SHRINK
                spares, spare = _advance(
                    shrunk(carry, spare), smaller, _starts(levels, -1, cube, chunk)
                )
                sums = mended(sums, spares)
            carry = after
            if out is not None:
                if dtype in (rt.i32, rt.u32):  # the first sum to wrap does so in its own step
                    last = sums - values
                    require_32_bits(rt.where(values < 0, sums < last, sums >= last), "cumsum")
                store(out, step, sums)
        if out is None:
            _by_line(totals[0], cube, chunk).store(carry, combine="separate")
            if dtype.is_float:
                _by_line(totals[1], cube, chunk).store(shrunk(carry, spare), combine="separate")


@rt.kernel(checked=False)
def scan_groups(ends: Ends, above: Ends) -> None:
    """Turn the totals of each group into running sums, and put the last `above`, if that exists."""
    group, *line = rt.position()
    for which, sums in enumerate(ends):
        total = sums.dtype(0)
        for at in range(group * _GROUP, min((group + 1) * _GROUP, sums.shape[-1])):
            total += sums[(*line, at)]
            sums[(*line, at)] = total
        if above:
            above[which][(*line, group)] = total


def configs_for(x: Any) -> list[Config]:
    found = configs(x, along=[(1, 32)], across=[(32, 2)], per_unit=8, longest_short=16)
    chunk = 65536 if device_for(x).properties.serial_units else 4096  # elements for each plane
    return [c | {"steps": max(chunk * c["planes"] // (c["m"] * c["n"]), 1)} for c in found]


@rt.autotune(
    configs_for,
    work=lambda x, out: streaming(1, x, out),
    name="ops.cumsum",
    writes=("out",),
    ranked=True,
)
def tuned_cumsum(x: Any, out: Any, *, m: int, n: int, planes: int, steps: int) -> None:
    dtype, scan = computed_in(out.dtype), scan_lines[partitioning(x, m, n, planes, steps)]

    def new_ends(count: int) -> Ends:
        shape, arrays = (*x.shape[:-1], count), (1 + dtype.is_float) * (count > 1)
        return tuple([scratch(x, shape, dtype, side_by_side(x)) for _ in range(arrays)])

    levels, count = [], rt.cdiv(x.shape[-1], n * steps)
    if ends := new_ends(count):
        scan(x, (), None, ends)
    while ends:
        levels.append(ends)
        ends = new_ends(count := rt.cdiv(count, _GROUP))
        scan_groups.over((count, *x.shape[:-1]))(levels[-1], ends)
    scan(x, tuple(levels), out, ())


@listed
def cumsum(x: Any, axis: int, *, out: Any = None) -> Any:
    """The running sum along `axis`. Ints and bools are summed in 64 bits."""
    call = Call("cumsum")
    source = call.input("x", x, NUMBERS)
    axis = call.axis(axis, len(source.shape))
    result, target = call.output(out, source.shape, summed_type(call, source.dtype), in_place="x")
    if 0 not in source.shape:
        tuned_cumsum(*_axes.as_lines(call, axis, source, target))
    return result
