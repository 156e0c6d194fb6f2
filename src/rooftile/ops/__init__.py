"""Kernels for arrays and models, written in Rooftile and tuned on first use. See docs/ops.md."""

from __future__ import annotations

from typing import TYPE_CHECKING

from rooftile import _lazy

if TYPE_CHECKING:
    from rooftile.ops._attention import attention
    from rooftile.ops._conv import conv
    from rooftile.ops._cumsum import cumsum
    from rooftile.ops._fft import fft, ifft, irfft, rfft
    from rooftile.ops._gelu import gelu
    from rooftile.ops._matmul import matmul
    from rooftile.ops._quantization import Quantized, dequantize, quantize
    from rooftile.ops._random import normal, uniform
    from rooftile.ops._reductions import (
        argmax,
        argmin,
        logsumexp,
        max,
        mean,
        min,
        prod,
        reduce,
        sum,
        var,
    )
    from rooftile.ops._rows import layer_norm, log_softmax, rms_norm, softmax
    from rooftile.ops._sort import argsort, sort
    from rooftile.ops._topk import topk
    from rooftile.ops._weights.packing import Packed, pack

__all__ = [
    "Packed",
    "Quantized",
    "argmax",
    "argmin",
    "argsort",
    "attention",
    "conv",
    "cumsum",
    "dequantize",
    "fft",
    "gelu",
    "ifft",
    "irfft",
    "layer_norm",
    "log_softmax",
    "logsumexp",
    "matmul",
    "max",
    "mean",
    "min",
    "normal",
    "pack",
    "prod",
    "quantize",
    "reduce",
    "rfft",
    "rms_norm",
    "softmax",
    "sort",
    "sum",
    "topk",
    "uniform",
    "var",
]

# Each family is imported when one of its names is first asked for.
_FAMILIES = {
    "_matmul": "matmul",
    "_conv": "conv",
    "_reductions": "sum prod mean var max min argmax argmin logsumexp reduce",
    "_cumsum": "cumsum",
    "_sort": "sort argsort",
    "_topk": "topk",
    "_rows": "softmax log_softmax layer_norm rms_norm",
    "_gelu": "gelu",
    "_fft": "fft ifft rfft irfft",
    "_attention": "attention",
    "_quantization": "Quantized quantize dequantize",
    "_weights.packing": "Packed pack",
    "_random": "uniform normal",
}

if not TYPE_CHECKING:
    __getattr__, __dir__ = _lazy.loader(globals(), _FAMILIES)
