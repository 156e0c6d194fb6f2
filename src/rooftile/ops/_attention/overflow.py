"""Attention for a query whose scores or sums leave their type's range, though its result fits.

The kernels only notice that it may have happened. This is slow, and sure.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from rooftile.ir.types import DType
from rooftile.language import api as rt
from rooftile.language.core.values import kind_of
from rooftile.language.flow.loops import Range
from rooftile.ops._arguments import computed_in
from rooftile.ops._attention import scores
from rooftile.ops._attention.scores import HIDDEN
from rooftile.tile.kernel.long_sums import carry
from rooftile.tile.kernel.lowering import lanes
from rooftile.tile.kernel.vectors import multiply_add

_HEADROOM = 14  # bits that each side of a product leaves for the sum


@dataclass(frozen=True, eq=False)
class Query:
    """One row of `q` and of `mask`, with the keys and values that it may see."""

    q: rt.Tensor
    k: rt.Tensor
    v: rt.Tensor
    mask: rt.Tensor | None
    seen: Any
    scale: Any

    @property
    def dtype(self) -> DType:
        return computed_in(self.q.dtype)

    def bias(self, n: Any) -> Any:
        return self.dtype(0) if self.mask is None else scores.bias(self.mask[n], self.dtype)

    def vector(self, row: rt.Tensor, at: Any, width: int) -> Any:
        return self.dtype(row.load(at, width, _inside(row, at, width)))


def query_of(head: Sequence[Any], m: Any, causal: Any, scale: Any) -> Query:
    q, k, v, mask = head
    seen = rt.where(causal, rt.minimum(k.shape[0], m + 1), k.shape[0])
    return Query(q[m], k, v, None if mask is None else mask[m], seen, scale)


def doubts_scores(peak: Any, total: Any, scale: Any, unit: float) -> Any:
    """From a query's greatest score and the total of its weights."""
    limits = np.finfo(peak.dtype.dtype)
    # Beside a huge score, another may have overflowed downward on its way up. A mask of floats
    # makes huge negative ones every day.
    huge = (peak if unit == 1 else abs(peak)) > float(limits.max * limits.eps)
    faint = (abs(scale) < float(limits.tiny)) & (scale != 0)
    return (total == 0) | huge | faint


def is_lost(result: Any) -> Any:
    return ~(abs(result) < math.inf)


@rt.function
def redo(query: Query, doubted: Any, out: rt.Tensor, at: Any, width: int) -> None:
    """Write again what is lost of one vector of the result, or all of it if the scores are doubted.

    An element stays as it is if it comes from an infinity or a NaN.
    """
    dtype, sees = query.dtype, False
    wanted = _inside(out, at, width) & (is_lost(query.vector(out, at, width)) | doubted)
    q_size, k_size = _size(query, query.q), dtype(0)
    for n in Range(0, query.seen, unroll=1):
        if is_lost(rt.maximum(q_size, k_size)) | ~wanted.any():
            return
        if (bias := query.bias(n)) != HIDDEN:
            sees, k_size = True, rt.maximum(k_size, _size(query, query.k[n]))
            wanted &= ~is_lost(query.vector(query.v[n], at, width)) & ~is_lost(bias)
    if sees & ~is_lost(k_size) & wanted.any():
        out.store(at, _mean(query, _factor(q_size), _factor(k_size), at, width), wanted)


def _inside(row: rt.Tensor, at: Any, width: int) -> Any:
    return rt.i32(rt.vector(range(width))) < rt.i32(rt.minimum(row.shape[0] - at, width))


@rt.function
def _size(query: Query, row: rt.Tensor) -> Any:
    """The greatest magnitude, or NaN."""
    most = rt.vector(query.dtype(0), lanes())
    for at in Range(0, row.shape[0], lanes(), unroll=1):
        most = rt.maximum(most, abs(query.vector(row, at, lanes())))
    return most.max()


def _factor(size: Any) -> Any:
    """A power of two that brings numbers of this size to where their products are safe."""
    half = np.finfo(size.dtype.dtype).maxexp // 2
    top, step = 2.0 ** (half - _HEADROOM), 2.0 ** (half + _HEADROOM)
    raised = rt.where(size < top / step, size.dtype(step), 1)
    return rt.where(size > top, 1 / step, raised)


@rt.function
def _mean(query: Query, q_factor: Any, k_factor: Any, at: Any, width: int) -> Any:
    """Only differences of scores are ever scaled back, and the weights add up to less than 1."""
    dtype, wide = query.dtype, kind_of(query.scale).dtype
    share, scale = 0.5 / dtype(query.seen), wide(query.scale) / wide(q_factor)
    best, best_bias = dtype(0), dtype(0)
    sums = lost = rt.vector(dtype(0), width)
    total = total_lost = dtype(0)
    for n in Range(0, query.seen, unroll=1):
        if (bias := query.bias(n)) != HIDDEN:
            terms = rt.vector(dtype(0), lanes())
            for i in Range(0, query.q.shape[0], lanes(), unroll=1):
                x, y = (query.vector(row, i, lanes()) for row in (query.q, query.k[n]))
                terms = multiply_add(x * q_factor, y * k_factor, terms)
            product = terms.sum()
            apart = rt.where(product == best, 0, wide(product - best) * scale / wide(k_factor))
            lead = rt.where(total == 0, math.inf, dtype(apart + wide(bias - best_bias)))
            behind = scores.weight(-abs(lead), 1)
            shrink, weight = rt.where(lead > 0, behind, 1), rt.where(lead > 0, 1, behind) * share
            best, best_bias = rt.where(lead > 0, product, best), rt.where(lead > 0, bias, best_bias)
            value = query.vector(query.v[n], at, width)
            sums, lost = carry(sums * shrink, lost * shrink + weight * value)
            total, total_lost = carry(total * shrink, total_lost * shrink + weight)
    most = float(np.finfo(dtype.dtype).max)  # a mean lies among its values, but may round past them
    return rt.minimum(rt.maximum(sums / total, -most), most)
