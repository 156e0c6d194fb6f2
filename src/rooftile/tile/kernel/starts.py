"""What a tile that a walk carries was before the walk.

A reversed walk's short step comes first, and leaves the tile with padding. Where a later step
reaches further, the tile must go on from its start, as it does in a walk the other way.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from rooftile.ir.nodes import Op
from rooftile.language.core.trace import active
from rooftile.language.core.values import Value
from rooftile.tile.kernel.presence import Presence, both, either
from rooftile.tile.partition.boxes import Bool


def on_entry(x: Any) -> Op | None:
    """What the loops that are being traced started `x` from, if it is a variable of theirs."""
    op, start = x.op if isinstance(x, Value) else None, None
    while op is not None and op.kind == "get" and (op := _set_outside(op)):
        start = op
    return start


def _set_outside(get: Op) -> Op | None:
    found, block = None, active().program.body
    while block is not get.block:
        for op in block.ops:
            if op.kind == "set" and op.attr is get.attr:
                found = op.args[0]
        inner = [inner for op in block.ops for inner in op.blocks if inner.open]
        if not inner:
            return None
        block = inner[0]
    return found


def lacks_its_start(presence: Presence, apart: Mapping[str, Bool]) -> Bool:
    """Whether what it lacks along these axes is only what no step has reached yet."""
    edges = presence.by_axis
    starts = {axis: on_entry(edges[axis].placed) for axis in apart if axis in edges}
    whole = [axis for axis, placed in starts.items() if placed and placed.constant == 0]
    others = either(*[apart[axis] for axis in apart if axis not in whole])
    return both(either(*[edges[axis].pooled for axis in whole]), others ^ True)
