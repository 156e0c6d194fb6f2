"""What a segment does, in order. A step only works out its launches, from a frame."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any

import sympy

from rooftile.errors import LaunchError
from rooftile.ops._arguments import as_strided, to_view
from rooftile.runtime.outputs import empty_like_kind
from rooftile.torch.compiler.kernels.elementwise import ELEMENTWISE
from rooftile.torch.compiler.kernels.formulas import ElementFormula, Operation
from rooftile.torch.compiler.kernels.reduction import reduce_lines
from rooftile.torch.compiler.memory import StridedView, TensorMemory, along, merged_axes
from rooftile.torch.compiler.sizes import Extent, Extents, evaluate, has_no_gaps, order_of
from rooftile.torch.compiler.terms import ElementTerm


class CallFrame:
    """One call's arrays and sizes, or in a recording their stand-ins."""

    def __init__(self, like: Any, symbols: dict[sympy.Symbol, Any]) -> None:
        self.arrays: dict[TensorMemory, Any] = {}
        self._like, self._symbols = like, symbols
        self._sizes: dict[Extent, Any] = {}

    def size(self, size: Extent) -> Any:
        if type(size) is int:
            return size
        if size not in self._sizes:
            self._sizes[size] = evaluate(size, self._symbols)
        return self._sizes[size]

    def sizes(self, sizes: Extents) -> tuple[Any, ...]:
        return tuple([self.size(size) for size in sizes])

    def array(self, storage: TensorMemory) -> Any:
        if storage not in self.arrays:
            shape = self.sizes(storage.shape)
            self.arrays[storage] = empty_like_kind(self._like, shape, storage.dtype.dtype)
        return self.arrays[storage]

    def take(self, view: StridedView, array: Any) -> None:
        """An input. An op of torch's may have laid it out otherwise than its tracing said."""
        assert view.storage is not None
        given, dtype = to_view(array, "an input"), view.storage.dtype
        shape, steps = self.sizes(view.shape), self.sizes(view.strides)
        if tuple(given.shape) != shape or given.dtype != dtype.dtype:
            raise LaunchError("an input has another shape or type than was traced")
        axes = zip(shape, steps, given.strides, strict=True)
        if all(stride == step * dtype.itemsize or n == 1 for n, step, stride in axes):
            self.arrays[view.storage] = array
        elif has_no_gaps(view.shape, view.strides):
            copy = ElementFormula((Operation("input", dtype, (), 0),))
            every_axis = (tuple(range(len(shape))),)
            ELEMENTWISE[False].over(shape)(self.argument(view), (given,), every_axis, copy)
        else:
            raise LaunchError("an input has other strides than were traced")

    def argument(self, given: StridedView | TensorMemory | None) -> Any:
        """As a kernel or an op takes it."""
        if not isinstance(given, StridedView):
            return given and self.arrays[given]
        if given.storage is None:
            return self.sizes((given.offset, *given.strides))
        shape = self.sizes((*given.shape, *(extent for extent, _ in given.indexed)))
        steps = self.sizes((*given.strides, *(stride for _, stride in given.indexed)))
        size, memory = given.storage.dtype.itemsize, to_view(self.array(given.storage), "a tensor")
        strides = [step * size for step in steps]
        return as_strided(memory, shape, strides, self.size(given.offset) * size)


@dataclass(eq=False)
class GraphStep:
    origins: tuple[str, ...]  # the ops of the graph whose work it does

    @property
    def name(self) -> str:
        raise NotImplementedError

    def sources(self) -> list[StridedView | TensorMemory | None]:
        raise NotImplementedError

    def targets(self) -> list[StridedView | TensorMemory]:
        raise NotImplementedError

    def run(self, frame: CallFrame) -> None:
        raise NotImplementedError

    def reads(self) -> list[TensorMemory]:
        return _storages(self.sources())

    def writes(self) -> list[TensorMemory]:
        return _storages([*self.targets()])


def _storages(given: list[StridedView | TensorMemory | None]) -> list[TensorMemory]:
    found = (x.storage if isinstance(x, StridedView) else x for x in given)
    return [storage for storage in found if storage is not None]


