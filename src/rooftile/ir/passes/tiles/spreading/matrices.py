"""A product of spread tiles on matrix instructions: of each plane, or of each plane group."""

from __future__ import annotations

import itertools
import math
from dataclasses import dataclass

from rooftile.ir import matrix
from rooftile.ir.nodes import Buffer, Op
from rooftile.ir.passes.tiles.contractions import loaded_along
from rooftile.ir.passes.tiles.spreading.exchange import Posted
from rooftile.ir.passes.tiles.spreading.layouts import (
    AxisLayout,
    Digit,
    Layout,
    own_sizes,
    run_axis,
)
from rooftile.ir.passes.tiles.spreading.units import Unit, element_of, tile_of
from rooftile.ir.passes.tiles.writer import TileTarget
from rooftile.ir.tiles import Int, Team, sizes_of
from rooftile.ir.types import UNSIGNED, Type, u32

_PLANE = 32  # units
_SIDE = 16  # rows of one instruction, and the columns that one load of operands serves
_MOST_WORDS = 512  # of sums and of the left operand in one unit, which are all unrolled
_BAND = _SIDE * matrix.GROUP


@dataclass(frozen=True)
class MatrixProduct:
    """How one `tile_dot` is dealt out. The left operand has the rows, and the right the columns."""

    op: Op
    kind: str
    left: int  # which operand that is
    rows: str
    columns: str
    down: int  # planes
    across: int
    grouped: bool

    @staticmethod
    def of(op: Op, team: Team, plane_dim: int, target: TileTarget) -> MatrixProduct | None:
        """None if the device has no instruction for these types and sizes."""
        types = op.args[0].dtype, op.dtype
        kind = next((name for name, pair in matrix.KINDS.items() if pair == types), "")
        wanted = kind != "tf32" or op.attr.tf32
        if f"mma.{kind}" not in target.matrix_instructions or plane_dim != _PLANE or not wanted:
            return None
        sizes, summed, cuts = sizes_of(op), op.attr.summed, dict(team.plane_cuts)
        own = [[a for a in sizes_of(side) if sizes.get(a, 1) > 1] for side in op.args[:2]]
        if [*map(len, own)] != [1, 1] or own[0] == own[1]:
            return None
        left = int(own[1][0] in cuts and own[0][0] not in cuts)
        [rows], [columns] = own[left], own[1 - left]
        depth = sizes_of(op.args[0])[summed] * types[0].itemsize
        if sizes[rows] % _SIDE or sizes[columns] % _SIDE or depth % matrix.DEPTH:
            return None
        across = math.gcd(team.planes, cuts.get(columns, 1), sizes[columns] // _SIDE)
        down = math.gcd(team.planes // across, sizes[rows] // _SIDE)
        across = math.gcd(team.planes // down, sizes[columns] // _SIDE)
        height = sizes[rows] // down
        words = height * (sizes[columns] // across + depth // 4) // _PLANE
        if words > _MOST_WORDS:
            return None
        grouped = (
            f"wgmma.{kind}" in target.matrix_instructions
            and team.group == matrix.GROUP
            and team.working.start % matrix.GROUP == down % matrix.GROUP == 0
            and sizes[rows] == down * _SIDE
            and sizes[columns] <= across * matrix.MOST_ROWS
            and depth % matrix.ROW == 0
        )
        return MatrixProduct(op, kind, left, rows, columns, down, across, grouped)

    @property
    def _itemsize(self) -> int:
        return self.op.args[0].dtype.itemsize

    @property
    def _width(self) -> int:
        """The columns of one plane."""
        return sizes_of(self.op)[self.columns] // self.across

    def _with_rows(self, tile: Op, axis: str, split: AxisLayout) -> Layout:
        count = sizes_of(self.op)[self.rows] // self.down // 8
        rows = AxisLayout.stacked(1, count, [Digit(4, 8, 0)], [Digit(_PLANE, self.down, 0)])
        return {name: AxisLayout(1) for name in sizes_of(tile)} | {self.rows: rows, axis: split}

    @property
    def layout(self) -> Layout:
        """Of the result, as the hardware leaves it."""
        planes = Digit(_PLANE * self.down, self.across, 0)
        split = AxisLayout.stacked(2, self._width // 8, [Digit(1, 4, 0)], [planes])
        return self._with_rows(self.op, self.columns, split)

    @property
    def left_layout(self) -> Layout:
        """As `mma` takes it. For 16-bit elements that is how an earlier product left them."""
        tile, summed, run = self.op.args[self.left], self.op.attr.summed, 4 // self._itemsize
        split = AxisLayout.stacked(run, sizes_of(tile)[summed] // (4 * run), [Digit(1, 4, 0)])
        return self._with_rows(tile, summed, split)

    @property
    def turned(self) -> bool:
        """Whether the right operand is posted with its rows along the columns."""
        whole_panels = not self.grouped or self._width * self._itemsize % matrix.ROW == 0
        dense = loaded_along(self.op.args[1 - self.left])
        return self._itemsize == 2 and dense == self.columns and whole_panels

    def dense(self, side: int) -> str:
        return self.columns if side != self.left and self.turned else self.op.attr.summed

    def _steps(self) -> range:
        return range(
            0, sizes_of(self.op.args[0])[self.op.attr.summed], matrix.DEPTH // self._itemsize
        )

    def _first_column(self, unit: Unit) -> Int:
        return unit.offset(x for x in self.layout[self.columns].digits if x.divisor >= _PLANE)

    def _result(self, unit: Unit, sums: list[list[Op]]) -> Op:
        """From each band of 16 rows, with four sums for each 8 columns."""
        own = own_sizes(self.layout)
        order = self.rows, self.columns, run_axis(self.columns)
        sizes = {axis: 1 for axis in own if axis not in order} | {axis: own[axis] for axis in order}
        places = itertools.product(sums, range(2), range(self._width // 8), range(2))
        return tile_of(unit.w, sizes, [band[4 * j + 2 * half + i] for band, half, j, i in places])

    def _sums(self, unit: Unit, start: Op | None) -> list[list[Op]]:
        """As `_result` takes them: of a tile in the result's layout, or zeros."""
        w, bands = unit.w, sizes_of(self.op)[self.rows] // self.down // _SIDE

        def one(band: int, j: int, half: int, i: int) -> Op:
            place = {self.rows: 2 * band + half, self.columns: j, run_axis(self.columns): i}
            return element_of(w, start, place) if start else w.const(0, self.op.dtype)

        places = [*itertools.product(range(self._width // 8), range(2), range(2))]
        return [[one(band, *place) for place in places] for band in range(bands)]

    def by_plane(self, unit: Unit, left: Op, right: Posted, addend: Op | None) -> Op:
        w, summed, size = unit.w, self.op.attr.summed, self._itemsize
        sums = self._sums(unit, addend)

        def word(row: int, run: int) -> Op:
            packed = w.const(0, u32)
            for i in range(4 // size):
                x = element_of(w, left, {self.rows: row, summed: run, run_axis(summed): i})
                bits = w.cast(w.bitcast(x, UNSIGNED[8 * size]), u32)
                packed = w.apply("or", packed, w.apply("shl", bits, w.const(8 * size * i, u32)))
            return packed

        # Lane 8 * i + r names row r of matrix i. They go along the sum, and then the columns.
        row, second, third = (
            unit.digit(Digit(divisor, radix, 0)) for divisor, radix in ((1, 8), (8, 2), (16, 2))
        )
        column = w.plus(self._first_column(unit), w.times(third, 8), 0 if self.turned else row)
        step = w.plus(w.times(second, matrix.CHUNK // size), row if self.turned else 0)
        along, down = right.strides[self.columns], right.strides[summed]
        start = w.plus(right.start, w.times(column, along), w.times(step, down))
        for turn, at in enumerate(self._steps()):
            words = [
                [word(2 * band + i % 2, 2 * turn + i // 2) for i in range(4)]
                for band in range(len(sums))
            ]
            for first in range(0, self._width, _SIDE):
                offset = w.at(w.plus(start, first * along + at * down))
                how = right.buffer, self.turned
                four = w.effect("load_matrices", offset, type=Type(u32, 4), attr=how)
                for (band, own), half in itertools.product(zip(sums, words, strict=True), range(2)):
                    block = slice(first // 2 + 4 * half, first // 2 + 4 * half + 4)
                    pair = [w.extract(four, 2 * half + i) for i in range(2)]
                    type = Type(self.op.dtype, 4)
                    new = w.effect("mma", *own, *pair, *band[block], type=type, attr=self.kind)
                    band[block] = [w.extract(new, i) for i in range(4)]
        return self._result(unit, sums)

    def by_group(self, unit: Unit, left: Posted, right: Posted, addend: Op | None) -> Op:
        w, summed, size = unit.w, self.op.attr.summed, self._itemsize
        width, count = matrix.ROW // size, self._width // 2
        sums = Buffer("the sums of a product", "local", self.op.dtype, (count,))
        for i, first_sum in enumerate(self._sums(unit, addend)[0]):
            w.store(sums, w.index(i), first_sum)
        band = w.times(
            unit.digit(Digit(_PLANE * matrix.GROUP, self.down // matrix.GROUP, 0)), _BAND
        )
        sides = (
            (left, self.rows, band, False),
            (right, self.columns, self._first_column(unit), self.turned),
        )
        w.effect("group_fence")
        for at in self._steps():
            starts, operands = [], []
            for posted, axis, first, turned in sides:
                rows = posted.sizes[summed if turned else axis]
                if turned:
                    within = w.plus(w.times(first, rows), at * width)
                else:
                    within = w.plus(w.times(first, width), at // width * rows * width + at % width)
                starts.append(w.at(w.plus(posted.start, within)))
                operands.append(matrix.MatrixOperand(turned, rows * matrix.ROW))
            how = sums, left.buffer, right.buffer, self.kind, *operands
            w.effect("group_mma", *starts, attr=how)
        w.effect("group_commit")
        w.effect("group_wait", attr=0)
        return self._result(unit, [[w.load(sums, w.index(i)) for i in range(count)]])
