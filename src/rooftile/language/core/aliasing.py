"""Follows which small arrays may be one array, or a view of memory, as a program runs.

Where paths merge, a variable's arrays are copied into new slots, though in NumPy it still names one
of the old ones. The two only differ once either side is written, and the other is then read.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Mapping
from typing import Literal, NamedTuple

from rooftile.ir.messages import Site
from rooftile.ir.nodes import Block, Buffer, Label, Op
from rooftile.ir.ops import OPS, Effect

_TOUCH_NO_ARRAY = ("set", "check", "print", "prefetch")


class ArrayEvent(NamedTuple):
    """What happens to an array at an op. "new" and "copy" start it afresh."""

    kind: Literal["new", "copy", "read", "write"]
    array: object
    source: object = None  # of a copy: another array, or the Buffer that it is a view of
    site: Site | None = None


class _Fact(NamedTuple):
    """Something that holds on at least one path.

    An array "shares" its elements with another, or "views" a Buffer. It is "stale" after a write,
    at the Site given, to one that it shares with, and "outdated" after one to memory that it views.
    """

    kind: Literal["shares", "views", "stale", "outdated"]
    array: object
    other: object = None


_Facts = frozenset[_Fact]


class Aliasing:
    """The findings for a program's `events`, of which only those of the `arrays` count."""

    def __init__(
        self, body: Block, events: Mapping[Op, ArrayEvent], arrays: Collection[object]
    ) -> None:
        self.stale: dict[Op, object] = {}  # reads, each with the Site of a write that it misses
        self.outdated: set[Op] = set()  # reads that must go to memory again
        self.shared: defaultdict[Op, set[object]] = defaultdict(set)  # whom else a write changes
        self._events = {op: event for op, event in events.items() if event.array in arrays}
        self._at_start: defaultdict[Op, _Facts] = defaultdict(frozenset)  # of a loop's body
        self._at_end: dict[Label, _Facts] = {}  # of a scope, by its breaks
        self._block(body, frozenset())

    def _block(self, block: Block, facts: _Facts) -> _Facts:
        for op in block.ops:
            if event := self._events.get(op):
                facts = self._event(op, event, facts)
            elif op.kind == "if":
                facts = self._block(op.blocks[0], facts) | self._block(op.blocks[1], facts)
            elif op.kind == "scope":
                facts = self._block(op.blocks[0], facts) | self._at_end.get(op.attr, frozenset())
            elif op.kind == "break":
                self._at_end[op.attr] = facts | self._at_end.get(op.attr, frozenset())
                return frozenset()
            elif op.blocks:
                facts = self._loop(op, facts)
            elif facts and OPS[op.kind].effect is Effect.WRITE and op.kind not in _TOUCH_NO_ARRAY:
                views = (f for f in facts if f.kind == "views" and _may_write(op, f.other))
                facts = facts.union(_Fact("outdated", f.array) for f in views)
        return facts

    def _loop(self, op: Op, before: _Facts) -> _Facts:
        start = self._at_start[op] | before
        while not (end := self._block(op.blocks[0], start)) <= start:
            start |= end
        self._at_start[op] = start
        if op.kind == "loop":
            return frozenset()
        bounds = [arg.constant for arg in op.args]
        surely_runs = bounds and None not in bounds and bounds[2] and range(*bounds)
        return end if surely_runs else end | before

    def _event(self, op: Op, event: ArrayEvent, facts: _Facts) -> _Facts:
        array, source = event.array, event.source
        own = [fact for fact in facts if fact.array is array]
        if event.kind == "read":
            self.stale.update((op, fact.other) for fact in own if fact.kind == "stale")
            self.outdated.update(op for fact in own if fact.kind == "outdated")
            return facts
        if event.kind == "write":
            others = [fact.other for fact in own if fact.kind == "shares"]
            self.shared[op].update(others)
            return facts.union(_Fact("stale", other, event.site) for other in others)
        facts = frozenset(f for f in facts if f.array is not array and f.other is not array)
        if isinstance(source, Buffer):
            return facts | {_Fact("views", array, source)}
        if source is None:
            return facts
        new = [_Fact("shares", array, source)]
        new += [fact._replace(array=array) for fact in facts if fact.array is source]
        return facts.union(
            new, (_Fact("shares", f.other, array) for f in new if f.kind == "shares")
        )


def _may_write(op: Op, buffer: object) -> bool:
    """Arguments may alias. An atomic or a barrier may let another unit's write be seen."""
    assert isinstance(buffer, Buffer)
    return op.kind != "store" or op.attr is buffer or op.attr.space == buffer.space == "global"
