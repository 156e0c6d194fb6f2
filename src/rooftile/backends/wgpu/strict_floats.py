"""Keeps a shader compiler from rewriting float arithmetic, which WGSL lets it do at will.

It would take `x * 0` for 0, `x - x` for 0 and `(x + y) - y` for `x`. It cannot rewrite what it does
not recognise, so a value is hidden from it: its bits are xor-ed with a zero passed at launch.
A second operand has the zero added instead, so that `x` hidden twice is not seen to be one value.
Constants are hidden once. Chains of multiply-adds that may fuse are left bare: those of `fma`, and
those inside math functions.
"""

from __future__ import annotations

import math

from rooftile.ir.builder import Builder
from rooftile.ir.nodes import Op, Program, Scalar
from rooftile.ir.passes.math.formula import Term
from rooftile.ir.rewriting import rewrite
from rooftile.ir.types import UNSIGNED, u32

ZERO = Scalar("zero", u32)

_SUMS = ("add", "sub", "fma")
_ARITHMETIC = (*_SUMS, "mul", "div", "sqrt", "cast", "floor", "ceil", "trunc", "rint")


def hide(b: Builder, op: Op, position: int = 0) -> Op:
    x = Term(b, op)
    zero = b.cast(b.leaf("arg", ZERO, u32), UNSIGNED[x.size])
    zeros = x.wrap(b.splat(zero, op.type.width) if op.type.width else zero)
    return x.with_bits(x.bits + zeros if position else x.bits ^ zeros).op


def hide_products(program: Program) -> None:
    """Keep the kernel's own products from fusing with a sum. Math functions are expanded later."""

    def rule(b: Builder, op: Op) -> Op:
        return hide(b, b.apply("mul", *op.args)) if op.kind == "mul" and op.dtype.is_float else op

    if not program.fast_math:
        rewrite(program, rule)


def hide_floats(program: Program) -> None:
    """Under fast math, only infinities and NaNs are hidden, since WGSL has no literal for them."""

    def constants(b: Builder, op: Op) -> Op:
        if op.kind == "const" and op.dtype.is_float and not op.dtype.is_narrow_float:
            return op if program.fast_math and math.isfinite(op.attr) else hide(b, op)
        return op

    def operands(b: Builder, op: Op) -> Op:
        if op.kind in _ARITHMETIC:
            op.args = tuple(hide(b, x, i) if _at_risk(op, i) else x for i, x in enumerate(op.args))
        return op

    program.params.append(ZERO)
    rewrite(program, constants)
    if not program.fast_math:
        rewrite(program, operands)


def _unsigned(op: Op) -> Op:
    while op.kind in ("neg", "abs"):
        op = op.args[0]
    return op


def _at_risk(user: Op, position: int) -> bool:
    """Whether a compiler could merge an operand with its user, other than into a multiply-add."""
    operand, other = _unsigned(user.args[position]), _unsigned(user.args[position - 1])
    if not operand.dtype.is_float:
        return False
    negates = user.kind == "add" and any(arg.kind == "neg" for arg in user.args)
    if user.kind in ("sub", "div") or negates:
        # The two may cancel, if the compiler finds them equal, as it does two loads of one element.
        hidden = 0 if _unsigned(user.args[1]).kind == "mul" else 1
        if position == hidden:
            return True
    if operand.kind not in _ARITHMETIC:
        return False
    if operand.kind == "cast":
        source = operand.args[0].dtype  # a compiler may work out that an int is always 0
        return not source.is_float or (user.kind == "cast" and not source.is_narrow_float)
    if user.kind in ("mul", "fma"):
        return operand.kind not in _SUMS
    if user.kind not in _SUMS:
        return True
    if operand.kind == "mul":  # a common factor could be pulled out
        return bool(position and other.kind == "mul")
    accumulates = operand.kind in _SUMS and other.kind == "mul"
    return not accumulates or other in map(_unsigned, operand.args)
