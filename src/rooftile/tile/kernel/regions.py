"""Regions: a partitioning as a kernel sees it, one level at a time."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from rooftile.errors import CompileError
from rooftile.ir.tiles import Team
from rooftile.language import api as rt
from rooftile.language.core.trace import active
from rooftile.language.core.values import Value, cast_op, to_index
from rooftile.language.flow.loops import Range
from rooftile.tile.kernel.masking import only_if
from rooftile.tile.kernel.masks import counting
from rooftile.tile.kernel.partial_results import Audit
from rooftile.tile.kernel.presence import Edge
from rooftile.tile.kernel.tiles import Tile, tile_of
from rooftile.tile.partition.boxes import (
    Box,
    Instance,
    Int,
    Span,
    as_interior,
    cdiv,
    is_interior,
    is_plain,
    root_box,
)
from rooftile.tile.partition.level import Level, Scope
from rooftile.tile.partition.levels import Levels
from rooftile.tile.partition.placement import Loop, Placement, place, place_walk, split_axes
from rooftile.tile.partition.roles import PlaneRoles
from rooftile.tile.partition.signature import Signature
from rooftile.tile.partition.space import Space, require_axes


class Turn(NamedTuple):
    """Which of one instance's tiles a region is, along one axis or (None) along all at once."""

    axis: str | None
    which: Int
    of: int | None  # None: a count that the levels don't fix


@dataclass(frozen=True, eq=False)
class Tiling:
    """What all the regions of one kernel share."""

    signature: Signature
    root: Box
    roles: PlaneRoles

    @property
    def instance(self) -> Instance:
        cube = rt.cube_pos(0), rt.cube_pos(1), rt.cube_pos(2)
        plane = rt.plane_pos() - self.roles.load_only * self.roles.loaders_first
        return Instance(cube, plane, rt.lane(), rt.plane_dim(), rt)

    @property
    def is_main(self) -> Any:
        return not self.roles.load_only or self.roles.is_loader(rt.plane_pos()) ^ True


