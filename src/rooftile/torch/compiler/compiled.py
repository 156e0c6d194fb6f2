"""One graph from AOTAutograd, as the function that it calls."""

from __future__ import annotations

import operator
from collections.abc import Callable, Collection
from typing import Any, ClassVar

from torch.fx import Graph, GraphModule, Node

from rooftile.torch.compiler.in_place import write_in_place
from rooftile.torch.compiler.splitting import GraphSplitter


def _take_inputs_from_a_list(graph: Graph) -> None:
    """It empties the list, so that each input is freed after its last use."""
    inputs = graph.find_nodes(op="placeholder")
    with graph.inserting_before(next(iter(graph.nodes))):
        box = graph.placeholder("inputs")
        for place, given in enumerate(inputs):
            taken = graph.call_function(operator.getitem, (box, place))
            taken.meta = given.meta
            given.replace_all_uses_with(taken)
        graph.call_method("clear", (box,))
    for given in inputs:
        graph.erase_node(given)


class CompiledGraph:
    watcher: ClassVar[Callable[[CompiledGraph, list[Any]], Any] | None] = None  # runs it instead

    def __init__(self, kind: str, traced: GraphModule, frozen: Collection[Node] = ()) -> None:
        self._boxed_call = True  # it empties a list of its inputs, so that they can be freed
        self.kind = kind  # "inference", "forward" or "backward"
        if kind == "inference":
            write_in_place(traced.graph)
        graph = GraphSplitter(traced, frozen, frees_inputs=kind == "backward").graph
        _take_inputs_from_a_list(graph)
        self.module = GraphModule(traced, graph)
        self._run = self.module.forward

    def __call__(self, inputs: list[Any]) -> Any:
        watcher = CompiledGraph.watcher
        return self._run(inputs) if watcher is None else watcher(self, inputs)
