"""In a kernel: measures a row, for a norm and for its gradient."""

from __future__ import annotations

import math
from typing import Any

import rooftile as rt
from rooftile import tile
from rooftile.ops._exponents import (
    clamped,
    exponent_of,
    greatest_exponent,
    least_normal,
    power_of_two,
    scaled,
    split,
)
from rooftile.ops._rows.passes import Rows, Term
from rooftile.ops._tiling import any_of, load, load_first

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


def _add_pairs(a: Any, b: Any) -> Any:
    return a[0] + b[0], a[1] + b[1]


def _moments(rows: Rows, values: Term, length: Any, pivot: Any) -> tuple[Any, ...]:
    """The mean and its rest, the variance, and what that lost by cancelling.

    The first sum is of distances from `pivot`. With None, the mean is taken to be 0.
    """
    if pivot is None:
        return rows.full(0), rows.full(0), rows.total(values, values) / length, rows.full(0)
    rough = rows.total(lambda step: values(step) - pivot) / length + pivot

    def sums(step: Any) -> Any:
        distances = values(step) - rough
        return tile.reduce(_add_pairs, (distances, distances * distances), "n", (0, 0))

    # The first sum rounds. In a nearly constant row that error would be all there is to scale up.
    error, squares = [total / length for total in rows.totals(sums, 2)]
    mean, variance = rough + error, rt.maximum(rt.fma(-error, error, squares), 0)
    return mean, error - (mean - rough), variance, error * error


def _rescaled(rows: Rows, x: Any, eps: Eps, centred: bool) -> Normaliser:
    """With the row's greatest magnitude brought near 1, so that no square leaves the range."""
    dtype = rows.dtype
    largest = rows.greatest(lambda step: abs(load(x, step)))
    power = clamped(-exponent_of(largest), greatest_exponent(dtype))
    factor = power_of_two(power, dtype)
    pivot = load_first(x, rows.cube) * factor if centred else None
    mean, rest, variance, _ = _moments(rows, lambda s: load(x, s) * factor, x.shape[-1], pivot)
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
def measure(rows: Rows, x: Any, values: Term, eps: Eps, centred: bool) -> Normaliser:
    """`values` are those of `x`."""
    dtype = rows.dtype
    mean, rest, variance, cancelled = _moments(rows, values, x.shape[-1], 0 if centred else None)
    square = variance + (scaled(dtype(eps[0]), rt.i32(eps[1])) if type(eps) is tuple else eps)
    scale = 1 / rt.sqrt(square)
    row = Normaliser(centred, rows.full(1), mean, rest, scale, scale)
    # Above this, the squares that underflowed are lost in the rounding.
    floor = least_normal(dtype) * 2.0**dtype.bits
    sound = (floor < square) & (square < math.inf)
    if any_of(~(sound & (cancelled < square) if centred else sound)):
        row = _rescaled(rows, x, eps, centred)
    return row
