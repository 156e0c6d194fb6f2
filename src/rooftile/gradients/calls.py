"""A launch or an op, as a tape and torch's autograd both see it."""

from __future__ import annotations

from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from dataclasses import replace
from typing import Any, Protocol

import numpy as np

from rooftile.errors import LaunchError
from rooftile.ir.gradient.parameters import gradient_type
from rooftile.ir.types import ARRAY_DTYPES, DType
from rooftile.language import api as rt
from rooftile.language.flow.merging import with_parts
from rooftile.runtime.device import Device, DeviceView, Operand
from rooftile.runtime.differentiating import parts_of
from rooftile.runtime.operands import as_parts, slice_of
from rooftile.runtime.overlap import overlaps_itself

# An array of up to so many bytes is copied when a backward pass will need it. Others stay in place.
COPIED_AT_ONCE = 256 << 10

# The type of the gradient of each float type.
GRADIENT_DTYPES = {
    dtype.dtype: gradient_type(dtype).dtype for dtype in ARRAY_DTYPES if dtype.is_float
}
ARRAYS = np.ndarray, DeviceView

Slices = Mapping[int, tuple[int, int, int]]


class GradientError(LaunchError, RuntimeError):
    """A RuntimeError too, as torch's own errors about gradients are."""


class WayBack(Protocol):
    """A launch's `Backward`, whose members are explained there, or its like for an op or a copy."""

    @property
    def reads(self) -> Collection[int]: ...
    @property
    def outputs(self) -> Collection[int]: ...
    @property
    def inputs(self) -> Collection[int]: ...
    @property
    def replaced(self) -> Collection[int]: ...
    @property
    def changes(self) -> Collection[int]: ...
    @property
    def writes(self) -> Collection[int]: ...
    @property
    def slices(self) -> Slices: ...
    @property
    def same(self) -> Mapping[int, int]: ...

    def narrowed(self, active: Collection[int]) -> WayBack: ...

    def number_dtype(self, place: int) -> DType: ...

    def run(
        self,
        contents: Mapping[int, Operand],
        gradients: Mapping[int, Operand],
        blank: Collection[int] = (),
    ) -> None: ...


class RecordedCall(Protocol):
    name: str
    device: Device
    values: list[Any]  # arrays, with complex ones split into parts, and numbers
    names: Sequence[str]
    owners: dict[int, Any]  # what the caller passed, for each value but NumPy's arrays and numbers
    floats: frozenset[int]  # the places of arrays of floats
    loads: Collection[int]
    stores: Collection[int]

    def plan(self, active: frozenset[int]) -> CallPlan:
        """For when the values at these places need gradients."""

    def run(self) -> None:
        """It tells torch of no write."""


class CallPlan:
    """A way back, and what recorders ask of it at each call. Like calls share one."""

    def __init__(
        self,
        way_back: WayBack,
        name: str,
        names: Sequence[str],
        loads: Collection[int],
        device: Device,
    ) -> None:
        self.way_back, self.name, self.device = way_back, name, device
        # For each place, that of the value which it is, or is a slice of.
        self.wholes = [*range(len(names)), *[whole for whole, _, _ in way_back.slices.values()]]
        self.names = [names[whole] for whole in self.wholes]
        self.loaded = frozenset([at for at, whole in enumerate(self.wholes) if whole in loads])
        reads, inputs, writes = way_back.reads, way_back.inputs, way_back.writes
        self.touched = sorted({*reads, *inputs, *writes, *way_back.outputs})
        self.unsaved = [place for place in inputs if place not in reads]
        self.notes: dict[Hashable, Any] = {}  # what a recorder has worked out from it

    def views(self, values: list[Any]) -> list[Any]:
        """The value at each place."""
        if not (slices := self.way_back.slices):
            return values
        return values + [slice_of(values[at], *where) for at, *where in slices.values()]


def in_parts(view: Operand) -> Operand:
    return as_parts(view) if view.dtype.kind == "c" else view


def from_parts(parts: Operand) -> Operand:
    dtype = np.dtype(f"c{2 * parts.dtype.itemsize}")
    if isinstance(parts, np.ndarray):
        return parts.view(dtype)[..., 0]
    return replace(parts, shape=parts.shape[:-1], strides=parts.strides[:-1], dtype=dtype)


@rt.kernel(checked=False)
def assign(source: rt.Tensor, target: rt.Tensor) -> None:
    at = rt.position()
    target[at] = source[at]


def leaves_of(x: Any) -> list[Any]:
    """All that its tuples, lists, dicts and structs hold."""
    parts = x.values() if type(x) is dict else parts_of(x)
    return [x] if parts is None else [leaf for part in parts for leaf in leaves_of(part)]


def is_float_array(value: Any) -> bool:
    return isinstance(value, ARRAYS) and value.dtype in GRADIENT_DTYPES


def needs_dense_copy(view: Operand) -> bool:
    """Whether a gradient cannot have its strides: it is a broadcast, say, or misaligned."""
    return overlaps_itself(view) or (type(view) is np.ndarray and not view.flags.aligned)


def mapped(x: Any, change: Callable[[Any], Any]) -> Any:
    """`x` with `change` applied to all that its tuples, lists, dicts and structs hold."""
    if type(x) is dict:
        return {name: mapped(item, change) for name, item in x.items()}
    if (parts := parts_of(x)) is None:
        return change(x)
    changed = [mapped(part, change) for part in parts]
    if all(new is old for new, old in zip(changed, parts, strict=True)):
        return x
    return changed if isinstance(x, list) else with_parts(type(x), changed)
