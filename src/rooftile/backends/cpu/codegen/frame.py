"""What a function reaches through its pointers: the launch's arguments, and scratch memory."""

from __future__ import annotations

import math
from typing import NamedTuple

from rooftile.backends.cpu.codegen.arithmetic import Arithmetic
from rooftile.backends.cpu.codegen.facts import Facts, Stage
from rooftile.backends.cpu.codegen.ledger import UpdateLedger
from rooftile.backends.cpu.codegen.text import (
    Code,
    LlvmDeclarations,
    Reg,
    constant,
    element_of,
    literal,
)
from rooftile.backends.cpu.machine import Machine
from rooftile.ir.nodes import Buffer, Op, Scalar, Slot

ARGS, SCRATCH, CONTEXT = (Reg(name, "ptr") for name in ("%args", "%scratch", "%context"))
_CACHE_LINE = 64
_STACK_BYTES = 2048  # for small local arrays, which LLVM can then keep in registers


class MemoryArea(NamedTuple):
    """Memory that aliases no other region."""

    address: Reg
    tag: str
    plane_bytes: int = 0  # where each plane has its own part: the distance between them


class StageState(NamedTuple):
    area: MemoryArea
    capacity: int  # elements of each lane's row
    offsets: Reg  # the address of each lane's offset, for the function that moves them
    first: Reg  # the address of the first place along the row that the stage serves,
    room: Reg  # and that of how many it does


