"""One graph from AOTAutograd, as the function that it calls."""

from __future__ import annotations

from collections.abc import Callable, Collection
from typing import Any, ClassVar

from torch.fx import GraphModule, Node
from torch.fx.graph import _BoxedCodeGen

from rooftile.torch.compiler.in_place import write_in_place
from rooftile.torch.compiler.splitting import GraphSplitter


class CompiledGraph:
    watcher: ClassVar[Callable[[CompiledGraph, list[Any]], Any] | None] = None  # runs it instead

    def __init__(self, kind: str, traced: GraphModule, frozen: Collection[Node] = ()) -> None:
        self._boxed_call = True  # it empties a list of its inputs, so that they can be freed
        self.kind = kind  # "inference", "forward" or "backward"
        if kind == "inference":
            write_in_place(traced.graph)
        graph = GraphSplitter(traced, frozen, frees_inputs=kind == "backward").graph
        graph.set_codegen(_BoxedCodeGen())
        self.module = GraphModule(traced, graph)
        self._run = self.module.forward

    def __call__(self, inputs: list[Any]) -> Any:
        watcher = CompiledGraph.watcher
        return self._run(inputs) if watcher is None else watcher(self, inputs)
