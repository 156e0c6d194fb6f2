"""DLPack for host memory. NumPy does the work, but knows neither bf16 nor the 8-bit floats.

Those cross as unsigned ints of the same size, with the type code in the capsule changed on the way.
"""

from __future__ import annotations

import ctypes
from typing import Any

import numpy as np

from rooftile.ir.types import UNSIGNED, bf16, f8e4m3, f8e5m2

CPU, CUDA, CUDA_HOST, CUDA_MANAGED = 1, 2, 3, 13  # DLPack's device types

_UNSIGNED_CODE = 1
_CODES = {bf16.dtype: 4, f8e4m3.dtype: 10, f8e5m2.dtype: 12}
_DTYPES = {code: dtype for dtype, code in _CODES.items()}

# Where the type code lies in the struct that a capsule of each name points to.
_CODE_OFFSETS = {b"dltensor": 20, b"dltensor_versioned": 52}

_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(
    ("PyCapsule_GetName", ctypes.pythonapi)
)
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def _type_code(capsule: object) -> ctypes.c_uint8:
    name = _capsule_name(capsule)
    if name not in _CODE_OFFSETS:
        raise BufferError("its DLPack capsule has been used already")
    return ctypes.c_uint8.from_address(_capsule_pointer(capsule, name) + _CODE_OFFSETS[name])


class _AsUnsigned:
    """Passes a producer's capsule on to NumPy, and keeps the dtype that NumPy would refuse."""

    def __init__(self, producer: Any) -> None:
        self._producer = producer
        self.dtype: np.dtype[Any] | None = None

    def __dlpack__(self, **options: Any) -> Any:
        capsule = self._producer.__dlpack__(**options)
        code = _type_code(capsule)
        self.dtype = _DTYPES.get(code.value)
        if self.dtype is not None:
            code.value = _UNSIGNED_CODE
        return capsule


def from_producer(producer: Any) -> np.ndarray[Any, Any]:
    """A view of the host memory of an object that has `__dlpack__`."""
    relay: Any = _AsUnsigned(producer)
    array = np.from_dlpack(relay)
    return array if relay.dtype is None else array.view(relay.dtype)


def to_capsule(array: np.ndarray[Any, Any], **options: Any) -> Any:
    """What `array.__dlpack__(**options)` would give if it knew every dtype of ours."""
    if array.dtype not in _CODES:
        return array.__dlpack__(**options)
    capsule = array.view(UNSIGNED[8 * array.itemsize].dtype).__dlpack__(**options)
    _type_code(capsule).value = _CODES[array.dtype]
    return capsule
