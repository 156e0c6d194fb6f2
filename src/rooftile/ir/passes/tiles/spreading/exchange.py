"""Passes tiles between the units of a team, through shared memory."""

from __future__ import annotations

import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from rooftile.ir import matrix
from rooftile.ir.nodes import Buffer, Op
from rooftile.ir.passes.tiles.looping.storage import describe
from rooftile.ir.passes.tiles.spreading.layouts import Layout, own_sizes, run_axis
from rooftile.ir.passes.tiles.spreading.units import Unit, both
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


@dataclass(frozen=True)
class Posted:
    """A tile in shared memory."""

    buffer: Buffer
    start: Int
    strides: dict[str, int]
    sizes: Sizes


def room_for(
    sizes: Sizes, dense: str, dtype: DType, padded: bool = True
) -> tuple[dict[str, int], int]:
    """Strides, and a size. Rows are a chunk longer than they need be, to start in other banks."""
    chunk, others = matrix.CHUNK // dtype.itemsize, without(sizes, dense)
    strides, step = {dense: 1}, sizes[dense]
    if step >= chunk and padded and math.prod(others.values()) > 1:
        step += -step % chunk + chunk
    for axis in reversed(others):
        strides[axis], step = step, step * others[axis]
    return {axis: strides[axis] for axis in (*others, dense)}, step + -step % chunk


class SharedExchange:
    """`buffers` is the kernel's: a barrier comes before every write, so they can be used again."""

    def __init__(self, unit: Unit, barrier: str, buffers: dict[Hashable, Buffer]) -> None:
        self.unit, self.w, self._barrier, self._buffers = unit, unit.w, barrier, buffers
        self.teams = self.w.program.planes // unit.team.planes

    def post(self, postings: Sequence[Posting], lasting: bool = False) -> list[Posted]:
        """Tiles of one type. Unless `lasting`, they must be read before anything else is posted."""
        w, dtype, swizzled = self.w, postings[0].tile.own.dtype, postings[0].swizzled
        rooms = [room_for(x.sizes, x.dense, dtype, not swizzled) for x in postings]
        size = sum(size for _, size in rooms)
        key = dtype, swizzled, self.unit.team.planes, self._barrier, size * (self.teams > 1)
        buffer = Buffer("", "shared", dtype, (0,), (), matrix.PERIOD if swizzled else matrix.CHUNK)
        if not lasting:
            buffer = self._buffers.setdefault(key, buffer)
        if size * self.teams > buffer.shape[0]:
            buffer.shape = (size * self.teams,)
            buffer.name = describe(max((x.sizes for x in postings), key=_count), dtype)
        team = w.apply("floordiv", w.leaf("plane"), w.index(self.unit.team.planes))
        start: Int = w.times(team, size) if self.teams > 1 else 0
        w.effect(self._barrier)
        posted = []
        for posting, (strides, size) in zip(postings, rooms, strict=True):
            posted.append(Posted(buffer, start, strides, posting.sizes))
            self._write(posting, posted[-1])
            start = w.plus(start, size)
        if swizzled:
            w.effect("fence_shared")
        w.effect(self._barrier)
        return posted

    def _addressing(self, posted: Posted, value: Op) -> tuple[Transfer, Addressing]:
        w = self.w
        strides = {axis: w.index(stride) for axis, stride in posted.strides.items()}
        given = Addressing.plain(w, value, w.at(posted.start), strides)
        return Transfer(posted.buffer, tuple(strides)), given

    def _write(self, posting: Posting, posted: Posted) -> None:
        w, unit, (own, layout, sizes) = self.w, self.unit, posting.tile
        if posting.window:
            axis, first, length = posting.window
            posted = replace(
                posted, start=w.plus(posted.start, w.times(first, -posted.strides[axis]))
            )
        how, given = self._addressing(posted, own)
        if posting.window:
            before = unit.within(layout, {axis: w.at(first)})
            inside = unit.within(layout, {axis: w.at(w.plus(first, length))})
            given = given._replace(mask=both(w, [w.apply("not", before), inside], sizes_of(own)))
        if posting.swizzled:
            given = self._swizzled(given, posting)
        unit.move("tile_store", how, given, layout, sizes)

    def _swizzled(self, given: Addressing, posting: Posting) -> Addressing:
        """Panels of 128 bytes a row, in which each chunk moves by the number of its row."""
        w, (tile, layout, sizes), dense = self.w, posting.tile, posting.dense
        chunk, width = (n // tile.dtype.itemsize for n in (matrix.CHUNK, matrix.ROW))
        down = max(without(sizes, dense), key=sizes.__getitem__)
        in_a_chunk = chunk % layout[dense].run == 0
        places = (
            self.unit.places(layout, down),
            self.unit.places(layout, dense, run_axis(dense) if in_a_chunk else ""),
        )
        both_sizes = sizes_of(places[0]) | sizes_of(places[1])
        row, column = (broadcast(w, x, both_sizes) for x in places)

        def by(kind: str, x: Op, number: int) -> Op:
            return w.apply(kind, x, w.const(number, x.type))

        moved = w.apply("xor", by("and", column, width - 1), by("mul", by("and", row, 7), chunk))
        panel = by("mul", by("and", column, -width), sizes[down])
        offsets = w.cast(
            w.apply("add", w.apply("add", panel, by("mul", row, width)), moved), w.program.index
        )
        # `move` adds the place of each run, which the offsets have already.
        strides = dict.fromkeys(given.strides, w.index(0))
        if in_a_chunk:
            strides[dense] = w.index(1)
            offsets = w.apply("sub", offsets, w.cast(column, w.program.index))
        return given._replace(offsets=broadcast(w, offsets, own_sizes(layout)), strides=strides)

    def read(self, posted: Posted, layout: Layout) -> Op:
        how, given = self._addressing(posted, self.w.const(0, posted.buffer.dtype))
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
