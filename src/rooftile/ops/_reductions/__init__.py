"""Reductions, by NumPy's rules."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable
from typing import Any, Protocol

import numpy as np

import rooftile as rt
from rooftile.ops import _axes
from rooftile.ops._arguments import (
    NUMBERS,
    Call,
    DType,
    computed_in,
    device_for,
    listed,
    shown,
    streaming,
)
from rooftile.ops._reductions.kernel import configs_for, reduce_lines
from rooftile.ops._reductions.reducers import NEED_AN_ELEMENT, POSITIONS, reducer_for

Axes = int | tuple[int, ...] | None


@rt.autotune(
    configs_for,
    work=lambda x, out: streaming(1, x, out),
    name="ops.reduce",
    writes=("out",),
    ranked=True,
)
def tuned_reduction(x: Any, out: Any, how: rt.Const[Any], *, m: int, n: int, planes: int) -> None:
    wide = rt.i64 if rt.i64 in device_for(x).properties.dtypes else rt.i32
    reduce_lines(
        x, out, reducer_for(how, x.dtype, out.dtype, wide), {"m": m, "n": n, "planes": planes}
    )


def summed_type(call: Call, dtype: np.dtype[Any]) -> np.dtype[Any]:
    """NumPy's type for a sum or a product."""
    if dtype.kind not in "biu":
        return dtype
    return call.widest(rt.u64 if dtype.kind == "u" else rt.i64)


def _result_type(call: Call, dtype: np.dtype[Any]) -> np.dtype[Any]:
    if call.op in POSITIONS:
        return call.widest(rt.i64)
    if dtype.kind not in "biu" or call.op in ("max", "min", "reduce"):
        return dtype
    return summed_type(call, dtype) if call.op in ("sum", "prod") else call.widest(rt.f64)


def _read_axes(call: Call, axis: Axes, rank: int) -> tuple[int, ...]:
    if axis is None:
        return tuple(range(rank))
    if not isinstance(axis, tuple) or call.op in POSITIONS:
        return (call.axis(axis, rank),)
    axes = tuple(sorted({call.axis(each, rank) for each in axis}))
    if len(axes) < len(axis):
        raise call.error(f"axis {axis} names an axis twice")
    return axes


def _result_shape(shape: tuple[int, ...], axes: tuple[int, ...], keep: bool) -> tuple[int, ...]:
    return tuple(1 if i in axes else n for i, n in enumerate(shape) if keep or i not in axes)


def _run(call: Call, source: Any, axis: Axes, keepdims: bool, out: Any, how: Any) -> Any:
    shape, dtype = source.shape, _result_type(call, source.dtype)
    axes = _read_axes(call, axis, len(shape))
    if keepdims is not False and not isinstance(keepdims, int | np.bool_):
        raise call.error(f"keepdims must be True or False, not {type(keepdims).__name__}")
    if 0 in shape and how in NEED_AN_ELEMENT and not all(shape[i] for i in axes):
        raise call.error(f"there is no element to choose over axis {axis}")
    if how == "var" and 0 in shape:  # it has no first element to measure from, and both are NaN
        how = "mean"
    result, target = call.output(out, _result_shape(shape, axes, bool(keepdims)), dtype)
    if 0 not in target.shape:
        sizes = source.dtype.itemsize, dtype.itemsize
        shape, strides, kept, out_strides = _axes.reduced(
            shape, source.strides, axes, target.strides, sizes, how in POSITIONS
        )
        tuned_reduction(
            call.view(source, shape, strides), call.view(target, kept, out_strides), how
        )
    return result


class Reduction(Protocol):
    def __call__(
        self, x: Any, axis: Axes = None, *, keepdims: bool = False, out: Any = None
    ) -> Any: ...


def _reduction(name: str, doc: str) -> Reduction:
    def op(x: Any, axis: Axes = None, *, keepdims: bool = False, out: Any = None) -> Any:
        call = Call(name)
        return _run(call, call.input("x", x, NUMBERS), axis, keepdims, out, name)

    op.__name__ = op.__qualname__ = name
    op.__doc__ = doc
    return listed(op)


sum = _reduction("sum", "The sum over `axis`. Ints and bools are summed in 64 bits.")
prod = _reduction("prod", "The product over `axis`. Ints and bools are multiplied in 64 bits.")
mean = _reduction("mean", "The mean over `axis`.")
var = _reduction("var", "The mean squared distance from the mean, over `axis`.")
max = _reduction("max", "The greatest element over `axis`; NaN if there is one.")
min = _reduction("min", "The least element over `axis`; NaN if there is one.")
argmax = _reduction("argmax", "The index of the first NaN, or else of the first greatest element.")
argmin = _reduction("argmin", "The index of the first NaN, or else of the first least element.")
logsumexp = _reduction("logsumexp", "log(sum(exp(x))) over `axis`, without overflow.")


def _holds(dtype: DType, value: Any) -> bool:
    if not dtype.is_float:
        return isinstance(value, int) and dtype.holds(value)
    greatest = float(np.finfo(dtype.dtype).max)
    return isinstance(value, int | float) and not greatest < abs(value) < math.inf


@listed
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
        raise call.error(f"combine must be a function of two numbers, not {shown(combine)}")
    dtype = computed_in(source.dtype)
    value = identity.item() if isinstance(identity, np.generic) else identity
    if not _holds(dtype, value):
        raise call.error(f"identity must be a number that {dtype} holds, not {shown(identity)}")
    return _run(call, source, axis, keepdims, out, (combine, value))
