"""What a function reaches through its pointers: the launch's arguments, and scratch memory."""

from __future__ import annotations

import math
from dataclasses import dataclass

from rooftile.backends.cpu.codegen.arithmetic import Arithmetic
from rooftile.backends.cpu.codegen.facts import Facts
from rooftile.backends.cpu.codegen.text import Code, LlvmDeclarations, Reg, element_of, literal
from rooftile.backends.cpu.machine import Machine
from rooftile.ir.nodes import Buffer, Op, Scalar, Slot

ARGS, SCRATCH, CONTEXT = (Reg(name, "ptr") for name in ("%args", "%scratch", "%context"))
_CACHE_LINE = 64
_STACK_BYTES = 2048  # for small local arrays, which LLVM can then keep in registers


@dataclass(frozen=True)
class MemoryArea:
    """Memory that aliases no other region."""

    address: Reg
    tag: str
    plane_bytes: int = 0  # where each plane has its own part: the distance between them


@dataclass(frozen=True)
class Tally:
    """A thread's own totals for an array that the kernel only adds to."""

    enabled: Reg
    region: MemoryArea


class TaskFrame:
    """One function under construction."""

    def __init__(self, facts: Facts, machine: Machine, declarations: LlvmDeclarations) -> None:
        self.facts = facts
        self.program = program = facts.program
        self.machine = machine
        self.code = Code(declarations)
        self.arithmetic = Arithmetic(self.code, machine, program.fast_math)
        self.scratch_bytes = 0
        self.failed = self.code.label()  # returns 1
        self.variables: dict[Slot, Reg] = {}
        self.tallies: dict[Buffer, Tally] = {}
        self.ways: dict[Op, str] = {}  # what each access became
        self.report_words: Reg | None = None
        # Whether planes take turns, so that each must keep its own state.
        self.phased = program.planes > 1 and "sync_cube" in facts.summaries[program.body].kinds
        self._stack_bytes = 0
        self._global_tag = declarations.region()
        self._regions: dict[Buffer, MemoryArea] = {}
        self._leaves: dict[Op, Reg] = {}
        self._words: dict[Buffer | Scalar, int] = {}
        word = program.over_rank or 3
        for param in program.params:
            self._words[param] = word
            word += 1 + 2 * param.ndim if isinstance(param, Buffer) else 1

    def word(self, index: int, element: str = "i64", table: Reg = ARGS) -> Reg:
        with self.code.prologue():
            return self.code.load(self.code.offset(table, 8 * index), element)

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
                shift = op.attr[0].step.bit_length() - 1
                return code.resize(code.binary("ashr", self.byte_stride(*op.attr), shift), element)
        size = self.extent(*op.attr) if op.kind == "extent" else self.word(op.attr)
        return code.resize(size, element)

    def reserve(self, size: int, per_plane: bool = False, margin: int = 0) -> MemoryArea:
        """A part of the scratch memory, with `margin` spare bytes on either side."""
        size, margin = (-(-n // _CACHE_LINE) * _CACHE_LINE for n in (size, margin))
        with self.code.prologue():
            address = self.code.offset(SCRATCH, self.scratch_bytes + margin)
        self.scratch_bytes += size * (self.program.planes if per_plane else 1) + 2 * margin
        return MemoryArea(address, self.code.declarations.region(), size if per_plane else 0)

    def region(self, buffer: Buffer) -> MemoryArea:
        if buffer not in self._regions:
            self._regions[buffer] = self._place(buffer)
        return self._regions[buffer]

    def _place(self, buffer: Buffer) -> MemoryArea:
        if buffer.space == "global":
            return MemoryArea(self.word(self._words[buffer], "ptr"), self._global_tag)
        row = self.facts.lanes * buffer.dtype.itemsize
        if buffer.space == "shared":
            # The margin lets a whole vector be read and written where any one lane is in range.
            return self.reserve(math.prod(buffer.shape) * buffer.dtype.itemsize, margin=row)
        size = math.prod(buffer.shape) * row
        if self.phased or self._stack_bytes + size > _STACK_BYTES:
            return self.reserve(size, per_plane=self.phased, margin=row)
        self._stack_bytes += size
        return MemoryArea(self.code.alloca(f"[{size} x i8], align {_CACHE_LINE}", lasting=True), "")
