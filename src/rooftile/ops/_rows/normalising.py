"""In a kernel: measures a row, for a norm and for its gradient."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from typing import Any

from rooftile.language import api as rt
from rooftile.ops._arguments import computed_in
from rooftile.ops._lines.exponents import (
    any_of,
    clamped,
    exponent_of,
    greatest_exponent,
    least_normal,
    power_of_two,
    scaled,
    split,
)
from rooftile.ops._lines.walk import Product, State, Walk

Eps = float | tuple[float, int]


def eps_argument(eps: float) -> Eps:
    """`eps`, or where f32 does not hold it, its fraction and its exponent."""
    return eps if 1e-37 < eps < 1e38 or not eps else math.frexp(eps)


@rt.struct
class Normaliser:
    """`mean`, `rest` and `scale` are those of the row times `factor`, a power of two."""

    centred: rt.Const[bool]
    factor: Any
    mean: Any
    rest: Any  # what the rounding of the mean left out
    scale: Any
    slope: Any  # 1 / sqrt(var + eps), of the row itself

    def of(self, values: Any) -> Any:
        if not self.centred:
            return values * self.factor * self.scale
        distances = rt.fma(values, self.factor, -self.mean)
        return rt.fma(distances, self.scale, -self.rest * self.scale)


def _moments(unit: Walk, values: Callable[..., Any], zero: Any, length: Any, pivot: Any) -> State:
    """The mean and its rest, the variance, and what that lost by cancelling.

    The first sum is of distances from `pivot`. With None, the mean is taken to be 0.
    """

    def averages(*terms: Any) -> list[Any]:
        return [total / length for total in unit.totals(terms, operator.add, zero, rounds=True)]

    if pivot is None:
        (squares,) = averages(lambda *at: Product(*[values(*at)] * 2))
        nothing = unit.for_each_line(zero)
        return nothing, nothing, squares, nothing
    rough = averages(lambda *at: values(*at) - pivot)[0] + pivot
    # The first sum rounds. In a nearly constant row that error would be all there is to scale up.
    error, squares = averages(
        lambda *at: values(*at) - rough, lambda *at: Product(*[values(*at) - rough] * 2)
    )
    mean, variance = rough + error, rt.maximum(rt.fma(-error, error, squares), 0)
    return mean, error - (mean - rough), variance, error * error


def _rescaled(unit: Walk, x: Any, eps: Eps, centred: bool) -> Normaliser:
    """With the row's greatest magnitude brought near 1, so that no square leaves the range."""
    dtype = computed_in(x.dtype)

    def values(at: Any, mask: Any) -> Any:
        return dtype(unit.load(x, at, mask))

    ends = [values, lambda *at: -values(*at)]
    highest, deepest = unit.totals(ends, rt.maximum, dtype(-math.inf), rounds=False)
    power = clamped(-exponent_of(rt.maximum(highest, deepest)), greatest_exponent(dtype))
    factor = power_of_two(power, dtype)
    pivot = highest * factor if centred else None
    mean, rest, variance, _ = _moments(
        unit, lambda *at: values(*at) * factor, dtype(0), x.shape[-1], pivot
    )
    # eps grows with the factor's square, and may overflow. Then it and the variance shrink alike.
    fraction, own = (dtype(eps[0]), rt.i32(eps[1])) if type(eps) is tuple else split(dtype(eps))
    exponent = own + 2 * power
    excess = rt.where(fraction > 0, rt.maximum(exponent >> 1, 0), 0)
    square = scaled(variance, -2 * excess) + scaled(fraction, exponent - 2 * excess)
    square = rt.where(fraction > 0, rt.maximum(square, least_normal(dtype)), square)
    scale = scaled(1 / rt.sqrt(square), -excess)
    flat = scaled(1 / rt.sqrt(fraction * (1 + dtype(own & 1))), -(own >> 1))
    slope = rt.where(variance == 0, flat, scaled(1 / rt.sqrt(square), power - excess))
    return Normaliser(centred, factor, mean, rest, scale, slope)


@rt.function
def measure(unit: Walk, x: Any, eps: Eps, centred: bool) -> Normaliser:
    """Every unit of the cube must call it."""
    dtype = computed_in(x.dtype)

    def values(at: Any, mask: Any) -> Any:
        return dtype(unit.load(x, at, mask))

    pivot = 0 if centred else None
    mean, rest, variance, cancelled = _moments(unit, values, dtype(0), x.shape[-1], pivot)
    square = variance + (scaled(dtype(eps[0]), rt.i32(eps[1])) if type(eps) is tuple else eps)
    scale = 1 / rt.sqrt(square)
    row = Normaliser(centred, unit.for_each_line(dtype(1)), mean, rest, scale, scale)
    # Above this, the squares that underflowed are lost in the rounding.
    floor = least_normal(dtype) * 2.0**dtype.bits
    sound = (floor < square) & (square < math.inf)
    if any_of(~(sound & (cancelled < square) if centred else sound)):
        row = _rescaled(unit.by_plane().narrowed(), x, eps, centred)
    if unit.spread.team > rt.plane_dim():
        rt.sync_cube()  # other planes may still be reading what this one is about to overwrite
    return row
