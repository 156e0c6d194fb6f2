"""A product of spread tiles on matrix instructions: of each plane, or of each plane group."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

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
from rooftile.ir.passes.tiles.spreading.units import Unit, element_of, tile_of, word_of
from rooftile.ir.passes.tiles.writer import TileTarget
from rooftile.ir.tiles import Int, Team, sizes_of
from rooftile.ir.types import Type, f32, u32

_PLANE = 32  # units
_SIDE = 16  # rows of one instruction, and the columns that one load of operands serves
_MOST_WORDS = 512  # of sums and of the left operand in one unit, which are all unrolled
_BAND = _SIDE * matrix.GROUP

Fragments = Callable[[int, int], list[Op]]  # from a plane's row or column, and a step of the sum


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
        )
        return MatrixProduct(op, kind, left, rows, columns, down, across, grouped)

    @property
    def words(self) -> tuple[int, int]:
        """The registers that a unit needs for the sums, and for the left operand."""
        depth = sizes_of(self.op.args[0])[self.op.attr.summed] * self._itemsize // 4
        return self._height * self._width // _PLANE, self._height * depth // _PLANE

    @property
    def _height(self) -> int:
        """The rows of one plane."""
        return sizes_of(self.op)[self.rows] // self.down

    @property
    def _itemsize(self) -> int:
        return self.op.args[0].dtype.itemsize

    @property
    def _width(self) -> int:
        """The columns of one plane."""
        return sizes_of(self.op)[self.columns] // self.across

    def _with_rows(self, tile: Op, axis: str, split: AxisLayout) -> Layout:
        count = self._height // 8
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

    def _own_axis(self, side: int) -> str:
        return self.rows if side == self.left else self.columns

    def _can_turn(self, side: int) -> bool:
        """Whether an operand may lie with its rows along its own axis, and not along the sum."""
        in_panels = side == self.left or self._width * self._itemsize % matrix.ROW == 0
        return self._itemsize == 2 and (in_panels or not self.grouped)

    def dense(self, side: int) -> str:
        """The axis along which to post an operand."""
        own = self._own_axis(side)
        turned = self._can_turn(side) and loaded_along(self.op.args[side]) == own
        return own if turned else self.op.attr.summed

    def reads(self, side: int, stage: Posted) -> bool:
        """Whether its instructions can take an operand from where it lies."""
        assert stage.panels is not None
        turned = stage.dense != self.op.attr.summed
        grain = matrix.CHUNK if not self.grouped else matrix.ROW if turned else matrix.DEPTH
        aligned = stage.panels.corner[1] * self._itemsize % grain == 0
        return aligned and (not turned or self._can_turn(side))

    def _steps(self) -> range:
        return range(
            0, sizes_of(self.op.args[0])[self.op.attr.summed], matrix.DEPTH // self._itemsize
        )

    def _first(self, unit: Unit, axis: str) -> Int:
        """This plane's first row or column."""
        return unit.offset(x for x in self.layout[axis].digits if x.divisor >= _PLANE)

    def _result(self, unit: Unit, sums: list[list[Op]]) -> Op:
        """From each band of 16 rows, with four sums for each 8 columns."""
        own = own_sizes(self.layout)
        order = self.rows, self.columns, run_axis(self.columns)
        sizes = {axis: 1 for axis in own if axis not in order} | {axis: own[axis] for axis in order}
        places = itertools.product(sums, range(2), range(self._width // 8), range(2))
        return tile_of(unit.w, sizes, [band[4 * j + 2 * half + i] for band, half, j, i in places])

    def _sums(self, unit: Unit, start: Op | None) -> list[list[Op]]:
        """As `_result` takes them: of a tile in the result's layout, or zeros."""
        w, bands = unit.w, self._height // _SIDE

        def one(band: int, j: int, half: int, i: int) -> Op:
            place = {self.rows: 2 * band + half, self.columns: j, run_axis(self.columns): i}
            return element_of(w, start, place) if start else w.const(0, self.op.dtype)

        places = [*itertools.product(range(self._width // 8), range(2), range(2))]
        return [[one(band, *place) for place in places] for band in range(bands)]

    def _packed(self, unit: Unit, left: Op, first: int, at: int) -> list[Op]:
        """The four registers of 16 rows of a tile in `left_layout`, for one step of the sum."""
        w, summed, size = unit.w, self.op.attr.summed, self._itemsize

        def word(row: int, run: int) -> Op:
            places = [{self.rows: row, summed: run, run_axis(summed): i} for i in range(4 // size)]
            if size == 2 and left.kind == "cast" and left.args[0].dtype is f32:
                pair = [element_of(w, left.args[0], place) for place in places]
                return w.pure("round_pair", u32.scalar, *pair, attr=left.dtype)
            return word_of(w, [element_of(w, left, place) for place in places])

        return [word(first // 8 + i % 2, at * size // matrix.CHUNK + i // 2) for i in range(4)]

    def _fragments(self, unit: Unit, side: int, given: Op | Posted) -> Fragments:
        if isinstance(given, Op):
            return partial(self._packed, unit, given)
        w, summed, own = unit.w, self.op.attr.summed, self._own_axis(side)
        # Lane 8 * i + r names row r of matrix i. The left's go down first, and the right's along.
        row, *others = (unit.digit(Digit(by, radix, 0)) for by, radix in ((1, 8), (8, 2), (16, 2)))
        down, along = others if side == self.left else others[::-1]
        turned = given.dense == own
        place = {
            own: w.plus(self._first(unit, own), w.times(down, 8), 0 if turned else row),
            summed: w.plus(w.times(along, matrix.CHUNK // self._itemsize), row if turned else 0),
        }

        def load(first: int, at: int) -> list[Op]:
            offset = given.offset(w, place, {own: first, summed: at})
            four = w.effect("load_matrices", offset, type=Type(u32, 4), attr=(given.buffer, turned))
            return [w.extract(four, i) for i in range(4)]

        return load

    def by_plane(self, unit: Unit, left: Op | Posted, right: Posted, addend: Op | None) -> Op:
        w, sums, type = unit.w, self._sums(unit, addend), Type(self.op.dtype, 4)
        of_left = self._fragments(unit, self.left, left)
        of_right = self._fragments(unit, 1 - self.left, right)
        for at in self._steps():
            words = [of_left(first, at) for first in range(0, self._height, _SIDE)]
            for first in range(0, self._width, _SIDE):
                four = of_right(first, at)
                for (band, own), half in itertools.product(zip(sums, words, strict=True), range(2)):
                    block = slice(first // 2 + 4 * half, first // 2 + 4 * half + 4)
                    operands = *own, *four[2 * half :][:2], *band[block]
                    new = w.effect("mma", *operands, type=type, attr=self.kind)
                    band[block] = [w.extract(new, i) for i in range(4)]
        return self._result(unit, sums)

    def _in_a_stage(
        self, unit: Unit, posted: Posted, own: str, first: Int, at: int
    ) -> tuple[Op, matrix.MatrixOperand]:
        """Where a group's operand starts, before the swizzle, and how it lies."""
        assert posted.panels is not None
        w, (_, _, height, (row, column)) = unit.w, posted.panels
        width, turned = matrix.ROW // self._itemsize, posted.dense == own
        row, column = (row + at, column) if turned else (row, column + at)
        within = (column // width * height + row) * width + column % width
        start = w.plus(w.plus(posted.start, w.times(first, height if turned else width)), within)
        return w.at(start), matrix.MatrixOperand(turned, height * matrix.ROW)

    def by_group(self, unit: Unit, left: Op | Posted, right: Posted, addend: Op | None) -> Op:
        w, count = unit.w, self._width // 2
        sums = Buffer("the sums of a product", "local", self.op.dtype, (count,))
        for i, first_sum in enumerate(self._sums(unit, addend)[0] if addend else ()):
            w.store(sums, w.index(i), first_sum)
        if isinstance(left, Op):
            words = [word for at in self._steps() for word in self._packed(unit, left, 0, at)]
            held = Buffer("the left operand of a product", "local", u32, (len(words),))
            for i, word in enumerate(words):
                w.store(held, w.index(i), word)
        group = unit.digit(Digit(_PLANE * matrix.GROUP, self.down // matrix.GROUP, 0))
        if isinstance(left, Posted) and group.constant is None:
            # A shuffle shows the compiler that a plane agrees on it, as on any descriptor.
            group = w.effect("plane_shuffle", group, w.index(0), type=group.type)
        w.effect("group_fence")
        for turn, at in enumerate(self._steps()):
            if isinstance(left, Op):
                buffer, start, lhs = held, w.index(4 * turn), None
            else:
                buffer = left.buffer
                start, lhs = self._in_a_stage(unit, left, self.rows, w.times(group, _BAND), at)
            column = self._first(unit, self.columns)
            other, rhs = self._in_a_stage(unit, right, self.columns, column, at)
            adds = bool(addend or turn)
            how = matrix.GroupProduct(sums, buffer, right.buffer, self.kind, (lhs, rhs), adds)
            w.effect("group_mma", start, other, attr=how)
        w.effect("group_commit")
        w.effect("group_wait", attr=0)
        return self._result(unit, [[w.load(sums, w.index(i)) for i in range(count)]])
