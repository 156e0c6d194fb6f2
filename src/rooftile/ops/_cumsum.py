"""Running sums. A long line is cut into chunks, each of which starts from the sum before it.

Every sum here is `before + within`, where `before` is the very float that the part before ended
on. Rounding keeps order, so a sum of non-negative numbers cannot fall, and none moves at a zero.

A float sum has a spare: the same sum times `SHRINK`, which stands in once the plain one overflows.
"""

from __future__ import annotations

import operator
from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from typing import Any

from rooftile.language import api as rt
from rooftile.ops._arguments import NUMBERS, Call, computed_in, listed, scratch, streaming
from rooftile.ops._lines import axes as _axes
from rooftile.ops._lines.exponents import SHRINK, is_finite, may_have_overflowed, mended, shrunk
from rooftile.ops._lines.spread import Spread, configs, spreads
from rooftile.ops._lines.walk import State, Walk, lanes, walk
from rooftile.ops._reductions import summed_type
from rooftile.ops._reductions.reducers import require_32_bits
from rooftile.tune import autotune

Ends = tuple[Any, ...]  # an array of sums along its last axis, and for floats one of their spares

_WIDEST = 8  # a vector's own scan takes log2(width) adds for each element
_GROUP = 128  # chunks, or groups of them, whose totals one unit adds in order


def _scan_lanes(v: Any) -> Any:
    """The upper half of each run adds the last of the lower half, in ever longer runs."""
    for level in range(len(v).bit_length() - 1):
        half, zero = 1 << level, v.dtype(0)
        v = v + rt.vector([v[(i & -half) - 1] if i & half else zero for i in range(len(v))])
    return v


def _scan_plane(v: Any) -> Any:
    v = _scan_lanes(v)
    for level in range(rt.plane_dim().bit_length() - 1):
        half = 1 << level
        lower = rt.plane_shuffle(v[-1], rt.lane() & -2 * half | half - 1)
        v = v + rt.where(rt.lane() & half != 0, lower, 0)
    return v


def _after(starts: Sequence[Any], sums: Any) -> Any:
    for start in starts:
        sums = start + sums
    return sums


def _write(unit: Walk, out: Any, at: Any, sums: Any, values: Any, mask: Any) -> None:
    if out is None:
        return
    if out.dtype in (rt.i32, rt.u32):  # the first sum to wrap does so in its own step
        before = sums - values
        require_32_bits(rt.where(values < 0, sums < before, sums >= before), "cumsum")
    unit.store(out, at, sums, mask)


def _advance(unit: Walk, carry: Any, values: Any) -> State:
    """One unit's running sums over a vector, and the carry after it, in every lane."""
    if unit.spread.across:
        return (carry + values,) * 2
    within = _scan_lanes(values)
    return carry + within, carry + rt.vector(within[-1], len(within))


@rt.function
def _scan_by_unit(unit: Walk, x: Any, out: Any, starts: Any, spare_starts: Any, zero: Any) -> None:
    def step(state: State, at: Any, mask: Any) -> State:
        carry, spare = state
        values = zero.dtype(unit.load(x, at, mask))
        sums, after = _advance(unit, carry, values)
        sums = _after(starts, sums)
        if zero.dtype.is_float and may_have_overflowed(sums):
            spares, spare = _advance(unit, shrunk(carry, spare), values * SHRINK)
            sums = mended(sums, _after(spare_starts, spares))
        _write(unit, out, at, sums, values, mask)
        return after, spare

    unit.fold((rt.vector(zero, unit.spread.width),) * 2, step)


@rt.function
def _total_by_unit(unit: Walk, x: Any, zero: Any) -> State:
    def total(factor: float) -> Any:
        def step(state: State, at: Any, mask: Any) -> State:
            return _advance(unit, state[0], zero.dtype(unit.load(x, at, mask)) * factor)[1:]

        (carry,) = unit.fold((rt.vector(zero, unit.spread.width),), step)
        return carry if unit.spread.across else carry[0]

    plain = total(1)
    return plain, total(SHRINK) if may_have_overflowed(plain) else plain


@rt.function
def _add_planes(totals: Any, carry: Any, within: Any) -> State:
    before = total = totals.dtype(0)
    for plane in range(len(totals)):
        before = rt.where(plane == rt.plane_pos(), total, before)
        total += totals[plane]
    return carry + (before + within), carry + total


