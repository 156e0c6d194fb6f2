"""Cuts an ATen graph into segments and the ops that stay in torch, and keeps their order.

A segment gives torch only tensors that own their memory, with the strides that were traced. torch
takes any view of them itself, so results alias each other and the inputs just as they do eagerly.
"""

from __future__ import annotations

import operator
import warnings
from collections.abc import Collection
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import torch
from torch.fx import Graph, GraphModule, Node

from rooftile.torch.compiler.lowering import (
    RunLowerer,
    device_of_node,
    is_view,
    producer,
    reason_to_leave,
)
from rooftile.torch.compiler.rules.table import RULES
from rooftile.torch.compiler.segments import GraphSegment
from rooftile.torch.compiler.sizes import Extent, Unsupported, evaluate
from rooftile.torch.compiler.traced import TracedSizes, is_empty, is_item, value_of_node

_PRODUCTS_IN_A_SHORT_SEGMENT = 4
_MOVE_MEMORY = ("aten.set_.", "inductor.resize_storage_bytes_.", "aten.resize_.")


class _Run(NamedTuple):
    device: torch.device
    nodes: list[Node]


def _size(size: Extent, symbols: list[Any], *values: int) -> Any:
    return evaluate(size, dict(zip(symbols, values, strict=True)))


def _is_product(node: Node) -> bool:
    return str(node.target) in ("aten.mm.default", "aten.bmm.default")


def _has_tensor(node: Node) -> bool:
    value = value_of_node(node)
    return any(
        isinstance(x, torch.Tensor) for x in (value if isinstance(value, list | tuple) else [value])
    )


def _only_makes_nothing(node: Node) -> bool:
    """As the start of a cache does, which need not cut a segment in two."""
    tensors = [node, *filter(_has_tensor, node.all_input_nodes)]
    return str(node.target) in RULES and all(is_empty(value_of_node(x)) for x in tensors)


class GraphSplitter:
    """`graph` calls segments and torch's ops. Its nodes' `meta["left"]` says why one is torch's."""

    def __init__(self, traced: GraphModule, frozen: Collection[Node], frees_inputs: bool) -> None:
        """A segment holds its inputs to its end. With `frees_inputs`, segments are kept short."""
        self._frees_inputs = frees_inputs
        self.graph = Graph()
        self._sizes, self._frozen = TracedSizes(traced.graph), frozen
        self._copies: dict[Node, Node] = {}
        self._reasons: dict[Node, str | None] = {}
        self._views: set[Node] = set()
        self._numbers: dict[Node, Extent] = {}  # the sizes that follow from the symbols
        self._runs: dict[Node, _Run] = {}
        self._symbols: list[Node] | None = None
        nodes = list(traced.graph.nodes)
        self._moves_memory = any(str(node.target).startswith(_MOVE_MEMORY) for node in nodes)
        order = self._classified(nodes)
        for each in order:
            if not isinstance(each, _Run):
                self._real(each)
                continue
            try:
                self._add_segment(each)
            except Exception as error:  # each op was lowered alone, so this is a fault of ours
                warnings.warn(f"Rooftile left a part of a graph to torch: {error!r}", stacklevel=1)
                for node in each.nodes:
                    self._reasons[node] = f"its segment failed with {error!r}"
                    self._real(node)

    def _classified(self, nodes: list[Node]) -> list[Node | _Run]:
        """What runs, in order. Views and sizes are made only when they are needed."""
        order: list[Node | _Run] = []
        for node in nodes:
            source = producer(node)
            if node.op == "get_attr" or self._is_number(node) or _only_makes_nothing(node):
                continue
            if node.op == "call_function" and source is node:
                moved = "the graph moves a tensor's memory" if self._moves_memory else None
                self._reasons[node] = moved or reason_to_leave(node, self._sizes)
            if self._reasons.get(source, "it is an input"):
                order.append(node)
            elif is_view(node):
                self._views.add(node)
            elif source is not node:
                self._runs[node] = self._runs[source]
                self._runs[node].nodes.extend([node] * bool(node.users))
            else:
                if not (order and isinstance(order[-1], _Run) and self._joins(node, order[-1])):
                    order.append(_Run(device_of_node(node), []))
                assert isinstance(order[-1], _Run)
                self._runs[node] = order[-1]
                order[-1].nodes.append(node)
        return order

    def _joins(self, node: Node, run: _Run) -> bool:
        if self._frees_inputs and _is_product(node):
            if sum(map(_is_product, run.nodes)) >= _PRODUCTS_IN_A_SHORT_SEGMENT:
                return False
        return bool(run.device == device_of_node(node))

    def _is_number(self, node: Node) -> bool:
        reads_data = isinstance(node.target, torch._ops.OpOverload) and "sym_" not in str(
            node.target
        )
        value = value_of_node(node)
        if node.op == "call_function" and isinstance(value, torch.SymInt) and not reads_data:
            with suppress(Unsupported):
                self._numbers[node] = self._sizes.number(value)
        return node in self._numbers

    def _real(self, node: Node) -> Node:
        """The node of the new graph that has its value."""
        if node in self._copies:
            return self._copies[node]
        if node in self._numbers:
            size = partial(_size, self._numbers[node], list(self._sizes.sources))
            made = self._call(size, "size", self._symbol_values())
        else:
            made = self.graph.node_copy(node, self._real)
            made.meta = {}
            if (reason := self._reasons.get(node)) and _has_tensor(node) and not is_item(node):
                made.meta["left"] = reason
        self._copies[node] = made
        return made

    def _call(self, function: Any, name: str, arguments: list[Node]) -> Node:
        function.__name__, function.__module__ = name, __name__
        return self.graph.call_function(function, tuple(arguments))

    def _symbol_values(self) -> list[Node]:
        if self._symbols is None:
            self._symbols = [
                self.graph.call_method(method, (self._real(node), axis))
                if method
                else self._real(node)
                for node, method, axis, _ in self._sizes.sources.values()
            ]
        return self._symbols

    def _readers(self, node: Node) -> set[Node]:
        """The ops that read a tensor or a view of it."""
        users = (user for user in node.users if user not in self._numbers)
        return {
            x for user in users for x in (self._readers(user) if user in self._views else [user])
        }

    def _add_segment(self, run: _Run) -> None:
        lowered = RunLowerer(self._sizes, run.device, self._views, self._frozen)
        for node in run.nodes:
            lowered.lower(node)
            readers = self._readers(node)
            leaves = any(self._runs.get(reader) is not run for reader in readers)
            lowered.finish(node, len(readers), leaves)
        if not lowered.outputs:
            return
        segment = GraphSegment(run.nodes, lowered, self._sizes, run.device)
        arguments = [*map(self._real, segment.inputs), *self._symbol_values()]
        results = self._call(segment, "segment", arguments)
        for at, node in enumerate(segment.outputs):
            self._copies[node] = self.graph.call_function(operator.getitem, (results, at))
