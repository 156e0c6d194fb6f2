"""Accumulators: a region's partial sums, spread over the units that the levels below give them."""

from __future__ import annotations

import itertools
import math
from dataclasses import dataclass, replace
from typing import Any

from rooftile.errors import CompileError
from rooftile.ir.nodes import Block, Slot
from rooftile.ir.types import DType, Type
from rooftile.language import api as rt
from rooftile.language.builtins.tensor import Tensor, allocate
from rooftile.language.core.trace import active
from rooftile.language.core.values import Value, convert
from rooftile.language.flow.loops import Range
from rooftile.tile.kernel import products
from rooftile.tile.kernel.blocks import block_at, block_shape, blocks, reaches_in
from rooftile.tile.kernel.long_sums import Revision, Sums
from rooftile.tile.kernel.regions import Region, Turn, by_edge, cut_box, nest
from rooftile.tile.kernel.sharing import (
    Combine,
    check_whole_sum,
    first_of_peers,
    peers,
    spans_cubes,
    splitting,
)
from rooftile.tile.kernel.sources import FunctionSource, fill_edge, restrict
from rooftile.tile.kernel.tiles import Tile, full
from rooftile.tile.kernel.vectors import (
    Place,
    load_flat,
    of_vectors,
    pieces,
    store_flat,
    tabulate,
    vectors_of,
)
from rooftile.tile.kernel.views import Through, View, together
from rooftile.tile.partition.boxes import Box, Int, as_interior, is_interior


class _Blocks:
    """One unit's blocks: in registers if it has one, and else in its local memory."""

    def __init__(self, home: Region, shape: dict[str, int], dtype: DType) -> None:
        self.home, self.shape, self.dtype = home, shape, dtype
        self.count = 0  # known once the levels have been gone through
        self.slots = [Slot(Type(dtype, width)) for _, width in pieces(shape)]
        self.memory: Tensor | None = None
        self.summed: set[str] = set()  # the axes that products have run along
        self.zero_in: Block | None = None  # where in the program it is known to hold only zeros

    def index(self, block: Region) -> Int:
        if block._detached and not self.home._detached:
            raise CompileError(
                "this over() cuts an axis that the levels below deal out, so they no longer say "
                "who holds which part of the accumulator. Go down those levels first"
            )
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
        assert count == self.count
        return index

    def read(self, index: Int) -> Tile:
        if self.memory is not None:
            return load_flat(self.memory[index], self.shape)
        return of_vectors(self.shape, [Value(active().builder.get(slot)) for slot in self.slots])

    def write(self, index: Int, tile: Tile) -> None:
        self.zero_in = None
        if self.memory is not None:
            store_flat(self.memory[index], tile)
            return
        for slot, vector in zip(self.slots, vectors_of(tile), strict=True):
            active().builder.set(slot, convert(vector, self.dtype, slot.type.width))


