"""Checks that stand in a program switched off, until code after them turns out to need them."""

from __future__ import annotations

from rooftile.ir.builder import Builder
from rooftile.ir.nodes import Block, Op
from rooftile.ir.ops import OPS, Effect
from rooftile.ir.types import bool_
from rooftile.language.core.fitting import KernelOverflowError
from rooftile.language.core.trace import active

_MAX_DEPTH = 6


def is_known_from_the_start(op: Op, depth: int = _MAX_DEPTH) -> bool:
    """Whether a few pure ops make it from arguments, sizes and positions."""
    if op.block is None:
        return True
    computed = depth > 0 and OPS[op.kind].effect is Effect.PURE
    return computed and all(is_known_from_the_start(arg, depth - 1) for arg in op.args)


def _made_again(b: Builder, op: Op) -> Op:
    if op.block is None:
        return op
    return b.append(Op(op.kind, op.type, tuple(_made_again(b, arg) for arg in op.args), op.attr))


class DormantCheck:
    def __init__(self, fits: Op, problem: str) -> None:
        trace = active()
        self._b = b = trace.builder
        trace.report("check", [b.const(True, bool_)], [problem], KernelOverflowError)
        self._op, self._fits = b.block.ops[-1], fits
        self._message = self._op.attr
        b.count -= 2  # neither it nor `fits` is the kernel's own work

    def switch_on(self) -> None:
        op = self._op
        op.kind, op.args, op.attr, op.blocks = "check", (self._fits,), self._message, ()

    def switch_on_if_negative(self, number: Op) -> None:
        """For a `number` that `is_known_from_the_start`, though the kernel may make it later."""
        b, op = self._b, self._op
        if not op.blocks:  # its condition is True, so this only makes room for more ops
            op.kind, op.attr, op.blocks = "if", None, (Block(), Block())
        with b.inside(op.blocks[0]):
            negative = Op("lt", bool_.scalar, (_made_again(b, number), b.const(0, number.type)))
            with b.inside(b.control("if", b.append(negative)).blocks[0]):
                b.effect("check", self._fits, attr=self._message)
