"""Finds loops that spin: all that steers them is as it was some iterations ago."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable
from typing import NamedTuple

from rooftile.backends.sim.batch import quote
from rooftile.backends.sim.groups import Group, Wait
from rooftile.backends.sim.memory import bits, buffer_of
from rooftile.ir.nodes import Buffer, Op, Program, Slot
from rooftile.ir.numerics import Values


class _Steering(NamedTuple):
    """What the path through a loop can depend on."""

    slots: list[Slot]
    reads: list[Op]  # of memory


def _steering(loop: Op, memory: Callable[[Buffer], object]) -> _Steering:
    """`memory` gives one key for all buffers that may overlap."""

    def place(op: Op) -> object:
        return op.attr if op.kind in ("get", "set") else memory(buffer_of(op))

    body = dict.fromkeys(loop.blocks[0].walk())
    writes = defaultdict(list)
    for op in body:
        if op.kind in ("set", "store", "atomic"):
            writes[place(op)].append(op)
    pending = [op.args[0] for op in body if op.kind in ("if", "check")]
    pending += [op for op in body if op.kind == "for"]
    needed = set()
    while pending:
        if (op := pending.pop()) in body and op not in needed:
            needed.add(op)
            pending += op.args
            if op.kind in ("get", "load", "atomic"):
                pending += writes.pop(place(op), [])
    ops = [op for op in body if op in needed]
    slots = dict.fromkeys(op.attr for op in ops if op.kind == "get")
    return _Steering(list(slots), [op for op in ops if op.kind in ("load", "atomic")])


def watched_buffers(program: Program) -> set[Buffer]:
    """The buffers whose changes must be counted: they may steer a loop, whatever overlaps."""
    loops = (op for op in program.body.walk() if op.kind == "loop")
    steerings = (_steering(loop, lambda buffer: buffer.space) for loop in loops)
    return {buffer_of(op) for steering in steerings for op in steering.reads}


class _Snapshot(NamedTuple):
    changes: list[int]
    active: Values
    slots: list[Values | None]


class SpinWatch:
    """Compares each iteration with a snapshot, which it renews after 1, 2, 4, ... iterations.

    That is Brent's method: it finds cycles of any length, and never stops a loop that would end.
    """

    def __init__(self, loop: Op) -> None:
        self.loop = loop

    def start(self, group: Group) -> None:
        batch = group.batch
        if self not in batch.state:
            batch.state[self] = _steering(self.loop, lambda buffer: group.memories[buffer].history)
        group.values[self] = (0, None)

    def check(self, group: Group) -> Wait | None:
        batch = group.batch
        slots, reads = batch.state[self]
        changes = [batch.signals, *(group.memories[buffer_of(op)].history.changes for op in reads)]
        now = _Snapshot(changes, group.active, [group.values.get(slot) for slot in slots])
        age, before = group.values[self]
        if before is None or before.changes != changes:
            age = 0
        elif _same(before, now):
            return Wait(group.active, self._reason(batch.program, reads))
        group.values[self] = (age + 1, before if age & (age - 1) else now)
        return None

    def _reason(self, program: Program, reads: list[Op]) -> str:
        if reads:
            name = buffer_of(reads[0]).name
            return f"spinning on {name}, which nothing changes\n{quote(reads[0])}"
        located = [op for op in (self.loop, *self.loop.blocks[0].walk()) if op.site]
        where = f"\n{quote(located[0])}" if located else f", in {program.name}"
        return f"in a loop that never ends, since its iterations repeat{where}"


def _same(before: _Snapshot, now: _Snapshot) -> bool:
    for old, new in zip(before.slots, now.slots, strict=True):
        if old is new:
            continue
        if old is None or new is None or ((bits(old) != bits(new)) & now.active).any():
            return False
    return not (before.active != now.active).any()
