"""Attention for a query whose result may be right, although something on its way was not finite.

Its scores or sums may have left their type's range, or a hidden value may have been NaN. The kernel
only notices that. This is slow, and sure.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np

import rooftile as rt
from rooftile import tile
from rooftile.ops._attention.scores import (
    HIDDEN,
    Head,
    anywhere,
    is_finite,
    reciprocal,
    store,
)
from rooftile.tile import Level, Region, Tile, carry

_HEADROOM = 14  # bits that each side of a product leaves for the sum
_SCANNED = 256  # keys


def doubts_scores(head: Head, top: Tile, total: Tile) -> Any:
    """From each query's greatest score and the total of its weights."""
    limits = np.finfo(head.dtype.dtype)
    # Beside a huge score, another may have overflowed downward on its way up. A mask of floats
    # makes huge negative ones every day.
    huge = (top if head.adds_mask else abs(top)) > float(limits.max * limits.eps)
    faint = (abs(head.scale) < float(limits.tiny)) & (head.scale != 0)
    return (total == 0) | huge | faint


@rt.function
def redo(
    head: Head, cube: Region, doubted: Tile, spoiled: Tile, out: rt.Tensor, totals: Any
) -> None:
    """Write the results of these queries again, one by one.

    Doubted scores are of no use to a gradient, so their total becomes NaN.
    """
    places = (cube.indices("i") - cube.origin("i")).astype(rt.i32)
    faults = rt.where(doubted, rt.i32(2), spoiled.astype(rt.i32))
    if anywhere((faults > 0) & (places >= 0)):
        for row in cube.over(Level.every(i=1)):
            i = row.origin("i")
            fault = (faults * (places == rt.i32(i - cube.origin("i")))).max("i", partial=True)
            if fault > 0:
                mean, total = _mean(head, row, *_keys_seen(head, row))
                store(out[i], row, mean, "e")
                if totals is not None and (fault == 2) & (total != 0) & (row.origin("e") == 0):
                    store(totals[1], row, tile.full(math.nan, head.dtype, i=1), "i")


@rt.function
def _keys_seen(head: Head, row: Region) -> tuple[Any, Any]:
    """A mask often hides every key from a query that is only padding, so that is found quickly."""
    first, stop = head.keys_seen(row)
    if head.mask is None:
        return first, stop
    end = first
    for step in row.since(j=first).until(j=stop).over(Level.every(j=_SCANNED)):
        if anywhere(head.masking(step)[1]):
            end = step.origin("j") + step.size("j")
    return first, end


def _line(head: Head, x: rt.Tensor, axis: str, row: Region) -> Tile:
    return tile.view(x, axis).at(row).load(0).astype(head.dtype)


def _bias(head: Head, i: Any, j: Any) -> Any:
    if head.mask is None:
        return head.dtype(0)
    given = head.mask[i, j]
    return head.dtype(given if head.adds_mask else rt.where(given, 0.0, HIDDEN))


def _size(x: Any) -> Any:
    return rt.where(is_finite(x), abs(x), 0)


def _factor(size: Any) -> Any:
    """A power of two that brings numbers of this size to where their products are safe."""
    half = np.finfo(size.dtype.dtype).maxexp // 2
    top, step = 2.0 ** (half - _HEADROOM), 2.0 ** (half + _HEADROOM)
    raised = rt.where(size < top / step, size.dtype(step), 1)
    return rt.where(size > top, 1 / step, raised)


@rt.function
def _mean(head: Head, row: Region, first: Any, stop: Any) -> tuple[Any, Any]:
    """Only differences of scores are ever scaled back, and the weights add up to less than 1."""
    dtype, i = head.dtype, row.origin("i")
    wide = rt.f64 if rt.f64 in rt.device_properties().dtypes else rt.f32
    query = _line(head, head.q[i], "d", row)
    sizes = tile.full(0, dtype, **row.shape("d"))
    for j in rt.unroll(range(first, stop), by=1):
        if _bias(head, i, j) != HIDDEN:
            sizes = rt.maximum(sizes, _size(_line(head, head.k[j], "d", row)))
    q_factor, k_factor = _factor(_size(query).max("d")), _factor(sizes.max("d"))
    share, scale = 0.5 / dtype(stop - first), wide(head.scale) / wide(q_factor)
    best = best_bias = total = total_lost = dtype(0)
    sums = lost = tile.full(0, dtype, **row.shape("e"))
    for j in rt.unroll(range(first, stop), by=1):
        if (bias := _bias(head, i, j)) == HIDDEN:
            continue
        product = (query * q_factor * (_line(head, head.k[j], "d", row) * k_factor)).sum("d")
        if rt.isinf(product) & (wide(product) * scale < 0):
            continue
        if ~is_finite(product) | ~is_finite(bias):
            total = dtype(math.nan)
            break
        apart = rt.where(product == best, 0, wide(product - best) * scale / wide(k_factor))
        lead = rt.where(total == 0, math.inf, dtype(apart + wide(bias - best_bias)))
        behind = rt.exp(-abs(lead))
        fade, weight = rt.where(lead > 0, behind, 1), rt.where(lead > 0, 1, behind) * share
        best, best_bias = rt.where(lead > 0, product, best), rt.where(lead > 0, bias, best_bias)
        sums, lost = carry(sums * fade, lost * fade + weight * _line(head, head.v[j], "e", row))
        total, total_lost = carry(total * fade, total_lost * fade + weight)
    most = float(np.finfo(dtype.dtype).max)  # a mean lies among its values, but may round past them
    mean = sums * reciprocal(total)
    return rt.where(is_finite(sums), rt.minimum(rt.maximum(mean, -most), most), mean), total
