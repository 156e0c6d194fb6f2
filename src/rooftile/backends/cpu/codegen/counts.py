"""Holds in 32 bits the Python ints that count, add up small terms or keep a counter or a remainder.

How far such a variable can get follows from the launch's sizes, so the interior assumes that it
fits, and a register then holds twice as many.
"""

from __future__ import annotations

from collections import defaultdict
from functools import reduce
from typing import NamedTuple

from rooftile.backends.cpu.codegen.extremes import ExtremeFinder
from rooftile.ir.analyses.intervals import hull
from rooftile.ir.analyses.spans import Spans
from rooftile.ir.builder import Builder
from rooftile.ir.nodes import Op, Program, Slot
from rooftile.ir.rewriting import rewrite
from rooftile.ir.types import i32, i64

_LIMIT = 1 << 31
_MAX_TERM = 1 << 16  # with greater ones, loops of a usual length would pass the limit
_MAX_DEPTH = 12
_CHOICES = ("select", "min", "max")


class _Reach(NamedTuple):
    """Formulas. The value's magnitude is at most `growth` more than the greater of `start` and
    the variable's own."""

    start: Op
    growth: Op
    reads: bool = False  # whether it depends on the variable


def narrow_counts(program: Program, b: Builder) -> list[Op]:
    """Gives what that takes for granted, as formulas of `b`."""
    counts = _Counts(program, b)
    masks = {slot: mask for slot in counts.sets if (mask := counts.mask(slot))}
    others = (slot for slot in counts.sets if slot not in masks)
    reaches = {slot: reach for slot in others if (reach := counts.reach(slot))}
    narrow = {slot: Slot(i32.scalar) for slot in (*masks, *reaches)}

    def narrowed(b: Builder, op: Op, depth: int = _MAX_DEPTH) -> Op:
        if depth and op.kind == "select":
            return b.select(op.args[0], *(narrowed(b, x, depth - 1) for x in op.args[1:]))
        if depth and op.kind in ("add", "sub"):
            return b.apply(op.kind, *(narrowed(b, x, depth - 1) for x in op.args))
        return b.cast(op, i32)

    def rule(b: Builder, op: Op) -> Op | None:
        if op.kind not in ("get", "set") or op.attr not in narrow:
            return op
        if op.kind == "get":
            held = b.get(narrow[op.attr])
            if op.attr in masks:  # it changes nothing, but tells later passes the range
                held = b.apply("and", held, b.const(masks[op.attr], i32))
            return b.cast(held, i64)
        b.set(narrow[op.attr], narrowed(b, op.args[0]))
        return None

    if narrow:
        rewrite(program, rule)
    return [b.apply("lt", reach, b.index(_LIMIT)) for reach in reaches.values()]


class _Counts:
    def __init__(self, program: Program, b: Builder) -> None:
        self.b, self.finder, self.spans = b, ExtremeFinder(b, loose=True), Spans(program)
        ops = list(program.body.walk())
        self.order = {op: place for place, op in enumerate(ops)}
        self.owners = {block: op for op in ops for block in op.blocks}
        self.sets: defaultdict[Slot, list[Op]] = defaultdict(list)
        for op in ops:
            if op.kind == "set" and op.attr.type == i64.scalar:
                self.sets[op.attr].append(op)

    def mask(self, slot: Slot) -> int | None:
        """The low bits that hold the slot whatever the sizes, as they do a remainder."""
        low, high = hull(*(self.spans.of(op.args[0]) for op in self.sets[slot]))
        return (1 << high.bit_length()) - 1 if 0 <= low <= high < _LIMIT else None

    def reach(self, slot: Slot) -> Op | None:
        """A formula for the greatest magnitude that the slot can hold."""
        b, found = self.b, {op: self._of(op.args[0], slot, _MAX_DEPTH) for op in self.sets[slot]}
        reaches = {op: reach for op, reach in found.items() if reach}
        if len(reaches) < len(found):
            return None
        resets = [op for op, reach in reaches.items() if not reach.reads]
        total = reduce(lambda x, y: b.apply("max", x, y), (x.start for x in reaches.values()))
        for op, reach in reaches.items():
            if reach.growth.constant != 0:
                if (times := self._times(op, resets)) is None:
                    return None
                total = b.apply("add", total, self._product(times, reach.growth))
        return total if total.constant is None or total.constant < _LIMIT else None

    def _of(self, op: Op, slot: Slot, depth: int) -> _Reach | None:
        b, zero = self.b, self.b.index(0)
        if op.kind == "get" and op.attr is slot:
            return _Reach(zero, zero, reads=True)
        if (magnitude := self._magnitude(op)) is not None:
            return _Reach(magnitude, zero)
        if not depth or op.kind not in ("add", "sub", *_CHOICES):
            return None
        x, y = (self._of(arg, slot, depth - 1) for arg in op.args[-2:])
        if not x or not y:
            return None
        if op.kind in _CHOICES:
            start, growth = b.apply("max", x.start, y.start), b.apply("max", x.growth, y.growth)
            return _Reach(start, growth, x.reads or y.reads)
        x, y = (y, x) if y.reads else (x, y)
        if y.reads or y.start.constant is None:
            return None
        if x.reads:
            return x._replace(growth=b.apply("add", x.growth, y.start))
        return x._replace(start=b.apply("add", x.start, y.start))

    def _magnitude(self, op: Op) -> Op | None:
        if (most := max(map(abs, self.spans.of(op)))) <= _MAX_TERM:
            return self.b.index(most)
        return self._trips(op, from_zero=True) if op.kind == "for" else None

    def _trips(self, loop: Op, from_zero: bool = False) -> Op | None:
        """At least as many as it makes. Only where its bounds are constants and extents."""
        b = self.b
        if loop.kind != "for" or not all(x.kind in ("const", "extent") for x in loop.args):
            return None
        if not (counter := self.finder.of(loop)) or counter.needs:
            return None
        ends = (b.apply("abs", end) for end in (counter.low, counter.high))
        most = b.apply("max", *ends) if from_zero else b.apply("sub", counter.high, counter.low)
        return b.apply("min", b.apply("add", most, b.index(1)), b.index(_LIMIT))

    def _times(self, update: Op, resets: list[Op]) -> Op | None:
        """How often an update can run with no reset in between."""
        times, op = self.b.index(1), update
        while op.block in self.owners:
            if any(x.block is op.block and self.order[x] < self.order[op] for x in resets):
                break
            op = self.owners[op.block]
            if op.kind in ("for", "loop"):
                if (trips := self._trips(op)) is None:
                    return None
                times = self._product(times, trips)
        return times

    def _product(self, x: Op, y: Op) -> Op:
        return self.b.apply("min", self.b.apply("mul", x, y), self.b.index(_LIMIT))
