"""Attention's kernel: a cube holds some queries, and updates their softmax as the keys go by."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, NamedTuple

import rooftile as rt
from rooftile import tile
from rooftile.ops._attention import overflow
from rooftile.ops._attention.scores import (
    HIDDEN,
    Band,
    Head,
    Staging,
    anywhere,
    computes,
    cubes,
    greater,
    is_finite,
    matrices,
    reciprocal,
    store,
)
from rooftile.tile import Partitioning, Region, Tile, carry

STEPS_IN_A_RUN = 32  # of a long sum


class Running(NamedTuple):
    """For each query: its greatest score so far, and its sums of weights and of weighted values."""

    top: Tile
    total: Tile
    mixed: Tile

    @staticmethod
    def empty(head: Head, cube: Region) -> Running:
        zeros = tile.full(0, head.dtype, **cube.shape("i"))
        return Running(zeros + head.lowest, zeros, tile.full(0, head.dtype, **cube.shape("i", "e")))

    def carried(self, run: Running, head: Head) -> tuple[Running, Running]:
        """With a later run's sums added, and that run with only what rounding left out."""
        fade = head.weight(self.top - run.top)
        total, mixed = carry(self.total * fade, run.total), carry(self.mixed * fade, run.mixed)
        return Running(run.top, total[0], mixed[0]), Running(run.top, total[1], mixed[1])


def flash(
    p: Partitioning,
    q: rt.Tensor,
    k: rt.Tensor,
    v: rt.Tensor,
    mask: rt.Tensor,
    out: rt.Tensor,
    totals: rt.Tensor,
    scale: float,
    band: Band | None,
    parts: tuple[rt.Tensor, rt.Tensor] | None,
    keys: rt.Const[int],
    narrow: rt.Const[bool],
    long: rt.Const[bool],
    staging: rt.Const[Staging | None],
) -> None:
    """Takes `keys` at a step. With `parts`, cubes split the keys, and leave their sums there.

    `totals` may be None. It gets a row of the queries' greatest scores, and one of their totals.
    """
    for cube in cubes(p, staging):
        count = 1 if parts is None else parts[0].shape[1]
        flat, part = cube.origin("b") // count, cube.origin("b") % count
        *given, target, kept = matrices(flat, out, q, k, v, mask, out, totals)
        head = Head(scale, band, narrow, *given)
        first, stop = head.keys_seen(cube)
        if parts is not None:
            share = rt.cdiv(stop - first, count * keys) * keys
            first, stop = first + part * share, rt.minimum(stop, first + (part + 1) * share)
        sums = _walk(head, cube, head.steps(cube, "j", first, stop, keys, staging), long)
        if not computes(cube, staging):
            continue
        if parts is None:
            _finish(head, cube, sums, target, kept)
        else:
            store(parts[0][flat, part], cube, sums.mixed, "i", "e")
            _keep(parts[1][flat, part], cube, sums)


@rt.function
def _walk(head: Head, cube: Region, walk: Iterable[tuple[Region, Head]], long: bool) -> Running:
    """With `long`, the sums of each run of steps are carried into those of the runs before."""
    queries = head.queries(cube)
    sums = earlier = Running.empty(head, cube)
    steps = 0
    for step, here in walk:
        given, shown = head.masking(step)
        wanted = None if shown is None else shown.max("i", partial=True)
        if wanted is None or anywhere(wanted):
            scores = head.hide(here.products(step, queries), step, given, shown, "j")
            top = greater(scores.reduce(greater, "j", HIDDEN), sums.top)
            weights, fade = head.weight(scores - top), head.weight(sums.top - top)
            total = sums.total * fade + weights.sum("j")
            # What a mask hides from every query, such as a cache's unfilled end, may well be NaN.
            values = here.values(step) if wanted is None else rt.where(wanted, here.values(step), 0)
            mixed = sums.mixed * fade + tile.dot(head.operand(weights), values, "j")
            sums, steps = Running(top, total, mixed), steps + 1
            if long and steps % STEPS_IN_A_RUN == 0:
                earlier, sums = earlier.carried(sums, head)
    return earlier.carried(sums, head)[0] if long else sums


def merge(
    p: Partitioning,
    q: rt.Tensor,
    k: rt.Tensor,
    v: rt.Tensor,
    mask: rt.Tensor,
    out: rt.Tensor,
    totals: rt.Tensor,
    scale: float,
    band: Band | None,
    parts: tuple[rt.Tensor, rt.Tensor],
) -> None:
    """Add up the parts that `flash` left, in a fixed order."""
    for cube in p:
        flat = cube.origin("b")
        *given, target, kept = matrices(flat, out, q, k, v, mask, out, totals)
        head = Head(scale, band, False, *given)
        sums = lost = Running.empty(head, cube)
        for part in range(parts[0].shape[1]):
            mixed = tile.view(parts[0][flat, part], "i", "e").at(cube).load(0)
            own, total = [tile.view(parts[1][flat, part, n], "i").at(cube).load(0) for n in (0, 1)]
            top = greater(own, lost.top)
            fade, weight = head.weight(lost.top - top), head.weight(own - top)
            run = Running(
                top, lost.total * fade + total * weight, lost.mixed * fade + mixed * weight
            )
            sums, lost = sums.carried(run, head)
        _finish(head, cube, sums, target, kept)


def _finish(head: Head, cube: Region, sums: Running, out: rt.Tensor, totals: Any) -> None:
    result = sums.mixed * reciprocal(sums.total)
    store(out, cube, result, "i", "e")
    if totals is not None:
        _keep(totals, cube, sums)
    spoiled = ~is_finite((result * 0).sum("e", partial=True))
    overflow.redo(
        head, cube, overflow.doubts_scores(head, sums.top, sums.total), spoiled, out, totals
    )


@rt.function
def _keep(totals: rt.Tensor, cube: Region, sums: Running) -> None:
    if cube.origin("e") == 0:
        store(totals[0], cube, sums.top, "i")
        store(totals[1], cube, sums.total, "i")
