"""Ops that autograd and `torch.compile` understand. See docs/torch.md."""

from __future__ import annotations

from typing import Literal

from torch import Tensor

from rooftile.errors import LaunchError
from rooftile.torch.library import definitions as _definitions
from rooftile.torch.library.attention import attention as _attention

__all__ = ["attention", "layer_norm", "log_softmax", "matmul", "rms_norm", "softmax"]


def matmul(a: Tensor, b: Tensor) -> Tensor:
    """`a @ b`, with 1-D operands and batches that broadcast."""
    return _definitions.matmul(a, b)


def softmax(x: Tensor, axis: int = -1) -> Tensor:
    """exp(x) / sum(exp(x)) along `axis`."""
    return _definitions.softmax(x, axis)


def log_softmax(x: Tensor, axis: int = -1) -> Tensor:
    """x - logsumexp(x) along `axis`."""
    return _definitions.log_softmax(x, axis)


def layer_norm(
    x: Tensor, weight: Tensor | None = None, bias: Tensor | None = None, eps: float = 1e-5
) -> Tensor:
    """(x - mean) / sqrt(var + eps) * weight + bias, along the last axis."""
    return _definitions.layer_norm(x, weight, bias, eps)


def rms_norm(x: Tensor, weight: Tensor | None = None, eps: float = 1e-6) -> Tensor:
    """x / sqrt(mean(x * x) + eps) * weight, along the last axis."""
    return _definitions.rms_norm(x, weight, eps)


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    mask: Tensor | None = None,
    causal: bool | Literal["end"] = False,
    window: int | None = None,
    scale: float | None = None,
) -> Tensor:
    """As `rooftile.ops.attention`. `q`, `k`, `v` and a mask of floats get gradients."""
    end = isinstance(causal, str)  # a schema has no type for a bool or a string
    if end and causal != "end":
        raise LaunchError(f'attention: causal must be True, False or "end", not {causal!r}')
    return _attention(q, k, v, mask, end or causal, scale, window, end)
