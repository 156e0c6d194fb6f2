"""The one reduction kernel, and the passes that it is launched in."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace
from functools import lru_cache
from typing import Any, NamedTuple

from rooftile.ir.types import DType
from rooftile.language import api as rt
from rooftile.ops._arguments import scratch
from rooftile.ops._spread import Spread, spreads
from rooftile.ops._walk import State, Walk, lanes, ravel, walk


class Reducer(NamedTuple):
    """A tuple, so that a launch looks inside it for changes to what a user's function reads."""

    dtype: DType  # of the running value
    identity: Any
    combine: Callable[[Any, Any], Any] | None = None
    beats: Callable[[Any, Any], Any] | None = None  # in place of `combine`, to find a position
    rounds: bool = False  # whether the order of combining changes the rounding
    term: Callable[[Any, Any], Any] | None = None  # of an element and its line's centre
    finish: Callable[[Any, Any, Any], Any] | None = None  # of the total, the centre and the count


@rt.function
def _position(unit: Walk, x: Any, reducer: Any) -> State:
    """The best value of a team's share, and its first place there."""
    width, identity = unit.spread.width, reducer.dtype(reducer.identity)

    def step(state: State, at: Any, mask: Any) -> State:
        values = reducer.dtype(unit.load(x, at, mask))
        better = reducer.beats(values, state[0])
        if mask is not None and not unit.spread.across:
            better = better & mask
        here = rt.i32(at - unit.start)
        return rt.where(better, values, state[0]), rt.where(better, here, state[1])

    def merge(a: State, b: State) -> State:
        second = reducer.beats(b[0], a[0]) | (~reducer.beats(a[0], b[0]) & (b[1] < a[1]))
        return rt.where(second, b[0], a[0]), rt.where(second, b[1], a[1])

    best, place = unit.fold((rt.vector(identity, width), rt.vector(rt.i32(0), width)), step)
    return unit.gather((best, place if unit.spread.across else place + lanes(width)), merge)


def _term(unit: Walk, centre: Any, x: Any, reducer: Any) -> Callable[[Any, Any], Any]:
    def term(at: Any, mask: Any) -> Any:
        values = reducer.dtype(unit.load(x, at, mask))
        return reducer.term(values, centre) if reducer.term else values

    return term


@rt.kernel(checked=False)
def reduction(
    x: rt.Tensor,
    side: rt.Tensor,
    out: rt.Tensor,
    parts: rt.Tensor,
    count: int,
    reducer: rt.Const[Reducer],
    spread: rt.Const[Spread],
) -> None:
    """Reduce each line of `x` into `out`, or else each chunk of a line into `parts`.

    `side` is each line's centre, or the position of each element of `x`, or None. A search for a
    position writes those of the parts to `out`.
    """
    unit = walk(x.shape, spread, split=parts is not None)
    if parts is not None:
        outer = ravel(unit.place[: x.ndim - parts.ndim], x.shape)
        part = outer * rt.cdiv(x.shape[-1], spread.span) + unit.chunk
    if reducer.beats:
        total, place = _position(unit, x, reducer)
        if side is None:
            result = out.dtype(place) + unit.start + (0 if parts is None else outer * x.shape[-1])
        else:
            result = side[(*unit.place, unit.start + place)]
        unit.put(out if parts is None else out[..., part], result)
    else:
        walks = [unit, *[walk(x.shape, spread, nth=nth) for nth in range(1, spread.lines)]]
        centres = [None if side is None else own.get(side) for own in walks]
        terms = [_term(*pair, x, reducer) for pair in zip(walks, centres, strict=True)]
        identity = reducer.dtype(reducer.identity)
        totals = unit.totals(terms, reducer.combine, identity, reducer.rounds)
        for own, total, centre in zip(walks, totals, centres, strict=True):
            if parts is None:
                own.put(out, reducer.finish(total, centre, count) if reducer.finish else total)
    if parts is not None:
        unit.put(parts[..., part], total)


@lru_cache(maxsize=256)
def _of_parts(reducer: Reducer) -> Reducer:
    return reducer._replace(term=None)


def reduce_chunks(
    x: Any, side: Any, kept: tuple[int, ...], reducer: Reducer, spread: Spread, index: Any = None
) -> tuple[Any, Any]:
    """The value of each chunk, and with an `index` type its position, as lines of new arrays."""
    chunks = spread.chunks(x.shape[-1])
    if spread.lines > 1:  # chunks differ in length, so they cannot go side by side
        spread = replace(spread, lines=1, streams=spread.lines)
    shape = (*kept, math.prod(x.shape[: -1 - len(kept)]) * chunks)
    parts = scratch(x, shape, reducer.dtype, spread.across)
    places = None if index is None else scratch(x, shape, index, spread.across)
    reduction[spread.launch(x.shape, chunks)](x, side, places, parts, 0, reducer, spread)
    return parts, places


def reduce_lines(x: Any, centre: Any, out: Any, reducer: Reducer, spread: Spread) -> None:
    """Reduce every axis of `x` but the `out.ndim` that come before its last.

    Chunks are merged by another pass and never by atomics, so every run rounds alike.
    """
    shape, kept, side = x.shape, out.shape, centre
    count = shape[-1]
    while len(shape) > len(kept) + 1 or shape[-1] > spread.span:
        count *= math.prod(shape[: -1 - len(kept)])
        index = out.dtype if reducer.beats else None
        x, places = reduce_chunks(x, side, kept, reducer, spread, index)
        shape, side = x.shape, places if reducer.beats else centre
        reducer, spread = _of_parts(reducer), spreads(x, along=bool(reducer.beats))[0]
    reduction[spread.launch(shape)](x, side, out, None, count, reducer, spread)
