"""The checks that every op shares. They all come before the first launch, so nothing is written.

    @listed
    def scale(x, out=None):
        call = Call("scale")
        source = call.input("x", x)
        result, target = call.output(out, source.shape, source.dtype, in_place="x")
        tuned_scale(call.bind(source), call.bind(target))
        return result

An op runs once for each kind of call, on stand-ins whose sizes may be symbolic, and its launch list
serves the rest. Each comparison of a size becomes a guard, so compare no more than you must.
"""

from __future__ import annotations

import math
import numbers
import operator
import reprlib
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, TypeAlias, cast

import numpy as np

from rooftile.errors import LaunchError
from rooftile.ir.types import ARRAY_DTYPES, DTYPES, DType, bf16, f16, f32, f64, find_dtype
from rooftile.runtime import registry
from rooftile.runtime.array import Array, shape_of
from rooftile.runtime.device import Device
from rooftile.runtime.operands import (
    ArrayView,
    as_parts,
    as_strided,
    is_writeable,
    note_written,
    pinned_device,
    to_view,
)
from rooftile.runtime.outputs import DeviceArrays, as_numpy_would, empty_like_kind, transposed
from rooftile.runtime.overlap import overlap, overlaps_itself, same_elements
from rooftile.runtime.properties import Properties
from rooftile.runtime.settings import current
from rooftile.runtime.symbolic.arrays import StandIn
from rooftile.runtime.symbolic.numbers import real, typed, value_of, whole
from rooftile.tune import Work
from rooftile.tune.library import explained, listed

__all__ = [
    "FLOATS",
    "NUMBERS",
    "ArrayView",
    "Call",
    "DType",
    "Properties",
    "as_numpy_would",
    "as_strided",
    "computed_in",
    "device_for",
    "dtype_of",
    "explained",
    "find_dtype",
    "listed",
    "new_array",
    "overlap",
    "scratch",
    "shape_of",
    "shown",
    "streaming",
    "to_view",
    "transposed",
    "typed",
    "unravel",
    "widens_to",
]

DTypes: TypeAlias = "frozenset[np.dtype[Any]]"

FLOATS: DTypes = frozenset(dtype.dtype for dtype in (f16, bf16, f32, f64))
NUMBERS: DTypes = FLOATS | {dtype.dtype for dtype in DTYPES if not dtype.is_float}


