"""Attention's gradient: a cube holds a block of keys, and sums its gradients as the queries go by.

The weights are computed again from each query's greatest score and total. A cube has a head's
queries to itself, or else a copy of their gradient, so no sum depends on the order of the cubes.
"""

from __future__ import annotations

from typing import Any

import rooftile as rt
from rooftile import tile
from rooftile.ops._attention.scores import (
    Band,
    Head,
    anywhere,
    is_finite,
    load,
    matrices,
    reciprocal,
    store,
)
from rooftile.tile import Level, Partitioning, Region, Tile


def backward(
    p: Partitioning,
    q: rt.Tensor,
    k: rt.Tensor,
    v: rt.Tensor,
    mask: rt.Tensor,
    out: rt.Tensor,
    totals: rt.Tensor,
    grad: rt.Tensor,
    of_q: rt.Tensor,
    of_k: rt.Tensor,
    of_v: rt.Tensor,
    of_scores: rt.Tensor,
    means: rt.Tensor,
    scale: float,
    band: Band | None,
    queries: rt.Const[int],
    parts: int,
    narrow: rt.Const[bool],
) -> None:
    """Takes `queries` at a step. A head has `parts` cubes, which take its blocks of keys in turns.

    If they are several, `of_q` has a first axis for them. Each cube has a row of `means`.
    """
    for cube in p:
        flat, part = divmod(cube.origin("b"), parts)
        head = Head(scale, band, narrow, *matrices(flat, out, q, k, v, mask))
        own = of_q[part] if of_q.ndim > out.ndim else of_q
        result, kept, given, *targets = matrices(
            flat, out, out, totals, grad, own, of_k, of_v, of_scores
        )
        mean = means[cube.origin("b")]
        for rows in cube.over(Level.every(i=queries)):
            # The mean of the weights' gradients, which a softmax takes from each of them.
            sides = [load(x, rows, "i", "e").astype(head.dtype) for x in (result, given)]
            store(mean, rows, (sides[0] * sides[1]).sum("e"), "i")
            store(targets[0], rows, tile.full(0, head.dtype, i=queries), "i", "d")
        for block in cube:
            if block.origin("j") // block.shape("j")["j"] % parts == part:
                _block(head, block, queries, kept, given, mean, *targets)


@rt.function
def _block(
    head: Head,
    block: Region,
    queries: int,
    totals: rt.Tensor,
    grad: rt.Tensor,
    means: rt.Tensor,
    of_q: rt.Tensor,
    of_k: rt.Tensor,
    of_v: rt.Tensor,
    of_scores: rt.Tensor | None,
) -> None:
    scale, keys = head.dtype(head.scale), head.keys(block)
    sure_keys, values = _harmless(head, keys), _harmless(head, head.values(block))
    of_keys = tile.full(0, head.dtype, **block.shape("j", "d"))
    of_values = tile.full(0, head.dtype, **block.shape("j", "e"))
    if of_scores is not None:
        for step in block.over(Level.every(i=queries)):
            store(of_scores, step, tile.full(0, head.dtype, i=queries), "i", "j")
    first, stop = head.queries_seeing(block)
    stop = rt.where(block.size("e") > 0, stop, first)  # an empty result has left no totals
    for step in block.since(i=first).until(i=stop).over(Level.every(i=queries)):
        added, shown = head.masking(step)
        if shown is None or anywhere(shown):
            scores = head.hide(head.products(step, keys=keys), step, added, shown)
            top, total = load(totals[0], step, "i"), load(totals[1], step, "i")
            weights = head.weight(scores - top) * reciprocal(total)
            given = head.operand(load(grad, step, "i", "e"))
            of_values += tile.dot(head.operand(weights), given, "i")
            slopes = weights * (tile.dot(given, values, "e") - load(means, step, "i"))
            if of_scores is not None:
                store(of_scores, step, slopes, "i", "j")
            slopes, own = head.operand(slopes), head.operand(load(head.q, step, "i", "d"))
            of_keys += tile.dot(slopes, _harmless(head, own), "i")
            so_far = load(of_q, step, "i", "d")
            store(of_q, step, so_far + tile.dot(slopes, sure_keys, "j") * scale, "i", "d")
    store(of_k, block, of_keys * scale, "j", "d")
    store(of_v, block, of_values, "j", "e")


def _harmless(head: Head, x: Tile) -> Any:
    """Without the NaNs and infinities that a weight of 0 would not hide.

    Where a query does see one, it reaches the gradients by way of the scores or the result.
    """
    return rt.where(is_finite(x), x, 0) if head.hides else x
