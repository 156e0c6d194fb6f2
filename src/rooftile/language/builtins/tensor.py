"""Tensors as a kernel sees them: arguments, shared and local arrays, and views of those."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import numpy as np

from rooftile.errors import CompileError, InvalidConfig, KernelIndexError
from rooftile.ir.analyses.linear import as_sum
from rooftile.ir.messages import MAX_FIELDS
from rooftile.ir.nodes import Buffer, Op, Space
from rooftile.ir.types import DType, bool_
from rooftile.language.builtins.math import cdiv, maximum, minimum, where
from rooftile.language.builtins.position import cooperating
from rooftile.language.builtins.vectors import reduce, vector, vector_width
from rooftile.language.core.arithmetic import compare
from rooftile.language.core.array_log import ArrayLog
from rooftile.language.core.complexes import ComplexValue, to_complex
from rooftile.language.core.python_ints import ADDRESS, as_index
from rooftile.language.core.rows import Length, Uncut, uncut_slice
from rooftile.language.core.trace import active, apparent_class, tracing
from rooftile.language.core.values import (
    InMemory,
    InSlots,
    Value,
    as_dtype,
    assigned,
    convert,
    has_values,
    kind_of,
    known,
    loaded,
    static_int,
    to_index,
)
from rooftile.language.flow.control import choose

_ARRAYS = InSlots, InMemory, np.ndarray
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


def _holds_arrays(index: Any) -> bool:
    for item in index if isinstance(index, tuple) else (index,):
        if type(item) is list or (issubclass(type(item), _ARRAYS) and item.shape):
            return True
    return False


def _constant(item: slice) -> slice | None:
    """The slice in Python ints, unless it has a run-time part."""
    parts = item.start, item.stop, item.step
    return None if has_values(parts) else slice(*(p and operator.index(p) for p in parts))


def _distance(start: Any, stop: Any) -> int | None:
    """How far apart two run-time bounds are, where that is as plain as in `k - 1 : k + 2`.

    Each is checked to lie in the array, so one of a signed type cannot have wrapped alone.
    """
    if not all(isinstance(x, Value) and x.dtype.kind == "i" for x in (start, stop)):
        return None
    apart = as_sum(stop.op, depth=4).plus(as_sum(start.op, depth=4), -1)
    return None if apart.terms or not start.dtype.holds(apart.constant) else apart.constant


@dataclass(frozen=True, eq=False, repr=False)
class Tensor(InMemory):
    """An array in a kernel. As an annotation, it says that the argument is one."""

    _buffer: Buffer
    shape: tuple[Any, ...]
    _steps: tuple[Any, ...]  # the strides, in the buffer's steps
    _offset: Any = 0
    _checked: bool = True
    _complex: DType | None = None  # its type, if each element is two of the buffer's in a row
    _uncut: Uncut | None = None  # if it has slices

    __class__ = apparent_class
    __hash__ = None  # type: ignore[assignment]
    # Set by `arrays`, as its operators are.
    _assign_array: ClassVar[Callable[[Tensor, Any], bool]]  # False if it is not given an array
    _gather: ClassVar[Callable[[Tensor, tuple[Any, ...]], Any]]  # for an index that holds arrays
    _scatter: ClassVar[Callable[[Tensor, Any, Any], None]]
    _write: ClassVar[Callable[..., None]]

    @property
    def dtype(self) -> DType:
        return self._complex or self._buffer.dtype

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
        uncut = self._uncut and replace(self._uncut, lengths=self._uncut.lengths[::-1])
        return replace(self, shape=self.shape[::-1], _steps=self._steps[::-1], _uncut=uncut)

    def _part(self, imaginary: bool) -> Tensor:
        """A view of the real or the imaginary parts of a complex tensor."""
        gap = imaginary * self._buffer.dtype.itemsize // self._buffer.step
        uncut = self._uncut and replace(self._uncut, offset=self._uncut.offset + gap)
        return replace(self, _offset=self._offset + gap, _complex=None, _uncut=uncut)

    def _whole(self) -> Uncut:
        return self._uncut or Uncut(self._offset, tuple(map(known, self.shape)))

    def __repr__(self) -> str:
        return f"the tensor {self._buffer.name}"

    def __format__(self, spec: str) -> str:
        if tracing.trace and self._uncut and self._uncut.is_small:
            return f"[{' '.join(format(row, spec) for row in self)}]"
        return repr(self) if self.shape or not tracing.trace else format(self[()], spec)

    def __str__(self) -> str:
        return format(self)

    def __len__(self) -> int:
        if not self.shape:
            raise CompileError(f"{self!r} has no axes, so no length. Read it with [()]")
        whole = self._whole()
        if (length := whole.lengths[0]) is None or known(self.shape[0]) is not None:
            return operator.index(self.shape[0])
        for need in whole.needs:
            ArrayLog.current().require(need, self._buffer.name)
        return length

    def __iter__(self) -> Any:
        if not self.shape or self._whole().lengths[0] is None:
            raise CompileError(f"{self!r} cannot be iterated. Use `for i in range(len(x))`")
        whole = replace(self, shape=(len(self), *self.shape[1:]))
        return (whole[i] for i in range(len(whole)))

    def __bool__(self) -> bool:
        raise CompileError(f"{self!r} has no single truth. Test an element, or use `is None`")

    def __getitem__(self, index: Any) -> Any:
        if _holds_arrays(index):
            return self._gather(index if isinstance(index, tuple) else (index,))
        view = self._view(index)
        return view if view.shape else view._load()

    def _load(self) -> Any:
        if self._complex:
            return ComplexValue(self._part(False)._load(), self._part(True)._load())
        trace = active()
        return Value(trace.builder.load(self._buffer, _op(self._offset), site=trace.site()))

    def __setitem__(self, index: Any, value: Any) -> None:
        if _holds_arrays(index):
            self._scatter(index, value)
            return
        view, trace = self._view(index), active()
        if view.shape and view._assign_array(value):
            return
        value = loaded(value)
        if self._complex:
            number = to_complex(value, self._buffer.dtype)
            view._part(False)._fill(number.real.op)
            view._part(True)._fill(number.imag.op)
        else:
            view._fill(assigned(value, self.dtype))
        if isinstance(value, Value | ComplexValue) and value.in_place and not view.shape:
            trace.program.updates.add(trace.builder.block.ops[-1].site)

    def _fill(self, value: Op) -> None:
        trace = active()
        b = trace.builder
        if not self.shape:
            b.store(self._buffer, _op(self._offset), value, site=trace.site())
            return
        loop = b.control("for", b.index(0), _op(self.shape[0]), b.index(1))
        with b.inside(loop.blocks[0]):
            replace(self, _checked=False, _uncut=None)._view(Value(loop, True))._fill(value)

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
        starts = []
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
            starts.append(start)
            axis += 1
        bounded = any(type(s) is slice and not (s.start is s.stop is None) for s in items)
        uncut = (
            self._uncut_view(items, starts, shape) if shape and (self._uncut or bounded) else None
        )
        fields = offset, self._checked, self._complex, uncut
        return Tensor(self._buffer, tuple(shape), tuple(steps), *fields)

    def _uncut_view(self, items: Sequence[Any], starts: Sequence[Any], shape: list[Any]) -> Uncut:
        """`starts` and `shape` are those of the view itself, whose slices may be cut short."""
        whole, lengths = self._whole(), list(map(known, shape))
        offset, needs, axis, place = whole.offset, list(whole.needs), 0, 0
        for item in items:
            if item is None:
                place += 1
                continue
            start, length = starts[axis], whole.lengths[axis]
            if type(item) is int and length is not None:
                start = item % length if -length <= item < 0 else item
            elif isinstance(item, slice) and (constant := _constant(item)):
                if length is not None:
                    indices = range(length)[constant]
                    start, lengths[place] = indices.start, len(indices)
                elif found := uncut_slice(constant):
                    indices, least = found
                    start, lengths[place] = self._place(axis, indices.start), len(indices)
                    needs.append(Length(_op(self.shape[axis]), least))
            offset = offset + start * self._steps[axis]
            axis, place = axis + 1, place + isinstance(item, slice)
        view, origin = Uncut(offset, tuple(lengths), tuple(needs)), whole.origin
        bounds = [(s.start, s.stop) if isinstance(s, slice) else (s,) for s in items]
        if origin is None or any(map(has_values, bounds)):
            is_row = view.is_small and self._buffer.space == "global"
            origin = ArrayLog.current().origin(self._buffer) if is_row else None
        return replace(view, origin=origin)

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
        if (apart := _distance(item.start, item.stop)) is not None:
            span = -apart if backward else apart
        return start, cdiv(maximum(span, 0), -step if backward else step), step

    def _span(self, index: Any, width: int, mask: Any) -> tuple[Op, Op | None]:
        """The checked offset and the mask of a vector access."""
        active().having(self.dtype)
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


def check_index(index: Any, length: Any) -> Any:
    """`index` counted from the start, and checked as a tensor's is along an axis of `length`."""
    trace = tracing.trace
    if trace is None:
        return range(length)[index]
    place = length + int(index) if isinstance(index, int | np.integer) and index < 0 else index
    if trace.checked:
        given, at, extent = (to_index(n, "an index") for n in (index, place, length))
        inside, text = (
            trace.builder.apply("in_range", at, extent),
            " is out of range for an axis of ",
        )
        trace.check(inside, "index ", given, text, extent, error=KernelIndexError)
    return place


