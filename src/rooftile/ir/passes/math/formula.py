"""Operators over the builder, so that a formula reads as one."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from rooftile.ir.builder import Builder
from rooftile.ir.nodes import Label, Op, Slot
from rooftile.ir.types import SIGNED, UNSIGNED, DType, bool_


@dataclass(frozen=True)
class FloatFormat:
    """The fields of a binary float."""

    size: int
    mantissa: int  # bits, without the hidden one

    @property
    def bias(self) -> int:
        return (1 << (self.size - self.mantissa - 2)) - 1

    @property
    def sign_mask(self) -> int:
        return 1 << (self.size - 1)

    @property
    def mantissa_mask(self) -> int:
        return (1 << self.mantissa) - 1

    @property
    def exponent_mask(self) -> int:
        return self.sign_mask - 1 - self.mantissa_mask


LAYOUTS = {32: FloatFormat(32, 23), 64: FloatFormat(64, 52)}


def _operator(kind: str, reflected: bool = False) -> Callable[[Term, Term | float], Term]:
    def method(self: Term, other: Term | float) -> Term:
        return self.like(other).apply(kind, self) if reflected else self.apply(kind, other)

    return method


class Term:
    """A scalar or a vector. A Python number that it meets takes its type."""

    __slots__ = ("b", "fused", "op")

    def __init__(self, b: Builder, op: Op, fused: bool = False) -> None:
        self.b = b
        self.op = op
        self.fused = fused  # whether the target's `fma` rounds once

    @property
    def size(self) -> int:
        return int(self.op.dtype.bits)

    @property
    def layout(self) -> FloatFormat:
        return LAYOUTS[self.size]

    @property
    def fast_math(self) -> bool:
        return self.b.program.fast_math

    def wrap(self, op: Op) -> Term:
        return Term(self.b, op, self.fused)

    def like(self, other: Term | float) -> Term:
        return other if isinstance(other, Term) else self.wrap(self.b.const(other, self.op.type))

    def apply(self, kind: str, *others: Term | float) -> Term:
        return self.wrap(self.b.apply(kind, self.op, *[self.like(other).op for other in others]))

    def cast(self, dtype: DType) -> Term:
        return self.wrap(self.b.cast(self.op, dtype))

    def bitcast(self, dtype: DType) -> Term:
        return self.wrap(self.b.bitcast(self.op, dtype))

    @property
    def bits(self) -> Term:
        return self.bitcast(UNSIGNED[self.size])

    @property
    def signed(self) -> Term:
        return self.bitcast(SIGNED[self.size])

    def with_bits(self, bits: Term) -> Term:
        return bits.bitcast(self.op.dtype)

    __add__, __radd__ = _operator("add"), _operator("add", True)
    __sub__, __rsub__ = _operator("sub"), _operator("sub", True)
    __mul__, __rmul__ = _operator("mul"), _operator("mul", True)
    __truediv__, __rtruediv__ = _operator("div"), _operator("div", True)
    __and__, __or__, __xor__ = _operator("and"), _operator("or"), _operator("xor")
    __lshift__, __rshift__ = _operator("shl_raw"), _operator("shr_raw")
    __lt__, __gt__ = _operator("lt"), _operator("lt", True)
    __le__, __ge__ = _operator("le"), _operator("le", True)
    eq, ne, copysign = _operator("eq"), _operator("ne"), _operator("copysign")

    def __neg__(self) -> Term:
        return self.apply("neg")

    def __abs__(self) -> Term:
        return self.apply("abs")

    def __invert__(self) -> Term:
        return self.apply("not")


def where(condition: Term, yes: Term | float, no: Term | float) -> Term:
    typed = yes if isinstance(yes, Term) else no
    assert isinstance(typed, Term)
    return typed.wrap(typed.b.select(condition.op, typed.like(yes).op, typed.like(no).op))


# These keep a NaN in `x`, and are one instruction on x86, which the IR's `min` and `max` are not.
def at_most(x: Term, limit: Term | float) -> Term:
    return where(x > limit, limit, x)


def at_least(x: Term, limit: Term | float) -> Term:
    return where(x < limit, limit, x)


def clamp(x: Term, low: float, high: float) -> Term:
    return at_most(at_least(x, low), high)


def mad(x: Term, y: Term | float, z: Term | float) -> Term:
    """x * y + z, fused if the target can."""
    return x.apply("fma", y, z) if x.fused else x * y + z


def polynomial(x: Term, coefficients: Sequence[float]) -> Term:
    """Horner's rule. The constant term comes first."""
    total = x.like(coefficients[-1])
    for coefficient in coefficients[-2::-1]:
        total = mad(total, x, coefficient)
    return total


def nearest_integer(x: Term, factor: Term | float, offset: int = 0) -> tuple[Term, Term]:
    """The integer n nearest to x * factor, as a float; and an int whose low bits are n + offset."""
    shifter = 1.5 * 2.0**x.layout.mantissa + offset  # floats near it are one apart
    if x.fused:
        shifted = x + shifter if factor == 1 else mad(x, factor, shifter)
        return shifted - shifter, shifted.bits
    n = (x * factor).apply("rint")  # a shader compiler would cancel the shifter
    return n, (n + shifter).bits


def halves(x: Term) -> tuple[Term, Term]:
    """x as a sum, whose first term is short enough for the product of two such to be exact."""
    dropped = x.layout.mantissa // 2 + 1
    high = x.with_bits(x.bits & ((1 << x.size) - (1 << dropped)))
    return high, x - high


def _anywhere(condition: Term) -> Op:
    if not condition.op.type.width:
        return condition.op
    return condition.b.pure("reduce", bool_.scalar, condition.op, attr="or")


def _slots(b: Builder, values: Sequence[Term]) -> list[Slot]:
    slots = [Slot(value.op.type) for value in values]
    _assign(b, slots, values)
    return slots


def _assign(b: Builder, slots: Sequence[Slot], values: Sequence[Term]) -> None:
    for slot, value in zip(slots, values, strict=True):
        b.set(slot, value.op)


def rarely(
    condition: Term, instead: Callable[[], Sequence[Term]], usual: Sequence[Term]
) -> list[Term]:
    """`instead()` where the condition holds, else `usual`. If it holds nowhere, only a branch."""
    b = condition.b
    slots = _slots(b, usual)
    with b.inside(b.control("if", _anywhere(condition), attr="rare").blocks[0]):
        values = instead()
        if condition.op.type.width:
            values = [where(condition, *pair) for pair in zip(values, usual, strict=True)]
        _assign(b, slots, values)
    return [condition.wrap(b.get(slot)) for slot in slots]


def repeat(
    step: Callable[..., Sequence[Term]], unfinished: Callable[..., Term], state: Sequence[Term]
) -> list[Term]:
    """Step the state until no element is unfinished. A step must not harm a finished element."""
    b, wrap, done = state[0].b, state[0].wrap, Label()
    slots = _slots(b, state)
    with b.inside(b.control("scope", attr=done).blocks[0]), b.inside(b.control("loop").blocks[0]):
        state = [wrap(b.get(slot)) for slot in slots]
        finished = b.apply("not", _anywhere(unfinished(*state)))
        with b.inside(b.control("if", finished).blocks[0]):
            b.effect("break", attr=done)
        _assign(b, slots, step(*state))
    return [wrap(b.get(slot)) for slot in slots]
