"""What the emitter works out about a lowered program before it writes any code."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from enum import Enum
from functools import cached_property

from rooftile.backends.cpu.codegen.text import wrap
from rooftile.ir.analyses.polynomials import Polynomial
from rooftile.ir.analyses.uniformity import Agreement, Uniformity, analyze
from rooftile.ir.nodes import Block, Buffer, Label, Op, Program, Slot
from rooftile.ir.ops import OPS, Effect
from rooftile.ir.passes import pipeline
from rooftile.ir.verifier import verify


class Irregular(Enum):
    DYNAMIC = "neighbouring lanes differ by one amount, known only at run time"
    VARYING = "no pattern"


# How much a value grows from one lane to the next, wrapping as its type does. 0 is uniform.
Stride = int | Irregular

MAX_SHUFFLED = 4  # the greatest stride at which whole vectors are moved, and then shuffled

_MAY_TRAP = ("div_trunc", "rem_trunc")
_QUOTIENTS = ("div_trunc", "floordiv", "shr_raw")
_PERIODIC: dict[str, Callable[[int], int]] = {  # from the second operand to the period
    **dict.fromkeys((*_MAY_TRAP, "floordiv", "mod"), abs),
    "and": lambda mask: (mask + 1) & ~mask,
    "shr_raw": lambda count: 1 << count,
}


@dataclass(eq=False)
class Stage:
    """Accesses that move along each lane's own row, by `rate` elements in each pass of `loop`."""

    buffer: Buffer
    loop: Op
    shared: Polynomial  # the part of their offsets that is the same in all lanes,
    rate: int
    shifts: dict[Op, int]  # and the constant that each of them adds
    emptied_by: Op | None  # the outermost loop that it stays valid through. None: a whole column

    @property
    def is_reread(self) -> bool:
        return self.emptied_by is not self.loop

    @property
    def spread(self) -> int:
        return max(self.shifts.values()) - min(self.shifts.values())


@dataclass(eq=False)
class ShortRow:
    """Loads, or stores, of neighbouring elements: each with its column, in the program's order."""

    columns: dict[Op, int]

    @property
    def length(self) -> int:
        return max(self.columns.values()) + 1


@dataclass
class Summary:
    """Of a block and all that it nests."""

    size: int = 0
    kinds: set[str] = field(default_factory=set)
    # The scopes outside it that some lanes of a plane may leave while others stay.
    escapes: dict[Label, None] = field(default_factory=dict)

    @property
    def harmless(self) -> bool:
        """Whether it may run with every lane off."""
        return all(
            kind in ("get", "set", "if", "break")
            or (OPS[kind].effect is Effect.PURE and kind not in _MAY_TRAP)
            for kind in self.kinds
        )


