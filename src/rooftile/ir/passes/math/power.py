"""Powers. x**y is 2**(y log2 x), with the exponent carried as a sum of two floats."""

from __future__ import annotations

import math

from rooftile.ir.passes.math import coefficients
from rooftile.ir.passes.math.exponential import scaled, split_exponent
from rooftile.ir.passes.math.formula import Term, clamp, halves, mad, polynomial, where
from rooftile.ir.passes.math.logarithm import decompose

Pair = tuple[Term, Term]  # a float, and a small correction to add to it


def rsqrt(x: Term) -> Term:
    return 1 / x.apply("sqrt")


def power(x: Term, y: Term) -> Term:
    if (simple := _simple_power(x, y.op.constant)) is not None:
        return simple
    m, e = decompose(abs(x))
    result = _exp2_of_product(y, _long_log2(m, e))
    limit = e * y  # where x is 0, infinite or NaN
    result = where(abs(e) < math.inf, result, where(limit < 0, 0, limit))
    if x.fast_math:
        result = where(x.eq(0), where(y < 0, math.inf, x.like(0)), result)
    whole, half = y.apply("rint").eq(y), y * 0.5
    result = where(whole & half.apply("rint").ne(half), result.copysign(x), result)
    result = where((x < 0) & (x > -math.inf) & ~whole, math.nan, result)
    return where(y.eq(0) | x.eq(1), 1, result)


def _simple_power(x: Term, y: float | None) -> Term | None:
    match y:
        case 1:
            return x
        case 2:
            return x * x
        case 3:
            return x * x * x
        case -1:
            return 1 / x
        case 0.5 | 1.5 | -0.5 | -1.5:
            if not x.fast_math:  # unlike sqrt, pow takes -0 and -inf as positive
                x = where(x.eq(-math.inf), math.inf, x + 0.0)
            if y > 0:
                return x.apply("sqrt") if y == 0.5 else x.apply("sqrt") * x
            return rsqrt(x) if y == -0.5 else rsqrt(x) / x
    return None


def _product(x: Term, y: Term) -> Pair:
    """x * y. The leading term is no inexact `mul`, which fast math might fuse into a later add."""
    if x.fused:
        high = mad(x, y, 0)
        return high, mad(x, y, -high)
    (x_high, x_low), (y_high, y_low) = halves(x), halves(y)
    return x_high * y_high, x_high * y_low + x_low * y


def _sum(larger: Term, smaller: Term) -> Pair:
    high = larger + smaller
    return high, smaller - (high - larger)


def _times(x: Pair, y: Pair) -> Pair:
    high, low = _product(x[0], y[0])
    return high, mad(x[0], y[1], mad(x[1], y[0], low))


def _long_log2(m: Term, e: Term) -> Pair:
    """e + log2 m, as e + 2 / (3 ln 2) * s * (3 + s² + s⁴ P(s²)) with s = (m - 1) / (m + 1)."""
    f = m - 1
    divisor, divisor_low = _sum(f.like(2), f)
    s = f / divisor
    back, back_low = _product(s, divisor)
    s_low = mad(-s, divisor_low, f - back - back_low) / divisor
    square, square_low = _product(s, s)
    z = s * s
    tail = mad(z * z, polynomial(z, coefficients.LONG_LOG[m.size]), mad(s + s, s_low, square_low))
    series, series_low = _sum(m.like(3), square)
    scale, scale_low = map(m.like, coefficients.LONG_LOG_SCALE[m.size])
    fraction = _times(_times((s, s_low), (series, series_low + tail)), (scale, scale_low))
    high, low = _sum(e, fraction[0])
    return high, low + fraction[1]


def _exp2_of_product(y: Term, logarithm: Pair) -> Term:
    saturating = 2.0 ** (y.layout.mantissa + 16)  # takes even the floats next to 1 out of range
    y = clamp(y, -saturating, saturating)
    high, low = _product(y, logarithm[0])
    low = mad(y, logarithm[1], low)
    _, n, exponent = split_exponent(high + low, 1)
    return scaled(clamp(high - n + low, -1, 1), coefficients.EXP2, exponent)
