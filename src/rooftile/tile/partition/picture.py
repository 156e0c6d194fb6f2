"""A partitioning as a picture of who owns which tile."""

from __future__ import annotations

import colorsys
import html
import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace

from rooftile.errors import InvalidConfig
from rooftile.tile.partition.boxes import Box, Instance, cdiv, root_box
from rooftile.tile.partition.level import Level, Scope
from rooftile.tile.partition.placement import place
from rooftile.tile.partition.signature import Signature
from rooftile.tile.partition.space import require_axes

MOST_TILES = 4096
MOST_STEPS = 100_000
"""Tiles looked at, over all axes and levels, while finding the owners."""

_CELL, _MARGIN = 44, 28


@dataclass(frozen=True, repr=False)
class Picture:
    """An image in a notebook. `str()` gives its SVG source."""

    _svg: str

    def __str__(self) -> str:
        return self._svg

    def _repr_svg_(self) -> str:
        return self._svg


def draw(
    signature: Signature,
    dynamic_extents: tuple[int, ...],
    grid: tuple[int, int, int],
    plane_dim: int,
    rows: str,
    columns: str,
) -> Picture:
    require_axes((rows, columns), signature.axes, "the space")
    if rows == columns:
        raise InvalidConfig(f"a picture needs two different axes, not {rows!r} twice")
    root = root_box(signature, dynamic_extents)
    leaf = dict(signature.levels._leaf)
    tall, wide = leaf.get(rows, 1), leaf.get(columns, 1)
    down, along = cdiv(root[rows].end, tall), cdiv(root[columns].end, wide)
    if down * along > MOST_TILES:
        raise InvalidConfig(
            f"a picture shows up to {MOST_TILES} leaf tiles, not {down} x {along}: "
            "draw the same levels over a smaller space"
        )
    levels = signature.levels._distributed
    group = levels.get(Scope.PLANE_GROUP)
    shapes = []
    for box, owner in _owners(signature, root, grid, plane_dim, (rows, columns)):
        cube = owner.cube[0] + grid[0] * (owner.cube[1] + grid[1] * owner.cube[2])
        plane = owner.plane // group.group_size if group else owner.plane
        labels = [f"c{cube}"]
        if signature.levels._planes - signature.levels._fillers > 1:
            labels.append(f"g{plane}" if group else f"p{plane}")
        if Scope.UNIT in levels:
            labels.append(f"u{owner.lane}")
        x = _MARGIN + box[columns].origin // wide * _CELL
        y = _MARGIN + box[rows].origin // tall * _CELL
        filled = (box[columns].length / wide, box[rows].length / tall)
        shapes.append(_cell(x, y, filled, _colour(cube, plane), labels))
    width, height = max(2 * _MARGIN + along * _CELL, 320), 2 * _MARGIN + down * _CELL
    title = html.escape(f"{rows} = {root[rows].end} down, {columns} = {root[columns].end} across")
    return Picture(
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" '
        f'viewBox="0 0 {width} {height}" font-family="sans-serif" font-size="11">'
        f'<rect width="{width}" height="{height}" fill="white"/>'
        f'<text x="{_MARGIN}" y="18">{title}</text>{"".join(shapes)}'
        f'<text x="{_MARGIN}" y="{height - 10}">c: cube, g: plane group, p: plane, u: unit</text>'
        "</svg>"
    )


def _owners(
    signature: Signature,
    root: Box,
    grid: tuple[int, int, int],
    plane_dim: int,
    shown: tuple[str, str],
) -> Iterator[tuple[Box, Instance]]:
    """Each leaf tile at index 0 of the axes that aren't shown, and who takes it."""
    steps = itertools.count()

    def spend() -> None:
        if next(steps) > MOST_STEPS:
            raise InvalidConfig(
                f"a picture looks at up to {MOST_STEPS} tiles over all axes and levels: "
                "make the axes that aren't shown shorter"
            )

    def descend(index: int, box: Box, known: Instance) -> Iterator[tuple[Box, Instance]]:
        if any(span.length <= 0 or (span.origin and a not in shown) for a, span in box.items()):
            return
        if index == len(signature.levels):
            yield box, known
            return
        for instance in _instances(signature.levels[index], known, grid):
            spend()
            placement = place(signature, index, box, instance)
            if placement.active:
                for counters in _counters([range(*loop) for loop in placement.loops]):
                    spend()
                    yield from descend(index + 1, placement.tile(*counters), instance)

    return descend(0, root, Instance(plane_dim=plane_dim))


def _counters(loops: list[range]) -> Iterator[tuple[int, ...]]:
    """`itertools.product`, except that it never holds a whole range in memory."""
    if not loops:
        yield ()
        return
    for counter in loops[0]:
        for rest in _counters(loops[1:]):
            yield counter, *rest


def _instances(level: Level, known: Instance, grid: tuple[int, int, int]) -> Iterator[Instance]:
    """The instances that this level tells apart."""
    cubes = grid if level.scope is Scope.CUBE or level._launch_planes else None
    planes = level._launch_planes
    if not planes and level.scope in (Scope.PLANE, Scope.PLANE_GROUP):
        planes = level._workers() * level.group_size
    loops = [
        *([range(n) for n in cubes] if cubes else [range(at, at + 1) for at in known.cube]),
        range(0, planes, level.group_size) if planes else range(known.plane, known.plane + 1),
        range(known.plane_dim) if level.scope is Scope.UNIT else range(known.lane, known.lane + 1),
    ]
    for x, y, z, plane, lane in _counters(loops):
        yield replace(known, cube=(x, y, z), plane=plane, lane=lane)


def _colour(cube: int, plane: int) -> str:
    """A hue per cube, a golden angle apart so that neighbours differ, and a shade per plane."""
    channels = colorsys.hls_to_rgb(cube * 0.382 % 1, 0.88 - 0.07 * (plane % 4), 0.65)
    return "#" + "".join(f"{round(255 * channel):02x}" for channel in channels)


def _cell(x: int, y: int, filled: tuple[float, float], colour: str, labels: list[str]) -> str:
    """One leaf tile, coloured only as far as it lies inside the space."""
    top = y + _CELL // 2 + 10 - 6 * len(labels)
    text = "".join(
        f'<text x="{x + _CELL // 2}" y="{top + 12 * line}" text-anchor="middle">{label}</text>'
        for line, label in enumerate(labels)
    )
    return (
        f'<g><rect x="{x}" y="{y}" width="{filled[0] * _CELL:g}" height="{filled[1] * _CELL:g}" '
        f'fill="{colour}"/><rect x="{x}" y="{y}" width="{_CELL}" height="{_CELL}" fill="none" '
        f'stroke="#888888"/>{text}</g>'
    )
