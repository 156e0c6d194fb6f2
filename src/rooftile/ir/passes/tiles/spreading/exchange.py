"""Passes tiles between the units of a team, through shared memory."""

from __future__ import annotations

import math
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from rooftile.ir import matrix
from rooftile.ir.nodes import Buffer, Op
from rooftile.ir.passes.tiles.looping import storage
from rooftile.ir.passes.tiles.spreading.layouts import Layout, own_sizes, run_axis
from rooftile.ir.passes.tiles.spreading.units import Unit, both
from rooftile.ir.passes.tiles.writer import TileWriter
from rooftile.ir.tiles import Addressing, Int, Sizes, Transfer, broadcast, sizes_of, without
from rooftile.ir.types import DType


class SpreadTile(NamedTuple):
    """A tile, as one unit has it."""

    own: Op
    layout: Layout
    sizes: Sizes


@dataclass(frozen=True)
class Posting:
    """A tile to write to shared memory."""

    tile: SpreadTile
    dense: str
    swizzled: bool = False  # as a plane group's matrix instructions read it
    window: tuple[str, Int, int] | None = None  # only this much: an axis, a start and a length

    @property
    def sizes(self) -> Sizes:
        return {**self.tile.sizes, **({self.window[0]: self.window[2]} if self.window else {})}

    @property
    def panels(self) -> Panels | None:
        if not self.swizzled:
            return None
        rows = max(without(self.sizes, self.dense), key=self.sizes.__getitem__)
        return Panels(rows, self.dense, self.sizes[rows])


class Panels(NamedTuple):
    """A swizzled matrix: panels of 128 bytes a row, in which a chunk moves by its row's number."""

    rows: str
    columns: str
    height: int
    corner: tuple[int, int] = (0, 0)  # of the tile in it


