"""The one reduction kernel, and the passes that it is launched in."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace
from functools import cache
from typing import Any, NamedTuple

from rooftile.ir.types import DType
from rooftile.language import api as rt
from rooftile.ops._arguments import device_for, scratch
from rooftile.ops._exponents import any_of, is_finite
from rooftile.ops._spread import Spread, spreads
from rooftile.ops._walk import Merge, State, Walk, ravel, walk


class Reducer(NamedTuple):
    """A tuple, so that a launch looks inside it for changes to what a user's function reads.

    A total may have a side, such as its position or its exponent, which passes hand on with it.
    """

    dtype: DType  # of the total
    identity: Any
    method: Callable[..., Any]  # gives a total and its side for each of a list of `Share`
    combine: Callable[[Any, Any], Any] | None = None  # for the method
    finish: Callable[..., Any] | None = None  # of the total, its side, the centre and the count
    side: DType | None = None
    spare: bool = False  # whether the side is needed only by a total that is not finite
    along: bool = False  # whether later passes must not take lines side by side


@rt.struct
class Share:
    """What a team reduces: a line of `x`, or a chunk of one."""

    unit: Walk
    x: Any
    sides: Any  # of the elements of `x`, if those are an earlier pass's totals
    centres: Any  # one for each result, or None
    outer: rt.Const[int]  # how many leading axes of `x` are reduced too
    first_pass: rt.Const[bool]
    dtype: rt.Const[Any]

    def values(self, at: Any, mask: Any) -> Any:
        return self.dtype(self.unit.load(self.x, at, mask))

    def centre(self) -> Any:
        return None if self.centres is None else self.unit.get(self.centres)

    def row(self) -> Any:
        """Which of the lines that go into one result this is."""
        return ravel(self.unit.place[: self.outer], self.x.shape)

    def pairs(self, lift: Callable[[Any], State], merge: Merge, identity: Any) -> State:
        """The total and its side. `lift` makes such a pair of an element, and `merge` of two."""
        unit = self.unit
        start = lift(rt.vector(self.dtype(identity), unit.spread.width))
        if not self.first_pass:
            start = start[0], self.sides.dtype(start[1])

        def step(state: State, at: Any, mask: Any) -> State:
            values = unit.or_else(self.values(at, mask), mask, start[0])
            if self.first_pass:
                return merge(state, lift(values))
            sides = unit.or_else(unit.load(self.sides, at, mask), mask, start[1])
            return merge(state, (values, sides))

        return unit.gather(unit.fold(start, step), merge)


@rt.kernel(checked=False)
def reduction(
    x: rt.Tensor,
    sides: rt.Tensor,
    centres: rt.Tensor,
    out: rt.Tensor,
    parts: rt.Tensor,
    count: int,
    first_pass: rt.Const[bool],
    reducer: rt.Const[Reducer],
    spread: rt.Const[Spread],
) -> None:
    """Reduce each line into `out`, or else each chunk into `parts`, with its side in `out`."""
    outer = 0 if parts is None else x.ndim - parts.ndim
    units = [walk(x.shape, spread, parts is not None, nth) for nth in range(spread.lines)]
    shares = [Share(unit, x, sides, centres, outer, first_pass, reducer.dtype) for unit in units]
    for share, (total, side) in zip(shares, reducer.method(shares, reducer), strict=True):
        unit = share.unit
        if parts is None:
            finish = reducer.finish
            unit.put(out, finish(total, side, share.centre(), count) if finish else total)
        else:
            part = share.row() * rt.cdiv(x.shape[-1], spread.span) + unit.chunk
            unit.put(parts[..., part], total)
            if out is not None and (not reducer.spare or any_of(~is_finite(total))):
                unit.put(out[..., part], side)


@cache
def _in_chunks(spread: Spread) -> Spread:
    """Chunks differ in length, so they cannot go side by side."""
    return replace(spread, lines=1, streams=spread.lines) if spread.lines > 1 else spread


def reduce_lines(x: Any, centres: Any, out: Any, reducer: Reducer, spread: Spread) -> None:
    """Reduce every axis of `x` but the `out.ndim` that come before its last.

    Chunks are merged by another pass and never by atomics, so every run rounds alike.
    """
    shape, kept, sides, first = x.shape, out.shape, None, True
    count = shape[-1]
    while len(shape) > len(kept) + 1 or shape[-1] > spread.span:
        rows, chunks = math.prod(shape[: -1 - len(kept)]), spread.chunks(shape[-1])
        spread, count = _in_chunks(spread), count * rows
        parts, beside = scratch(x, (*kept, rows * chunks), reducer.dtype, spread.across), None
        if (side := reducer.side) is not None:
            if side is rt.i64 and side not in device_for(x).properties.dtypes:
                side = rt.i32
            beside = scratch(x, parts.shape, side, spread.across)
        launch = reduction[spread.launch(shape, chunks)]
        launch(x, sides, centres, beside, parts, 0, first, reducer, spread)
        x, shape, sides, first = parts, parts.shape, beside, False
        spread = spreads(x, reducer.along)[0]
    reduction[spread.launch(shape)](x, sides, centres, out, None, count, first, reducer, spread)
