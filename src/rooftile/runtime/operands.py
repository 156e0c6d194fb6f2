"""Sees every kind of array that users pass as an operand, without a copy.

Torch is never imported here: whoever has a tensor has imported it already.
"""

from __future__ import annotations

import math
import sys
from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np

from rooftile.errors import DeviceError, LaunchError
from rooftile.ir.types import DTYPES, DType, find_dtype
from rooftile.runtime import dlpack, registry
from rooftile.runtime.device import Device, DeviceView, Operand

_SUPPORTED = frozenset(dtype.dtype for dtype in DTYPES)
_NEVER_ARRAYS = frozenset((int, float, bool, str, tuple, list, type(None)))
_OVERLAP_WORK = 10_000  # steps spent on an exact answer, before "they may" has to do


class Pinned:
    """An operand that belongs to a device. `Array` adds what users see."""

    __slots__ = ("_device", "_operand")

    def __init__(self, operand: Operand, device: Device) -> None:
        self._operand = operand
        self._device = device


def is_array(obj: object) -> bool:
    """Whether `obj` is meant as an array. `to_operand` may still refuse it."""
    if isinstance(obj, (np.ndarray, Pinned, DeviceView)):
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
        return obj._operand
    elif torch := _torch_of(obj):
        operand = _from_torch(torch, obj, name)
    else:
        operand = _from_other(obj, name)
    if operand.dtype in _SUPPORTED:
        return operand
    if not operand.dtype.isnative:
        remedy = f"{name}.astype({name}.dtype.newbyteorder('='))"
        raise _refusal(name, f"is byte-swapped ({operand.dtype.str}): convert it with {remedy}")
    raise _unsupported(name, operand.dtype)


def _refusal(name: str, reason: str) -> LaunchError:
    return LaunchError(f"argument '{name}' {reason}")


def _unsupported(name: str, dtype: object) -> LaunchError:
    known = ", ".join(map(str, DTYPES))
    return _refusal(name, f"has the unsupported dtype {dtype}: convert it to one of {known}")


def _torch_of(obj: object) -> Any:
    """The torch module if `obj` is a tensor, and otherwise None."""
    torch = sys.modules.get("torch")
    return torch if isinstance(obj, getattr(torch, "Tensor", ())) else None


_find_torch_dtype = cache(find_dtype)


def _from_torch(torch: Any, tensor: Any, name: str) -> Operand:
    on_gpu = tensor.is_cuda
    if not on_gpu and tensor.dtype is not torch.bfloat16:  # common enough to spare the exception
        try:
            array: Operand = tensor.numpy()  # it refuses all that is checked below
            return array
        except (TypeError, RuntimeError):
            pass
    if tensor.requires_grad and torch.is_grad_enabled():
        remedy = f"pass {name}.detach(), or call under torch.no_grad()"
        raise _refusal(name, f"requires grad, and no gradient would be recorded: {remedy}")
    if tensor.layout is not torch.strided or tensor.is_nested:
        raise _refusal(name, "is a sparse or nested tensor: pass a dense one")
    if tensor.is_meta:
        raise _refusal(name, "is a meta tensor, which has no data")
    dtype = _find_torch_dtype(tensor.dtype)
    if dtype is None:
        raise _unsupported(name, tensor.dtype)
    if tensor.is_neg():
        raise _refusal(name, f"is a lazily negated view: pass {name}.resolve_neg()")
    if on_gpu:
        return _adopted(tensor, tensor.get_device())
    if not tensor.is_cpu:
        return _from_dlpack(tensor.detach(), name)
    try:
        bits: np.ndarray[Any, Any] = tensor.view(getattr(torch, f"int{dtype.bits}")).numpy()
    except (TypeError, RuntimeError) as error:
        raise _refusal(name, f"is a tensor whose memory cannot be reached: {error}") from None
    return bits.view(dtype.dtype)


def _from_other(obj: Any, name: str) -> Operand:
    if isinstance(obj, DeviceView):
        return obj
    if isinstance(obj, np.ndarray):
        if isinstance(obj, getattr(sys.modules.get("numpy.ma"), "MaskedArray", ())):
            reason = f"is a masked array, and its mask would be ignored: pass {name}.filled(...)"
            raise _refusal(name, reason)
        return np.asarray(obj)
    if not is_array(obj):
        reason = f"must be an array, not {type(obj).__name__}: make one with np.asarray({name})"
        raise _refusal(name, reason)
    if hasattr(type(obj), "__dlpack__"):
        return _from_dlpack(obj, name)
    try:
        return np.asarray(memoryview(obj))
    except (ValueError, BufferError, NotImplementedError) as error:
        raise _refusal(name, f"is a buffer that cannot be read as an array: {error}") from None


