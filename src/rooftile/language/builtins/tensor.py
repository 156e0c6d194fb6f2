"""Tensors as a kernel sees them: arguments, shared and local arrays, and views of those."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from rooftile.errors import CompileError, InvalidConfig, KernelIndexError
from rooftile.ir.messages import MAX_FIELDS
from rooftile.ir.nodes import Buffer, Op, Space
from rooftile.ir.types import DType, bool_
from rooftile.language.builtins.math import cdiv, maximum, minimum, where
from rooftile.language.builtins.position import cooperating
from rooftile.language.builtins.vectors import reduce, vector, vector_width
from rooftile.language.core.arithmetic import compare
from rooftile.language.core.python_ints import ADDRESS, as_index
from rooftile.language.core.trace import active, apparent_class, tracing
from rooftile.language.core.values import (
    InMemory,
    Value,
    as_dtype,
    assigned,
    convert,
    kind_of,
    known,
    loaded,
    static_int,
    to_index,
)
from rooftile.language.flow.control import choose

_NAMELESS = {"shared": "a shared array", "local": "a local array"}


def _weak(x: Any) -> Any:
    """An index as a Python int, or as a weak run-time one."""
    op = to_index(x := loaded(x), "an index")
    if not isinstance(x, Value):
        return op.attr
    if x.dtype.bits > op.dtype.bits:  # keep an index that is out of range from wrapping into it
        narrow = minimum(x, op.dtype.bounds[1])
        op = to_index(maximum(narrow, -1) if x.dtype.kind == "i" else narrow, "an index")
    return Value(op, True)


def _op(x: Any) -> Op:
    return convert(x, active().weak_int)


@dataclass(frozen=True, eq=False, repr=False)
class Tensor(InMemory):
    """An array in a kernel. As an annotation, it says that the argument is one."""

    _buffer: Buffer
    shape: tuple[Any, ...]
    _steps: tuple[Any, ...]  # the strides, in the buffer's steps
    _offset: Any = 0
    _checked: bool = True

    __class__ = apparent_class

    @property
    def dtype(self) -> DType:
        return self._buffer.dtype

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> Any:
        return math.prod(self.shape)

    @property
    def strides(self) -> tuple[Any, ...]:
        """In bytes, as NumPy's."""
        return tuple(step * self._buffer.step for step in self._steps)

    @property
    def T(self) -> Tensor:
        return replace(self, shape=self.shape[::-1], _steps=self._steps[::-1])

    def __repr__(self) -> str:
        return f"the tensor {self._buffer.name}"

    def __format__(self, spec: str) -> str:
        return repr(self) if self.shape or not tracing.trace else format(self[()], spec)

    def __str__(self) -> str:
        return format(self)

    def __len__(self) -> int:
        if not self.shape:
            raise CompileError(f"{self!r} has no axes, so no length. Read it with [()]")
        return self.shape[0].__index__()  # type: ignore[no-any-return]

    def __iter__(self) -> Any:
        if not self.shape or known(self.shape[0]) is None:
            raise CompileError(f"{self!r} cannot be iterated. Use `for i in range(len(x))`")
        return (self[i] for i in range(len(self)))

    def __bool__(self) -> bool:
        raise CompileError(f"{self!r} has no single truth. Test an element, or use `is None`")

    def __ne__(self, other: object) -> Any:
        return (self == other) ^ True

    def __eq__(self, other: object) -> Any:
        if isinstance(other, Tensor | Value | int | float | np.number):
            if not self.shape:
                return self[()] == other
            raise CompileError(f"{self!r} cannot be compared as a whole. Compare its elements")
        return False

    def __getitem__(self, index: Any) -> Any:
        view = self._view(index)
        if view.shape:
            return view
        trace = active()
        return Value(trace.builder.load(self._buffer, _op(view._offset), site=trace.site()))

    def __setitem__(self, index: Any, value: Any) -> None:
        view, trace = self._view(index), active()
        view._fill(assigned(value, self.dtype))
        if isinstance(value, Value) and value.in_place and not view.shape:
            trace.program.updates.add(trace.builder.block.ops[-1].site)

    def _fill(self, value: Op) -> None:
        trace = active()
        b = trace.builder
        if not self.shape:
            b.store(self._buffer, _op(self._offset), value, site=trace.site())
            return
        loop = b.control("for", b.index(0), _op(self.shape[0]), b.index(1))
        with b.inside(loop.blocks[0]):
            self._unchecked()._view(Value(loop, True))._fill(value)

    def load(self, index: Any, width: int, mask: Any = None, fill: Any = 0) -> Any:
        """`width` neighbours along the last axis, as a vector. Masked-off ones are `fill`."""
        trace, width = active(), vector_width(width)
        offset, lanes = self._span(index, width, mask)
        b = trace.builder
        op = b.load(self._buffer, offset, width, _op(self._steps[-1]), lanes, trace.site())
        if lanes and not (type(fill) is int and fill == 0):
            op = b.select(lanes, op, convert(fill, self.dtype, width))
        return Value(op)

    def store(self, index: Any, values: Any, mask: Any = None) -> None:
        """Write a vector along the last axis, but for its masked-off elements."""
        trace = active()
        width = kind_of(values).width
        if not width:
            raise CompileError("store takes a vector. Write one element with x[i] = v")
        offset, lanes = self._span(index, width, mask)
        op = convert(values, self.dtype, width)
        trace.builder.store(self._buffer, offset, op, _op(self._steps[-1]), lanes, trace.site())

    def _suggest_name(self, name: str) -> None:
        """Messages call a shared or local array by the first variable that it is read from."""
        if self._buffer.name == _NAMELESS.get(self._buffer.space):
            self._buffer.name = name

    def _unchecked(self) -> Tensor:
        """For library code that has proved its own bounds."""
        return replace(self, _checked=False)

    def _prefetch(self, index: Any) -> None:
        offset = _op(self._unchecked()._view(index)._offset)
        active().builder.effect("prefetch", offset, attr=self._buffer)

    def _element(self, index: Any) -> Op:
        """The checked offset of one element."""
        view = self._view(index)
        if view.shape:
            raise CompileError(f"{self!r} has {self.ndim} axes: give an int index for each")
        return _op(view._offset)

    def _require(
        self, axis: int, index: Any, extent: Any, what: str = "index", given: Any = None
    ) -> None:
        """`given` is the index as it was written, where that is not what is checked."""
        trace = active()
        if not (self._checked and trace.checked):
            return
        shown = self.shape if self.ndim < MAX_FIELDS else self.shape[axis : axis + 1]
        shape = [
            part for n in shown for part in (", ", _op(n) if known(n) is None else f"{known(n)}")
        ]
        text = f" is out of range for axis {axis} of {self._buffer.name}, with shape ("
        trace.check(
            trace.builder.apply("in_range", _op(index), _op(extent)),
            *(
                f"{what} ",
                _op(index) if given is None else str(given),
                text,
                *shape[1:],
                ",)" if len(shown) == 1 else ")",
            ),
            error=KernelIndexError,
        )

    def _place(self, axis: int, index: Any) -> Any:
        """An index, with a constant one counted from the end if it is negative."""
        index = _weak(as_index(index))
        return index + self.shape[axis] if isinstance(index, int) and index < 0 else index

    def _view(self, index: Any) -> Tensor:
        items = list(index) if isinstance(index, tuple) else [index]
        named = sum(item is not None and item is not ... for item in items)
        if named > self.ndim:
            raise CompileError(f"{self!r} has {self.ndim} axes, but {named} indices were given")
        gap = next((i for i, item in enumerate(items) if item is ...), len(items))
        items[gap : gap + 1] = [slice(None)] * (self.ndim - named)
        offset, shape, steps, axis = self._offset, [], [], 0
        for item in items:
            if item is None:
                shape.append(1)
                steps.append(0)
                continue
            if isinstance(item, slice):
                start, count, step = self._slice(axis, item)
                shape.append(count)
                steps.append(self._steps[axis] * step)
            else:
                start = self._place(axis, item)
                from_end = type(item) is int and item < 0
                self._require(axis, start, self.shape[axis], given=item if from_end else None)
            offset = offset + start * self._steps[axis]
            axis += 1
        return Tensor(self._buffer, tuple(shape), tuple(steps), offset, self._checked)

    def _slice(self, axis: int, item: slice) -> tuple[Any, Any, Any]:
        """The first index, the count and the step. Constant bounds are clamped, as in NumPy."""
        extent = self.shape[axis]
        step = 1 if item.step is None else _weak(item.step)
        if isinstance(step, Value):
            positive = compare("lt", 0, step).op
            active().check(positive, "a slice's run-time step must be positive, not ", step.op)
        elif step == 0:
            raise CompileError("a slice's step cannot be 0")
        backward = isinstance(step, int) and step < 0
        low, high = (-1, extent - 1) if backward else (0, extent)

        def bound(given: Any, default: Any) -> Any:
            if given is None:
                return default
            place = self._place(axis, given)
            if not isinstance(given, Value):
                return maximum(low, minimum(place, high))
            self._require(axis, place, high + 1, "slice bound")
            return place

        start = bound(item.start, high if backward else low)
        stop = bound(item.stop, low if backward else high)
        if item.start is None and item.stop is None and known(step) in (1, -1):
            return start, extent, step
        span = start - stop if backward else stop - start
        return start, cdiv(maximum(span, 0), -step if backward else step), step

    def _span(self, index: Any, width: int, mask: Any) -> tuple[Op, Op | None]:
        """The checked offset and the mask of a vector access."""
        items = index if isinstance(index, tuple) else (index,)
        if len(items) != self.ndim or not items:
            raise CompileError(f"{self!r} has {self.ndim} axes: give an int index for each")
        places = [self._place(axis, item) for axis, item in enumerate(items)]
        last, extent = self.ndim - 1, self.shape[-1]
        offset = sum((p * s for p, s in zip(places, self._steps, strict=True)), self._offset)
        ends = [*enumerate(places), (last, places[-1] + (width - 1))]
        if mask is None:
            for axis, place in ends:
                self._require(axis, place, self.shape[axis])
            return _op(offset), None
        lanes = convert(vector(mask) if isinstance(mask, Sequence) else mask, bool_, width)

        def check_each() -> None:
            at = places[-1] + vector(range(width))
            outside = (Value(lanes) & ((at < 0) | (at >= extent))).astype(bool_)
            for axis, place in ends[:last]:
                self._require(axis, place, self.shape[axis])
            first = where(outside, at, places[-1] + width).min()
            choose(outside.any(), lambda: self._require(last, first, extent), lambda: None)

        if self._checked and active().checked:
            inside: Any = True
            for axis, place in ends:
                inside = inside & (place >= 0) & (place < self.shape[axis])
            choose(
                inside,
                lambda: None,
                lambda: choose(reduce(Value(lanes), "or"), check_each, lambda: None),
            )
        return _op(offset), lanes


