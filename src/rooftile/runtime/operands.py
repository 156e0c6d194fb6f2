"""Sees every kind of array that users pass as an operand, without a copy."""

from __future__ import annotations

import math
import sys
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, TypeAlias, TypeVar, cast

import numpy as np

from rooftile.errors import DeviceError, LaunchError
from rooftile.ir.types import ARRAY_DTYPES, DType
from rooftile.runtime import dlpack, registry, tensors
from rooftile.runtime.addresses import address_of, array_at
from rooftile.runtime.device import Device, DeviceView, Operand
from rooftile.runtime.settings import current
from rooftile.runtime.symbolic.arrays import Disguised, Ints, StandIn
from rooftile.runtime.symbolic.numbers import value_of
from rooftile.runtime.tensors import PLAIN, Loan, torch_of

ArrayView: TypeAlias = "Operand | StandIn"
_View = TypeVar("_View", bound="ArrayView")

WRITEABLE = 0x400  # NumPy's flag. `flags.writeable` warns for what `broadcast_arrays` gives
_SUPPORTED = frozenset(dtype.dtype for dtype in ARRAY_DTYPES)
_NEVER_ARRAYS = frozenset((int, float, complex, bool, str, tuple, list, type(None)))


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
    if isinstance(obj, (np.ndarray, Pinned, DeviceView, StandIn, Disguised)) or type(obj) in PLAIN:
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


def to_view(obj: Any, name: str) -> ArrayView:
    """As `to_operand`, for code that only works out launches. In a recording it gets a stand-in."""
    if type(obj) is StandIn:
        return obj
    if isinstance(obj, Disguised):
        return obj._unwrap()
    operand = to_operand(obj, name)
    return operand if current.recorder is None else to_view(current.recorder.adopt(obj), name)


def is_writeable(view: ArrayView) -> bool:
    return bool(view.flags.num & WRITEABLE) if isinstance(view, np.ndarray) else view.writeable


def _refusal(name: str, reason: str) -> LaunchError:
    return LaunchError(f"argument '{name}' {reason}")


def _from_other(obj: Any, name: str) -> Operand:
    if isinstance(obj, DeviceView):
        return obj
    if isinstance(obj, StandIn | Disguised):
        raise _refusal(name, "is an array in a graph, whose elements the host cannot read")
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
    if isinstance(obj, StandIn | Disguised):
        return (obj if isinstance(obj, StandIn) else obj._unwrap()).block.device
    return obj.device if isinstance(obj, DeviceView) else None


def device_of(operand: Operand) -> Device:
    return operand.device if isinstance(operand, DeviceView) else registry.host_device()


def note_written(obj: object) -> None:
    """Tell autograd that a tensor will change, so that it refuses to use a stale saved copy."""
    if isinstance(obj, Pinned):
        if obj._lender:
            loan = obj._lender[0]
            tensors.write_counter(loan.native)((loan.tensor,))
    elif torch := torch_of(obj):
        tensors.write_counter(torch._C)((obj,))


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
    operand: _View, shape: Sequence[int], strides: Sequence[int], offset_bytes: int = 0
) -> _View:
    """Another view of the elements of `operand`. Strides are in bytes."""
    view: Any
    if isinstance(operand, StandIn):
        view = operand.view(shape, strides, offset_bytes)
    else:
        view = _strided(operand, shape, strides, offset_bytes)
    return cast(_View, view)


def _strided(
    operand: Operand, shape: Sequence[int], strides: Sequence[int], offset_bytes: int
) -> Operand:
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


def slice_of(view: Operand, axis: int, index: int) -> Operand:
    """The view at one index of an axis, without that axis."""
    if isinstance(view, np.ndarray):
        where: tuple[Any, ...] = (*[slice(None)] * axis, index, ...)
        return view[where]  # type: ignore[no-any-return]
    shape, strides = (x[:axis] + x[axis + 1 :] for x in (view.shape, view.strides))
    return as_strided(view, shape, strides, index * view.strides[axis])


def as_parts(operand: Any) -> Any:
    """A complex operand as floats, with one more axis for the real and the imaginary part."""
    part = np.dtype(f"f{operand.dtype.itemsize // 2}")
    if isinstance(operand, np.ndarray):
        return operand[..., None].view(part)
    shape, strides = (*operand.shape, 2), (*operand.strides, part.itemsize)
    if isinstance(operand, StandIn):
        operand = operand.view(shape, strides)
        operand.dtype = part
        return operand
    return replace(operand, shape=shape, strides=strides, dtype=part)


def view_of(whole: Operand, shape: Ints, strides: Ints, offset: int, parts: bool) -> Any:
    """What a stand-in describes. With `parts`, its elements are the floats of a complex `whole`."""
    return _strided(as_parts(whole) if parts else whole, shape, strides, offset)


def start_of(x: ArrayView) -> Any:
    """A number that 16 divides exactly when it divides the address of the first element."""
    if not isinstance(x, StandIn):
        return address_of(x) if isinstance(x, np.ndarray) else x.offset
    return x.offset + (x.block.start if isinstance(x.operand, np.ndarray) else x.block.misalignment)


def operand_in_this_call(x: StandIn) -> Any:
    if x.is_whole:
        return x.operand
    shape, strides = tuple(map(value_of, x.shape)), tuple(map(value_of, x.strides))
    return view_of(x.operand, shape, strides, value_of(x.offset), x.dtype is not x.operand.dtype)


def layout_of(operand: Operand) -> np.ndarray[Any, Any]:
    """An array on which NumPy can do `operand`'s address arithmetic. Never touch its elements.

    It lies at the `address` of a view's memory. Memory with none gets a made-up one.
    """
    if isinstance(operand, np.ndarray):
        return operand
    address = getattr(operand.memory, "address", 0) or 1 << 62
    return array_at(address + operand.offset, operand, operand.shape, operand.strides, False)
