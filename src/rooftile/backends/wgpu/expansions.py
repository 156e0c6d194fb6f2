"""Spells out the ops that WGSL lacks, or defines otherwise than the IR does."""

from __future__ import annotations

import math

from rooftile.ir.builder import Builder
from rooftile.ir.nodes import Op, Program
from rooftile.ir.passes.math.formula import Term, where
from rooftile.ir.rewriting import rebuild, rewrite
from rooftile.ir.types import SIGNED, UNSIGNED, DType, bool_, u32


def expand(program: Program) -> None:
    rewrite(program, _rule)


def _rule(b: Builder, op: Op) -> Op:
    if op.type.width or not op.args:
        return op
    x, y, dtype = Term(b, op.args[0]), Term(b, op.args[-1]), op.dtype
    keeps_nan = dtype.is_float and not b.program.fast_math
    if op.kind != "extract" and all(arg.constant is not None for arg in op.args):
        if (folded := rebuild(b, op)).constant is not None:  # WGSL refuses one that overflows
            return folded
    match op.kind:
        case "extract":
            return b.extract(x.op, op.attr)
        case "cast" if dtype is bool_:
            return x.ne(0).op
        case "cast" if x.op.dtype is bool_:
            return b.select(x.op, b.const(1, dtype), b.const(0, dtype))
        case "cast" if x.op.dtype.is_float and dtype.is_int:
            return _saturate(x, dtype).op
        case "min" | "max" if keeps_nan:
            return where(x.ne(x) | (x < y if op.kind == "min" else x > y), x, y).op
        case "plane_reduce" if keeps_nan and op.attr in ("min", "max"):
            some_nan = b.effect("plane_reduce", x.ne(x).op, type=bool_.scalar, attr="or")
            extreme = b.effect("plane_reduce", x.op, type=op.type, attr=op.attr)
            return where(x.wrap(some_nan), math.nan, x.wrap(extreme)).op
        case "copysign":
            return _copysign(x, y).op
        case "trunc":  # Mesa's leaves an f64 past 2**24 as it is
            return _copysign(_round("floor", x.apply("abs")), x).op
        case "floor" | "ceil" | "rint" if keeps_nan:  # WGSL's may lose the sign of a zero
            return _copysign(_round(op.kind, x), x).op
        case "neg" if dtype.kind == "u":
            return (0 - x).op
        case "in_range":
            return (x.bits < y.bits).op
        case "rem_trunc" if dtype.kind == "i":  # Vulkan leaves it undefined below zero
            return (x - x.apply("div_trunc", y) * y).op
        case "dot4_us":  # as a signed byte, one whose top bit is flipped is 128 less
            other, top_bits = x.wrap(op.args[1]), x.like(0x80808080)
            flipped = (x ^ top_bits).apply("dot4_ss", other, y)
            return (flipped - top_bits.apply("dot4_ss", other, 0)).op
        case "mul_hi":
            return _mul_hi(x, y).op
        case "popcount" | "clz" if dtype.bits != 32:
            return _count_bits(op.kind, x.bits).cast(dtype).op
    return op


def _round(kind: str, x: Term) -> Term:
    """Mesa's own may round ties away from zero, and cannot be trusted with large f64s."""
    if x.b.program.fast_math or (kind != "rint" and x.size == 32):
        return x.apply(kind)
    size, whole = x.apply("abs"), 2.0**x.layout.mantissa
    nearest = _copysign(where(size < whole, (size + whole) - whole, size), x)
    if kind == "floor":
        return where(nearest > x, nearest - 1, nearest)
    return where(nearest < x, nearest + 1, nearest) if kind == "ceil" else nearest


def _copysign(x: Term, y: Term) -> Term:
    sign = x.layout.sign_mask
    return x.with_bits((x.bits & (sign - 1)) | (y.bits & sign))


def _saturate(x: Term, dtype: DType) -> Term:
    least, greatest = dtype.bounds
    inside = where(x.ne(x), 0, x.cast(dtype))
    return where(x >= float(greatest + 1), greatest, where(x <= float(least), least, inside))


def _mul_hi(x: Term, y: Term) -> Term:
    dtype = x.op.dtype
    if dtype.bits < 32:
        wide = (SIGNED if dtype.kind == "i" else UNSIGNED)[32]
        return ((x.cast(wide) * y.cast(wide)) >> dtype.bits).cast(dtype)
    half = dtype.bits // 2
    mask = (1 << half) - 1
    (x_low, x_high), (y_low, y_high) = ((v.bits & mask, v.bits >> half) for v in (x, y))
    first = x_high * y_low + ((x_low * y_low) >> half)
    second = x_low * y_high + (first & mask)
    high = (x_high * y_high + (first >> half) + (second >> half)).bitcast(dtype)
    return high - where(x < 0, y, 0) - where(y < 0, x, 0) if dtype.kind == "i" else high


def _count_bits(kind: str, bits: Term) -> Term:
    low = bits.cast(u32).apply(kind)
    if bits.size < 32:
        return low - (32 - bits.size) if kind == "clz" else low
    high = (bits >> 32).cast(u32).apply(kind)
    return where(high < 32, high, low + 32) if kind == "clz" else high + low
