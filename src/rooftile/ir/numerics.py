"""The meaning of the ops that no single NumPy function has. All take and give NumPy arrays."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from rooftile.ir.types import UNSIGNED, DType, f32, f64

Values = np.ndarray[Any, Any]


def cast(x: Values, to: DType) -> Values:
    """Ints wrap; floats saturate to ints, with NaN to 0; all else rounds to nearest even.

    A narrow float is reached by way of f32, but for f64 to f16, which rounds once as NumPy does.
    """
    if x.dtype.kind not in "biu" and x.dtype.itemsize < 4:
        x = x.astype(f32)
    if x.dtype.kind == "f" and to.is_int:
        least, greatest = to.bounds
        wide = np.nan_to_num(x.astype(f64), nan=0.0)
        above = wide >= float(greatest + 1)
        inside = np.where(above, 0, np.maximum(wide, float(least))).astype(to)
        return np.where(above, to.dtype.type(greatest), inside)
    if to.is_narrow_float and not (x.dtype == f64.dtype and to.dtype == np.float16):
        x = x.astype(f32)
    return x.astype(to)


def _unsigned(x: Values) -> Values:
    return x.view(UNSIGNED[8 * x.itemsize].dtype)


def popcount(x: Values) -> Values:
    return np.asarray(np.bitwise_count(_unsigned(x))).astype(x.dtype)


def clz(x: Values) -> Values:
    smeared = _unsigned(x)
    for shift in (1, 2, 4, 8, 16, 32):
        smeared = smeared | (smeared >> shift)
    return np.asarray(8 * x.itemsize - np.bitwise_count(smeared)).astype(x.dtype)


def mul_hi(a: Values, b: Values) -> Values:
    wide = object if a.itemsize == 8 else np.dtype(f"{a.dtype.kind}8")
    return np.asarray((a.astype(wide) * b.astype(wide)) >> (8 * a.itemsize)).astype(a.dtype)


def add_fits(a: Values, b: Values) -> Values:
    return np.asarray((a ^ (a + b)) & (b ^ (a + b)) >= 0)


def sub_fits(a: Values, b: Values) -> Values:
    return np.asarray((a ^ (a - b)) & (a ^ b) >= 0)


def mul_fits(a: Values, b: Values) -> Values:
    """A product that wrapped is off by far more than the same product in floats is."""
    return np.asarray(abs(a.astype(f64) * b - a * b) < 2.0 ** (8 * a.itemsize - 1))


def shl_fits(a: Values, b: Values) -> Values:
    return np.asarray(a << b >> b == a)


def dot2(a: Values, b: Values) -> Values:
    half = 4 * a.itemsize
    return np.asarray((a << half >> half) * (b << half >> half) + (a >> half) * (b >> half))


def dot4(a_byte: str, b_byte: str) -> Callable[[Values, Values, Values], Values]:
    def meaning(a: Values, b: Values, c: Values) -> Values:
        for shift in (0, 8, 16, 24):
            c = c + (a >> shift).astype(a_byte).astype(c.dtype) * (b >> shift).astype(b_byte)
        return np.asarray(c)

    return meaning


def div_trunc(a: Values, b: Values) -> Values:
    return np.asarray((a - np.fmod(a, b)) // b)


def fma(a: Values, b: Values, c: Values) -> Values:
    """`a * b + c` with one rounding."""
    if a.dtype == f64.dtype:
        return _fma_in_parts(*np.broadcast_arrays(a, b, c))
    return _sum_to_odd(a.astype(f64) * b, c.astype(f64)).astype(f32)  # the product is exact


def _exact_sum(a: Values, b: Values) -> tuple[Values, Values]:
    """The rounded sum, and what it lacks."""
    total = np.asarray(a + b)
    late = total - a
    return total, (a - (total - late)) + (b - late)


def _sum_to_odd(a: Values, b: Values) -> Values:
    """An inexact sum gets an odd last bit, so that a later rounding cannot land on a false tie."""
    total, error = _exact_sum(a, b)
    nudge = (error != 0) & np.isfinite(total) & (total.view(np.int64) & 1 == 0)
    return np.where(nudge, np.nextafter(total, np.copysign(np.inf, error)), total)


def _halves(x: Values) -> tuple[Values, Values]:
    scaled = x * (2.0**27 + 1)
    high = scaled - (scaled - x)
    return high, x - high


def _fma_in_parts(a: Values, b: Values, c: Values) -> Values:
    (a_high, a_low), (b_high, b_low), product = _halves(a), _halves(b), a * b
    lost = a_high * b_high - product + a_high * b_low + a_low * b_high + a_low * b_low
    total, error = _exact_sum(product, c)
    rest = _sum_to_odd(error, lost)
    result = np.where(rest == 0, total, total + rest)
    # Near either end of the range, the parts would overflow or underflow.
    extreme = np.any([~(abs(x) < 2.0**400) | (abs(x) < 2.0**-400) & (x != 0) for x in (a, b, c)], 0)
    result[extreme] = np.frompyfunc(_fma64, 3, 1)(a[extreme], b[extreme], c[extreme])
    return result


def _fma64(a: float, b: float, c: float) -> float:
    if not (math.isfinite(a) and math.isfinite(b)) or a == 0 or b == 0:
        return a * b + c
    if not math.isfinite(c):
        return c
    (an, ad), (bn, bd), (cn, cd) = (v.as_integer_ratio() for v in (a, b, c))
    numerator = an * bn * cd + cn * ad * bd
    try:
        return numerator / (ad * bd * cd)  # Python rounds a quotient of ints once
    except OverflowError:
        return math.inf if numerator > 0 else -math.inf


def _each(function: Callable[[float], float], x: Values) -> Values:
    return np.asarray(np.frompyfunc(function, 1, 1)(x), f64.dtype).astype(x.dtype)


def erf(x: Values) -> Values:
    return _each(math.erf, x)


def erfc(x: Values) -> Values:
    return _each(math.erfc, x)


def _lgamma(x: float) -> float:
    try:
        return math.lgamma(x)
    except (OverflowError, ValueError):  # too large, or a pole
        return math.inf


def lgamma(x: Values) -> Values:
    return _each(_lgamma, x)


def rsqrt(x: Values) -> Values:
    return np.asarray(1 / np.sqrt(x))


def in_range(index: Values, extent: Values) -> Values:
    return np.asarray((index >= 0) & (index < extent))
