"""Reads what torch's tracing says of a graph's values, and refuses what kernels cannot take."""

from __future__ import annotations

import operator
from functools import cache
from typing import Any, NamedTuple

import sympy
import torch
from torch.fx import Graph, Node

import rooftile as rt
from rooftile.ops._arguments import NUMBERS, DType, find_dtype
from rooftile.runtime.device import Device
from rooftile.torch.compiler.sizes import (
    Extent,
    Extents,
    Unsupported,
    can_evaluate,
    if_not_empty,
    plain,
)


class TensorForm(NamedTuple):
    shape: Extents
    strides: Extents
    dtype: DType


class SymbolSource(NamedTuple):
    """An input that is the symbol, or one whose `method(axis)` gives it."""

    node: Node
    method: str | None
    axis: int
    first_value: int


@cache
def device_for_torch(device: torch.device) -> Device | None:
    if device.type == "cpu":
        return rt.device("cpu")
    try:
        return rt.device(f"cuda:{device.index or 0}") if device.type == "cuda" else None
    except rt.Error:
        return None


def is_item(node: Node) -> bool:
    return node.target is operator.getitem and isinstance(node.args[0], Node)


def value_of_node(node: Node) -> Any:
    return node.meta.get("val")


def is_empty(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and any(type(n) is int and not n for n in value.shape)


class TracedSizes:
    """Knows the symbols that a graph's inputs give. Any other size depends on data."""

    def __init__(self, graph: Graph) -> None:
        self.sources: dict[sympy.Symbol, SymbolSource] = {}
        self.formed: dict[Node, TensorForm] = {}
        inputs = [(node, value_of_node(node)) for node in graph.find_nodes(op="placeholder")]
        for node, value in inputs:
            self._note(value, node, None, 0)
        for node, value in inputs:
            if isinstance(value, torch.Tensor) and value.layout is torch.strided:
                for method in ("size", "stride") if not value.is_nested else ():
                    for axis, size in enumerate(getattr(value, method)()):
                        self._note(size, node, method, axis)

    def _note(self, size: Any, node: Node, method: str | None, axis: int) -> None:
        if isinstance(size, torch.SymInt) and size.node.expr.is_Symbol and size.node.has_hint():
            source = SymbolSource(node, method, axis, int(size.node.hint))
            self.sources.setdefault(size.node.expr, source)

    def number(self, size: int | torch.SymInt) -> Extent:
        if isinstance(size, int):
            return size
        found = plain(size.node.expr)
        if not isinstance(found, int):
            if not (found.free_symbols <= self.sources.keys() and can_evaluate(found)):
                raise Unsupported("a size depends on data")
        return found

    def form(self, node: Node) -> TensorForm:
        if node not in self.formed:
            self.formed[node] = self._form(value_of_node(node))
        return self.formed[node]

    def _form(self, value: Any) -> TensorForm:
        if not isinstance(value, torch.Tensor):
            raise Unsupported(f"it has a {type(value).__name__} in place of a tensor")
        if value.layout is not torch.strided or value.is_nested or value.is_neg():
            raise Unsupported("a tensor is sparse, nested or lazily negated")
        if (device := device_for_torch(value.device)) is None:
            raise Unsupported(f"Rooftile cannot use the device {value.device}")
        dtype = find_dtype(value.dtype)
        if dtype is None or dtype.dtype not in NUMBERS or dtype not in device.properties.dtypes:
            raise Unsupported(f"its type is {value.dtype}")
        if dtype.kind == "u" and dtype is not rt.u8:
            raise Unsupported(f"torch has few ops for {value.dtype}")
        shape = tuple(map(self.number, value.shape))
        if 0 in shape:
            raise Unsupported("a tensor is empty")
        # torch may have broadcast such an axis, under a guard that its expression does not show.
        if any(
            type(n) is not int and given.node.hint < 2
            for n, given in zip(shape, value.shape, strict=True)
        ):
            raise Unsupported("a size that varies is under 2")
        strides = tuple(if_not_empty(self.number(stride)) for stride in value.stride())
        return TensorForm(shape, strides, dtype)
