"""In inference, torch runs some whole layers as one op. These give the ops inside them."""

from __future__ import annotations

import math
from typing import Any

import torch.nn.functional as F
from torch import Tensor

_PADDING_MASK = 1  # the kind of mask that has an element for each key of each sequence


def multi_head_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    width: int,
    heads: int,
    in_weight: Tensor,
    in_bias: Tensor,
    out_weight: Tensor,
    out_bias: Tensor,
    mask: Tensor | None = None,
    need_weights: bool = True,
    averages: bool = True,
    mask_kind: int | None = None,
) -> Any:
    """Any nonzero in the mask hides a key, and a query that sees no key gets NaN."""
    if not (query is key is value and query.numel()):
        return NotImplemented
    projected = F.linear(query, in_weight, in_bias).unflatten(-1, (3, heads, width // heads))
    q, k, v = projected.permute(2, 0, 3, 1, 4).unbind()
    if mask is not None:
        mask = (mask[:, None, None] if mask_kind == _PADDING_MASK else mask) != 0
    if need_weights:
        scores = (q * (width // heads) ** -0.5) @ k.mT
        weights = (scores if mask is None else scores.masked_fill(mask, -math.inf)).softmax(-1)
        mixed, weights = weights @ v, weights.mean(1) if averages else weights
    else:
        mixed = F.scaled_dot_product_attention(q, k, v, None if mask is None else ~mask)
        if mask is not None:
            mixed = mixed.masked_fill(mask.all(-1, keepdim=True), math.nan)
        weights = query.new_empty(0)
    return F.linear(mixed.transpose(1, 2).flatten(2), out_weight, out_bias), weights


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
    if not x.numel():
        return NotImplemented

    def attend(x: Tensor) -> Any:
        weights = in_weight, in_bias, out_weight, out_bias
        return multi_head_attention(x, x, x, width, heads, *weights, mask, False, True, mask_kind)[
            0
        ]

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
