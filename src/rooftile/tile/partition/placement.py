"""Which tiles an instance takes at a level, and in what order.

This is the only implementation: kernels run it on traced ints, and pictures on plain ones.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from typing import TypeAlias

from rooftile.errors import InvalidConfig
from rooftile.tile.partition.boxes import (
    PITCH_STEPS,
    Bool,
    Box,
    Instance,
    Int,
    Span,
    cdiv,
    cut_evenly,
    cut_run,
    cut_tile,
    is_plain,
)
from rooftile.tile.partition.level import Cut, Level, Scope
from rooftile.tile.partition.signature import Signature
from rooftile.tile.partition.space import require_axes

Loop: TypeAlias = tuple[Int, Int, int]
Spans: TypeAlias = dict[str, Span]


def _alone(reduced: Collection[str], counters: Sequence[Int]) -> tuple[Int, Int]:
    return 0, 1


@dataclass(frozen=True)
class Placement:
    """One instance's tiles at one level."""

    box: Box
    """What the level was handed."""
    loops: tuple[Loop, ...]
    """`(start, stop, step)` of nested loops, outermost first; none if there is just one tile."""
    _cut: Callable[[Sequence[Int]], Spans]
    active: Bool = True
    """False in a surplus worker, whose tile means nothing. It must still reach barriers."""
    uniform: bool = True
    """Whether all units of the cube have the same loops, so that barriers may sit in them."""
    _sharing: Callable[[Collection[str], Sequence[Int]], tuple[Int, Int]] = _alone

    def tile(self, *counters: Int) -> Box:
        """The tile for one value of each loop's counter."""
        cut = self._cut(counters)
        return {
            axis: cut[axis] if axis in cut else replace(span, offset=0)
            for axis, span in self.box.items()
        }

    def sharing(self, reduced: Collection[str], *counters: Int) -> tuple[Int, Int]:
        """At a cube level: this cube's index among those that hold partial results for the
        tile when these axes are reduced, and how many they are. See `most_sharers`."""
        return self._sharing(reduced, counters)


def place(signature: Signature, level_index: int, box: Box, instance: Instance) -> Placement:
    """The tiles of `box` that `instance` takes at this level, counted from the outermost."""
    level = signature.levels[level_index]
    if level.scope is None:
        return place_walk(level, box, instance)
    if level._shared_by:
        return _place_shared(level, level._shared_by, box, instance)
    if level.scope is Scope.CUBE:
        return _place_cubes(level, box, instance)
    if level._in_turns:
        return _place_turns(level, box, instance)
    return _place_workers(level, box, instance)


def place_walk(level: Level, box: Box, instance: Instance) -> Placement:
    """A walk over any box. Each counter is a distance in elements, so nothing is divided."""
    _check_walk(level, box)
    cuts = level._cuts
    spans = [box[cut.axis] for cut in cuts]
    steps = [s.comb[1] if s.comb else cut.tile for cut, s in zip(cuts, spans, strict=True)]
    # Stopping at the edge of a span that differs between planes would split them at a barrier.
    clipped = [span.uniform or not span.ragged for span in spans]
    lengths = [s.length if clip else s.size for s, clip in zip(spans, clipped, strict=True)]
    for i, (cut, span) in enumerate(zip(cuts, spans, strict=True)):
        if cut.evened_in:  # its counter numbers the steps
            lengths[i], steps[i] = cdiv(span.length, _even_step(cut, span)), 1
    loops: list[Loop] = [(0, n, step) for n, step in zip(lengths, steps, strict=True)]

    def count(i: int) -> Int:
        return instance.maximum(cdiv(lengths[i], steps[i]), 0)

    strip = level._strip if len(cuts) > 1 else None
    if strip:
        rows, columns = count(-2), count(-1)
        loops[-2:] = [(0, rows * columns, 1)]

    def cut_all(counters: Sequence[Int]) -> Spans:
        offsets = list(counters)
        if strip:
            column, row = _swizzle(counters[-1], columns, rows, strip, instance)
            offsets[-1:] = [row * steps[-2], column * steps[-1]]
        tiles = {}
        for i, (cut, span) in enumerate(zip(cuts, spans, strict=True)):
            offset = (count(i) - 1) * steps[i] - offsets[i] if cut.reversed else offsets[i]
            if cut.evened_in:
                tile = _cut_step(span, cut, offset, instance)
            else:
                tile = cut_tile(span, offset, cut.tile, instance, inside=clipped[i], uniform=True)
            tiles[cut.axis] = replace(tile, occupied=clipped[i])
        return tiles

    return Placement(box, tuple(loops), cut_all)


