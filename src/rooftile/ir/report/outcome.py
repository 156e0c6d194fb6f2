"""What a target made of a program's accesses and checks."""

from __future__ import annotations

from dataclasses import dataclass, field

from rooftile.ir.analyses.atomics import ACCESSES, buffer_of
from rooftile.ir.analyses.uniformity import Agreement, analyze
from rooftile.ir.nodes import Buffer, Op, Program
from rooftile.ir.passes.pipeline import Lowering, lower
from rooftile.ir.passes.totals import find_totals

_OVER_UNITS = 256
_LONG_PERIOD = 8  # with this, most neighbours agree on `i // n`, and follow one another in `i % n`
_MAX_DEPTH = 32
_STRIDED = 2  # stands for any slope but 0 and 1


@dataclass(frozen=True)
class CodeOutcome:
    """Of the code that most units run. Its ops are lowered ones."""

    lanes: int  # how many units run side by side
    ways: dict[Op, str]  # for each access and each check: a word that `findings.py` knows
    masked: set[Op]  # those that a plane may run with some lanes off
    on_cpu: bool = False
    # For an array that atomics update on the CPU: "owned", "private", "alone" or "locked".
    updates: dict[Buffer, str] = field(default_factory=dict)


def on_a_gpu(original: Program) -> CodeOutcome:
    """A GPU's accesses are all gathers, but those of neighbours are served together."""
    program = lower(original, Lowering())
    levels, totals = analyze(program, program.plane_dim), find_totals(program, _OVER_UNITS)
    known: dict[Op, int | None] = {}

    def slope(op: Op, depth: int = _MAX_DEPTH) -> int | None:
        """By how much neighbouring units differ, if by the same amount."""
        if levels.values[op] is not Agreement.VARYING:
            return 0
        if op.block is None:
            return 1
        if op not in known:
            known[op] = _slope(op, [slope(arg, depth - 1) for arg in op.args]) if depth else None
        return known[op]

    ways = {}
    for op in program.body.walk():
        if op.kind == "check":
            ways[op] = "per plane" if slope(op.args[0]) == 0 else "per unit"
        elif op.kind == "atomic":
            ways[op] = "per cube" if op in totals and program.over_rank else "per unit"
        elif op.kind in ACCESSES and buffer_of(op).space == "local":
            ways[op] = "scalar"
        elif op.kind in ACCESSES:
            width = (op.args[2] if op.kind == "store" else op).type.width
            irregular = "gather" if op.kind == "load" else "scatter"
            found = slope(op.args[0])
            found = 1 if found and width and op.args[1].constant == 1 else found
            ways[op] = {0: "scalar", 1: "vector", None: irregular}.get(found, "strided")
    masked = {op for op in ways if levels.control[op] is Agreement.VARYING}
    return CodeOutcome(program.plane_dim, ways, masked)


def _slope(op: Op, given: list[int | None]) -> int | None:
    if None in given:
        return None
    moving = [slope for slope in given if slope]
    if op.kind == "for":
        return given[0] if given[2] == 0 else None
    if op.kind in ("add", "sub"):
        return moving[0] if len(moving) == 1 else _STRIDED
    if op.kind in ("cast", "bitcast", "neg", "abs", "min", "max", "select") and op.dtype.is_int:
        return max(moving, default=0)  # a clamp parts only the units at an edge
    if op.kind in ("mul", "shl_raw") and len(moving) == 1:
        return _STRIDED
    if given == [1, 0]:
        amount = op.args[1].constant
        if amount is not None and op.kind in ("and", "shr_raw"):
            amount = amount + 1 if op.kind == "and" else 1 << amount
        if amount is None or amount >= _LONG_PERIOD:
            return {"rem_trunc": 1, "and": 1, "div_trunc": 0, "shr_raw": 0}.get(op.kind)
    return None