def argument(name: str, dtype: DType, unit_strides: tuple[bool, ...], alignment: int) -> Tensor:
    """Declare an array parameter of the program."""
    strides = (*(False for _ in unit_strides), True) if dtype.is_complex else unit_strides
    buffer = Buffer(name, "global", dtype.part, (), strides, alignment)
    active().program.params.append(buffer)
    b = active().builder
    unit = dtype.itemsize // buffer.step
    steps = [
        unit if is_unit else Value(b.leaf("stride", (buffer, axis)), True, ADDRESS)
        for axis, is_unit in enumerate(unit_strides)
    ]
    shape = tuple(Value(b.leaf("extent", (buffer, axis)), True) for axis in range(len(steps)))
    return Tensor(buffer, shape, tuple(steps), _complex=dtype if dtype.is_complex else None)


def allocate(space: Space, shape: Any, dtype: Any, name: str = "") -> Tensor:
    trace = active(f"rt.{space}")
    given = shape if isinstance(shape, tuple | list) else (shape,)
    extents = tuple(static_int(n, f"the shape of a {space} array") for n in given)
    if min(extents, default=0) < 0:
        raise CompileError(f"the shape of a {space} array cannot be negative, but is {extents}")
    paired = element if (element := as_dtype(dtype)).is_complex else None
    sizes = (*extents, 2) if paired else extents
    buffer = Buffer(name or _NAMELESS[space], space, element.part, sizes)
    trace.having(buffer.dtype)
    require_room(space, [buffer])
    steps = tuple(math.prod(sizes[i + 1 :]) for i in range(len(extents)))
    return Tensor(buffer, extents, steps, _complex=paired)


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
