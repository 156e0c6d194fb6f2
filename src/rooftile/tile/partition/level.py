"""A level: one cut of a box into tiles, and who takes them."""

from __future__ import annotations

import enum
import math
from dataclasses import dataclass

from rooftile.errors import InvalidConfig
from rooftile.tile.partition.space import whole_number


class Scope(enum.Enum):
    """The workers that a level's tiles are distributed over."""

    UNIT = "unit"
    PLANE = "plane"
    PLANE_GROUP = "plane group"
    CUBE = "cube"


@dataclass(frozen=True, slots=True)
class Cut:
    """What a level does to one axis."""

    axis: str
    tile: int
    count: int | None = None
    """How many tiles there are; None for as many as cover the axis."""
    across: int | None = None
    """How many workers share the tiles, if each takes a run of them and not just one."""
    hands_on: bool = False
    """A worker gets its run as one box, because a level further in goes through the tiles."""
    grid: int = 0
    """On cubes: X, Y or Z."""
    batch: bool = False
    reversed: bool = False
    interleaved: bool = False
    evened_in: int | None = None
    """If the tiles are of about one size, at most `tile`: what their sizes are multiples of."""


@dataclass(frozen=True, slots=True, repr=False)
class Level:
    """Cuts the box that it is handed into tiles. Axes that it doesn't name pass through whole."""

    scope: Scope | None
    """Who the tiles are distributed over; None if one instance walks them."""
    _cuts: tuple[Cut, ...]
    fillers: int = 0
    """Extra planes that only fill this walk's stages."""
    group_size: int = 1
    """The planes in a plane group."""
    _in_turns: bool = False
    _launch_planes: int | None = None
    _launch_plane_dim: int | None = None
    _shared_by: int | None = None
    _streamed: Cut | None = None
    """The walked axis whose steps are part of `shared_by`'s flat sequence."""
    _round_robin: bool = False
    _strip: int | None = None

    @staticmethod
    def every(**tile: int) -> Level:
        """A free-standing walk over every tile of this size, for `region.over(level)`."""
        if not tile:
            raise InvalidConfig("Level.every() needs a tile size, as in Level.every(k=8)")
        sizes = {axis: whole_number(f"the size of {axis!r}", n) for axis, n in tile.items()}
        return Level(None, tuple(Cut(axis, size) for axis, size in sizes.items()))

    @property
    def axes(self) -> tuple[str, ...]:
        """The axes that this level cuts."""
        return tuple(cut.axis for cut in self._cuts)

    @property
    def tile(self) -> dict[str, int]:
        """The size of one tile along each axis that this level cuts."""
        return {cut.axis: cut.tile for cut in self._cuts}

    @property
    def counts(self) -> dict[str, int | None]:
        """The number of tiles along each axis; None where the level takes every tile."""
        return {cut.axis: cut.count for cut in self._cuts}

    def _workers(self) -> int:
        """How many units, planes or groups of a cube a level over one of those scopes names."""
        return math.prod(cut.across or cut.count or 1 for cut in self._cuts)

    def __repr__(self) -> str:
        """The builder calls that state this level."""
        calls = [self._first_call()]
        if batches := [repr(cut.axis) for cut in self._cuts if cut.batch]:
            calls.append(f"batches({', '.join(batches)})")
        if self.scope is Scope.CUBE:
            calls += [f"across({cut.axis}={cut.across})" for cut in self._cuts if cut.across]
        if self._shared_by:
            calls.append(f"shared_by({self._shared_by})")
        if self._round_robin:
            calls.append("interleaved()")
        if self._strip:
            calls.append(f"swizzled({self._strip})")
        calls += [f"reversed({cut.axis!r})" for cut in self._cuts if cut.reversed]
        calls += [f"interleaved({cut.axis!r})" for cut in self._cuts if cut.interleaved]
        if evened := [repr(cut.axis) for cut in self._cuts if cut.evened_in]:
            calls.append(f"evened({', '.join(evened)})")
        if self.fillers:
            calls.append(f"filled_by({self.fillers})")
        return ".".join(calls)

    def _first_call(self) -> str:
        cuts = [cut for cut in self._cuts if not cut.batch and not cut.hands_on]
        names = ", ".join(repr(cut.axis) for cut in cuts)
        counts = ", ".join(f"{cut.axis}={cut.across or cut.count}" for cut in cuts)
        if self._launch_plane_dim:
            grouping = f"plane_dim={self._launch_plane_dim}, planes={self._launch_planes}"
            return f"launch_units({names}, {grouping})"
        if self._launch_planes:
            return f"launch_planes({names}, planes={self._launch_planes})"
        match self.scope:
            case None:
                return f"walk({counts})" if cuts[0].count else f"walk_every({names})"
            case Scope.UNIT:
                return f"units_in_turns({counts})" if self._in_turns else f"units({counts})"
            case Scope.PLANE:
                return f"planes_across({counts})" if cuts[0].across else f"planes({counts})"
            case Scope.PLANE_GROUP:
                return f"plane_groups({self.group_size}, {counts})"
            case Scope.CUBE:
                return f"cubes({names})"
