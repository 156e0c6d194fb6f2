"""Products of floats, as a fraction and an int exponent, so that no order of factors overflows."""

from __future__ import annotations

import operator
from dataclasses import replace
from functools import reduce
from typing import Any

from rooftile.language import api as rt
from rooftile.ops._exponents import (
    any_of,
    clamped,
    exponent_of,
    fraction_of,
    is_finite,
    least_normal,
    scaled,
    split,
)
from rooftile.ops._reduction_kernel import Reducer, Share
from rooftile.ops._walk import State

_MOST_FRACTIONS = 64  # so many, each in [1, 2), have a finite product


def _lesser(a: Any, b: Any) -> Any:
    return rt.where(a < b, a, b)


def _times(a: State, b: State) -> State:
    fraction, exponent = split(a[0] * b[0])
    return fraction, clamped(a[1] + b[1] + exponent, 1 << (a[1].dtype.bits - 3))


def _quickly(shares: list[Share]) -> tuple[State, State, Any]:
    """Fractions, exponents, and whether they are wrong. Short blocks are multiplied as they are.

    The state is each line's fractions, each line's exponents, and the least running product.
    """
    unit, dtype, count = shares[0].unit, shares[0].dtype, len(shares)
    spread = unit.spread

    def step(state: State, at: Any, mask: Any) -> State:
        factors = [unit.or_else(share.values(at, mask), mask, 1) for share in shares]
        products = list(map(operator.mul, state, factors))
        least = _lesser(state[-1], reduce(_lesser, map(abs, products)))
        return *products, *state[count:-1], least

    def join(a: State, b: State) -> State:
        fractions = map(operator.mul, a[:count], b[:count])
        exponents = map(operator.add, a[count:-1], b[count:-1])
        return *fractions, *exponents, _lesser(a[-1], b[-1])

    def normalised(state: State) -> State:
        products = state[:count]
        exponents = map(operator.add, state[count:-1], map(exponent_of, products))
        finite = reduce(operator.and_, map(is_finite, products))
        return *map(fraction_of, products), *exponents, rt.where(finite, state[-1], 0)

    def merge(a: State, b: State) -> State:
        return normalised(join(a, b))

    ones, zeros = rt.vector(dtype(1), spread.width), rt.vector(rt.i32(0), spread.width)
    start = *[ones] * count, *[zeros] * count, ones
    state = normalised(unit.fold(start, step, merge, levels=1))
    state = unit.gather(state, join if spread.team * spread.width <= _MOST_FRACTIONS else merge)
    wrong = state[-1] < least_normal(dtype)
    return state[:count], state[count:-1], any_of(wrong if unit.mask is None else wrong & unit.mask)


@rt.function
def _carefully(share: Share) -> State:
    def special(at: Any, mask: Any) -> Any:
        values = share.values(at, mask)
        return rt.where((values != 0) & is_finite(values), rt.copysign(1, values), values)

    # A zero is the usual reason to be here, and it settles the product at little cost.
    fraction = share.unit.total(special, operator.mul, share.dtype(1), rounds=False)
    exponent = share.unit.for_each_line(rt.i32(0))
    if any_of(abs(fraction) == 1):
        fraction, exponent = share.pairs(split, _times, 1)
    return fraction, exponent


@rt.function
def multiply(shares: list[Share], reducer: Reducer) -> list[State]:
    if not shares[0].first_pass:
        return [share.pairs(split, _times, 1) for share in shares]
    fractions, exponents, wrong = _quickly(shares)
    if wrong:
        again = [_carefully(replace(share, unit=share.unit.by_plane())) for share in shares]
        fractions, exponents = zip(*again, strict=True)
    return list(zip(fractions, exponents, strict=True))


def finish(fraction: Any, exponent: Any, centre: Any, count: Any) -> Any:
    return scaled(fraction, exponent)