@dataclass(frozen=True)
class Posted:
    """A tile in shared memory."""

    buffer: Buffer
    start: Int
    strides: dict[str, int]  # with `panels`, only their order counts
    sizes: Sizes
    panels: Panels | None = None

    @property
    def dense(self) -> str:
        return list(self.strides)[-1]

    def offset(self, w: TileWriter, place: Mapping[str, Int], steps: Mapping[str, int]) -> Op:
        """Of the element at `place` plus `steps`, which move by a multiple of 8 rows.

        The steps are added last, so that nearby elements share the rest.
        """
        if not self.panels:
            own = (w.times(at, self.strides[axis]) for axis, at in place.items())
            later = sum(n * self.strides[axis] for axis, n in steps.items())
            return w.at(w.plus(w.plus(self.start, *own), later))
        rows, columns, height, corner = self.panels
        chunk, width = (n // self.buffer.dtype.itemsize for n in (matrix.CHUNK, matrix.ROW))
        panel, across = divmod(steps[columns] + corner[1], width)
        at = w.at(place[rows]), w.at(w.plus(place[columns], across))
        own_start = w.plus(self.start, _swizzle(w, *at, height, chunk))
        return w.at(w.plus(own_start, (panel * height + steps[rows] + corner[0]) * width))


def _swizzle(w: TileWriter, row: Op, column: Op, height: int, chunk: int) -> Op:
    """An element's offset in `Panels`."""
    width = chunk * matrix.ROW // matrix.CHUNK

    def by(kind: str, x: Op, number: int) -> Op:
        return w.apply(kind, x, w.const(number, x.type))

    moved = w.apply("xor", by("and", column, width - 1), by("mul", by("and", row, 7), chunk))
    panel = by("mul", by("and", column, -width), height)
    return w.apply("add", w.apply("add", panel, by("mul", row, width)), moved)


def room_for(
    sizes: Sizes, dense: str, dtype: DType, swizzled: bool = False
) -> tuple[dict[str, int], int]:
    """Strides, and a size. Plain rows are a chunk too long, so that they start in other banks."""
    chunk, others = matrix.CHUNK // dtype.itemsize, without(sizes, dense)
    strides, step = {dense: 1}, sizes[dense]
    if swizzled:
        step += -step % (matrix.ROW // dtype.itemsize)
    elif step >= chunk and math.prod(others.values()) > 1:
        step += -step % chunk + chunk
    for axis in reversed(others):
        strides[axis], step = step, step * others[axis]
    return {axis: strides[axis] for axis in (*others, dense)}, step + -step % chunk


class SharedExchange:
    """`buffers` is the kernel's: a barrier comes before every write, so they can be used again."""

    def __init__(self, unit: Unit, barrier: str, buffers: dict[Hashable, Buffer]) -> None:
        self.unit, self.w, self._barrier, self._buffers = unit, unit.w, barrier, buffers
        alone = unit.team.planes == len(unit.team.working) > 1  # with no fillers taking part
        self.teams = 1 if alone else self.w.program.planes // unit.team.planes

    def post(self, postings: Sequence[Posting], lasting: bool = False) -> list[Posted]:
        """Tiles of one type. Unless `lasting`, they must be read before anything else is posted."""
        w, dtype, swizzled = self.w, postings[0].tile.own.dtype, postings[0].swizzled
        rooms = [room_for(x.sizes, x.dense, dtype, swizzled) for x in postings]
        size = sum(size for _, size in rooms)
        key = dtype, swizzled, self.unit.team.planes, self._barrier, size * (self.teams > 1)
        buffer = Buffer("", "shared", dtype, (0,), (), matrix.PERIOD if swizzled else matrix.CHUNK)
        if not lasting:
            buffer = self._buffers.setdefault(key, buffer)
        if size * self.teams > buffer.shape[0]:
            buffer.shape = (size * self.teams,)
            buffer.name = storage.describe(max((x.sizes for x in postings), key=_count), dtype)
        team = w.apply("floordiv", w.leaf("plane"), w.index(self.unit.team.planes))
        start: Int = w.times(team, size) if self.teams > 1 else 0
        w.effect(self._barrier)
        posted = []
        for posting, (strides, size) in zip(postings, rooms, strict=True):
            posted.append(Posted(buffer, start, strides, posting.sizes, posting.panels))
            self._write(posting, posted[-1])
            start = w.plus(start, size)
        if swizzled:
            w.effect("fence_shared")
        w.effect(self._barrier)
        return posted

    def _addressing(self, posted: Posted, value: Op, layout: Layout) -> tuple[Transfer, Addressing]:
        w = self.w
        strides = {axis: w.index(stride) for axis, stride in posted.strides.items()}
        given = Addressing.plain(w, value, w.at(posted.start), strides)
        if posted.panels:
            given = self._swizzled(given, posted.panels, layout)
        return Transfer(posted.buffer, tuple(strides)), given

    def _write(self, posting: Posting, posted: Posted) -> None:
        w, unit, (own, layout, sizes) = self.w, self.unit, posting.tile
        if posting.window:
            axis, first, length = posting.window
            posted = replace(
                posted, start=w.plus(posted.start, w.times(first, -posted.strides[axis]))
            )
        how, given = self._addressing(posted, own, layout)
        if posting.window:
            before = unit.within(layout, {axis: w.at(first)})
            inside = unit.within(layout, {axis: w.at(w.plus(first, length))})
            given = given._replace(mask=both(w, [w.apply("not", before), inside], sizes_of(own)))
        unit.move("tile_store", how, given, layout, sizes)

    def _swizzled(self, given: Addressing, panels: Panels, layout: Layout) -> Addressing:
        w, dense, chunk = self.w, panels.columns, matrix.CHUNK // given.value.dtype.itemsize
        in_a_chunk = chunk % layout[dense].run == 0
        places = (
            self.unit.places(layout, panels.rows),
            self.unit.places(layout, dense, run_axis(dense) if in_a_chunk else ""),
        )
        both_sizes = sizes_of(places[0]) | sizes_of(places[1])
        row, column = (broadcast(w, x, both_sizes) for x in places)
        pairs = zip((row, column), panels.corner, strict=True)
        at = [w.apply("add", x, w.const(first, x.type)) for x, first in pairs]
        offsets = w.cast(_swizzle(w, at[0], at[1], panels.height, chunk), w.program.index)
        # `move` adds the place of each run, which the offsets have already.
        strides = dict.fromkeys(given.strides, w.index(0))
        if in_a_chunk:
            strides[dense] = w.index(1)
            offsets = w.apply("sub", offsets, w.cast(column, w.program.index))
        return given._replace(offsets=broadcast(w, offsets, own_sizes(layout)), strides=strides)

    def read(self, posted: Posted, layout: Layout) -> Op:
        how, given = self._addressing(posted, self.w.const(0, posted.buffer.dtype), layout)
        return self.unit.move("tile_load", how, given, layout, posted.sizes)

    def converted(self, tile: SpreadTile, layout: Layout) -> Op:
        if tile.layout == layout:
            return tile.own
        [posted] = self.post([Posting(tile, runs_along(tile.layout))])
        return self.read(posted, layout)


def runs_along(layout: Layout) -> str:
    """The axis along which a unit's elements, or its neighbours', are neighbours."""

    def closeness(axis: str) -> tuple[int, bool, int]:
        split = layout[axis]
        return split.run, any(digit.divisor == 1 for digit in split.digits), split.reach

    return max(layout, key=closeness)


def _count(sizes: Sizes) -> int:
    return math.prod(sizes.values())
