"""The exponentials, and the functions made of them."""

from __future__ import annotations

import math

from rooftile.ir.passes.math import coefficients
from rooftile.ir.passes.math.formula import (
    Term,
    at_most,
    clamp,
    mad,
    nearest_integer,
    polynomial,
    where,
)

LN2 = math.log(2)


def exp(x: Term) -> Term:
    x, n, exponent = split_exponent(x, LN2)
    return scaled(_minus_ln2s(x, n), coefficients.EXP, exponent)


def exp2(x: Term) -> Term:
    x, n, exponent = split_exponent(x, 1)
    return scaled(x - n, coefficients.EXP2, exponent)


def split_exponent(x: Term, octave: float) -> tuple[Term, Term, Term]:
    """x, clamped to where 2**(x / octave) is 0 or inf; the nearest power n; and n for `scaled`."""
    bias = x.layout.bias
    least = 1 - bias if x.fast_math else -bias - x.layout.mantissa - 3
    x = clamp(x, least * octave, (bias + 2) * octave)
    return x, *nearest_integer(x, 1 / octave, bias - 1 if x.fast_math else 2 * bias)


def scaled(r: Term, table: coefficients.Table, exponent: Term) -> Term:
    """(1 + r P(r)) * 2**n, for an exponent from `split_exponent`."""
    terms, mantissa = (1, *table[r.size]), r.layout.mantissa
    if r.fast_math:  # one factor, 2**(n - 1), reaches the greatest floats but not the least
        return polynomial(r, [2 * term for term in terms]) * r.with_bits(exponent << mantissa)
    # Two factors of about 2**(n / 2) are both normal, and the last product rounds a denormal.
    first = (exponent << (mantissa - 1)) & r.layout.exponent_mask
    second = (exponent << mantissa) - first
    return polynomial(r, terms) * r.with_bits(first) * r.with_bits(second)


def _minus_ln2s(x: Term, n: Term) -> Term:
    for piece in coefficients.LN2[x.size]:
        x = mad(n, -piece, x)
    return x


def _half_power(x: Term, factor: float) -> tuple[Term, Term]:
    """The integer n nearest to x * factor, and 2**(n - 1), which must be a normal float."""
    n, exponent = nearest_integer(x, factor, x.layout.bias - 1)
    return n, x.with_bits(exponent << x.layout.mantissa)


def expm1(x: Term) -> Term:
    digits = x.layout.mantissa + 3
    bounded = clamp(x, -digits * LN2, (x.layout.bias + 1.25) * LN2)
    n, half = _half_power(bounded, 1 / LN2)
    r = _minus_ln2s(bounded, n)
    small = mad(r * r, polynomial(r, coefficients.EXPM1[x.size]), r)
    return where(abs(x) < 2.0**-digits, x, mad(half, small, half - 0.5) * 2)


def tanh(x: Term) -> Term:
    """With |x| = n ln(2) / 2 + r and d = r / tanh(r), the addition theorem gives

        tanh |x| = (m (d + r) + r) / (m (d + r) + d),  where m = (2**n - 1) / 2.

    That is accurate near 0 as well, so one formula serves everywhere, and it never exceeds 1.
    """
    a = at_most(abs(x), (x.layout.mantissa + 12) * LN2 / 2)
    n, half = _half_power(a, 2 / LN2)
    r = mad(n, -LN2 / 2, a)  # tanh flattens faster than this constant's error grows
    d = polynomial(r * r, (1, *coefficients.COTH[x.size]))
    m, total = half - 0.5, d + r
    return (mad(m, total, r) / mad(m, total, d)).copysign(x)


def erf(x: Term) -> Term:
    return _erf32(x) if x.size == 32 else _erf64(x)


def _erf32(x: Term) -> Term:
    """1 - 2**(a P(a)), taken as expm1 is, so that one formula is accurate near 0 and near 1."""
    a = at_most(abs(x), 4)
    slope = polynomial(a, coefficients.ERF[32])
    n, exponent = nearest_integer(a, slope, x.layout.bias)
    r, power = mad(a, slope, -n), x.with_bits(exponent << x.layout.mantissa)
    return mad(-(r * power), polynomial(r, coefficients.EXP2M1[32]), 1 - power).copysign(x)


def _erf64(x: Term) -> Term:
    a = at_most(abs(x), 6)
    near = mad(a, polynomial(a * a, coefficients.ERF_NEAR[64]), a)
    far = 1 - exp2(polynomial(a - 1, coefficients.ERF_FAR[64]))
    return where(a > 1, far, near).copysign(x)
