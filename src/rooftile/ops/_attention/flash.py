"""Attention for many queries: a softmax that is kept up to date as blocks of keys go by.

A unit holds a strip of queries (`m`), and all its vectors run along them. So both products
broadcast single elements of the staged keys (`n`, `d`) and values (`n`, `e`), and a query's maximum
and total never cross a vector.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

from rooftile import tile
from rooftile.language import api as rt
from rooftile.language.flow.loops import Range
from rooftile.ops._arguments import computed_in
from rooftile.ops._attention import overflow, scores
from rooftile.ops._attention.scores import HIDDEN
from rooftile.tile import Region, Tile, View
from rooftile.tile.kernel.long_sums import carry
from rooftile.tile.kernel.lowering import lanes
from rooftile.tile.kernel.regions import cut_box
from rooftile.tile.kernel.vectors import multiply_add, pieces, tabulate, vectors_of

_UNROLL = 4
_PEAK, _TOTAL, _FACTOR = range(3)
_STEPS_IN_A_RUN = 32
_FEATURES_IN_A_RUN = 256


@dataclass(frozen=True, eq=False)
class _Rows:
    """Local memory with an element for each query of a strip in every row."""

    memory: rt.Tensor

    def load(self, at: Any, first: Any = 0, **shape: int) -> Any:
        """One row, or with an axis and its size, several. With `m`, only that many queries."""
        shape.setdefault("m", self.memory.shape[1])

        def piece(place: dict[str, int], width: int) -> Any:
            index = self._index(at, first, place)
            return self.memory.load(index, width) if width else self.memory[index]

        return tabulate(shape, piece)

    def store(self, at: Any, rows: Tile, first: Any = 0) -> None:
        for (place, width), vector in zip(pieces(rows._sizes), vectors_of(rows), strict=True):
            if width:
                self.memory.store(self._index(at, first, place), vector)
            else:
                self.memory[self._index(at, first, place)] = vector

    @staticmethod
    def _index(at: Any, first: Any, place: dict[str, int]) -> tuple[Any, Any]:
        return at + (sum(place.values()) - place["m"]), first + place["m"]


@dataclass(frozen=True, eq=False)
class _Strip:
    """A strip of queries at one step of keys."""

    region: Region
    count: Any  # of the step's keys that some query of the strip may see
    rows: int  # of a register tile
    queries: _Rows  # by `d`, and already scaled
    sums: _Rows  # by `e`: the weighted values so far
    running: _Rows  # the greatest score, the weights' total, and what to multiply `sums` by next
    scores: _Rows  # by `n`
    weights: _Rows  # by `n`
    earlier: tuple[_Rows, ...]  # if the keys are many: `sums` and `running` of the runs before

    @property
    def width(self) -> int:
        return self.region._static_size("m")

    def full(self, value: Any, **shape: int) -> Tile:
        return tile.full(value, self.sums.memory.dtype, **shape, m=self.width)


def flash(
    p: Any,
    q: rt.Tensor,
    k: rt.Tensor,
    v: rt.Tensor,
    mask: rt.Tensor,
    out: rt.Tensor,
    scale: float,
    causal: rt.Const[bool],
    rows: rt.Const[int],
    long: rt.Const[bool],
) -> None:
    """With `long`, the sums of each run of steps are carried into totals."""
    dtype, unit, hides = computed_in(q.dtype), scores.score_unit(mask), causal or mask is not None
    width, depth, d, e = (dict(p.levels._leaf)[axis] for axis in "mnde")
    strips = p.walks()[-1].counts["m"] if rt.cube_dim() == 1 else 1
    kept = [rt.local((strips, _padded(size), width), dtype) for size in (d, *(e, 3) * (1 + long))]
    scored = _Rows(rt.local((_padded(depth), width), dtype))
    weights = _Rows(rt.local((depth, width), dtype)) if hides else scored
    for cube in p:
        index = scores.batch_index(cube.origin("b"), out)
        keys = tile.view(scores.head(k, index, out), "n", "d")
        values = tile.view(scores.head(v, index, out), "n", "e")
        end = _keys_seen(cube, k, causal)
        for step, stages in tile.staged(cube, keys, values, dtype=dtype, dense=("d", "e")):
            start = step.origin("n")
            for region in _leaves(step):
                own = (region.origin("m") - cube.origin("m")) // width if strips > 1 else 0
                left = _keys_seen(region, k, causal) - start
                queries, sums, running, *earlier = [_Rows(memory[own]) for memory in kept]
                count = rt.minimum(left, depth)
                strip = _Strip(
                    region, count, rows, queries, sums, running, scored, weights, tuple(earlier)
                )
                if (left > 0) & (region.size("m") > 0):
                    if start == 0:
                        _begin(strip, scores.head(q, index, out), dtype(scale * unit))
                    if mask is not None:
                        _load_mask(strip, scores.head(mask, index, out))
                    _score(strip, stages[0], mask is not None)
                    if causal:
                        _hide_later_keys(strip)
                    _weigh(strip, unit)
                    _add_values(strip, stages[1], hides)
                    if long and (left <= depth) | ((start // depth + 1) % _STEPS_IN_A_RUN == 0):
                        _carry(strip, unit, left <= depth)
                    if left <= depth:
                        given = [scores.head(x, index, out) for x in (q, k, v, mask)]
                        _finish(strip, given, out[index], causal, scale)
            if causal and start + depth >= end:
                break


def _padded(size: int) -> int:
    return int(rt.cdiv(size, lanes()) * lanes())


def _keys_seen(region: Region, k: rt.Tensor, causal: bool) -> Any:
    return rt.minimum(k.shape[-2], region.origin("m") + region.size("m")) if causal else k.shape[-2]


@rt.function
def _leaves(region: Region) -> Iterator[Region]:
    if not region._below:
        yield region
        return
    for inner in region:
        yield from _leaves(inner)


@rt.function
def _squares(strip: _Strip, axis: str, length: Any) -> Iterator[tuple[Any, Any, Region]]:
    """Parts of the strip that turn over in registers, each with its offsets along `axis` and m."""
    region, width = strip.region, strip.width
    shape = {"m": math.gcd(width, lanes()), axis: min(lanes(), region._static_size(axis))}
    for first in range(0, width, shape["m"]):
        for at in range(0, length, shape[axis]):
            box = cut_box(region._box, shape, {"m": first, axis: at})
            yield at, first, replace(region, _box=box)


@rt.function
def _begin(strip: _Strip, q: rt.Tensor, scale: Any) -> None:
    for at, first, square in _squares(strip, "d", q.shape[1]):
        queries = tile.view(q, "m", "d").at(square).load(0).astype(scale.dtype) * scale
        strip.queries.store(at, queries.transpose("d", "m"), first)
    for sums, running in filter(None, [(strip.sums, strip.running), strip.earlier]):
        sums.memory[:] = 0
        running.store(_PEAK, strip.full(scores.lowest(scale.dtype)))
        running.store(_TOTAL, strip.full(0))


@rt.function
def _load_mask(strip: _Strip, mask: rt.Tensor) -> None:
    for at, first, square in _squares(strip, "n", rt.cdiv(strip.count, strip.rows) * strip.rows):
        added = scores.bias(tile.view(mask, "m", "n").at(square).load(0), strip.sums.memory.dtype)
        strip.scores.store(at, added.transpose("n", "m"), first)


def _element(stage: View, **place: Any) -> Any:
    """By its offsets in the step."""
    corner = {axis: stage._bound.origin(axis) for axis in stage.axes}
    return stage._source.read(corner, place, stage.axes[-1], 0, True)


def _plus_outer(total: Tile, column: Callable[[int], Any], row: Tile) -> Tile:
    """`total[i, m] + column(i) * row[m]`."""
    element, axis = cache(column), total.axes[0]

    def piece(at: dict[str, int], width: int) -> Any:  # each element is read just before its use
        return multiply_add(
            element(at[axis]), row._piece(at, "m", width), total._piece(at, "m", width)
        )

    return tabulate(total._sizes, piece)


@rt.function
def _score(strip: _Strip, keys: View, masked: bool) -> None:
    size = strip.region.size("d")
    for at in range(0, strip.count, strip.rows):
        if size <= 2 * _FEATURES_IN_A_RUN:
            total = _partial_score(strip, keys, at, 0, size)
        else:
            total = strip.full(0, n=strip.rows)
            for d in Range(0, size, _FEATURES_IN_A_RUN, 1):
                total += _partial_score(strip, keys, at, d, min(d + _FEATURES_IN_A_RUN, size))
        if masked:
            total = scores.biased(total, strip.scores.load(at, n=strip.rows))
        strip.scores.store(at, total)


@rt.function
def _partial_score(strip: _Strip, keys: View, at: Any, start: Any, stop: Any) -> Tile:
    total = strip.full(0, n=strip.rows)
    for d in Range(start, stop, 1, _UNROLL):
        total = _plus_outer(total, _key_column(keys, at, d), strip.queries.load(d))
    return total


def _key_column(keys: View, at: Any, d: Any) -> Callable[[int], Any]:
    return lambda i: _element(keys, n=at + i, d=d)


@rt.function
def _hide_later_keys(strip: _Strip) -> None:
    region = strip.region
    last_seen = (region.indices("m") - region.origin("n")).astype(rt.i32)
    for n in range(rt.maximum(region.origin("m") - region.origin("n") + 1, 0), strip.count):
        strip.scores.store(n, rt.where(last_seen >= rt.i32(n), strip.scores.load(n), HIDDEN))


@rt.function
def _weigh(strip: _Strip, unit: float) -> None:
    """Turn scores into weights, one vector wide so that the exponential stays in registers."""
    m, running = math.gcd(strip.width, lanes()), strip.running
    for first in range(0, strip.width, m):
        peak = before = running.load(_PEAK, first, m=m)
        for n in Range(0, strip.count, 1, _UNROLL):
            peak = scores.greater(strip.scores.load(n, first, m=m), peak)
        total = tile.full(0, peak.dtype, m=m)
        for n in range(strip.count):
            weights = scores.weight(strip.scores.load(n, first, m=m) - peak, unit)
            strip.weights.store(n, weights, first)
            total += weights
        shrink = scores.weight(before - peak, unit)
        running.store(_PEAK, peak, first)
        running.store(_TOTAL, running.load(_TOTAL, first, m=m) * shrink + total, first)
        running.store(_FACTOR, shrink, first)


@rt.function
def _add_values(strip: _Strip, values: View, hides: bool) -> None:
    size = strip.region.size("e")
    whole = size - size % strip.rows
    if whole:
        for at in range(0, whole, strip.rows):
            _add_columns(strip, values, at, strip.rows, hides)
    if whole < size:
        _add_columns(strip, values, whole, size - whole, hides)


@rt.function
def _add_columns(strip: _Strip, values: View, at: Any, rows: int, hides: bool) -> None:
    total = strip.full(0, e=rows)
    for n in Range(0, strip.count, 1, _UNROLL):
        total = _plus_outer(total, _value_row(values, n, at), strip.weights.load(n))
    if hides and rt.isnan(total.sum("e").sum("m")):  # perhaps 0 times a hidden NaN or infinity
        for e in Range(at, at + rows, unroll=1):  # rare, so not worth a longer compile
            column = strip.full(0)
            for n in Range(0, strip.count, unroll=1):
                term = strip.weights.load(n) * _element(values, n=n, e=e)
                column += rt.where(strip.scores.load(n) == HIDDEN, 0, term)
            strip.sums.store(e, strip.sums.load(e) * strip.running.load(_FACTOR) + column)
    else:
        strip.sums.store(at, strip.sums.load(at, e=rows) * strip.running.load(_FACTOR) + total)


def _value_row(values: View, n: Any, at: Any) -> Callable[[int], Any]:
    return lambda i: _element(values, n=n, e=at + i)


@rt.function
def _carry(strip: _Strip, unit: float, last: Any) -> None:
    """Move this run's sums to the totals. After the last run, they come back whole."""
    sums, running = strip.earlier
    peak = strip.running.load(_PEAK)
    shrink = scores.weight(running.load(_PEAK) - peak, unit)
    running.store(_PEAK, peak)

    def move(totals: _Rows, own: _Rows, at: Any) -> None:
        total, rest = carry(totals.load(at) * shrink, own.load(at))
        totals.store(at, total)
        own.store(at, rt.where(last, total, rest))

    move(running, strip.running, _TOTAL)
    for e in Range(0, strip.region.size("e"), unroll=1):
        move(sums, strip.sums, e)


