"""The leaf of a product on matrix instructions: its sums, and how its operands reach them."""

from __future__ import annotations

import itertools
from dataclasses import dataclass
from typing import Any

from rooftile.ir import matrix
from rooftile.ir.nodes import Slot
from rooftile.ir.types import UNSIGNED, DType, Type
from rooftile.language import api as rt
from rooftile.language.builtins.tensor import Tensor, allocate
from rooftile.language.core.trace import active
from rooftile.language.core.values import Value, op_of
from rooftile.tile.kernel.long_sums import Revision
from rooftile.tile.kernel.regions import Region
from rooftile.tile.partition.boxes import Int
from rooftile.tile.primitives import matrices
from rooftile.tile.primitives.offer import having
from rooftile.tile.primitives.swizzling import SwizzledSource


@dataclass(frozen=True, eq=False)
class Side:
    """One operand of a leaf's product."""

    source: SwizzledSource
    axis: str  # the one that is not summed
    leaf: Region

    @property
    def turned(self) -> bool:
        return self.source.order[1] == self.axis

    def ordered(self, own: Int, summed: Int) -> tuple[Int, Int]:
        return (summed, own) if self.turned else (own, summed)

    def at(self, own: Int, summed: Int) -> tuple[Int, Int]:
        """A place in the leaf, as one in the stage."""
        source, steps = self.source, self.ordered(own, summed)
        row, column = (self.leaf.origin(axis) - source.corner[axis] for axis in source.order)
        return row + steps[0], column + steps[1]

    def fragment(self, first: int, step: int, is_lhs: bool) -> list[Any]:
        """The registers of 16 rows: one operand on the left, and two on the right."""
        stage, lane = self.source.stage, rt.lane()
        size = stage.dtype.itemsize

        def corner(register: Int) -> tuple[Int, Int]:
            own, summed = (register % 2, register // 2)[:: 1 if is_lhs else -1]
            return own * 8, summed * (matrix.CHUNK // size)

        if size == 2 or not self.turned:
            row, column = self.at(*corner(lane // 8))
            offset = stage._offset((row + lane % 8, column), *self.ordered(first, step))
            return list(matrices.load_at(stage, offset, self.turned))

        def register(number: int) -> Any:  # the hardware only transposes 16-bit elements
            (own, summed), word = corner(number), 0
            for i in range(4 // size):
                place = self.at(*matrix.rhs_place(lane, i, size))
                element = stage._flat[stage._offset(place, step + summed, first + own)]
                word = word | rt.u32(rt.bitcast(element, UNSIGNED[8 * size])) << 8 * size * i
            return word

        return [register(number) for number in range(4)]


class PlaneSums:
    """A leaf in blocks of 16 x 8, for `mma`."""

    rows = 16  # that one instruction covers

    def __init__(self, kind: str, shape: tuple[int, int], dtype: DType) -> None:
        having(f"mma.{kind}")
        b, self.kind, self.shape = active().builder, kind, shape
        self.blocks = [
            [Slot(Type(dtype, 4)) for _ in range(shape[1] // 8)] for _ in range(shape[0] // 16)
        ]
        for slot in (slot for row in self.blocks for slot in row):
            b.set(slot, b.const(0, slot.type))

    def add(self, lhs: Side, rhs: Side, size: int, depth: int) -> None:
        b = active().builder
        for step in range(0, size, depth):
            right = [rhs.fragment(first, step, False) for first in range(0, self.shape[1], 16)]
            for i, row in enumerate(self.blocks):
                left = lhs.fragment(16 * i, step, True)
                for j, slot in enumerate(row):
                    pair = right[j // 2][j % 2 * 2 :][:2]
                    b.set(slot, op_of(matrices.mma(self.kind, left, pair, Value(b.get(slot)))))

    def element(self, band: int, index: int) -> Any:
        held: Any = Value(active().builder.get(self.blocks[band][index // 4]))
        return held[index % 4]

    def revise(self, revision: Revision) -> None:
        b, slots = active().builder, [slot for row in self.blocks for slot in row]
        revised = revision([Value(b.get(slot)) for slot in slots], 0)
        for slot, vector in zip(slots, revised, strict=True):
            b.set(slot, op_of(vector))

    def settle(self) -> None:
        """Make the sums readable."""


class GroupSums:
    """A leaf in bands of 64 rows, for `group_mma`."""

    rows = 16 * matrix.GROUP

    def __init__(self, kind: str, shape: tuple[int, int], dtype: DType) -> None:
        having(f"wgmma.{kind}")
        self.kind, self.shape, self.home = kind, shape, active().builder.block
        self.bands: list[Tensor] = [
            allocate("local", shape[1] // 2, dtype, "an accumulator")
            for _ in range(shape[0] // self.rows)
        ]
        for band in self.bands:
            band.store(0, rt.vector(dtype(0), len(band)))

    def add(self, lhs: Side, rhs: Side, size: int, depth: int) -> None:
        matrices.group_fence()
        for step in range(0, size, depth):
            for i, band in enumerate(self.bands):
                left = lhs.source.stage, lhs.at(self.rows * i, step)
                right = rhs.source.stage, rhs.at(0, step)
                matrices.group_mma(self.kind, band, *left, *right, (lhs.turned, rhs.turned))

    def element(self, band: int, index: int) -> Any:
        return self.bands[band][index]

    def revise(self, revision: Revision) -> None:
        self.settle()
        for i, band in enumerate(self.bands):
            starts = range(0, len(band), 4)
            revised = revision([band.load(at, 4) for at in starts], i * len(band))
            for at, vector in zip(starts, revised, strict=True):
                band.store(at, vector)

    def settle(self) -> None:
        """A staged walk waits for its products as it ends, so only a store inside one must."""
        loops = [op.blocks[0] for op in self.home.walk() if op.kind == "for" and op.blocks[0].open]
        ops = list((loops[-1] if loops else self.home).walk())
        since = itertools.takewhile(lambda op: op.kind != "group_mma", reversed(ops))
        if not any((op.kind, op.attr) == ("group_wait", 0) for op in since):
            matrices.group_commit()
            matrices.group_wait(0)
