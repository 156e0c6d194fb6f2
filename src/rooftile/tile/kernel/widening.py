"""Applies a function of single elements to vectors, turning its branches into selects."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from rooftile.ir.builder import Builder
from rooftile.ir.nodes import Block, Label, Op, Slot
from rooftile.ir.ops import OPS, Effect
from rooftile.ir.types import Type, bool_
from rooftile.language import api as rt
from rooftile.language.builtins.vectors import vector
from rooftile.language.core.trace import active
from rooftile.language.core.values import Value, kind_of, to_op

_WIDENED = ("if", "scope", "break", "get", "set")


def map_elements(
    function: Callable[..., Any], operands: Sequence[Any], real: Callable[[], Any]
) -> Any:
    """`function` on each element. One that loops or touches memory runs element by element.

    As that one may raise or never end, it skips padding: what the mask `real()` leaves out.
    """
    width = max(kind_of(x).width for x in operands)
    if not width and real() is True:
        return function(*operands)
    b, probe = active().builder, Block()
    wide: dict[Op, Op] = {}
    with b.inside(probe):  # traced once on scalars, apart from the program
        scalars = []
        for x in operands:
            if kind_of(x).width:
                scalars.append(Value(b.get(Slot(x.dtype.scalar)), x.weak))
                wide[scalars[-1].op] = x.op
            else:
                scalars.append(x)
        result = function(*scalars)
        weak, last = kind_of(result).weak, to_op(result)
    ops = [op for op in probe.walk() if op not in wide]
    own = {op.attr for op in ops if op.kind == "set"}
    if not all(_can_widen(op, own) for op in ops):
        zero = Value(b.const(0, last.type), weak)
        columns = [list(x) if kind_of(x).width else [x] * (width or 1) for x in (real(), *operands)]
        results = [_if_real(function, zero, *elements) for elements in zip(*columns, strict=True)]
        return vector(results) if width else results[0]
    if not width:
        return function(*operands)
    widening = _Widening(b, width, wide)
    widening.run(probe, b.const(True, Type(bool_, width)))
    return Value(widening.value(last), weak)


@rt.function
def _if_real(function: Callable[..., Any], zero: Any, real: Any, *elements: Any) -> Any:
    return function(*elements) if real else zero


def _can_widen(op: Op, own_slots: set[Slot]) -> bool:
    if op.type.width or any(arg.type.width for arg in op.args):
        return False
    if op.kind == "get":
        return op.attr in own_slots
    return op.kind in _WIDENED or OPS[op.kind].effect is Effect.PURE


class _Widening:
    def __init__(self, b: Builder, width: int, values: dict[Op, Op]) -> None:
        self.b = b
        self.width = width
        self.values = values
        self.slots: dict[Slot, Op] = {}
        self.left: dict[Label, Op] = {}  # the elements that have broken out to each label

    def value(self, op: Op) -> Op:
        return self.values.get(op) or self.b.splat(op, self.width)

    def run(self, block: Block, mask: Op) -> Op:
        """Emit the block for the elements of `mask`, and give those that reach its end."""
        b = self.b
        for op in block.ops:
            args = [self.value(arg) for arg in op.args]
            if op in self.values:
                continue
            if op.kind == "get":
                self.values[op] = self.slots[op.attr]
            elif op.kind == "set":
                self.slots[op.attr] = b.select(mask, args[0], self.slots.get(op.attr, args[0]))
            elif op.kind == "if":
                sides = args[0], b.apply("not", args[0])
                pairs = zip(op.blocks, sides, strict=True)
                ends = [self.run(arm, b.apply("and", mask, side)) for arm, side in pairs]
                mask = b.apply("or", *ends)
            elif op.kind == "scope":
                self.left[op.attr] = b.const(False, mask.type)
                mask = b.apply("or", self.run(op.blocks[0], mask), self.left[op.attr])
            elif op.kind == "break":
                self.left[op.attr] = b.apply("or", self.left[op.attr], mask)
                mask = b.const(False, mask.type)
            elif OPS[op.kind].kinds:
                self.values[op] = b.apply(op.kind, *args)
            else:
                self.values[op] = b.pure(op.kind, Type(op.dtype, self.width), *args, attr=op.attr)
        return mask