def _even_step(cut: Cut, span: Span) -> Int:
    if span.spacing is None:
        raise InvalidConfig(f"only the partitioning's own levels can even the axis {cut.axis!r}")
    return span.spacing.pitch // PITCH_STEPS * cut.evened_in


def _cut_step(span: Span, cut: Cut, index: Int, instance: Instance) -> Span:
    step, grain = _even_step(cut, span), math.gcd(span.grain, cut.evened_in or 1)
    origin = span.origin + index * step
    end = instance.minimum(origin + step, span.end)
    return Span(origin, end, cut.tile, True, grain, index * step, span.uniform)


def split_axes(signature: Signature, scope: Scope) -> tuple[str, ...]:
    """The axes that, if reduced, leave several instances of `scope` with partial results."""
    level = signature.levels._distributed.get(scope)
    if level is None or level._shared_by == 1:
        return ()
    extents = dict(zip(signature.axes, signature.extents, strict=True))
    split = set()
    for cut in (*level._cuts, *([level._streamed] if level._streamed else [])):
        extent = extents[cut.axis]
        workers = cut.across or cut.count
        if workers != 1 and (workers or cut.evened_in or extent is None or extent > cut.tile):
            split.add(cut.axis)
    return tuple(axis for axis in signature.axes if axis in split)


