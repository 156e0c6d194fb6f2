"""Estimates, in cycles, that choose between running units side by side and one at a time.

Sizes and data are unknown, so loops count as fairly long and the caches as warm.
"""

from __future__ import annotations

from rooftile.backends.cpu.codegen.facts import Facts, Irregular
from rooftile.backends.cpu.machine import Machine
from rooftile.ir.analyses.uniformity import Agreement
from rooftile.ir.nodes import Block, Op, Slot
from rooftile.ir.ops import OPS, Effect

_TRIPS = 64  # of a loop whose bounds are not constants
_LOADED_TRIPS = 24  # or are loaded, as a sparse row's are
_UNEVEN = 1.7  # the longest of a plane's loops over their mean, where units differ
_MASKING = 4  # to see which lanes go on, in each pass of such a loop
_MISPREDICTED = 14
_TRANSPOSING = 40  # to start on a stage
_MASKED_LANES = 1.9  # how much more a gather or a scatter costs under a mask
_SCALAR, _VECTOR, _ACCESS = 0.25, 0.35, 0.5  # for one instruction
_LANE_BY_LANE = {  # for each lane
    **{"strided": 0.8, "gather": 1.2, "scatter": 1.4},
    **{"row gather": 0.6, "row scatter": 1.0},
}
_UPDATE, _LANE_UPDATE = 1.25, 2.0  # an atomic by a unit alone, and by one lane of a plane
_BY_REGISTERS = {"vector": 1, "shuffled": 4, "transposed": 6}  # in accesses, for each register
_MASKED_STORE = 20  # for each register, without mask registers
_STORE_IN_PIECES = 4
_FUSED = ("add", "in_range", "lt", "le", "eq", "ne", "xor", "not")  # with an access or a branch
_SLOW = {"div": 4, "sqrt": 5, "div_trunc": 6, "rem_trunc": 6, "floordiv": 6, "mod": 6, "lookup": 1}


class Costs:
    """Of a plane of `facts`. With `alone`, of one of its units instead."""

    def __init__(self, facts: Facts, machine: Machine, alone: bool = False) -> None:
        self.facts, self.machine = facts, machine
        self.lanes = 1 if alone else facts.lanes
        # What LLVM computes before its loop, or makes a part of another instruction.
        self._free: set[Op] = set()
        for op in facts.program.body.walk() if self.lanes == 1 else ():
            if op.kind in ("load", "store", "check", "if") and op.args[0].kind in _FUSED:
                self._free.add(op.args[0])
            elif op.kind == "cast" and op.args[0].kind == "load" and op.dtype.is_int:
                self._free.add(op)

    def of(self, block: Block, masked: bool = False) -> float:
        return sum(self._op(op, masked) for op in block.ops if op not in self._free)

    def of_pass(self, loop: Op, masked: bool = False) -> float:
        changing = {loop}
        for op in loop.blocks[0].walk():
            if OPS[op.kind].effect is Effect.PURE and changing.isdisjoint(op.args):
                self._free.add(op)
            else:
                changing.add(op)
        work = self.of(loop.blocks[0], masked) + 2 * _SCALAR
        if self.lanes > 1 and is_uneven(self.facts, loop):
            work += _MASKING
        width = self.machine.vector_bytes // 4
        if loop in self.facts.vector_loops and _trips(loop) >= 2 * width:
            return work / width
        return max(work, _carried_latency(loop))

    def _loop(self, loop: Op, masked: bool) -> float:
        stages = set(self.facts.stages.values()) if self.lanes > 1 else ()
        start = _TRANSPOSING * sum(stage.emptied_by is loop for stage in stages)
        if self.lanes > 1 and is_uneven(self.facts, loop):
            return start + _trips(loop) * _UNEVEN * self.of_pass(loop, True) + _MISPREDICTED
        end = _MISPREDICTED if loop.kind == "loop" or any(map(_is_loaded, loop.args)) else 2
        return start + _trips(loop) * self.of_pass(loop, masked) + end

    def _op(self, op: Op, masked: bool) -> float:
        facts = self.facts
        varies = self.lanes > 1 and facts.varies(op)
        if op.kind == "if":
            sides = [self.of(block, masked or varies) for block in op.blocks]
            if op.attr:
                return _SCALAR + sides[1]
            return sum(sides) + 2 if varies else 0.75 * max(sides) + 0.25 * min(sides) + 0.5
        if op.kind == "scope":
            return self.of(op.blocks[0], masked)
        if op.kind in ("for", "loop"):
            return self._loop(op, masked)
        if op.kind == "atomic":
            return self._update(op, masked)
        if op.kind in ("load", "store") and self.lanes > 1:
            return self._access(op, masked)
        if op.kind in ("load", "store", "check"):
            return _ACCESS
        if op.kind == "set" and masked and self.lanes > 1 and facts.is_partial(op):
            return 2 * _VECTOR * self._registers(op.args[0].dtype.bits)
        if OPS[op.kind].effect is not Effect.PURE:
            return 0
        slow: float = _SLOW.get(op.kind, 0)
        if op.args[-1].constant is not None and op.dtype.is_int:  # LLVM multiplies
            slow /= 2 if op.dtype.bits == 64 else 3
        on_line = op in facts.runs or all(x in facts.runs or _is_linear(facts, x) for x in op.args)
        cheap = op in facts.runs or (on_line and op.dtype.kind == "b")
        if not varies or cheap or _is_linear(facts, op):
            return slow / 2 or _SCALAR
        return (slow or _VECTOR) * self._registers(max(x.dtype.bits for x in (op, *op.args)))

    def _access(self, op: Op, masked: bool) -> float:
        way = self.facts.way(op)
        if way == "scalar":
            return _ACCESS
        if masked and way in ("shuffled", "strided"):
            way = "gather"
        if way in _LANE_BY_LANE:
            return _LANE_BY_LANE[way] * self.lanes * (_MASKED_LANES if masked else 1)
        if way == "transposed" and self.facts.stages[op].is_reread:
            way = "vector"
        cost = _BY_REGISTERS[way] * _ACCESS * self._registers(op.attr.dtype.bits)
        if not masked or way != "vector" or op.attr.space != "global":
            return cost
        if self.machine.vector_bytes == 64:
            return cost
        if op.kind == "load":
            return 2 * cost
        if self.facts.uniformity.control[op] is not Agreement.VARYING:  # the end of a row
            return _STORE_IN_PIECES
        if op.attr.dtype.bits < 32 or not self.machine.is_x86:
            return _LANE_BY_LANE["scatter"] * self.lanes
        return cost * _MASKED_STORE / _ACCESS

    def _update(self, op: Op, masked: bool) -> float:
        """Mostly a plain one. A lock costs the same on any lanes."""
        way = self.facts.way(op)
        if self.lanes == 1:
            return _UPDATE
        if way == "scatter":
            return _LANE_UPDATE * self.lanes + _MISPREDICTED * masked
        return _UPDATE * self._registers(op.dtype.bits) * (1 + masked)

    def _registers(self, bits: int) -> float:
        return max(1, self.lanes * bits / 8 / self.machine.vector_bytes)


