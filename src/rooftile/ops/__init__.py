"""Kernels for arrays and models, written in Rooftile and tuned on first use. See docs/ops.md."""

from __future__ import annotations

import importlib
from typing import Any

# Each family is imported when one of its names is first asked for.
_FAMILIES = {
    "_matmul": "matmul",
    "_conv": "conv",
    "_reductions": "sum prod mean var max min argmax argmin logsumexp reduce",
    "_cumsum": "cumsum",
    "_topk": "topk",
    "_rows": "softmax log_softmax layer_norm rms_norm",
    "_gelu": "gelu",
    "_attention": "attention",
    "_quantization": "Quantized quantize dequantize",
    "_random": "uniform normal",
}
_HOMES = {name: family for family, names in _FAMILIES.items() for name in names.split()}

__all__ = sorted(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    found = globals()[name] = getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
    return found


def __dir__() -> list[str]:
    return __all__
