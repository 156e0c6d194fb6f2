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
_MEDIUM_LINE = 2048


def is_small(x: Any) -> bool:
    """Whether more code, or a second candidate, could not repay its compile."""
    return bool(math.prod(x.shape) < 1 << 16)


def side_by_side(x: Any) -> bool:
    """Whether neighbouring lines are closer in memory than a line's own elements."""
    return bool(x.shape[-2] >= _FEW_LINES and abs(x.strides[-2]) < abs(x.strides[-1]))


def configs(
    x: Any, along: Tiles, across: Tiles, per_unit: int, longest_short: int = 256
) -> list[Config]:
    """The candidates for `x`, best first.

    `along` and `across` are a CPU's tiles for lines that are not short. A GPU's unit holds up to
    `per_unit` elements of a line.
    """
    properties, length = device_for(x).properties, x.shape[-1]
    short = next((n for n in (4, 16, 64, 256) if length <= n), 0)
    if properties.serial_units:
        tiles = [(_FEW_LINES, short)] if 0 < short <= longest_short else along
        found = [(m, n, 1) for m, n in (across if side_by_side(x) else tiles)]
    else:
        plane = properties.plane_dim
        planes = min(8, max(min(256, properties.max_units) // plane, 1))
        whole = short or 1 << (length - 1).bit_length()
        if side_by_side(x):  # neighbouring units take neighbouring lines, so their loads coalesce
            found = [
                (plane, min(whole, per_unit), 1),
                (4 * plane, 8, 1),
                (plane, 8 * planes, planes),
            ]
        elif whole <= 4 * plane:
            found = [(4 * plane // whole, whole, 1), (16 * plane // whole, whole, 1)]
        else:  # a cube of one plane reduces by shuffles alone
            teams = (1, planes) if length <= _MEDIUM_LINE else (planes, 1)
            found = [(1, max(min(whole, per_unit * plane * n), plane * n), n) for n in teams]
    return [{"m": m, "n": n, "planes": k} for m, n, k in found[: 1 if is_small(x) else None]]


def partitioning(x: Any, m: int, n: int, planes: int, steps: int | None = 1) -> Partitioning:
    """A cube takes `steps` tiles along its lines, or with None all of them.

    The axes before the last two count as one, "b".
    """
    *batches, count, length = x.shape
    levels = Levels.leaf(m=m, n=n // planes)
    if planes > 1:
        levels = levels.planes(n=planes)
    if steps != 1 and length > n:
        levels = levels.walk_every("n") if steps is None else levels.walk(n=steps)
    axes = ["m"]  # the fastest first
    if steps is not None and length > steps * n:
        axes = ["m", "n"] if side_by_side(x) else ["n", "m"]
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