@dataclass(eq=False, repr=False)
class Region:
    """One instance's tile at some level. Iterating it gives the next level's regions."""

    _launch: Tiling
    _box: Box
    _depth: int = 0  # the index of the next level
    _turns: tuple[Turn, ...] = ()
    _scopes: frozenset[Scope] = frozenset()  # those distributed on the way here
    _main_only: bool = False  # whether fillers are masked off by now
    _share: Callable[[Collection[str]], tuple[Int, Int]] = lambda reduced: (0, 1)
    _path: tuple[object, ...] = ()  # a token for each region on the way here
    _detached: bool = False  # whether a walk of the kernel's own has left the levels behind
    _stopped: tuple[str, ...] = ()  # the axis of each `until` on the way here
    _row_of: Region | None = None  # the block of an accumulator, if this is one of its rows
    _walked: frozenset[str] = frozenset()  # the axes along which a loop on the way here has gone

    def origin(self, axis: str) -> Int:
        """Where the region starts along an axis of the space."""
        return self._span(axis).origin

    def size(self, axis: str) -> Int:
        """How much of the region lies inside the space along this axis."""
        span = self._span(axis)
        if span.comb:
            (tile, stride), reach = span.comb, rt.maximum(span.length, 0)
            return reach // stride * tile + rt.minimum(reach % stride, tile)
        return rt.maximum(span.length, 0) if span.ragged or span.size is None else span.size

    def shape(self, *axes: str) -> dict[str, int]:
        """The sizes of its tiles along these axes, with what overhangs."""
        return {axis: self._static_size(axis) for axis in axes}

    def indices(self, axis: str) -> Tile:
        """The coordinates along this axis, as a 1-D tile."""
        size = self._static_size(axis)
        steps: Any = Value(cast_op(counting(axis, size), active().weak_int), True)
        return self._place(tile_of(self.origin(axis) + steps, {axis: size}))

    def until(self, **stops: Int) -> Region:
        """The part of the region before these coordinates. A walk over it ends there."""
        box = dict(self._box)
        for axis, stop in stops.items():
            span, stop = self._plain_span(axis, "until"), _coordinate(stop)
            grain = math.gcd(span.grain, stop - span.origin) if is_plain(stop - span.origin) else 1
            end = rt.minimum(span.end, stop)
            box[axis] = replace(span, end=end, ragged=span.size is not None, grain=grain)
        return replace(self._part(box), _stopped=(*self._stopped, *stops))

    def since(self, **starts: Int) -> Region:
        """The part of the region from these coordinates on. Its tiles and its steps start there."""
        box, turns = dict(self._box), [Turn(axis, 0, None) for axis in starts]
        for axis, start in starts.items():
            span = self._plain_span(axis, "since")
            origin = rt.maximum(span.origin, _coordinate(start))
            box[axis] = replace(span, origin=origin, ragged=span.size is not None, grain=1)
        return replace(self._part(box), _turns=(*self._turns, *turns))

    def share(self, *reduced: str) -> tuple[Int, Int]:
        """This cube's index among those that split these axes of its tile, and their count."""
        require_axes(reduced, tuple(self._box), "the space")
        return self._share(reduced)

    def over(self, level: Level) -> Iterator[Region]:
        """Walk a level of the kernel's own, such as `Level.every(k=8)`."""
        if not isinstance(level, Level):
            raise CompileError(f"over() takes a level, such as Level.every(k=8), not {level!r}")
        placement = place_walk(level, self._box, self._launch.instance)
        # The levels below were stated for the whole region, and cannot deal out a part of it.
        dealt = {axis for below in self._below if below.scope for axis in below.axes}
        depth = len(self._levels) if dealt & {*level.axes} else self._depth
        return _regions(self, level, placement, depth, own=True)

    def __iter__(self) -> Iterator[Region]:
        return self._next()

    def __repr__(self) -> str:
        return f"a region at level {self._depth}"

    @property
    def _levels(self) -> Levels:
        return self._launch.signature.levels

    @property
    def _below(self) -> Sequence[Level]:
        return list(self._levels)[self._depth :]

    def _span(self, axis: str) -> Span:
        require_axes((axis,), tuple(self._box), "the space")
        return self._box[axis]

    def _plain_span(self, axis: str, what: str) -> Span:
        if (span := self._span(axis)).comb:
            raise CompileError(f"{what}() cannot cut {axis!r}, along which cubes are interleaved")
        return replace(span, occupied=False)

    def _place(self, tile: Tile, filled: bool = False) -> Tile:
        """The tile as this region's: it knows what overhangs, and which axes others share."""
        audit, signature, edges = Audit.current(), self._launch.signature, {}
        for axis, size in tile._sizes.items():
            span, inside = self._box[axis], size
            if span.ragged and not filled:
                inside = rt.i32(rt.minimum(rt.maximum(span.length, 0), size))
            above = [scope for scope in Scope if scope in self._scopes]
            splitting = [scope for scope in above if axis in split_axes(signature, scope)]
            bits = sum(audit.bit_of(self._levels._distributed[scope]) for scope in splitting)
            moves = axis in self._walked or any(turn.axis == axis for turn in self._turns)
            walked = span.ragged and not filled and (moves or axis in self._stopped)
            edges[axis] = Edge(0, inside, placed=not filled, split=bits, walked=walked)
        return replace(tile, _presence=tile._presence.with_edges(edges))

    def _part(self, box: Box) -> Region:
        """A region at the same level that comes from this one."""
        return replace(self, _box=box, _path=(*self._path, object()))

    def _lies_in(self, outer: Region) -> bool:
        return self._path[: len(outer._path)] == outer._path

    def _is_regular(self, axis: str, below: Region) -> bool:
        """Whether only the partitioning's levels have cut this axis since that region."""
        turns, stopped = self._turns[len(below._turns) :], self._stopped[len(below._stopped) :]
        return axis not in stopped and not any(t.axis == axis and t.of is None for t in turns)

    def _static_size(self, axis: str) -> int:
        span = self._span(axis)
        if span.size is None or span.comb:
            raise CompileError(
                f"this region's size along {axis!r} is only known at run time. "
                "Go down to a level that cuts that axis into tiles"
            )
        return span.size

    def _next(self, only: Collection[str] | None = None) -> Iterator[Region]:
        """The next level's regions. With `only`, other axes are not gone through."""
        if not self._below:
            raise CompileError(
                "this region is a leaf, with no level below it. Use region.over(Level.every(...))"
            )
        level, instance = self._below[0], self._launch.instance
        if only is not None and level.scope is None:
            level = replace(level, _cuts=tuple(cut for cut in level._cuts if cut.axis in only))
            placement = place_walk(level, self._box, instance)
        else:
            placement = place(self._launch.signature, self._depth, self._box, instance)
            runs = [cut.axis for cut in level._cuts if cut.across and not cut.hands_on]
            if only is not None and runs and not level._shared_by:
                pairs = zip(runs, placement.loops, strict=True)
                loops = tuple(loop if axis in only else (0, 1, 1) for axis, loop in pairs)
                placement = replace(placement, loops=loops)
        return _regions(self, level, placement, self._depth + 1)

    def _child(
        self, level: Level, placement: Placement, counters: Sequence[Int], depth: int, own: bool
    ) -> Region:
        box = placement.tile(*counters)
        turns = _turns(level, self._box, box, counters)
        child = replace(
            self,
            _box=box,
            _depth=depth,
            _turns=(*self._turns, *(t._replace(of=None) if own else t for t in turns)),
            _scopes=self._scopes | ({level.scope} if level.scope else set()),
            _path=(*self._path, object()),
            _detached=self._detached or (own and depth != self._depth),
        )
        if any(isinstance(counter, Value) for counter in counters):
            child._walked |= {axis for axis, span in box.items() if span is not self._box[axis]}
        if level._launch_plane_dim:
            child._scopes |= {Scope.PLANE}
        if level.scope is Scope.CUBE or level._launch_planes:
            child._share = lambda reduced: placement.sharing(reduced, *counters)
        return child

    def _team(self) -> Team:
        """The units that hold this region, and how the levels below deal it out among them."""
        roles = self._launch.roles
        planes, group, first = roles.main, 1, roles.load_only * roles.loaders_first
        cuts: dict[bool, tuple[tuple[str, int], ...]] = {True: (), False: ()}
        for level in self._levels:
            by_plane = level.scope in (Scope.PLANE, Scope.PLANE_GROUP) or level._launch_planes
            group = level.group_size if by_plane else group
            if by_plane and level.scope in self._scopes:
                planes = level.group_size
            elif level.scope not in (None, Scope.CUBE, *self._scopes) and not level._launch_planes:
                counts = ((cut.axis, cut.across or cut.count or 1) for cut in level._cuts)
                cuts[level.scope is not Scope.UNIT] = tuple(counts)
        working = range(first, first + roles.main)
        return Team(planes, Scope.UNIT not in self._scopes, working, group, cuts[True], cuts[False])

    def _spare_workers(self) -> tuple[Int, int]:
        """This unit's index among those that hold this same region, and how many they are."""
        instance, planes = self._launch.instance, self._team().planes
        plane = 0 if planes == 1 else instance.plane % planes
        if Scope.UNIT in self._scopes:
            return plane, planes
        return plane * instance.plane_dim + instance.lane, planes * instance.plane_dim


