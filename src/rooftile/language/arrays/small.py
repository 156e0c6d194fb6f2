"""An array that is a value. Its elements lie in slots, which its views share.

So a change in place is seen through every name that NumPy would see it through, under any control
flow. The slots cost nothing: the passes forward them, as they do a scalar variable's.
"""

from __future__ import annotations

import operator
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NoReturn, TypeAlias

import numpy as np

from rooftile.errors import CompileError
from rooftile.ir.nodes import Buffer, Op, Slot
from rooftile.ir.types import DType, bool_
from rooftile.language.arrays import memory
from rooftile.language.arrays.elements import (
    Elements,
    Shape,
    arranged,
    at_run_time,
    converted,
    each,
    first_of,
    require_small,
    typed,
)
from rooftile.language.builtins.vectors import checked_index
from rooftile.language.core.aliasing import ArrayEvent
from rooftile.language.core.array_log import ArrayLog
from rooftile.language.core.complexes import ComplexValue
from rooftile.language.core.trace import active, apparent_class, tracing
from rooftile.language.core.values import InSlots, Value, known, loaded

Places: TypeAlias = "np.ndarray[Any, np.dtype[np.intp]]"
# Where a run-time index chose a view: each condition, with how far it moves the places.
Choices: TypeAlias = tuple[tuple[Op | None, int], ...]
_FIXED: Choices = ((None, 0),)


class SlotGroup:
    """Some slots of one type."""

    def __init__(self, dtype: DType, count: int) -> None:
        self._slots = [Slot(dtype.scalar) for _ in range(count)]
        self._latest: list[Op | None] = [None] * count  # the last op that set or got each
        ArrayLog.current().slots.update(self._slots)

    def get(self, place: int) -> Op:
        b, latest = active().builder, self._latest[place]
        if latest is None or latest.block is not b.block:
            latest = self._latest[place] = b.get(self._slots[place])
        return latest.args[0] if latest.kind == "set" else latest

    def set(self, place: int, value: Op) -> None:
        b = active().builder
        self._latest[place] = b.effect("set", value, attr=self._slots[place])
        b.count -= 1  # few of these are left in the end

    def chosen(self, place: int, choices: Choices) -> Op:
        value = self.get(place + choices[0][1])
        for condition, shift in choices[1:]:
            assert condition is not None
            value = active().builder.select(condition, self.get(place + shift), value)
        return value


class ArrayStorage:
    """An array's own elements, with two cells for a complex one.

    After a merge it may stand for a view of memory instead. For each Buffer, `views` then has a
    cell that says whether it does, and the offset of each of its own cells there.
    """

    def __init__(self, part: DType, count: int, buffers: Sequence[Buffer] = ()) -> None:
        self.trace, self.count = active(), count
        self.cells = SlotGroup(part, count)
        index = self.trace.weak_int
        self.views = {buffer: (SlotGroup(bool_, 1), SlotGroup(index, count)) for buffer in buffers}

    def note(self, kind: Any, source: object = None) -> Op:
        if tracing.trace is not self.trace:
            raise CompileError("this array belongs to another kernel. Pass data through a tensor")
        site = self.trace.site() if kind in ("read", "write") else None
        return ArrayLog.current().note(ArrayEvent(kind, self, source, site))


@contextmanager
def _only_if(condition: Op) -> Iterator[Op]:
    b = active().builder
    with b.inside((branch := b.control("if", condition)).blocks[0]):
        yield branch