def prefetch(x: Tensor, index: Any) -> None:
    """Hint that `x[index]` will soon be read. It is harmless out of range."""
    if tracing.trace is None:
        return
    if not isinstance(x, Tensor):
        raise CompileError("rt.prefetch takes a tensor and an index, as in (x, i)")
    x._prefetch(index)


def argument(name: str, dtype: DType, unit_strides: tuple[bool, ...], alignment: int) -> Tensor:
    """Declare an array parameter of the program."""
    if dtype.is_complex:
        raise CompileError(f"{name} is {dtype}, which a kernel cannot compute on")
    buffer = Buffer(name, "global", dtype, (), unit_strides, alignment)
    active().program.params.append(buffer)
    b = active().builder
    axes = range(buffer.ndim)
    unit = buffer.dtype.itemsize // buffer.step
    steps = [
        unit
        if buffer.unit_strides[axis]
        else Value(b.leaf("stride", (buffer, axis)), True, ADDRESS)
        for axis in axes
    ]
    shape = tuple(Value(b.leaf("extent", (buffer, axis)), True) for axis in axes)
    return Tensor(buffer, shape, tuple(steps))


def allocate(space: Space, shape: Any, dtype: Any, name: str = "") -> Tensor:
    trace = active(f"rt.{space}")
    given = shape if isinstance(shape, tuple | list) else (shape,)
    extents = tuple(static_int(n, f"the shape of a {space} array") for n in given)
    if min(extents, default=0) < 0:
        raise CompileError(f"the shape of a {space} array cannot be negative, but is {extents}")
    buffer = Buffer(name or _NAMELESS[space], space, as_dtype(dtype), extents)
    trace.having(buffer.dtype)
    require_room(space, [buffer])
    return Tensor(buffer, extents, tuple(math.prod(extents[i + 1 :]) for i in range(len(extents))))


class TooMuchMemory(CompileError, InvalidConfig):
    """Another config may ask for less, so the tuner skips this one."""


def require_room(space: Space, buffers: Sequence[Buffer]) -> None:
    properties = active().properties
    limit = properties.shared_bytes if space == "shared" else properties.local_bytes
    size = sum(math.prod(buffer.shape) * buffer.dtype.itemsize for buffer in buffers)
    if size > limit:
        owner = "cube" if space == "shared" else "unit"
        raise TooMuchMemory(
            f"the kernel needs {size:,} bytes of {space} memory for each {owner}, but the device "
            f"has {limit:,}. Use smaller arrays, or pass a tensor to work in"
        )


def shared(shape: Any, dtype: Any) -> Tensor:
    """An uninitialised array that the units of a cube share."""
    cooperating("shared")
    return allocate("shared", shape, dtype)


def local(shape: Any, dtype: Any) -> Tensor:
    """An uninitialised array that belongs to this unit."""
    return allocate("local", shape, dtype)
