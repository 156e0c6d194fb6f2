"""What each ATen op becomes. A rule raises `Unsupported` where torch's meaning is in doubt."""

from rooftile.torch.compiler.rules import (
    attention,
    indexing,
    norms,
    pointwise,
    pooling,
    products,
    reductions,
    views,
)

__all__ = [
    "attention",
    "indexing",
    "norms",
    "pointwise",
    "pooling",
    "products",
    "reductions",
    "views",
]
