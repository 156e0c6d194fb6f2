"""Reductions. What comes before a sum, a maximum or a minimum is computed inside it."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import rooftile as rt
from rooftile import ops
from rooftile.ops._arguments import computed_in
from rooftile.torch.compiler.building import Lazy
from rooftile.torch.compiler.memory import with_item
from rooftile.torch.compiler.rules.table import Lowerer, axis_of, lowers, need
from rooftile.torch.compiler.sizes import order_of
from rooftile.torch.compiler.terms import ElementTerm, Number, apply, where

Dims = Sequence[int] | int | None


def _axes(x: Lazy, dims: Dims) -> list[int]:
    """No dims mean all of them."""
    dims = [dims] if isinstance(dims, int) else dims
    return [axis_of(dim, x.ndim) for dim in dims] if dims and x.ndim else list(range(x.ndim))


def _as_result(b: Lowerer, x: Lazy, at: int = 0) -> Lazy | None:
    form = b.results[at]
    return form and b.reshape(b.cast(x, form.dtype), form.shape)


def widened(b: Lowerer, x: Lazy) -> Lazy:
    return b.cast(x, computed_in(x.dtype))


def mean_over(b: Lowerer, x: Lazy, axes: Sequence[int], correction: Number = 0) -> Lazy:
    count = b.full((), math.prod(x.shape[axis] for axis in axes), x.dtype)
    if correction:
        count = b.map(lambda n: apply("maximum", n - correction, 0), count)
    return b.map(ElementTerm.__truediv__, b.reduce(x, "sum", axes), count)


def moments(b: Lowerer, x: Lazy, axes: Sequence[int], correction: Number = 0) -> tuple[Lazy, Lazy]:
    """The mean and the variance, in two passes."""
    b.share(x, range(x.ndim))
    x = widened(b, x)
    mean = mean_over(b, x, axes)
    squares = b.map(lambda v: v * v, b.map(ElementTerm.__sub__, x, mean))
    return mean, mean_over(b, squares, axes, correction)


@lowers("sum sum.dim_IntList")
def _sum(b: Lowerer, x: Lazy, dims: Dims = None, *_: Any, **__: Any) -> Lazy | None:
    dtype = b.result.dtype
    terms = b.cast(b.cast(x, dtype), computed_in(dtype) if dtype.is_float else rt.i64)
    return _as_result(b, b.reduce(terms, "sum", _axes(x, dims)))


@lowers("mean mean.dim")
def _mean(b: Lowerer, x: Lazy, dims: Dims = None, *_: Any, **__: Any) -> Lazy | None:
    need(b.result.dtype.is_float, "torch refuses a mean of ints")
    return _as_result(b, mean_over(b, b.cast(x, computed_in(b.result.dtype)), _axes(x, dims)))


def _extreme(how: str, b: Lowerer, x: Lazy, dims: Dims = None, *_: Any) -> Lazy | None:
    terms = b.cast(x, rt.i32) if x.dtype is rt.bool_ else widened(b, x)
    return _as_result(b, b.reduce(terms, how, _axes(x, dims)))


def _truth(how: str, b: Lowerer, x: Lazy, dims: Dims = None, *_: Any) -> Lazy | None:
    need(dims is None or isinstance(dims, int) or dims, "it reduces no axis")
    return _extreme(how, b, b.cast(x, rt.bool_), dims)


def _place(how: str, b: Lowerer, x: Lazy, dim: int | None = None, *_: Any) -> Lazy | None:
    need(x.dtype is not rt.bool_, "it is not lowered for bools")
    if dim is None or not x.ndim:
        x, dim = b.reshape(x, (math.prod(x.shape),)), 0
    axis = axis_of(dim, x.ndim)
    target = b.allocate(with_item(x.shape, axis, 1), rt.i64)
    found = b.call(getattr(ops, f"arg{how}"), [b.stored(x)], target, axis=axis, keepdims=True)
    return _as_result(b, found, -1)


def _with_place(how: str, b: Lowerer, x: Lazy, dim: int, *_: Any) -> list[Lazy | None]:
    place = b.results[1] and _place(how, b, x, dim)
    return [b.results[0] and _extreme(how, b, x, dim), place]


for _how, _quantifier in (("max", "any"), ("min", "all")):
    lowers(f"{_how} a{_how}")(partial(_extreme, _how))
    lowers(f"{_how}.dim")(partial(_with_place, _how))
    lowers(f"arg{_how}")(partial(_place, _how))
    lowers(f"{_quantifier} {_quantifier}.dim {_quantifier}.dims")(partial(_truth, _how))


def _spread(
    root: bool, b: Lowerer, x: Lazy, dims: Dims = None, *, correction: Any = None, **_: Any
) -> list[Lazy | None]:
    correction = 1 if correction is None else correction
    need(x.dtype.is_float and isinstance(correction, Number), "it is lowered only for floats")
    # torch adds up in f64, where squares of f32 cannot overflow.
    wide = b.cast(x, rt.f64 if rt.f64 in b.properties.dtypes else rt.f32)
    mean, spread = moments(b, wide, _axes(x, dims), correction)
    spread = b.map(partial(apply, "sqrt"), spread) if root else spread
    return [_as_result(b, v, at) for at, v in enumerate((spread, mean)[: len(b.results)])]


lowers("var.correction var_mean.correction")(partial(_spread, False))
lowers("std.correction std_mean.correction")(partial(_spread, True))


@lowers("linalg_vector_norm")
def _norm(b: Lowerer, x: Lazy, order: Number = 2, dims: Dims = None, *_: Any, **__: Any) -> Any:
    need(order in (1, 2, math.inf) and x.dtype.is_float, "only the norms 1, 2 and inf are lowered")
    x, axes = b.cast(x, computed_in(b.result.dtype)), _axes(x, dims)
    if order == 2 and any(x.shape[axis] != 1 for axis in axes):
        squares = b.reduce(b.map(lambda v: v * v, x), "sum", axes)
        return _as_result(b, b.map(partial(apply, "sqrt"), squares))
    sizes = b.map(partial(apply, "abs"), x)
    return _as_result(b, b.reduce(sizes, "sum" if order == 1 else "max", axes))


def _along(b: Lowerer, function: Any, x: Lazy, dim: int) -> Lazy:
    axis, source = axis_of(dim, x.ndim), b.stored(x)
    return b.call(
        function, [source], b.allocate(x.shape, x.dtype, order_of(b.result.strides)), axis=axis
    )


@lowers("cumsum")
def _cumsum(b: Lowerer, x: Lazy, dim: int, **_: Any) -> Lazy:
    dtype = b.result.dtype
    wide = rt.i64 if not dtype.is_float else rt.f64 if dtype is rt.f32 else computed_in(dtype)
    return b.cast(_along(b, ops.cumsum, b.cast(b.cast(x, dtype), wide), dim), dtype)


def _softmax(function: Any, b: Lowerer, x: Lazy, dim: int, *_: Any) -> Lazy:
    need(x.dtype.is_float and b.result.dtype.is_float, "torch refuses a softmax of ints")
    return _along(b, function, b.cast(x, b.result.dtype), dim)


lowers("_softmax")(partial(_softmax, ops.softmax))
lowers("_log_softmax")(partial(_softmax, ops.log_softmax))


@lowers("_safe_softmax")
def _safe_softmax(b: Lowerer, x: Lazy, dim: int, *_: Any) -> Lazy:
    """A line of only -inf gives zeros."""
    weights = _softmax(ops.softmax, b, x, dim)
    peaks = b.reduce(widened(b, x), "max", [axis_of(dim, x.ndim)])
    return b.map(lambda peak, v: where(peak.equals(-math.inf), 0, v), peaks, weights)
