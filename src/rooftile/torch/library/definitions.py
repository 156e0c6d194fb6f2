"""Registers the ops as `torch.ops.rooftile.*`, with their shapes and their gradients.

The compiler traces a backward function, so each step of one that reads memory is an op too.
"""

from __future__ import annotations

from functools import partial
from typing import Any

import torch

from rooftile import ops
from rooftile.ops._rows import gradients
from rooftile.torch.library.registration import define


def _like_first(x: Any, *_: Any) -> Any:
    return x.new_empty(x.shape)  # dense, whatever the strides of `x`


def _sum_to(x: Any, shape: list[int]) -> Any:
    """Undo a broadcast."""
    whole = (*[1] * (x.ndim - len(shape)), *shape)
    axes = tuple(axis for axis, n in enumerate(whole) if n != x.shape[axis])
    return ops.sum(x, axes).reshape(shape)


def _keep_shape(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
    ctx.shape = inputs[0].shape


sum_to = define(
    "_sum_to(Tensor x, SymInt[] shape) -> Tensor",
    _sum_to,
    lambda x, shape: x.new_empty(shape),
    lambda ctx, grad: (grad.expand(ctx.shape), None),
    _keep_shape,
)


def _product_like(a: Any, b: Any) -> Any:
    batches = torch.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    shape = (*batches, *a.shape[-2:-1], *b.shape[1:][-1:])
    dtype = torch.promote_types(a.dtype, b.dtype)
    return a.new_empty(shape, dtype=torch.int32 if dtype is torch.int8 else dtype)


def _summed_product(a: Any, b: Any, like: Any) -> Any:
    """`a @ b`, summed over the batches that `like` lacks."""
    if like.ndim == 2 and a.ndim > 2:  # one longer sum, with no matrix for each batch
        return matmul(a.mT.flatten(0, -2).mT, b.flatten(0, -2))
    product = matmul(a, b)
    return product if product.shape == like.shape else sum_to(product, like.shape)


def _matmul_backward(ctx: Any, grad: Any) -> tuple[Any, Any]:
    a, b = ctx.saved_tensors
    lhs, rhs = a[None] if a.ndim == 1 else a, b[:, None] if b.ndim == 1 else b
    grad = grad.unsqueeze(-1) if b.ndim == 1 else grad
    grad = grad.unsqueeze(-2) if a.ndim == 1 else grad
    wants_a, wants_b = ctx.needs_input_grad
    return (
        _summed_product(grad, rhs.mT, lhs).reshape(a.shape) if wants_a else None,
        _summed_product(lhs.mT, grad, rhs).reshape(b.shape) if wants_b else None,
    )


matmul = define(
    "matmul(Tensor a, Tensor b) -> Tensor",
    lambda a, b: ops.matmul(a, b),
    _product_like,
    _matmul_backward,
    lambda ctx, inputs, output: ctx.save_for_backward(*inputs),
)


softmax_gradient = define(
    "_softmax_gradient(Tensor y, Tensor grad, int axis, bool log) -> Tensor",
    gradients.softmax_gradient,
    _like_first,
)


def _keep_result(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
    ctx.axis = inputs[1]
    ctx.save_for_backward(output)


def _softmax_backward(log: bool, ctx: Any, grad: Any) -> tuple[Any, None]:
    return softmax_gradient(*ctx.saved_tensors, grad, ctx.axis, log), None


softmax, log_softmax = (
    define(
        f"{op.__name__}(Tensor x, int axis) -> Tensor",
        op,
        _like_first,
        partial(_softmax_backward, op is ops.log_softmax),
        _keep_result,
    )
    for op in (ops.softmax, ops.log_softmax)
)


def _norm_gradients_like(
    x: Any, grad: Any, weight: Any, eps: float, centred: bool, shares: bool
) -> list[Any]:
    dtypes = x.dtype, torch.promote_types(x.dtype, torch.float32)
    return [x.new_empty(x.shape, dtype=dtype) for dtype in dtypes[: 1 + shares]]


norm_gradient = define(
    "_norm_gradient(Tensor x, Tensor grad, Tensor? weight, float eps, bool centred, bool shares)"
    " -> Tensor[]",
    gradients.norm_gradient,
    _norm_gradients_like,
)


def _keep_norm(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
    ctx.eps = inputs[-1]
    ctx.bias_dtype = getattr(inputs[2], "dtype", None)
    ctx.save_for_backward(*inputs[:2])


def _norm_backward(centred: bool, ctx: Any, grad: Any) -> tuple[Any, ...]:
    (x, weight), wanted = ctx.saved_tensors, ctx.needs_input_grad
    of_x, *shares = norm_gradient(x, grad, weight, ctx.eps, centred, wanted[1])
    of_weight = sum_to(shares[0], x.shape[-1:]) if wanted[1] else None
    if not centred:
        return of_x, of_weight, None
    of_bias = None
    if wanted[2]:  # a wide bias of a narrow `x` has a wide gradient
        of_bias = sum_to(grad.to(torch.promote_types(grad.dtype, ctx.bias_dtype)), x.shape[-1:])
    return of_x, of_weight, of_bias, None


layer_norm = define(
    "layer_norm(Tensor x, Tensor? weight, Tensor? bias, float eps) -> Tensor",
    ops.layer_norm,
    _like_first,
    partial(_norm_backward, True),
    _keep_norm,
)
rms_norm = define(
    "rms_norm(Tensor x, Tensor? weight, float eps) -> Tensor",
    ops.rms_norm,
    _like_first,
    partial(_norm_backward, False),
    _keep_norm,
)