def _coordinate(given: Any) -> Int:
    op = to_index(given, "a region's bound")
    return Value(op, True) if op.constant is None else op.constant


def _turns(level: Level, outer: Box, inner: Box, counters: Sequence[Int]) -> list[Turn]:
    if level._in_turns:
        return [Turn(None, counters[0], cdiv(level._workers(), rt.plane_dim()))]
    runs = [c for c in level._cuts if level.scope is None or (c.across and not c.hands_on)]
    turns = []
    for i, cut in enumerate([] if level.scope is Scope.CUBE else runs):
        size = outer[cut.axis].size
        tiles = (
            None if size is None or cut.evened_in else cdiv(cdiv(size, cut.tile), cut.across or 1)
        )
        index = counters[i] if cut.across else inner[cut.axis].offset // cut.tile
        turns.append(Turn(cut.axis, index, tiles))
    return turns


def _counters(start: Int, stop: Int, step: int) -> Any:
    once = is_plain(start) and is_plain(stop) and len(range(start, stop, step)) == 1
    return (start,) if once else Range(start, stop, step)


@rt.function
def nest(loops: Sequence[Loop]) -> Iterator[tuple[Int, ...]]:
    """The counters of nested run-time loops."""
    if not loops:
        yield ()
        return
    for first in _counters(*loops[0]):
        for rest in nest(loops[1:]):
            yield (first, *rest)


