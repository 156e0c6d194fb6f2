"""Attention for few queries: a plane takes one query and a run of keys, and streams past them.

Vectors and lanes run along the head's own axis. Every length is a run-time value, so a cache that
grows compiles nothing more.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from rooftile.language import api as rt
from rooftile.language.flow.loops import Range
from rooftile.ops._arguments import computed_in
from rooftile.ops._attention import overflow, scores
from rooftile.ops._attention.scores import HIDDEN
from rooftile.tile.kernel.long_sums import carry
from rooftile.tile.kernel.lowering import lanes
from rooftile.tile.kernel.vectors import multiply_add, tabulate, vectors_of

_MOST_KEYS = 8  # in one step
_STEPS_IN_A_RUN = 32
_VECTORS_IN_A_RUN = 64  # of one score


def _width(size: int) -> int:
    """Of a unit's vectors along an axis of this size."""
    return max(2, min(lanes(), 1 << (rt.cdiv(size, rt.plane_dim()) - 1).bit_length()))


@rt.function
def _vectors(size: int) -> Iterator[tuple[Any, Any, Any]]:
    """This unit's vectors of an axis: their place in its own memory and in the axis, and a mask."""
    width = _width(size)
    whole, rest = divmod(size, width * rt.plane_dim())
    for turn in range(whole):
        yield turn * width, (turn * rt.plane_dim() + rt.lane()) * width, None
    if rest:
        at = (whole * rt.plane_dim() + rt.lane()) * width
        yield whole * width, at, rt.i32(at) + rt.i32(rt.vector(range(width))) < size


def _share(size: int, dtype: Any) -> rt.Tensor:
    """Memory for this unit's vectors of an axis."""
    return rt.local(max(1, rt.cdiv(size, _width(size) * rt.plane_dim())) * _width(size), dtype)


