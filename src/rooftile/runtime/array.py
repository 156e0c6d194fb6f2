"""Arrays that live on a device."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np

from rooftile.errors import KernelIndexError, LaunchError
from rooftile.ir.types import ARRAY_DTYPES, DType, f32, find_dtype
from rooftile.runtime import dlpack, registry, tensors
from rooftile.runtime.addresses import address_of
from rooftile.runtime.device import Device, Operand
from rooftile.runtime.operands import (
    Pinned,
    allocate,
    as_strided,
    is_array,
    layout_of,
    note_written,
    pinned_device,
    to_operand,
)
from rooftile.runtime.overlap import overlap
from rooftile.runtime.settings import current
from rooftile.runtime.symbolic.numbers import whole

_MAX_AXES = 64  # NumPy's limit


class _NotOnHost(LaunchError, TypeError):
    """A TypeError too, since NumPy meets it when one of its arrays is compared with ours."""


def _by_value(compare: Callable[[Any, Any], Any]) -> Callable[[Array, object], Any]:
    def method(self: Array, other: object) -> Any:
        if isinstance(other, Array) or (is_array(other) and not isinstance(other, bytes)):
            other = _host_values(other, "other", None)
        result = compare(self._device._read(self._operand)[()], other)
        return bool(result) if isinstance(result, np.bool_) else result

    return method


class Array(Pinned):
    """A strided array on a device, made by `asarray`, `empty` or `zeros`. It does no arithmetic."""

    __slots__ = ("__weakref__",)

    @property
    def shape(self) -> tuple[int, ...]:
        return self._known.shape

    @property
    def strides(self) -> tuple[int, ...]:
        """Bytes between neighbours along each axis, as in NumPy."""
        return self._known.strides

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self._known.dtype.itemsize

    @property
    def dtype(self) -> DType:
        return _dtype(self._known.dtype)

    @property
    def device(self) -> Device:
        return self._device

    @property
    def T(self) -> Array:
        """A view with the axes reversed."""
        return self.transpose()

    def transpose(self, *axes: Any) -> Array:
        """A view with the axes in this order, or reversed."""
        layout = layout_of(self._known)
        try:
            return self._view(layout, layout.transpose(*axes))
        except (TypeError, ValueError) as error:
            raise LaunchError(f"cannot transpose shape {self.shape} by {axes}: {error}") from None

    def reshape(self, *shape: Any) -> Array:
        """A view of another shape, in which one extent may be -1. It never copies."""
        layout = layout_of(self._known)
        try:
            return self._view(layout, layout.reshape(*shape, copy=False))
        except (TypeError, ValueError) as error:
            raise LaunchError(
                f"shape {self.shape} with strides {self.strides} has no view of shape "
                f"{shape[0] if len(shape) == 1 else shape}: {error}. If the sizes agree, reshape a "
                "copy: rt.asarray(a.numpy(), a.device)"
            ) from None

    def numpy(self) -> np.ndarray[Any, Any]:
        """A copy on the host."""
        made = self._device._read(operand := self._operand)
        if current.tape is not None:
            current.tape.copy(operand, made)
        return made

    def __getitem__(self, index: Any) -> Array:
        parts = [_basic(part) for part in (index if isinstance(index, tuple) else (index,))]
        if ... not in parts:
            parts.append(...)  # so that NumPy gives a view of one element, and does not read it
        layout = layout_of(self._known)
        try:
            return self._view(layout, layout[tuple(parts)])
        except (IndexError, OverflowError) as error:
            raise KernelIndexError(f"bad index for shape {self.shape}: {error}") from None
        except (TypeError, ValueError) as error:
            raise LaunchError(f"bad index for shape {self.shape}: {error}") from None

    def __setitem__(self, index: Any, values: Any) -> None:
        target = self[index]._operand
        if not (target.flags.writeable if isinstance(target, np.ndarray) else target.writeable):
            raise LaunchError(
                "cannot assign to a read-only array: copy it with rt.asarray(a.numpy())"
            )
        host = _host_values(values, "values", self.dtype)
        try:
            host = np.broadcast_to(host, target.shape)
        except ValueError:
            raise LaunchError(f"cannot assign shape {host.shape} to shape {target.shape}") from None
        note_written(self)
        _copy(values, target, partial(self._device._write, target, host))

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("a 0-d array has no length")
        return self.shape[0]

    def __iter__(self) -> Iterator[Array]:
        return (self[row] for row in range(len(self)))

    def __contains__(self, value: object) -> bool:
        return bool(np.any(self == value))

    __eq__ = _by_value(operator.eq)
    __ne__ = _by_value(operator.ne)
    __lt__ = _by_value(operator.lt)
    __le__ = _by_value(operator.le)
    __gt__ = _by_value(operator.gt)
    __ge__ = _by_value(operator.ge)
    __hash__ = None  # type: ignore[assignment]  # or `a in {1, 2}` would go by identity

    def __bool__(self) -> bool:
        if self.size != 1:
            raise LaunchError(
                f"an array of shape {self.shape} is neither true nor false: use a.numpy().any(), "
                "a.numpy().all() or a.size"
            )
        return bool(self._number())

    def __int__(self) -> int:
        return int(self._number())

    def __float__(self) -> float:
        return float(self._number())

    def __complex__(self) -> complex:
        return complex(self._number())

    def __round__(self, digits: int | None = None) -> Any:
        return round(self._number(), digits)

    def __index__(self) -> int:
        if self.shape or not self.dtype.is_int:
            raise TypeError(f"only a 0-d array of ints is an index, not {self!r}")
        return int(self)

    def __format__(self, spec: str) -> str:
        return format(self._number(), spec) if spec else str(self)

    def __str__(self) -> str:
        return repr(self) if self.shape else str(self.numpy()[()])

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray[Any, Any]:
        if not (self.shape or self._device.on_host or copy is False):
            number = self.numpy()  # which is how NumPy's own numbers compare with this one
            number.flags.writeable = False
            return np.array(number, dtype, copy=copy)
        return np.array(self._on_host(shared=not copy)[...], dtype, copy=copy)

    def __dlpack__(self, **options: Any) -> Any:
        if exporter := getattr(self._device, "_export", None):
            return exporter(self._operand, **options)
        return dlpack.to_capsule(self._on_host(shared=not options.get("copy")), **options)

    def __dlpack_device__(self) -> tuple[int, int]:
        return getattr(self._device, "_dlpack_device", (dlpack.CPU, 0))

    def __reduce__(self) -> tuple[Any, ...]:
        return asarray, (self.numpy(), self._device.name)

    def __repr__(self) -> str:
        return f"Array(shape={self.shape}, dtype={self.dtype}, device={self._device})"

    def _number(self) -> Any:
        if self.size != 1:
            raise TypeError(
                f"an array of shape {self.shape} is not one number: index it, or use a.numpy()"
            )
        return self._device._read(self._operand).item()

    def _on_host(self, shared: bool) -> np.ndarray[Any, Any]:
        operand = self._operand
        if not isinstance(operand, np.ndarray):
            raise _NotOnHost(f"the host cannot see an array on {self._device}: .numpy() copies it")
        if shared and self._lender:
            tensors.forbid_resizing(self._lender[0].tensor)
        return operand

    def _view(self, layout: np.ndarray[Any, Any], view: np.ndarray[Any, Any]) -> Array:
        """The elements that `view` takes from this array's `layout`."""
        if layout is self._known and self._lender is None:
            return Array(view, self._device)
        return self._strided(view.shape, view.strides, address_of(view) - address_of(layout))

    def _strided(self, shape: tuple[int, ...], strides: tuple[int, ...], offset: int) -> Array:
        operand, lender = as_strided(self._known, shape, strides, offset), self._lender
        return Array(operand, self._device, lender and (lender[0], lender[1] + offset))


