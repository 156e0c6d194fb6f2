"""Reductions, by NumPy's rules."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Hashable
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any

import numpy as np

from rooftile.ir.types import DType
from rooftile.language import api as rt
from rooftile.ops import _axes
from rooftile.ops._arguments import NUMBERS, Call, scratch
from rooftile.ops._reduction_kernel import Reducer, reduce_lines
from rooftile.ops._spread import Spread, computed_in, configs, spreads, streaming
from rooftile.tune import autotune

Axes = int | tuple[int, ...] | None

_POSITIONS = ("argmax", "argmin")
_NEED_AN_ELEMENT = ("max", "min", *_POSITIONS)


def above(a: Any, b: Any) -> Any:
    """Whether `a` comes strictly before `b`, from the greatest down. NaN comes first."""
    return ~(a <= b) & (b == b)


def _below(a: Any, b: Any) -> Any:
    return ~(a >= b) & (b == b)


def ordered_in(dtype: Any) -> DType:
    """The type that elements of `dtype` are compared in."""
    return rt.i32 if dtype == rt.bool_ else computed_in(dtype)


def _average(total: Any, centre: Any, count: Any) -> Any:
    return total / count


def _squared_distance(values: Any, mean: Any) -> Any:
    return (values - mean) * (values - mean)


def _shift(peak: Any) -> Any:
    return rt.where(rt.isinf(peak), 0, peak)  # inf - inf would be NaN


def _shifted_exp(values: Any, peak: Any) -> Any:
    return rt.exp(values - _shift(peak))


def _shifted_log(total: Any, peak: Any, count: Any) -> Any:
    return rt.log(total) + _shift(peak)


def _by_lane(combine: Callable[[Any, Any], Any], a: Any, b: Any) -> Any:
    """A user's function takes numbers, so that it may branch on them."""
    return rt.vector([a.dtype(combine(left, right)) for left, right in zip(a, b, strict=True)])


@lru_cache(maxsize=256)
def reducer_for(how: Any, source: Any, result: Any) -> Reducer:
    """`how` is an op's name, or a user's function and its identity."""
    if not isinstance(how, str):
        dtype = computed_in(source)
        return Reducer(dtype, how[1], partial(_by_lane, how[0]), rounds=dtype.is_float)
    if how in _NEED_AN_ELEMENT:
        dtype = ordered_in(source if how in _POSITIONS else result)
        least, greatest = (-math.inf, math.inf) if dtype.is_float else dtype.bounds
        return {
            "max": Reducer(dtype, least, rt.maximum),
            "min": Reducer(dtype, greatest, rt.minimum),
            "argmax": Reducer(dtype, least, beats=above),
            "argmin": Reducer(dtype, greatest, beats=_below),
        }[how]
    dtype = computed_in(result)
    total = Reducer(dtype, 0, operator.add, rounds=dtype.is_float)
    return {
        "sum": total,
        "prod": Reducer(dtype, 1, operator.mul),
        "mean": total._replace(finish=_average),
        "var": total._replace(term=_squared_distance, finish=_average),
        "logsumexp": total._replace(term=_shifted_exp, finish=_shifted_log),
    }[how]


# These two are stable because they measure from a centre, which an earlier reduction finds.
_CENTRES = {"var": "mean", "logsumexp": "max"}


