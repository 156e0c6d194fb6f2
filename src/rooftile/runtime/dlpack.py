"""DLPack. NumPy does the work, but knows only host memory, and neither bf16 nor the 8-bit floats.

Those cross as unsigned ints of the same size, with the type code in the capsule changed on the way.
The device is changed likewise, which gives an array whose elements nobody may touch.
"""

from __future__ import annotations

import ctypes
from contextlib import suppress
from typing import Any

import numpy as np

from rooftile.ir.types import UNSIGNED, bf16, f8e4m3, f8e5m2
from rooftile.runtime.addresses import address_of, array_at

CPU, CUDA, CUDA_HOST, CUDA_MANAGED = 1, 2, 3, 13  # DLPack's device types

_UNSIGNED_CODE = 1
_CODES = {bf16.dtype: 4, f8e4m3.dtype: 10, f8e5m2.dtype: 12}
_DTYPES = {code: dtype for dtype, code in _CODES.items()}

_VERSION = 1, 0
_READ_ONLY, _COPIED = 1, 2  # flags
_IMMUTABLE = {"jax", "jaxlib", "pyarrow", "tensorflow"}  # libraries whose arrays never change


def type_word(dtype: np.dtype[Any]) -> int:
    """The four bytes of a DLDataType: its code, its bits, and one lane."""
    code = _CODES.get(dtype) or {"i": 0, "u": 1, "f": 2, "c": 5, "b": 6}[dtype.kind]
    return code | 8 * dtype.itemsize << 8 | 1 << 16


class _Tensor(ctypes.Structure):
    """The start of a DLTensor, with which an unversioned capsule begins."""

    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device", ctypes.c_int32 * 2),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
    )


class _Versioned(ctypes.Structure):
    _fields_ = (
        ("version", ctypes.c_uint32 * 2),
        ("manager", ctypes.c_void_p),
        ("deleter", ctypes.c_void_p),
        ("flags", ctypes.c_uint64),
        ("tensor", _Tensor),
    )


_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(
    ("PyCapsule_GetName", ctypes.pythonapi)
)
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def _contents(capsule: object) -> tuple[_Tensor, int | None]:
    """A capsule's tensor, which may be changed in place, and its flags if it has any."""
    name = _capsule_name(capsule)
    if name == b"dltensor":
        return _Tensor.from_address(_capsule_pointer(capsule, name)), None
    if name != b"dltensor_versioned":
        raise BufferError("its DLPack capsule has been used already")
    versioned = _Versioned.from_address(_capsule_pointer(capsule, name))
    if versioned.version[0] != _VERSION[0]:
        raise BufferError(f"it gave a capsule of DLPack {versioned.version[0]}, not {_VERSION[0]}")
    return versioned.tensor, versioned.flags


class _Relay:
    """Hands NumPy a capsule that we have already."""

    def __init__(self, capsule: object) -> None:
        self._capsule = capsule

    def __dlpack__(self, **_: Any) -> object:
        return self._capsule


def _ask(producer: Any, options: dict[str, Any]) -> tuple[object, bool]:
    """A capsule, and False if the producer would give only a copy."""
    try:
        return producer.__dlpack__(**options, max_version=_VERSION, copy=False), True
    except TypeError:  # it is older than these keywords, and never copies
        with suppress(TypeError):
            return producer.__dlpack__(**options, max_version=_VERSION), True
        return producer.__dlpack__(**options), True
    except (BufferError, RuntimeError, ValueError):  # libraries differ in which they raise
        return producer.__dlpack__(**options, max_version=_VERSION), False


def _forbids_writes(producer: Any) -> bool:
    """An unversioned capsule has no flags, so its memory is writable unless its owner says not."""
    if any(kind.__module__.partition(".")[0] in _IMMUTABLE for kind in type(producer).__mro__):
        return True
    for interface in ("__array_interface__", "__cuda_array_interface__"):
        with suppress(AttributeError, LookupError, RuntimeError, TypeError):
            return bool(getattr(producer, interface)["data"][1])
    with suppress(BufferError, TypeError, ValueError):
        return memoryview(producer).readonly
    return False


def from_producer(producer: Any, **options: Any) -> np.ndarray[Any, Any]:
    """A view of an object that has `__dlpack__`. A copy is read-only, as writes would be lost."""
    capsule, shared = _ask(producer, options)
    tensor, flags = _contents(capsule)
    tensor.device[:] = CPU, 0
    if (dtype := _DTYPES.get(tensor.code)) is not None:
        tensor.code = _UNSIGNED_CODE
    relay: Any = _Relay(capsule)
    array = np.from_dlpack(relay)
    array = array if dtype is None else array.view(dtype)
    forbidden = _forbids_writes(producer) if flags is None else flags & (_READ_ONLY | _COPIED)
    if forbidden or not shared:
        array.flags.writeable = False
    elif not array.flags.writeable:  # NumPy distrusts older capsules
        return array_at(address_of(array), array, array.shape, array.strides, True)
    return array


def to_capsule(
    array: np.ndarray[Any, Any], device: tuple[int, int] = (CPU, 0), /, **options: Any
) -> Any:
    """What `array.__dlpack__(**options)` would give if it knew every dtype and device of ours."""
    code = _CODES.get(array.dtype)
    known = array if code is None else array.view(UNSIGNED[8 * array.itemsize].dtype)
    capsule = known.__dlpack__(**options)
    tensor, _ = _contents(capsule)
    tensor.device[:] = device
    if code is not None:
        tensor.code = code
    return capsule
