"""Ops that autograd and `torch.compile` understand. See docs/torch.md."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Literal

import torch
from torch import Tensor

from rooftile.errors import LaunchError
from rooftile.torch.library import attention as _attention  # noqa: F401, since it defines the ops
from rooftile.torch.library.registration import SHORTCUTS as _SHORTCUTS

if TYPE_CHECKING:
    from rooftile.torch.compiler.explaining import Explanation

__all__ = ["attention", "explain", "layer_norm", "log_softmax", "matmul", "rms_norm", "softmax"]


def _op(name: str) -> Callable[..., Tensor]:
    """Dynamo reads this function, and must find the custom op."""
    if torch.compiler.is_dynamo_compiling():
        return getattr(torch.ops.rooftile, name).default  # type: ignore[no-any-return]
    return _SHORTCUTS[name]


def explain(compiled: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Explanation:
    """The kernels of what `torch.compile(..., backend="rooftile")` gave, and its fallbacks.

    With arguments, or if nothing has been compiled for it, it is called once and timed. Otherwise
    the kernels of all its graphs so far are timed, on made-up inputs.
    """
    from rooftile.torch.compiler import explaining  # which imports Dynamo

    return explaining.explain(compiled, *args, **kwargs)


def matmul(a: Tensor, b: Tensor) -> Tensor:
    """`a @ b`, with 1-D operands and batches that broadcast."""
    return _op("matmul")(a, b)


def softmax(x: Tensor, axis: int = -1) -> Tensor:
    """exp(x) / sum(exp(x)) along `axis`."""
    return _op("softmax")(x, axis)


def log_softmax(x: Tensor, axis: int = -1) -> Tensor:
    """x - logsumexp(x) along `axis`."""
    return _op("log_softmax")(x, axis)


def layer_norm(
    x: Tensor, weight: Tensor | None = None, bias: Tensor | None = None, eps: float = 1e-5
) -> Tensor:
    """(x - mean) / sqrt(var + eps) * weight + bias, along the last axis."""
    return _op("layer_norm")(x, weight, bias, eps)


def rms_norm(x: Tensor, weight: Tensor | None = None, eps: float = 1e-6) -> Tensor:
    """x / sqrt(mean(x * x) + eps) * weight, along the last axis."""
    return _op("rms_norm")(x, weight, eps)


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
    return _op("attention")(q, k, v, mask, end or causal, scale, window, end)
