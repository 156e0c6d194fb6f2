"""Puts what the ranges prove in place of what a program computes. `simplify` does the rest."""

from __future__ import annotations

from rooftile.ir.analyses.ranges import Ranges, slot_ranges
from rooftile.ir.builder import Builder
from rooftile.ir.nodes import VOID, Label, Op, Program

_DECIDABLE = {"check", "if", "for", "select", "min", "max", "abs", "mod", "lt", "le", "in_range"}
_UNMASKED_ARITY = {"load": 2, "store": 3}


def apply_ranges(program: Program) -> bool:
    """Settle conditions, masks, clamps and trip counts. Says whether any was settled."""
    kinds = {op.kind for op in program.body.walk()}
    if not kinds & _DECIDABLE:
        return False
    # Slots take extra walks, which pay only where they may take a check out of a `while` loop.
    slots = slot_ranges(program) if {"loop", "check"} <= kinds else {}
    ranges, b = Ranges(program, slots), Builder(program)
    equals: dict[Op, Op] = {}
    changed = False

    def simplest(arg: Op) -> Op:
        arg = equals.get(arg, arg)
        if arg.kind == "const" or arg.type.width or (value := ranges.constant(arg)) is None:
            return arg
        return b.const(value, arg.dtype)

    for op in ranges.walk():
        before, op.args = op.args, tuple(map(simplest, op.args))
        if op.kind == "for":
            _settle_trips(ranges, op, equals)
        elif len(op.args) > _UNMASKED_ARITY.get(op.kind, len(op.args)):
            if ranges.of(op.args[-1]) == (1, 1):
                op.args = op.args[:-1]
        elif op.kind in _DECIDABLE and (operand := _equal_operand(ranges, op)):
            equals[op] = operand
        changed = changed or op.args != before
    return changed


def _settle_trips(ranges: Ranges, op: Op, equals: dict[Op, Op]) -> None:
    start, stop, step = op.args
    if not step.constant:
        return
    low, high = (start, stop) if step.constant > 0 else (stop, start)
    if ranges.at_most(high, low):
        op.args = (start, start, step)
    elif ranges.at_most(high, low, -abs(step.constant)) and ranges.at_most(low, high, 1):
        equals[op] = start
        op.kind, op.type, op.args, op.attr = "scope", VOID, (), Label()


def _equal_operand(ranges: Ranges, op: Op) -> Op | None:
    if op.kind == "select":
        low, high = ranges.of(op.args[0])
        return op.args[2 - low] if low == high else None
    if not op.dtype.is_int:
        return None
    x, y = op.args[0], op.args[-1]
    if op.kind in ("min", "max"):
        for lesser, greater in ((x, y), (y, x)):
            if ranges.at_most(lesser, greater):
                return lesser if op.kind == "min" else greater
        return None
    return x if ranges.not_negative(x) and (op.kind == "abs" or ranges.at_most(x, y, 1)) else None
