"""Attention for few queries: a plane takes one query and a run of keys, and streams past them.

Vectors and lanes run along the head's own axis. Every length is a run-time value, so a cache that
grows compiles nothing more.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from rooftile.language import api as rt
from rooftile.ops._attention import scores
from rooftile.ops._attention.scores import HIDDEN
from rooftile.ops._spread import computed_in
from rooftile.tile.tiles import lanes, tabulate

_MOST_KEYS = 8  # in one step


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
    sums[:] = 0
    seen = rt.minimum(k.shape[0], m + 1) if causal else k.shape[0]
    span = rt.cdiv(seen, rt.cube_count(1) * step) * step
    end = rt.minimum(seen, (rt.cube_pos(1) + 1) * span)
    peak, totals = scores.lowest(dtype), rt.vector(dtype(0), step)
    for n in range(rt.cube_pos(1) * span, end, step):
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
    total = totals.sum()
    target = out[index][m] if partials is None else partials[row, rt.cube_pos(1)]
    factor = scores.reciprocal(total) if partials is None else 1
    for own, at, on in _vectors(e):
        target.store(at, sums.load(own, _width(e)) * factor, on)
    if partials is not None and rt.lane() == 0:
        target[e], target[e + 1] = peak, total


@rt.function
def _scores(query: rt.Tensor, k: rt.Tensor, keys: list[Any], d: int) -> Any:
    dtype, width = query.dtype, _width(d)
    parts = tuple([rt.vector(dtype(0), width) for _ in keys])
    for own, at, on in _vectors(d):
        terms = [query.load(own, width) * dtype(k.load((key, at), width, on)) for key in keys]
        parts = tuple([part + term for part, term in zip(parts, terms, strict=True)])
    held = tabulate({"n": len(keys), "d": width}, lambda place, _: parts[place["n"]])
    (own_sums,) = held.transpose("d", "n").sum("d")._vectors
    return rt.plane_sum(own_sums) if rt.plane_dim() > 1 else own_sums


@rt.function
def _add_values(sums: rt.Tensor, v: rt.Tensor, first: Any, weights: list[Any], e: int) -> None:
    width = _width(e)
    for own, at, on in _vectors(e):
        terms = [w * sums.dtype(v.load((first + i, at), width, on)) for i, w in enumerate(weights)]
        sums.store(own, sums.load(own, width) + sum(terms[1:], terms[0]))


def merge(partials: rt.Tensor, out: rt.Tensor, unit: rt.Const[float], e: rt.Const[int]) -> None:
    """Bring the parts of each query to one peak, and add them in a fixed order."""
    dtype, row = partials.dtype, rt.cube_pos(0)
    parts = partials[row]
    target = out[scores.batch_index(row // out.shape[-2], out)][row % out.shape[-2]]
    peak = scores.lowest(dtype)
    for i in range(parts.shape[0]):
        peak = scores.greater(parts[i, e], peak)
    for _, at, on in _vectors(e):
        sums, total = rt.vector(dtype(0), _width(e)), dtype(0)
        for i in range(parts.shape[0]):
            weight = scores.weight(parts[i, e] - peak, unit)
            sums += weight * parts.load((i, at), _width(e), on)
            total += weight * parts[i, e + 1]
        target.store(at, sums * scores.reciprocal(total), on)


# Shapes are checked on the host. The first of each is for a device where one unit fills a core.
DECODE, MERGE = (
    {
        alone: rt.kernel(plane_dim=1 if alone else None, checked=False, fast_math=True)(kernel)
        for alone in (True, False)
    }
    for kernel in (decode, merge)
)
