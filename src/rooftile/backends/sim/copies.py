"""Asynchronous copies, and the barriers with phases that bulk copies report to."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from rooftile.backends.sim.batch import ELEMENT, Batch, along, quote
from rooftile.backends.sim.flight import Flight, acting_as, contested, queue, require_aligned
from rooftile.backends.sim.groups import Group, Wait
from rooftile.backends.sim.memory import Memory
from rooftile.errors import KernelError, LaunchError
from rooftile.ir import matrix
from rooftile.ir.nodes import Buffer, Op
from rooftile.ir.numerics import Values


def _operands(op: Op, group: Group) -> list[Values]:
    return [group.values[arg].astype(np.int64) for arg in op.args]


def _address(memory: Memory) -> int:
    """That of element (0, ..., 0)."""
    return int(memory.data.ctypes.data) - memory.layout.least * memory.buffer.step


def _zero_filled(
    op: Op, memory: Memory, offsets: Values, mask: Values, ids: Values | None = None
) -> Values:
    values = memory.load(acting_as(op, "load", memory.buffer), offsets, mask, ids)
    return np.where(mask, values, np.zeros((), values.dtype))


def async_copy(op: Op, group: Group) -> None:
    (stage, source), (to, start, count) = op.attr, _operands(op, group)
    memory, size = group.memories[source], source.dtype.itemsize
    addresses = np.where(count > 0, _address(memory) + start * source.step, 0)
    require_aligned(op, group, addresses, matrix.CHUNK, source.name)
    require_aligned(op, group, to * size, matrix.CHUNK, stage.name)
    run = along(ELEMENT, np.arange(matrix.CHUNK // size))
    offsets = start + run * (size // source.step)
    values = _zero_filled(op, memory, offsets, group.active & (run < count))
    queue(group, "async").add(
        contested(group, stage).start_write(op, to + run, group.active, values)
    )


class _Copy(NamedTuple):
    flight: Flight
    cube: Values  # a mask
    plane: int
    size: int


@dataclass
class _Barrier:
    count: int
    missing: int  # arrivals, in this phase
    gathered: Values  # by plane: the latest stamp that comes before an arrival
    released: Values  # the same, at the end of the last phase
    phase: int = 0
    awaited: int = 0  # bytes
    copies: list[_Copy] = field(default_factory=list)

    def publish(self, batch: Batch, cube: int, plane: int) -> None:
        self.gathered = np.maximum(self.gathered, batch.ordered[cube, plane])
        self.gathered[plane] = batch.clock.tick()

    def advance(self, batch: Batch) -> None:
        """End the phase if it can end, with as few copies as that takes."""
        while not self.missing and self.awaited > 0 and self.copies:
            copy = self.copies.pop(0)
            copy.flight.land(copy.cube)
            self.gathered[copy.plane] = batch.clock.tick()
            self.awaited -= copy.size
        if not self.missing and not self.awaited:
            self.phase, self.missing = self.phase + 1, self.count
            self.released = self.gathered.copy()
            batch.signals += 1


def _units(group: Group, *values: Values) -> list[list[int]]:
    """For each active unit: its cube in the batch, its plane, its lane and the values."""
    shape = group.batch.shape
    active = np.broadcast_to(group.active, shape)
    columns = [np.broadcast_to(value, shape)[active] for value in values]
    rows: list[list[int]] = np.column_stack([np.argwhere(active)[:, :3], *columns]).tolist()
    return rows


def _barriers(op: Op, group: Group, buffer: Buffer, at: Values) -> dict[tuple[int, int], _Barrier]:
    """By cube and index. Using one counts as a read, so that it must follow its `barrier_init`."""
    group.memories[buffer].load(acting_as(op, "load", buffer), at, group.active)
    found: dict[tuple[int, int], _Barrier] = group.batch.state[buffer]
    return found


def barrier_init(op: Op, group: Group) -> None:
    (buffer, count), (at,), batch = op.attr, _operands(op, group), group.batch
    blank = np.zeros_like(at, buffer.dtype.dtype)
    group.memories[buffer].store(acting_as(op, "store", buffer), at, group.active, blank)
    for cube, _, _, index in _units(group, at):
        clocks = np.zeros((2, batch.planes), np.int64)
        batch.state.setdefault(buffer, {})[cube, index] = _Barrier(count, count, *clocks)


def barrier_arrive(op: Op, group: Group) -> None:
    (buffer, expected), (at,), batch = op.attr, _operands(op, group), group.batch
    barriers = _barriers(op, group, buffer, at)
    for cube, plane, lane, index in _units(group, at):
        barrier = barriers[cube, index]
        if not barrier.missing:
            raise KernelError(
                f"{batch.name_unit(batch.ids[cube, plane, lane, 0])} arrives at a barrier that "
                f"has had all {barrier.count} arrivals of its phase, and still awaits bytes\n"
                f"{quote(op)}\nWait for that phase first, or let fewer units arrive."
            )
        barrier.publish(batch, cube, plane)
        barrier.missing -= 1
        barrier.awaited += expected
        if not barrier.awaited:
            barrier.advance(batch)
    batch.signals += 1


def barrier_wait(op: Op, group: Group) -> Wait | None:
    (at, parity), batch = _operands(op, group), group.batch
    barriers, units = _barriers(op, group, op.attr[0], at), _units(group, at, parity)
    waiting, stuck = np.zeros(batch.shape, bool), None
    for cube, plane, lane, index, ended in units:
        if (barrier := barriers[cube, index]).phase % 2 == ended:
            barrier.advance(batch)
        if barrier.phase % 2 == ended:
            waiting[cube, plane, lane], stuck = True, stuck or barrier
    if stuck:
        state = f"which lacks {stuck.missing} arrivals and {stuck.awaited} bytes"
        return Wait(waiting, f"waiting for phase {stuck.phase} of a barrier, {state}\n{quote(op)}")
    for cube, plane, index in {(unit[0], unit[1], unit[3]) for unit in units}:
        seen = batch.ordered[cube, plane]
        np.maximum(seen, barriers[cube, index].released, out=seen)
    batch.settled = int(batch.ordered.min())
    return None


def bulk_copy(op: Op, group: Group) -> None:
    stage, source, buffer, order, rows = op.attr
    batch, size = group.batch, source.dtype.itemsize
    to, at, *corner = _operands(op, group)
    memory, target = group.memories[source], contested(group, stage)
    shape, steps = memory.layout.shape, memory.layout.strides
    strides = tuple(steps[axis] * source.step for axis in order[1:])
    if reason := matrix.bulk_refusal(_address(memory), shape, strides):
        raise LaunchError(f"{source.name} cannot be copied in bulk: {reason}. Pass a dense copy")
    require_aligned(op, group, corner[0] * size, matrix.CHUNK, source.name)
    require_aligned(op, group, to * size, matrix.PERIOD, stage.name)
    barriers, width = _barriers(op, group, buffer, at), matrix.ROW // size
    box = along(ELEMENT, np.arange(rows * width))
    place = dict(zip(order, corner, strict=True))
    place[order[0]], place[order[1]] = corner[0] + box % width, corner[1] + box // width
    units = _units(group, at)
    for plane, lane in sorted({(unit[1], unit[2]) for unit in units}):

        def own(x: Values, plane: int = plane, lane: int = lane) -> Values:
            spread = np.broadcast_to(x, (*batch.shape[:ELEMENT], x.shape[ELEMENT]))
            return spread[:, plane : plane + 1, lane : lane + 1]

        ids, issuing = own(batch.ids), own(group.active)
        inside, offsets = issuing, np.zeros_like(box)
        for axis, coordinates in place.items():
            inside = inside & (own(coordinates) >= 0) & (own(coordinates) < shape[axis])
            offsets = offsets + own(coordinates) * steps[axis]
        values = _zero_filled(op, memory, offsets, inside, ids)
        flight = target.start_write(op, matrix.swizzle(own(to) + box, size), issuing, values, ids)
        target.require_reads_fenced(flight)
        target.unfenced[flight.at] = -1
        for cube, index in ((u[0], u[3]) for u in units if u[1:3] == [plane, lane]):
            barriers[cube, index].publish(batch, cube, plane)
            copy = _Copy(flight, ids == ids[cube], plane, rows * matrix.ROW)
            barriers[cube, index].copies.append(copy)
    batch.signals += 1
