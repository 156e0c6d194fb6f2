"""Plane operations, as shuffles of the lanes that are on."""

from __future__ import annotations

from rooftile.backends.cpu.codegen.plane import Linear, Plane, Value
from rooftile.backends.cpu.codegen.text import Reg, literal
from rooftile.ir.analyses.atomics import identity
from rooftile.ir.nodes import Op
from rooftile.ir.types import DType


def _operand(plane: Plane, op: Op, kind: str) -> Reg:
    """The first operand, with `kind`'s identity in the lanes that are off."""
    vector, dtype = plane.vector(op.args[0]), op.args[0].dtype
    if active := plane.active():
        return plane.code.select(active, vector, literal(identity(kind, dtype), dtype, plane.lanes))
    return vector


def reduce(plane: Plane, op: Op) -> Value:
    return Linear(plane.frame.arithmetic.reduce(op.attr, op.dtype, _operand(plane, op, op.attr)))


def ballot(plane: Plane, op: Op) -> Value:
    return Linear(plane.code.resize(plane.code.bitmask(_operand(plane, op, "or")), "i64"))


def _shifted(plane: Plane, vector: Reg, distance: int, fill: float) -> Reg:
    picks = [lane - distance if lane >= distance else plane.lanes for lane in range(plane.lanes)]
    return plane.code.shuffle(vector, vector.like(fill), picks)


def running_sum(plane: Plane, dtype: DType, total: Reg) -> Reg:
    for power in range(plane.lanes.bit_length() - 1):
        earlier = _shifted(plane, total, 1 << power, -0.0)
        total = plane.frame.arithmetic.apply("add", dtype, total, earlier)
    return total


def scan(plane: Plane, op: Op) -> Value:
    operand = _operand(plane, op, "add")
    total = running_sum(plane, op.dtype, operand if op.attr else _shifted(plane, operand, 1, 0))
    return total if plane.lanes > 1 else Linear(plane.code.extract(total, 0))


def shuffle(plane: Plane, op: Op) -> Value:
    code, lanes = plane.code, plane.lanes
    if same := plane.uniform(op.args[0]):
        return plane.vector(Linear(same)) if plane.facts.varies(op) else Linear(same)
    source = plane.vector(op.args[0])
    source = code.value(f"freeze {source}", source.element, lanes)  # an absent lane may be unset
    if not plane.facts.varies(op):
        return Linear(code.extract(source, code.binary("and", plane.first(op.args[1]), lanes - 1)))
    picks = code.binary("and", code.resize(plane.vector(op.args[1]), "i32"), lanes - 1)
    return code.pack([code.extract(source, code.extract(picks, lane)) for lane in range(lanes)])
