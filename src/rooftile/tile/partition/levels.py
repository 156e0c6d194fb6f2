"""The builder that stacks levels, from the leaf outward."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from rooftile.errors import InvalidConfig
from rooftile.tile.partition.level import Cut, Level, Scope
from rooftile.tile.partition.space import require_axes, whole_number


@dataclass(frozen=True, slots=True)
class Reach:
    """How the levels, taken together, cover one axis."""

    tile: int
    """The outermost tile: an extent that isn't a multiple of it overhangs."""
    span: int | None
    """The longest extent that is covered; None if a level takes every tile."""


@dataclass(frozen=True, repr=False)
class Levels:
    """A leaf and the levels around it. Each call gives a new value; iteration is outermost first.

    The builder keeps a running tile size per axis, which a stated count multiplies. A level that
    takes every tile of an axis closes it.
    """

    _leaf: tuple[tuple[str, int], ...]
    _stack: tuple[Level, ...] = ()

    @staticmethod
    def leaf(**sizes: int) -> Levels:
        """Start from the innermost box. An axis that isn't named has size 1."""
        checked = {axis: whole_number(f"the size of {axis!r}", n) for axis, n in sizes.items()}
        return Levels(tuple(sorted(checked.items())))

    def walk(self, /, **counts: int) -> Levels:
        """One instance takes this many tiles in turn, the first axis in the outermost loop."""
        return self._add(Level(None, self._counted("walk", counts)))

    def walk_every(self, *axes: str) -> Levels:
        """One instance takes as many tiles as cover these axes."""
        return self._add(Level(None, self._every("walk_every", axes)))

    def units(self, /, **counts: int) -> Levels:
        """One tile per unit of a plane, the last axis on neighbouring units."""
        return self._add(Level(Scope.UNIT, self._counted("units", counts)))

    def units_in_turns(self, /, **counts: int) -> Levels:
        """This many tiles, round robin over however many units the plane has."""
        cuts = self._counted("units_in_turns", counts)
        return self._add(Level(Scope.UNIT, cuts, _in_turns=True))

    def planes(self, /, **counts: int) -> Levels:
        """One tile per plane."""
        return self._add(Level(Scope.PLANE, self._counted("planes", counts)))

    def plane_groups(self, size: int, /, **counts: int) -> Levels:
        """One tile per group of `size` consecutive planes."""
        size = whole_number("the size of a plane group", size)
        cuts = self._counted("plane_groups", counts)
        return self._add(Level(Scope.PLANE_GROUP, cuts, group_size=size))

    def planes_across(self, /, **planes: int) -> Levels:
        """Every tile of an axis, in runs over this many planes."""
        counted = self._counted("planes_across", planes)
        cuts = tuple(Cut(cut.axis, cut.tile, across=cut.count) for cut in counted)
        return self._add(Level(Scope.PLANE, cuts))

    def cubes(self, *axes: str) -> Levels:
        """Every tile, one per cube. The axes go on grid X, Y and Z in that order."""
        if len(axes) > 3:
            raise InvalidConfig(
                f"cubes() takes up to three axes, not {len(axes)}: give the rest to .batches()"
            )
        every = self._every("cubes", axes) if axes else ()
        cuts = tuple(Cut(cut.axis, cut.tile, grid=grid) for grid, cut in enumerate(every))
        return self._add(Level(Scope.CUBE, cuts))

    def launch_planes(self, *axes: str, planes: int) -> Levels:
        """Every tile, one per plane of the whole launch, in cubes of `planes` planes."""
        cuts = self._every("launch_planes", axes)
        return self._add(Level(Scope.PLANE, cuts, _launch_planes=whole_number("planes", planes)))

    def launch_units(self, *axes: str, plane_dim: int, planes: int) -> Levels:
        """Every tile, one per unit of the whole launch, in cubes of `plane_dim` by `planes`."""
        level = Level(
            Scope.UNIT,
            self._every("launch_units", axes),
            _launch_planes=whole_number("planes", planes),
            _launch_plane_dim=whole_number("plane_dim", plane_dim),
        )
        return self._add(level)

    def batches(self, *axes: str) -> Levels:
        """On cubes: one cube per index of these axes, on grid Z."""
        level = self._cube_level("batches")
        cuts = [Cut(c.axis, c.tile, grid=2, batch=True) for c in self._every("batches", axes)]
        return self._amend(_cuts=(*level._cuts, *cuts))

    def flattened(self) -> Levels:
        """On cubes: all of them lie along grid X, which on a GPU may be far longer than Y and Z."""
        cuts = self._cube_level("flattened")._cuts
        return self._amend(_cuts=tuple(replace(cut, grid=0) for cut in cuts))

    def across(self, /, **cubes: int) -> Levels:
        """On cubes: an axis, even a walked one, goes in runs to this many cubes (split-K)."""
        level = self._cube_level("across")
        if not cubes:
            raise InvalidConfig("across() needs an axis and a count, as in across(k=4)")
        cuts = {cut.axis: cut for cut in level._cuts}
        for axis, count in cubes.items():
            if axis not in cuts:
                reach = self._reach_of(axis)
                grid = min(sum(not cut.batch for cut in cuts.values()), 2)
                evened = self._evened.get(axis)
                tile = (evened and evened.evened_in) or reach.span or reach.tile
                cuts[axis] = Cut(axis, tile, hands_on=reach.span is None, grid=grid)
            cuts[axis] = replace(cuts[axis], across=whole_number(f"across({axis}=)", count))
        # Batches stay last, so that the order of the two calls changes nothing.
        return self._amend(_cuts=tuple(sorted(cuts.values(), key=lambda cut: cut.batch)))

    def shared_by(self, cubes: int) -> Levels:
        """On cubes: all the work is one flat sequence, split among this many cubes (stream-K).

        The sequence holds each tile's steps along the first axis of the outermost `walk_every`.
        """
        self._cube_level("shared_by")
        walked = (c for level in self._walks for c in level._cuts if c.count is None)
        streamed = next((Cut(cut.axis, cut.tile) for cut in walked), None)
        cubes = whole_number("shared_by()", cubes)
        return self._amend(_shared_by=cubes, _streamed=streamed, _round_robin=False)

    def swizzled(self, width: int) -> Levels:
        """Take the tiles in strips this wide, so that neighbours in time share their inputs."""
        self._last("swizzled")
        return self._amend(_strip=whole_number("the width of a strip", width))

    def reversed(self, *axes: str) -> Levels:
        """Take the last tiles first along these axes, or along all of the level's."""
        level = self._last("reversed")
        require_axes(axes, level.axes, f"the level {level}")
        cuts = (replace(c, reversed=True) if c.axis in axes or not axes else c for c in level._cuts)
        return self._amend(_cuts=tuple(cuts))

    def interleaved(self, *axes: str) -> Levels:
        """Deal the tiles round robin in place of runs, along these axes or all that have runs.

        With no axis after `shared_by`, the cubes take whole tiles round robin.
        """
        level = self._last("interleaved")
        if level._shared_by and not axes:
            return self._amend(_round_robin=True, _streamed=None)
        require_axes(axes, level.axes, f"the level {level}")
        runs = [cut.axis for cut in level._cuts if cut.across]
        if not runs or any(axis not in runs for axis in axes):
            raise InvalidConfig(
                f"interleaved() replaces runs, and {level} has none along {axes or 'any axis'}: "
                "put it after across() or planes_across()"
            )
        chosen = axes or runs
        cuts = (replace(c, interleaved=True) if c.axis in chosen else c for c in level._cuts)
        return self._amend(_cuts=tuple(cuts))

    def evened(self, *axes: str) -> Levels:
        """On `cubes` or `walk_every`: tiles of about one size, in place of a short last one.

        The stated size is then the most that a tile has, and `Partitioning.with_counts` may ask
        for more and smaller ones at run time. Each is made of whole tiles of the level below.
        """
        level = self._last("evened")
        require_axes(axes, level.axes, f"the level {level}")
        chosen = axes or [cut.axis for cut in level._cuts if not cut.batch and not cut.hands_on]
        if level.scope not in (None, Scope.CUBE) or any(cut.count for cut in level._cuts):
            raise InvalidConfig(f"evened() goes on cubes() or walk_every(), not on {level}")
        below = {cut.axis: cut.tile for inner in self._stack[:0:-1] for cut in inner._cuts}
        cuts = (
            replace(cut, evened_in=below.get(cut.axis, 1)) if cut.axis in chosen else cut
            for cut in level._cuts
        )
        return self._amend(_cuts=tuple(cuts))

    def filled_by(self, planes: int) -> Levels:
        """On a walk: this many extra planes that only fill its stages."""
        level = self._last("filled_by")
        if level.scope is not None:
            raise InvalidConfig(f"filled_by() goes on a walk, not on {level}")
        planes = whole_number("filled_by()", planes, 0)
        return self._amend(fillers=planes) if planes else self

    def _counted(self, call: str, counts: dict[str, int]) -> tuple[Cut, ...]:
        return tuple(
            Cut(cut.axis, cut.tile, whole_number(f"{call}({cut.axis}=)", counts[cut.axis]))
            for cut in self._every(call, tuple(counts))
        )

    def _every(self, call: str, axes: tuple[str, ...]) -> tuple[Cut, ...]:
        if not axes:
            raise InvalidConfig(f"{call}() needs at least one axis")
        cuts = []
        for axis in axes:
            if not isinstance(axis, str):
                raise InvalidConfig(f"{call}() takes the names of axes, not {axis!r}")
            if axes.count(axis) > 1:
                raise InvalidConfig(f"{call}() names the axis {axis!r} twice")
            span = self._reach_of(axis).span
            if span is None:
                raise InvalidConfig(
                    f"{call}() can't cut the axis {axis!r}: it is closed, since a level already "
                    "takes every tile of it. Only .across() on cubes splits a closed axis"
                )
            cuts.append(Cut(axis, span))
        return tuple(cuts)

    def _last(self, call: str) -> Level:
        if not self._stack:
            raise InvalidConfig(f"{call}() goes on a level, and there is only the leaf so far")
        return self._stack[0]

    def _cube_level(self, call: str) -> Level:
        level = self._last(call)
        if level.scope is not Scope.CUBE:
            raise InvalidConfig(f"{call}() goes on cubes(), not on {level}")
        return level

    def _amend(self, **changes: Any) -> Levels:
        level = replace(self._stack[0], **changes)
        if level._shared_by and any(cut.across for cut in level._cuts):
            raise InvalidConfig("across() and shared_by() both split the cubes' work: choose one")
        levels = Levels(self._leaf, (level, *self._stack[1:]))
        for cut in filter(None, (*level._cuts, level._streamed)):
            dealt = cut is level._streamed or cut.interleaved or (cut.across and not cut.hands_on)
            if dealt and cut.axis in levels._evened:
                raise InvalidConfig(
                    f"{level} deals out tiles of {cut.axis!r} by their size, so they can't be "
                    "evened"
                )
        return levels

    def _add(self, level: Level) -> Levels:
        for inner in self._stack:
            if cause := _clash(level, inner):
                raise InvalidConfig(f"{level} can't go around {inner}: {cause}")
        return Levels(self._leaf, (level, *self._stack))

    def _reach_of(self, axis: str) -> Reach:
        return self._reach.get(axis, _UNNAMED)

    @cached_property
    def _reach(self) -> dict[str, Reach]:
        reach = {axis: Reach(size, size) for axis, size in self._leaf}
        for level in self._stack[::-1]:
            for cut in level._cuts:
                reach[cut.axis] = Reach(cut.tile, cut.count and cut.count * cut.tile)
        return reach

    @cached_property
    def _evened(self) -> dict[str, Cut]:
        return {cut.axis: cut for level in self._stack for cut in level._cuts if cut.evened_in}

    @cached_property
    def _distributed(self) -> dict[Scope, Level]:
        return {level.scope: level for level in self._stack if level.scope is not None}

    @cached_property
    def _walks(self) -> tuple[Level, ...]:
        return tuple(level for level in self._stack if level.scope is None)

    @cached_property
    def _spanning(self) -> Level | None:
        """The level that spans the whole launch, if there is one."""
        return self._stack[0] if self._stack and self._stack[0]._launch_planes else None

    @cached_property
    def _fillers(self) -> int:
        return sum(level.fillers for level in self._stack)

    @cached_property
    def _planes(self) -> int:
        for level in self._stack:
            if level._launch_planes:
                return level._launch_planes
            if level.scope in _PLANE_SCOPES:
                return level._workers() * level.group_size + self._fillers
        return 1 + self._fillers

    @cached_property
    def _units(self) -> int:
        level = self._distributed.get(Scope.UNIT)
        if level is None or level._in_turns or level._launch_plane_dim:
            return 1
        return level._workers()

    @cached_property
    def _hash(self) -> int:
        return hash((self._leaf, self._stack))

    def __hash__(self) -> int:
        return self._hash

    def __reduce__(self) -> tuple[Any, ...]:
        # Leaves the caches behind: a string's hash differs from one process to the next.
        return Levels, (self._leaf, self._stack)

    def __bool__(self) -> bool:
        # A bare leaf has no levels, but `levels or default` must not drop it.
        return True

    def __len__(self) -> int:
        return len(self._stack)

    def __iter__(self) -> Iterator[Level]:
        return iter(self._stack)

    def __getitem__(self, index: int) -> Level:
        return self._stack[index]

    def __repr__(self) -> str:
        leaf = ", ".join(f"{axis}={size}" for axis, size in self._leaf)
        return ".".join([f"Levels.leaf({leaf})", *map(repr, self._stack[::-1])])


_UNNAMED = Reach(1, 1)
_PLANE_SCOPES = (Scope.PLANE, Scope.PLANE_GROUP)


def _clash(outer: Level, inner: Level) -> str | None:
    """Why these two levels can't be in one stack, if they can't."""
    if inner._launch_planes:
        return "a level that spans the launch must be outermost"
    if outer._launch_planes and inner.scope is Scope.CUBE:
        return "a level that spans the launch decides the cubes, so there can be no cube level"
    if outer._launch_planes and inner.fillers:
        return "a level that spans the launch gives every plane work, so there can be no fillers"
    if outer._launch_plane_dim and inner.scope in _PLANE_SCOPES:
        return "launch_units() decides the planes, so there can be no plane or plane group level"
    if outer.scope is not None and outer.scope is inner.scope:
        return f"that makes two levels over one scope, the {outer.scope.value}"
    if outer.scope in _PLANE_SCOPES and inner.scope in _PLANE_SCOPES:
        return "a plane group level can't stand beside a plane level"
    return None
