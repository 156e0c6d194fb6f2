"""A partitioning as a table."""

from __future__ import annotations

import html
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from rooftile.tile.partition.levels import Levels
from rooftile.tile.partition.space import Space


@dataclass(frozen=True, repr=False)
class Table:
    """Text when printed, HTML in a notebook."""

    _rows: tuple[tuple[str, ...], ...]
    _caption: str

    def __repr__(self) -> str:
        widths = [max(map(len, column)) for column in zip(*self._rows, strict=True)]
        lines = [
            "  ".join([name.ljust(widths[0]), *map(str.rjust, sizes, widths[1:])])
            for name, *sizes in self._rows
        ]
        return "\n".join([*lines, self._caption])

    def _repr_html_(self) -> str:
        rows = []
        for number, (name, *sizes) in enumerate(self._rows):
            tag = "td" if number else "th"
            cells = "".join(f"<{tag}>{html.escape(size)}</{tag}>" for size in sizes)
            label = f'<{tag} style="text-align:left">{html.escape(name)}</{tag}>'
            rows.append(f"<tr>{label}{cells}</tr>")
        return f"<table><caption>{html.escape(self._caption)}</caption>{''.join(rows)}</table>"


def tabulate(
    space: Space, levels: Levels, boxes: Sequence[Mapping[str, int]], cubes: tuple[int, int, int]
) -> Table:
    """One row per level, with the box that one instance or step has there."""
    leaf = dict(levels._leaf)
    named = [
        ("space", space),
        *((repr(level), box) for level, box in zip(levels, boxes, strict=True)),
        ("leaf", {axis: leaf.get(axis, 1) for axis in space}),
    ]
    rows = [("level", *space), *((name, *(str(box[a]) for a in space)) for name, box in named)]
    notes = [f"cubes: {' x '.join(map(str, cubes))}", f"planes per cube: {levels._planes}"]
    ragged = {axis for axis, extent in space.items() if extent % levels._reach_of(axis).tile}
    if overhanging := [axis for axis in space if axis in ragged or axis in levels._evened]:
        notes.append(f"overhanging: {', '.join(overhanging)}")
    if space._dynamic:
        notes.append(f"dynamic: {', '.join(space._dynamic)}")
    return Table(tuple(rows), "; ".join(notes))