def _trips(loop: Op) -> int:
    bounds = [arg.constant for arg in loop.args]
    if loop.kind == "for" and None not in bounds:
        return len(range(*bounds)[:1024])
    return _LOADED_TRIPS if any(map(_is_loaded, loop.args)) else _TRIPS


def _is_loaded(op: Op, depth: int = 3) -> bool:
    return op.kind == "load" or (depth > 0 and any(_is_loaded(x, depth - 1) for x in op.args))


def _is_linear(facts: Facts, op: Op) -> bool:
    return facts.strides[op] is not Irregular.VARYING


def is_uneven(facts: Facts, loop: Op) -> bool:
    """Whether the lanes of a plane may make different numbers of passes."""
    return any(map(facts.varies, loop.args)) or bool(facts.escapes(loop))


def _carried_latency(loop: Op) -> float:
    """How long a pass must wait for the variables that the pass before it sets."""
    ops = list(loop.blocks[0].walk())
    first_uses = {op.attr: op for op in reversed(ops) if op.kind in ("get", "set")}
    carried = {slot for slot, op in first_uses.items() if op.kind == "get"}
    return max((_latency(ops, first_uses[slot]) for slot in carried), default=0)


def _latency(ops: list[Op], get: Op) -> float:
    """From reading a variable to setting it."""
    ready: dict[Op | Slot, float] = {get: 0}
    for op in ops:
        sources = [op.attr] if op.kind == "get" else op.args
        if waits := [ready[source] for source in sources if source in ready]:
            ready[op.attr if op.kind == "set" else op] = max(waits) + _own_latency(op)
    return ready.get(get.attr, 0)


def _own_latency(op: Op) -> float:
    if op.kind in ("get", "set", "load"):
        return 5 * (op.kind == "load")
    if op.kind in _SLOW:
        return 8 if op.dtype.is_int and op.args[-1].constant else 3 * _SLOW[op.kind]
    if op.kind == "select" and op.dtype.is_int:  # floats take long to set the flags
        return 1 + 5 * any(x.dtype.is_float for x in op.args[0].args)
    return 3 if op.dtype.is_float or op.kind == "mul" else 1
