"""Restates every access in terms of the arrays that WGSL can declare.

Those hold cells of 32 or 64 bits, and are atomic throughout or not at all. Smaller elements are
packed into words, and the atomics that WGSL lacks become loops around a compare-exchange.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Collection, Mapping
from dataclasses import dataclass

from rooftile.backends.wgpu.abilities import LOCAL_BYTES, RESERVED_SHARED_BYTES, Abilities
from rooftile.errors import CompileError
from rooftile.ir.builder import Builder
from rooftile.ir.nodes import Buffer, Label, Op, Program, Scalar, Slot
from rooftile.ir.passes.math.formula import Term, where
from rooftile.ir.rewriting import rewrite
from rooftile.ir.types import UNSIGNED, DType, Type, bool_, f16, f32, i32, u32

_WIDEST = 4  # cells in one of WGSL's vectors
ACCESSES = ("load", "store", "atomic")


@dataclass(frozen=True)
class Cells:
    """One array of the shader. Arguments that view the same memory share one."""

    buffer: Buffer
    packing: int  # elements in a cell
    atomic: bool
    home: int | None  # the position of an argument whose memory this is
    writable: bool


@dataclass(frozen=True)
class CellLayout:
    arrays: list[Cells]
    starts: dict[Scalar, int]  # new parameters: the element at which each argument starts


def use_cells(
    program: Program, homes: Mapping[int, int], abilities: Abilities, coherent: bool
) -> CellLayout:
    """`homes` takes each array argument's position to that of the first one in the same memory.

    With `coherent`, what is both read and written is made atomic, so that it is never cached.
    """
    positions = {param: i for i, param in enumerate(program.params)}
    groups: defaultdict[object, list[Op]] = defaultdict(list)
    for op in program.body.walk():
        if op.kind in ACCESSES:
            buffer = buffer_of(op)
            is_argument = buffer in positions
            groups[(homes[positions[buffer]], buffer.dtype) if is_argument else buffer].append(op)
    written = {
        homes[positions[buffer]]
        for buffer in program.buffers("store", "atomic")
        if buffer in positions
    }
    room = {"shared": abilities.shared_bytes - RESERVED_SHARED_BYTES, "local": LOCAL_BYTES}
    roomy = {  # the spaces in which each narrow element can have a word of its own
        space
        for space in ("shared", "local")
        if sum(math.prod(b.shape) * max(4, b.dtype.itemsize) for b in program.allocations(space))
        <= room[space]
    }

    arrays: dict[Buffer, Cells] = {}
    for key, accesses in groups.items():
        home = key[0] if isinstance(key, tuple) else None
        cells = _choose(accesses, home, home in written, abilities, coherent, roomy)
        arrays.update(dict.fromkeys(map(buffer_of, accesses), cells))
    starts = {buffer: Scalar("start", i32) for buffer in arrays if buffer in positions}
    distinct = list(dict.fromkeys(arrays.values()))
    program.params += [*starts.values(), *(c.buffer for c in distinct if c.home is not None)]

    def rule(b: Builder, op: Op) -> Op | None:
        if op.kind not in ACCESSES:
            return None if op.kind == "prefetch" else op
        buffer, at = buffer_of(op), Term(b, op.args[0])
        if buffer in starts:
            at += at.wrap(b.leaf("arg", starts[buffer]))
        access = _Access(b, arrays[buffer], buffer.dtype)
        if op.kind == "load":
            return access.load(at, op.type.width, *op.args[2:])
        if op.kind == "atomic":
            return access.atomic(at, op.attr[1], [at.wrap(arg) for arg in op.args[1:]]).op
        access.store(at, *op.args[2:])
        return None

    rewrite(program, rule)
    return CellLayout(distinct, {start: positions[buffer] for buffer, start in starts.items()})


def buffer_of(op: Op) -> Buffer:
    buffer: Buffer = op.attr[0] if op.kind == "atomic" else op.attr
    return buffer


def _choose(
    accesses: list[Op],
    home: int | None,
    written: bool,
    abilities: Abilities,
    coherent: bool,
    roomy: Collection[str],
) -> Cells:
    buffer = buffer_of(accesses[0])
    dtype, space, packing = buffer.dtype, buffer.space, 1
    atomics = [op for op in accesses if op.kind == "atomic"]
    stores = [op.args[2].type for op in accesses if op.kind == "store"]
    possible = dtype.bits < 64 or abilities.int64_atomics
    if atomics and space != "local" and not possible:
        raise CompileError(
            f"this adapter has no 64-bit atomics, and {buffer.name} is {dtype}. "
            f"Use a 32-bit type\n{atomics[0].site}"
        )
    exchanged = coherent and possible and 0 < len(stores) < len(accesses)
    atomic = space != "local" and (bool(atomics) or exchanged)

    if dtype.bits >= 32:
        sums = (
            space == "global"
            and dtype is f32
            and all(op.attr[1] == "add" and op.args[1].dtype is f32 for op in atomics)
        )
        if atomic and dtype.is_float and not (sums and abilities.float_atomics):
            dtype = UNSIGNED[dtype.bits]
    elif space in roomy:
        dtype = u32
    else:
        partial = any(max(1, stored.width) * dtype.bits < 32 for stored in stores)
        halves = abilities.half_storage and abilities.half_casts  # each access is also a cast
        if atomic or not (partial and dtype is f16 and halves):
            dtype, packing, atomic = (
                u32,
                4 // dtype.itemsize,
                atomic or (partial and space != "local"),
            )
    shape = () if space == "global" else (max(1, -(-math.prod(buffer.shape) // packing)),)
    return Cells(Buffer(buffer.name, space, dtype, shape), packing, atomic, home, written)


class _Access:
    """Reads and writes elements of type `dtype`, which lie in `cells`."""

    def __init__(self, b: Builder, cells: Cells, dtype: DType) -> None:
        self.b = b
        self.cells = cells
        self.buffer = cells.buffer
        self.dtype = dtype

    def encode(self, value: Term) -> Term:
        if self.dtype is self.buffer.dtype:
            return value
        bits = value if self.dtype is bool_ else value.bits
        return bits.cast(self.buffer.dtype)

    def decode(self, cell: Term) -> Term:
        if self.dtype is self.buffer.dtype:
            return cell
        bits = cell.cast(UNSIGNED[self.dtype.bits])
        return bits.ne(0) if self.dtype is bool_ else bits.bitcast(self.dtype)

    def cell_of(self, at: Term) -> Op:
        packing = self.cells.packing
        return (at >> (packing.bit_length() - 1) if packing > 1 else at).op

    def shift_of(self, at: Term) -> Term:
        return (at.cast(u32) & (self.cells.packing - 1)) * self.dtype.bits

    def element(self, cell: Term, at: Term) -> Term:
        return self.decode(cell >> self.shift_of(at) if self.cells.packing > 1 else cell)

    def load(self, at: Term, width: int, mask: Op | None = None) -> Op:
        b, packing = self.b, self.cells.packing
        count = width // packing
        if count > _WIDEST:
            halves = [self.load(at + first, width // 2) for first in (0, width // 2)]
            return b.pack([b.extract(half, i) for half in halves for i in range(width // 2)])
        loaded = b.load(self.buffer, self.cell_of(at), count if count > 1 else 0)
        if not width:
            value = self.element(at.wrap(loaded), at).op
            # WebGPU makes a load harmless at any index, so a mask needs no branch.
            return b.select(mask, value, b.const(0, self.dtype)) if mask else value
        cells = [b.extract(loaded, i) for i in range(count)] if count > 1 else [loaded]
        first = at.like(0) if count else at  # a vector is aligned to its own size
        return b.pack(
            [self.element(at.wrap(cells[i // packing]), first + i).op for i in range(width)]
        )

    def store(self, at: Term, value: Op, mask: Op | None = None) -> None:
        b, packing = self.b, self.cells.packing
        if mask:
            with b.inside(b.control("if", mask).blocks[0]):
                return self.store(at, value)
        items = [b.extract(value, i) for i in range(value.type.width)] or [value]
        cells = []
        for first in range(0, len(items), packing):
            cell, *rest = (self.encode(at.wrap(item)) for item in items[first : first + packing])
            for i, bits in enumerate(rest, 1):
                cell |= bits << (i * self.dtype.bits)
            cells.append(cell)
        if len(items) < packing:
            # Other units may be writing the rest of the word.
            shift = self.shift_of(at)
            field = shift.like((1 << (len(items) * self.dtype.bits)) - 1) << shift
            self.update("and", self.cell_of(at), ~field | (cells[0] << shift))
            self.update("or", self.cell_of(at), cells[0] << shift)
        elif len(cells) == 1:
            b.store(self.buffer, self.cell_of(at), cells[0].op)
        else:
            for first in range(0, len(cells), _WIDEST):
                part = tuple(cell.op for cell in cells[first : first + _WIDEST])
                vector = Op("pack", Type(self.buffer.dtype, len(part)), part)
                b.store(self.buffer, self.cell_of(at + first * packing), b.append(vector))

    def update(self, how: str, cell: Op, *values: Term) -> Term:
        type, operands = self.buffer.dtype.scalar, [value.op for value in values]
        if not self.cells.atomic:
            old = self.b.load(self.buffer, cell)
            self.b.store(self.buffer, cell, self.b.apply(how, old, *operands))
            return Term(self.b, old)
        old = self.b.effect("atomic", cell, *operands, type=type, attr=(self.buffer, how))
        return Term(self.b, old)

    def atomic(self, at: Term, how: str, values: list[Term]) -> Term:
        b, cell = self.b, self.cell_of(at)
        if not self.cells.atomic:  # local memory, which no other unit sees
            old = at.wrap(self.load(at, 0))
            self.store(at, _updated(how, old, values).op)
            return old
        moves_bits = self.dtype.bits >= 32 and how in ("exchange", "cas")
        native = self.dtype is self.buffer.dtype is values[0].op.dtype and how != "mul"
        if native or moves_bits:
            return self.decode(self.update(how, cell, *map(self.encode, values)))

        seen, done = Slot(self.buffer.dtype.scalar), Label()
        b.set(seen, b.load(self.buffer, cell))
        with (
            b.inside(b.control("scope", attr=done).blocks[0]),
            b.inside(b.control("loop").blocks[0]),
        ):
            before = at.wrap(b.get(seen))
            old = self.element(before, at)
            change = self.encode(old) ^ self.encode(_updated(how, old, values))
            change = change << self.shift_of(at) if self.cells.packing > 1 else change
            found = self.update("cas", cell, before, before ^ change)
            b.set(seen, found.op)
            with b.inside(b.control("if", found.eq(before).op).blocks[0]):
                b.effect("break", attr=done)
        return self.element(at.wrap(b.get(seen)), at)


def _updated(how: str, old: Term, values: list[Term]) -> Term:
    if how == "exchange":
        return values[0]
    if how == "cas":
        return where(old.bits.eq(values[0].bits), values[1], old)
    wide = f32 if values[0].op.dtype.is_narrow_float else values[0].op.dtype
    return old.cast(wide).apply(how, values[0].cast(wide)).cast(old.op.dtype)