class Facts:
    def __init__(self, program: Program, lanes: int) -> None:
        if pipeline.VERIFY:
            verify(program)
        self.program = program
        self.lanes = lanes
        self.uniformity: Uniformity = analyze(program, lanes)
        self.used = {arg for op in program.body.walk() for arg in op.args}
        self.summaries: dict[Block, Summary] = {}
        self.masked_scopes: set[Label] = set()
        self._summarise(program.body)
        self.strides: dict[Op, Stride] = {}
        self.slot_strides: dict[Slot, Stride] = {}
        while self._find_strides():
            pass
        # Values that vary only through arithmetic on the lane, as a clamped index does.
        self.arithmetical = {op for op, stride in self.strides.items() if isinstance(stride, int)}
        for op in program.body.walk():
            if OPS[op.kind].effect is Effect.PURE and self.arithmetical.issuperset(op.args):
                self.arithmetical.add(op)
        self.indices = self._find_indices()
        self.runs = self._find_runs()
        # What `patterns.py` finds.
        self.stages: dict[Op, Stage] = {}
        self.short_rows: dict[Op, ShortRow] = {}
        self.likely_strides: dict[Op, tuple[int, ...]] = {}  # of loads, where it is not a constant
        # What `plan.py` chooses.
        self.vector_loops: set[Op] = set()
        self.fewest_lanes: dict[Op, int] = {}  # that a pass of an uneven loop is worth making for
        self.alone: Facts | None = None  # of the same program, for one unit

    @cached_property
    def is_scheduled(self) -> bool:
        """Whether a cube's one unit works on vectors, as tiles do once they are lowered."""
        if self.program.over_rank or self.program.units > 1 or self.vector_loops:
            return False
        return any(op.type.width for op in self.program.body.walk())

    def way(self, access: Op) -> str:
        """What a load or a store becomes, or an atomic unless it is put off."""
        if access.kind == "atomic":
            stride = 1 if access.args[0] in self.runs else self.strides[access.args[0]]
            return "scalar" if stride == 0 else "vector" if stride == 1 else "scatter"
        offset, buffer = access.args[0], access.attr
        stride, size = self.strides[offset], buffer.dtype.itemsize // buffer.step
        if access.type.width or access.args[2 * (access.kind == "store")].type.width:
            return "vector" if access.args[1].constant == size else "strided"
        if buffer.space == "local" and self.lanes > 1:
            stride = Irregular.VARYING if stride else size
        if access in self.stages:
            return "transposed"
        if stride in (0, size) or (offset in self.runs and buffer.space != "local"):
            in_vector_loop = any(access.block in loop.blocks for loop in self.vector_loops)
            return "scalar" if stride == 0 and not in_vector_loop else "vector"
        if stride is Irregular.VARYING:
            way = "gather" if access.kind == "load" else "scatter"
            return f"row {way}" if access in self.short_rows else way
        short = isinstance(stride, int) and size == 1 and abs(stride) <= MAX_SHUFFLED
        if access.kind == "load" and (short or access in self.likely_strides):
            return "shuffled"
        return "shuffled" if access in self.short_rows or stride == -size == -1 else "strided"

    def _find_indices(self) -> set[Op]:
        """The irregular values that offsets are computed from, if no data goes into them."""
        ops = list(self.program.body.walk())
        found = {op.args[0] for op in ops if op.kind in ("load", "store", "atomic")}
        for op in reversed(ops):
            if op in found and op in self.arithmetical:
                found.update(op.args)
        return {op for op in found & self.arithmetical if self.strides[op] is Irregular.VARYING}

    def _find_runs(self) -> set[Op]:
        """Those of them that lie on a line in most planes, unlike `i % 3`."""
        sloped = {op for op, stride in self.strides.items() if stride in (1, -1, 2, 3, 4)}
        level: set[Op] = set()  # in most planes, the same for all lanes
        for op in self.program.body.walk():
            varying = [arg for arg in op.args if self.varies(arg)]
            if op not in self.indices or not all(x in sloped or x in level for x in varying):
                continue
            known = op.args[-1].constant
            period = _PERIODIC[op.kind](known) if op.kind in _PERIODIC and known else 0
            if level.issuperset(varying) or op.dtype.kind == "b":
                level.add(op)
            elif 0 < period < 2 * self.lanes:
                sloped.update([op] * (op.kind in _QUOTIENTS and period.bit_count() == 1))
            elif op.kind in _QUOTIENTS:
                level.add(op)
            elif op.kind != "mul" or known is not None:
                sloped.add(op)
        return self.indices & (sloped | level)

    def varies(self, op: Op) -> bool:
        return self.uniformity.values[op] is Agreement.VARYING

    def is_partial(self, op: Op) -> bool:
        """Whether a `set` or a `break` must leave the lanes that are off as they are."""
        return self.uniformity.partial[op] is Agreement.VARYING

    def escapes(self, op: Op) -> list[Label]:
        labels = (label for block in op.blocks for label in self.summaries[block].escapes)
        return [label for label in dict.fromkeys(labels) if label is not op.attr]

    def _summarise(self, block: Block) -> Summary:
        summary = self.summaries[block] = Summary(len(block.ops))
        for op in block.ops:
            summary.kinds.add(op.kind)
            if op.kind == "break" and self.is_partial(op):
                summary.escapes[op.attr] = None
                self.masked_scopes.add(op.attr)
            if op.blocks:
                for inner in map(self._summarise, op.blocks):
                    summary.size += inner.size
                    summary.kinds |= inner.kinds
                summary.escapes.update(dict.fromkeys(self.escapes(op)))
        return summary

    def _find_strides(self) -> bool:
        """One pass, which trusts each slot to keep its first stride. Says whether one did not."""
        strides, slots, unsettled = self.strides, self.slot_strides, False
        read: set[Slot] = set()
        for op in self.program.body.walk():
            for arg in op.args:
                if arg.block is None:
                    strides[arg] = int(self.varies(arg))
            if op.kind in ("get", "set") and self.uniformity.slots[op.attr] < Agreement.VARYING:
                strides[op] = slots[op.attr] = 0
            elif op.kind == "get":
                strides[op] = slots.setdefault(op.attr, Irregular.VARYING)
                read.add(op.attr)
            elif op.kind == "set":
                stride = strides[op.args[0]]
                if self.is_partial(op) or stride is Irregular.DYNAMIC:
                    stride = Irregular.VARYING
                if slots.setdefault(op.attr, stride) not in (stride, Irregular.VARYING):
                    slots[op.attr] = Irregular.VARYING
                    unsettled |= op.attr in read
            else:
                strides[op] = self._stride(op) if self.varies(op) else 0
        return unsettled

    def _stride(self, op: Op) -> Stride:
        strides = [self.strides[arg] for arg in op.args]
        if op.kind == "for":
            regular = strides[2] == 0 and isinstance(strides[0], int)
            return strides[0] if regular else Irregular.VARYING
        if OPS[op.kind].effect is not Effect.PURE or Irregular.VARYING in strides:
            return Irregular.VARYING
        if all(stride == 0 for stride in strides):
            return 0
        weights = _weights(op, strides) if op.dtype.is_int else None
        if weights is None:
            return Irregular.VARYING
        total = 0
        for weight, stride in zip(weights, strides, strict=True):
            if weight is None or not isinstance(stride, int):
                return Irregular.DYNAMIC
            total += weight * stride
        return wrap(total, op.dtype.bits)


def _weights(op: Op, strides: list[Stride]) -> tuple[int | None, ...] | None:
    """What each operand is multiplied by, if `op` is linear. None for a run-time factor."""
    match op.kind:
        case "add":
            return 1, 1
        case "sub":
            return 1, -1
        case "neg":
            return (-1,)
        case "mul" if strides[1] == 0:
            return op.args[1].constant, 0
        case "mul" if strides[0] == 0:
            return 0, op.args[0].constant
        case "shl_raw" if op.args[1].constant is not None:
            return 1 << op.args[1].constant, 0
        case "cast" | "bitcast" if op.dtype.bits <= op.args[0].dtype.bits:
            return (1,)  # not a widening, which would keep a wrap between two lanes
    return None
