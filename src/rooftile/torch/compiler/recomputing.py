"""Splits a training graph in two, and chooses what the backward pass computes again.

torch's partitioner keeps few activations, but by itself it may change a program's meaning.
"""

from __future__ import annotations

from typing import Any

import torch
from torch._functorch import config
from torch._functorch.partitioners import min_cut_rematerialization_partition
from torch.fx import GraphModule, Node
from torch.utils.checkpoint import CheckpointPolicy

from rooftile.torch.compiler.traced import is_item, value_of_node


def forward_and_backward(joint: GraphModule, *args: Any, **kwargs: Any) -> Any:
    for given in joint.graph.find_nodes(op="placeholder"):
        if isinstance(value_of_node(given), torch.Tensor):
            _keep_what_is_read_from(given)
    # Its search for repeated ops knows only some random ones, and merges two `randn_like(x)`.
    tags = (getattr(node.target, "tags", ()) for node in joint.graph.nodes)
    draws = any(torch.Tag.nondeterministic_seeded in own for own in tags)
    with config.patch(cse=config.cse and not draws):
        return min_cut_rematerialization_partition(joint, *args, **kwargs)


def _keep_what_is_read_from(given: Node) -> None:
    """An input may change before the backward pass. A checkpoint's own choices stand."""
    for user in given.users:
        if is_item(user) or getattr(user.target, "is_view", False):
            _keep_what_is_read_from(user)
        elif user.meta.get("partitioner_tag", "is_forward") == "is_forward":  # torch 2.7 has none
            if isinstance(value_of_node(user), torch.Tensor | tuple | list):
                user.meta.setdefault("recompute", CheckpointPolicy.MUST_SAVE)