def asarray(x: Any, device: str | Device | None = None, *, dtype: Any = None) -> Array:
    """`x` as an Array. It shares `x`'s memory unless it must move or change type.

    With no `device`, an array that is on one stays there, and the rest follow the `device` setting.
    """
    wanted = None if dtype is None else _dtype(dtype)
    taken = x if wanted is None and is_array(x) else _converted(x, wanted)
    operand = to_operand(taken, "x")
    if current.tape is not None and taken is not x and is_array(x):
        if not overlap(source := to_operand(x, "x"), operand):  # it has been converted
            current.tape.copy(source, operand)
    home = pinned_device(x) or pinned_device(operand)
    target = home if device is None and home else registry.device(device)
    lender = None
    if isinstance(taken, Array) and taken._lender:  # `operand` is where the memory lies now
        lender = tensors.Loan(taken._lender[0].tensor), taken._lender[1]
    elif tensors.torch_of(taken):
        lender = tensors.Loan(taken), 0
    if isinstance(operand, np.ndarray) and target.on_host:
        return Array(operand[...], target, lender)  # a view, whose shape the caller cannot change
    if pinned_device(operand) is target:
        return Array(operand, target, lender)
    values = _host_values(operand, "x", None)
    result = empty(values.shape, values.dtype, target)
    _copy(operand, result._operand, partial(target._write, result._operand, values))
    return result


