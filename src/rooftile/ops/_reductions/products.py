"""Products of floats, as a fraction and an int exponent, so that no order of factors overflows."""

from __future__ import annotations

import operator
from typing import Any

import rooftile as rt
from rooftile import tile
from rooftile.ops._exponents import clamped, is_finite, layout, scaled, split
from rooftile.ops._reductions.kernel import ReducedPart
from rooftile.ops._tiling import any_of
from rooftile.tile import Tile


def _times(a: Any, b: Any) -> tuple[Any, Any]:
    """The fraction is in [2, 4), or else not finite, once a product has left the normal range."""
    product = a[0] * b[0]
    whole, digits, bias = layout(product.dtype)
    field = whole((2 * bias + 1) << digits)
    inverse = ~rt.bitcast(product, whole) & field
    exponent = a[1] + b[1] + bias - rt.i32(inverse >> digits)
    return product * rt.bitcast(inverse, product.dtype), exponent


def _product(fractions: Tile, exponents: Tile) -> Any:
    return tile.reduce(_times, (fractions, exponents), "n", (1, 0), partial=True)


def _add_exponents(a: Any, b: Any) -> Any:
    """Stops short of wrapping, which would turn an overflow into an underflow."""
    return clamped(a + b, 1 << (a.dtype.bits - 3))


def _is_usual(v: Any) -> Any:
    return (v != 0) & is_finite(v)


@rt.function
def multiply(part: ReducedPart, wide: Any) -> tuple[Tile, Tile]:
    """A later pass multiplies the fractions in the same way, and adds their exponents."""
    fraction, exponent = _product(part.load(), tile.full(0, rt.i32, **part.cube.shape("m", "n")))
    if any_of(~is_finite(fraction)):
        # A zero is the usual reason to be here, and it settles the product at little cost.
        values = part.load()
        signs = rt.where(_is_usual(values), rt.copysign(1, values), values)
        fraction = signs.reduce(operator.mul, "n", 1, partial=True)
        if any_of(abs(fraction) == 1):
            size, exponent = _product(*split(abs(part.load())))
            fraction = rt.where(abs(fraction) == 1, fraction * size, fraction)
    exponent = exponent.astype(wide)
    if not part.first_pass:
        earlier = part.read(part.sides)
        exponent += earlier.reduce(_add_exponents, "n", 0, partial=True)
    return fraction, exponent


def finish(fraction: Any, exponent: Any, centre: Any, count: Any) -> Any:
    return scaled(fraction, exponent)
