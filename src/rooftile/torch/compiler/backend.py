"""What `torch.compile(model, backend="rooftile")` calls, with each graph that Dynamo captures."""

from __future__ import annotations

import sys
import weakref
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any

import torch
from torch._dynamo.backends.common import aot_autograd
from torch._dynamo.eval_frame import innermost_fn
from torch._guards import TracingContext
from torch.fx import GraphModule, Node

from rooftile.errors import Error
from rooftile.torch.compiler.compiled import CompiledGraph
from rooftile.torch.compiler.decompositions import decompositions
from rooftile.torch.compiler.freezing import forget_weights
from rooftile.torch.compiler.recomputing import forward_and_backward

# For each model or function that was given to `torch.compile`, what has been compiled within it.
_graphs: weakref.WeakKeyDictionary[object, weakref.WeakKeyDictionary[CompiledGraph, None]] = (
    weakref.WeakKeyDictionary()
)


def _original(compiled: Any) -> Any:
    found = innermost_fn(getattr(compiled, "_orig_mod", compiled))
    if found.__class__.__name__ == "function" and found.__code__.co_name == "inner":
        found = getattr(found, "__wrapped__", found)  # Dynamo's frame around a module of torch's
    return getattr(found, "__self__", found)


def graphs_of(compiled: Any) -> list[CompiledGraph]:
    with suppress(TypeError):
        return list(_graphs.get(_original(compiled), ()))
    return []


def _lists_of_graphs() -> list[weakref.WeakKeyDictionary[CompiledGraph, None]]:
    """Those of the compiled functions that are running. Dynamo does not tell a back end."""
    found = []
    frame: Any = sys._getframe()
    while frame := frame.f_back:
        if (
            frame.f_globals.get("__name__") == innermost_fn.__module__
            and "fn" in frame.f_code.co_freevars
        ):
            with suppress(TypeError, KeyError):
                owner = _original(frame.f_locals["fn"])
                found.append(_graphs.setdefault(owner, weakref.WeakKeyDictionary()))
    return found


def _frozen(traced: GraphModule, are_weights: list[bool]) -> set[Node]:
    inputs = traced.graph.find_nodes(op="placeholder")
    if len(inputs) != len(are_weights):  # AOTAutograd has merged some, or taken subclasses apart
        return set()
    changed = {
        node.args[0] for node in traced.graph.nodes if node.target is torch.ops.aten.copy_.default
    }
    return {
        node for node, is_weight in zip(inputs, are_weights, strict=True) if is_weight
    } - changed


def _decline_saved_tensors() -> None:
    """torch refuses `retain_graph` once it has offered them to be overwritten. We write to none."""
    traced = TracingContext.get().fw_metadata
    if traced is not None and traced.bw_donated_idxs:
        traced.bw_donated_idxs.clear()


def _freezes(options: Mapping[str, Any]) -> bool:
    if unknown := sorted(set(options) - {"freeze"}):
        raise Error(f'the back end "rooftile" has the option "freeze", but not {unknown[0]!r}')
    if not isinstance(freeze := options.get("freeze", False), bool):
        raise Error(f'the option "freeze" must be True or False, not {freeze!r}')
    return freeze


class TorchBackend:
    __name__ = "rooftile"

    def __call__(
        self,
        captured: GraphModule,
        inputs: Sequence[Any],
        *,
        options: Mapping[str, Any] | None = None,
        mode: str | None = None,
    ) -> Callable[..., Any]:
        """Inductor's modes ask for what is always done here: tuning, and one native call."""
        freeze, owners = _freezes(options or {}), _lists_of_graphs()
        # Buffers stay live, since a batch norm updates its statistics and counts no change.
        are_weights = [
            freeze and type(x) is torch.nn.Parameter and not x.is_inference() for x in inputs
        ]

        def compiler(kind: str) -> Callable[[GraphModule, Any], CompiledGraph]:
            def compile_graph(traced: GraphModule, _: Any) -> CompiledGraph:
                if kind == "forward":
                    _decline_saved_tensors()
                frozen = _frozen(traced, are_weights) if kind == "inference" else ()
                made = CompiledGraph(kind, traced, frozen)
                for graphs in owners:
                    graphs[made] = None
                return made

            return compile_graph

        compiled: Callable[..., Any] = aot_autograd(
            fw_compiler=compiler("forward"),
            bw_compiler=compiler("backward"),
            inference_compiler=compiler("inference"),
            partition_fn=forward_and_backward,
            decompositions=decompositions(),
            keep_inference_input_mutations=True,
        )(captured, inputs)
        return compiled

    def reset(self) -> None:
        """`torch.compiler.reset()` calls this."""
        forget_weights()


backend = TorchBackend()
