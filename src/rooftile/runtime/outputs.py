"""New arrays for an op's results, of the kind that its caller passed."""

from __future__ import annotations

import sys
from functools import cache
from typing import Any

import numpy as np

from rooftile.ir.types import DType, find_dtype
from rooftile.runtime import tensors
from rooftile.runtime.array import Array
from rooftile.runtime.device import Operand
from rooftile.runtime.operands import Pinned, allocate, device_of, no_room, to_operand
from rooftile.runtime.tensors import PLAIN, torch_of


@cache
def _element(dtype: DType | np.dtype[Any]) -> DType:
    element = find_dtype(dtype)
    assert element is not None
    return element


def empty_like_kind(obj: Any, shape: tuple[int, ...], dtype: DType | np.dtype[Any]) -> Any:
    """A new dense array of `obj`'s kind and device. Unknown kinds give NumPy's or ours."""
    if isinstance(obj, np.ndarray):
        try:
            return np.empty(shape, dtype.dtype if isinstance(dtype, DType) else dtype)
        except (MemoryError, ValueError):
            pass  # reported below
    elif isinstance(obj, Pinned):
        return type(obj)(allocate(obj._device, shape, _element(dtype)), obj._device)
    elif torch := torch_of(obj):
        try:
            kind = tensors.torch_dtype(torch, dtype)
            return torch.empty(size=shape, dtype=kind, device=obj.device)  # by name is faster
        except RuntimeError as error:
            raise no_room(obj.device, shape, _element(dtype)) from error
    element = _element(dtype)
    cupy: Any = sys.modules.get("cupy")
    if cupy and issubclass(type(obj), cupy.ndarray):
        try:
            with obj.device:
                return cupy.empty(shape, element.dtype)
        except MemoryError as error:
            raise no_room(obj.device, shape, element) from error
    operand = allocate(device_of(to_operand(obj, "like")), shape, element)
    if isinstance(operand, np.ndarray):
        return operand
    return Array(operand, operand.device)


def operand_of_new(array: Any, shape: tuple[int, ...], dtype: np.dtype[Any], name: str) -> Operand:
    """`to_operand` for what `empty_like_kind` has just made."""
    if isinstance(array, Pinned):
        return array._known
    view = tensors.view_of_new(array, shape, dtype) if type(array) in PLAIN else None
    return to_operand(array, name) if view is None else view
