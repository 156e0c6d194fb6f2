"""How the ops that stream cut an array into tiles: `m` lines, by `n` elements along them.

A config is such a tile, and the planes that hold it. Every config suits every array.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import rooftile as rt
from rooftile import tile
from rooftile.ops._arguments import computed_in, device_for, unravel
from rooftile.tile import Levels, Partitioning, Region, Space, Tile, View

Config = dict[str, int]
Tiles = Sequence[tuple[int, int]]  # each `m` and `n`

_FEW_LINES = 8


def is_small(x: Any) -> bool:
    """Whether more code, or a second candidate, could not repay its compile."""
    return bool(math.prod(x.shape) < 1 << 16)


def side_by_side(x: Any) -> bool:
    """Whether neighbouring lines are closer in memory than a line's own elements."""
    return bool(x.shape[-2] >= _FEW_LINES and abs(x.strides[-2]) < abs(x.strides[-1]))


def configs(x: Any, along: Tiles, across: Tiles, longest_short: int = 256) -> list[Config]:
    """The candidates for `x`, best first, given a CPU's tiles for lines that are not short."""
    properties, length = device_for(x).properties, x.shape[-1]
    short = next((n for n in (4, 16, 64, 256) if length <= n), 0)
    if properties.serial_units:
        tiles = [(_FEW_LINES, short)] if 0 < short <= longest_short else along
        found = [{"m": m, "n": n, "planes": 1} for m, n in (across if side_by_side(x) else tiles)]
    else:
        plane = properties.plane_dim
        planes = min(8, max(256 // plane, 1), properties.max_units // plane)
        units = planes * plane
        if side_by_side(x):  # neighbouring units take neighbouring lines, so their loads coalesce
            tiles = [(plane, 8 * planes), (units, 16)]
        elif 0 < short <= 8 * plane:
            tiles = [(max(4 * units // short, planes), short)]
        elif length <= 4 * units:  # a plane that has a line to itself needs no barrier
            tiles = [(1, 4 * units), (planes, 4 * units)]
        else:
            tiles = [(1, each * units) for each in (8, 16, 32)]
        found = [{"m": m, "n": n, "planes": planes} for m, n in tiles]
    return found[: 1 if is_small(x) else None]


def partitioning(x: Any, m: int, n: int, planes: int, steps: int | None = 1) -> Partitioning:
    """A cube takes `steps` tiles along its lines, or with None all of them.

    The axes before the last two count as one, "b".
    """
    *batches, count, length = x.shape
    across, levels = side_by_side(x), Levels.leaf(m=m, n=n)
    if m % planes == 0 and planes > 1 and (not across or m > n):
        levels = Levels.leaf(m=m // planes, n=n).planes(m=planes)
    elif planes > 1:
        levels = Levels.leaf(m=m, n=n // planes).planes(n=planes)
    if steps != 1 and length > n:
        levels = levels.walk_every("n") if steps is None else levels.walk(n=steps)
    axes = ["m"] if steps is None or length <= steps * n else ["m", "n"] if across else ["n", "m"]
    levels = levels.cubes(*axes, *(["b"] if batches else [])).flattened()
    return Partitioning(Space(b=math.prod(batches), m=count, n=length), levels).all_dynamic()


def batch_of(x: Any, cube: Region) -> tuple[Any, ...]:
    """The cube's index along the axes of `x` before its last two."""
    return tuple(unravel(cube.origin("b"), x.shape[:-2])) if x.ndim > 2 else ()


def lines(x: Any, region: Region) -> View:
    return tile.view(x[batch_of(x, region)], "m", "n").at(region)


def load(x: Any, region: Region, fill: Any = None) -> Tile:
    """In the type that it is computed in."""
    return lines(x, region).load(fill).astype(computed_in(x.dtype))


def load_first(x: Any, region: Region) -> Tile:
    """The first element of each line."""
    firsts = tile.view(x[batch_of(x, region)][:, 0], "m")
    return firsts.at(region).load().astype(computed_in(x.dtype))


def store(x: Any, region: Region, values: Tile) -> None:
    lines(x, region).store(values, combine="separate")


def any_of(condition: Any) -> Any:
    """Of a tile of bools, as one bool that all its holders agree on."""
    for axis in reversed(condition.axes):
        condition = condition.max(axis, partial=True)
    return condition


@rt.function
def require_32_bits(fits: Tile, name: str) -> None:
    assert not any_of(~fits), (
        f"{name}: the result needs 64 bits, which this device lacks. Convert x to f32, "
        "or take it to the CPU with x.numpy()"
    )
