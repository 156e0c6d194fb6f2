"""Sees every kind of array that users pass as an operand, without a copy."""

from __future__ import annotations

import math
import sys
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from rooftile.errors import DeviceError, LaunchError
from rooftile.ir.types import ARRAY_DTYPES, DType
from rooftile.runtime import dlpack, registry, tensors
from rooftile.runtime.addresses import address_of, array_at
from rooftile.runtime.device import Device, DeviceView, Operand
from rooftile.runtime.tensors import PLAIN, Loan, torch_of

_SUPPORTED = frozenset(dtype.dtype for dtype in ARRAY_DTYPES)
_NEVER_ARRAYS = frozenset((int, float, complex, bool, str, tuple, list, type(None)))
_OVERLAP_WORK = 10_000  # steps spent on an exact answer, before "they may" has to do


class Pinned:
    """An operand that belongs to a device. `Array` adds what users see.

    If the memory is a torch tensor's, `lender` is its loan and the bytes from its first element to
    ours. Torch may move or free the memory, so `_known` then tells only the shape and strides.
    """

    __slots__ = ("_device", "_known", "_lender")

    def __init__(
        self, operand: Operand, device: Device, lender: tuple[Loan, int] | None = None
    ) -> None:
        self._known = operand
        self._device = device
        self._lender = lender

    @property
    def _operand(self) -> Operand:
        return self._known if self._lender is None else to_operand(self, "array")


def is_array(obj: object) -> bool:
    """Whether `obj` is meant as an array. `to_operand` may still refuse it."""
    if isinstance(obj, (np.ndarray, Pinned, DeviceView)) or type(obj) in PLAIN:
        return True
    if type(obj) in _NEVER_ARRAYS or isinstance(obj, np.generic):
        return False
    if hasattr(type(obj), "__dlpack__"):
        return True
    try:
        memoryview(obj)  # type: ignore[arg-type]
    except TypeError:
        return False
    except (ValueError, BufferError):  # a buffer that is closed
        pass
    return True


def to_operand(obj: Any, name: str) -> Operand:
    """A view of `obj`'s own memory. `name` is the argument's, for errors."""
    if type(obj) is np.ndarray:
        operand: Operand = obj
    elif isinstance(obj, Pinned):
        if obj._lender is None or obj._lender[0].is_as_it_was():
            return obj._known
        (loan, offset), known = obj._lender, obj._known
        return as_strided(to_operand(loan.tensor, name), known.shape, known.strides, offset)
    elif torch := PLAIN.get(type(obj)) or torch_of(obj):
        if (view := tensors.host_view(torch, obj, name)) is not None:
            return view
        return _adopted(obj, obj.get_device()) if obj.is_cuda else _from_dlpack(obj.detach(), name)
    else:
        operand = _from_other(obj, name)
    if operand.dtype in _SUPPORTED:
        return operand
    if not operand.dtype.isnative:
        remedy = f"{name}.astype({name}.dtype.newbyteorder('='))"
        raise _refusal(name, f"is byte-swapped ({operand.dtype.str}): convert it with {remedy}")
    types = ", ".join(map(str, ARRAY_DTYPES))
    raise _refusal(name, f"has the unsupported dtype {operand.dtype}: convert it to one of {types}")


def _refusal(name: str, reason: str) -> LaunchError:
    return LaunchError(f"argument '{name}' {reason}")


def _from_other(obj: Any, name: str) -> Operand:
    if isinstance(obj, DeviceView):
        return obj
    if isinstance(obj, np.ndarray):
        if isinstance(obj, getattr(sys.modules.get("numpy.ma"), "MaskedArray", ())):
            reason = f"is a masked array, and its mask would be ignored: pass {name}.filled(0)"
            raise _refusal(name, reason)
        return np.asarray(obj)
    if not is_array(obj):
        raise _refusal(name, f"must be an array, not {type(obj).__name__}: {_to_array(obj, name)}")
    if hasattr(type(obj), "__dlpack__"):
        return _from_dlpack(obj, name)
    try:
        return np.asarray(memoryview(obj))
    except (ValueError, BufferError, NotImplementedError) as error:
        raise _refusal(name, f"is a buffer that cannot be read as an array: {error}") from None


def _to_array(obj: object, name: str) -> str:
    """How to make an array of `obj`. Of most objects, `np.asarray` makes one that we refuse."""
    kind = type(obj)  # a tracer's proxy claims to have every attribute
    for method in ("toarray", "todense"):  # of a sparse matrix
        if hasattr(kind, method):
            return f"pass {name}.{method}()"
    convertible = isinstance(obj, int | float | list | tuple | range)
    if convertible or hasattr(kind, "__array__") or "__array_interface__" in dir(obj):
        return f"make one with np.asarray({name})"
    return "pass a NumPy array, a torch tensor or an rt.Array"


