"""Accumulators: a region's partial sums, spread over the units that the levels below give them."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import Any

from rooftile.errors import CompileError
from rooftile.ir.nodes import Slot
from rooftile.ir.types import DType, Type
from rooftile.language import api as rt
from rooftile.language.tensor import Tensor, allocate
from rooftile.language.trace import active
from rooftile.language.values import Value, as_dtype, convert
from rooftile.tile import products
from rooftile.tile.boxes import Int
from rooftile.tile.level import Scope
from rooftile.tile.regions import Region, block_shape, blocks, by_edge, nest
from rooftile.tile.sources import FunctionSource, restrict
from rooftile.tile.tiles import Tile, full, pieces
from rooftile.tile.views import Combine, Through, View, check_combine, first_of_peers, peers


class _Blocks:
    """One unit's blocks: in registers if it has one, and else in its local memory."""

    def __init__(self, home: Region, shape: dict[str, int], dtype: DType) -> None:
        self.home, self.shape, self.dtype = home, shape, dtype
        self.count = 0  # known once the levels have been gone through
        self.slots = [Slot(Type(dtype, width)) for _, width in pieces(shape)]
        self.memory: Tensor | None = None

    def index(self, block: Region) -> Int:
        index, count = 0, 1
        for turn in block._turns[len(self.home._turns) :]:
            if turn.axis is None or turn.axis in self.shape:
                if turn.of is None:
                    raise CompileError(
                        "an accumulator must be cut along its own axes by the partitioning's "
                        "levels, into a number of tiles that is known at compile time. "
                        "Make it for a smaller region"
                    )
                index, count = index * turn.of + turn.which, count * turn.of
        if not self.count:
            self.count = count
            if count > 1:
                shape = count, math.prod(self.shape.values())
                self.memory = allocate("local", shape, self.dtype, "an accumulator")._unchecked()
        elif count != self.count:
            raise CompileError("this region does not lie below the accumulator's own")
        return index

    def read(self, index: Int) -> Tile:
        if self.memory is not None:
            return load_flat(self.memory[index], self.shape)
        vectors = tuple(Value(active().builder.get(slot)) for slot in self.slots)
        return Tile(tuple(self.shape), tuple(self.shape.values()), vectors)

    def write(self, index: Int, tile: Tile) -> None:
        if self.memory is not None:
            store_flat(self.memory[index], tile)
            return
        for slot, vector in zip(self.slots, tile._vectors, strict=True):
            active().builder.set(slot, convert(vector, self.dtype, slot.type.width))


def load_flat(row: Tensor, shape: dict[str, int]) -> Tile:
    vectors, at = [], 0
    for _, width in pieces(shape):
        vectors.append(row.load(at, width) if width else row[at])
        at += width or 1
    return Tile(tuple(shape), tuple(shape.values()), tuple(vectors))


def store_flat(row: Tensor, tile: Tile) -> None:
    at = 0
    for (_, width), vector in zip(pieces(tile._sizes), tile._vectors, strict=True):
        if width:
            row.store(at, vector)
        else:
            row[at] = vector
        at += width or 1


