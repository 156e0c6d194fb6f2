"""The ops that torch rewrites for us, in terms of those that have rules."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch._decomp import get_decompositions

from rooftile.torch.compiler.layers import encoder_layer, weight_norm

DECOMPOSED = """
    elu_backward gelu_backward glu glu_backward hardsigmoid_backward hardswish_backward
    hardtanh_backward leaky_relu_backward log_sigmoid_backward log_sigmoid_forward mish_backward
    sigmoid_backward silu_backward softplus_backward tanh_backward threshold threshold_backward
    _prelu_kernel _softmax_backward_data _log_softmax_backward_data
    native_dropout_backward native_layer_norm_backward native_group_norm_backward
    native_batch_norm_backward _native_batch_norm_legit_functional _fused_rms_norm
    nll_loss_forward nll_loss_backward nll_loss2d_forward nll_loss2d_backward
    mse_loss mse_loss_backward smooth_l1_loss huber_loss
    binary_cross_entropy_with_logits lerp nan_to_num isposinf isneginf
    logsumexp roll pixel_shuffle pixel_unshuffle
    slice_backward select_backward reflection_pad1d reflection_pad2d replication_pad1d
    replication_pad2d upsample_nearest1d upsample_nearest2d upsample_nearest3d
    unsafe_split unsafe_split_with_sizes
""".split()


@cache
def decompositions() -> dict[Any, Callable[..., Any]]:
    known = [getattr(torch.ops.aten, name) for name in DECOMPOSED if hasattr(torch.ops.aten, name)]
    return {
        **get_decompositions(known),
        torch.ops.aten._weight_norm_interface.default: weight_norm,
        torch.ops.aten._transformer_encoder_layer_fwd.default: encoder_layer,
    }