def empty(shape: Any, dtype: Any = f32, device: str | Device | None = None) -> Array:
    """A dense, row-major array whose elements are not set."""
    target = registry.device(device)
    return Array(allocate(target, shape_of(shape), _dtype(dtype)), target)


def zeros(shape: Any, dtype: Any = f32, device: str | Device | None = None) -> Array:
    """A dense, row-major array of zeros."""
    target, extents, element = registry.device(device), shape_of(shape), _dtype(dtype)
    if target.on_host:
        with suppress(MemoryError, ValueError):  # which `empty` reports
            return Array(np.zeros(extents, element.dtype), target)  # it touches no page
    result = empty(extents, element, target)
    result[...] = 0
    return result


def _copy(source: Any, target: Operand, write: Callable[[], None]) -> None:
    if current.tape is None:
        write()
    else:
        current.tape.copy(source, target, write)


def _converted(x: Any, dtype: DType | None) -> Any:
    """`x` itself if it is an array of this type, and otherwise its values on the host."""
    if is_array(x) and getattr(x, "dtype", None) is not None and find_dtype(x.dtype) is dtype:
        return x
    return _host_values(x, "x", dtype)


def _host_values(x: Any, name: str, dtype: DType | None) -> np.ndarray[Any, Any]:
    if is_array(x) and type(x) is not np.ndarray:
        operand = to_operand(x, name)
        x = operand if isinstance(operand, np.ndarray) else operand.device._read(operand)
    try:
        if x is None or isinstance(x, str):  # NumPy would make NaN of one, and parse the other
            raise TypeError(f"it is {x!r}")
        if dtype and not dtype.is_complex and np.iscomplexobj(x):  # NumPy would only warn
            raise TypeError("it is complex, so take its .real or its abs()")
        return np.asarray(x, None if dtype is None else dtype.dtype)
    except (TypeError, ValueError, OverflowError) as error:
        raise LaunchError(f"argument '{name}' cannot be {dtype or 'an array'}: {error}") from None


def _basic(part: Any) -> Any:
    if type(part) is int or part is None or part is ... or isinstance(part, slice):
        return part
    if not isinstance(part, bool):
        with suppress(TypeError):
            return operator.index(part)
    raise LaunchError(
        f"an Array takes ints, slices, None and ... as indices, not {type(part).__name__}: "
        "index a copy from .numpy() instead"
    )


def _dtype(given: Any) -> DType:
    dtype = find_dtype(given)
    if dtype is None:
        known = ", ".join(map(str, ARRAY_DTYPES))
        raise LaunchError(f"unsupported dtype {given!r}: there are {known}")
    return dtype


def shape_of(given: Any) -> tuple[int, ...]:
    try:
        shape = tuple(map(whole, given if np.iterable(given) else (given,)))
    except TypeError:
        raise LaunchError(f"a shape is an int or a tuple of ints, not {given!r}") from None
    if any(n < 0 for n in shape) or len(shape) > _MAX_AXES:
        raise LaunchError(f"shape {shape} must have at most {_MAX_AXES} extents, none negative")
    return shape
