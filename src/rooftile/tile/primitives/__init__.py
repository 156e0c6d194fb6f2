"""Tensor-core instructions, one call each. A device's properties say which of them it has."""

from rooftile.tile.primitives.copies import (
    Barriers,
    async_commit,
    async_copy,
    async_wait,
    bulk_copy,
    fence_shared,
)
from rooftile.tile.primitives.matrices import (
    group_commit,
    group_fence,
    group_mma,
    group_wait,
    load_matrices,
    mma,
    set_registers,
)
from rooftile.tile.primitives.pipeline import by_role, is_loader
from rooftile.tile.primitives.rings import reader_for
from rooftile.tile.primitives.swizzling import Swizzled, swizzled

__all__ = [
    "Barriers",
    "Swizzled",
    "async_commit",
    "async_copy",
    "async_wait",
    "bulk_copy",
    "by_role",
    "fence_shared",
    "group_commit",
    "group_fence",
    "group_mma",
    "group_wait",
    "is_loader",
    "load_matrices",
    "mma",
    "reader_for",
    "set_registers",
    "swizzled",
]
