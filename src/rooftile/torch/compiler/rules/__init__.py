"""What each ATen op becomes. A rule raises `Unsupported` where torch's meaning is in doubt."""

from rooftile.torch.compiler.rules import (
    attention,
    indexing,
    norms,
    own_ops,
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
    "own_ops",
    "pointwise",
    "pooling",
    "products",
    "reductions",
    "views",
]
