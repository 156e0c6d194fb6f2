"""The complementary error function, and the logarithm of the gamma function."""

from __future__ import annotations

import math

from rooftile.ir.passes.math import coefficients
from rooftile.ir.passes.math.exponential import exp
from rooftile.ir.passes.math.formula import Term, at_most, halves, mad, polynomial, rarely, where
from rooftile.ir.passes.math.logarithm import log
from rooftile.ir.passes.math.trigonometry import near_zero

_STIRLING_FROM = 7.5


def erfc(x: Term) -> Term:
    """Shepherd and Laframboise's form: (1 + 2a) exp(a²) erfc(a) is nearly 1 for every a >= 0."""
    a = at_most(abs(x), 28)
    scaled = polynomial((a - 3) / (a + 3), coefficients.ERFC[x.size])
    square = a * a
    lost = _lost_by_square(a, square)  # exp would magnify it by a²
    tail = exp(-square) * ((mad(-lost, scaled + 1, scaled) + 1) / mad(a, 2, 1))
    return where(x < 0, 2 - tail, tail)


def _lost_by_square(a: Term, square: Term) -> Term:
    if a.fused:
        return mad(a, a, -square)
    high, low = halves(a)
    return (high * high - square) + (high + a) * low


def lgamma(x: Term) -> Term:
    a = abs(x)
    positive = _lgamma_of_positive(a)

    def reflected() -> list[Term]:
        """Γ(-a) Γ(a) = -π / (a sin πa)."""
        apart = abs(a - a.apply("rint"))
        sine, cosine = near_zero(where(apart > 0.25, 0.5 - apart, apart) * math.pi)
        value = -log(where(apart > 0.25, cosine, sine) * (a / math.pi)) - positive
        is_tiny = a < 2.0 ** -(x.layout.mantissa + 2)  # then a² may underflow, and is not needed
        return [where(is_tiny, positive, where(apart > 0, value, math.inf))]

    return rarely(x < 0, reflected, [positive])[0]


def _lgamma_of_positive(a: Term) -> Term:
    """Polynomials about the zeros at 1 and 2, the recurrence up to 7.5, and Stirling's series."""
    whole = at_most(a, _STIRLING_FROM).apply("rint")
    t = at_most(a, _STIRLING_FROM) - whole
    at_one = mad(t, t, -t) * polynomial(t, coefficients.LGAMMA_ONE[a.size])
    at_two = t * polynomial(t, coefficients.LGAMMA_TWO[a.size])
    product = where(whole.eq(0), a, 1)
    for k in range(2, int(_STIRLING_FROM)):
        product = where(whole > k, product * (t + k), product)
    large = a >= _STIRLING_FROM
    logarithm = log(where(large, a, product))
    small = where(whole < 2, at_one - logarithm, at_two + logarithm)
    r = 1 / a
    rest = mad(r, polynomial(r * r, coefficients.STIRLING[a.size]), (math.log(math.tau) - 1) / 2)
    value = where(large, mad(a - 0.5, logarithm - 1, rest), small)
    return where(a.eq(1), 0, value)  # and not -0.0
