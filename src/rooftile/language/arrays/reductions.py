"""Sums and their like, over all of a small array or along its axes."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from functools import reduce
from itertools import accumulate
from typing import Any

import numpy as np

from rooftile.ir.types import DType, bool_, f32, f64, i64, u64
from rooftile.language.arrays.elements import Elements, arranged, elements_of, on_device, typed
from rooftile.language.arrays.small import new_array
from rooftile.language.builtins.math import isnan, maximum, minimum, sqrt, where
from rooftile.language.core.values import as_dtype

Numbers = list[Any]


def along(function: Callable[[Numbers], Any], items: Elements, axis: Any, keepdims: bool) -> Any:
    """`function` of each line of elements along the axes."""
    every = range(items.ndim)
    axes = every if axis is None else np.lib.array_utils.normalize_axis_tuple(axis, items.ndim)
    kept = [a for a in every if a not in axes]
    shape = [1 if a in axes else items.shape[a] for a in every if keepdims or a in kept]
    lines = items.transpose(*kept, *sorted(axes)).reshape(math.prod(shape), -1)
    return new_array(arranged([function(list(line)) for line in lines], tuple(shape)))


def total(numbers: Numbers) -> Any:
    """In the order in which NumPy adds a dense row, and in f32 for narrower floats."""
    dtype = numbers[0].dtype
    if dtype.is_narrow_float:
        return dtype(total([f32(x) for x in numbers]))
    chains = 4 if dtype.is_complex else 8
    whole = len(numbers) // chains * chains
    sums = [reduce(operator.add, numbers[k:whole:chains]) for k in range(chains * bool(whole))]
    while len(sums) > 1:
        sums = list(map(operator.add, sums[::2], sums[1::2]))
    return reduce(operator.add, sums + numbers[whole:])


def _summable(a: Any, dtype: Any) -> Elements:
    """Sums and products of ints are 64-bit."""
    items = elements_of(a)
    own: DType = items.flat[0].dtype
    if dtype is not None or own.part.is_float:
        return typed(items, own if dtype is None else as_dtype(dtype))
    return typed(items, own if own.bits == 64 else on_device(u64 if own.kind == "u" else i64))


def sum_(a: Any, axis: Any = None, dtype: Any = None, *, keepdims: bool = False) -> Any:
    return along(total, _summable(a, dtype), axis, keepdims)


def prod(a: Any, axis: Any = None, dtype: Any = None, *, keepdims: bool = False) -> Any:
    return along(lambda line: reduce(operator.mul, line), _summable(a, dtype), axis, keepdims)


def cumsum(a: Any, axis: int | None = None, dtype: Any = None) -> Any:
    items = _summable(a, dtype)
    lines = items.reshape(-1) if axis is None else items.swapaxes(axis, -1)
    sums = (x for line in lines.reshape(-1, lines.shape[-1]) for x in accumulate(line))
    return new_array(arranged(list(sums), lines.shape).swapaxes(axis or 0, -1))


def mean(a: Any, axis: Any = None, dtype: Any = None, *, keepdims: bool = False) -> Any:
    items = elements_of(a)
    own = items.flat[0].dtype
    result = as_dtype(dtype) if dtype else own if own.part.is_float else on_device(f64)
    items = typed(items, f32 if result.is_narrow_float else result)
    return along(lambda line: result(total(line) / len(line)), items, axis, keepdims)


def var(a: Any, axis: Any = None, *, ddof: int = 0, keepdims: bool = False) -> Any:
    items = elements_of(a)

    def of_line(line: Numbers) -> Any:
        line = line if line[0].dtype.part.is_float else [*map(on_device(f64), line)]
        middle = total(line) / len(line)
        squares = [((x - middle) * (x - middle).conjugate()).real for x in line]
        return total(squares) / max(len(line) - ddof, 0)

    return along(of_line, items, axis, keepdims)


def _folding(function: Callable[[Any, Any], Any], truths: bool = False) -> Callable[..., Any]:
    def fold(a: Any, axis: Any = None, *, keepdims: bool = False) -> Any:
        def of_line(line: Numbers) -> Any:
            return reduce(function, [bool_(x != 0) for x in line] if truths else line)

        return along(of_line, elements_of(a), axis, keepdims)

    return fold


def _locating(beats: Callable[[Any, Any], Any]) -> Callable[..., Any]:
    """The first of the best elements, where NaN beats all others."""

    def of_line(line: Numbers) -> Any:
        best, place = line[0], on_device(i64)(0)
        for k, x in enumerate(line[1:], 1):
            wins = beats(x, best) | (isnan(x) & ~isnan(best))
            best, place = where(wins, x, best), where(wins, k, place)
        return place

    def locate(a: Any, axis: int | None = None, *, keepdims: bool = False) -> Any:
        return along(of_line, elements_of(a), axis, keepdims)

    return locate


REDUCTIONS: dict[str, Callable[..., Any]] = {
    "sum": sum_,
    "prod": prod,
    "cumsum": cumsum,
    "mean": mean,
    "var": var,
    "std": lambda a, axis=None, **options: sqrt(var(a, axis, **options)),
    "min": _folding(minimum),
    "max": _folding(maximum),
    "any": _folding(operator.or_, truths=True),
    "all": _folding(operator.and_, truths=True),
    "argmin": _locating(operator.lt),
    "argmax": _locating(operator.gt),
}
