"""Estimates, in cycles, that choose between running units side by side and one at a time.

Sizes and data are unknown, so loops count as fairly long and the caches as warm.
"""

from __future__ import annotations

from rooftile.backends.cpu.codegen.facts import Facts, Irregular
from rooftile.backends.cpu.machine import Machine
from rooftile.ir.nodes import Block, Op
from rooftile.ir.ops import OPS, Effect

_TRIPS = 64  # of a loop whose bounds are not constants
_UNEVEN = 2  # the longest of a plane's loops over their mean, where units differ
_MASKING = 4  # to see which lanes go on, in each pass of such a loop
_MISPREDICTED = 14
_SCALAR, _VECTOR, _ACCESS = 0.25, 0.35, 0.5  # for one instruction
_LANE_BY_LANE = {  # for each lane
    **{"strided": 0.8, "gather": 1.2, "scatter": 1.4},
    **{"row gather": 0.6, "row scatter": 1.0},
}
_UPDATE, _LANE_UPDATE = 1.25, 2.0  # an atomic by a unit alone, and by one lane of a plane
_BY_REGISTERS = {"vector": 1, "shuffled": 4, "transposed": 6}  # in accesses, for each register
_MASKED_STORE = 20  # for each register, without mask registers
_SLOW = {"div": 4, "sqrt": 5, "div_trunc": 6, "rem_trunc": 6, "floordiv": 6, "mod": 6, "lookup": 1}


class Costs:
    """Of a plane of `facts`. With `alone`, of one of its units instead."""

    def __init__(self, facts: Facts, machine: Machine, alone: bool = False) -> None:
        self.facts, self.machine = facts, machine
        self.lanes = 1 if alone else facts.lanes

    def of(self, block: Block, masked: bool = False) -> float:
        return sum(self._op(op, masked) for op in block.ops)

    def of_pass(self, loop: Op, masked: bool = False) -> float:
        work = self.of(loop.blocks[0], masked) + 2 * _SCALAR
        if self.lanes > 1 and is_uneven(self.facts, loop):
            work += _MASKING
        if loop in self.facts.vector_loops:
            return work / (self.machine.vector_bytes // 4)
        return max(work, _carried_latency(loop))

    def _op(self, op: Op, masked: bool) -> float:
        facts = self.facts
        varies = self.lanes > 1 and facts.varies(op)
        if op.kind == "if":
            sides = [self.of(block, masked or varies) for block in op.blocks]
            if op.attr:
                return _SCALAR + sides[1]
            return sum(sides) + 2 if varies else sum(sides) / 2 + 1
        if op.kind == "scope":
            return self.of(op.blocks[0], masked)
        if op.kind in ("for", "loop"):
            bounds = [arg.constant for arg in op.args]
            fixed = op.kind == "for" and None not in bounds
            trips = len(range(*bounds)[:1024]) if fixed else _TRIPS
            if self.lanes > 1 and is_uneven(facts, op):
                return trips * _UNEVEN * self.of_pass(op, True) + _MISPREDICTED
            return trips * self.of_pass(op, masked) + (0 if fixed else 4)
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
        slow = 0 if op.args[-1].constant is not None and op.dtype.is_int else _SLOW.get(op.kind, 0)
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
            return _LANE_BY_LANE[way] * self.lanes
        if way == "transposed" and self.facts.stages[op].is_reread:
            way = "vector"
        cost = _BY_REGISTERS[way] * _ACCESS * self._registers(op.attr.dtype.bits)
        if not masked or way != "vector" or op.attr.space != "global":
            return cost
        if self.machine.vector_bytes == 64:
            return cost
        if op.kind == "load":
            return 2 * cost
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


def _is_linear(facts: Facts, op: Op) -> bool:
    return facts.strides[op] is not Irregular.VARYING


def is_uneven(facts: Facts, loop: Op) -> bool:
    """Whether the lanes of a plane may make different numbers of passes."""
    return any(map(facts.varies, loop.args)) or bool(facts.escapes(loop))


def _carried_latency(loop: Op) -> float:
    """How long a pass must wait for the variables that the pass before it sets."""
    ops = list(loop.blocks[0].walk())
    carried = {op.attr for op in ops if op.kind == "set"}
    ready: dict[Op, float] = {op: 0 for op in ops if op.kind == "get" and op.attr in carried}
    for op in ops:
        if waits := [ready[arg] for arg in op.args if arg in ready]:
            own = 3 if op.dtype.is_float or op.kind == "mul" else op.kind != "set"
            ready[op] = max(waits) + (5 if op.kind == "load" else 3 * _SLOW.get(op.kind, 0) or own)
    return max((ready.get(op, 0) for op in ops if op.kind == "set"), default=0)
