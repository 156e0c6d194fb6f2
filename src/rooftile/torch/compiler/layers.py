"""Layers that torch runs as one op, in terms of the ops inside them."""

from __future__ import annotations

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

_PADDING_MASK = 1  # the kind of mask that has an element for each key of each sequence


def encoder_layer(
    x: Tensor,
    width: int,
    heads: int,
    in_weight: Tensor,
    in_bias: Tensor,
    out_weight: Tensor,
    out_bias: Tensor,
    uses_gelu: bool,
    norms_first: bool,
    eps: float,
    first_scale: Tensor,
    first_shift: Tensor,
    second_scale: Tensor,
    second_shift: Tensor,
    up_weight: Tensor,
    up_bias: Tensor,
    down_weight: Tensor,
    down_bias: Tensor,
    mask: Tensor | None = None,
    mask_kind: int | None = None,
) -> Any:
    """Any nonzero in the mask hides a key, and a query that sees no key gets NaN."""
    if not x.numel():
        return NotImplemented
    if mask is not None:
        mask = (mask[:, None, None] if mask_kind == _PADDING_MASK else mask) != 0

    def attend(x: Tensor) -> Tensor:
        projected = F.linear(x, in_weight, in_bias).unflatten(-1, (3, heads, width // heads))
        q, k, v = projected.permute(2, 0, 3, 1, 4).unbind()
        mixed = F.scaled_dot_product_attention(q, k, v, None if mask is None else ~mask)
        if mask is not None:
            mixed = mixed.masked_fill(mask.all(-1, keepdim=True), math.nan)
        return F.linear(mixed.transpose(1, 2).flatten(2), out_weight, out_bias)

    def feed_forward(x: Tensor) -> Tensor:
        hidden = F.linear(x, up_weight, up_bias)
        return F.linear(F.gelu(hidden) if uses_gelu else hidden.relu(), down_weight, down_bias)

    norms = (first_scale, first_shift), (second_scale, second_shift)
    for block, norm in zip((attend, feed_forward), norms, strict=True):
        if norms_first:
            x = block(F.layer_norm(x, (width,), *norm, eps)) + x
        else:
            x = F.layer_norm(block(x) + x, (width,), *norm, eps)
    return x


def weight_norm(direction: Tensor, length: Tensor, dim: int = 0) -> Any:
    """And the norms. torch's own decomposition takes a vector's elements all together."""
    others = [axis for axis in range(direction.ndim) if axis != dim]
    if not others or direction.dtype not in (torch.float32, torch.float64):
        return NotImplemented
    norms = torch.linalg.vector_norm(direction, dim=others, keepdim=True)
    return direction * (length.reshape(norms.shape) / norms), norms.reshape(length.shape)