def _configs(x: Any, how: Any) -> list[dict[str, Any]]:
    found = spreads(x)
    first = found[0]
    if first.units == 1 and not first.across and len(found) > 1 and how not in _POSITIONS:
        # Odd counts, since lines that are a power of two apart would share a cache set.
        found = [*(replace(first, width=first.width // 2, lines=n) for n in (3, 5)), first]
    return configs(found)


@autotune(configs=_configs, work=lambda x, out: streaming(1, x, out), _writes=("out",))
def tuned_reduction(x: Any, out: Any, how: rt.Const[Any], *, spread: Spread) -> None:
    reducer, centre = reducer_for(how, x.dtype, out.dtype), None
    if reducer.term:
        centre = scratch(x, out.shape, reducer.dtype)
        reduce_lines(x, None, centre, reducer_for(_CENTRES[how], x.dtype, out.dtype), spread)
    reduce_lines(x, centre, out, reducer, spread)


def summed_type(call: Call, dtype: np.dtype[Any]) -> np.dtype[Any]:
    """NumPy's type for a sum or a product."""
    if dtype.kind not in "biu":
        return dtype
    return call.widest(rt.u64 if dtype.kind == "u" else rt.i64)


def _result_type(call: Call, dtype: np.dtype[Any]) -> np.dtype[Any]:
    if call.op in _POSITIONS:
        return call.widest(rt.i64)
    if dtype.kind not in "biu" or call.op in ("max", "min", "reduce"):
        return dtype
    return summed_type(call, dtype) if call.op in ("sum", "prod") else call.widest(rt.f64)


def _read_axes(call: Call, axis: Axes, rank: int) -> tuple[int, ...]:
    if axis is None:
        return tuple(range(rank))
    if not isinstance(axis, tuple) or call.op in _POSITIONS:
        return (call.axis(axis, rank),)
    axes = tuple(sorted({call.axis(each, rank) for each in axis}))
    if len(axes) < len(axis):
        raise call.error(f"axis {axis} names an axis twice")
    return axes


@lru_cache(maxsize=1024)
def _result_shape(shape: tuple[int, ...], axes: tuple[int, ...], keep: bool) -> tuple[int, ...]:
    return tuple(1 if i in axes else n for i, n in enumerate(shape) if keep or i not in axes)


def _run(call: Call, source: Any, axis: Axes, keepdims: bool, out: Any, how: Any) -> Any:
    shape, dtype = source.shape, _result_type(call, source.dtype)
    axes = _read_axes(call, axis, len(shape))
    if keepdims is not False and not isinstance(keepdims, int | np.bool_):
        raise call.error(f"keepdims must be True or False, not {type(keepdims).__name__}")
    if 0 in shape and how in _NEED_AN_ELEMENT and not all(shape[i] for i in axes):
        raise call.error(f"there is no element to choose over axis {axis}")
    result, target = call.output(out, _result_shape(shape, axes, bool(keepdims)), dtype)
    if 0 not in target.shape:
        sizes = source.dtype.itemsize, dtype.itemsize
        shape, strides, kept, out_strides = _axes.reduced(
            shape, source.strides, axes, target.strides, sizes, how in _POSITIONS
        )
        tuned_reduction(
            call.view(source, shape, strides), call.view(target, kept, out_strides), how
        )
    return result


def _reduction(name: str, doc: str) -> Callable[..., Any]:
    def op(x: Any, axis: Axes = None, *, keepdims: bool = False, out: Any = None) -> Any:
        call = Call(name)
        return _run(call, call.input("x", x, NUMBERS), axis, keepdims, out, name)

    op.__name__ = op.__qualname__ = name
    op.__doc__ = doc
    return op


sum = _reduction("sum", "The sum over `axis`. Ints and bools are summed in 64 bits.")
prod = _reduction("prod", "The product over `axis`. Ints and bools are multiplied in 64 bits.")
mean = _reduction("mean", "The mean over `axis`.")
var = _reduction("var", "The mean squared distance from the mean, over `axis`.")
max = _reduction("max", "The greatest element over `axis`; NaN if there is one.")
min = _reduction("min", "The least element over `axis`; NaN if there is one.")
argmax = _reduction("argmax", "The index of the first NaN, or else of the first greatest element.")
argmin = _reduction("argmin", "The index of the first NaN, or else of the first least element.")
logsumexp = _reduction("logsumexp", "log(sum(exp(x))) over `axis`, without overflow.")


def reduce(
    x: Any,
    combine: Callable[[Any, Any], Any],
    identity: Any,
    axis: Axes = None,
    *,
    keepdims: bool = False,
    out: Any = None,
) -> Any:
    """Reduce with `combine(a, b)`, an `@rt.function` that is associative and commutative.

    `combine(identity, a)` must be `a`. The result has the type of `x`.
    """
    call = Call("reduce")
    source = call.input("x", x, NUMBERS)
    if not (callable(combine) and isinstance(combine, Hashable)):
        raise call.error(f"combine must be a function of two numbers, not {combine!r}")
    dtype = computed_in(source.dtype)
    value = identity.item() if isinstance(identity, np.generic) else identity
    if not isinstance(value, int | float) or not (
        dtype.is_float or (isinstance(value, int) and dtype.holds(value))
    ):
        raise call.error(f"identity must be a number that {dtype} holds, not {identity!r}")
    return _run(call, source, axis, keepdims, out, (combine, value))
