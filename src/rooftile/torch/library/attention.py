"""Registers attention. To train, it is an op that also gives what the backward pass needs."""

from __future__ import annotations

from typing import Any

import torch

from rooftile import ops
from rooftile.ops._attention import attention_gradients, attention_with_totals
from rooftile.torch.library.definitions import sum_to
from rooftile.torch.library.registration import define

_OPERANDS = "Tensor q, Tensor k, Tensor v, Tensor? mask, bool causal, float? scale"


def _for_ops(inputs: tuple[Any, ...]) -> tuple[Any, ...]:
    """The arguments of a schema here, as the functions of `ops` take them."""
    q, k, v, mask, causal, scale, window, end, *others = inputs
    return q, k, v, mask, "end" if causal and end else causal, window, scale, *others


def _with_defaults(inputs: tuple[Any, ...]) -> tuple[Any, ...]:
    """The dispatcher leaves out the last arguments where they have their defaults."""
    return *inputs, *(None, False)[len(inputs) - 6 :]


def _result_like(q: Any, k: Any, v: Any, *_: Any) -> Any:
    grouped = q.ndim > 2 and q.shape[-3] != 1
    shared = ((*x.shape[:-3], 1) if grouped else x.shape[:-2] for x in (k, v))
    return q.new_empty((*torch.broadcast_shapes(q.shape[:-2], *shared), q.shape[-2], v.shape[-1]))


def _wide_like(out: Any, rows: int, columns: int) -> Any:
    dtype = torch.promote_types(out.dtype, torch.float32)
    return out.new_empty((*out.shape[:-2], rows, columns), dtype=dtype)


def _with_totals_like(*inputs: Any) -> list[Any]:
    out = _result_like(*inputs)
    return [out, _wide_like(out, 2, out.shape[-2])]


def _gradients_like(q: Any, k: Any, v: Any, *others: Any) -> list[Any]:
    *_, grad, of_scores = others
    matrices = q.shape[-2:], k.shape[-2:], v.shape[-2:], (q.shape[-2], k.shape[-2])
    return [_wide_like(grad, *matrix) for matrix in matrices[: 3 + of_scores]]


_gradients = define(
    f"_attention_gradients({_OPERANDS}, SymInt? window, bool end, Tensor out, Tensor totals, "
    "Tensor grad, bool of_scores) -> Tensor[]",
    lambda *inputs: attention_gradients(*_for_ops(inputs)),
    _gradients_like,
)


def _keep(ctx: Any, inputs: tuple[Any, ...], output: list[Any]) -> None:
    ctx.options = inputs[4:]
    ctx.mark_non_differentiable(output[1])
    ctx.save_for_backward(*inputs[:4], *output)


def _summed_to(gradient: Any, like: Any, grouped: bool) -> Any:
    """Undo a broadcast, and if the heads may be `grouped`, their sharing."""
    shape = like.shape
    if grouped and like.ndim > 2 and 1 < shape[-3] < gradient.shape[-3]:
        gradient, shape = gradient.unflatten(-3, (shape[-3], -1)), (*shape[:-2], 1, *shape[-2:])
    if gradient.shape != shape:
        gradient = sum_to(gradient, shape)
    return gradient.reshape(like.shape).to(like.dtype)


def _backward(ctx: Any, grad: Any, _: Any) -> tuple[Any, ...]:
    (*operands, out, totals), wanted = ctx.saved_tensors, ctx.needs_input_grad
    found = _gradients(*operands, *ctx.options, out, totals, grad, wanted[3])
    sums = [
        _summed_to(found[n], x, n in (1, 2)) if wanted[n] else None for n, x in enumerate(operands)
    ]
    return *sums, *[None] * len(ctx.options)


_with_totals = define(
    f"_attention_with_totals({_OPERANDS}, SymInt? window, bool end) -> Tensor[]",
    lambda *inputs: attention_with_totals(*_for_ops(inputs)),
    _with_totals_like,
    _backward,
    _keep,
)


def _run(*inputs: Any) -> Any:
    q, k, v, mask, causal, window, scale = _for_ops(_with_defaults(inputs))
    return ops.attention(q, k, v, mask=mask, causal=causal, window=window, scale=scale)


attention = define(
    f"attention({_OPERANDS}, SymInt? window=None, bool end=False) -> Tensor",
    _run,
    _result_like,
    training=lambda *inputs: _with_totals(*_with_defaults(inputs))[0],
)