@rt.function
def _scan_by_cube(unit: Walk, x: Any, out: Any, starts: Any, spare_starts: Any, zero: Any) -> State:
    width, floats, carry, spare = unit.spread.width, zero.dtype.is_float, zero, zero
    totals, spare_totals = rt.shared((2, rt.cube_dim() // rt.plane_dim()), zero.dtype)
    for first in range(unit.start, unit.stop, rt.cube_dim() * width):
        at = first + unit.member * width
        mask = lanes(width) < rt.i32(unit.stop - at)
        values = zero.dtype(unit.load(x, at, mask))
        within = spare_within = _scan_plane(values)
        if floats and rt.plane_any(not is_finite(within).all()):
            spare_within = _scan_plane(values * SHRINK)
        if rt.lane() == rt.plane_dim() - 1:
            totals[rt.plane_pos()] = within[-1]
            if floats:
                spare_totals[rt.plane_pos()] = shrunk(within[-1], spare_within[-1])
        rt.sync_cube()
        sums, after = _add_planes(totals, carry, within)
        sums = _after(starts, sums)
        if floats and not (is_finite(sums).all() and is_finite(after)):
            smaller = shrunk(carry, spare), shrunk(within, spare_within)
            spares, spare = _add_planes(spare_totals, *smaller)
            sums = mended(sums, _after(spare_starts, spares))
        rt.sync_cube()
        _write(unit, out, at, sums, values, mask)
        carry = after
    return carry, spare


@rt.function
def _start(unit: Walk, ends: Any, index: Any) -> Any:
    """The sum of what comes before the part `index` in its group."""
    start = unit.for_each_line(ends.dtype(0))
    if index % _GROUP:
        start = unit.get(ends[..., index - 1])
    return start


@rt.kernel(checked=False)
def scan_lines(
    x: rt.Tensor, levels: tuple[Ends, ...], out: rt.Tensor, spread: rt.Const[Spread]
) -> None:
    """`levels` are the running sums of chunks within their groups, then of groups, and so on."""
    unit = walk(x.shape, spread, split=bool(levels))
    starts, spare_starts = (
        [_start(unit, ends[which], unit.chunk // _GROUP**n) for n, ends in enumerate(levels)]
        for which in (0, -1)
    )
    scan = _scan_by_unit if spread.team == 1 else _scan_by_cube
    scan(unit, x, out, starts, spare_starts, computed_in(out.dtype)(0))


@rt.kernel(checked=False)
def total_chunks(x: rt.Tensor, ends: Ends, spread: rt.Const[Spread]) -> None:
    """Floats must be added just as `scan_lines` adds them."""
    unit, dtype = walk(x.shape, spread, split=True), ends[0].dtype
    if dtype.is_float:
        if spread.team == 1:
            total, spare = _total_by_unit(unit, x, dtype(0))
        else:
            total, spare = _scan_by_cube(unit, x, None, (), (), dtype(0))
        unit.put(ends[1][..., unit.chunk], shrunk(total, spare))
    else:
        total = unit.total(lambda *at: dtype(unit.load(x, *at)), operator.add, dtype(0), False)
    unit.put(ends[0][..., unit.chunk], total)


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


@cache
def _for_scanning(spread: Spread) -> Spread:
    """A team that scans is a whole cube, since its units wait for each other at every step."""
    if spread.across:
        return spread
    units = spread.team if spread.team > 1 else spread.units
    return replace(spread, units=units, width=min(spread.width, _WIDEST))


def _configs(x: Any) -> list[dict[str, Any]]:
    return configs(list(map(_for_scanning, spreads(x))))


def _levels(x: Any, out: Any, spread: Spread, count: int) -> tuple[Ends, ...]:
    dtype, lines = computed_in(out.dtype), x.shape[:-1]

    def new_ends(length: int) -> Ends:
        shape = (*lines, length)
        return tuple([scratch(x, shape, dtype, spread.across) for _ in range(1 + dtype.is_float)])

    levels, ends = [], new_ends(count)
    total_chunks[spread.launch(x.shape, count)](x, ends, spread)
    while ends:
        levels.append(ends)
        count = rt.cdiv(count, _GROUP)
        ends = new_ends(count) if count > 1 else ()
        scan_groups.over((count, *lines))(levels[-1], ends)
    return tuple(levels)


@autotune(
    configs=_configs, work=lambda x, out: streaming(1, x, out), name="ops.cumsum", writes=("out",)
)
def tuned_cumsum(x: Any, out: Any, *, spread: Spread) -> None:
    chunks = spread.chunks(x.shape[-1])
    levels = _levels(x, out, spread, chunks) if chunks > 1 else ()
    scan_lines[spread.launch(x.shape, chunks)](x, levels, out, spread)


@listed
def cumsum(x: Any, axis: int, *, out: Any = None) -> Any:
    """The running sum along `axis`. Ints and bools are summed in 64 bits."""
    call = Call("cumsum")
    source = call.input("x", x, NUMBERS)
    axis = call.axis(axis, len(source.shape))
    result, target = call.output(out, source.shape, summed_type(call, source.dtype), in_place="x")
    if 0 not in source.shape:
        shape, strides, out_strides = _axes.lines(
            source.shape, axis, source.strides, target.strides
        )
        tuned_cumsum(call.view(source, shape, strides), call.view(target, shape, out_strides))
    return result
