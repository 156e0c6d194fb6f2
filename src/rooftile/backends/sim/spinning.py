"""Finds loops that spin: all that steers them is as it was some iterations ago."""

from __future__ import annotations

from collections import defaultdict
from typing import NamedTuple

from rooftile.backends.sim.batch import quote
from rooftile.backends.sim.groups import Group, Wait
from rooftile.backends.sim.memory import bits, buffer_of
from rooftile.ir.nodes import Buffer, Op, Program, Slot
from rooftile.ir.numerics import Values


def _place(op: Op) -> object:
    """What an op reads or writes. All arguments count as one place, since they may alias."""
    if op.kind in ("get", "set"):
        return op.attr
    return "global" if buffer_of(op).space == "global" else buffer_of(op)


def steering_reads(loop: Op) -> list[Op]:
    """The reads of slots and memory that the path through a loop can depend on."""
    body = dict.fromkeys(loop.blocks[0].walk())
    writes = defaultdict(list)
    for op in body:
        if op.kind in ("set", "store", "atomic"):
            writes[_place(op)].append(op)
    pending = [op.args[0] for op in body if op.kind in ("if", "check")]
    pending += [op for op in body if op.kind == "for"]
    needed = set()
    while pending:
        if (op := pending.pop()) in body and op not in needed:
            needed.add(op)
            pending += op.args
            if op.kind in ("get", "load", "atomic"):
                pending += writes.pop(_place(op), [])
    return [op for op in body if op in needed and op.kind in ("get", "load", "atomic")]


def watched_buffers(program: Program) -> set[Buffer]:
    """The buffers whose changes must be counted, since they steer a loop."""
    loops = (op for op in program.body.walk() if op.kind == "loop")
    return {buffer_of(op) for loop in loops for op in steering_reads(loop) if op.kind != "get"}


class _Snapshot(NamedTuple):
    changes: list[int]
    active: Values
    slots: list[Values | None]


class Watch:
    """Compares each iteration with a snapshot, which it renews after 1, 2, 4, ... iterations.

    That is Brent's method: it finds cycles of any length, and never stops a loop that would end.
    """

    def __init__(self, program: Program, loop: Op) -> None:
        reads = steering_reads(loop)
        self.slots: list[Slot] = list(dict.fromkeys(op.attr for op in reads if op.kind == "get"))
        accesses = [op for op in reads if op.kind != "get"]
        self.buffers = list(dict.fromkeys(map(buffer_of, accesses)))
        self.program, self.loop, self.accesses = program, loop, accesses

    def start(self, group: Group) -> None:
        group.values[self] = (0, None)

    def check(self, group: Group) -> Wait | None:
        batch = group.batch
        changes = [batch.signals, *(batch.memories[b].history.changes for b in self.buffers)]
        now = _Snapshot(changes, group.active, [group.values.get(slot) for slot in self.slots])
        age, before = group.values[self]
        if before is None or before.changes != changes:
            age = 0
        elif _same(before, now):
            return Wait(group.active, self._reason())
        group.values[self] = (age + 1, before if age & (age - 1) else now)
        return None

    def _reason(self) -> str:
        if self.accesses:
            read = self.accesses[0]
            return f"spinning on `{buffer_of(read).name}`, which nothing changes\n{quote(read)}"
        located = [op for op in (self.loop, *self.loop.blocks[0].walk()) if op.site]
        where = f"\n{quote(located[0])}" if located else f", in {self.program.name}"
        return f"in a loop that never ends, since its iterations repeat{where}"


def _same(before: _Snapshot, now: _Snapshot) -> bool:
    for old, new in zip(before.slots, now.slots, strict=True):
        if old is new:
            continue
        if old is None or new is None or ((bits(old) != bits(new)) & now.active).any():
            return False
    return not (before.active != now.active).any()
