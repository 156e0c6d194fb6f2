"""A partitioning: a space, and the levels that cut it. The launch geometry follows from it."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import lru_cache
from typing import TYPE_CHECKING, Any

from rooftile.errors import InvalidConfig, LaunchError
from rooftile.runtime.symbolic import numbers
from rooftile.tile.kernel.regions import Region, root_region
from rooftile.tile.partition.boxes import PITCH_STEPS, Spacing, cdiv, root_box
from rooftile.tile.partition.level import Level, Scope
from rooftile.tile.partition.levels import Levels
from rooftile.tile.partition.picture import Picture, draw
from rooftile.tile.partition.placement import most_sharers
from rooftile.tile.partition.signature import Signature
from rooftile.tile.partition.space import Space, require_axes, whole_number
from rooftile.tile.partition.table import Table, tabulate

# Equal signatures are then usually one object, which a kernel's cache compares by identity.
_signature = lru_cache(maxsize=4096)(Signature)


@dataclass(frozen=True, slots=True)
class Partitioning:
    """How a problem is cut. `kernel[p](...)` launches the cubes that it calls for."""

    space: Space
    levels: Levels
    _counts: tuple[tuple[str, int], ...] = field(default=(), repr=False)
    _launched: Any = field(default=None, init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        if not isinstance(self.space, Space) or not isinstance(self.levels, Levels):
            given = f"{type(self.space).__name__} and {type(self.levels).__name__}"
            raise InvalidConfig(f"Partitioning takes a Space and Levels, not {given}")
        if not self.levels._reach.keys() <= self.space._extents.keys():
            require_axes(self.levels._reach, self.space.axes, "the space")

    if TYPE_CHECKING:  # in a kernel, it is the region that is the whole space

        def __iter__(self) -> Iterator[Region]: ...

    def dynamic(self, *axes: str) -> Partitioning:
        """The same partitioning, with these axes' extents passed at run time."""
        return Partitioning(self.space.dynamic(*axes), self.levels, self._counts)

    def all_dynamic(self) -> Partitioning:
        """The same partitioning, with all its extents passed at run time."""
        return Partitioning(self.space._with_dynamic(self.space.axes), self.levels, self._counts)

    def with_counts(self, /, **tiles: int) -> Partitioning:
        """The same partitioning, with about this many tiles along axes that are `evened`.

        There are more if one would be larger than the levels say, and fewer if some would be empty.
        The counts are passed at run time.
        """
        for axis, count in tiles.items():
            if axis not in self.levels._evened:
                raise InvalidConfig(
                    f"with_counts() takes the axes that a level has evened(), and {axis!r} is not "
                    f"one: the levels are {self.levels}"
                )
            if type(count) not in (int, numbers.Size) or count < 0:
                tiles[axis] = whole_number(f"the count of tiles along {axis!r}", count, 0)
        counts = dict(self._counts) | tiles
        return Partitioning(self.space, self.levels, tuple(sorted(counts.items())))

    def leaf(self) -> Space:
        """The innermost box."""
        sizes = dict(self.levels._leaf)
        return Space(**{axis: sizes.get(axis, 1) for axis in self.space})

    def box_of(self, scope: Scope) -> Space:
        """What one instance of `scope` covers: its tile, or its longest run of tiles."""
        level = self.level_distributed(scope)
        if level is None:
            raise InvalidConfig(f"no level is distributed over the {scope.value} scope")
        box = self._boxes()[self.levels._stack.index(level)]
        fixed = {
            cut.axis
            for outer in self.levels._stack[: self.levels._stack.index(level) + 1]
            for cut in outer._cuts
            if not cut.across or (outer is not level and not cut.hands_on)
        }
        varying = [axis for axis in self.space._dynamic if axis not in fixed]
        return Space(**box).dynamic(*(a for a in varying if not self.levels._reach_of(a).span))

    def cube_count(self) -> tuple[int, int, int]:
        """The cubes to launch along X, Y and Z. A partial tile counts."""
        level = self.levels._spanning or self.levels._distributed.get(Scope.CUBE)
        if level is None:
            return 1, 1, 1
        extents = self.space._extents
        grid = [1, 1, 1]
        for cut in level._cuts:
            if cut.evened_in:
                grid[cut.grid] *= self._spacing(cut.axis).tiles
            else:
                grid[cut.grid] *= cut.across or -(-extents[cut.axis] // cut.tile)
        x, y, z = grid
        if level._launch_planes:
            return cdiv(x, level._launch_planes * (level._launch_plane_dim or 1)), 1, 1
        if level._shared_by:
            return (level._shared_by if x * y * z else 0), 1, 1
        return x, y, z

    def cube_dim(self, plane_dim: int) -> tuple[int, int, int]:
        """`(plane_dim, planes, 1)`. `launch_units` overrides the plane size."""
        levels = self.levels
        if levels._spanning and levels._spanning._launch_plane_dim:
            plane_dim = levels._spanning._launch_plane_dim
        elif type(plane_dim) is not int or plane_dim < levels._units:
            plane_dim = whole_number("plane_dim", plane_dim)
            if plane_dim < levels._units:
                raise InvalidConfig(
                    f"{levels._distributed[Scope.UNIT]} asks for {levels._units} units, and a "
                    f"plane has {plane_dim}: ask for fewer, or use units_in_turns()"
                )
        return plane_dim, levels._planes, 1

    def fillers(self) -> int:
        """The planes that only fill stages, summed over the levels."""
        return self.levels._fillers

    def planes_per_cube(self) -> int:
        """Working planes plus fillers."""
        return self.levels._planes

    def units(self) -> int:
        """The units per plane that `units()` asks for, or 1. See `unit_cube` for `launch_units`."""
        return self.levels._units

    def walks(self) -> tuple[Level, ...]:
        """The walked levels, outermost first."""
        return self.levels._walks

    def level_distributed(self, scope: Scope) -> Level | None:
        """The one level over `scope`, if there is one."""
        if not isinstance(scope, Scope):
            raise InvalidConfig(f"expected a Scope, such as Scope.PLANE, not {scope!r}")
        return self.levels._distributed.get(scope)

    def unit_cube(self) -> tuple[int, int] | None:
        """`(plane_dim, planes)` under `launch_units`, else None."""
        level = self.levels._spanning
        if level is None or level._launch_plane_dim is None:
            return None
        return level._launch_plane_dim, self.levels._planes

    def overhangs(self, axis: str) -> bool:
        """Whether some level's tile fails to divide what it is handed along this axis."""
        if self.space.is_dynamic(axis):
            raise InvalidConfig(
                f"the axis {axis!r} is dynamic, so whether it overhangs is known only at launch"
            )
        # Each tile is a multiple of those further in, so the outermost one decides.
        ragged = self.space[axis] % self.levels._reach_of(axis).tile != 0
        return ragged or axis in self.levels._evened

    def overhanging(self) -> tuple[str, ...]:
        """All axes that overhang, in the space's order."""
        return tuple(axis for axis in self.space if self.overhangs(axis))

    def sharers(self, *reduced: str) -> int:
        """A bound on the count that `Region.share` gives: the slots that a workspace needs."""
        require_axes(reduced, self.space.axes, "the space")
        signature, extents = self._launch()
        return int(most_sharers(signature, root_box(signature, extents), reduced))

    def table(self) -> Table:
        """The levels as a table: text when printed, HTML in a notebook."""
        return tabulate(self.space, self.levels, self._boxes(), self.cube_count())

    def picture(self, rows: str, columns: str, *, plane_dim: int = 32) -> Picture:
        """An SVG of who owns each leaf tile over two axes, at index 0 of the others.

        It shows up to 4096 leaf tiles.
        """
        plane_dim = self.cube_dim(plane_dim)[0]
        return draw(*self._launch(), self.cube_count(), plane_dim, rows, columns)

    def _boxes(self) -> list[dict[str, int]]:
        """The most that one instance covers at each level: a tile, or a run of them."""
        box = {a: self.levels._reach_of(a).span or extent for a, extent in self.space.items()}
        boxes = []
        for level in self.levels:
            runs = {
                cut.axis: cdiv(cdiv(box[cut.axis], cut.tile), cut.across) * cut.tile
                for cut in level._cuts
                if cut.across
            }
            boxes.append(box | level.tile | runs)
            box |= {c.axis: runs[c.axis] if c.hands_on else c.tile for c in level._cuts}
        return boxes

    def _launch(self) -> tuple[Signature, tuple[int, ...]]:
        """What the kernel is compiled for, and the extents and counts that this launch passes."""
        if self._launched is None:
            object.__setattr__(self, "_launched", self._describe())
        return self._launched  # type: ignore[no-any-return]

    def __reduce__(self) -> tuple[Any, ...]:
        return Partitioning, (self.space, self.levels, self._counts)

    def _spacing(self, axis: str) -> Spacing:
        """Of an evened axis. A size that varies adds no guard to a launch list."""
        cut, extent = self.levels._evened[axis], self.space[axis]
        units = cdiv(extent, cut.evened_in)
        wanted = numbers.maximum(dict(self._counts).get(axis, 1), cdiv(extent, cut.tile))
        walked = any(cut in level._cuts for level in self.levels._walks)
        steps = 1 if walked else PITCH_STEPS
        pitch = numbers.maximum(cdiv(units * steps, numbers.maximum(wanted, 1)), steps)
        return Spacing(cdiv(units * steps, pitch), pitch * (PITCH_STEPS // steps))

    def _describe(self) -> tuple[Signature, tuple[int, ...]]:
        levels, dynamic = self.levels, self.space._dynamic
        static: list[int | None] = []
        passed, overhanging = [], []
        for axis, extent in self.space._extents.items():
            reach = levels._reach_of(axis)
            if reach.span is None:
                if axis in levels._evened or extent % reach.tile:
                    overhanging.append(axis)
            elif extent < reach.span:
                overhanging.append(axis)
            elif extent > reach.span:
                raise LaunchError(
                    f"the levels cover {reach.span} of the {extent} elements along {axis!r} and "
                    f"leave the rest uncovered: add a level that takes every tile, such as "
                    f"walk_every({axis!r}) or cubes({axis!r})"
                )
            if axis in dynamic:
                static.append(None)
                passed.append(extent)
            else:
                static.append(int(extent))
        signature = _signature(levels, self.space.axes, tuple(static), tuple(overhanging))
        passed += [number for axis in levels._evened for number in self._spacing(axis)]
        return signature, tuple(passed)

    @staticmethod
    def _in_kernel(signature: Signature, extents: tuple[Any, ...]) -> Any:
        return root_region(signature, extents, Partitioning)
