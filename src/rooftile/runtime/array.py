"""Arrays that live on a device."""

from __future__ import annotations

import math
import operator
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import numpy as np

from rooftile.errors import KernelIndexError, LaunchError
from rooftile.ir.types import DTYPES, DType, f32, find_dtype
from rooftile.runtime import dlpack, registry
from rooftile.runtime.device import Device
from rooftile.runtime.operands import (
    Pinned,
    allocate,
    as_strided,
    is_array,
    layout_of,
    pinned_device,
    to_operand,
)

_MAX_AXES = 64  # NumPy's limit


class Array(Pinned):
    """A strided array on a device, made by `asarray`, `empty` or `zeros`. It does no arithmetic."""

    __slots__ = ("__weakref__",)

    @property
    def shape(self) -> tuple[int, ...]:
        return self._operand.shape

    @property
    def strides(self) -> tuple[int, ...]:
        """Bytes between neighbours along each axis, as in NumPy."""
        return self._operand.strides

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self._operand.dtype.itemsize

    @property
    def dtype(self) -> DType:
        return _dtype(self._operand.dtype)

    @property
    def device(self) -> Device:
        return self._device

    @property
    def T(self) -> Array:
        """A view with the axes reversed."""
        return self.transpose()

    def transpose(self, *axes: Any) -> Array:
        """A view with the axes in this order, or reversed."""
        layout = layout_of(self._operand)
        try:
            return self._view(layout, layout.transpose(*axes))
        except (TypeError, ValueError) as error:
            raise LaunchError(f"cannot transpose shape {self.shape} by {axes}: {error}") from None

    def reshape(self, *shape: Any) -> Array:
        """A view of another shape, in which one extent may be -1. It never copies."""
        layout = layout_of(self._operand)
        try:
            return self._view(layout, layout.reshape(*shape, copy=False))
        except (TypeError, ValueError) as error:
            raise LaunchError(
                f"shape {self.shape} with strides {self.strides} has no view of shape "
                f"{shape[0] if len(shape) == 1 else shape}: {error}"
            ) from None

    def numpy(self) -> np.ndarray[Any, Any]:
        """A copy on the host."""
        return self._device._read(self._operand)

    def __getitem__(self, index: Any) -> Array:
        parts = [_basic(part) for part in (index if isinstance(index, tuple) else (index,))]
        if ... not in parts:
            parts.append(...)  # so that NumPy gives a view of one element, and does not read it
        layout = layout_of(self._operand)
        try:
            return self._view(layout, layout[tuple(parts)])
        except (IndexError, OverflowError) as error:
            raise KernelIndexError(f"bad index for shape {self.shape}: {error}") from None
        except (TypeError, ValueError) as error:
            raise LaunchError(f"bad index for shape {self.shape}: {error}") from None

    def __setitem__(self, index: Any, values: Any) -> None:
        target = self[index]._operand
        if not (target.flags.writeable if isinstance(target, np.ndarray) else target.writeable):
            raise LaunchError("cannot assign to a read-only array")
        host = _host_values(values, "values", self.dtype)
        try:
            host = np.broadcast_to(host, target.shape)
        except ValueError:
            raise LaunchError(f"cannot assign shape {host.shape} to shape {target.shape}") from None
        self._device._write(target, host)

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("a 0-d array has no length")
        return self.shape[0]

    def __iter__(self) -> Iterator[Array]:
        return (self[row] for row in range(len(self)))

    def __bool__(self) -> bool:
        return bool(self.numpy())

    def __int__(self) -> int:
        return int(self.numpy())

    def __float__(self) -> float:
        return float(self.numpy())

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray[Any, Any]:
        return np.array(self._on_host()[...], dtype, copy=copy)

    def __dlpack__(self, **options: Any) -> Any:
        if exporter := getattr(self._device, "_export", None):
            return exporter(self._operand, **options)
        return dlpack.to_capsule(self._on_host(), **options)

    def __dlpack_device__(self) -> tuple[int, int]:
        return getattr(self._device, "_dlpack_device", (dlpack.CPU, 0))

    def __reduce__(self) -> tuple[Any, ...]:
        return asarray, (self.numpy(), self._device.name)

    def __repr__(self) -> str:
        return f"Array(shape={self.shape}, dtype={self.dtype}, device={self._device})"

    def _on_host(self) -> np.ndarray[Any, Any]:
        if not isinstance(self._operand, np.ndarray):
            raise LaunchError(f"the host cannot see an array on {self._device}: .numpy() copies it")
        return self._operand

    def _view(self, layout: np.ndarray[Any, Any], view: np.ndarray[Any, Any]) -> Array:
        """The elements that `view` takes from this array's `layout`."""
        if layout is self._operand:
            return Array(view, self._device)
        offset = view.__array_interface__["data"][0] - layout.__array_interface__["data"][0]
        return Array(as_strided(self._operand, view.shape, view.strides, offset), self._device)