@rt.function
def _regions(
    region: Region, level: Level, placement: Placement, depth: int, own: bool = False
) -> Iterator[Region]:
    below_cube = level.scope not in (None, Scope.CUBE) or depth == len(region._levels)
    masks_fillers = below_cube and not region._main_only and not own
    for _ in only_if(placement.active & (region._launch.is_main if masks_fillers else True)):
        for counters in nest(placement.loops):
            child = region._child(level, placement, counters, depth, own)
            yield replace(child, _main_only=region._main_only or masks_fillers)


@rt.function
def by_edge(box: Box) -> Iterator[Box]:
    """The box twice over: once with no masks for where it lies inside the space, and once as is."""
    inside = is_interior(box)
    if inside:
        yield as_interior(box)
    else:
        yield box


def cut_box(box: Box, shape: dict[str, int], offsets: dict[str, Int]) -> Box:
    """The part of `box` of this shape at these offsets."""
    cut = dict(box)
    for axis, size in shape.items():
        span = box[axis]
        if size != span.size:
            origin = span.origin + offsets[axis]
            ragged = span.ragged or span.size is None or span.size % size != 0
            end = rt.minimum(origin + size, span.end) if ragged else origin + size
            cut[axis] = Span(origin, end, size, ragged, math.gcd(span.grain, size), offsets[axis])
    return cut


def unravel(index: Int, counts: dict[str, int]) -> dict[str, Int]:
    """An index along each axis, with the last fastest."""
    places: dict[str, Int] = dict.fromkeys(counts, 0)
    varying = [axis for axis, count in counts.items() if count > 1]
    for axis in reversed(varying[1:]):
        index, places[axis] = index // counts[axis], index % counts[axis]
    return places | dict.fromkeys(varying[:1], index)


def largest_divisor(number: int, most: int) -> int:
    return next(d for d in range(max(1, min(number, most)), 0, -1) if number % d == 0)


@dataclass(eq=False, repr=False)
class Root(Region):
    """A Partitioning inside a kernel: the region that is the whole space."""

    _on_host: Callable[[Space, Levels], object] = field(kw_only=True)  # makes a Partitioning

    @property
    def levels(self) -> Levels:
        return self._levels

    @property
    def space(self) -> dict[str, Int]:
        """Each axis's extent, which is a run-time value if it is dynamic."""
        return {axis: span.end for axis, span in self._launch.root.items()}

    def with_roles(self, roles: PlaneRoles) -> Root:
        """The same partitioning, with these ids for its main and load-only planes."""
        have = self._launch.roles
        if (roles.main, roles.load_only) != (have.main, have.load_only):
            raise CompileError(
                f"{roles} does not match the levels, which have {have.main} working planes and "
                f"{have.load_only} fillers. Pass roles.load_only to filled_by"
            )
        return replace(self, _launch=replace(self._launch, roles=roles))

    def __getattr__(self, name: str) -> Any:
        signature = self._launch.signature
        varies = None in signature.extents or signature.levels._evened
        if name not in _FROM_LEVELS and (varies or name.startswith("_")):
            raise AttributeError(f"a Partitioning with dynamic extents has no {name} in a kernel")
        extents = {a: n or 0 for a, n in zip(signature.axes, signature.extents, strict=True)}
        return getattr(self._on_host(Space(**extents), signature.levels), name)


_FROM_LEVELS = (
    "leaf fillers planes_per_cube cube_dim units walks level_distributed unit_cube".split()
)


def root_region(
    signature: Signature, extents: Sequence[Int], on_host: Callable[[Space, Levels], object]
) -> Root:
    levels = signature.levels
    if (rt.cube_dim(0), rt.cube_dim()) != (rt.plane_dim(), rt.plane_dim() * levels._planes):
        raise CompileError("a kernel that takes a partitioning is launched by it: kernel[p](...)")
    roles = PlaneRoles(levels._planes - levels._fillers, levels._fillers)
    box = dict(root_box(signature, extents))
    for axis, span in box.items():
        if span.ragged and span.size:  # so that no code is compiled for a whole tile
            box[axis] = replace(span, end=Instance(arithmetic=rt).minimum(span.end, span.size - 1))
    return Root(Tiling(signature, box, roles), box, _on_host=on_host)
