"""A buffer as one batch sees it, and the checks on every access to it."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from rooftile.backends.sim import atomics
from rooftile.backends.sim.batch import CUBE, Batch, along, first, quote
from rooftile.backends.sim.layout import ElementLayout
from rooftile.backends.sim.shadow import DataRace, Shadow
from rooftile.errors import KernelError, KernelIndexError
from rooftile.ir.nodes import Buffer, Op
from rooftile.ir.numerics import Values

_VERBS = {"load": "reads", "store": "writes", "atomic": "atomically updates"}
_MAX_DEFERRED = 1 << 21  # offsets


def buffer_of(op: Op) -> Buffer:
    buffer: Buffer = op.attr[0] if op.kind == "atomic" else op.attr
    return buffer


def bits(x: Values) -> Values:
    return x.view(f"u{x.itemsize}")


@dataclass(eq=False)
class History:
    """What has happened to some memory. Arguments that overlap have one history."""

    shadow: Shadow | None  # None where nothing can race
    watched: bool  # whether a loop may be waiting for it to change
    changes: int = 0  # the ops that changed it, if it is watched


@dataclass(frozen=True)
class Storage:
    """Where a buffer's elements lie, and which shadow cells each of them covers."""

    layout: ElementLayout
    data: Values  # 1-D, from the lowest offset to the highest. Not every entry is an element
    history: History
    cells: Values = field(default_factory=lambda: np.zeros(1, np.int64))  # those of data[0]
    cell_stride: int = 1


class Access(NamedTuple):
    op: Op
    stamp: int
    places: Values
    mask: Values
    ids: Values  # of the units


class Memory:
    """An argument. It is the base of shared and local memory, which hold many copies."""

    def __init__(self, batch: Batch, buffer: Buffer, storage: Storage) -> None:
        self.batch, self.buffer, self.storage = batch, buffer, storage
        self.layout, self.data, self.history = storage.layout, storage.data, storage.history

    def load(self, op: Op, offsets: Values, mask: Values, ids: Values | None = None) -> Values:
        """With `ids`, one unit of each cube makes the access, and the others take up no room."""
        access = self._admit(op, offsets, mask, ids)
        at = self._locate(access.places)
        self._read(access, at)
        return np.asarray(self.data[at])

    def store(
        self, op: Op, offsets: Values, mask: Values, value: Values, ids: Values | None = None
    ) -> None:
        access = self._admit(op, offsets, mask, ids)
        at, ids, values = self._flatten(access, value)
        self._write(access, at, ids)
        if self.history.watched:
            self.history.changes += bool((bits(self.data[at]) != bits(values)).any())
        self.data[at] = values

    def update(self, op: Op, offsets: Values, mask: Values, operands: list[Values]) -> Values:
        access = self._admit(op, offsets, mask)
        at, ids, *values = self._flatten(access, *operands)
        self._write(access, at, ids)
        before = bits(self.data[at])
        old = np.zeros(self.batch.shape, self.data.dtype)
        old.reshape(-1)[ids - self.batch.ids.flat[0]] = atomics.apply(
            op.attr[1], self.data, at, values
        )
        self.history.changes += bool((bits(self.data[at]) != before).any())
        return old

    def _locate(self, places: Values) -> Values:
        """Where in `data` each unit finds its place."""
        return places

    @property
    def _settled(self) -> int:
        """The stamp up to which no access can race. Other cubes' accesses always can."""
        return 0

    def _read(self, access: Access, at: Values) -> None:
        if self.history.shadow:
            self._race(access, *self._flatten(access))

    def _write(self, access: Access, at: Values, ids: Values) -> None:
        self._race(access, at, ids)

    def _admit(self, op: Op, offsets: Values, mask: Values, ids: Values | None = None) -> Access:
        """Refuse offsets that are no element's, and make those of inactive units harmless."""
        ids = self.batch.ids if ids is None else ids
        places = offsets - self.layout.least if self.layout.least else offsets
        if (outside := self.layout.outside(places)).any():
            if (outside & mask).any():
                raise self._out_of_range(op, *first(outside & mask, ids, offsets))
            places = np.where(outside, 0, places)
        return Access(op, self.batch.clock.stamp(op), places, mask, ids)

    def _flatten(self, access: Access, *values: Values) -> list[Values]:
        """For each element touched, in order of units: where it is, the unit's id, and values."""
        arrays = (self._locate(access.places), access.ids, *values)
        mask, *spread = np.broadcast_arrays(access.mask, *arrays)
        if access.mask.all():
            return [array.ravel() for array in spread]
        return [array[mask] for array in spread]

    def _race(
        self, access: Access, at: Values, ids: Values, *, check: bool = True, record: bool = True
    ) -> None:
        if not (shadow := self.history.shadow):
            return
        covered, kind = self.storage.cells, access.op.kind
        cells = shadow.locate((at[:, None] * self.storage.cell_stride + covered).ravel())
        if len(covered) > 1:
            at, ids = at.repeat(len(covered)), ids.repeat(len(covered))
        race = shadow.check(self.batch, kind, cells, ids, self._settled) if check else None
        if record and not race:
            race = shadow.record(self.batch, kind, cells, ids, access.stamp)
        if race:
            raise self._raced(access.op, at[race.position], ids[race.position], race)

    def _element(self, at: int) -> str:
        index = self.layout.index(int(at) % self.layout.span)
        return f"element {list(index)} of {self.buffer.name}"

    def _out_of_range(self, op: Op, unit: int, offset: int) -> KernelError:
        name, shape, strides = self.buffer.name, self.layout.shape, self.layout.strides
        if len(shape) == 1 and strides[0] and offset % strides[0] == 0:
            what = f"element [{offset // strides[0]}] of {name}"
        else:
            what = f"{name} at byte {int(offset) * self.buffer.step} from its first element"
        return KernelIndexError(
            f"{self.batch.name_unit(unit)} {_VERBS[op.kind]} {what}, "
            f"which is out of range for shape {shape}\n{quote(op)}"
        )

    def _raced(self, op: Op, at: int, unit: int, race: DataRace) -> KernelError:
        batch, other = self.batch, self.batch.clock.ops[race.stamp - 1]
        alias = "" if buffer_of(other) is self.buffer else f" through {buffer_of(other).name}"
        if batch.program.over_rank:
            remedy = "Under `over`, nothing orders two units: write apart, or use atomics."
        elif race.unit // batch.span != unit // batch.span:
            remedy = "Nothing orders two cubes: use atomics, or a second launch."
        elif other is op and race.stamp == batch.clock.stamp(op):
            remedy = "Let one unit write each element, or use atomics."
        else:
            remedy = "No barrier orders them: put `sync_cube()` between the two."
        return KernelError(
            f"race in {self.buffer.space} memory, on {self._element(at)}\n"
            f"{batch.name_unit(race.unit).capitalize()} {_VERBS[other.kind]} it{alias}\n"
            f"{quote(other)}\nand {batch.name_unit(unit)} {_VERBS[op.kind]} it\n"
            f"{quote(op)}\n{remedy}"
        )


