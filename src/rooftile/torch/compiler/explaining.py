"""`rooftile.torch.explain`: the kernels of a compiled model, and what stays in torch."""

from __future__ import annotations

import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Interpreter, Node

import rooftile as rt
from rooftile.runtime.tensors import torch_dtype
from rooftile.torch.compiler.backend import graphs_of
from rooftile.torch.compiler.compiled import CompiledGraph
from rooftile.torch.compiler.segments import GraphSegment
from rooftile.torch.compiler.sizes import evaluate
from rooftile.torch.compiler.steps import CallFrame, GraphStep


@dataclass
class ExplainedKernel:
    """The steps of one kind of graph that do the same ops in the same kernel."""

    graph: str  # "inference", "forward" or "backward"
    name: str
    fused: tuple[str, ...]
    calls: int = 0
    seconds: float = 0.0
    roofline_seconds: float = 0.0  # the least that the device's ceilings allow

    @property
    def share(self) -> float | None:
        """Of the roofline."""
        return self.roofline_seconds / self.seconds if self.roofline_seconds else None


@dataclass
class ExplainedFallback:
    graph: str
    op: str
    reason: str
    calls: int = 0
    seconds: float | None = None  # known only for a real call


class Explanation:
    """Printing it gives a table, longest first."""

    def __init__(self) -> None:
        self._kernels: dict[object, ExplainedKernel] = {}
        self._fallbacks: dict[object, ExplainedFallback] = {}

    @property
    def kernels(self) -> list[ExplainedKernel]:
        return sorted(self._kernels.values(), key=lambda row: -row.seconds)

    @property
    def fallbacks(self) -> list[ExplainedFallback]:
        return sorted(self._fallbacks.values(), key=lambda row: -(row.seconds or 0))

    @property
    def fallback_share(self) -> float:
        """Of the time that was measured."""
        left = sum(row.seconds or 0 for row in self.fallbacks)
        return left and left / (left + sum(row.seconds for row in self.kernels))

    def __repr__(self) -> str:
        rows = [("graph", "kernel", "calls", "ms", "roofline", "fused")]
        for row in self.kernels:
            share = "" if row.share is None else f"{row.share:.0%}"
            timed = str(row.calls), f"{1e3 * row.seconds:.3f}", share
            rows.append((row.graph, row.name, *timed, " ".join(row.fused)))
        others = [("graph", "in torch", "calls", "ms", "", "because")]
        for left in self.fallbacks:
            taken = "" if left.seconds is None else f"{1e3 * left.seconds:.3f}"
            others.append((left.graph, left.op, str(left.calls), taken, "", left.reason))
        widths = [max(map(len, column)) for column in zip(*rows, *others, strict=True)]
        line = "{:<{w[0]}}  {:<{w[1]}}  {:>{w[2]}}  {:>{w[3]}}  {:>{w[4]}}  {}"
        tables = [
            "\n".join(line.format(*row, w=widths) for row in table) for table in (rows, others)
        ]
        return "\n\n".join(tables if self._fallbacks else (tables[0], "No op runs in torch."))

    def _run_segment(self, kind: str, segment: GraphSegment, given: Any) -> Any:
        def run_step(step: GraphStep, frame: CallFrame) -> None:
            with rt.profile() as profile:
                step.run(frame)
            key = kind, step.name, step.origins
            row = self._kernels.setdefault(key, ExplainedKernel(*key))
            row.calls += 1
            for launch in profile.launches:
                row.seconds += launch.seconds
                row.roofline_seconds += launch.seconds * (launch.share or 0)

        segment(*given)  # so that nothing is timed on its first run
        return segment.run_watched(given, run_step)

    def _note_fallback(self, kind: str, node: Node, seconds: float | None) -> None:
        key = kind, str(node.target), node.meta["left"]
        row = self._fallbacks.setdefault(key, ExplainedFallback(*key))
        row.calls += 1
        row.seconds = None if seconds is None else seconds + (row.seconds or 0)


class _Timing(Interpreter):  # type: ignore[misc]
    def __init__(self, graph: CompiledGraph, found: Explanation) -> None:
        super().__init__(graph.module)
        self.extra_traceback = False
        self._kind, self._found = graph.kind, found

    def run_node(self, node: Node) -> Any:
        if isinstance(node.target, GraphSegment):
            given, _ = self.fetch_args_kwargs_from_env(node)
            return self._found._run_segment(self._kind, node.target, given)
        start = time.perf_counter()
        result = super().run_node(node)
        if "left" in node.meta:
            if torch.cuda.is_initialized():
                torch.cuda.synchronize()
            self._found._note_fallback(self._kind, node, time.perf_counter() - start)
        return result


def _made_up_inputs(segment: GraphSegment) -> list[Any]:
    """Of the sizes that it was compiled for. Ints are 0, which is always an index."""
    values = {symbol: source.first_value for symbol, source in segment.sizes.sources.items()}
    tensors = []
    for node in segment.inputs:
        shape, strides, dtype = segment.sizes.form(node)
        shape, strides = (tuple(evaluate(n, values) for n in sizes) for sizes in (shape, strides))
        span = 1 + sum((n - 1) * stride for n, stride in zip(shape, strides, strict=True))
        kind = torch_dtype(torch, dtype)
        memory = torch.full((span,), 0.01 * dtype.is_float, dtype=kind, device=segment.device)
        tensors.append(memory.as_strided(shape, strides))
    return [*tensors, *values.values()]


def explain(compiled: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Explanation:
    found = Explanation()
    if args or kwargs or not (graphs := graphs_of(compiled)):
        return _of_a_call(found, lambda: compiled(*args, **kwargs))
    for graph in graphs:
        for node in graph.module.graph.nodes:
            if "left" in node.meta:
                found._note_fallback(graph.kind, node, None)
            elif isinstance(node.target, GraphSegment):
                try:
                    found._run_segment(graph.kind, node.target, _made_up_inputs(node.target))
                except (RuntimeError, IndexError) as error:
                    raise rt.Error(
                        "this graph does not run on made-up inputs: call explain(compiled, *args)"
                    ) from error
    return found


def _of_a_call(found: Explanation, call: Callable[[], object]) -> Explanation:
    graphs = []

    def watch(graph: CompiledGraph, inputs: list[Any]) -> Any:
        graphs.append(graph)
        return _Timing(graph, found).run(inputs)

    before, CompiledGraph.watcher = CompiledGraph.watcher, watch
    try:
        call()
    finally:
        CompiledGraph.watcher = before
    if not graphs:
        raise rt.Error('explain needs what torch.compile(..., backend="rooftile") gives')
    return found
