"""`ops.pack`: a constant weight, laid out once as its device reads it best."""

from __future__ import annotations

import dataclasses
from typing import Any

import rooftile as rt
from rooftile.ops._arguments import (
    FLOATS,
    ArrayView,
    Call,
    as_strided,
    listed,
    new_array,
    streaming,
    to_view,
    transposed,
)
from rooftile.ops._quantization import Quantized, checked_input
from rooftile.ops._weights import panels
from rooftile.ops._weights.panels import PanelMatrix


@rt.struct
class Packed:
    """What `ops.pack` gives. In a kernel, `w[i, j]` is an element, as an f32 if it is quantised."""

    weight: Any  # a layout that may change from one version to the next

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.weight.shape)

    @property
    def T(self) -> Packed:
        return Packed(self.weight.T)

    @property
    def nbytes(self) -> int:
        return int(sum(array.nbytes for array in arrays_of(self.weight)))

    __iter__ = None  # or Python would index it by rows, and take the IndexError for its end

    def __getitem__(self, index: Any) -> Any:
        index = index if isinstance(index, tuple) else (index,)
        views = any(at is None or at is ... or isinstance(at, slice) for at in index)
        if len(index) != len(self.shape) or views:
            raise (rt.CompileError if rt.in_kernel() else IndexError)(
                f"this packed weight takes {len(self.shape)} ints as an index, and has no views"
            )
        return self.weight[index]


def arrays_of(weight: Any) -> list[Any]:
    parts = (
        (weight.values, weight.scales) if isinstance(weight, PanelMatrix | Quantized) else (weight,)
    )
    return [part for part in parts if part is not None]


@listed
def pack(weight: Any) -> Packed:
    """A copy of a constant weight that `matmul`, as its `b`, or `conv` takes in its place.

    `weight` is an array or a 2-D `Quantized`. The copy suits its device, and is not for storing.
    """
    call = Call("pack")
    if isinstance(weight, Packed):
        raise call.error("weight is packed already")
    if not isinstance(weight, Quantized):
        source = call.input("weight", weight, FLOATS | {rt.i8.dtype})
        if not source.shape:
            raise call.error("weight has no axes")
        if len(source.shape) == 2 and source.dtype in FLOATS and _has_panels(call):
            turned = call.view(source, source.shape[::-1], source.strides[::-1])
            return Packed(_as_panels(call, source, turned))
        # What is summed over comes last: a matrix's rows, or a filter's channels.
        first, *rest = range(len(source.shape))
        order = (*rest, first) if len(rest) < 2 else (first, *rest[1:], rest[0])
        return Packed(_dense_copy(call, source, order))
    q = checked_input(call, "weight", weight)
    if len(q.shape) != 2:
        raise call.error(f"weight is quantised, so it must have 2 axes, not {len(q.shape)}")
    if _has_panels(call) and panels.chunk_of(q):
        return Packed(_as_panels(call, q, q))
    values, scales = (_dense_copy(call, to_view(x, "weight"), (0, 1)) for x in arrays_of(q))
    return Packed(dataclasses.replace(q, values=values, scales=scales))


def _has_panels(call: Call) -> bool:
    return call.device.properties.serial_units


def _as_panels(call: Call, like: Any, source: Any) -> PanelMatrix:
    device = call.device
    made = panels.empty_panels(like, device.properties, lambda *form: new_array(device, *form))
    _tuned_pack(source, made)
    return made


def _dense_copy(call: Call, x: ArrayView, order: tuple[int, ...]) -> Any:
    """With its axes in this order in memory."""
    shape, strides = (tuple(sizes[axis] for axis in order) for sizes in (x.shape, x.strides))
    made = new_array(call.device, shape, x.dtype)
    _tuned_pack(call.view(x, shape, strides), made)
    return transposed(made, tuple(order.index(axis) for axis in range(len(order))))


@rt.kernel(checked=False)
def copy_elements(source: Any, target: rt.Tensor) -> None:
    target[rt.position()] = source[rt.position()]


def _work(source: Any, target: Any) -> rt.Work:
    return rt.Work(bytes=streaming(0, *arrays_of(source), *arrays_of(target)).bytes)


@rt.autotune([{}], work=_work, name="ops.pack", writes=("target",), ranked=True)
def _tuned_pack(source: Any, target: Any) -> None:
    if isinstance(target, PanelMatrix):
        panels.fill(source, target)
    else:
        copy_elements.over(target.shape)(source, target)


def checked_panels(call: Call, name: str, w: PanelMatrix) -> tuple[PanelMatrix, ArrayView]:
    """`w` as a launch's argument, and an array that only stands for its shape and type."""
    kinds = FLOATS | {rt.i32.dtype, rt.f8e4m3.dtype}
    values = call.input(name, w.values, kinds)
    scales = None if w.scales is None else call.input(f"{name}'s scales", w.scales)
    call.shapes[name] = w.shape
    call.shapes.pop(f"{name}'s scales", None)
    if not _has_panels(call):
        raise call.error(f"{name} was packed for the CPU, not for {call.device}: pack it there")
    bound = dataclasses.replace(w, values=values, scales=scales)
    return bound, as_strided(values if scales is None else scales, w.shape, (0, 0))
