"""Fills and copies a graph's arrays, with launches that its list repeats."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from rooftile.errors import LaunchError
from rooftile.graphs import views
from rooftile.ir.types import find_dtype
from rooftile.language.api import Tensor, kernel, position
from rooftile.runtime.operands import is_writeable
from rooftile.runtime.overlap import overlap, same_elements
from rooftile.runtime.symbolic.arrays import Ints, StandIn, dense_strides, is_dense
from rooftile.runtime.symbolic.numbers import typed, value_of


@kernel(checked=False)
def copy_elements(source: Tensor, target: Tensor) -> None:
    at = position()
    target[at] = target.dtype(source[at])


@kernel(checked=False)
def fill_elements(target: Tensor, value: Any) -> None:
    target[position()] = value


def _merged(*arrays: StandIn) -> list[StandIn]:
    """With one axis where all are dense, which a launch walks fastest."""
    if all(is_dense(x.shape, x.strides, x.itemsize) for x in arrays):
        return [x.view((math.prod(x.shape),), (x.itemsize,)) for x in arrays]
    return list(arrays)


def _check_writeable(target: StandIn) -> None:
    if not is_writeable(target):
        raise LaunchError("cannot assign to a read-only array")


def fill(target: StandIn, value: Any) -> None:
    _check_writeable(target)
    dtype, now = find_dtype(target.dtype), value_of(value)
    assert dtype is not None
    if dtype.is_int and not isinstance(now, np.generic) and isinstance(now, int | float):
        value = value if isinstance(now, int) else int(value)
        if not dtype.holds(value):
            raise LaunchError(f"{now} is out of range for {dtype}")
    (flat,) = _merged(target)
    fill_elements.over(flat.shape)(flat, typed(value, dtype))


def assign(target: StandIn, source: StandIn) -> None:
    """As `target[...] = source` does in NumPy: as if all were read before any is written."""
    _check_writeable(target)
    spread = views.broadcast(source, target.shape)
    if overlap(spread, target):
        if same_elements(spread, target):
            return
        spread = views.broadcast(copy_of(source), target.shape)
    flat_source, flat = _merged(spread, target)
    copy_elements.over(flat.shape)(flat_source, flat)


def new_like(x: StandIn, dtype: np.dtype[Any] | None, *, keep_order: bool) -> StandIn:
    """With `keep_order`, its axes lie in memory in the order of those of `x`."""
    dtype = x.dtype if dtype is None else dtype
    if not keep_order or is_dense(x.shape, x.strides, x.itemsize):
        return x.block.allocate(x.kind, x.shape, dtype)
    order = sorted(range(x.ndim), key=lambda axis: -abs(x.strides[axis]))
    stored: Ints = tuple(x.shape[axis] for axis in order)
    made, strides = x.block.allocate(x.kind, stored, dtype), dense_strides(stored, dtype.itemsize)
    return made.view(x.shape, [strides[order.index(axis)] for axis in range(x.ndim)])


def copy_of(x: StandIn, dtype: np.dtype[Any] | None = None, *, keep_order: bool = False) -> StandIn:
    assign(made := new_like(x, dtype, keep_order=keep_order), x)
    return made