def _from_dlpack(obj: Any, name: str) -> Operand:
    try:
        kind, index = obj.__dlpack_device__()
        if kind in (dlpack.CPU, dlpack.CUDA_HOST):
            return dlpack.from_producer(obj)
    except (AttributeError, BufferError, RuntimeError, TypeError, ValueError) as error:
        raise _refusal(name, f"cannot be shared through DLPack: {error}") from None
    if kind not in (dlpack.CUDA, dlpack.CUDA_MANAGED):
        raise _refusal(name, f"is on an unsupported device (DLPack type {kind}): move it first")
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
    if type(obj) is not np.ndarray and (torch := _torch_of(obj)):
        torch.autograd.graph.increment_version(obj)


def allocate(device: Device, shape: tuple[int, ...], dtype: DType) -> Operand:
    try:
        return device._allocate(shape, dtype)
    except LaunchError:  # a ValueError too, but it has a cause of its own
        raise
    except (MemoryError, ValueError) as error:  # NumPy's ValueError: past the address space
        raise _no_room(device, shape, dtype) from error


def _no_room(where: object, shape: tuple[int, ...], dtype: DType) -> DeviceError:
    size = math.prod(shape) * dtype.itemsize
    return DeviceError(f"{where} is out of memory for {dtype} of shape {shape} ({size:,} bytes)")


def empty_like_kind(obj: Any, shape: tuple[int, ...], dtype: DType | np.dtype[Any]) -> Any:
    """A new dense array of `obj`'s kind and device. Unknown kinds give NumPy's or ours."""
    if isinstance(obj, np.ndarray):
        try:
            return np.empty(shape, dtype.dtype if isinstance(dtype, DType) else dtype)
        except (MemoryError, ValueError):
            pass  # reported below
    element = find_dtype(dtype)
    assert element is not None
    if isinstance(obj, Pinned):
        return type(obj)(allocate(obj._device, shape, element), obj._device)
    if torch := _torch_of(obj):
        try:
            return torch.empty(shape, dtype=_torch_dtype(torch, element), device=obj.device)
        except RuntimeError as error:
            raise _no_room(obj.device, shape, element) from error
    cupy: Any = sys.modules.get("cupy")
    if cupy and issubclass(type(obj), cupy.ndarray):
        try:
            with obj.device:
                return cupy.empty(shape, element.dtype)
        except MemoryError as error:
            raise _no_room(obj.device, shape, element) from error
    operand = allocate(device_of(to_operand(obj, "like")), shape, element)
    if isinstance(operand, np.ndarray):
        return operand
    from rooftile.runtime.array import Array  # which imports this module

    return Array(operand, operand.device)


_torch_dtypes: dict[str, Any] = {}  # NumPy takes microseconds to name a dtype


def _torch_dtype(torch: Any, dtype: DType) -> Any:
    if dtype.name not in _torch_dtypes:
        _torch_dtypes[dtype.name] = getattr(torch, dtype.dtype.name)
    return _torch_dtypes[dtype.name]


class _Memory:
    """Shows NumPy an address, and keeps its owner alive."""

    def __init__(self, owner: object, interface: dict[str, Any]) -> None:
        self.owner = owner
        self.__array_interface__ = interface


def _array_at(
    address: int, like: Operand, shape: Sequence[int], strides: Sequence[int], writeable: bool
) -> np.ndarray[Any, Any]:
    interface = {
        "version": 3,
        "data": (address, not writeable),
        "typestr": f"u{like.dtype.itemsize}",  # bf16 and the 8-bit floats have none of their own
        "shape": tuple(shape),
        "strides": tuple(strides),
    }
    return np.asarray(_Memory(like, interface)).view(like.dtype)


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
    address = operand.__array_interface__["data"][0] + offset_bytes
    return _array_at(address, operand, shape, strides, operand.flags.writeable)


def layout_of(operand: Operand) -> np.ndarray[Any, Any]:
    """An array on which NumPy can do `operand`'s address arithmetic. Never touch its elements.

    It lies at the `address` of a view's memory. Memory with none gets a made-up one.
    """
    if isinstance(operand, np.ndarray):
        return operand
    address = getattr(operand.memory, "address", 0) or 1 << 62
    return _array_at(address + operand.offset, operand, operand.shape, operand.strides, False)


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
