"""The logarithms. For x = m * 2**e and s = (m - 1) / (m + 1), log x = e ln 2 + 2 atanh(s)."""

from __future__ import annotations

import math

from rooftile.ir.passes.math import coefficients
from rooftile.ir.passes.math.formula import Term, mad, polynomial, rarely, where


def log(x: Term) -> Term:
    m, e = decompose(x)
    return mad(e, math.log(2), _log_near_one(m - 1))


def log2(x: Term) -> Term:
    m, e = decompose(x)
    return mad(_log_near_one(m - 1), 1 / math.log(2), e)


def log1p(x: Term) -> Term:
    m, e = decompose(x + 1)
    return mad(e, math.log(2), _log_near_one(where(e.eq(0), x, m - 1))).copysign(x)


def _log_near_one(f: Term) -> Term:
    """log(1 + f). As 2s = f - sf, the exact f leads, and the quotient's error hardly counts."""
    s = f / (f + 2)
    z = s * s
    return mad(s, mad(z, polynomial(z, coefficients.LOG[f.size]), -f), f)


def decompose(x: Term) -> list[Term]:
    """m in [√½, √2) and e, with x = m * 2**e. Where log x is not finite, e is that logarithm."""
    layout = x.layout
    usual = _decompose_normal(x)
    if x.fast_math:
        return usual

    def unusual() -> list[Term]:
        m, e = _decompose_normal(x * 2.0**layout.mantissa)
        limit = where(x.eq(0), -math.inf, where(x < 0, math.nan, x))
        return [m, where((x > 0) & (x < 1), e - layout.mantissa, limit)]

    # The sum takes the positive normal floats, and only those, to the least signed ints.
    least_normal = 1 << layout.mantissa
    rank = (x.bits + (layout.sign_mask - least_normal)).signed
    return rarely(rank >= layout.exponent_mask - least_normal - layout.sign_mask, unusual, usual)


def _decompose_normal(x: Term) -> list[Term]:
    layout = x.layout
    start = x.like(math.sqrt(0.5)).bits
    above = x.bits - start
    m = x.with_bits((above & layout.mantissa_mask) + start)
    if x.size == 32:
        return [m, (above.signed >> layout.mantissa).cast(x.op.dtype)]
    # AVX2 has neither that shift nor that cast in 64 bits: put the exponent into a mantissa.
    shifter = 2.0**layout.mantissa
    biased = (above + x.like(1).bits) >> layout.mantissa
    return [m, x.with_bits(biased | x.like(shifter).bits) - (shifter + layout.bias)]