@dataclass(eq=False, repr=False, kw_only=True)
class Accumulator(View):
    _blocks: _Blocks

    @rt.function
    def mma(self, lhs: View, rhs: View) -> None:
        """Add the product of two views over this region, summed over the axis that they share."""
        self._multiply(lhs, rhs, None)

    @rt.function
    def _multiply(self, lhs: View, rhs: View, multiply: products.Multiply | None) -> None:
        region, held = self._bound, self._blocks
        lhs, rhs = lhs.at(region), rhs.at(region)
        for block in blocks(region, held.shape, reducing=True):
            operands = products.operands(lhs, rhs, block, self.axes, multiply)
            index = held.index(block)
            # A long run starts from zero: that rounds better, and need not wait for memory.
            afresh = held.memory is not None and not operands.is_short(block._box)
            start = full(0, self.dtype, **held.shape) if afresh else held.read(index)
            total = products.accumulate(start, operands, block)
            held.write(index, total + held.read(index) if afresh else total)

    def load(self, fill: Any = 0) -> Tile:
        """This unit's tile, at a leaf that it holds whole."""
        region, held = self._bound, self._blocks
        if self._shape(region) != held.shape or region._spare_workers()[1] > 1:
            raise CompileError(
                "this part of the accumulator is spread over several units or leaves. Go down to "
                "a unit's leaf, or change it with acc.store(acc, through=...)"
            )
        return held.read(held.index(region))

    def store(
        self, value: Any, *, combine: Combine | None = None, through: Through | None = None
    ) -> None:
        if isinstance(value, Tile):
            self.load()  # which refuses a region that this unit does not hold whole
            self._put(self._bound, through(value, self._bound) if through else value)
        elif isinstance(value, Accumulator) and value._blocks is self._blocks:
            self._update(through)
        else:
            super().store(value, combine=combine, through=through)

    @rt.function
    def _update(self, through: Through | None) -> None:
        held = self._blocks
        for block in blocks(self._bound, held.shape):
            tile = held.read(held.index(block))
            self._put(block, through(tile, block) if through else tile)

    def _block_shape(self, region: Region) -> dict[str, int]:
        return self._blocks.shape

    def _put(self, block: Region, tile: Tile, atomic: bool = False) -> None:
        held = self._blocks
        shaped = Tile._elementwise(lambda _, x: x, full(0, self.dtype, **held.shape), tile)
        held.write(held.index(block), shaped.astype(self.dtype))

    @rt.function
    def _pour(self, target: View, combine: Combine | None, through: Through | None) -> None:
        region, held = self._bound, self._blocks
        if sorted(target.axes) != sorted(self.axes):
            raise CompileError(f"an accumulator of {self.axes} cannot be stored in {target}")
        check_combine(region, self.axes, combine, list(Scope))
        summed = combine != "add" and bool(peers(region, self.axes))
        if combine != "add":
            _refuse_turns(region, self.axes)
        partials = self._publish() if summed else None
        for block in blocks(region, held.shape):
            if not summed or first_of_peers(region, self.axes):
                tile = (
                    held.read(held.index(block)) if partials is None else self._sum(partials, block)
                )
                for box in by_edge(restrict(block._box, self.axes)):
                    part = replace(block, _box={**block._box, **box})
                    target._put(part, through(tile, part) if through else tile, combine == "add")
        if summed:
            rt.sync_cube()

    @rt.function
    def _publish(self) -> Tensor:
        """Every unit's blocks in shared memory, by unit, block and element."""
        held = self._blocks
        shape = math.prod(held.shape.values()), held.count, rt.cube_dim()
        partials = allocate("shared", shape, self.dtype, "partial sums")._unchecked().T
        for block in blocks(self._bound, held.shape):
            index = held.index(block)
            store_flat(partials[rt.unit_pos(), index], held.read(index))
        rt.sync_cube()
        return partials

    @rt.function
    def _sum(self, partials: Tensor, block: Region) -> Tile:
        held = self._blocks
        total = full(0, self.dtype, **held.shape)
        loops = [(0, count * apart, apart) for _, count, apart in peers(block, self.axes)]
        for distances in nest(loops):
            total += load_flat(
                partials[rt.unit_pos() + sum(distances), held.index(block)], held.shape
            )
        return total


def _refuse_turns(region: Region, axes: tuple[str, ...]) -> None:
    if any(level._in_turns and not {*level.axes} <= {*axes} for level in region._levels):
        raise CompileError('units that take turns along a reduced axis need combine="add"')


@rt.function
def accumulator(like: View, dtype: Any) -> Accumulator:
    """Zeros of `dtype`, with the axes and region of `like`. Fillers own none of them."""
    region, element = like._bound, as_dtype(dtype)
    if any(level.scope is Scope.CUBE or level._launch_planes for level in region._below):
        raise CompileError("an accumulator lies within one cube. Make it inside `for cube in p`")
    held = _Blocks(region, block_shape(region, like.axes, element.itemsize), element)
    for block in blocks(region, held.shape):
        held.write(held.index(block), full(0, element, **held.shape))
    return Accumulator(FunctionSource(_unreadable, like.axes, element), region, _blocks=held)


def _unreadable(*_: Any) -> None:
    raise CompileError("an accumulator cannot be an operand. Store it, or load its tile")
