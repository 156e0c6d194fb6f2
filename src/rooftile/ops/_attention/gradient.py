"""Attention's gradient: a cube holds a block of keys, and sums its gradients as the queries go by.

The weights are computed again from each query's greatest score and total. A cube has a head's
queries to itself, or else a copy of their gradient, so no sum depends on the order of the cubes.
Matrix instructions outrun that gradient's loads and stores, so there it has a launch of its own,
in which a cube holds a block of queries.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import rooftile as rt
from rooftile import tile
from rooftile.ops._attention.scores import (
    Band,
    Head,
    Staging,
    anywhere,
    computes,
    cubes,
    is_finite,
    load,
    matrices,
    reciprocal,
    store,
)
from rooftile.tile import Level, Partitioning, Region, Tile


class Kept(NamedTuple):
    """What is known of each of a head's queries."""

    top: rt.Tensor
    total: rt.Tensor
    mean: rt.Tensor  # of its weights' gradients, which a softmax takes from each of them
    inverted: bool = False  # whether `total` has reciprocals

    def softmax(self, head: Head, region: Region) -> tuple[Tile, Tile]:
        """The greatest scores, and the reciprocals of the totals."""
        top, total = head.padded(self.top, region, "i"), head.padded(self.total, region, "i")
        return top, total if self.inverted else reciprocal(total)


def _means(head: Head, rows: Region, result: rt.Tensor) -> Any:
    sides = [
        x.astype(head.dtype)
        for x in (head.padded(result, rows, "i", "e"), head.block("grad", rows))
    ]
    return (sides[0] * sides[1]).sum("e")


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
        head = Head(scale, band, narrow, *matrices(flat, out, q, k, v, mask, grad))
        own = of_q[part] if of_q.ndim > out.ndim else of_q
        result, known, *targets = matrices(flat, out, out, totals, own, of_k, of_v, of_scores)
        kept = Kept(known[0], known[1], means[cube.origin("b")])
        for rows in cube.over(Level.every(i=queries)):
            store(kept.mean, rows, _means(head, rows, result), "i")
            store(targets[0], rows, tile.full(0, head.dtype, i=queries), "i", "d")
        for block in cube:
            if block.origin("j") // block.shape("j")["j"] % parts == part:
                _block(head, block, queries, None, kept, *targets)


def backward_for_queries(
    p: Partitioning,
    q: rt.Tensor,
    k: rt.Tensor,
    v: rt.Tensor,
    mask: rt.Tensor,
    out: rt.Tensor,
    totals: rt.Tensor,
    grad: rt.Tensor,
    of_q: rt.Tensor,
    notes: rt.Tensor,
    scale: float,
    band: Band | None,
    keys: rt.Const[int],
    staging: rt.Const[Staging | None],
) -> None:
    """Takes `keys` at a step. It leaves two rows of `notes` a head for `backward_for_keys`."""
    for cube in cubes(p, staging):
        flat = cube.origin("b")
        head = Head(scale, band, True, *matrices(flat, out, q, k, v, mask, grad))
        result, known, target = matrices(flat, out, out, totals, of_q)
        top, share = Kept(known[0], known[1], notes[flat, 1]).softmax(head, cube)
        mean = _means(head, cube, result)
        store(notes[flat, 0], cube, share, "i")
        store(notes[flat, 1], cube, mean, "i")
        _queries(head, cube, keys, staging, (top, share, mean), target)


@rt.function
def _queries(
    head: Head,
    cube: Region,
    keys: int,
    staging: Staging | None,
    kept: tuple[Tile, Tile, Tile],
    of_q: rt.Tensor,
) -> None:
    queries, given, (top, share, mean) = head.queries(cube), head.block("grad", cube), kept
    total = tile.full(0, head.dtype, **cube.shape("i", "d"))
    for step, here in head.steps(cube, "j", *head.keys_seen(cube), keys, staging):
        added, shown = head.masking(step)
        if shown is None or anywhere(shown):
            own = here.keys(step)
            scores = head.hide(here.products(step, queries, own), step, added, shown, "j")
            weights = head.weight(scores - top) * share
            slopes = weights * (tile.dot(given, here.values(step), "e") - mean)
            if hides := here.may_hide(step, "j"):
                slopes = rt.where(weights == 0, 0, slopes)
            total = _plus_product(head, total, slopes, own, "j", hides)
    store(of_q, cube, total * head.dtype(head.scale), "i", "d")