class Call:
    """One call of an op. Its first input decides the device, and the kind of array it returns."""

    __slots__ = ("_first", "_inputs", "_pinned", "op", "shapes")

    def __init__(self, op: str) -> None:
        self.op = op
        self._inputs: dict[str, ArrayView] = {}
        self.shapes: dict[str, tuple[int, ...]] = {}  # that errors show
        self._first: Any = None
        self._pinned: Device | None = None  # None: wherever host arrays run

    @property
    def device(self) -> Device:
        return self._pinned or registry.host_device()

    def error(self, problem: str) -> LaunchError:
        """An error to raise, which names the op and the shapes of the inputs so far."""
        shapes = ", ".join(f"{name} has shape {shape}" for name, shape in self.shapes.items())
        return LaunchError(f"{self.op}: {problem}" + (f" ({shapes})" if shapes else ""))

    def input(self, name: str, given: Any, dtypes: DTypes = FLOATS) -> ArrayView:
        """The memory of an array that the op reads."""
        operand = self._operand(name, given)
        if operand.dtype not in dtypes:
            known = ", ".join(str(dtype) for dtype in ARRAY_DTYPES if dtype.dtype in dtypes)
            raise self.error(f"{name} is {find_dtype(operand.dtype)}: convert it to {known}")
        if self._first is None:
            self._first = given
        self._inputs[name], self.shapes[name] = operand, operand.shape
        return operand

    def like(self, name: str, given: Any) -> ArrayView:
        """For an op with no input: take the device from this array, which it does not read."""
        operand = self._operand(name, given)
        self._first = given
        return operand

    def output(
        self,
        out: Any,
        shape: tuple[int, ...],
        dtype: np.dtype[Any],
        in_place: str | None = None,
        name: str = "out",
    ) -> tuple[Any, ArrayView]:
        """What the op returns, and its memory: `out`, or with None a new dense array.

        `out` may be the very elements of the input named `in_place`, and overlaps no other.
        """
        if self._pinned is not None:
            self.require(dtype)
        if out is None:
            result = empty_like_kind(self._first, shape, dtype)
            return result, to_view(result, name)
        target = self._operand(name, out)
        if target.shape != shape or target.dtype != dtype:
            given = f"{find_dtype(target.dtype)} of shape {target.shape}"
            raise self.error(f"{name} is {given}, but must be {find_dtype(dtype)} of shape {shape}")
        if not is_writeable(target):
            raise self.error(f"{name} is read-only: pass a copy")
        if overlaps_itself(target):
            raise self.error(f"the elements of {name} share memory, as a broadcast array's do")
        for other, source in self._inputs.items():
            if overlap(source, target) and not (
                other == in_place and same_elements(source, target)
            ):
                raise self.error(f"{name} overlaps {other}: pass separate memory, or no {name}")
        if 0 not in shape:
            note_written(out)
        return out, target

    def require(self, dtype: np.dtype[Any]) -> None:
        """Refuse a type that the device lacks."""
        element = find_dtype(dtype)
        if element is None or element.part not in self.device.properties.dtypes:
            raise self.error(f"it needs {element}, which {self.device} does not have")

    def widest(self, dtype: DType) -> np.dtype[Any]:
        """A 64-bit type, or its 32-bit kin on a device that lacks it."""
        if self._pinned is None or dtype in self._pinned.properties.dtypes:
            return dtype.dtype
        return np.dtype(f"{dtype.kind}4")

    def is_on(self, device: Device) -> bool:
        return (_home(device) or registry.host_device()) is self.device

    def integer(self, name: str, given: Any) -> int:
        """An int of up to 64 bits and a sign, so that a message or a float can hold it."""
        number = _index(given)
        if number is None:
            raise self.error(f"{name} must be an int, not {shown(given)}")
        if not -(2**64) < number < 2**64:
            raise self.error(f"{name} is {shown(number)}, but must fit in 64 bits")
        return number

    def real(self, name: str, given: Any) -> float:
        """A finite Python float."""
        if isinstance(now := value_of(given), numbers.Real) and not isinstance(now, bool):
            with suppress(OverflowError):
                if -math.inf < (number := real(given)) < math.inf:
                    return cast(float, number)
        raise self.error(f"{name} must be a finite number that a float holds, not {shown(given)}")

    def axis(self, given: Any, rank: int) -> int:
        """An axis, counted from the start."""
        axis = operator.index(self.integer("axis", given))
        if not -rank <= axis < rank:
            raise self.error(f"axis {axis} is out of range for {rank} axes")
        return axis % rank

    def bind(self, operand: ArrayView) -> Any:
        """`operand` as a launch's argument. A simulator's memory must say whose it is."""
        device = self._pinned
        return _on(device, operand) if device is not None and device.on_host else operand

    def view(
        self, operand: ArrayView, shape: Sequence[int], strides: Sequence[int], offset: int = 0
    ) -> Any:
        """Another view of `operand`, as a launch's argument. Strides and offset are in bytes."""
        return self.bind(as_strided(operand, shape, strides, offset))

    def _operand(self, name: str, given: Any) -> ArrayView:
        try:
            operand = to_view(given, name)
        except LaunchError as error:
            raise self.error(str(error)) from None
        device = _home(pinned_device(given) or pinned_device(operand))
        if self._first is None:
            self._pinned = device
        elif device is not self._pinned and (device or registry.host_device()) is not self.device:
            places = f"{next(iter(self._inputs))} is on {self.device} and {name} is on"
            remedy = "move them to one device with rt.asarray(x, device=...)"
            raise self.error(f"{places} {device or registry.host_device()}: {remedy}")
        return operand


