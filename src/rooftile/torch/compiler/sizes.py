"""Extents, strides and offsets: ints, or with dynamic shapes, expressions of torch's symbols.

Nothing here adds a guard to torch's. Two sizes count as the same only if that can be shown.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypeAlias

import sympy

Extent: TypeAlias = "int | sympy.Expr"
Extents: TypeAlias = "tuple[Extent, ...]"

_TYPICAL = 100
_FUNCTIONS: dict[str, Any] = {
    "Add": lambda *terms: sum(terms),
    "Mul": lambda *factors: math.prod(factors),
    "Max": max,
    "Min": min,
    "FloorDiv": operator.floordiv,
    "CleanDiv": operator.floordiv,
    "Mod": operator.mod,
    "PythonMod": operator.mod,
    "Pow": operator.pow,
}


class Unsupported(Exception):
    """Why an op is left to torch."""


def plain(size: Extent) -> Extent:
    return size if isinstance(size, int) else int(size) if size.is_Integer else size


def same(a: Extent, b: Extent) -> bool:
    if type(a) is int and type(b) is int:
        return a == b
    return bool(a == b or sympy.expand(a - b) == 0)


def all_same(a: Sequence[Extent], b: Sequence[Extent]) -> bool:
    return len(a) == len(b) and all(map(same, a, b))


def is_fixed(sizes: Iterable[Extent]) -> bool:
    return all(type(plain(size)) is int for size in sizes)


def can_evaluate(size: Extent) -> bool:
    if isinstance(size, int) or size.is_Integer or size.is_Symbol:
        return True
    if size.is_Pow and not (size.exp.is_Integer and size.exp > 0):
        return False
    return type(size).__name__ in _FUNCTIONS and all(map(can_evaluate, size.args))


def evaluate(size: Extent, values: Mapping[sympy.Symbol, Any]) -> Any:
    """The values are ints, or a launch list's stand-ins for them."""
    if isinstance(size, int) or size.is_Integer:
        return int(size)
    if size.is_Symbol:
        return values[size]
    return _FUNCTIONS[type(size).__name__](*[evaluate(part, values) for part in size.args])


def typical(size: Extent) -> int:
    """A guess, for choices that only speed depends on."""
    if isinstance(size, int):
        return size
    return int(evaluate(size, dict.fromkeys(size.free_symbols, _TYPICAL)))


def if_not_empty(stride: Extent) -> Extent:
    """torch writes a dense stride with `Max(1, extent)`."""
    if isinstance(stride, int):
        return stride
    return plain(
        stride.replace(
            lambda x: type(x).__name__ == "Max" and len(x.args) == 2 and x.args[0] == 1,
            lambda x: x.args[1],
        )
    )


def order_of(strides: Extents) -> tuple[int, ...]:
    """The axes, from the slowest in memory to the fastest."""
    return tuple(sorted(range(len(strides)), key=lambda axis: -abs(typical(strides[axis]))))


def dense_strides_in(shape: Extents, order: Sequence[int]) -> Extents:
    strides: list[Extent] = [0] * len(shape)
    step: Extent = 1
    for axis in reversed(order):
        strides[axis], step = step, step * shape[axis]
    return tuple(strides)


def steps_alike(shape: Extents, a: Extents, b: Extents) -> bool:
    return all(n == 1 or same(x, y) for n, x, y in zip(shape, a, b, strict=True))


def has_no_gaps(shape: Extents, strides: Extents) -> bool:
    """Whether it is dense, with its axes in some order."""
    return steps_alike(shape, strides, dense_strides_in(shape, order_of(strides)))


def matching_runs(old: Extents, new: Extents) -> list[tuple[list[int], list[int]]]:
    """Runs of the axes of two shapes that hold the same elements. Those of length 1 are in none."""
    left, right = ([axis for axis, n in enumerate(shape) if n != 1] for shape in (old, new))
    runs = []
    while left and right:
        i = j = 1
        a, b = old[left[0]], new[right[0]]
        while not same(a, b) and (i < len(left) or j < len(right)):
            if j == len(right) or (i < len(left) and typical(a) < typical(b)):
                a, i = a * old[left[i]], i + 1
            else:
                b, j = b * new[right[j]], j + 1
        if i == len(left) or j == len(right):
            i, j = len(left), len(right)
        runs.append((left[:i], right[:j]))
        left, right = left[i:], right[j:]
    return runs