def _varying(view: StridedView) -> tuple[int, ...]:
    return tuple(axis for axis in range(len(view.shape)) if view.varies_along(axis))


@dataclass(eq=False)
class ElementwiseStep(GraphStep):
    term: ElementTerm
    target: StridedView

    name = "elementwise"

    def sources(self) -> list[StridedView | TensorMemory | None]:
        return [*self.term.views()]

    def targets(self) -> list[StridedView | TensorMemory]:
        return [self.target]

    def run(self, frame: CallFrame) -> None:
        views = self.term.views()
        formula = self.term.formula(views)
        runs = merged_axes([self.target, *views], order_of(self.target.strides))
        target = (
            along(self.target, runs) if runs else self.target._replace(shape=(1,), strides=(1,))
        )
        # An axis that an operand is broadcast along is left out, so the kernel loads it once.
        views = [along(view, runs) for view in views]
        axes = tuple(map(_varying, views))
        operands = [frame.argument(x.permuted(own)) for x, own in zip(views, axes, strict=True)]
        launch = ELEMENTWISE[formula.checks].over(frame.sizes(target.shape))
        launch(frame.argument(target), tuple(operands), axes, formula)


@dataclass(eq=False)
class ReductionStep(GraphStep):
    """Reduces the last axis of `inputs`, which have at least two. `target` has the others."""

    how: str
    formula: ElementFormula
    inputs: list[StridedView]
    target: StridedView

    @property
    def name(self) -> str:
        return self.how

    def sources(self) -> list[StridedView | TensorMemory | None]:
        return [*self.inputs]

    def targets(self) -> list[StridedView | TensorMemory]:
        return [self.target]

    def run(self, frame: CallFrame) -> None:
        *batches, m, n = range(len(self.target.shape) + 1)
        operands: list[Any] = []
        names = []
        for view in self.inputs:
            own = [axis for axis in (m, n) if not operands or view.varies_along(axis)]
            operands.append(frame.argument(view.permuted([*batches, *own])))
            names.append("".join("mn"[axis - m] for axis in own))
        target = frame.argument(self.target)
        if operands[0].shape[-1] == 0:
            raise LaunchError("a reduction has no elements")
        if 0 not in target.shape:
            reduce_lines(target, tuple(operands), tuple(names), self.formula, self.how)


@dataclass(eq=False)
class LibraryStep(GraphStep):
    """`function(*inputs, **named, **options, out=target)`, with an epilogue if it has one."""

    function: Callable[..., Any]
    inputs: list[StridedView | TensorMemory | None]
    target: StridedView
    named: dict[str, StridedView | None] = field(default_factory=dict)
    options: dict[str, Hashable] = field(default_factory=dict)
    epilogue: ElementFormula | None = None
    operands: list[StridedView] = field(default_factory=list)  # of the epilogue, after the sum

    @property
    def name(self) -> str:
        return self.function.__name__

    def sources(self) -> list[StridedView | TensorMemory | None]:
        return [*self.inputs, *self.named.values(), *self.operands]

    def targets(self) -> list[StridedView | TensorMemory]:
        return [self.target]

    def run(self, frame: CallFrame) -> None:
        named = {name: frame.argument(x) for name, x in self.named.items()}
        if self.epilogue:
            named["epilogue"] = self.epilogue
        if self.operands:
            named["operands"] = tuple(map(frame.argument, self.operands))
        inputs = map(frame.argument, self.inputs)
        self.function(*inputs, **named, **self.options, out=frame.argument(self.target))


@dataclass(eq=False)
class AllocatingStep(GraphStep):
    """`function(*inputs)` gives a tuple of new dense arrays, or of packed weights."""

    label: str
    function: Callable[..., Any]
    inputs: list[StridedView | TensorMemory | None]
    results: list[TensorMemory]

    @property
    def name(self) -> str:
        return self.label

    def sources(self) -> list[StridedView | TensorMemory | None]:
        return self.inputs

    def targets(self) -> list[StridedView | TensorMemory]:
        return [*self.results]

    def run(self, frame: CallFrame) -> None:
        made = self.function(*map(frame.argument, self.inputs))
        frame.arrays.update(zip(self.results, made, strict=True))