def _index(given: Any) -> int | None:
    with suppress(TypeError):
        return None if isinstance(given, bool) else cast(int, whole(given))
    return None


def shown(given: Any) -> str:
    """A bad argument, short enough for a message."""
    try:
        return reprlib.repr(given)
    except ValueError:  # Python refuses to print an int of thousands of digits
        return f"a huge {type(given).__name__}"


def _home(device: Device | None) -> Device | None:
    """The CPU's arrays are host arrays, which follow the `device` setting to a simulator."""
    return None if device is None or (device.on_host and not device.simulated) else device


def device_for(argument: Any) -> Device:
    """Where a launch on this argument, from `Call.bind` or `Call.view`, runs."""
    return _home(pinned_device(argument)) or registry.host_device()


def restrided(
    argument: Any,
    shape: Sequence[int],
    strides: Sequence[int],
    offset: int = 0,
    floats: bool = False,
) -> Any:
    """`Call.view`, of what is a launch's argument already. `floats` splits complex numbers."""
    whole, device = to_view(argument, "a view"), device_for(argument)
    if floats and whole.dtype.kind == "c":
        whole = as_parts(whole)
    view = as_strided(whole, shape, strides, offset)
    return _on(device, view) if device.simulated else view


def scratch(like: Any, shape: tuple[int, ...], dtype: Any, last_slowest: bool = False) -> Any:
    """A dense, uninitialised argument for a launch that also takes `like`."""
    stored = (shape[-1], *shape[:-1]) if last_slowest else shape
    element = find_dtype(dtype)
    assert element is not None
    array = new_array(device := device_for(like), stored, element.dtype)
    view = to_view(array, "scratch")
    if last_slowest:
        view = as_strided(view, shape, (*view.strides[1:], view.strides[0]))
    return _on(device, view) if device.simulated else view


def new_array(device: Device, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Any:
    """An `rt.Array`, or in a recording its stand-in."""
    kind = DeviceArrays(device)
    return (
        current.recorder.allocate(kind, shape, dtype)
        if current.recorder
        else kind.empty(shape, dtype)
    )


def _on(device: Device, view: ArrayView) -> Any:
    """A simulator's memory must say whose it is. A stand-in knows."""
    return view if isinstance(view, StandIn) else Array(view, device)


def dtype_of(array: Any) -> DType:
    element = find_dtype(array.dtype)
    assert element is not None
    return element


def computed_in(dtype: Any) -> DType:
    """The type of the arithmetic on elements of `dtype`."""
    element = find_dtype(dtype)
    assert element is not None
    return f32 if element.is_narrow_float else element


def widens_to(given: np.dtype[Any], wanted: np.dtype[Any]) -> bool:
    """Whether an operand has the type, or is a narrow float that becomes it as it is loaded."""
    return given == wanted or (wanted == f32.dtype and given in (f16.dtype, bf16.dtype))


def streaming(flops_per_element: int, x: Any, *others: Any) -> Work:
    """The work of touching each array once. A broadcast axis costs no memory traffic."""
    traffic = sum(
        math.prod(n for n, stride in zip(a.shape, a.strides, strict=True) if stride)
        * a.dtype.itemsize
        for a in (x, *others)
        if a is not None
    )
    dtype = computed_in(x.dtype)
    flops = flops_per_element * math.prod(x.shape) if dtype.is_float else 0
    return Work(flops=flops, bytes=traffic, dtype=dtype)


def unravel(flat: Any, extents: Sequence[Any]) -> list[Any]:
    """The index of the element that is `flat`-th, counted row by row."""
    index = []
    for extent in extents[:0:-1]:
        flat, rest = divmod(flat, extent)
        index.append(rest)
    return [flat, *index[::-1]]
