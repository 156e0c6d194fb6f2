"""The circular functions."""

from __future__ import annotations

import math

from rooftile.ir.passes.math import coefficients
from rooftile.ir.passes.math.formula import Term, mad, nearest_integer, polynomial, rarely, where

# By size and by whether `fma` is fused: up to where a few pieces of π/2 reduce an angle.
_MODERATE = {(32, True): 2.0**17, (32, False): 2.0**10, (64, True): 2.0**40, (64, False): 2.0**20}


def sin(x: Term) -> Term:
    return _flip(_sine(*_reduce(abs(x))), x.bits)


def cos(x: Term) -> Term:
    r, quadrant = _reduce(abs(x))
    return _sine(r, quadrant + 1)


def tan(x: Term) -> Term:
    r, quadrant = _reduce(abs(x))
    sine, cosine = near_zero(r)
    even = (quadrant & 1).eq(0)
    return _flip(where(even, sine, cosine) / where(even, cosine, -sine), x.bits)


def atan2(y: Term, x: Term) -> Term:
    across, up = abs(x), abs(y)
    steep = up > across
    t = where(steep, across, up) / where(steep, up, across)
    t = where(up.eq(across), where(up.eq(0), up, 1), t)  # 0 / 0 and inf / inf
    z = t * t
    angle = mad(t * z, polynomial(z, coefficients.ATAN[x.size]), t)
    angle = where(steep, math.pi / 2 - angle, angle)
    return where(x.signed < 0, math.pi - angle, angle).copysign(y)


def _flip(x: Term, sign: Term) -> Term:
    """x, negated where the top bit of `sign` is set."""
    return x.with_bits(x.bits ^ (sign & x.layout.sign_mask))


def near_zero(r: Term) -> tuple[Term, Term]:
    z = r * r
    sine = mad(r * z, polynomial(z, coefficients.SIN[r.size]), r)
    return sine, polynomial(z, (1, *coefficients.COS[r.size]))


def _sine(r: Term, quadrant: Term) -> Term:
    return _flip(where((quadrant & 1).eq(0), *near_zero(r)), quadrant << (r.size - 2))


def _reduce(a: Term) -> list[Term]:
    """r within about π/4 of 0, and an int q, such that a >= 0 is r + qπ/2, modulo 2π."""
    n, quadrant = nearest_integer(a, 2 / math.pi)
    r = a
    for piece in (coefficients.HALF_PI if a.fused else coefficients.SHORT_HALF_PI)[a.size]:
        r = mad(n, -piece, r)
    if a.fast_math:
        return [r, quadrant]
    return rarely(a > _MODERATE[a.size, a.fused], lambda: _reduce_huge(a), [r, quadrant])


def _reduce_huge(a: Term) -> list[Term]:
    """Payne and Hanek's reduction: a * 2/π modulo 4, in fixed point, three words long."""
    layout, size = a.layout, a.size
    mantissa = (a.bits & layout.mantissa_mask) | (1 << layout.mantissa)
    first, second, third = _window(a)
    carried = mantissa.apply("mul_hi", third)
    low, middle = mantissa * third, mantissa * second + carried
    high = mantissa * first + mantissa.apply("mul_hi", second)
    high = where(middle < carried, high + 1, high)

    # Past the two bits of the quadrant, a fraction of a half or more counts back from the next.
    quadrant = (high + (1 << (size - 3))) >> (size - 2)
    two = high.like(2)
    fraction, rest = _shift_in(high, middle, two), _shift_in(middle, low, two)
    backwards = fraction.signed < 0
    top, rest = where(backwards, ~fraction, fraction), where(backwards, ~rest, rest)

    # No float is so near a multiple of π/2 that `top` is 0. Times π/2 in ints, r rounds only once.
    zeros = (top | 1).apply("clz")
    digits = _shift_in(top, rest, zeros).apply("mul_hi", _words(coefficients.QUARTER_PI, size)[0])
    scale = a.with_bits((layout.bias + 2 - size - zeros) << layout.mantissa)
    r = _flip((digits >> 1).signed.cast(a.op.dtype) * scale, fraction)
    return [where(a < math.inf, r, math.nan), quadrant]


def _window(a: Term) -> list[Term]:
    """Three words of 2/π, from its first bit whose product with `a` is no multiple of 4."""
    layout, size = a.layout, a.size
    offset = size - 2 - layout.bias - layout.mantissa  # a word of zeros leads the table
    skipped = (a.bits >> layout.mantissa) + offset % (1 << size)
    last = (2 * layout.bias + 1 + offset) // size
    table = [0, *_words(coefficients.TWO_OVER_PI, size)]
    words = [skipped.like(word) for word in table[: last + 4]]
    for bit in reversed(range(last.bit_length())):  # a barrel shifter, by whole words
        step = 1 << bit
        stays = (skipped & (step * size)).eq(0)
        moved = [where(stays, *pair) for pair in zip(words[: step + 3], words[step:], strict=False)]
        words = moved + words[len(moved) : step + 3]
    return [_shift_in(words[i], words[i + 1], skipped & (size - 1)) for i in range(3)]


def _words(digits: str, size: int) -> list[int]:
    return [int(digits[i : i + size // 4], 16) for i in range(0, len(digits), size // 4)]


def _shift_in(high: Term, low: Term, count: Term) -> Term:
    """The high word of two, after a left shift by less than a word."""
    return (high << count) | (low >> 1 >> (high.size - 1 - count))