def _from_dlpack(obj: Any, name: str) -> Operand:
    try:
        kind, index = obj.__dlpack_device__()
        if kind in (dlpack.CPU, dlpack.CUDA_HOST):
            return dlpack.from_producer(obj)
    except (AttributeError, BufferError, RuntimeError, TypeError, ValueError) as error:
        raise _refusal(name, f"cannot be shared through DLPack: {error}") from None
    if kind not in (dlpack.CUDA, dlpack.CUDA_MANAGED):
        raise _refusal(
            name, f"is on an unsupported device (DLPack type {kind}): move it to the CPU"
        )
    return _adopted(obj, index)


def _adopted(obj: Any, index: int) -> DeviceView:
    owner: Any = registry.device(f"cuda:{index}")
    view: DeviceView = owner._adopt(obj)
    return view


def pinned_device(obj: object) -> Device | None:
    """The device that `obj` must run on. None for plain host arrays, which follow the settings."""
    if isinstance(obj, Pinned):
        return obj._device
    return obj.device if isinstance(obj, DeviceView) else None


def device_of(operand: Operand) -> Device:
    return operand.device if isinstance(operand, DeviceView) else registry.host_device()


def note_written(obj: object) -> None:
    """Tell autograd that a tensor has changed, so that it refuses to use a stale saved copy."""
    if isinstance(obj, Pinned):
        if obj._lender:
            loan = obj._lender[0]
            loan.native._increment_version((loan.tensor,))
    elif torch := torch_of(obj):
        torch._C._increment_version((obj,))  # its public wrapper takes three times as long


def allocate(device: Device, shape: tuple[int, ...], dtype: DType) -> Operand:
    try:
        return device._allocate(shape, dtype)
    except LaunchError:  # a ValueError too, but it has a cause of its own
        raise
    except (MemoryError, ValueError) as error:  # NumPy's ValueError: past the address space
        raise no_room(device, shape, dtype) from error


def no_room(where: object, shape: tuple[int, ...], dtype: DType) -> DeviceError:
    size = math.prod(shape) * dtype.itemsize
    return DeviceError(f"{where} is out of memory for {dtype} of shape {shape} ({size:,} bytes)")


def as_strided(
    operand: Operand, shape: Sequence[int], strides: Sequence[int], offset_bytes: int = 0
) -> Operand:
    """Another view of the elements of `operand`. Strides are in bytes."""
    if isinstance(operand, DeviceView):
        offset = operand.offset + offset_bytes
        return replace(operand, offset=offset, shape=tuple(shape), strides=tuple(strides))
    if operand.flags.forc:
        try:
            return np.ndarray(shape, operand.dtype, operand, offset_bytes, strides)
        except (TypeError, ValueError):
            pass  # NumPy also wants the strides of an empty view to stay inside the memory
    address = address_of(operand) + offset_bytes
    return array_at(address, operand, shape, strides, operand.flags.writeable)


def as_parts(operand: Operand) -> Operand:
    """A complex operand as floats, with one more axis for the real and the imaginary part."""
    part = np.dtype(f"f{operand.dtype.itemsize // 2}")
    if isinstance(operand, np.ndarray):
        return operand[..., None].view(part)
    shape, strides = (*operand.shape, 2), (*operand.strides, part.itemsize)
    return replace(operand, shape=shape, strides=strides, dtype=part)


def layout_of(operand: Operand) -> np.ndarray[Any, Any]:
    """An array on which NumPy can do `operand`'s address arithmetic. Never touch its elements.

    It lies at the `address` of a view's memory. Memory with none gets a made-up one.
    """
    if isinstance(operand, np.ndarray):
        return operand
    address = getattr(operand.memory, "address", 0) or 1 << 62
    return array_at(address + operand.offset, operand, operand.shape, operand.strides, False)


def overlap(a: Operand, b: Operand) -> bool:
    """Whether two operands may share a byte."""
    if isinstance(a, DeviceView) or isinstance(b, DeviceView):
        if not (isinstance(a, DeviceView) and isinstance(b, DeviceView) and a.device is b.device):
            return False
        if a.memory is not b.memory and not hasattr(a.memory, "address"):
            return False
        a, b = layout_of(a), layout_of(b)
    try:
        return bool(np.shares_memory(a, b, _OVERLAP_WORK))  # type: ignore[arg-type]
    except (np.exceptions.TooHardError, OverflowError):
        return True


def overlaps_itself(operand: Operand) -> bool:
    """Whether two of an operand's elements may share a byte, as those of a broadcast array do."""
    if (isinstance(operand, np.ndarray) and operand.flags.forc) or 0 in operand.shape:
        return False
    itemsize = operand.dtype.itemsize
    axes = sorted((abs(s), n) for s, n in zip(operand.strides, operand.shape, strict=True) if n > 1)
    span = itemsize
    for stride, extent in axes:
        if stride < span:
            break
        span += stride * (extent - 1)
    else:
        return False  # each axis steps over all of the finer ones
    if math.prod(operand.shape) > _OVERLAP_WORK:
        return True
    offsets = np.zeros(1, np.int64)
    for stride, extent in axes:
        offsets = np.add.outer(offsets, stride * np.arange(extent)).ravel()
    return bool((np.diff(np.sort(offsets)) < itemsize).any())
