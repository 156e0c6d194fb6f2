"""How each reduction combines its elements, and stays right where a plain total would overflow."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any

from rooftile.ir.types import DType
from rooftile.language import api as rt
from rooftile.ops._arguments import computed_in
from rooftile.ops._lines.exponents import (
    SHRINK,
    any_of,
    is_finite,
    may_have_overflowed,
    mended,
    shrunk,
)
from rooftile.ops._lines.walk import Product, State, lanes
from rooftile.ops._reductions import products as _products
from rooftile.ops._reductions.kernel import Reducer, Share

POSITIONS = ("argmax", "argmin")
NEED_AN_ELEMENT = ("max", "min", *POSITIONS)

Term = Callable[[Any], Any]  # of a vector of elements
# Given a share and a factor, its term. With a factor of `SHRINK`, the term is that much smaller.
Terms = Callable[[Share, float], Term]


def above(a: Any, b: Any) -> Any:
    """Whether `a` comes strictly before `b`, from the greatest down. NaN comes first."""
    return ~(a <= b) & (b == b)


def _below(a: Any, b: Any) -> Any:
    return ~(a >= b) & (b == b)


def ordered_in(dtype: Any) -> DType:
    """The type that elements of `dtype` are compared in."""
    return rt.i32 if dtype == rt.bool_ else computed_in(dtype)


def _combined(shares: list[Share], reducer: Reducer, rounds: bool = False) -> list[State]:
    terms, identity = [share.values for share in shares], reducer.dtype(reducer.identity)
    totals = shares[0].unit.totals(terms, reducer.rule, identity, rounds)
    return [(total, None) for total in totals]


def _combined_in_blocks(shares: list[Share], reducer: Reducer) -> list[State]:
    return _combined(shares, reducer, rounds=True)


def _by_lane(combine: Callable[[Any, Any], Any], a: Any, b: Any) -> Any:
    """A user's function takes numbers, so that it may branch on them."""
    return rt.vector([a.dtype(combine(left, right)) for left, right in zip(a, b, strict=True)])


def _position(shares: list[Share], reducer: Any) -> list[State]:
    """The best value of a share, and its first place. The rule says which of two is better."""
    (share,), beats = shares, reducer.rule
    unit, width = share.unit, share.unit.spread.width

    def step(state: State, at: Any, mask: Any) -> State:
        values = share.values(at, mask)
        better = beats(values, state[0])
        if mask is not None and not unit.spread.across:
            better = better & mask
        here = rt.i32(at - unit.start)
        return rt.where(better, values, state[0]), rt.where(better, here, state[1])

    def merge(a: State, b: State) -> State:
        second = beats(b[0], a[0]) | (~beats(a[0], b[0]) & (b[1] < a[1]))
        return rt.where(second, b[0], a[0]), rt.where(second, b[1], a[1])

    start = rt.vector(reducer.dtype(reducer.identity), width), rt.vector(rt.i32(0), width)
    best, place = unit.fold(start, step)
    best, place = unit.gather((best, place if unit.spread.across else place + lanes(width)), merge)
    if not share.first_pass:
        return [(best, share.sides[(*unit.place, unit.start + place)])]
    return [(best, reducer.side(place) + unit.start + share.row() * share.x.shape[-1])]


def _the_side(total: Any, side: Any, centre: Any, count: Any) -> Any:
    return side


def _addend(share: Share, terms: Terms, factor: float) -> Callable[[Any, Any], Any]:
    if share.first_pass:
        term = terms(share, factor)
        return lambda at, mask: term(share.values(at, mask))
    if factor == 1:
        return share.values
    return lambda at, mask: shrunk(share.values(at, mask), share.unit.load(share.sides, at, mask))


@rt.function
def _again_if_overflowed(terms: Terms, shares: list[Share], totals: State, zero: Any) -> Any:
    spares = totals
    # One test for all the lines: their sum is not finite if any of them is not.
    if may_have_overflowed(sum(totals[1:], totals[0])):
        smaller = [_addend(share, terms, SHRINK) for share in shares]
        spares = shares[0].unit.by_plane().totals(smaller, operator.add, zero, True)
        totals = tuple(map(mended, totals, spares))
    return totals, spares


def _sums(shares: list[Share], reducer: Reducer) -> list[State]:
    """A sum's side is its spare: the sum of smaller terms, taken only where it is not finite."""
    addends, zero = [_addend(share, reducer.rule, 1) for share in shares], reducer.dtype(0)
    totals = spares = shares[0].unit.totals(addends, operator.add, zero, True)
    if reducer.spare:
        totals, spares = _again_if_overflowed(reducer.rule, shares, totals, zero)
    return list(zip(totals, spares, strict=True))


def _elements(share: Share, factor: float) -> Term:
    return lambda values: values * factor


def _first_element(share: Share) -> Any:
    return share.dtype(share.unit.get(share.x[(*[0] * share.outer, ..., 0)]))