class SmallArray(InSlots):
    """`methods.py` adds its operators and most of its methods."""

    __slots__ = ("_choices", "_places", "_storage", "dtype")
    __class__ = apparent_class
    __hash__ = None  # type: ignore[assignment]

    def __init__(
        self, storage: ArrayStorage, places: Places, dtype: DType, choices: Choices = _FIXED
    ):
        require_small(places.shape)
        self._storage, self._places, self._choices = storage, places, choices
        self.dtype = dtype

    @staticmethod
    def filling(storage: ArrayStorage, shape: Shape, dtype: DType) -> SmallArray:
        places = np.arange(0, storage.count, 1 + dtype.is_complex).reshape(shape)
        return SmallArray(storage, places, dtype)

    @property
    def shape(self) -> Shape:
        return tuple(self._places.shape)

    @property
    def ndim(self) -> int:
        return self._places.ndim

    @property
    def size(self) -> int:
        return self._places.size

    @property
    def T(self) -> SmallArray:
        return self._at(self._places.T)

    def __len__(self) -> int:
        return len(self._places)

    def __iter__(self) -> Iterator[Any]:
        return (self[i] for i in range(len(self)))

    def __bool__(self) -> NoReturn:
        raise CompileError("an array has no single truth. Use .any(), .all() or np.where")

    def __format__(self, spec: str) -> str:
        if tracing.trace is not self._storage.trace:
            return f"<run-time array of shape {self.shape}>"
        if not self.shape:
            return format(self[()], spec)
        return f"[{' '.join(format(row, spec) for row in self)}]"

    def __repr__(self) -> str:
        return format(self)

    def _at(self, places: Places) -> SmallArray:
        return SmallArray(self._storage, places, self.dtype, self._choices)

    def _part(self, imaginary: bool) -> SmallArray:
        choices = tuple((condition, shift + imaginary) for condition, shift in self._choices)
        return SmallArray(self._storage, self._places, self.dtype.part, choices)

    def _cell_places(self) -> list[int]:
        return [
            p + k for p in self._places.ravel().tolist() for k in range(1 + self.dtype.is_complex)
        ]

    def _held(self) -> Elements:
        parts = [Value(self._storage.cells.chosen(p, self._choices)) for p in self._cell_places()]
        pairs = map(ComplexValue, parts[::2], parts[1::2])
        return arranged(pairs if self.dtype.is_complex else parts, self.shape)

    def _read(self, like: Shape = ()) -> Elements:
        storage, trace = self._storage, active()
        read = storage.note("read")
        reached = sorted({p + shift for p in self._cell_places() for _, shift in self._choices})
        for buffer, (is_view, offsets) in storage.views.items():
            with _only_if(is_view.get(0)) as reload:
                for place in reached:
                    load = trace.builder.load(buffer, offsets.get(place), site=trace.site())
                    storage.cells.set(place, load)
            ArrayLog.current().reloads[reload] = read
        return self._held()

    def _write(self, items: Elements, update: memory.Update | None = None) -> None:
        """`items` have this array's shape."""
        if not self._places.flags.writeable:
            raise CompileError("this view is read-only, as it is in NumPy. Change a .copy() of it")
        storage, b = self._storage, active().builder
        storage.note("write")
        new = each(update, self._held(), items) if update else items
        for place, value in zip(self._cell_places(), cell_values(new, self.dtype), strict=True):
            for condition, shift in self._choices:
                at = place + shift
                kept = b.select(condition, value, storage.cells.get(at)) if condition else value
                storage.cells.set(at, kept)
        for buffer, (is_view, offsets) in storage.views.items():
            with _only_if(is_view.get(0)):
                for place, item in zip(self._places.ravel().tolist(), items.flat, strict=True):
                    offset = offsets.chosen(place, self._choices)
                    memory.change(memory.element_at(buffer, offset, self.dtype), item, update)

    def _indexed(self, index: Any) -> tuple[SmallArray, bool]:
        """The elements that an index picks, and whether NumPy would give a view of them."""
        parts = [loaded(part) for part in (index if isinstance(index, tuple) else (index,))]
        chosen = {k: part for k, part in enumerate(parts) if _is_run_time_int(part)}
        fixed = [0 if k in chosen else _static(part) for k, part in enumerate(parts)]
        fixed += [] if any(part is ... for part in fixed) else [...]
        places, choices = self._places[tuple(fixed)], self._choices
        for k, value in chosen.items():
            shifts: list[int] = []
            while (other := self._moved(fixed, k, len(shifts))) is not None:
                shifts.append(int(other.flat[0] - places.flat[0]))
            choices = _choose(choices, value, shifts)
        is_view = places.base is not None and np.may_share_memory(places, self._places)
        return SmallArray(self._storage, places, self.dtype, choices), is_view

    def _moved(self, index: list[Any], place: int, value: int) -> Places | None:
        try:
            return np.asarray(self._places[(*index[:place], value, *index[place + 1 :])])
        except IndexError:
            return None

    def __getitem__(self, index: Any) -> Any:
        picked, is_view = self._indexed(index)
        has_dots = any(part is ... for part in (index if isinstance(index, tuple) else (index,)))
        return picked if is_view and (picked.shape or has_dots) else new_array(picked._read())


def _is_run_time_int(x: Any) -> bool:
    return isinstance(x, Value) and not x.shape and not (known(x) is not None and x.dtype.is_int)


def _static(part: Any) -> Any:
    if isinstance(part, Value) and not part.shape:
        return operator.index(part)
    if at_run_time(part):
        raise CompileError(
            "a run-time array cannot be an index. Index with its elements, as in a[tuple(cell)], "
            "or choose with np.where"
        )
    return part


def _choose(choices: Choices, index: Value, shifts: list[int]) -> Choices:
    b, position = active().builder, checked_index(index, len(shifts))
    tests = [b.apply("eq", position, b.index(k)) for k in range(len(shifts))]
    return tuple(
        (b.apply("and", before, test) if before else test, moved + shift)
        for before, moved in choices
        for test, shift in zip(tests, shifts, strict=True)
    )


def cell_values(items: Elements, dtype: DType) -> list[Op]:
    numbers = [converted(item, dtype) for item in items.flat]
    if dtype.is_complex:
        return [part.op for z in numbers for part in (z.real, z.imag)]
    return [x.op for x in numbers]


def new_array(items: Elements) -> Any:
    """A new array of these elements, or with no axes the number itself, as NumPy gives."""
    items = typed(items)
    if not items.shape:
        return items[()]
    dtype = first_of(items).dtype
    values = cell_values(items, dtype)
    storage = ArrayStorage(dtype.part, len(values))
    storage.note("new")
    for place, value in enumerate(values):
        storage.cells.set(place, value)
    return SmallArray.filling(storage, items.shape, dtype)