def most_sharers(signature: Signature, root: Box, reduced: Collection[str]) -> Int:
    """A bound on the count that `Placement.sharing` gives: the slots that a workspace needs.

    It depends on the extents, so `root` must hold plain ints.
    """
    level = signature.levels._spanning or signature.levels._distributed.get(Scope.CUBE)
    if level is None:
        return 1
    sharers = math.prod(_workers(cut, root) for cut in level._cuts if cut.axis in reduced)
    if level._shared_by and level._streamed and level._streamed.axis in reduced:
        steps = max(_tiles(level._streamed, root), 1)
        work = steps * math.prod(_workers(cut, root) for cut in level._cuts)
        shortest = max(work // level._shared_by, 1)
        sharers *= min(level._shared_by, cdiv(steps - 1, shortest) + 1)
    return max(sharers, 1)


def _check_walk(level: Level, box: Box) -> None:
    if level.scope is not None:
        raise InvalidConfig(f"only a walk can go over a region, not {level}")
    require_axes(level.axes, tuple(box), "the region")
    for cut in level._cuts:
        span = box[cut.axis]
        if span.comb and span.comb[0] != cut.tile:
            raise InvalidConfig(
                f"the region is interleaved along {cut.axis!r} in tiles of {span.comb[0]}, so a "
                f"walk over it must take tiles of that size, not {cut.tile}"
            )
        if cut.count and (span.size is None or cut.count * cut.tile < span.size):
            raise InvalidConfig(
                f"{level} may leave part of the region uncovered along {cut.axis!r}: "
                "walk every tile instead"
            )


def _place_cubes(level: Level, box: Box, instance: Instance) -> Placement:
    indices: dict[str, Int] = {}
    for grid, position in enumerate(instance.cube):
        indices |= _unflatten(position, [cut for cut in level._cuts if cut.grid == grid], box)
    indices = _in_strips(level, indices, box, instance)
    return replace(
        _deal(level, indices, box, instance),
        _sharing=lambda reduced, _: _index_along(reduced, level, indices, box),
    )


def _place_workers(level: Level, box: Box, instance: Instance) -> Placement:
    """A level over the units, planes or plane groups of one cube or of the whole launch."""
    worker = instance.lane if level.scope is Scope.UNIT else instance.plane
    active: Bool = True
    if level._launch_planes:
        worker = instance.cube[0] * level._launch_planes + instance.plane
        if level._launch_plane_dim:
            worker = worker * level._launch_plane_dim + instance.lane
        tiles = math.prod(_workers(cut, box) for cut in level._cuts)
        per_cube = level._launch_planes * (level._launch_plane_dim or 1)
        if not is_plain(tiles) or tiles % per_cube:
            active = worker < tiles
    elif level.scope is Scope.UNIT and level._workers() < instance.plane_dim:
        active = worker < level._workers()
    elif level.group_size > 1:
        worker = worker // level.group_size
    indices = _indices(level, worker, box, instance)
    return replace(
        _deal(level, indices, box, instance),
        active=active,
        _sharing=lambda reduced, _: _index_along(reduced, level, indices, box),
    )


def _place_turns(level: Level, box: Box, instance: Instance) -> Placement:
    """The counter is the turn, from 0."""
    tiles, units = level._workers(), instance.plane_dim
    even = tiles % units == 0
    turns = tiles // units if even else cdiv(tiles - instance.lane, units)

    def cut_all(counters: Sequence[Int]) -> Spans:
        indices = _indices(level, counters[0] * units + instance.lane, box, instance)
        return _deal(level, indices, box, instance)._cut(())

    return Placement(box, ((0, turns, 1),), cut_all, uniform=even)


def _place_shared(level: Level, cubes: int, box: Box, instance: Instance) -> Placement:
    """The counter is the flat index of a tile that this cube's share of the work touches."""
    cube, streamed = instance.cube[0], level._streamed
    tiles = math.prod(_workers(cut, box) for cut in level._cuts)
    if level._round_robin:
        loop = (cube, tiles, cubes)
    else:
        # A tile with no steps counts as one, since some cube must still store its zeros.
        steps = instance.maximum(_tiles(streamed, box), 1) if streamed else 1
        # The first `extra` cubes take one step more, so any cubes with nothing to do come last.
        share, extra = tiles * steps // cubes, tiles * steps % cubes
        start, stop = (c * share + instance.minimum(c, extra) for c in (cube, cube + 1))
        loop = (start // steps, cdiv(stop, steps), 1) if streamed else (start, stop, 1)

    def cut_all(counters: Sequence[Int]) -> Spans:
        spans = _deal(level, _indices(level, counters[0], box, instance), box, instance)._cut(())
        if streamed:
            before = counters[0] * steps
            first = instance.maximum(start - before, 0)
            span = box[streamed.axis]
            spans[streamed.axis] = cut_run(span, first, stop - before, streamed.tile, instance)
        return spans

    def owner(step: Int) -> Int:
        among_longer = step // (share + 1)
        return instance.maximum(among_longer, (step - extra) // instance.maximum(share, 1))

    def sharing(reduced: Collection[str], counters: Sequence[Int]) -> tuple[Int, Int]:
        if streamed is None or streamed.axis not in reduced:
            return _index_along(reduced, level, _indices(level, counters[0], box, instance), box)
        if any(axis in reduced for axis in level.axes):
            raise InvalidConfig(
                f"{level} splits more than one reduced axis among the cubes: walk the others"
            )
        first = owner(counters[0] * steps)
        return cube - first, owner(counters[0] * steps + steps - 1) - first + 1

    return Placement(box, (loop,), cut_all, _sharing=sharing)


def _deal(level: Level, indices: dict[str, Int], box: Box, instance: Instance) -> Placement:
    """The tiles of the worker that has these indices along the level's axes."""
    uniform = level.scope is Scope.CUBE
    spans: Spans = {}
    runs: list[tuple[Cut, Int]] = []
    loops: list[Loop] = []
    for cut in level._cuts:
        span, index = box[cut.axis], indices[cut.axis]
        if cut.reversed and (cut.hands_on or not cut.across):
            index = _workers(cut, box) - 1 - index
        if cut.evened_in:
            spans[cut.axis] = cut_evenly(span, cut, index, instance)
        elif not cut.across:
            inside = cut.count is None or not span.ragged
            spans[cut.axis] = cut_tile(
                span, index * cut.tile, cut.tile, instance, inside=inside, uniform=uniform
            )
        elif cut.hands_on:
            spans[cut.axis] = _hand_on(cut, cut.across, index, box, instance)
        else:
            first, count = _run(cut, cut.across, index, box, instance)
            runs.append((cut, first))
            loops.append((0, count, 1))

    def cut_all(counters: Sequence[Int]) -> Spans:
        tiles = dict(spans)
        for (cut, first), counter in zip(runs, counters, strict=True):
            span = box[cut.axis]
            index = first + (counter * cut.across if cut.interleaved else counter)
            if cut.reversed:
                index = _tiles(cut, box) - 1 - index
            offset = index * (span.comb[1] if span.comb else cut.tile)
            tiles[cut.axis] = cut_tile(
                span, offset, cut.tile, instance, inside=True, uniform=uniform
            )
        return tiles

    same_loops = uniform or all(_divides_evenly(cut, box) for cut, _ in runs)
    return Placement(box, tuple(loops), cut_all, uniform=same_loops)


def _run(cut: Cut, workers: int, index: Int, box: Box, instance: Instance) -> tuple[Int, Int]:
    """A worker's first tile along an axis, and how many it takes: 0 or less for none."""
    tiles = _tiles(cut, box)
    even = _divides_evenly(cut, box)
    if cut.interleaved:
        return index, tiles // workers if even else cdiv(tiles - index, workers)
    run = cdiv(tiles, workers)
    return index * run, run if even else instance.minimum(run, tiles - index * run)


def _hand_on(cut: Cut, cubes: int, index: Int, box: Box, instance: Instance) -> Span:
    """A cube's part of an axis whose tiles a level further in goes through."""
    span, tiles = box[cut.axis], _tiles(cut, box)
    if cut.interleaved:
        part = cut_run(span, index, tiles, cut.tile, instance)
        return replace(part, comb=(cut.tile, cubes * cut.tile))
    run = cdiv(tiles, cubes)
    if span.size and span.size % (cubes * cut.tile) == 0:
        size = run * cut.tile
        return cut_tile(span, index * size, size, instance, inside=True, uniform=True)
    return cut_run(span, index * run, (index + 1) * run, cut.tile, instance)


def _divides_evenly(cut: Cut, box: Box) -> bool:
    """Whether it is known at compile time that all workers have as many tiles."""
    return box[cut.axis].size is not None and bool(_tiles(cut, box) % cut.across == 0)


def _tiles(cut: Cut, box: Box) -> Int:
    span = box[cut.axis]
    if cut.evened_in and span.spacing:
        return span.spacing.tiles
    return cut.count or cdiv(span.length, span.comb[1] if span.comb else cut.tile)


def _workers(cut: Cut, box: Box) -> Int:
    return cut.across or _tiles(cut, box)


def _fastest_first(level: Level) -> Sequence[Cut]:
    if level.scope is Scope.CUBE:
        return sorted(level._cuts, key=lambda cut: cut.grid)
    return level._cuts[::-1]


def _indices(level: Level, worker: Int, box: Box, instance: Instance) -> dict[str, Int]:
    return _in_strips(level, _unflatten(worker, _fastest_first(level), box), box, instance)


def _unflatten(flat: Int, cuts: Sequence[Cut], box: Box) -> dict[str, Int]:
    """An index along each cut, the first one fastest. The slowest needs no division."""
    indices: dict[str, Int] = {cut.axis: 0 for cut in cuts}
    cuts = [cut for cut in cuts if (cut.across or cut.count) != 1]
    for cut in cuts[:-1]:
        workers = _workers(cut, box)
        indices[cut.axis], flat = flat % workers, flat // workers
    if cuts:
        indices[cuts[-1].axis] = flat
    return indices


def _in_strips(
    level: Level, indices: dict[str, Int], box: Box, instance: Instance
) -> dict[str, Int]:
    if not level._strip or len(level._cuts) < 2:
        return indices
    fast, slow = _fastest_first(level)[:2]
    columns, rows = _workers(fast, box), _workers(slow, box)
    flat = indices[slow.axis] * columns + indices[fast.axis]
    column, row = _swizzle(flat, columns, rows, level._strip, instance)
    return indices | {fast.axis: column, slow.axis: row}


def _swizzle(flat: Int, columns: Int, rows: Int, strip: int, instance: Instance) -> tuple[Int, Int]:
    """The column and row of the `flat`th tile, going down one strip of columns after another."""
    left = flat // (rows * strip) * strip
    within = flat - left * rows
    width = strip
    if not is_plain(columns) or columns % strip:
        # The last strip is narrower. Surplus workers lie past it, and must not divide by 0.
        width = instance.maximum(instance.minimum(strip, columns - left), 1)
    return left + within % width, within // width


def _index_along(
    axes: Collection[str], level: Level, indices: dict[str, Int], box: Box
) -> tuple[Int, Int]:
    """A worker's flat index among those that differ from it only along `axes`, and their count."""
    index, count = 0, 1
    for cut in level._cuts:
        if cut.axis in axes:
            index, count = index + indices[cut.axis] * count, count * _workers(cut, box)
    return index, count
