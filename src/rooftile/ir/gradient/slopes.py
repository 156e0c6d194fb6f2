"""The derivative of each element-wise op."""

from __future__ import annotations

import math
from collections.abc import Callable

from rooftile.ir.passes.math.formula import Term, polynomial, where

_LN2 = math.log(2)
# Of the asymptotic series of digamma, in 1 / x²: B(2k) / 2k.
_SERIES = (1 / 12, -1 / 120, 1 / 252, -1 / 240, 1 / 132, -691 / 32760, 1 / 12)


class Primals:
    """An op's operands `a` and `b`, and its result `r`. Each is made only if it is asked for."""

    def __init__(self, value: Callable[[int], Term]) -> None:
        self._value = value

    @property
    def a(self) -> Term:
        return self._value(0)

    @property
    def b(self) -> Term:
        return self._value(1)

    @property
    def r(self) -> Term:
        return self._value(-1)


def _sign(x: Term) -> Term:
    return where(x.eq(0), 0, x.like(1).copysign(x))


def _share(g: Term, tie: Term) -> Term:
    return where(tie, g * 0.5, g)


def _bell(x: Term) -> Term:
    return (-(x * x)).apply("exp") * (2 / math.sqrt(math.pi))


def _digamma(x: Term) -> Term:
    """The recurrence up to where the series is exact, and the reflection for a negative x."""
    positive, steps = where(x < 0, 1 - x, x), 10 if x.size == 64 else 4
    inverse = 1 / (positive + steps)
    square = inverse * inverse
    value = (positive + steps).apply("log") - inverse * 0.5 - square * polynomial(square, _SERIES)
    for k in reversed(range(steps)):
        value = value - 1 / (positive + k)
    turn = ((x - x.apply("rint")) * math.pi).apply("tan")
    return where(x < 0, value - math.pi / turn, value)


def _over_square(top: Term, v: Primals) -> Term:
    """top / (a² + b²), which overflows only where that quotient does."""
    size = abs(v.a).apply("max", abs(v.b))
    a, b = v.a / size, v.b / size
    return top / size / (a * a + b * b) / size


def _quotient(v: Primals) -> Term:
    return ((v.a - v.r) / v.b).apply("rint")


def _tanh(g: Term, v: Primals) -> Term:
    """Not 1 - r², which has no digits left once r is near 1."""
    small = (abs(v.a) * -2).apply("exp")
    return g * (small * 4 / ((1 + small) * (1 + small)))


Slope = Callable[[Term, Primals], Term]  # from the result's gradient, an operand's

# For each operand, in order. Those that are left out have a derivative of 0.
SLOPES: dict[str, tuple[Slope, ...]] = {
    "add": (lambda g, v: g, lambda g, v: g),
    "sub": (lambda g, v: g, lambda g, v: -g),
    "mul": (lambda g, v: g * v.b, lambda g, v: g * v.a),
    "div": (lambda g, v: g / v.b, lambda g, v: -(g / v.b * v.r)),
    "fma": (lambda g, v: g * v.b, lambda g, v: g * v.a, lambda g, v: g),
    "neg": (lambda g, v: -g,),
    "abs": (lambda g, v: g * _sign(v.a),),
    "copysign": (lambda g, v: g * _sign(v.a) * g.like(1).copysign(v.b),),
    "min": (lambda g, v: _share(g, v.a.eq(v.b)),) * 2,
    "max": (lambda g, v: _share(g, v.a.eq(v.b)),) * 2,
    "mod": (lambda g, v: g, lambda g, v: -(g * _quotient(v))),
    "fmod": (lambda g, v: g, lambda g, v: -(g * _quotient(v))),
    "sqrt": (lambda g, v: g * 0.5 / v.r,),
    "rsqrt": (lambda g, v: g * -0.5 * v.r * v.r * v.r,),
    "exp": (lambda g, v: g * v.r,),
    "exp2": (lambda g, v: g * _LN2 * v.r,),
    "expm1": (lambda g, v: g * v.a.apply("exp"),),
    "log": (lambda g, v: g / v.a,),
    "log2": (lambda g, v: g * (1 / _LN2) / v.a,),
    "log1p": (lambda g, v: g / (v.a + 1),),
    "sin": (lambda g, v: g * v.a.apply("cos"),),
    "cos": (lambda g, v: -(g * v.a.apply("sin")),),
    "tan": (lambda g, v: g * (1 + v.r * v.r),),
    "tanh": (_tanh,),
    "erf": (lambda g, v: g * _bell(v.a),),
    "erfc": (lambda g, v: -(g * _bell(v.a)),),
    "lgamma": (lambda g, v: g * _digamma(v.a),),
    "atan2": (lambda g, v: g * _over_square(v.b, v), lambda g, v: -(g * _over_square(v.a, v))),
    "pow": (
        lambda g, v: g * where(v.b.eq(0), 0, v.b * v.a.apply("pow", v.b - 1)),
        lambda g, v: g * where(v.a.eq(0) & (v.b >= 0), 0, v.r * v.a.apply("log")),
    ),
    **dict.fromkeys(("floor", "ceil", "trunc", "rint", "floordiv"), ()),
}
