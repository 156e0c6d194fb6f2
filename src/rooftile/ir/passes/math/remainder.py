"""Exact remainders, and NumPy's floored division."""

from __future__ import annotations

import math

from rooftile.ir.passes.math.formula import Term, at_least, halves, mad, repeat, where


def fmod(x: Term, y: Term) -> Term:
    """Long division, with digits as large as keep each step exact. Most quotients are one digit."""
    divisor = abs(y)
    radix = 2.0 ** (x.layout.mantissa - 2 if x.fused else x.layout.mantissa // 2 - 1)

    def step(rest: Term, multiple: Term) -> tuple[Term, Term]:
        """Scale the divisor up until the quotient is a digit; then take digits on the way down."""
        fits = rest < multiple * (2 * radix)
        digit = at_least((rest / multiple).apply("trunc"), 1)  # progress, even if `div` is inexact
        less = rest
        for piece in (multiple,) if x.fused else halves(multiple):
            less = mad(-digit, piece, less)
        less = where(less < 0, less + multiple, less)  # the quotient was rounded up to an integer
        following = where(fits, at_least(multiple * (1 / radix), divisor), multiple * radix)
        return where(fits & (rest >= multiple), less, rest), following

    start = where((abs(x) < math.inf) & (divisor > 0), abs(x), math.nan)
    rest, _ = repeat(step, lambda rest, _: rest >= divisor, step(start, divisor))
    return rest.copysign(x)


def _overshoots(y: Term, remainder: Term) -> Term:
    """Whether the truncated quotient is above the floored one."""
    return remainder.ne(0) & ((y < 0) ^ (remainder < 0))


def mod(x: Term, y: Term, remainder: Term) -> Term:
    return where(_overshoots(y, remainder), remainder + y, remainder).copysign(y)


def floordiv(x: Term, y: Term, remainder: Term) -> Term:
    nearly = (x - remainder) / y
    nearly = where(_overshoots(y, remainder), nearly - 1, nearly)
    whole = nearly.apply("floor")
    whole = where(nearly - whole > 0.5, whole + 1, whole)
    quotient = x / y
    return where(y.eq(0), quotient, whole.copysign(quotient))