def asarray(x: Any, device: str | Device | None = None, *, dtype: Any = None) -> Array:
    """`x` as an Array. It shares `x`'s memory unless it must move or change type.

    With no `device`, an array that is on one stays there, and the rest follow the `device` setting.
    """
    wanted = None if dtype is None else _dtype(dtype)
    operand = to_operand(x if wanted is None and is_array(x) else _converted(x, wanted), "x")
    home = pinned_device(x) or pinned_device(operand)
    target = home if device is None and home else registry.device(device)
    if isinstance(operand, np.ndarray) and target.on_host:
        return Array(operand[...], target)  # a view, whose shape the caller cannot change
    if pinned_device(operand) is target:
        return Array(operand, target)
    values = _host_values(operand, "x", None)
    result = empty(values.shape, values.dtype, target)
    target._write(result._operand, values)
    return result


def empty(shape: Any, dtype: Any = f32, device: str | Device | None = None) -> Array:
    """A dense, row-major array whose elements are not set."""
    target = registry.device(device)
    return Array(allocate(target, _shape(shape), _dtype(dtype)), target)


def zeros(shape: Any, dtype: Any = f32, device: str | Device | None = None) -> Array:
    """A dense, row-major array of zeros."""
    target, extents, element = registry.device(device), _shape(shape), _dtype(dtype)
    if target.on_host:
        with suppress(MemoryError, ValueError):  # which `empty` reports
            return Array(np.zeros(extents, element.dtype), target)  # it touches no page
    result = empty(extents, element, target)
    result[...] = 0
    return result


def _converted(x: Any, dtype: DType | None) -> Any:
    """`x` itself if it is an array of this type, and otherwise its values on the host."""
    if is_array(x) and getattr(x, "dtype", None) is not None and find_dtype(x.dtype) is dtype:
        return x
    return _host_values(x, "x", dtype)


def _host_values(x: Any, name: str, dtype: DType | None) -> np.ndarray[Any, Any]:
    if is_array(x) and (type(x) is not np.ndarray or x.dtype.kind == "c"):
        operand = to_operand(x, name)
        x = operand if isinstance(operand, np.ndarray) else operand.device._read(operand)
    try:
        if x is None or isinstance(x, str):  # NumPy would make NaN of one, and parse the other
            raise TypeError(f"it is {x!r}")
        return np.asarray(x, None if dtype is None else dtype.dtype)
    except (TypeError, ValueError, OverflowError) as error:
        raise LaunchError(f"argument '{name}' cannot be {dtype or 'an array'}: {error}") from None


def _basic(part: Any) -> Any:
    if part is None or part is ... or isinstance(part, slice):
        return part
    if isinstance(part, int | np.integer) and not isinstance(part, bool):
        return int(part)
    raise LaunchError(
        f"an Array takes ints, slices, None and ... as indices, not {type(part).__name__}: "
        "index a copy from .numpy() instead"
    )


def _dtype(given: Any) -> DType:
    dtype = find_dtype(given)
    if dtype is None:
        raise LaunchError(f"unsupported dtype {given!r}: there are {', '.join(map(str, DTYPES))}")
    return dtype


def _shape(given: Any) -> tuple[int, ...]:
    try:
        shape = tuple(map(operator.index, given if np.iterable(given) else (given,)))
    except TypeError:
        raise LaunchError(f"a shape is an int or a tuple of ints, not {given!r}") from None
    if min(shape, default=0) < 0 or len(shape) > _MAX_AXES:
        raise LaunchError(f"shape {shape} must have at most {_MAX_AXES} extents, none negative")
    return shape
