"""Gives a write by index its input back, as when a token joins a static cache.

AOTAutograd turns `cache.index_copy_(...)` into a copy of the whole cache, and a `copy_` back.
"""

from __future__ import annotations

import torch
from torch.fx import Graph, Node

from rooftile.torch.compiler.lowering import producer

aten = torch.ops.aten
_IN_PLACE = {
    aten.index_put.default: aten.index_put_.default,
    aten.index_copy.default: aten.index_copy_.default,
}


def write_in_place(graph: Graph) -> None:
    for copy in graph.find_nodes(op="call_function", target=aten.copy_.default):
        given, changed = copy.args[:2]
        if given.op != "placeholder" or changed.target not in _IN_PLACE or copy.users:
            continue
        reads = torch.utils._pytree.tree_leaves((changed.args, changed.kwargs))
        is_only_reader = set(given.users) == {changed, copy} and reads.count(given) == 1
        others = [user for user in changed.users if user is not copy]
        if changed.args[0] is given and is_only_reader and all(map(_keeps_to_itself, others)):
            changed.target = _IN_PLACE[changed.target]
            changed.meta["val"] = given.meta["val"]
            graph.erase_node(copy)


def _keeps_to_itself(user: Node) -> bool:
    """Whether nothing that shares its arguments' memory leaves the graph, or is written."""
    op = producer(user).target
    if not isinstance(op, torch._ops.OpOverload) or op._schema.is_mutable:
        return False
    may_alias = op.is_view or op is aten._unsafe_view.default
    return not may_alias or all(map(_keeps_to_itself, user.users))
