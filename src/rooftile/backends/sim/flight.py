"""Memory that asynchronous instructions work on while their units go on.

An instruction moves its data when it is issued, and stays in flight for as long as hardware may
keep it there: until a wait covers it. It is then recorded again, as an access made at that point.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import lru_cache

import numpy as np

from rooftile.backends.sim.batch import Batch, first, quote
from rooftile.backends.sim.groups import Group
from rooftile.backends.sim.memory import Access, Allocation
from rooftile.errors import KernelError
from rooftile.ir.nodes import Buffer, Op
from rooftile.ir.numerics import Values

_REMEDIES = {
    "async_copy": "Call async_commit and async_wait first.",
    "bulk_copy": "Wait first for the phase of its barrier that expects all of its bytes.",
    "group_mma": "Call group_commit and group_wait first.",
}


@lru_cache(maxsize=4096)
def acting_as(op: Op, kind: str, buffer: Buffer) -> Op:
    """A primitive as the plain access that races are reported by."""
    return Op(kind, attr=buffer, site=op.site)


@dataclass(eq=False)
class Flight:
    op: Op
    memory: Contested
    access: Access

    def __post_init__(self) -> None:
        self.memory.flights.append(self)
        self.writes = self.access.op.kind == "store"
        self.at = self.memory._flatten(self.access)[0]
        if self.writes:
            self.memory.arriving[self.at] = True

    @property
    def landed(self) -> bool:
        return not len(self.at)

    def land(self, units: Values) -> None:
        """End the part of these units."""
        memory, mask = self.memory, self.access.mask
        if self.landed or not (mask & units).any():
            return
        ended = self.access._replace(
            stamp=memory.batch.clock.stamp(self.access.op), mask=mask & units
        )
        if self.writes:
            at, ids = memory._flatten(ended)
            memory._race(ended, at, ids, check=False)
            memory.arriving[at] = False
        else:
            memory.defer(ended)
        self.access = self.access._replace(mask=mask & ~units)
        self.at = memory._flatten(self.access)[0] if self.access.mask.any() else self.at[:0]
        if self.landed:
            memory.flights.remove(self)


class Contested(Allocation):
    """A stage, or a plane group's sums."""

    def __init__(self, batch: Batch, buffer: Buffer, watched: bool) -> None:
        super().__init__(batch, buffer, watched)
        self.flights: list[Flight] = []
        self.arriving = np.zeros(len(self.data), bool)  # whether a write is in flight
        self.unfenced = np.full(len(self.data), -1)  # the unit whose plain access awaits a fence
        self.reader = np.full(len(self.data), -1)  # the same, for a stage's last plain read

    def start_write(
        self, op: Op, offsets: Values, mask: Values, value: Values, ids: Values | None = None
    ) -> Flight:
        plain = acting_as(op, "store", self.buffer)
        self.store(plain, offsets, mask, value, ids)
        return Flight(op, self, self._admit(plain, offsets, mask, ids))

    def start_read(self, op: Op, offsets: Values, mask: Values) -> tuple[Values, Flight]:
        plain = acting_as(op, "load", self.buffer)
        before = self.reader.copy(), self.unfenced.copy()  # this read is not a plain one
        values = self.load(plain, offsets, mask)
        self.reader, self.unfenced = before
        if self.deferred:  # no write gets past the flight, whose landing is the read to record
            self.deferred.pop()
        return values, Flight(op, self, self._admit(plain, offsets, mask))

    def clear(self, op: Op, offsets: Values, mask: Values) -> None:
        """Make sums zeros, as a part of the instruction that is about to change them."""
        zeros = np.zeros(offsets.shape, self.data.dtype)
        self.store(acting_as(op, "store", self.buffer), offsets, mask, zeros)
        self.fence(mask)

    def accumulate(
        self, op: Op, offsets: Values, mask: Values, update: Callable[[Values], Values]
    ) -> Flight:
        """Start to change sums. Hardware runs such changes in order, so each ends the last."""
        for flight in list(self.flights):
            flight.land(mask)
        at = self._locate(offsets)
        self.data[at] = np.where(mask, update(self.data[at]), self.data[at])
        return Flight(op, self, self._admit(acting_as(op, "store", self.buffer), offsets, mask))

    def fence(self, units: Values) -> None:
        ids = self.batch.ids
        self.unfenced[np.isin(self.unfenced, ids[np.broadcast_to(units, ids.shape)])] = -1
        if self.buffer.space == "shared":  # the copying unit's fence serves as well as the reader's
            cubes = np.broadcast_to(units, ids.shape).any(axis=(1, 2, 3))
            self.reader.reshape(len(ids), -1)[cubes] = -1

    def require_reads_fenced(self, copy: Flight) -> None:
        """No barrier keeps the copy engine from overtaking a plain read."""
        if len(places := copy.at[self.reader[copy.at] >= 0]):
            raise KernelError(
                f"missing fence: {self.batch.name_unit(self.reader[places[0]])} may still be "
                f"reading {self._element(places[0])}, which this copy overwrites\n"
                f"{quote(copy.op)}\nCall fence_shared() in the reading unit, before the barrier."
            )

    def require_fenced(self, op: Op, offsets: Values, mask: Values, remedy: str) -> None:
        at = self._locate(self._admit(acting_as(op, "load", self.buffer), offsets, mask).places)
        if (stale := (self.unfenced[at] >= 0) & mask).any():
            (place,) = first(stale, at)
            raise KernelError(
                f"missing fence: {self.batch.name_unit(self.unfenced[place])} touched "
                f"{self._element(place)}, which this instruction may not see\n{quote(op)}\n{remedy}"
            )

    def _read(self, access: Access, at: Values) -> None:
        if self.flights and (early := self.arriving[at] & access.mask).any():
            raise self._too_early(access.op, "reads", *first(early, self.batch.ids, at))
        super()._read(access, at)
        places, ids = self._flatten(access)
        (self.unfenced if self.buffer.space == "local" else self.reader)[places] = ids

    def _write(self, access: Access, at: Values, ids: Values) -> None:
        busy = self.arriving
        if reads := [flight.at for flight in self.flights if not flight.writes]:
            busy = busy.copy()
            busy[np.concatenate(reads)] = True
        if (early := busy[at]).any():
            raise self._too_early(access.op, "writes", *first(early, ids, at))
        super()._write(access, at, ids)
        self.unfenced[at] = ids

    def _too_early(self, op: Op, verb: str, unit: int, place: int) -> KernelError:
        other = next(flight.op for flight in self.flights if place in flight.at)
        return KernelError(
            f"missing wait: {self.batch.name_unit(unit)} {verb} {self._element(place)}\n"
            f"{quote(op)}\nwhile this `{other.kind}` may still be using it\n{quote(other)}\n"
            f"{_REMEDIES[other.kind]}"
        )


