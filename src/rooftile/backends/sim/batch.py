"""The cubes that run at once, and the names of their units.

Every value and mask is an array with the axes (cube, plane, lane, vector element). An axis along
which it is known not to vary has length 1, so uniform values cost next to nothing. Under `over`,
each unit is a cube of its own.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from rooftile.ir.nodes import Op, Program
from rooftile.ir.numerics import Values

CUBE, PLANE, LANE, ELEMENT = range(4)
UNIFORM = (1, 1, 1, 1)


def along(axis: int, values: Values) -> Values:
    """`values`, laid along one axis."""
    return values.reshape([-1 if each == axis else 1 for each in range(4)])


def first(mask: Values, *arrays: Values) -> list[Any]:
    """Each array's element at the first place where `mask` is true."""
    mask, *spread = np.broadcast_arrays(mask, *arrays)
    place = np.unravel_index(mask.argmax(), mask.shape)
    return [array[place] for array in spread]


def quote(op: Op) -> str:
    return "  (an unknown line)" if op.site is None else str(op.site)


def cube_shape(program: Program) -> tuple[int, int]:
    """Planes to a cube, and lanes to a plane."""
    return (1, 1) if program.over_rank else (program.planes, program.plane_dim)


class Clock:
    """Hands out stamps: rising numbers, each standing for one op between two barriers."""

    def __init__(self) -> None:
        self.ops: list[Op] = []
        self._current: dict[Op, int] = {}

    def stamp(self, op: Op) -> int:
        """Never 0, which stands for no access."""
        if op not in self._current:
            self.ops.append(op)
            self._current[op] = len(self.ops)
        return self._current[op]

    def tick(self) -> int:
        """The latest stamp so far. All later ones are greater."""
        self._current.clear()
        return len(self.ops)


class Batch:
    def __init__(self, program: Program, grid: tuple[int, ...], cubes: range, clock: Clock) -> None:
        self.program, self.grid, self.cubes, self.clock = program, grid, cubes, clock
        self.planes, self.lanes = cube_shape(program)
        self.span = self.planes * self.lanes  # ids to a cube, those of absent lanes included
        self.shape = (len(cubes), self.planes, self.lanes, 1)
        self.ids = np.arange(cubes.start * self.span, cubes.stop * self.span).reshape(self.shape)
        self.present: Values = np.ones(UNIFORM, bool)
        if not program.over_rank and program.units < self.span:
            self.present = self.ids[:1] % self.span < program.units
        # ordered[cube, p, q] is the latest stamp of plane q that comes before plane p's next op.
        self.ordered = np.zeros((len(cubes), self.planes, self.planes), np.int64)
        self.settled = 0  # the least of `ordered`: no access up to it can race within its cube
        self.signals = 0  # counts what may wake a waiting plane, other than writes to memory
        self.state: dict[object, Any] = {}  # what an op's handler keeps between groups
        self.printed: list[tuple[int, str]] = []  # each with its unit's id

    def order(self, pairs: Values) -> None:
        """Put all accesses so far before later ones, for the entries of `ordered` in `pairs`."""
        np.copyto(self.ordered, self.clock.tick(), where=pairs)
        self.settled = int(self.ordered.min())

    def coordinates(self, cubes: Any) -> list[Any]:
        """The place in the grid of one flat cube number, or of an array of them."""
        fastest_last = bool(self.program.over_rank)
        place = []
        for extent in self.grid[::-1] if fastest_last else self.grid:
            cubes, rest = divmod(cubes, extent)
            place.append(rest)
        return place[::-1] if fastest_last else place

    def name_cube(self, cube: int) -> str:
        place = self.coordinates(int(cube))
        if self.program.over_rank:
            return f"the unit at position {place[0] if len(place) == 1 else tuple(place)}"
        return f"cube {tuple(place) if max(self.grid[1:]) > 1 else cube}"

    def name_unit(self, id: int) -> str:
        cube, unit = divmod(int(id), self.span)
        return ("" if self.program.over_rank else f"unit {unit} of ") + self.name_cube(cube)

    def name_units(self, mask: Values, cube: int) -> str:
        """The units of one cube that are in `mask`, as in `units 0-3, 8`."""
        units = np.flatnonzero(np.broadcast_to(mask, self.shape)[cube - self.cubes.start])
        runs = np.split(units, np.flatnonzero(np.diff(units) > 1) + 1)
        texts = [f"{run[0]}-{run[-1]}" if len(run) > 1 else f"{run[0]}" for run in runs[:4]]
        return f"unit{'s' * (len(units) > 1)} {', '.join(texts)}{', ...' * (len(runs) > 4)}"

    def first_cube(self, mask: Values) -> int:
        return int(first(mask, self.ids)[0]) // self.span
