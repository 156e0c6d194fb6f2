"""Where one unit keeps a tile: in registers, in slots, or in its scratch memory."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from rooftile.ir.builder import Builder
from rooftile.ir.nodes import Buffer, Op, Slot
from rooftile.ir.passes.tiles.writer import TileWriter
from rooftile.ir.tiles import Int, Shape, Sizes, chunks, without
from rooftile.ir.types import DType, Type

Place = Mapping[str, Int]  # an index along each axis

CACHE_LINE = 64
_CONFLICTING_ROW = 512  # bytes. Rows that are a multiple of this fall into a few cache sets


def pieces(sizes: Sizes, axis: str, lanes: int) -> Iterator[tuple[dict[str, int], int]]:
    """The place of the first element, and the width, of each of a tile's vectors along `axis`."""
    others, row = without(sizes, axis), chunks(sizes[axis], lanes)
    for indices in itertools.product(*map(range, others.values())):
        for start, width in row:
            yield {**dict(zip(others, indices, strict=True)), axis: start}, width


def swapped_halves(width: int, step: int) -> tuple[list[int], list[int]]:
    """Two permutes that exchange the off-diagonal blocks of `step` between two vectors."""
    low = [i if not i & step else width + i - step for i in range(width)]
    return low, [i + step for i in low]


@dataclass(eq=False)
class Registers:
    """Vectors along `axis`, which only places that are known at compile time can reach."""

    sizes: Sizes
    axis: str
    _rows: dict[tuple[Int, ...], dict[int, Op]] = field(default_factory=dict)

    @staticmethod
    def of(op: Op, lanes: int) -> Registers:
        """Of a `tile_pack`."""
        sizes = {axis: op.type.width.sizes[axis] for axis in op.attr}  # type: ignore[attr-defined]
        held = Registers(sizes, op.attr[-1])
        for (place, _), vector in zip(pieces(sizes, held.axis, lanes), op.args, strict=True):
            held.put(place, vector)
        return held

    def _row(self, place: Place) -> dict[int, Op]:
        key = tuple([place[axis] for axis in self.sizes if axis != self.axis])
        return self._rows.setdefault(key, {})

    def put(self, place: Place, vector: Op) -> None:
        start = place[self.axis]
        assert isinstance(start, int)
        self._row(place)[start] = vector

    def write(self, w: TileWriter, place: Place, axis: str, vector: Op) -> None:
        self.put(place, vector)

    def _find(self, place: Place) -> tuple[Op, int]:
        """The vector that has an element, and where in it."""
        row, column = self._row(place), place[self.axis]
        assert isinstance(column, int)
        start = column if column in row else max(start for start in row if start <= column)
        return row[start], column - start

    def read(self, b: Builder, place: Place, axis: str, width: int) -> Op:
        vector, within = self._find(place)
        held = vector.type.width
        if not width:
            return b.extract(vector, within) if held else vector
        first = place[axis]
        assert isinstance(first, int)
        if axis == self.axis and (within, held) == (0, width):
            return vector
        found = [self._find({**place, axis: first + i}) for i in range(width)]
        if axis != self.axis and held == width:
            return _column(b, [row for row, _ in found], within, 1)
        last = found[-1][0]
        if axis == self.axis and held and last.type == vector.type and within + width <= 2 * held:
            return b.permute(vector, last, range(within, within + width))
        return b.pack([b.extract(row, at) if row.type.width else row for row, at in found])


def _column(b: Builder, rows: Sequence[Op], index: int, step: int) -> Op:
    """Of a square, by swapping blocks of half the size, then a quarter... Columns share steps."""
    if step == len(rows):
        return rows[index]
    pair = (_column(b, rows, at, 2 * step) for at in (index & ~step, index | step))
    return b.permute(*pair, swapped_halves(len(rows), step)[bool(index & step)])  # type: ignore[call-arg, arg-type]


class Slots:
    """A small tile that goes through branches or loops."""

    def __init__(self, sizes: Sizes, dtype: DType, axis: str, lanes: int) -> None:
        self.sizes, self.axis = sizes, axis
        self._slots: dict[tuple[Int, ...], Slot] = {
            tuple([place[name] for name in sizes]): Slot(Type(dtype, width))
            for place, width in pieces(sizes, axis, lanes)
        }

    def write(self, w: TileWriter, place: Place, axis: str, vector: Op) -> None:
        w.set(self._slots[tuple([place[name] for name in self.sizes])], vector)

    def get(self, w: TileWriter) -> Registers:
        held = Registers(self.sizes, self.axis)
        for indices, slot in self._slots.items():
            held.put(dict(zip(self.sizes, indices, strict=True)), w.get(slot))
        return held


@dataclass(eq=False)
class Scratch:
    """Rows along `axis` in local memory, which loops can index."""

    buffer: Buffer
    steps: dict[str, int]
    axis: str

    def _offset(self, w: TileWriter, place: Place) -> Op:
        return w.at(w.plus(*(w.times(place[axis], step) for axis, step in self.steps.items())))

    def read(self, w: TileWriter, place: Place, axis: str, width: int) -> Op:
        stride = w.index(self.steps[axis]) if width else None
        return w.load(self.buffer, self._offset(w, place), width, stride)

    def write(self, w: TileWriter, place: Place, axis: str, vector: Op) -> None:
        stride = w.index(self.steps[axis]) if vector.type.width else None
        w.store(self.buffer, self._offset(w, place), vector, stride)


def describe(sizes: Sizes, dtype: DType) -> str:
    """For the message that says what does not fit."""
    size = math.prod(sizes.values()) * dtype.itemsize
    return f"a tile of {Shape(sizes)} in {dtype}, which is {size:,} bytes"


class ScratchPool:
    """Hands out local memory, and again once the tile that was in it is dead."""

    def __init__(self, w: TileWriter) -> None:
        self._target, self._wholes = w.target, w.wholes
        self._buffers: list[Buffer] = []

    def take(self, sizes: Sizes, dtype: DType, axis: str, in_use: set[object] | None) -> Scratch:
        """With `in_use` None, memory that is never handed out again."""
        steps, step = {axis: 1}, sizes[axis]
        others = without(sizes, axis)
        if self._target.serial and math.prod(others.values()) > 1 and step > self._target.lanes:
            step += -step % self._target.lanes
            if step * dtype.itemsize % _CONFLICTING_ROW == 0:
                step += CACHE_LINE // dtype.itemsize
        for name in reversed(others):
            steps[name], step = step, step * others[name]
        for buffer in self._buffers if in_use is not None else ():
            if buffer.dtype is dtype and step <= buffer.shape[0] <= 2 * step:
                if in_use is not None and buffer not in in_use:
                    return Scratch(buffer, steps, axis)
        buffer = Buffer(
            describe(self._wholes.get(Shape(sizes), sizes), dtype), "local", dtype, (step,)
        )
        if in_use is not None:
            self._buffers.append(buffer)
        return Scratch(buffer, steps, axis)
