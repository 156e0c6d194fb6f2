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
from rooftile.ops._lines.exponents import may_have_overflowed
from rooftile.ops._lines.spread import Spread, spreads
from rooftile.ops._lines.walk import Merge, State, Walk, ravel, walk


def _the_total(total: Any, side: Any, centre: Any, count: Any) -> Any:
    return total


class Reducer(NamedTuple):
    """A tuple, so that a launch looks inside it for changes to what a user's function reads.

    A total may have a side, such as its position or its exponent, which passes hand on with it.
    """

    dtype: DType  # of the total
    identity: Any
    method: Callable[..., Any]  # gives a total and its side for each of a list of `Share`
    rule: Any = None  # what the method needs to know, such as how two numbers combine
    finish: Callable[..., Any] = _the_total  # of the total, its side, the centre and the count
    side: DType | None = None
    widens: bool = False  # whether later passes want a side of 64 bits, where the device has that
    spare: bool = False  # whether the side is needed only by a total that is not finite
    centre: Reducer | None = None  # finds a number for each result, for the method to measure from
    along: bool = False  # whether later passes must not take lines side by side


@rt.struct
class Share:
    """What a team reduces: a line of `x`, or a chunk of one."""

    unit: Walk
    x: Any
    sides: Any  # of the elements of `x`, if those are an earlier pass's totals
    centre: Any
    outer: rt.Const[int]  # how many leading axes of `x` are reduced too
    first_pass: rt.Const[bool]
    in_chunks: rt.Const[bool]  # whether another pass follows
    dtype: rt.Const[Any]

    def values(self, at: Any, mask: Any) -> Any:
        return self.dtype(self.unit.load(self.x, at, mask))

    def row(self) -> Any:
        """Which of the lines that go into one result this is."""
        return ravel(self.unit.place[: self.outer], self.x.shape)

    def pairs(self, lift: Callable[[Any], State], merge: Merge, identity: Any) -> State:
        """The total and its side. `lift` makes such a pair of an element, and `merge` of two."""
        unit = self.unit
        start = lift(rt.vector(self.dtype(identity), unit.spread.width))

        def step(state: State, at: Any, mask: Any) -> State:
            values = unit.or_else(self.values(at, mask), mask, start[0])
            if self.sides is None:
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
    """Reduce each line into `out`, or else each chunk into `parts`, with its side in `out`.

    `count` is how many elements go into each result.
    """
    outer = 0 if parts is None else x.ndim - parts.ndim
    in_chunks = parts is not None
    units = [walk(x.shape, spread, in_chunks, nth) for nth in range(spread.lines)]
    shares = [
        Share(unit, x, sides, None, outer, first_pass, in_chunks, reducer.dtype) for unit in units
    ]
    if centres is not None:
        shares = [replace(share, centre=share.unit.get(centres)) for share in shares]
    elif reducer.centre:
        found = zip(shares, reducer.centre.method(shares, reducer.centre), strict=True)
        shares = [replace(s, centre=reducer.centre.finish(*pair, None, count)) for s, pair in found]
    for share, (total, side) in zip(shares, reducer.method(shares, reducer), strict=True):
        unit = share.unit
        if parts is None:
            unit.put(out, reducer.finish(total, side, share.centre, count))
        else:
            part = share.row() * rt.cdiv(x.shape[-1], spread.span) + unit.chunk
            unit.put(parts[..., part], total)
            if out is not None and (not reducer.spare or may_have_overflowed(total)):
                unit.put(out[..., part], side)


@cache
def _in_chunks(spread: Spread) -> Spread:
    """Chunks differ in length, so they cannot go side by side."""
    return replace(spread, lines=1, streams=spread.lines)


def reduce_lines(x: Any, out: Any, reducer: Reducer, spread: Spread) -> None:
    """Reduce every axis of `x` but the `out.ndim` that come before its last.

    Chunks are merged by another pass and never by atomics, so every run rounds alike.
    """
    shape, kept = x.shape, out.shape
    sides, centres, count, first = None, None, shape[-1], True
    while len(shape) > len(kept) + 1 or shape[-1] > spread.span:
        if reducer.centre and centres is None:  # a team that has a whole line finds it by itself
            centres = scratch(x, kept, reducer.dtype)
            reduce_lines(x, centres, reducer.centre, spread)
        rows, chunks = math.prod(shape[: -1 - len(kept)]), spread.chunks(shape[-1])
        parts, beside = scratch(x, (*kept, rows * chunks), reducer.dtype, spread.across), None
        if side := reducer.side:
            if reducer.widens and not first and rt.i64 in device_for(x).properties.dtypes:
                side = rt.i64
            beside = scratch(x, parts.shape, side, spread.across)
        if spread.lines > 1:
            spread = _in_chunks(spread)
        launch = reduction[spread.launch(shape, chunks)]
        launch(x, sides, centres, beside, parts, count, first, reducer, spread)
        count, first = count * rows, False
        x, shape, sides, spread = parts, parts.shape, beside, spreads(parts, reducer.along)[0]
    reduction[spread.launch(shape)](x, sides, centres, out, None, count, first, reducer, spread)
