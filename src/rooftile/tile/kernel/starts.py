"""How a tile that a walk carries goes on from its start, where no step has reached it yet.

A reversed walk's short step comes first, and leaves the tile with padding that later steps reach.
So an operation that gathers the step leaves the start in that padding (`Edge.kept`), where the rest
of the loop's body goes on changing it. Any other spoils it (`Edge.spoiled`), and it is put back
when the loop next reads the tile. Outside the loops that carry it, its padding is like any other.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from functools import cached_property
from typing import Any

from rooftile.ir.nodes import Op, Slot
from rooftile.ir.tiles import sizes_of
from rooftile.language import api as rt
from rooftile.language.core.trace import active
from rooftile.language.core.values import Value
from rooftile.tile.kernel.masks import edge_mask, repeated
from rooftile.tile.kernel.presence import Presence, both, either, no


class _Variables:
    """Where the values of the program so far come from, through its loops and branches."""

    @cached_property
    def _sets(self) -> dict[Slot, list[Op]]:
        found = defaultdict(list)
        for op in active().program.body.walk():
            if op.kind == "set":
                found[op.attr].append(op)
        return found

    def is_carried(self, *numbers: Any) -> bool:
        """Whether one of them is made from a variable of a loop that is being traced."""
        pending = [x.op for x in numbers if isinstance(x, Value)] if active().loop else []
        seen = set(pending)
        while pending:
            if _on_entry(op := pending.pop()):
                return True
            sources = [x.args[0] for x in self._sets[op.attr]] if op.kind == "get" else op.args
            pending += (new := [x for x in sources if x not in seen])
            seen.update(new)
        return False

    def start_of(self, op: Op) -> Op:
        """What a variable was before the loops that have carried it."""
        while op.kind == "get":
            sets = self._sets[op.attr]
            before = [x for x in sets if x.block and x.block.open]
            unchanged = [x for x in sets if x.args[0].kind == "get"]
            if not (before or unchanged):
                break
            op = (before or unchanged)[0].args[0]
        return op


def _on_entry(op: Op) -> bool:
    """Whether it is a variable of a loop that is being traced, as this pass has found it."""
    if op.kind != "get" or not (op.block and op.block.open):
        return False
    block = active().program.body
    while block is not op.block:
        if any(x.kind == "set" and x.attr is op.attr for x in block.ops):
            return True
        if not (inner := [inner for x in block.ops for inner in x.blocks if inner.open]):
            break
        block = inner[0]
    return False


def restored(value: Value, presence: Presence) -> tuple[Value, Presence]:
    """A variable, with its start where an earlier pass has spoiled that."""
    edges = {axis: edge for axis, edge in presence.by_axis.items() if edge.spoiled is not False}
    if not edges or value.op.kind != "get":
        return value, presence
    start, sizes = _Variables().start_of(value.op), sizes_of(value.op)
    if start is value.op or (start.block and not start.block.open):
        return value, presence
    masks = [
        edge_mask(edge.whole_unless(edge.spoiled, sizes[axis]), axis, sizes)
        for axis, edge in edges.items()
    ]
    edges = {a: x._replace(kept=either(x.kept, x.spoiled), spoiled=False) for a, x in edges.items()}
    value = rt.where(both(*masks), value, repeated(Value(start, value.weak), sizes))
    return value, presence.with_edges(presence.by_axis | edges)


def reached(presences: Sequence[Presence], in_place: bool) -> list[Presence]:
    """Of operands that meet: those that gather steps now have what the others reach, too.

    With `in_place`, the first is left of `+=` or its like, and so gathers even outside a loop.
    """
    variables, edges = _Variables(), [presence.by_axis for presence in presences]
    for axis in {axis: None for own in edges for axis in own if own[axis].walked is not False}:
        given = {i: own[axis] for i, own in enumerate(edges) if axis in own}
        if len(given) == 1:
            continue
        gathering = {i for i, x in given.items() if variables.is_carried(x.placed, x.kept)}
        for i, edge in given.items():
            others = [x for j, x in given.items() if j != i and x.placed is not False]
            if others and (i in gathering or (in_place and i == 0 and not gathering)):
                edges[i][axis] = edge.extended(others)
            elif others:
                edges[i][axis] = edge._replace(kept=False)
    return [
        presence._replace(edges=tuple(own.values()))
        for presence, own in zip(presences, edges, strict=True)
    ]


def to_compute(presence: Presence, sizes: dict[str, int]) -> tuple[Presence, Presence]:
    """For an operation that skips padding: what it must compute, and the presence of its result.

    It computes the start only for as long as this pass's step may yet reach that.
    """
    computed, after = presence.by_axis, presence.by_axis
    for axis, edge in presence.by_axis.items():
        if edge.kept is False:
            continue
        if isinstance(edge.high, Value) and _on_entry(edge.high.op):
            computed[axis] = edge.whole_unless(no(edge.kept), sizes[axis])
        else:
            after[axis] = edge._replace(kept=False, spoiled=either(edge.kept, edge.spoiled))
    return presence.with_edges(computed), presence.with_edges(after)