@dataclass(eq=False, repr=False, kw_only=True)
class Accumulator(Sums):
    """A view of sums. Where a cube's units split a summed axis, each holds its own part."""

    _blocks: _Blocks

    @rt.function
    def mma(self, lhs: View, rhs: View) -> None:
        """Add the product of two views over this region, summed over the axis that they share."""
        region, lhs, rhs, summed = self._line_up(lhs, rhs)
        held = self._blocks
        for block in blocks(region, held.shape, reducing=summed):
            operands, terms = products.operands(lhs, rhs, block, summed, self)
            index = held.index(block)
            # A long run starts from zero: that rounds better, and need not wait for memory. Sums
            # in registers have to make room for it, which only one step among a CPU's many repays.
            a_step = rt.cube_dim() == 1 and block._box[summed].size is not None
            afresh = (held.memory is not None or a_step) and not operands.is_short(terms._box)
            if held.zero_in is active().builder.block and operands.is_one_run(terms._box):
                afresh = False
            for run in products.runs(operands, terms):
                start = full(0, self.dtype, **held.shape) if afresh else held.read(index)
                total = products.accumulate(start, operands, run)
                held.write(index, total + held.read(index) if afresh else total)

    @property
    def _held(self) -> int:
        return self._blocks.count * math.prod(self._blocks.shape.values())

    @rt.function
    def _revise(self, revision: Revision) -> None:
        held = self._blocks
        for block in blocks(self._bound, held.shape):
            index = held.index(block)
            tile = held.read(index)
            vectors = revision(vectors_of(tile), index * math.prod(tile.shape))
            held.write(index, of_vectors(held.shape, vectors))

    def _line_up(self, lhs: View, rhs: View) -> tuple[Region, View, View, str]:
        """A product's region, its operands there, and the axis that it sums over."""
        for side in (lhs, rhs):
            if not isinstance(side, View) or isinstance(side, Accumulator):
                raise CompileError(
                    f"mma multiplies views of tensors, functions or stages, not {side!r}. "
                    "For tiles, use tile.dot"
                )
        into, lhs, rhs = together(self, lhs, rhs)
        summed = products.summed_axis(lhs, rhs, self)
        self._blocks.summed.add(summed)
        return into._bound, lhs, rhs, summed

    @rt.function
    def load(self, fill: Any = None, *, mask: Any = None) -> Tile:
        """This unit's tile, at a leaf that it holds whole."""
        _refuse_mask(mask)
        self._require_whole()
        region, held = self._bound, self._blocks
        if region._row_of and self._shape(region) != self._shape(region._row_of):
            return self._load_row(region._row_of, fill)
        parts = self._parts()
        for box in by_edge(restrict(region._box, self.axes)):
            tiles = [self._read_inside(part, box) for part in parts]
            tile = fill_edge(
                _joined(tiles, held.shape, self._shape(region)), box, 0 if fill is None else fill
            )
        return region._place(tile, filled=fill is not None)

    def _load_row(self, block: Region, fill: Any) -> Tile:
        region = self._bound
        first = next(a for a in self.axes if region.shape(a) != block.shape(a))
        tile = self.at(block).load(fill).transpose(first, *(a for a in self.axes if a != first))
        row = _row(_in_memory(tile), tile, region.origin(first) - block.origin(first))
        return region._place(row, filled=fill is not None)

    @rt.function
    def _read_inside(self, block: Region, box: Box) -> Tile:
        held = self._blocks
        if is_interior(box) is True or reaches_in(block._box, self.axes):
            return held.read(held.index(block))
        return full(0, self.dtype, **held.shape)  # nothing ever wrote this block

    def _parts(self) -> list[Region]:
        """The blocks of a region that this unit holds whole."""
        region, shape = self._bound, self._blocks.shape
        sizes, leaf = self._shape(region), dict(region._levels._leaf)
        cut = {axis for level in region._below for axis in level.axes if axis in sizes}
        if region._spare_workers()[1] > 1 or any(sizes[a] != leaf.get(a, 1) for a in cut):
            raise CompileError(
                "this part of the accumulator is spread over several units or leaves. Go down to "
                "a unit's leaf, or change it with acc.store(acc, through=...)"
            )
        counts = {axis: sizes[axis] // shape[axis] for axis in shape}
        total = math.prod(counts.values())
        return [block_at(region, shape, counts, i, Turn(None, i, total)) for i in range(total)]

    @rt.function
    def _store_tile(self, tile: Tile, combine: Combine | None, mask: Any) -> None:
        _refuse_mask(mask)
        self._require_whole()
        shape, sizes = self._blocks.shape, self._shape(self._bound)
        whole = self._spread(tile, sizes)
        corners = itertools.product(*(range(0, sizes[axis], shape[axis]) for axis in shape))
        for part, corner in zip(self._parts(), corners, strict=True):
            cut = tuple([slice(i, i + n) for i, n in zip(corner, shape.values(), strict=True)])
            if combine != "add" or reaches_in(part._box, self.axes):
                self._put(part, whole[cut], combine == "add")

    def _check_store(self, combine: Combine | None, sums: bool = False) -> None:
        """Each instance has an accumulator of its own, so nothing can race."""
        self._require_whole()

    @rt.function
    def _take(self, block: Region, first: Any, combine: Combine | None) -> Any:
        if combine != "add" and not first:  # so that the parts add up to what was stored
            self._put(block, full(0, self.dtype, **self._blocks.shape))
        return first

    def __repr__(self) -> str:
        return f"an accumulator of {self.axes}"

    @rt.function
    def _update(self, combine: Combine | None, through: Through | None) -> None:
        held = self._blocks
        split = splitting(self._bound, self.axes)
        if combine != "separate" and (below := [lv for lv in self._bound._below if lv in split]):
            raise CompileError(
                f"{below[0]} splits {split[below[0]][0]!r}, so through= would see partial sums. "
                'Pass combine="separate" if it is linear, or else apply it in the last store'
            )
        for block in blocks(self._bound, held.shape):
            tile = held.read(held.index(block))
            self._put(block, through(tile, block) if through else tile, combine == "add")

    def _block_shape(self, region: Region) -> dict[str, int]:
        return self._blocks.shape

    def _put(self, block: Region, tile: Tile, atomic: bool = False) -> None:
        held = self._blocks
        index, shaped = held.index(block), self._spread(tile, held.shape).astype(self.dtype)
        self._require_elements(block, shaped)
        held.write(index, held.read(index) + shaped if atomic else shaped)

    def _check_copy_into(self, target: View, combine: Combine | None) -> None:
        if sorted(target.axes) != sorted(self.axes):
            raise CompileError(f"{self} cannot be stored in {target}")
        held = self._blocks
        if isinstance(target, Accumulator) and target._blocks.shape != held.shape:
            raise CompileError(f"{self} and {target} are held in blocks of different shapes")
        for level, split in splitting(self._bound, [*self.axes, *held.summed]).items():
            if held.summed and not spans_cubes(level):
                raise CompileError(
                    f"{level} splits {split[0]!r}, which the product neither keeps nor sums "
                    f"over, so the store would add up copies. Name {split[0]!r} in the views"
                )
        target._check_store(combine, sums=True)
        check_whole_sum(held.home, held.summed, combine)

    @rt.function
    def _copy_into(self, target: View, combine: Combine | None, through: Through | None) -> None:
        self._require_whole()
        region, held = self._bound, self._blocks
        if isinstance(target, Accumulator) and target._blocks is held:
            self._update(combine, through)
            return
        self._check_copy_into(target, combine)
        summed = combine != "add" and bool(peers(region, self.axes))
        partials = self._publish() if summed else None
        for block in blocks(region, held.shape):
            if not summed or target._take(block, first_of_peers(region, self.axes), combine):
                tile = (
                    held.read(held.index(block)) if partials is None else self._sum(partials, block)
                )
                _write_block(target, block, tile, through, combine == "add")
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


@rt.function
def _write_block(
    target: View, block: Region, tile: Tile, through: Through | None, adds: bool
) -> None:
    """A CPU loops over the rows of a block that may overhang, where they would take much code."""
    first, box = tile.axes[0], restrict(block._box, tile.axes)
    by_rows = rt.cube_dim() == 1 and len(tile.axes) == 2 and tile.shape[0] > 1 and box[first].ragged
    if isinstance(target, Accumulator) and through is None:
        target._put(block, tile, adds)
    elif not by_rows or isinstance(target, Accumulator) or target.vectors_along == first:
        for edge in by_edge(box):
            part = _with(block, edge)
            target._put(part, through(tile, part) if through else tile, adds)
    elif through is None and is_interior(box):
        target._put(_with(block, as_interior(box)), tile, adds)
    else:
        kept = _in_memory(tile)
        for i in Range(0, box[first].length, 1, 1):
            row = _with(block, as_interior(restrict(cut_box(box, {first: 1}, {first: i}), [first])))
            row, sums = replace(row, _row_of=block), _row(kept, tile, i)
            sums = through(sums, row) if through else sums
            for edge in by_edge(restrict(row._box, tile.axes)):
                target._put(_with(row, edge), sums, adds)


def _in_memory(tile: Tile) -> Tensor:
    store_flat(kept := allocate("local", math.prod(tile.shape), tile.dtype)._unchecked(), tile)
    return kept


def _row(kept: Tensor, tile: Tile, index: Int) -> Tile:
    return load_flat(kept, tile._sizes | {tile.axes[0]: 1}, index * math.prod(tile.shape[1:]))


def _with(region: Region, spans: Box) -> Region:
    return replace(region, _box={**region._box, **spans})


def _refuse_mask(mask: Any) -> None:
    if mask is not None:
        raise CompileError("an accumulator takes no mask=. Choose among its sums with rt.where")


def _joined(tiles: list[Tile], shape: dict[str, int], whole: dict[str, int]) -> Tile:
    """Tiles of one shape side by side, the last axis fastest."""
    last = list(shape)[-1]

    def piece(place: Place, width: int) -> Any:
        if place[last] % shape[last] + width > shape[last]:
            return rt.vector([piece(place | {last: place[last] + i}, 0) for i in range(width)])
        index = 0
        for axis, size in shape.items():
            index = index * (whole[axis] // size) + place[axis] // size
        return tiles[index]._piece({a: at % shape[a] for a, at in place.items()}, last, width)

    return tabulate(whole, piece)


@rt.function
def plain_accumulator(like: View, element: DType, zeroed: bool) -> Accumulator:
    region = like._bound
    held = _Blocks(region, block_shape(region, like.axes, element.itemsize), element)
    for block in blocks(region, held.shape):
        index = held.index(block)
        if zeroed or held.memory is None:
            held.write(index, full(0, element, **held.shape))
    held.zero_in = active().builder.block if held.memory is None else None
    source = FunctionSource(_unreadable, like.axes, element)
    return Accumulator(source, region, region, _blocks=held)


def _unreadable(*_: Any) -> None:
    raise CompileError("an accumulator cannot be an operand. Store it, or load its tile")