class TaskFrame:
    """One function under construction."""

    def __init__(
        self, facts: Facts, machine: Machine, declarations: LlvmDeclarations, ledger: UpdateLedger
    ) -> None:
        self.facts = facts
        self.program = program = facts.program
        self.machine = machine
        self.code = Code(declarations)
        self.arithmetic = Arithmetic(self.code, machine, program.fast_math, facts.is_scheduled)
        self.scratch_bytes = 0
        self.failed = self.code.label()  # returns 1
        self.variables: dict[tuple[Slot, Facts], Reg] = {}
        self.stages: dict[Stage, StageState] = {}
        self.ledger = ledger
        self.placed: dict[Buffer, MemoryArea] = {}  # the arrays of queues, which lay out their own
        self.ways: dict[Op, str] = {}  # what each access became
        self.report_words: Reg | None = None
        # Whether planes take turns, so that each must keep its own state.
        self.phased = program.planes > 1 and "sync_cube" in facts.summaries[program.body].kinds
        self._stack_bytes = 0
        self._global_tag = declarations.region()
        self._regions: dict[tuple[Buffer, int], MemoryArea] = {}
        self._offset_ranges: dict[Buffer, tuple[Reg, Reg]] = {}
        self._leaves: dict[Op, Reg] = {}
        self._words: dict[Buffer | Scalar, int] = {}
        word = program.over_rank or 3
        for param in program.params:
            self._words[param] = word
            word += 1 + 2 * param.ndim if isinstance(param, Buffer) else 1

    def word(self, index: int, element: str = "i64", table: Reg = ARGS) -> Reg:
        with self.code.prologue():
            return self.code.load(self.code.offset(table, 8 * index), element)

    def units_along(self, axis: int) -> Reg:
        """Or in a launch of cubes, the cubes."""
        if (each := self.program.strips.get(axis)) is None:
            return self.word(axis)
        return self.code.binary("udiv", self.code.binary("add", self.word(axis), each - 1), each)

    def extent(self, buffer: Buffer, axis: int) -> Reg:
        return self.word(self._words[buffer] + 1 + axis)

    def byte_stride(self, buffer: Buffer, axis: int) -> Reg:
        return self.word(self._words[buffer] + 1 + buffer.ndim + axis)

    def leaf(self, op: Op) -> Reg:
        """A leaf that is the same for the whole launch."""
        if op not in self._leaves:
            with self.code.prologue():
                self._leaves[op] = self._read_leaf(op)
        return self._leaves[op]

    def formula(self, op: Op) -> Reg:
        """A pure op on such leaves, which cannot trap."""
        if op.block is not None and op not in self._leaves:
            with self.code.prologue():
                self._leaves[op] = self.arithmetic.pure(op, *map(self.formula, op.args))
        return self.leaf(op)

    def _read_leaf(self, op: Op) -> Reg:
        code, element = self.code, element_of(op.dtype)
        match op.kind:
            case "const":
                return literal(op.attr, op.dtype)
            case "arg" if element == "i1":
                return code.compare("ne", self.word(self._words[op.attr], "i8"), 0)
            case "arg":
                return self.word(self._words[op.attr], element)
            case "stride":
                return code.resize(self._stride(*op.attr), element)
            case "address":
                return self.word(self._words[op.attr])
        size = self.extent(*op.attr) if op.kind == "extent" else self.word(op.attr)
        return code.resize(size, element)

    def reserve(self, size: int, per_plane: bool = False, margin: int = 0) -> MemoryArea:
        """A part of the scratch memory, with `margin` spare bytes on either side."""
        size, margin = (-(-n // _CACHE_LINE) * _CACHE_LINE for n in (size, margin))
        with self.code.prologue():
            address = self.code.offset(SCRATCH, self.scratch_bytes + margin)
        self.scratch_bytes += size * (self.program.planes if per_plane else 1) + 2 * margin
        return MemoryArea(address, self.code.declarations.region(), size if per_plane else 0)

    def region(self, buffer: Buffer, lanes: int = 0) -> MemoryArea:
        """`lanes` are those of the plane that asks, if it has not the frame's own."""
        key = buffer, lanes if lanes and buffer.space == "local" else self.facts.lanes
        if key not in self._regions:
            self._regions[key] = self.placed.get(buffer) or self._place(*key)
        return self._regions[key]

    def offset_range(self, buffer: Buffer) -> tuple[Reg, Reg]:
        """The least and the greatest offset of an array's elements, if it has any."""
        code = self.code
        if buffer not in self._offset_ranges:
            with code.prologue():
                low = high = constant(0)
                for axis in range(buffer.ndim):
                    last = code.binary("sub", self.extent(buffer, axis), 1)
                    reach = code.binary("mul", last, self._stride(buffer, axis))
                    if not buffer.unit_strides[axis]:
                        low = code.binary("add", low, code.intrinsic("smin", reach, constant(0)))
                        reach = code.intrinsic("smax", reach, constant(0))
                    high = code.binary("add", high, reach)
            self._offset_ranges[buffer] = low, high
        return self._offset_ranges[buffer]

    def _stride(self, buffer: Buffer, axis: int) -> Reg:
        if buffer.unit_strides[axis]:
            return constant(buffer.dtype.itemsize // buffer.step)
        return self.code.binary(
            "ashr", self.byte_stride(buffer, axis), buffer.step.bit_length() - 1
        )

    def apart(self, a: Buffer, b: Buffer) -> Reg:
        """Whether all of one array lies below all of another."""
        code = self.code

        def below(first: Buffer, second: Buffer) -> Reg:
            end = code.binary("mul", self.offset_range(first)[1], first.step)
            start = code.binary("mul", self.offset_range(second)[0], second.step)
            end = code.offset(
                self.region(first).address, code.binary("add", end, first.dtype.itemsize)
            )
            return code.compare("ule", end, code.offset(self.region(second).address, start))

        return code.binary("or", below(a, b), below(b, a))

    def identical(self, a: Buffer, b: Buffer) -> Reg:
        """Whether two arrays of one type and rank are the very same elements."""
        code = self.code
        same = code.compare("eq", self.region(a).address, self.region(b).address)
        for axis in range(a.ndim):
            for measure in (self.extent, self.byte_stride):
                same = code.binary(
                    "and", same, code.compare("eq", *(measure(x, axis) for x in (a, b)))
                )
        return same

    def _place(self, buffer: Buffer, lanes: int) -> MemoryArea:
        if buffer.space == "global":
            return MemoryArea(self.word(self._words[buffer], "ptr"), self._global_tag)
        row = lanes * buffer.dtype.itemsize
        if buffer.space == "shared":
            # The margin lets a whole vector be read and written where any one lane is in range.
            return self.reserve(math.prod(buffer.shape) * buffer.dtype.itemsize, margin=row)
        size = math.prod(buffer.shape) * row
        if self.phased or self._stack_bytes + size > _STACK_BYTES:
            return self.reserve(size, per_plane=self.phased, margin=row)
        self._stack_bytes += size
        return MemoryArea(self.code.alloca(f"[{size} x i8], align {_CACHE_LINE}", lasting=True), "")