@dataclass
class FlightQueue:
    """Each unit's instructions of one kind, in the groups that its commits close."""

    commits: Values
    entries: list[tuple[Flight, Values]] = field(default_factory=list)  # with the commits before

    def add(self, flight: Flight) -> None:
        self.entries.append((flight, self.commits))

    def commit(self, units: Values) -> None:
        self.commits = self.commits + units

    def wait(self, units: Values, pending: int) -> None:
        for flight, before in self.entries:
            flight.land(units & (before < self.commits - pending))
        self.entries = [entry for entry in self.entries if not entry[0].landed]


def queue(group: Group, kind: str) -> FlightQueue:
    found: FlightQueue = group.batch.state.setdefault(
        kind, FlightQueue(np.zeros(group.batch.shape, int))
    )
    return found


def contested(group: Group, buffer: Buffer) -> Contested:
    memory = group.memories[buffer]
    assert isinstance(memory, Contested)
    return memory


def fence(group: Group, space: str) -> None:
    for memory in group.memories.values():
        if isinstance(memory, Contested) and memory.buffer.space == space:
            memory.fence(group.active)


def require_aligned(op: Op, group: Group, addresses: Values, size: int, what: str) -> None:
    if (wrong := group.active & (addresses % size != 0)).any():
        (unit,) = first(wrong, group.batch.ids)
        raise KernelError(
            f"misaligned address: {group.batch.name_unit(unit)} needs a multiple of {size} bytes "
            f"in {what}\n{quote(op)}\nAlign it, or use plain loads."
        )
