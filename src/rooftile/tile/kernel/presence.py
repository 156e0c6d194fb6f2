"""Which of a tile's elements lie inside the space, and how that passes through its operations.

A tile goes through run-time loops and branches, so this is all numbers, in tuples of a fixed form.
They are plain ones wherever nothing overhangs, and then cost nothing.
"""

from __future__ import annotations

import operator
from collections.abc import Mapping, Sequence
from functools import partial, reduce
from typing import Any, NamedTuple

from rooftile.language import api as rt
from rooftile.language.core.trace import active
from rooftile.language.core.values import Value, known, to_op
from rooftile.tile.partition.boxes import Bool, Int

_FAR = 1 << 20  # more than the size of any tile that is sliced


class Edge(NamedTuple):
    """Along one axis, the elements from `low` up to `high` are present."""

    low: Int
    high: Int
    placed: Bool = False  # whether they come from a region with no fill. If not, all are present
    pooled: Bool = False  # whether they were added to a tile from none, as a walk's sums are
    shift: Int = 0  # how far slicing has moved them
    split: Int = 0  # a bit for each level that gave the rest of the axis to other instances
    # For a tile that gathers steps. See `starts.py`.
    walked: Bool = False  # whether they come from a step, so that another may reach further
    kept: Bool = False  # whether the padding holds what the tile's start has become
    spoiled: Bool = False  # whether it would, but for an operation with a step's padding

    def has(self, index: int, size: int) -> Bool:
        above = known(self.low) == 0 or index >= self.low
        below = known(self.high) == size or index < self.high
        return both(above, below)

    def exceeds(self, other: Edge) -> Bool:
        """Whether it reaches past the other, at either end."""
        below = not _same(self.low, other.low) and self.low < other.low
        return either(below, not _same(self.high, other.high) and self.high > other.high)

    def whole_unless(self, flag: Bool, size: int) -> Edge:
        return self._replace(low=_choose(flag, self.low, 0), high=_choose(flag, self.high, size))

    def extended(self, others: Sequence[Edge]) -> Edge:
        """Of a tile that gathers steps: where it holds its start, it has all that the others do."""
        low, high = self.low, self.high
        for other in others:
            reaches = both(self.kept, other.placed, no(_unequal(self.shift, other.shift)))
            low = _choose(reaches, _least(low, other.low), low)
            high = _choose(reaches, _greatest(high, other.high), high)
        return self._replace(low=low, high=high, kept=either(self.kept, no(self.placed)))

    def sliced(self, taken: range) -> Edge:
        count, start, step = len(taken), taken.start, abs(taken.step)
        if self.placed is False:
            return Edge(0, count, split=self.split)
        if taken.step > 0:
            low, high = ((at - start + (step - 1)) // step for at in (self.low, self.high))
            moved = start // step + start % step * _FAR
        else:
            low, high = ((start - at) // step + 1 for at in (self.high, self.low))
            moved = 1
        low, high = (_least(_greatest(at, 0), count) for at in (low, high))
        kept, spoiled = both(self.kept, moved == 0), both(self.spoiled, moved == 0)
        shift = _narrow(self.shift) + moved if moved else self.shift
        return Edge(low, high, self.placed, False, shift, self.split, self.walked, kept, spoiled)

    def only_if(self, present: Bool, index: int) -> Edge:
        """Of the row at this index along another axis, which may itself lie past the edge."""
        if present is True:
            return self
        high, shift = _choose(present, self.high, 0), _narrow(self.shift) + (index + 1) * _FAR
        return self._replace(high=high, placed=True, shift=shift)


class Presence(NamedTuple):
    axes: tuple[str, ...]  # sorted
    edges: tuple[Edge, ...]
    lost: Bool = False  # whether meeting a shorter step's tile has dropped elements of this one
    stale: Bool = False  # whether the tile has been carried on since, without them

    @staticmethod
    def whole(sizes: Mapping[str, int]) -> Presence:
        return NUMBER.over(sizes)

    @property
    def by_axis(self) -> dict[str, Edge]:
        return dict(zip(self.axes, self.edges, strict=True))

    def aged(self) -> Presence:
        """A value that is read from a slot has come through a loop or a branch."""
        if not (isinstance(self.lost, Value) and self.lost.op.kind == "get"):
            return self
        # False, but at run time: a plain one would take its slot away, and the loop never settle.
        return self._replace(lost=self.lost != self.lost, stale=either(self.stale, self.lost))

    def with_edges(self, edges: Mapping[str, Edge]) -> Presence:
        axes = tuple(sorted(edges))
        return self.aged()._replace(axes=axes, edges=tuple([edges[axis] for axis in axes]))

    def over(self, sizes: Mapping[str, int]) -> Presence:
        """With these axes. Along a new one, all is present."""
        own = self.by_axis
        return self.with_edges({axis: own.get(axis, Edge(0, n)) for axis, n in sizes.items()})

    def part(self, taken: Mapping[str, int | range], sizes: Mapping[str, int]) -> Presence:
        """Of a sub-tile, given an index or a range of them along each axis."""
        own = self.by_axis
        edges = {axis: own[axis].sliced(at) for axis, at in taken.items() if isinstance(at, range)}
        for axis, at in taken.items():
            if isinstance(at, int):
                present = own[axis].has(at, sizes[axis])
                edges = {name: edge.only_if(present, at) for name, edge in edges.items()}
        return self.with_edges(edges)

    def losses(self) -> Presence:
        """Of a tile that has been carried on without some elements: its edges where that may be."""
        if self.aged().stale is False:
            return NUMBER
        return self.with_edges({a: x for a, x in self.by_axis.items() if x.walked is not False})

    def has_lost_some_of(self, wanted: Presence) -> Bool:
        losses, theirs = self.losses(), wanted.by_axis
        past = [theirs[axis].exceeds(edge) for axis, edge in losses.by_axis.items()]
        return both(losses.stale, either(*past))

    def require_intact(self) -> None:
        refuse_losses(self.aged().stale)


def refuse_losses(matter: Bool) -> None:
    if matter is not False:
        active().check(
            to_op(no(matter)),
            "this tile has lost elements: it was carried along a walk, and met the tile of a "
            "step that overhangs in an operation that cannot leave the padding out. Load the "
            "steps with a fill= that changes nothing, or update it with +=, -= or *=",
        )


NUMBER = Presence((), ())


def meet(
    a: Presence, b: Presence, sizes: Mapping[str, int], adding: bool = False
) -> tuple[Presence, dict[str, Bool]]:
    """The presence of what is made from both, and the axes along which either one is enough.

    That is so where an operation that is `adding` meets different parts of an axis, such as the
    steps of a walk. Anything else is present only where both are.
    """
    a, b = a.aged(), b.aged()
    ours, theirs = a.by_axis, b.by_axis
    edges, apart = ours | theirs, {}
    lost, absorbed = False, False
    for axis in (axis for axis in ours if axis in theirs):
        x, y = ours[axis], theirs[axis]
        placed, pooled = both(x.placed, y.placed), either(x.pooled, y.pooled)
        differ = placed is not False and both(placed, _differ(x, y))
        if adding:
            distance = abs(_narrow(x.shift) - y.shift)
            neighbours = both(distance > 0, distance < sizes[axis])  # as in a stencil
            apart[axis] = both(differ, either(pooled, no(neighbours)))
            started = _unequal(x.placed, y.placed)
            pooled, absorbed = either(pooled, started), either(absorbed, apart[axis], started)
            kept, spoiled = either(x.kept, y.kept), either(x.spoiled, y.spoiled)
        else:
            cut = both(differ, either(pooled, no(_unequal(x.shift, y.shift))))
            lost, kept, spoiled = either(lost, cut), *_starts_met(x, y, cut)
        edges[axis] = _met(x, y, apart.get(axis, False))._replace(
            pooled=pooled,
            walked=either(x.walked, y.walked),
            kept=kept,
            spoiled=spoiled is not False and both(spoiled, no(kept)),
        )
    lost = both(either(a.lost, b.lost, lost), no(absorbed))
    met = Presence(tuple(edges), tuple(edges.values()), lost, either(a.stale, b.stale))
    return met, {axis: flag for axis, flag in apart.items() if flag is not False}


def _starts_met(x: Edge, y: Edge, cut: Bool) -> tuple[Bool, Bool]:
    """Whether an operation that needs both operands keeps a start, and whether it had one."""
    kept, spoiled = either(x.kept, y.kept), either(x.spoiled, y.spoiled)
    if x.placed is False or y.placed is False or (kept is False and spoiled is False):
        return kept, spoiled
    sound = [either(edge.kept, no(edge.placed)) for edge in (x, y)]
    return both(kept, *sound), both(either(kept, spoiled), no(cut))


def _met(x: Edge, y: Edge, apart: Bool) -> Edge:
    split = y.split if _same(x.split, y.split) else x.split | y.split
    if x.placed is False or y.placed is False:
        return (y if x.placed is False else x)._replace(split=split)
    low = _choose(apart, _least(x.low, y.low), _greatest(x.low, y.low))
    high = _choose(apart, _greatest(x.high, y.high), _least(x.high, y.high))
    high = _choose(x.placed, high, y.high)  # the same number, but plainly so in a walk's first step
    shift = _choose(x.placed, x.shift, y.shift)
    return Edge(low, high, either(x.placed, y.placed), False, shift, split)


def stood_in_for(
    presence: Presence, other: Presence, apart: Mapping[str, Bool], sizes: Mapping[str, int]
) -> Presence:
    """An operand's presence along the axes where the other may stand in for it."""
    theirs, edges = other.by_axis, {}
    for axis, edge in presence.by_axis.items():
        if axis in theirs and edge.placed is not False:
            if (flag := either(apart.get(axis, False), theirs[axis].kept)) is not False:
                edges[axis] = edge.whole_unless(both(flag, no(edge.kept)), sizes[axis])
    return presence.with_edges(edges)


def chosen(apart: Bool, yes: Presence, no: Presence) -> Presence:
    """One of two with the same axes."""
    pairs = zip(yes.edges, no.edges, strict=True)
    edges = [Edge(*map(partial(_choose, apart), x, y))._replace(split=y.split) for x, y in pairs]
    return Presence(no.axes, tuple(edges), _choose(apart, yes.lost, no.lost), no.stale)


# Logic and arithmetic that keep a plain number plain wherever they can.


def both(*flags: Bool) -> Bool:
    if any(flag is False for flag in flags):
        return False
    return reduce(operator.and_, [flag for flag in flags if flag is not True] or [True])


def either(*flags: Bool) -> Bool:
    if any(flag is True for flag in flags):
        return True
    return reduce(operator.or_, [flag for flag in flags if flag is not False] or [False])


def no(flag: Bool) -> Bool:
    return flag ^ True


def _same(a: Any, b: Any) -> bool:
    if isinstance(a, Value) and isinstance(b, Value):
        return a.op is b.op
    return known(a) is not None and known(a) == known(b)


def _unequal(a: Any, b: Any) -> Bool:
    return not _same(a, b) and a != b


def _differ(x: Edge, y: Edge) -> Bool:
    return either(_unequal(x.low, y.low), _unequal(x.high, y.high))


def _choose(flag: Bool, yes: Any, no: Any) -> Any:
    if isinstance(flag, bool) or _same(yes, no):
        return yes if flag is True else no
    return rt.where(flag, yes, no)


def _least(a: Int, b: Int) -> Int:
    return a if _same(a, b) else rt.minimum(a, b)


def _greatest(a: Int, b: Int) -> Int:
    return a if _same(a, b) else rt.maximum(a, b)


def _narrow(x: Int) -> Int:
    """A run-time Python int would have its arithmetic checked."""
    return rt.i32(x) if isinstance(x, Value) else x