def _from_the_first(share: Share, factor: float) -> Term:
    """These are exact in a nearly constant line, whose plain mean may be off by all its spread."""
    first = _first_element(share) * factor
    return lambda values: values * factor - first


def _squared_distances(share: Share, factor: float) -> Term:
    first, offset = _first_element(share), share.centre
    mean = first + offset
    moved = mean - first
    rest = rt.where(is_finite(mean), (first - (mean - moved)) + (offset - moved), 0)  # of the mean

    def term(values: Any) -> Product:
        distances = (values - mean - rest) * math.sqrt(factor)
        return Product(distances, distances)

    return term


def _average(total: Any, spare: Any, centre: Any, count: Any) -> Any:
    fits = is_finite(total)
    return rt.where(fits, total, spare) / rt.where(fits, count, total.dtype(count) * SHRINK)


def _shift(peak: Any) -> Any:
    return rt.where(rt.isinf(peak), 0, peak)  # inf - inf would be NaN


def _exponentials(share: Share, factor: float) -> Term:
    shift = _shift(share.centre)
    return lambda values: rt.exp(values - shift)


def _shifted_log(total: Any, side: Any, peak: Any, count: Any) -> Any:
    return rt.log(total) + _shift(peak)


# On a device with no 64-bit ints, a total of 32 bits has a side that tells whether it has wrapped.


@rt.function
def require_32_bits(fits: Any, name: str) -> None:
    assert not any_of(~fits), (
        f"{name}: the result needs 64 bits, which this device lacks. Convert x to f32, "
        "or take it to the CPU with x.numpy()"
    )


def _with_high_word(low: Any) -> State:
    return low, rt.where(low < 0, rt.i32(-1), rt.i32(0))


def _add_words(a: State, b: State) -> State:
    low = a[0] + b[0]
    return low, a[1] + b[1] + rt.i32(rt.u32(low) < rt.u32(a[0]))


def _low_word(low: Any, high: Any, centre: Any, count: Any) -> Any:
    require_32_bits(high == _with_high_word(low)[1], "sum")
    return low


def _with_estimate(v: Any) -> State:
    return v, rt.f32(v)


def _multiply_estimated(a: State, b: State) -> State:
    return a[0] * b[0], rt.minimum(rt.maximum(a[1] * b[1], -(2.0**40)), 2.0**40)


def _as_estimated(product: Any, estimate: Any, centre: Any, count: Any) -> Any:
    require_32_bits(abs(rt.f32(product) - estimate) < 2.0**31, "prod")  # a wrap moves it by 2**32
    return product


def _in_pairs(shares: list[Share], reducer: Reducer) -> list[State]:
    return [share.pairs(reducer.rule[0], reducer.rule[1], reducer.identity) for share in shares]


def _of_ints(how: str, dtype: DType) -> Reducer:
    if dtype.bits == 64:
        identity, combine = (0, operator.add) if how == "sum" else (1, operator.mul)
        return Reducer(dtype, identity, _combined, combine)
    if how == "sum":
        return Reducer(dtype, 0, _in_pairs, (_with_high_word, _add_words), _low_word, rt.i32)
    rule = _with_estimate, _multiply_estimated
    return Reducer(dtype, 1, _in_pairs, rule, _as_estimated, rt.f32)


def _choosing(how: str, dtype: DType, result: DType) -> Reducer:
    least, greatest = (-math.inf, math.inf) if dtype.is_float else dtype.bounds
    if how == "max":
        return Reducer(dtype, least, _combined, rt.maximum)
    if how == "min":
        return Reducer(dtype, greatest, _combined, rt.minimum)
    identity, beats = (least, above) if how == "argmax" else (greatest, _below)
    return Reducer(dtype, identity, _position, beats, _the_side, side=result, along=True)


@lru_cache(maxsize=256)
def reducer_for(how: Any, source: Any, result: Any) -> Reducer:
    """`how` is an op's name, or a user's function and its identity."""
    if not isinstance(how, str):
        dtype = computed_in(source)
        method = _combined_in_blocks if dtype.is_float else _combined
        return Reducer(dtype, how[1], method, partial(_by_lane, how[0]))
    dtype = computed_in(result)
    if how in NEED_AN_ELEMENT:
        return _choosing(how, ordered_in(source if how in POSITIONS else result), dtype)
    if not dtype.is_float:
        return _of_ints(how, dtype)
    if how == "prod":
        method, finish = _products.multiply, _products.finish
        return Reducer(dtype, 1, method, finish=finish, side=rt.i32, widens=True)
    if how == "logsumexp":
        peak = _choosing("max", dtype, dtype)
        return Reducer(dtype, 0, _sums, _exponentials, _shifted_log, centre=peak)
    total = Reducer(dtype, 0, _sums, _elements, side=dtype, spare=True)
    mean = total._replace(finish=_average)
    if how == "var":
        return mean._replace(rule=_squared_distances, centre=mean._replace(rule=_from_the_first))
    return total if how == "sum" else mean