@rt.function
def _finish(strip: _Strip, given: list[Any], out: rt.Tensor, causal: bool, scale: Any) -> None:
    """`given` has the head's q, k, v and mask."""
    running, sizes = strip.running, strip.scores  # which have served
    running.store(_FACTOR, scores.reciprocal(running.load(_TOTAL)))
    sizes.store(0, strip.full(0))
    for at, first, square in _squares(strip, "e", out.shape[1]):
        m, e = square._static_size("m"), square._static_size("e")
        result = strip.sums.load(at, first, e=e, m=m) * running.load(_FACTOR, first, m=m)
        sizes.store(0, sizes.load(0, first, m=m) + abs(result).sum("e"), first)
        tile.view(out, "m", "e").at(square).store(result.transpose("m", "e"), combine="separate")
    unit = scores.score_unit(given[3])
    doubted = overflow.doubts_scores(running.load(_PEAK), running.load(_TOTAL), scale, unit)
    if (doubted | overflow.is_lost(sizes.load(0))).max("m"):
        for i in Range(0, strip.region.size("m"), unroll=1):
            peak, total = running.memory[_PEAK, i], running.memory[_TOTAL, i]
            doubts = overflow.doubts_scores(peak, total, scale, unit)
            if doubts | overflow.is_lost(sizes.memory[0, i]):
                m = strip.region.origin("m") + i
                query = overflow.query_of(given, m, causal, scale)
                for at in Range(0, out.shape[1], lanes(), unroll=1):
                    overflow.redo(query, doubts, out[m], at, lanes())


# Shapes are checked on the host. The first is for a device where one unit fills a core.
FLASH = {
    one_unit: rt.kernel(plane_dim=1 if one_unit else None, checked=False, fast_math=True)(flash)
    for one_unit in (True, False)
}
