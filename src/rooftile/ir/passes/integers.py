"""Integer division and shifts as hardware has them, guarded only where the ranges call for it."""

from __future__ import annotations

from rooftile.ir.analyses.intervals import Range
from rooftile.ir.analyses.ranges import Ranges, slot_ranges
from rooftile.ir.builder import Builder
from rooftile.ir.nodes import Op, Program
from rooftile.ir.rewriting import rewrite
from rooftile.ir.types import UNSIGNED, DType, f64, i32, u32

_PIVOT = 1.5 * 2**52  # for 2**51 either side of it, consecutive f64s are consecutive ints


def lower_integers(program: Program) -> None:
    """Rewrite int `floordiv`, `mod`, `shl` and `shr`, and narrow 64-bit casts to floats."""
    ops = filter(_needs_lowering, program.body.walk())
    found = {op: [arg.dtype.bounds for arg in op.args] for op in ops}
    if not found:
        return
    if any(map(_gains_from_ranges, found)):
        loops = any(op.kind == "loop" for op in program.body.walk())
        ranges = Ranges(program, slot_ranges(program) if loops else None, settled=True)
        found = {op: [*map(ranges.of, op.args)] for op in ranges.walk() if op in found}

    def rule(b: Builder, op: Op) -> Op:
        if op not in found:
            return op
        if op.kind == "cast":
            return _to_float(b, op, found[op][0])
        x, y = op.args
        if op.kind in ("shl", "shr"):
            return _shift(b, op.kind, x, y, found[op][1])
        return _divide(b, op.kind, x, y, *found[op])

    rewrite(program, rule)


def _needs_lowering(op: Op) -> bool:
    if op.kind == "cast":
        source = op.args[0].dtype
        return op.dtype.is_float and source.is_int and source.bits == 64
    return op.kind in ("floordiv", "mod", "shl", "shr") and op.dtype.is_int


def _gains_from_ranges(op: Op) -> bool:
    constant = op.args[-1].constant
    return constant is None or (op.kind in ("floordiv", "mod") and not _is_power_of_two(constant))


def _is_power_of_two(value: int | None) -> bool:
    return value is not None and value > 0 and value.bit_count() == 1


def _fits(dtype: DType, *ranges: Range) -> bool:
    return all(dtype.holds(low) and dtype.holds(high) for low, high in ranges)


def _to_float(b: Builder, op: Op, xs: Range) -> Op:
    """AVX2 converts whole vectors from i32, but 64-bit ints only one at a time."""
    x = op.args[0]
    if _fits(i32, xs):
        return b.cast(b.cast(x, i32), op.dtype)
    # Under fast math a back end may reassociate the subtraction, which would lose low bits.
    if op.dtype is f64 and max(-xs[0], xs[1]) < 1 << 51 and not b.program.fast_math:
        pivot = b.const(_PIVOT, op.type)
        return b.apply("sub", b.bitcast(b.apply("add", x, b.bitcast(pivot, x.dtype)), f64), pivot)
    return op


def _shift(b: Builder, kind: str, x: Op, count: Op, counts: Range) -> Op:
    bits = x.dtype.bits
    if counts[0] >= 0 and counts[1] < bits:
        return b.apply(f"{kind}_raw", x, count)
    # With a constant count, the guard folds away.
    unsigned = b.cast(count, UNSIGNED[bits])
    inside = b.apply("lt", unsigned, b.const(bits, unsigned.type))
    last = b.const(bits - 1, x.type)
    if kind == "shr" and x.dtype.kind == "i":
        return b.apply("shr_raw", x, b.select(inside, count, last))
    shifted = b.apply(f"{kind}_raw", x, b.apply("and", count, last))
    return b.select(inside, shifted, b.const(0, x.type))


def _divide(b: Builder, kind: str, x: Op, y: Op, xs: Range, ys: Range) -> Op:
    divisor, dtype = y.constant, x.dtype
    if ys == (0, 0) or divisor == 0:
        return b.const(0, x.type)
    if _is_power_of_two(divisor):
        if kind == "mod":
            return b.apply("and", x, b.const(divisor - 1, x.type))
        return b.apply("shr_raw", x, b.const(divisor.bit_length() - 1, x.type))
    cheapest = _cheapest_type(dtype, xs, ys)
    return b.cast(_floor_divide(b, kind, b.cast(x, cheapest), b.cast(y, cheapest), xs, ys), dtype)


def _cheapest_type(dtype: DType, xs: Range, ys: Range) -> DType:
    if xs[0] >= 0 and ys[0] >= 0:
        return u32 if dtype.bits == 64 and _fits(u32, xs, ys) else UNSIGNED[dtype.bits]
    overflows = xs[0] == i32.bounds[0] and ys[0] < 0
    return i32 if dtype.bits == 64 and _fits(i32, xs, ys) and not overflows else dtype


def _floor_divide(b: Builder, kind: str, x: Op, y: Op, xs: Range, ys: Range) -> Op:
    zero, one = b.const(0, x.type), b.const(1, x.type)
    special = b.apply("eq", y, zero) if ys[0] <= 0 <= ys[1] else None
    if ys[0] >= 0:
        # Even a divisor known to be positive is clamped: SIMD lanes that are switched off divide
        # too, and what the ranges say need not hold for them.
        safe = b.apply("max", y, one)
    else:
        special = b.apply("or", b.apply("eq", y, zero), b.apply("eq", y, b.const(-1, x.type)))
        safe = b.select(special, one, y)

    result = b.apply("rem_trunc" if kind == "mod" else "div_trunc", x, safe)
    if x.dtype.kind == "i":
        rest = result if kind == "mod" else b.apply("sub", x, b.apply("mul", result, safe))
        if ys[0] >= 0:
            rounded_up = b.apply("lt", rest, zero)
        else:
            signs_differ = b.apply("lt", b.apply("xor", rest, safe), zero)
            rounded_up = b.apply("and", signs_differ, b.apply("ne", rest, zero))
        correction = safe if kind == "mod" else b.const(-1, x.type)
        result = b.apply("add", result, b.select(rounded_up, correction, zero))
    if kind == "mod" or special is None:
        return result
    return b.select(special, zero if ys[0] >= 0 else b.apply("mul", x, y), result)
