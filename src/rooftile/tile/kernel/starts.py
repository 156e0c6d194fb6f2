"""How a tile that a walk carries goes on from its start, where no step has reached it yet.

A reversed walk's short step comes first, and leaves the tile with padding that later steps reach.
So an operation that gathers the step leaves the start in that padding (`Edge.kept`), where the rest
of the loop's body goes on changing it. Any other spoils it (`Edge.spoiled`), and the pass ends
by putting it back. Outside the loops that carry it, its padding is like any other.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from typing import Any

from rooftile.ir.nodes import Op, Slot
from rooftile.ir.tiles import Sizes, sizes_of
from rooftile.language.core.trace import active
from rooftile.language.core.values import Value
from rooftile.tile.kernel.masks import edge_mask, or_else
from rooftile.tile.kernel.presence import Edge, Presence, both, either, no, refuse_losses


class _Variables:
    """Where the values of the program so far come from, through its loops and branches."""

    @cached_property
    def _sets(self) -> dict[Slot, list[Op]]:
        found = defaultdict(list)
        for op in active().program.body.walk():
            if op.kind == "set":
                found[op.attr].append(op)
        return found

    def _sources(self, *ops: Op, skip: Callable[[Op], bool] = lambda _: False) -> Iterator[Op]:
        """These, and all that they are made from, but not by way of the sets to `skip`."""
        pending, seen = list(ops), set(ops)
        while pending:
            yield (op := pending.pop())
            sets = self._sets[op.attr] if op.kind == "get" else ()
            sources = [*op.args, *(x.args[0] for x in sets if not skip(x))]
            pending += (new := [x for x in sources if x not in seen])
            seen.update(new)

    def is_carried(self, *numbers: Any) -> bool:
        """Whether one of them is made from a variable of a loop that is being traced."""
        ops = [x.op for x in numbers if isinstance(x, Value)] if active().loop else []
        return any(map(_on_entry, self._sources(*ops)))

    def moves(self, before: Value, after: Any) -> bool:
        """Whether a pass adds to an edge's shift, as slicing does."""
        sources = self._sources(after.op) if isinstance(after, Value) else ()
        return any(x.kind == "add" and before.op in self._sources(x) for x in sources)

    def restarts(self, entering: Op, end: Op) -> list[Op]:
        """The sets by which branches of this pass give a loop's variable a new start."""
        inside, found = set(active().builder.block.walk()), []
        for get in self._sources(end, skip=lambda x: x not in inside):
            sets = self._sets[get.attr] if get.kind == "get" and get.type == end.type else []
            if not all(x in inside and x.block is not get.block for x in sets):
                continue  # a loop's variable
            fresh = [x for x in sets if entering not in self._sources(x.args[0])]
            if 0 < len(fresh) < len(sets) and not self._bypasses(entering, sets, end):
                found += fresh
        return found

    def _bypasses(self, entering: Op, sets: list[Op], end: Op) -> bool:
        """Whether `end` is computed from `entering` by another way than these sets."""
        return entering in self._sources(end, skip=lambda x: x in sets or x.args[0] is entering)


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


def after_a_pass(
    entering: Value, before: Presence, value: Value, presence: Presence
) -> tuple[Value, Presence]:
    """A loop's variable at the end of the body, with its start where the pass has spoiled that."""
    presence = _without_the_untraceable(before, presence, sizes := sizes_of(value.op))
    edges = {axis: edge for axis, edge in presence.by_axis.items() if edge.spoiled is not False}
    if not edges:
        return value, presence
    masks = [
        edge_mask(edge.whole_unless(edge.spoiled, sizes[axis]), axis, sizes)
        for axis, edge in edges.items()
    ]
    start = _latest_start(entering, value)
    for axis, edge in edges.items():
        was = before.by_axis[axis]
        had_one = either(was.kept, no(was.placed), start is not entering)
        kept = either(edge.kept, both(edge.spoiled, had_one))
        edges[axis] = edge._replace(kept=kept, spoiled=both(edge.spoiled, was.spoiled))
    return or_else(both(*masks), value, start), presence.with_edges(presence.by_axis | edges)


def _latest_start(entering: Value, end: Value) -> Value:
    b = active().builder
    body = b.block
    if entering.op.block is not body or entering.op.type != end.op.type:
        return entering
    if not (restarts := _Variables().restarts(entering.op, end.op)):
        return entering
    b.set(slot := Slot(end.op.type), entering.op)
    body.ops.insert(body.ops.index(entering.op) + 1, body.ops.pop())
    for restart in restarts:
        assert restart.block is not None
        with b.inside(restart.block):
            b.set(slot, restart.args[0])
    return Value(b.get(slot), entering.weak)


def _without_the_untraceable(before: Presence, after: Presence, sizes: Sizes) -> Presence:
    """Where no start can be put back, the tile has lost elements.

    That is so if an earlier loop was left in mid-pass, or if each pass moves the padding.
    """
    stale = after.stale
    for axis, was, now in zip(after.axes, before.edges, after.edges, strict=True):
        if was.spoiled is not False:
            refuse_losses(both(was.spoiled, now.exceeds(was)))
        if isinstance(was.shift, Value) and _Variables().moves(was.shift, now.shift):
            whole = Edge(0, sizes[axis])
            padded = either(whole.exceeds(was), whole.exceeds(now))
            stale = either(stale, both(was.placed, now.placed, was.shift != now.shift, padded))
    return after if stale is after.stale else after._replace(stale=stale)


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
