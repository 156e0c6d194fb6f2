"""Replaces casts of f16, bf16 and the f8 types by arithmetic on their bits.

No step computes with an f32 denormal, which GPUs may flush and some CPUs are slow at.
"""

from __future__ import annotations

import math

from rooftile.ir.builder import Builder
from rooftile.ir.nodes import Op, Program
from rooftile.ir.passes.math.formula import LAYOUTS, FloatFormat, Term, at_most, where
from rooftile.ir.rewriting import rewrite
from rooftile.ir.types import UNSIGNED, DType, bf16, f8e4m3, f8e5m2, f16, f32, f64, i16, i32, u32

_WIDE = LAYOUTS[32]
_NARROW = {f16: FloatFormat(16, 10), f8e5m2: FloatFormat(8, 2), f8e4m3: FloatFormat(8, 3)}


def lower_narrow_casts(program: Program, *, native: frozenset[DType]) -> None:
    """Leave no cast of a narrow float, but those between f32 and a type in `native`."""

    def wanted(op: Op) -> bool:
        return op.kind == "cast" and (op.dtype.is_narrow_float or op.args[0].dtype.is_narrow_float)

    def rule(b: Builder, op: Op) -> Op:
        if not wanted(op):
            return op
        x, target = Term(b, op.args[0]), op.dtype
        if x.op.dtype.is_narrow_float:
            x = _widen(x, native)
        if not target.is_narrow_float:
            return x.cast(target).op
        x = _round_to_odd(x) if x.op.dtype is f64 and target is f16 else x.cast(f32)
        return (x.cast(target) if target in native else _from_code(_encode(x, target), target)).op

    if any(map(wanted, program.body.walk())):
        rewrite(program, rule)


def _from_code(code: Term, dtype: DType) -> Term:
    return code.cast(UNSIGNED[dtype.bits]).bitcast(dtype)


def _widen(x: Term, native: frozenset[DType]) -> Term:
    dtype = x.op.dtype
    if dtype in native:
        return x.cast(f32)
    if dtype is bf16:
        return (x.bits.cast(u32) << 16).bitcast(f32)
    if dtype is f8e5m2 and f16 in native:  # it is the high byte of an f16
        return _from_code(x.bits.cast(u32) << 8, f16).cast(f32)
    layout = _NARROW[dtype]
    if dtype is f8e4m3 and f16 in native:  # with a 0 atop its exponent, it is an f16 / 256
        half = (x.signed.cast(i16) << 7) & ~0x4000
        nan = (half + 0x80) & 0x4000  # only NaN's seven ones carry into that bit
        return (half | nan).bitcast(f16).cast(f32) * 256

    code = x.signed.cast(i32)
    magnitude = code & (layout.sign_mask - 1)
    fields = magnitude << (_WIDE.mantissa - layout.mantissa)
    normal = (fields + ((_WIDE.bias - layout.bias) << _WIDE.mantissa)).bitcast(f32)
    # A denormal was given a hidden bit and half its scale. Undoing that shrinks no normal value.
    wide = at_most(normal, normal * 2 - 2.0 ** (1 - layout.bias))
    if dtype is f8e4m3:
        wide = where(magnitude.eq(0x7F), math.nan, wide)
    else:
        special = (fields | _WIDE.exponent_mask).bitcast(f32)
        wide = where(magnitude < layout.exponent_mask, wide, special)
    return (wide.bits | (code.bits & _WIDE.sign_mask)).bitcast(f32)


def _encode(x: Term, dtype: DType) -> Term:
    """The bits of the nearest `dtype` to an f32, in a u32."""
    if dtype is bf16:
        return where(x.ne(x), 0x7FC0, _drop_bits(x.bits, 16))
    layout, a = _NARROW[dtype], abs(x)
    rebiased = a.bits - ((_WIDE.bias - layout.bias) << _WIDE.mantissa)
    normal = _drop_bits(rebiased, _WIDE.mantissa - layout.mantissa)
    # Floats near the shifter are one narrow denormal apart, so adding it rounds to one.
    shifter = a.like(2.0 ** (1 - layout.bias - layout.mantissa + _WIDE.mantissa))
    code = where(a < 2.0 ** (1 - layout.bias), (a + shifter).bits - shifter.bits, normal)
    nan = layout.sign_mask - 1
    if dtype is f8e4m3:  # it has no infinity, and overflows to NaN
        code = code.apply("min", nan)
    else:
        code = where(x.ne(x), nan, code.apply("min", layout.exponent_mask))
    return code | ((x.bits >> (32 - layout.size)) & layout.sign_mask)


def _drop_bits(bits: Term, count: int) -> Term:
    """A right shift that rounds to nearest, and ties to even."""
    return (bits + ((bits >> count) & 1) + ((1 << (count - 1)) - 1)) >> count


def _round_to_odd(x: Term) -> Term:
    """An f64 as the f32 next to it whose last bit is set, so that a second rounding is right."""
    nearest = x.cast(f32)
    back = nearest.cast(f64)
    truncated = where(abs(back) > abs(x), nearest.bits - 1, nearest.bits)
    return where(back.eq(x), truncated, truncated | 1).bitcast(f32)
