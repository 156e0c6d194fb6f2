"""A product of one unit's tiles: blocks of sums that stay in registers for the whole sum."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache

from rooftile.ir.nodes import Op, Slot
from rooftile.ir.passes.tiles.looping.demand import Limits, limits_of
from rooftile.ir.passes.tiles.looping.elements import Elements, Visit
from rooftile.ir.passes.tiles.looping.nests import Nest
from rooftile.ir.passes.tiles.looping.storage import Place
from rooftile.ir.passes.tiles.writer import TileTarget
from rooftile.ir.tiles import Int, chunks, sizes_of
from rooftile.ir.types import Type

_IN_FLIGHT = 8  # multiply-adds that a core needs to hide their latency
_MOST_ROWS = 12
_REPEAT = 4  # steps of the sum in one pass of its loop
_GPU_REGISTERS = 32  # vectors, which leaves a unit room for other work

Columns = list[tuple[Int, int]]  # the start and the width of each of a block's vectors


@cache
def _block_shape(rows: int, vectors: int, registers: int) -> tuple[int, int]:
    """The rows and vectors of a block, which leave registers for a row of each operand."""

    def cost(shape: tuple[int, int]) -> float:
        total = 0.0
        sides = [
            [(size, whole // size), (whole % size, 1)]
            for whole, size in zip((rows, vectors), shape, strict=True)
        ]
        for (height, down), (width, across) in itertools.product(*sides):
            if height and width:
                loads = height + width
                total += down * across * (max(height * width, loads, _IN_FLIGHT) + loads / 8)
                total += rows * vectors / 200  # each shape of block is code to compile
        return total

    shapes = [
        (height, width)
        for width in range(1, min(vectors, registers) + 1)
        for height in range(1, min(rows, _MOST_ROWS) + 1)
        if height * width + (width if height > 1 else 1) + 1 <= registers
    ]
    return min(shapes, key=cost)


@dataclass(frozen=True)
class Blocking:
    """How a product's result is cut. Its vectors run along `axis`, and its rows along `down`."""

    axis: str
    down: str | None
    rows: int
    vectors: int
    row_blocks: int

    @staticmethod
    def of(op: Op, axis: str, target: TileTarget) -> Blocking:
        sizes = sizes_of(op)
        wide = [side for side in op.args[:2] if axis in sizes_of(side)]
        others = [name for name in sizes if not any(name in sizes_of(side) for side in wide)]
        down = max(others, key=sizes.__getitem__, default=None)
        height = sizes[down] if down else 1
        registers = target.registers if target.serial else _GPU_REGISTERS
        registers //= max(1, op.dtype.itemsize // 4)
        rows, vectors = _block_shape(height, max(1, sizes[axis] // target.lanes), registers)
        return Blocking(axis, down, rows, vectors, -(-height // rows))


class BlockedProduct:
    """One `tile_dot`, whose operands are ready to be read."""

    def __init__(self, elements: Elements, op: Op, blocking: Blocking) -> None:
        self.elements, self.w, self.op, self.blocking = elements, elements.w, op, blocking
        self.limits = limits_of(op)

    @property
    def block_count(self) -> int:
        block = self.blocking.rows * self.blocking.vectors * self.w.target.lanes
        return max(1, int(self.op.type.width) // block)

    def blocks(
        self, unrolled: bool, straight: bool, bounds: Limits
    ) -> Iterator[list[tuple[Place, Op]]]:
        """Each block of the result, as its vectors' places and sums. `straight`: no loop sums."""
        sizes, (axis, down) = sizes_of(self.op), (self.blocking.axis, self.blocking.down)
        outer = {name: size for name, size in sizes.items() if name != down}
        for place in Nest(self.w, outer, axis, unrolled, bounds).rows():
            for columns in self._columns(sizes[axis], unrolled, {} if unrolled else bounds):
                for rows in self._rows(place, unrolled, {} if unrolled else bounds):
                    places = [{**row, axis: start} for row in rows for start, _ in columns]
                    yield list(zip(places, self._block(rows, columns, straight), strict=True))

    def pieces(
        self, block: list[tuple[Place, Op]], visit: Visit
    ) -> Iterator[tuple[Place, int, Visit]]:
        """Each of a block's vectors, once the visit knows it."""
        for place, total in block:
            visit.note(self.op, place, total)
            if copy := self.elements.copies.get(self.op):
                copy.write(self.w, place, visit.axis, total)
            yield place, total.type.width, visit

    def _columns(self, size: int, unrolled: bool, bounds: Limits) -> Iterator[Columns]:
        w, count, lanes = self.w, self.blocking.vectors, self.w.target.lanes
        whole = size - size % (count * lanes)
        stop = w.least(whole, bounds.get(self.blocking.axis, size)) if whole else 0
        for start in w.loop(0, stop, count * lanes, unrolled):
            yield [(w.plus(start, i * lanes), lanes) for i in range(count)]
        rest: Columns = [*chunks(size, lanes, whole)]
        for first in range(0, len(rest), count):
            yield rest[first : first + count]

    def _rows(
        self, place: dict[str, Int], unrolled: bool, bounds: Limits
    ) -> Iterator[list[dict[str, Int]]]:
        w, down, count = self.w, self.blocking.down, self.blocking.rows
        if down is None:
            yield [place]
            return
        size = sizes_of(self.op)[down]
        stop = w.least(size - size % count, bounds.get(down, size))
        for start in w.loop(0, stop, count, unrolled):
            yield [place | {down: w.plus(start, i)} for i in range(count)]
        if size % count:
            yield [place | {down: i} for i in range(size - size % count, size)]

    def _block(self, rows: list[dict[str, Int]], columns: Columns, straight: bool) -> list[Op]:
        w, limits, axis, summed = self.w, self.limits, self.blocking.axis, self.op.attr.summed
        size = sizes_of(self.op.args[0])[summed]
        stop: Int = size
        if not straight:
            stop, rows = self._within_limits(rows, columns[0][0], limits.get(summed, size))
        bounds = {} if straight else {name: n for name, n in limits.items() if name != axis}
        widths = [width for _ in rows for _, width in columns]
        totals = [Slot(Type(self.op.dtype, width)) for width in widths]
        for total in totals:
            w.set(total, w.const(0, total.type))
        # Vectors are read first, and each scalar just before its use, to fit the registers.
        sides = sorted(self.op.args[:2], key=lambda side: axis not in sizes_of(side))
        for index in w.loop(0, stop, unrolled=straight, repeat=_REPEAT):
            visit = Visit(axis, (), bounds)
            places = [{**row, axis: at, summed: index} for row in rows for at, _ in columns]
            for place, width in zip(places, widths[: len(columns)], strict=False):
                self.elements.piece(sides[0], place, width, visit)
            for place, width, total in zip(places, widths, totals, strict=True):
                x, y = (self.elements.piece(side, place, width, visit) for side in sides)
                edge = {summed: limits[summed]} if summed in limits else {}
                if mask := self.elements.mask(edge, place, width, visit):
                    x, y = (w.select(mask, side, w.const(0, side.type)) for side in (x, y))
                first = straight and index == 0
                w.set(total, w.apply("mul", x, y) if first else w.multiply_add(x, y, w.get(total)))
        return [w.get(total) for total in totals]

    def _within_limits(
        self, rows: list[dict[str, Int]], column: Int, stop: Int
    ) -> tuple[Int, list[dict[str, Int]]]:
        """A block of padding sums nothing, and in any other a row of padding repeats the last."""
        w, limits, down = self.w, self.limits, self.blocking.down
        corner = {**rows[0], self.blocking.axis: column}
        inside = w.all(w.less(at, limits[axis]) for axis, at in corner.items() if axis in limits)
        if inside.constant is not True:
            stop = w.select(inside, w.at(stop), w.index(0))
        if down is not None and down in limits:
            last = w.plus(limits[down], -1)
            rows = rows[:1] + [row | {down: w.least(row[down], last)} for row in rows[1:]]
        return stop, rows
