"""A segment is a run of lowered ops, with none of torch's between them. It is one launch list."""

from __future__ import annotations

import math
import warnings
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import sympy
import torch
from torch.fx import Node
from torch.fx.node import map_arg

from rooftile.errors import CompileError, Error
from rooftile.language.launch.rules import LaunchRules
from rooftile.runtime.lists.planning import SpareMemory
from rooftile.runtime.lists.table import MISS, LaunchLists
from rooftile.runtime.settings import current
from rooftile.torch.compiler.freezing import FrozenPart
from rooftile.torch.compiler.fusion import with_epilogues, without_dead
from rooftile.torch.compiler.lowering import RunLowerer
from rooftile.torch.compiler.memory import StridedView
from rooftile.torch.compiler.sizes import evaluate, is_fixed
from rooftile.torch.compiler.steps import CallFrame, GraphStep
from rooftile.torch.compiler.traced import TracedSizes, value_of_node

_spares: weakref.WeakValueDictionary[None, SpareMemory] = weakref.WeakValueDictionary()


def shared_temporaries() -> SpareMemory:
    """All segments take turns in one block, which goes with the last of them."""
    return _spares.setdefault(None, SpareMemory(math.inf))


def _run_step(step: GraphStep, frame: CallFrame) -> None:
    step.run(frame)


class GraphSegment:
    """It is called with a tensor for each of `inputs`, and then an int for each of `symbols`."""

    def __init__(
        self, nodes: list[Node], lowered: RunLowerer, sizes: TracedSizes, device: torch.device
    ) -> None:
        self.__name__ = "segment"
        self.nodes, self.sizes, self.device = nodes, sizes, device
        steps = with_epilogues(without_dead(lowered.steps))
        early = [step for step in steps if all(storage.constant for storage in step.writes())]
        self.steps = [step for step in steps if not all(x.constant for x in step.writes())]
        self._last_uses = {storage: step for step in self.steps for storage in step.reads()}
        self.inputs, self.outputs = lowered.inputs, lowered.outputs
        self.symbols = list(sizes.sources)

        views, read_early = list(self.inputs.values()), {x for step in early for x in step.reads()}
        self._live = [at for at, view in enumerate(views) if view.storage in self._last_uses]
        self._weights = [at for at, view in enumerate(views) if view.storage in read_early]
        kept = [storage for storage in self._last_uses if storage.constant and not storage.leaves]
        self.frozen = (
            FrozenPart(early, [views[at] for at in self._weights], kept) if early else None
        )

        # A list's results are row-major. A view of one would not be a tensor of its own to torch.
        self._restrided = []
        for at, (node, storage) in enumerate(self.outputs.items()):
            shape = sizes.form(node).shape
            strides = tuple(map(sizes.number, value_of_node(node).stride()))
            if (shape, strides) != StridedView.whole(storage)[1:3]:
                self._restrided.append((at, shape, strides, is_fixed(shape + strides)))

        self._like: torch.Tensor | None = None  # says where results go. Tracing would fake it
        self._lists = LaunchLists(LaunchRules(), spares=shared_temporaries())
        self._compiles, self._warned = True, False

    def __call__(self, *given: Any) -> Sequence[torch.Tensor]:
        if not self._compiles:
            return self._in_torch(given)
        try:
            arguments = self._arguments(given)
            results = self._lists.replay(current.stamp, current.thread_limit, *arguments)
            if results is MISS:
                results = self._lists.run(self._launch, *arguments)
        except Error as error:
            failure = error
        else:
            return self._as_traced(results, given)
        results = self._in_torch(given)  # which has its own words for a bad index
        self._compiles = not isinstance(failure, CompileError)
        if not self._warned:
            self._warned = True
            warnings.warn(f"Rooftile left a part of a graph to torch: {failure}", stacklevel=2)
        return results

    def run_watched(
        self, given: Sequence[Any], run_step: Callable[[GraphStep, CallFrame], None]
    ) -> Sequence[torch.Tensor]:
        """With no launch list."""
        return self._as_traced(self._launch(*self._arguments(given), run_step=run_step), given)

    def _arguments(self, given: Sequence[Any]) -> tuple[Any, ...]:
        if type(like := self._like) is not torch.Tensor:
            like = self._like = torch.empty(1, dtype=torch.uint8, device=self.device)
        count = len(self.inputs)
        live = given[:count] if len(self._live) == count else [given[at] for at in self._live]
        weights = [given[at] for at in self._weights]
        kept = self.frozen.arrays(like, weights) if self.frozen else ()
        return like, tuple(live), kept, tuple(given[count:])

    def _launch(
        self,
        like: Any,
        live: tuple[Any, ...],
        kept: tuple[Any, ...],
        values: tuple[Any, ...],
        *,
        run_step: Callable[[GraphStep, CallFrame], None] = _run_step,
    ) -> tuple[Any, ...]:
        frame = CallFrame(like, dict(zip(self.symbols, values, strict=True)))
        views = list(self.inputs.values())
        for at, array in zip(self._live, live, strict=True):
            frame.take(views[at], array)
        frame.arrays.update(zip(self.frozen.results if self.frozen else (), kept, strict=True))
        for step in self.steps:
            run_step(step, frame)
            for storage in step.reads():
                if self._last_uses[storage] is step and not storage.leaves:
                    frame.arrays.pop(storage, None)
        return tuple(frame.array(storage) for storage in self.outputs.values())

    def _values(self, given: Sequence[Any]) -> dict[sympy.Symbol, int]:
        return dict(zip(self.symbols, given[len(self.inputs) :], strict=True))

    def _as_traced(self, results: Sequence[Any], given: Sequence[Any]) -> Sequence[torch.Tensor]:
        for at, shape, strides, fixed in self._restrided:
            if fixed:
                results[at].as_strided_(shape, strides)
            else:
                values = self._values(given)
                results[at].as_strided_(
                    *([evaluate(n, values) for n in x] for x in (shape, strides))
                )
        return results

    def _in_torch(self, given: Sequence[Any]) -> Sequence[torch.Tensor]:
        """The same ops, eagerly. They change nothing, so this may follow a launch that failed."""
        found, values = dict(zip(self.inputs, given, strict=False)), self._values(given)

        def result(node: Node) -> Any:
            if node not in found:
                traced = value_of_node(node)
                if isinstance(traced, torch.SymInt | int):
                    return evaluate(self.sizes.number(traced), values)
                if node not in self.sizes.formed and isinstance(
                    traced, torch.Tensor
                ):  # it is empty
                    return torch.empty(0, dtype=traced.dtype, device=traced.device)
                args, kwargs = map_arg((node.args, node.kwargs), result)
                found[node] = node.target(*args, **kwargs)
            return found[node]

        for node in self.nodes:
            result(node)
        return [found[node] for node in self.outputs]
