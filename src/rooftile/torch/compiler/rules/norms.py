"""Layer, group and batch norms."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from rooftile import ops
from rooftile.ops._arguments import computed_in
from rooftile.torch.compiler.building import Lazy
from rooftile.torch.compiler.rules.reductions import moments, widened
from rooftile.torch.compiler.rules.table import Lowerer, lowers, need
from rooftile.torch.compiler.sizes import Extent
from rooftile.torch.compiler.terms import ElementTerm, apply


def _check(x: Lazy, eps: Any, *others: Lazy | None) -> None:
    types = {other.dtype for other in others if other is not None}
    agree = types <= {x.dtype} or types == {computed_in(x.dtype)}
    need(x.dtype.is_float and agree, "torch refuses these types")
    need(isinstance(eps, int | float) and 0 <= eps < math.inf, "its eps is no plain number")


def _normalised(b: Lowerer, x: Lazy, axes: Sequence[int], eps: float) -> tuple[Lazy, Lazy, Lazy]:
    """And the mean, and the reciprocal of the standard deviation."""
    mean, variance = moments(b, x, axes)
    slope = b.map(lambda v: 1 / apply("sqrt", v + eps), variance)
    return b.map(lambda v, m, s: (v.widened() - m) * s, x, mean, slope), mean, slope


def _finished(b: Lowerer, x: Lazy, weight: Lazy | None, bias: Lazy | None, *others: Lazy) -> Any:
    for function, operand in ((ElementTerm.__mul__, weight), (ElementTerm.__add__, bias)):
        x = x if operand is None else b.map(function, x, widened(b, operand))
    pairs = zip((x, *others), b.results, strict=True)
    return [form and b.reshape(b.cast(v, form.dtype), form.shape) for v, form in pairs]


@lowers("native_layer_norm")
def _layer_norm(
    b: Lowerer, x: Lazy, shape: Sequence[Extent], weight: Any, bias: Any, eps: float
) -> list[Lazy | None]:
    _check(x, eps, weight, bias)
    first = x.ndim - len(shape)
    if not b.wants_only_first():
        normals, mean, slope = _normalised(b, x, range(first, x.ndim), eps)
        return _finished(b, normals, weight, bias, mean, slope)  # type: ignore[no-any-return]
    rows = b.reshape(x, (*x.shape[:first], length := math.prod(shape)))
    vectors = [v and b.stored(b.reshape(v, (length,))) for v in (weight, bias)]
    # Rows that lie across memory, as an image's channels may, are read faster from a copy.
    source = b.stored(rows) if b.stored(rows).strides[-1] == 1 else b.stored(rows, range(rows.ndim))
    found = b.call(ops.layer_norm, [source, *vectors], b.allocate(rows.shape, x.dtype), eps=eps)
    return [b.reshape(found, x.shape), None, None]


@lowers("native_group_norm")
def _group_norm(b: Lowerer, x: Lazy, weight: Any, bias: Any, *sizes: Any) -> Any:
    images, channels, pixels, groups, eps = sizes
    _check(x, eps, weight, bias)
    need(type(channels) is int and type(groups) is int, "its channels vary from call to call")
    grouped = b.reshape(x, (images, groups, channels // groups, pixels))
    normals, mean, slope = _normalised(b, grouped, (2, 3), eps)
    weight, bias = (v and b.reshape(v, (groups, channels // groups, 1)) for v in (weight, bias))
    return _finished(b, normals, weight, bias, mean, slope)


@lowers("_native_batch_norm_legit_no_training")
def _batch_norm(
    b: Lowerer, x: Lazy, weight: Any, bias: Any, mean: Lazy, variance: Lazy, _: Any, eps: float
) -> list[Lazy | None]:
    """One scale and one shift for each channel, so that a convolution's epilogue can apply it."""
    _check(x, eps, weight, bias, mean, variance)
    scale = b.map(lambda v: 1 / apply("sqrt", v.widened() + eps), variance)
    if weight is not None:
        scale = b.map(lambda s, w: s * w.widened(), scale, weight)
    b.stored(scale)
    shift = b.map(lambda m, s: -(m.widened() * s), mean, scale)
    if bias is not None:
        shift = b.map(lambda s, v: s + v.widened(), shift, bias)
    b.stored(shift)
    columns = [b.reshape(v, (x.shape[1], *[1] * (x.ndim - 2))) for v in (scale, shift)]
    found = b.map(lambda v, s, t: apply("fma", v.widened(), s, t).to(x.dtype), x, *columns)
    return [found, None, None]
