"""Tensors that are computed only once something needs them in memory. Until then, they fuse.

A view of such a tensor changes the views at its leaves. A concatenation stays in parts, and
arithmetic on it is done part by part.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import rooftile as rt
from rooftile.ops._arguments import DType
from rooftile.torch.compiler.memory import (
    StridedView,
    TensorMemory,
    along,
    inverse,
    merged_axes,
    with_item,
)
from rooftile.torch.compiler.sizes import (
    Extent,
    Extents,
    is_fixed,
    order_of,
    plain,
    steps_alike,
    typical,
)
from rooftile.torch.compiler.steps import ElementwiseStep, GraphStep, LibraryStep, ReductionStep
from rooftile.torch.compiler.terms import ElementTerm, Number, constant, element_of

_MOST_TERMS, _MOST_VIEWS = 96, 12  # of a tensor that stays unstored
_MOST_PARTS = 3  # of a concatenation that arithmetic is repeated for
_DEEPEST = 16  # concatenations within each other, as a loop that appends makes
_SHORT_LINE = 32


@dataclass(eq=False)
class Lazy:
    """It has a term, or else parts that lie one after another along `axis`."""

    shape: Extents
    dtype: DType
    term: ElementTerm | None
    origins: tuple[str, ...] = ()  # the ops whose work is still to be done
    parts: list[Lazy] = field(default_factory=list)
    axis: int = 0
    before_reshape: Lazy | None = None

    @classmethod
    def of(cls, view: StridedView) -> Lazy:
        term = element_of(view)
        return cls(view.shape, term.dtype, term)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def in_memory(self) -> StridedView | None:
        term = self.term
        return term.view if term is not None and term.name == "input" and term.view[0] else None  # type: ignore[index]

    def views(self) -> list[StridedView]:
        if self.term is not None:
            return self.term.views()
        return [view for part in self.parts for view in part.views()]

    def depth(self) -> int:
        return max((1 + part.depth() for part in self.parts), default=0)

    def is_constant(self) -> bool:
        """Whether it follows from frozen weights, and from nothing else that a call gives."""
        views = self.views()
        storages = [view.storage for view in views if view.storage]
        if not storages or not all(storage.constant for storage in storages):
            return False
        return self._has_fixed_shape() and all(is_fixed(view.sizes()) for view in views)

    def _has_fixed_shape(self) -> bool:
        return is_fixed(self.shape) and all(part._has_fixed_shape() for part in self.parts)

    def become(self, view: StridedView) -> None:
        self.term, self.parts, self.origins = element_of(view), [], ()


def _merged_origins(*groups: Sequence[str]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(name for group in groups for name in group))


def _leading(x: Lazy, *, only_leaders: bool) -> StridedView | None:
    """The view whose layout a copy of `x` had best take."""
    views = [view for view in x.views() if view.storage and view.shape and not view.indexed]
    full = [v for v in views if all(n == 1 or step != 0 for n, step in zip(*v[1:3], strict=True))]
    leaders = [view for view in full if view.storage and view.storage.leads]
    return next(iter(leaders if only_leaders or leaders else full), None)


class StepBuilder:
    def __init__(self, properties: Any) -> None:
        self.properties = properties
        self.steps: list[GraphStep] = []
        self.origin = ""  # the op that is being lowered
        self.known: dict[Hashable, Any] = {}  # what has been computed already, by its recipe

    # Tensors from nothing.

    def full(self, shape: Extents, number: Number | Extent, dtype: DType) -> Lazy:
        if isinstance(number, Number):
            return Lazy(shape, dtype, constant(number, dtype), (self.origin,))
        return self.cast(self.count(shape, (0,) * len(shape), number), dtype)

    def count(self, shape: Extents, steps: Extents, start: Extent = 0) -> Lazy:
        return Lazy(
            shape, rt.i64, element_of(StridedView(None, shape, steps, start)), (self.origin,)
        )

    def positions(self, shape: Extents, axis: int) -> Lazy:
        return self.count(shape, with_item((0,) * len(shape), axis, 1))

    # Views.

    def view(self, x: Lazy, change: Callable[[StridedView], StridedView | None]) -> Lazy:
        """A change that can fail must work on a row-major array."""
        changed = change(StridedView(None, x.shape, (0,) * x.ndim))
        assert changed is not None
        if x.term is None:
            self.stored(x)
        assert x.term is not None
        if (term := x.term.viewed(change)) is None:
            term = element_of(self.stored(x, range(x.ndim))).viewed(change)
            assert term is not None
        return Lazy(changed.shape, x.dtype, term, x.origins)

    def reshape(self, x: Lazy, shape: Sequence[Extent]) -> Lazy:
        shape = tuple(map(plain, shape))
        if shape == x.shape:
            return x
        before = replace(x)  # as it is, should the reshape need a copy
        return replace(self.view(x, lambda view: view.reshaped(shape)), before_reshape=before)

    def permute(self, x: Lazy, axes: Sequence[int]) -> Lazy:
        return self.view(x, lambda view: view.permuted(axes))

    def slice(self, x: Lazy, axis: int, start: Extent, length: Extent, step: Extent = 1) -> Lazy:
        return self.view(x, lambda view: view.sliced(axis, start, length, step))

    def expand(self, x: Lazy, shape: Extents) -> Lazy:
        if shape == x.shape:
            return x
        grows = sum(n != 1 for n in shape) > sum(n != 1 for n in x.shape)
        if grows and x.term is not None and not x.term.is_cheap():
            self.stored(x)
        return self.view(x, lambda view: view.expanded(shape))

    def join(self, parts: Sequence[Lazy], axis: int) -> Lazy:
        if len(parts := [part for part in parts if part.shape[axis] != 0]) == 1:
            return parts[0]
        for part in parts:
            if part.depth() >= _DEEPEST:
                self.stored(part)
        shape = with_item(parts[0].shape, axis, plain(sum(part.shape[axis] for part in parts)))
        return Lazy(shape, parts[0].dtype, None, (self.origin,), parts, axis)

    # Arithmetic.

    def map(self, function: Callable[..., ElementTerm], *operands: Lazy) -> Lazy:
        """The operands broadcast."""
        rank = max(x.ndim for x in operands)
        extents = zip(*((1,) * (rank - x.ndim) + x.shape for x in operands), strict=True)
        shape = tuple(next((n for n in axis if n != 1), 1) for axis in extents)
        if not all(x.is_constant() or not x.views() for x in operands):
            for x in filter(Lazy.is_constant, operands):
                self.stored(x)
        given = [self.expand(x, shape) for x in operands]
        joined = next((x for x in given if x.parts and len(x.parts) <= _MOST_PARTS), None)
        if joined is not None and all(part.term is not None for part in joined.parts):
            return self._map_parts(function, given, joined)
        term = function(*[self._term(x) for x in given])
        origins = _merged_origins(*(x.origins for x in given), [self.origin])
        return Lazy(shape, term.dtype, term, origins)

    def _map_parts(
        self, function: Callable[..., ElementTerm], given: list[Lazy], joined: Lazy
    ) -> Lazy:
        axis, parts = joined.axis, []
        start: Extent = 0
        for part in joined.parts:
            length = part.shape[axis]
            own = [part if x is joined else self.slice(x, axis, start, length) for x in given]
            parts.append(self.map(function, *own))
            start += length
        return Lazy(joined.shape, parts[0].dtype, None, joined.origins, parts, axis)

    def _term(self, x: Lazy) -> ElementTerm:
        if x.term is None or len(x.term.parts()) > _MOST_TERMS or len(x.views()) > _MOST_VIEWS:
            self.stored(x)
        assert x.term is not None
        return x.term

    def cast(self, x: Lazy, dtype: DType) -> Lazy:
        return x if x.dtype is dtype else self.map(lambda v: v.to(dtype), x)

    def gather(self, table: StridedView, *indices: Lazy) -> Lazy:
        """`table` has the result's shape, and an indexed axis for each of `indices`."""
        given = [self.expand(x, table.shape) for x in indices]
        term = element_of(table, *[self._term(x) for x in given])
        origins = _merged_origins(*(x.origins for x in given), [self.origin])
        return Lazy(table.shape, term.dtype, term, origins)

    def reduce(self, x: Lazy, how: str, axes: Sequence[int]) -> Lazy:
        """The "sum", "max" or "min", in the type of `x`. The axes stay, with length 1."""
        if not (axes := [axis for axis in axes if x.shape[axis] != 1]):
            return x
        views = x.views()
        plain_loads = views and all(view.storage and not view.indexed for view in views)
        if x.term is None or not plain_loads or x.term.formula(views).checks:
            views = [self.stored(x)]
        assert x.term is not None
        views.sort(key=lambda view: -sum(map(view.varies_along, range(x.ndim))))
        order = order_of(views[0].strides)
        lines = merged_axes(views, [axis for axis in order if axis in axes])
        if typical(lines[-1][0]) < _SHORT_LINE:
            lines.sort(key=lambda line: typical(line[0]))
        # The other reduced runs are left to another step. They are the slowest axes of this one's.
        shape = tuple(1 if axis in axes else n for axis, n in enumerate(x.shape))
        others = tuple(length for length, _ in lines[:-1])
        memory_order = (*range(len(others)), *(len(others) + axis for axis in order))
        result = self.allocate((*others, *shape), x.dtype, memory_order, x.is_constant())
        own = result._replace(shape=x.shape, strides=result.strides[len(others) :])
        kept = merged_axes([*views, own], [axis for axis in order if axis not in axes])
        inputs = [along(view, [*lines[:-1], *kept, lines[-1]]) for view in views]
        target = along(own, kept)
        target = target._replace(
            shape=(*others, *target.shape),
            strides=(*result.strides[: len(others)], *target.strides),
        )
        if not target.shape:
            target = target.expanded((1,))
            inputs = [view.expanded((1, *view.shape)) for view in inputs]
        origins = _merged_origins(x.origins, [self.origin])
        self.steps.append(ReductionStep(origins, how, x.term.formula(views), inputs, target))
        return self.reshape(self.reduce(Lazy.of(result), how, range(len(others))), shape)

    def call(
        self,
        function: Callable[..., Any],
        inputs: Sequence[StridedView | TensorMemory | None],
        target: StridedView,
        named: dict[str, StridedView | None] | None = None,
        **options: Hashable,
    ) -> Lazy:
        step = LibraryStep((self.origin,), function, [*inputs], target, named or {}, options)
        self.steps.append(step)
        return Lazy.of(target)

    # Memory.

    def allocate(
        self,
        shape: Extents,
        dtype: DType,
        order: Sequence[int] | None = None,
        constant: bool = False,
    ) -> StridedView:
        order = range(len(shape)) if order is None else order
        storage = TensorMemory(dtype, tuple(shape[axis] for axis in order), constant)
        return StridedView.whole(storage).permuted(inverse(order))

    def stored(self, x: Lazy, order: Sequence[int] | None = None) -> StridedView:
        """`x` in memory: in any layout, or dense with its axes in `order`."""
        view = x.in_memory
        if order is not None:
            dense = self.allocate(x.shape, x.dtype, order)
            if view is None or not steps_alike(x.shape, view.strides, dense.strides):
                x.become(view := self._copy(x, order))
        elif view is None:
            x.become(view := self._compact_copy(x))
        return view

    def stored_if_given(self, x: Lazy | None) -> StridedView | None:
        return None if x is None else self.stored(x)

    def share(self, x: Lazy, order: Sequence[int]) -> None:
        """Prepare `x` for several users. In `order`, the graph's own views of it need no copy."""
        if x.term is None or not x.term.is_cheap():
            self.stored(x, None if _leading(x, only_leaders=True) else order)

    def _compact_copy(self, x: Lazy) -> StridedView:
        """It stores what is broadcast only once."""
        whole, views = x.shape, x.views()
        for axis in range(x.ndim if x.term is not None else 0):
            if x.shape[axis] != 1 and not any(view.varies_along(axis) for view in views):
                x = self.slice(x, axis, 0, 1)
        lead = _leading(x, only_leaders=False)
        view = self._copy(x, order_of(lead.strides) if lead else range(x.ndim))
        assert view.storage is not None
        view.storage.leads |= bool(lead and lead.storage and lead.storage.leads)
        return view if x.shape == whole else view.expanded(whole)

    def _copy(self, x: Lazy, order: Sequence[int]) -> StridedView:
        views = x.views()
        recipe = x if x.term is None else (x.term.formula(views), *views, x.shape, tuple(order))
        if recipe is x or recipe not in self.known:
            self.known[recipe] = self.allocate(x.shape, x.dtype, order, x.is_constant())
            self._write(x, self.known[recipe], ())
        view: StridedView = self.known[recipe]
        return view

    def _write(self, x: Lazy, target: StridedView, origins: tuple[str, ...]) -> None:
        origins = _merged_origins(x.origins, origins)
        if x.term is not None:
            self.steps.append(ElementwiseStep(origins or ("copy",), x.term, target))
        start: Extent = 0
        for part in x.parts:
            self._write(part, target.sliced(x.axis, start, part.shape[x.axis]), origins)
            start += part.shape[x.axis]

    def hand_over(self, x: Lazy, order: Sequence[int]) -> TensorMemory:
        """Memory that holds just `x`, dense in `order`, and that torch gets only once."""
        target, view = self.allocate(x.shape, x.dtype, order), x.in_memory
        if view and (own := view.storage) and not (own.leaves or own.constant):
            is_whole = view.offset == 0 and plain(math.prod(own.shape) - math.prod(x.shape)) == 0
            if is_whole and steps_alike(x.shape, view.strides, target.strides):
                own.leaves = True
                return own
        self._write(x, target, ())
        if view is None:
            x.become(target)
        assert target.storage is not None
        target.storage.leaves = True
        return target.storage
