"""How each reduction combines its elements, and stays right where a plain total would overflow."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from functools import lru_cache
from typing import Any

import rooftile as rt
from rooftile import tile
from rooftile.ops._arguments import DType, computed_in
from rooftile.ops._exponents import SHRINK, is_finite, mended, shrunk
from rooftile.ops._reductions import products as _products
from rooftile.ops._reductions.kernel import ReducedPart, Reducer
from rooftile.ops._tiling import any_of, require_32_bits
from rooftile.tile import Tile

POSITIONS = ("argmax", "argmin")
NEED_AN_ELEMENT = ("max", "min", *POSITIONS)

Pair = tuple[Any, Any]
Sum = Callable[[ReducedPart, float], Tile]  # with a factor of `SHRINK`, it is that much smaller


def ordered_in(dtype: Any) -> DType:
    """The type that elements of `dtype` are compared in."""
    return rt.i32 if dtype == rt.bool_ else computed_in(dtype)


def _combined(part: ReducedPart, rule: Any) -> tuple[Tile, None]:
    return part.load().reduce(rule[0], "n", rule[1], partial=True), None


def _by_method(part: ReducedPart, method: Callable[..., Tile]) -> tuple[Tile, None]:
    return method(part.load(), "n", partial=True), None


def _position(part: ReducedPart, rule: Any) -> tuple[Tile, Tile]:
    """The best value of each line, and its first place."""
    find, index = rule
    place = find(part.load(), "n", partial=True).astype(index) + part.cube.origin("n")
    side = (
        place + part.row() * part.x.shape[-1] if part.first_pass else part.read(part.sides, place)
    )
    return part.read(part.x, place).astype(part.dtype), side


def _the_side(total: Any, side: Any, centre: Any, count: Any) -> Any:
    return side


def _of_earlier_sums(part: ReducedPart, factor: float) -> Any:
    sums = part.load()
    if factor != 1:
        sums = shrunk(sums, part.read(part.sides, mask=~is_finite(sums)))
    return sums.sum("n", partial=True)


@rt.function
def _sums(part: ReducedPart, rule: Sum) -> tuple[Tile, Tile]:
    """A sum's side is its spare: the sum of smaller terms, taken only where it is not finite."""
    add = rule if part.first_pass else _of_earlier_sums
    total = spare = add(part, 1)
    if any_of(~is_finite(total)):
        spare = add(part, SHRINK)
        total = mended(total, spare)
    return total, spare


def _scaled(values: Any, factor: float) -> Any:
    return values if factor == 1 else values * factor


def _of_elements(part: ReducedPart, factor: float) -> Any:
    return _scaled(part.load(), factor).sum("n", partial=True)


def _first_element(part: ReducedPart) -> Tile:
    return part.by_line(part.x[(*[0] * part.outer, ..., 0)]).load().astype(part.dtype)


def _from_the_first(part: ReducedPart, factor: float) -> Any:
    """These are exact in a nearly constant line, whose plain mean may be off by all its spread."""
    return (_scaled(part.load(), factor) - _first_element(part) * factor).sum("n", partial=True)


def _of_squared_distances(part: ReducedPart, factor: float) -> Any:
    first, offset = _first_element(part), part.centre
    mean = first + offset
    moved = mean - first
    rest = rt.where(is_finite(mean), (first - (mean - moved)) + (offset - moved), 0)  # of the mean
    distances = _scaled(part.load() - mean - rest, math.sqrt(factor))
    return tile.dot(distances, distances, "n", partial=True)


def _average(total: Any, spare: Any, centre: Any, count: Any) -> Any:
    fits = is_finite(total)
    return rt.where(fits, total, spare) / rt.where(
        fits, total.dtype(count), total.dtype(count) * SHRINK
    )


def _shift(peak: Any) -> Any:
    return rt.where(rt.isinf(peak), 0, peak)  # inf - inf would be NaN


def _exponentials(part: ReducedPart, rule: None) -> tuple[Tile, None]:
    terms = rt.exp(part.load() - _shift(part.centre)) if part.first_pass else part.load()
    return terms.sum("n", partial=True), None


def _shifted_log(total: Any, side: Any, peak: Any, count: Any) -> Any:
    return rt.log(total) + _shift(peak)


# On a device with no 64-bit ints, a total of 32 bits has a side that tells whether it has wrapped.


def _with_high_word(low: Any) -> Pair:
    return low, rt.where(low < 0, rt.i32(-1), rt.i32(0))


def _add_words(a: Pair, b: Pair) -> Pair:
    low = a[0] + b[0]
    return low, a[1] + b[1] + rt.i32(rt.u32(low) < rt.u32(a[0]))


def _low_word(low: Any, high: Any, centre: Any, count: Any) -> Any:
    require_32_bits(high == _with_high_word(low)[1], "sum")
    return low


def _with_estimate(v: Any) -> Pair:
    return v, v.astype(rt.f32)


def _multiply_estimated(a: Pair, b: Pair) -> Pair:
    return a[0] * b[0], rt.minimum(rt.maximum(a[1] * b[1], -(2.0**40)), 2.0**40)


def _as_estimated(product: Any, estimate: Any, centre: Any, count: Any) -> Any:
    require_32_bits(
        abs(product.astype(rt.f32) - estimate) < 2.0**31, "prod"
    )  # a wrap moves it by 2**32
    return product


def _in_pairs(part: ReducedPart, rule: Any) -> Any:
    lift, combine, identity = rule
    values = part.load()
    pair = lift(values) if part.first_pass else (values, part.read(part.sides))
    return tile.reduce(combine, pair, "n", identity, partial=True)


def _of_ints(how: str, dtype: DType) -> Reducer:
    if dtype.bits == 64:
        return Reducer(dtype, _combined, (operator.add, 0) if how == "sum" else (operator.mul, 1))
    if how == "sum":
        return Reducer(dtype, _in_pairs, (_with_high_word, _add_words, (0, 0)), _low_word, rt.i32)
    rule = _with_estimate, _multiply_estimated, (1, 1)
    return Reducer(dtype, _in_pairs, rule, _as_estimated, rt.f32)


@lru_cache(maxsize=256)
def reducer_for(how: Any, source: Any, result: Any, wide: DType) -> Reducer:
    """`how` is an op's name, or a user's function and its identity. `wide` is the widest int."""
    if not isinstance(how, str):
        return Reducer(computed_in(source), _combined, how)
    if how in POSITIONS:
        return Reducer(ordered_in(source), _position, (getattr(Tile, how), wide), _the_side, wide)
    if how in NEED_AN_ELEMENT:
        return Reducer(ordered_in(source), _by_method, getattr(Tile, how))
    dtype = computed_in(result)
    if not dtype.is_float:
        return _of_ints(how, dtype)
    if how == "prod":
        return Reducer(dtype, _products.multiply, wide, _products.finish, wide)
    if how == "logsumexp":
        peak = Reducer(dtype, _by_method, Tile.max)
        return Reducer(dtype, _exponentials, None, _shifted_log, centre=peak)
    total = Reducer(dtype, _sums, _of_elements, side=dtype, spare=True)
    mean = total._replace(finish=_average)
    if how == "var":
        return mean._replace(rule=_of_squared_distances, centre=mean._replace(rule=_from_the_first))
    return total if how == "sum" else mean
