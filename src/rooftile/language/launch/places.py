"""Where a launch runs: its grid, and the part of its geometry that the code depends on."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

from rooftile.errors import InvalidConfig, LaunchError
from rooftile.language.launch.arguments import Split
from rooftile.language.launch.request import Geometry
from rooftile.runtime.properties import Properties
from rooftile.runtime.symbolic.numbers import pinned, whole
from rooftile.runtime.symbolic.worksheet import Symbol

MAX_OVER_RANK = 16
# A launch of this many units gets code of its own for a last axis that is shorter than this.
_LEAST_SHORT_UNITS, _SHORT_AXIS = 8192, 16
_SHORT_ROW = 4  # and for an array's last axis of up to this

# A plain tuple, since each launch makes one and describes it. It is one of these and then the grid:
OVER_INT = 0  # `over(n)`
OVER = 1  # `over(shape)`
ROW_OF_CUBES = 2  # followed first by the cube dim, as an int or three
CUBES = 3  # the same
PLANNED = 4  # followed first by a partitioning, with its cube dim for one unit per plane or None
Place: TypeAlias = tuple[Any, ...]


class UnfitCube(LaunchError, InvalidConfig):
    """Another config may ask for a cube that the device has, so the tuner skips this one."""


class LaunchShape(NamedTuple):
    """All of a place that the code depends on."""

    kind: int
    rank: int = 0
    short_axis: int = 0
    cube_dim: Any = None
    short_rows: tuple[tuple[int, int], ...] = ()  # an array's place among the values, and a length


def sizes_of(given: Any, what: str, least: int, most_axes: int) -> tuple[int, ...]:
    try:
        sizes = tuple(map(whole, given if isinstance(given, tuple | list) else (given,)))
    except TypeError:
        raise LaunchError(f"{what} must be an int or a tuple of ints, not {given!r}") from None
    fits = len(sizes) <= most_axes
    for size in sizes:
        fits &= size >= least
    if not fits:
        raise LaunchError(f"{what} takes up to {most_axes} sizes of at least {least}, not {given}")
    return sizes


def three_sizes(given: Any, what: str, least: int) -> tuple[int, ...]:
    return (*sizes_of(given, what, least, 3), 1, 1, 1)[:3]


def read_place(place: Place) -> tuple[LaunchShape, tuple[int, ...], Any]:
    """Its shape, its grid, and the partitioning that is the kernel's first argument, or None."""
    kind = pinned(place[0])
    if kind in (OVER_INT, OVER):
        grid = place[1:]
        is_short = (
            len(grid) > 1 and grid[-1] < _SHORT_AXIS and math.prod(grid) >= _LEAST_SHORT_UNITS
        )
        return LaunchShape(kind, len(grid), pinned(grid[-1]) if is_short else 0), grid or (1,), None
    plan, dims = place[1] if kind == PLANNED else (None, place[1])
    dims = tuple(map(pinned, dims)) if isinstance(dims, tuple) else pinned(dims)
    return LaunchShape(kind, cube_dim=dims), (*place[2:], 1, 1)[:3], plan


def with_short_rows(
    shape: LaunchShape, grid: tuple[int, ...], values: Sequence[Any]
) -> LaunchShape:
    """A large launch also gets code for its arrays of pairs, of xyz and of RGBA."""
    if shape.kind not in (OVER_INT, OVER):
        return shape
    shapes = (list(() if isinstance(x, Symbol) else getattr(x, "shape", ())) for x in values)
    short = [(at, x[-1]) for at, x in enumerate(shapes) if len(x) > 1 and x[-1] <= _SHORT_ROW]
    if not short or math.prod(grid) < _LEAST_SHORT_UNITS:
        return shape
    return shape._replace(short_rows=tuple((at, pinned(length)) for at, length in short))


def geometry_of(
    shape: LaunchShape, plan: Any, name: str, asked: int | None, properties: Properties
) -> Geometry:
    """`asked` is the kernel's own `plane_dim`."""
    plane_dim = asked or properties.plane_dim
    plan = plan.whole if isinstance(plan, Split) else plan
    if unit_cube := getattr(plan, "unit_cube", lambda: None)():
        if asked not in (None, unit_cube[0]):
            raise UnfitCube(
                f"{name} asks for plane_dim={plane_dim}, and its partitioning "
                f"launches planes of {unit_cube[0]}. Make them agree, or drop the option"
            )
        plane_dim = unit_cube[0]
    if plane_dim not in properties.plane_dims:
        raise UnfitCube(
            f"{properties.model} has planes of {' or '.join(map(str, properties.plane_dims))} "
            f"units, not {plane_dim}. Ask for one of those"
        )
    if shape.kind in (OVER_INT, OVER):
        over_shape = "int" if shape.kind == OVER_INT else shape.rank
        return Geometry(
            plane_dim=plane_dim,
            over_shape=over_shape,
            short_axis=shape.short_axis,
            short_rows=shape.short_rows,
        )
    given = plan.cube_dim(plane_dim) if shape.kind == PLANNED else shape.cube_dim
    dims = three_sizes(given, "a cube dim", 1)
    if math.prod(dims) > properties.max_units:
        raise UnfitCube(
            f"a cube dim of {dims} is past the {properties.max_units} units that a cube of "
            f"{properties.model} has. Use more cubes, and smaller ones"
        )
    return Geometry((dims[0], dims[1], dims[2]), plane_dim, shape.kind == ROW_OF_CUBES)
