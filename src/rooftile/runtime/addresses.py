"""Shows NumPy memory that is known by its address."""

from __future__ import annotations

import ctypes
from collections.abc import Sequence
from typing import Any

import numpy as np

from rooftile.runtime.device import Operand

_DATA = object.__basicsize__  # where an ndarray keeps its address
_word_at = ctypes.c_int64.from_address


class _Memory:
    def __init__(self, owner: object, interface: dict[str, Any]) -> None:
        self.owner = owner
        self.__array_interface__ = interface


def address_of(array: np.ndarray[Any, Any]) -> int:
    return _word_at(id(array) + _DATA).value


def array_at(
    address: int, like: Operand, shape: Sequence[int], strides: Sequence[int], writeable: bool
) -> np.ndarray[Any, Any]:
    """It has the dtype of `like`, and keeps `like` alive."""
    interface = {
        "version": 3,
        "data": (address, not writeable),
        "typestr": f"V{like.dtype.itemsize}",  # bf16 and the 8-bit floats have none of their own
        "shape": tuple(shape),
        "strides": tuple(strides),
    }
    return np.asarray(_Memory(like, interface)).view(like.dtype)
