"""Plane operations, as shuffles of the lanes that are on."""

from __future__ import annotations

import math

from rooftile.backends.cpu.codegen.plane import Linear, Plane, Value
from rooftile.backends.cpu.codegen.text import Reg, literal
from rooftile.ir.nodes import Op
from rooftile.ir.types import DType


def _identity(kind: str, dtype: DType) -> float:
    least, greatest = (-math.inf, math.inf) if dtype.is_float else dtype.bounds
    return {"add": -0.0, "mul": 1, "min": greatest, "max": least, "and": -1, "or": 0}[kind]


def _operand(plane: Plane, op: Op, kind: str) -> Reg:
    """The first operand, with `kind`'s identity in the lanes that are off."""
    vector, dtype = plane.vector(op.args[0]), op.args[0].dtype
    if active := plane.active():
        return plane.code.select(
            active, vector, literal(_identity(kind, dtype), dtype, plane.lanes)
        )
    return vector


def reduce(plane: Plane, op: Op) -> Value:
    return Linear(plane.frame.arithmetic.reduce(op.attr, op.dtype, _operand(plane, op, op.attr)))


def ballot(plane: Plane, op: Op) -> Value:
    return Linear(plane.code.resize(plane.code.bitmask(_operand(plane, op, "or")), "i64"))


def scan(plane: Plane, op: Op) -> Value:
    code, lanes = plane.code, plane.lanes

    def shifted(vector: Reg, distance: int, fill: float) -> Reg:
        picks = [lane - distance if lane >= distance else lanes for lane in range(lanes)]
        return code.shuffle(vector, vector.like(fill), picks)

    total = _operand(plane, op, "add")
    if not op.attr:
        total = shifted(total, 1, 0)
    for power in range(lanes.bit_length() - 1):
        total = plane.frame.arithmetic.apply(
            "add", op.dtype, total, shifted(total, 1 << power, -0.0)
        )
    return total if lanes > 1 else Linear(code.extract(total, 0))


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