def backward_for_keys(
    p: Partitioning,
    q: rt.Tensor,
    k: rt.Tensor,
    v: rt.Tensor,
    mask: rt.Tensor,
    out: rt.Tensor,
    totals: rt.Tensor,
    grad: rt.Tensor,
    of_k: rt.Tensor,
    of_v: rt.Tensor,
    of_scores: rt.Tensor,
    notes: rt.Tensor,
    scale: float,
    band: Band | None,
    queries: rt.Const[int],
    staging: rt.Const[Staging | None],
) -> None:
    for cube in cubes(p, staging):
        flat = cube.origin("b")
        head = Head(scale, band, True, *matrices(flat, out, q, k, v, mask, grad))
        known, *targets = matrices(flat, out, totals, of_k, of_v, of_scores)
        kept = Kept(known[0], notes[flat, 0], notes[flat, 1], inverted=True)
        _block(head, cube, queries, staging, kept, None, *targets)


@rt.function
def _block(
    head: Head,
    block: Region,
    queries: int,
    staging: Staging | None,
    kept: Kept,
    of_q: rt.Tensor | None,
    of_k: rt.Tensor,
    of_v: rt.Tensor,
    of_scores: rt.Tensor | None,
) -> None:
    scale, keys, values = head.dtype(head.scale), head.keys(block), head.values(block)
    sure_keys, values = [_harmless(x) if head.hides else x for x in (keys, values)]
    of_keys = tile.full(0, head.dtype, **block.shape("j", "d"))
    of_values = tile.full(0, head.dtype, **block.shape("j", "e"))
    if of_scores is not None and computes(block, staging):
        for step in block.over(Level.every(i=queries)):
            store(of_scores, step, tile.full(0, head.dtype, i=queries), "i", "j")
    first, stop = head.queries_seeing(block)
    stop = rt.where(block.size("e") > 0, stop, first)  # an empty result has left no totals
    summed = "i" if of_q is None else "ij"
    for step, here in head.steps(block, "i", first, stop, queries, staging):
        added, shown = head.masking(step)
        if shown is None or anywhere(shown):
            scores = head.hide(here.products(step, keys=keys), step, added, shown, summed)
            top, share = kept.softmax(head, step)
            weights = head.weight(scores - top) * share
            given = here.block("grad", step)
            of_values += tile.dot(head.operand(weights), given, "i")
            slopes = weights * (tile.dot(given, values, "e") - head.padded(kept.mean, step, "i"))
            if of_scores is not None:
                store(of_scores, step, slopes, "i", "j")
            own, hides = here.block("q", step), here.may_hide(step, "i")
            of_keys = _plus_product(head, of_keys, slopes, own, "i", hides)
            if of_q is not None:
                so_far, slopes = load(of_q, step, "i", "d"), head.operand(slopes)
                store(of_q, step, so_far + tile.dot(slopes, sure_keys, "j") * scale, "i", "d")
    store(of_k, block, of_keys * scale, "j", "d")
    store(of_v, block, of_values, "j", "e")


@rt.function
def _plus_product(head: Head, total: Tile, slopes: Tile, x: Tile, axis: str, hides: Any) -> Any:
    if hides:
        total += tile.dot(head.operand(slopes), _harmless(x), axis)
    else:
        total += tile.dot(head.operand(slopes), x, axis)
    return total


def _harmless(x: Tile) -> Any:
    """Without the NaNs and infinities that a weight of 0 would not hide.

    Where a query does see one, it reaches the gradients by way of the scores or the result.
    """
    return rt.where(is_finite(x), x, 0)
