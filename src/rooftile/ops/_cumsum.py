"""Running sums. A long line is cut into chunks, each of which starts from the sum before it."""

from __future__ import annotations

from dataclasses import replace
from functools import cache
from typing import Any

from rooftile.language import api as rt
from rooftile.ops import _axes
from rooftile.ops._arguments import NUMBERS, Call
from rooftile.ops._reduction_kernel import reduce_chunks
from rooftile.ops._reductions import reducer_for, summed_type
from rooftile.ops._spread import Spread, computed_in, configs, spreads, streaming
from rooftile.ops._walk import State, Walk, lanes, walk
from rooftile.tune import autotune

_WIDEST = 8  # a vector's own scan takes log2(width) adds for each element


def _scan_lanes(v: Any) -> Any:
    for level in range(len(v).bit_length() - 1):
        v = v + rt.vector([*[v.dtype(0)] * (1 << level), *v[: -(1 << level)]])
    return v


@rt.function
def _scan_cube(value: Any) -> tuple[Any, Any]:
    """The sum over the units before this one, and over all of them."""
    planes = rt.cdiv(rt.cube_dim(), rt.plane_dim())
    before, total = rt.plane_exclusive_sum(value), rt.plane_sum(value)
    if planes > 1:
        totals = rt.shared(planes, value.dtype)
        if rt.lane() == 0:
            totals[rt.plane_pos()] = total
        rt.sync_cube()
        total = value.dtype(0)
        for plane in range(planes):
            before += rt.where(plane < rt.plane_pos(), totals[plane], 0)
            total += totals[plane]
        rt.sync_cube()
    return before, total


@rt.function
def _scan_by_unit(unit: Walk, x: Any, out: Any, carry: Any) -> None:
    def step(state: State, at: Any, mask: Any) -> State:
        values = carry.dtype(unit.load(x, at, mask))
        sums = state[0] + (values if unit.spread.across else _scan_lanes(values))
        unit.store(out, at, sums, mask)
        return (sums if unit.spread.across else sums[-1],)

    unit.fold((carry,), step)


@rt.function
def _scan_by_cube(unit: Walk, x: Any, out: Any, carry: Any) -> None:
    width = unit.spread.width
    for first in range(unit.start, unit.stop, rt.cube_dim() * width):
        at = first + unit.member * width
        mask = lanes(width) < rt.i32(unit.stop - at)
        sums = _scan_lanes(carry.dtype(unit.load(x, at, mask)))
        before, total = _scan_cube(sums[-1])
        unit.store(out, at, sums + (carry + before), mask)
        carry += total


@rt.kernel(checked=False)
def scan_lines(x: rt.Tensor, ends: rt.Tensor, out: rt.Tensor, spread: rt.Const[Spread]) -> None:
    """`ends` is the running sum at the end of each chunk, or None for lines of one chunk."""
    unit, zero = walk(x.shape, spread, split=ends is not None), computed_in(out.dtype)(0)
    carry = rt.vector(zero, spread.width) if spread.across else zero
    if ends is not None and unit.chunk > 0:
        carry = unit.get(ends[..., unit.chunk - 1])
    (_scan_by_unit if spread.team == 1 else _scan_by_cube)(unit, x, out, carry)


@cache
def _for_scanning(spread: Spread) -> Spread:
    """A team that scans is a whole cube, since its units wait for each other at every step."""
    if spread.across:
        return spread
    units = spread.team if spread.team > 1 else spread.units
    return replace(spread, units=units, width=min(spread.width, _WIDEST))


def _configs(x: Any) -> list[dict[str, Any]]:
    return configs(list(map(_for_scanning, spreads(x))))


def _scan(x: Any, out: Any, spread: Spread) -> None:
    chunks, ends = spread.chunks(x.shape[-1]), None
    if chunks > 1:
        adding = reducer_for("sum", x.dtype, out.dtype)
        ends, _ = reduce_chunks(x, None, x.shape[:-1], adding, spread)
        _scan(ends, ends, _for_scanning(spreads(ends)[0]))
    scan_lines[spread.launch(x.shape, chunks)](x, ends, out, spread)


@autotune(configs=_configs, work=lambda x, out: streaming(1, x, out), _writes=("out",))
def tuned_cumsum(x: Any, out: Any, *, spread: Spread) -> None:
    _scan(x, out, spread)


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
