"""Applies the rules to a run of a graph's nodes. A view is lowered when it is first read."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

import torch
from torch.fx import Node
from torch.fx.node import map_arg

from rooftile.torch.compiler import rules as rules  # which fills the table
from rooftile.torch.compiler.building import Lazy
from rooftile.torch.compiler.memory import StridedView, TensorMemory
from rooftile.torch.compiler.rules.table import RULES, VIEWS, Lowerer, need
from rooftile.torch.compiler.sizes import Unsupported, all_same, evaluate, has_no_gaps, order_of
from rooftile.torch.compiler.traced import (
    TensorForm,
    TracedSizes,
    device_for_torch,
    is_empty,
    is_item,
    value_of_node,
)


def producer(node: Node) -> Node:
    """The op that gives this result, or all of its own."""
    return node.args[0] if is_item(node) else node


def is_view(node: Node) -> bool:
    return str(producer(node).target) in VIEWS


def _results(node: Node) -> list[Node | None]:
    """The nodes that stand for an op's results. None for one that is not used."""
    if not isinstance(value := value_of_node(node), list | tuple):
        return [node]
    need(all(map(is_item, node.users)), "its results are used as a list")
    items = {user.args[1]: user for user in node.users if user.users}
    return [items.get(at) for at in range(len(value))]


def device_of_node(node: Node) -> torch.device:
    nodes = [*node.all_input_nodes, *filter(None, _results(node))]
    devices = {x.device for x in map(value_of_node, nodes) if isinstance(x, torch.Tensor)}
    need(len(devices) == 1, "it has tensors on several devices, or none")
    return devices.pop()


class RunLowerer(Lowerer):
    """It lowers the `views` that it meets, and takes any other node's tensor as an input."""

    def __init__(
        self,
        sizes: TracedSizes,
        device: torch.device,
        views: Collection[Node] = (),
        frozen: Collection[Node] = (),
    ) -> None:
        if (ours := device_for_torch(device)) is None:
            raise Unsupported(f"Rooftile cannot use the device {device}")
        super().__init__(ours.properties)
        self.inputs: dict[Node, StridedView] = {}
        self.outputs: dict[Node, TensorMemory] = {}
        self.values: dict[Node, Any] = {}
        self._sizes, self._views, self._frozen = sizes, views, frozen

    def _argument(self, node: Node) -> Any:
        value = value_of_node(node)
        if isinstance(value, torch.SymInt | int):
            return self._sizes.number(value)
        if node not in self.values and node in self._views:
            self.lower(node)
        elif node not in self.values:
            shape, strides, dtype = self._sizes.form(node)
            storage = TensorMemory(dtype, shape, constant=node in self._frozen, leaves=True)
            self.inputs[node] = StridedView(storage, shape, strides)
            self.values[node] = Lazy.of(self.inputs[node])
        return self.values[node]

    def lower(self, node: Node) -> None:
        if is_item(node):
            if node.args[0] not in self.values:
                self.lower(node.args[0])
            self.values[node] = self.values[node.args[0]][node.args[1]]
            return
        name = str(node.target)

        def argument(given: Node) -> Any:
            skipped = name == "aten.cat.default" and is_empty(value_of_node(given))
            return None if skipped else self._argument(given)

        args, kwargs = map_arg((node.args, node.kwargs), argument)
        self.node, self.origin = node, name.split(".")[1]
        self.results = [result and self._sizes.form(result) for result in _results(node)]
        found = RULES[name](self, *args, **kwargs)
        several = isinstance(value_of_node(node), list | tuple)
        self.values[node] = found[0] if isinstance(found, list) and not several else found

    def finish(self, node: Node, readers: int, leaves: bool) -> None:
        """Store a tensor that torch gets, or that is better not computed once for each reader."""
        if isinstance(x := self.values[node], Lazy):
            order = order_of(self._sizes.form(node).strides)
            if leaves:
                self.outputs[node] = self.hand_over(x, order)
            elif readers > 1:
                self.share(x, order)


def reason_to_leave(node: Node, sizes: TracedSizes) -> str | None:
    """Why an op stays in torch, or None. It is lowered by itself, to see."""
    if not isinstance(node.target, torch._ops.OpOverload) or str(node.target) not in RULES:
        return "there is no rule for it"
    try:
        need(not node.kwargs.get("pin_memory"), "its result is pinned")
        trial = RunLowerer(sizes, device_of_node(node))
        trial.lower(node)
        found = trial.values[node] if isinstance(trial.values[node], list) else [trial.values[node]]
        for result, x, form in zip(_results(node), found, trial.results, strict=True):
            if result is not None and form is not None:
                need(x is not None, "a result that we do not compute is used")
                _check_result(x, form, sizes)
                offset = sizes.number(value_of_node(result).storage_offset())
                is_own = offset == 0 and has_no_gaps(form.shape, form.strides)
                need(is_own or is_view(node), "its result keeps the gaps of its input")
    except Unsupported as reason:
        return str(reason)
    except Exception as error:  # such as arguments that a later torch has added
        return f"its rule failed with {error!r}"
    return None


def _check_result(x: Lazy, form: TensorForm, sizes: TracedSizes) -> None:
    values = {symbol: source.first_value for symbol, source in sizes.sources.items()}
    ours, theirs = ([evaluate(n, values) for n in shape] for shape in (x.shape, form.shape))
    if x.dtype is not form.dtype or not all_same(ours, theirs):
        raise ValueError(f"it gave {x.dtype} {ours} in place of {form.dtype} {theirs}")