def decode(
    q: rt.Tensor,
    k: rt.Tensor,
    v: rt.Tensor,
    mask: rt.Tensor,
    out: rt.Tensor,
    partials: rt.Tensor,
    scale: float,
    causal: bool,
    d: rt.Const[int],
    e: rt.Const[int],
) -> None:
    """With `partials`, cubes along Y split the keys, and each leaves its sums, peak and total."""
    dtype, unit, row = computed_in(q.dtype), scores.score_unit(mask), rt.cube_pos(0)
    index, m = scores.batch_index(row // out.shape[-2], out), row % out.shape[-2]
    q, k, v, mask = [scores.head(x, index, out) for x in (q, k, v, mask)]
    query, sums, step = _share(d, dtype), _share(e, dtype), min(lanes(), _MOST_KEYS)
    for own, at, on in _vectors(d):
        query.store(own, dtype(q.load((m, at), _width(d), on)) * dtype(scale * unit))
    earlier = _share(e, dtype)  # what the runs of steps so far have carried out of `sums`
    sums[:] = earlier[:] = 0
    seen = rt.minimum(k.shape[0], m + 1) if causal else k.shape[0]
    span = rt.cdiv(seen, rt.cube_count(1) * step) * step
    end = rt.minimum(seen, (rt.cube_pos(1) + 1) * span)
    peak, totals = scores.lowest(dtype), rt.vector(dtype(0), step)
    earlier_peak, earlier_totals, first = peak, totals, rt.cube_pos(1) * span
    for n in range(first, end, step):
        if (n > first) & ((n - first) % (step * _STEPS_IN_A_RUN) == 0):
            shrink, earlier_peak = scores.weight(earlier_peak - peak, unit), peak
            earlier_totals, totals = carry(earlier_totals * shrink, totals)
            for own in range(0, len(sums), _width(e)):
                moved, rest = carry(
                    earlier.load(own, _width(e)) * shrink, sums.load(own, _width(e))
                )
                earlier.store(own, moved)
                sums.store(own, rest)
        keys = [rt.minimum(n + i, end - 1) for i in range(step)]
        if n + step <= end:  # apart, since evenly spaced rows need no address each
            scored = _scores(query, k, [n + i for i in range(step)], d)
        else:
            scored = _scores(query, k, keys, d)
        if mask is not None:
            given = rt.vector([mask[m, key] for key in keys])
            scored = scores.biased(scored, scores.bias(given, dtype))
        inside = rt.i32(rt.vector(range(step))) < rt.i32(rt.minimum(end - n, step))
        scored = rt.where(inside, scored, HIDDEN)
        if (scored > peak).any():
            higher = scores.greater(scored, peak).max()
            shrink, peak = scores.weight(peak - higher, unit), higher
            totals *= shrink
            for own, _, _ in _vectors(e):
                sums.store(own, sums.load(own, _width(e)) * shrink)
        weights = scores.weight(scored - peak, unit)
        totals += weights
        if (scored == HIDDEN).any():  # a hidden value may be NaN, so it is not even read
            for i in range(step):
                if scored[i] != HIDDEN:
                    _add_values(sums, v, n + i, [weights[i]], e)
        else:
            _add_values(sums, v, n, list(weights), e)
    shrink = scores.weight(earlier_peak - peak, unit)
    total, size = (earlier_totals * shrink + totals).sum(), rt.vector(dtype(0), _width(e))
    target = out[index][m] if partials is None else partials[row, rt.cube_pos(1)]
    factor = scores.reciprocal(total) if partials is None else 1
    for own, at, on in _vectors(e):
        result = (earlier.load(own, _width(e)) * shrink + sums.load(own, _width(e))) * factor
        size += abs(result)
        target.store(at, result, on)
    if partials is None:
        doubted = overflow.doubts_scores(peak, total, scale, unit)
        if doubted | overflow.is_lost(size).any():
            _redo(overflow.query_of((q, k, v, mask), m, causal, scale), doubted, target, e)
    elif rt.lane() == 0:
        target[e], target[e + 1] = peak, total


@rt.function
def _redo(query: overflow.Query, doubted: Any, target: rt.Tensor, e: int) -> None:
    for at in Range(rt.lane() * _width(e), e, rt.plane_dim() * _width(e), unroll=1):
        overflow.redo(query, doubted, target, at, _width(e))


@rt.function
def _scores(query: rt.Tensor, k: rt.Tensor, keys: list[Any], d: int) -> Any:
    dtype, width = query.dtype, _width(d)
    parts = earlier = tuple([rt.vector(dtype(0), width) for _ in keys])
    run = width * _VECTORS_IN_A_RUN
    for own, at, on in _vectors(d):
        x, columns = query.load(own, width), [dtype(k.load((key, at), width, on)) for key in keys]
        parts = tuple([multiply_add(x, y, part) for y, part in zip(columns, parts, strict=True)])
        if len(query) > run and own % run == 0:
            earlier, parts = zip(*map(carry, earlier, parts), strict=True)
    if len(query) > run:
        parts = tuple([total + rest for total, rest in zip(earlier, parts, strict=True)])
    held = tabulate({"n": len(keys), "d": width}, lambda place, _: parts[place["n"]])
    (own_sums,) = vectors_of(held.sum("d"))
    return rt.plane_sum(own_sums) if rt.plane_dim() > 1 else own_sums


@rt.function
def _add_values(sums: rt.Tensor, v: rt.Tensor, first: Any, weights: list[Any], e: int) -> None:
    width = _width(e)
    for own, at, on in _vectors(e):
        terms = [w * sums.dtype(v.load((first + i, at), width, on)) for i, w in enumerate(weights)]
        sums.store(own, sums.load(own, width) + sum(terms[1:], terms[0]))


def merge(
    q: rt.Tensor,
    k: rt.Tensor,
    v: rt.Tensor,
    mask: rt.Tensor,
    out: rt.Tensor,
    partials: rt.Tensor,
    scale: float,
    causal: bool,
    e: rt.Const[int],
) -> None:
    """Bring the parts of each query to one peak, and add them in a fixed order."""
    dtype, unit, row = partials.dtype, scores.score_unit(mask), rt.cube_pos(0)
    index, m = scores.batch_index(row // out.shape[-2], out), row % out.shape[-2]
    parts, target, peak = partials[row], out[index][m], scores.lowest(dtype)
    doubted = spoiled = False
    for i in range(parts.shape[0]):
        peak = scores.greater(parts[i, e], peak)
    for _, at, on in _vectors(e):
        sums = lost = rt.vector(dtype(0), _width(e))
        total = total_lost = dtype(0)
        for i in range(parts.shape[0]):
            weight = scores.weight(parts[i, e] - peak, unit)
            sums, lost = carry(sums, lost + weight * parts.load((i, at), _width(e), on))
            total, total_lost = carry(total, total_lost + weight * parts[i, e + 1])
        result = sums * scores.reciprocal(total)
        doubted = overflow.doubts_scores(peak, total, scale, unit)
        spoiled |= overflow.is_lost(result).any()
        target.store(at, result, on)
    if doubted | spoiled:
        given = [scores.head(x, index, out) for x in (q, k, v, mask)]
        _redo(overflow.query_of(given, m, causal, scale), doubted, target, e)


# Shapes are checked on the host. The first of each is for a device where one unit fills a core.
DECODE, MERGE = (
    {
        one_unit: rt.kernel(plane_dim=1 if one_unit else None, checked=False, fast_math=True)(
            kernel
        )
        for one_unit in (True, False)
    }
    for kernel in (decode, merge)
)