class Allocation(Memory):
    """A shared array, with a copy for each cube, or a local one, with a copy for each unit."""

    def __init__(self, batch: Batch, buffer: Buffer, watched: bool) -> None:
        shape, shared = buffer.shape, buffer.space == "shared"
        layout = ElementLayout(
            shape, tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
        )
        copies = (
            along(CUBE, np.arange(len(batch.cubes))) if shared else batch.ids - batch.ids.flat[0]
        )
        size = max(copies.size * layout.span, 1)
        history = History(Shadow(size) if shared else None, watched)
        super().__init__(batch, buffer, Storage(layout, np.zeros(size, buffer.dtype), history))
        self.bases = copies * layout.span
        self.unwritten = np.ones(size, bool)
        self.unwritten_count = size
        # Reads matter only to a later write. A barrier mostly comes first, so they are not recorded
        # until one does.
        self.deferred: list[Access] = []
        self.deferred_size = 0

    def _locate(self, places: Values) -> Values:
        return np.asarray(self.bases + places)

    @property
    def _settled(self) -> int:
        return self.batch.settled

    def _read(self, access: Access, at: Values) -> None:
        self._require_written(access, at)
        if shadow := self.history.shadow:
            if shadow.contested("load", self._settled):
                self._race(access, *self._flatten(access), record=False)
            self.defer(access)

    def defer(self, read: Access) -> None:
        self.deferred.append(read)
        self.deferred_size += read.places.size + read.mask.size + 64
        if self.deferred_size > _MAX_DEFERRED:
            self._record_reads()

    def _write(self, access: Access, at: Values, ids: Values) -> None:
        if access.op.kind == "atomic" and access.op.attr[1] != "exchange":
            self._require_written(access, self._locate(access.places))
        self._record_reads()
        self._race(access, at, ids)
        if self.unwritten_count and self.unwritten[at].any():
            self.unwritten[at] = False
            self.unwritten_count -= len(at)
            if self.unwritten_count <= 0:  # an estimate until now, since `at` may repeat
                self.unwritten_count = int(np.count_nonzero(self.unwritten))

    def _record_reads(self) -> None:
        for access in self.deferred:
            if access.stamp > self._settled:
                self._race(access, *self._flatten(access), check=False)
        self.deferred, self.deferred_size = [], 0

    def _require_written(self, access: Access, at: Values) -> None:
        if self.unwritten_count and (unwritten := self.unwritten[at] & access.mask).any():
            unit, place = first(unwritten, self.batch.ids, at)
            raise KernelError(
                f"{self.batch.name_unit(unit)} {_VERBS[access.op.kind]} {self._element(place)}, "
                f"which is uninitialised {self.buffer.space} memory\n{quote(access.op)}\n"
                "Write it first. If another unit does, put a barrier between the two."
            )
