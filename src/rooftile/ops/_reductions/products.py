"""Products of floats, as a fraction and an int exponent, so that no order of factors overflows."""

from __future__ import annotations

import math
import operator
from dataclasses import replace
from functools import reduce
from typing import Any

from rooftile.language import api as rt
from rooftile.language.core.trace import active
from rooftile.language.flow.loops import Range
from rooftile.ops._lines.exponents import (
    any_of,
    clamped,
    exponent_of,
    fraction_of,
    is_finite,
    least_normal,
    scaled,
    split,
)
from rooftile.ops._lines.walk import State, walk
from rooftile.ops._reductions.kernel import Reducer, Share

_MOST_FRACTIONS = 64  # so many, each in [1, 2), have a finite product


def _lesser(a: Any, b: Any) -> Any:
    return rt.where(a < b, a, b)


def _add_exponents(a: Any, b: Any) -> Any:
    """Stops short of wrapping, which would turn an overflow into an underflow."""
    return clamped(a + b, 1 << (a.dtype.bits - 3))


def _times(a: State, b: State) -> State:
    fraction, exponent = split(a[0] * b[0])
    return fraction, a[1] + b[1] + exponent


def _quickly(shares: list[Share]) -> tuple[State, State]:
    """Short blocks are multiplied as they are. A fraction is NaN if one left the normal range.

    The state is each line's fractions, each line's exponents, and the least running product.
    """
    unit, dtype, count = shares[0].unit, shares[0].dtype, len(shares)
    spread = unit.spread

    def normalised(state: State) -> State:
        products, normal = state[:count], state[-1] >= least_normal(dtype)
        fractions = [rt.where(normal & is_finite(v), fraction_of(v), math.nan) for v in products]
        exponents = map(operator.add, state[count:-1], map(exponent_of, products))
        return *fractions, *exponents, ones[: len(products[0])]

    def step(state: State, at: Any, mask: Any) -> State:
        factors = [unit.or_else(share.values(at, mask), mask, 1) for share in shares]
        products = list(map(operator.mul, state, factors))
        least = _lesser(state[-1], reduce(_lesser, map(abs, products)))
        state = *products, *state[count:-1], least
        return state if mask is unit.mask else normalised(state)  # the ragged end is in no block

    def join(a: State, b: State) -> State:
        fractions = map(operator.mul, a[:count], b[:count])
        return *fractions, *map(operator.add, a[count:-1], b[count:-1]), b[-1]

    def merge(a: State, b: State) -> State:
        return normalised(join(a, b))

    ones, zeros = rt.vector(dtype(1), spread.width), rt.vector(rt.i32(0), spread.width)
    state = unit.fold((*[ones] * count, *[zeros] * count, ones), step, merge, levels=1)
    if spread.streams > 1:  # nor is what the streams leave over
        state = normalised(state)
    few = spread.team * spread.width <= _MOST_FRACTIONS
    state = unit.gather((*state[:-1], ones), join if few else merge)
    return state[:count], state[count:-1]


@rt.function
def _carefully(share: Share) -> State:
    def special(at: Any, mask: Any) -> Any:
        values = share.values(at, mask)
        return rt.where((values != 0) & is_finite(values), rt.copysign(1, values), values)

    # A zero is the usual reason to be here, and it settles the product at little cost.
    fraction = share.unit.total(special, operator.mul, share.dtype(1), rounds=False)
    exponent = share.unit.for_each_line(rt.i32(0))
    if any_of(abs(fraction) == 1):
        fraction, exponent = replace(share, unit=share.unit.narrowed()).pairs(split, _times, 1)
    return fraction, exponent


@rt.function
def _products(shares: list[Share]) -> Any:
    fractions, exponents = _quickly(shares)
    wrong, mask = rt.isnan(sum(fractions[1:], fractions[0])), shares[0].unit.mask
    if any_of(wrong if mask is None else wrong & mask):
        first, count = shares[0], len(shares)
        for nth in Range(0, count, 1, unroll=1):  # one copy of this rare path is enough
            unit = first.unit
            if count > 1:
                unit = walk(first.x.shape, unit.spread, first.in_chunks, nth)
            fraction, exponent = _carefully(replace(first, unit=unit.by_plane(), sides=None))
            fractions = tuple([rt.where(nth == i, fraction, v) for i, v in enumerate(fractions)])
            exponents = tuple([rt.where(nth == i, exponent, v) for i, v in enumerate(exponents)])
    return fractions, exponents


def multiply(shares: list[Share], reducer: Reducer) -> list[State]:
    """A later pass multiplies the fractions in the same way, and adds their exponents."""
    products = list(zip(*_products(shares), strict=True))
    if shares[0].in_chunks and not shares[0].unit.spread.across:  # as large as 2**64 by now
        products = [_times(product, (1, 0)) for product in products]
    if shares[0].first_pass:
        return products
    (share,), ((fraction, exponent),) = shares, products
    wide = rt.i64 if rt.i64 in active().properties.dtypes else rt.i32

    def exponents(at: Any, mask: Any) -> Any:
        return wide(share.unit.load(share.sides, at, mask))

    return [(fraction, share.unit.total(exponents, _add_exponents, wide(0), False) + exponent)]


def finish(fraction: Any, exponent: Any, centre: Any, count: Any) -> Any:
    return scaled(fraction, exponent)
