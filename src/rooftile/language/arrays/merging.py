"""Passes small arrays and views of tensors through the points where run-time paths merge."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from rooftile.ir.nodes import Buffer
from rooftile.ir.types import DType, bool_
from rooftile.language.arrays import constants, memory
from rooftile.language.arrays.elements import Shape, elements_of, on_device
from rooftile.language.arrays.small import ArrayStorage, SmallArray, cell_values
from rooftile.language.builtins.tensor import Tensor
from rooftile.language.core.array_log import ArrayLog
from rooftile.language.core.rows import MAX_ELEMENTS
from rooftile.language.core.trace import active
from rooftile.language.core.values import as_dtype, is_number
from rooftile.language.flow.merging import ArrayForm, Unset


class _Form(ArrayForm):
    """`buffers` are those that one of the arrays may be a view of."""

    def __init__(self, shape: Shape, dtype: DType, buffers: Sequence[Buffer]) -> None:
        self.shape, self.dtype, self.buffers = shape, dtype, buffers
        self.port = self._storage()

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Form) and self._key() == other._key()

    def _key(self) -> object:
        return self.shape, self.dtype, set(self.buffers)

    def _storage(self) -> ArrayStorage:
        count = math.prod(self.shape) * (1 + self.dtype.is_complex)
        return ArrayStorage(self.dtype.part, count, self.buffers)

    def store(self, value: Any) -> None:
        if isinstance(value, SmallArray):
            _copy(value, self.port)
            return
        b, port = active().builder, self.port
        if isinstance(value, Tensor):
            copy = port.note("copy", value._buffer)
            first = len(b.block.ops)
            place = memory.locate(value)
            items = memory.load(value, place)
        else:
            port.note("copy", constants.copied(value))
            items = elements_of(value)
        for at, op in enumerate(cell_values(items, self.dtype)):
            port.cells.set(at, op)
        for buffer in self.buffers:
            _view_nothing(port, buffer)
        if isinstance(value, Tensor):
            ArrayLog.current().merged[copy] = b.block.ops[first:]
            is_view, offsets = port.views[value._buffer]
            is_view.set(0, b.const(True, bool_))
            gaps = (0, self.dtype.part.itemsize // value._buffer.step)[: 1 + self.dtype.is_complex]
            for at, (offset, gap) in enumerate((o, g) for o in place.offsets for g in gaps):
                offsets.set(at, b.apply("add", offset, b.index(gap)))

    def load(self) -> SmallArray:
        _copy(SmallArray.filling(self.port, self.shape, self.dtype), storage := self._storage())
        return SmallArray.filling(storage, self.shape, self.dtype)


def _view_nothing(storage: ArrayStorage, buffer: Buffer) -> None:
    b, (is_view, offsets) = active().builder, storage.views[buffer]
    is_view.set(0, b.const(False, bool_))
    for at in range(storage.count):
        offsets.set(at, b.index(0))


def _copy(array: SmallArray, target: ArrayStorage) -> None:
    source, places, choices = array._storage, array._cell_places(), array._choices
    target.note("copy", source)
    for at, place in enumerate(places):
        target.cells.set(at, source.cells.chosen(place, choices))
    for buffer, (is_view, offsets) in target.views.items():
        if buffer not in source.views:
            _view_nothing(target, buffer)
            continue
        is_view.set(0, source.views[buffer][0].get(0))
        for at, place in enumerate(places):
            offsets.set(at, source.views[buffer][1].chosen(place, choices))


def _layout(x: Any) -> tuple[Shape, DType] | None:
    if isinstance(x, SmallArray):
        return (x.shape, x.dtype) if x.shape else None
    if isinstance(x, Tensor) and (shape := memory.fixed_shape(x)):
        return (shape, x.dtype) if 0 < math.prod(shape) <= MAX_ELEMENTS else None
    return (x.shape, on_device(as_dtype(x.dtype))) if constants.is_small(x) else None


def _buffers(x: Any) -> list[Buffer]:
    if isinstance(x, SmallArray):
        return list(x._storage.views)
    return [x._buffer] if isinstance(x, Tensor) else []


def _is_visible(x: Any) -> bool:
    conditions = (condition for condition, _ in getattr(x, "_choices", ()) if condition)
    return all(op.block is None or op.block.open for op in conditions)


def _form_of(values: Sequence[Any]) -> ArrayForm | Unset | None:
    if all(isinstance(v, Tensor) for v in values):
        if len({v._buffer for v in values}) == 1:  # then only their offsets need slots
            return None
    elif all(v is values[0] and _is_visible(v) for v in values):
        return None
    layouts = [_layout(v) for v in values]
    if None in layouts:
        if not (any(layouts) and any(map(is_number, values))):
            return None
        return Unset(
            "is a number on one run-time path and an array on another. Start it as an array, "
            "such as np.zeros(3, np.float32)"
        )
    (shape, dtype), *others = dict.fromkeys(filter(None, layouts))
    if others:
        return Unset(
            f"is an array of {dtype} and shape {shape} on one run-time path, and of {others[0][1]} "
            f"and shape {others[0][0]} on another. Make them alike. NumPy's arrays of Python "
            "floats are f64, unless they are given a dtype"
        )
    return _Form(shape, dtype, list(dict.fromkeys(b for v in values for b in _buffers(v))))


ArrayForm.of = staticmethod(_form_of)


def as_small(x: Tensor | SmallArray | np.ndarray[Any, Any]) -> SmallArray:
    """A dense array that stands for `x`, as it would after a merge."""
    if isinstance(x, Tensor):
        memory.shape_of(x)
    layout = _layout(x)
    assert layout is not None
    form = _Form(*layout, _buffers(x))
    form.store(x)
    return SmallArray.filling(form.port, *layout)
