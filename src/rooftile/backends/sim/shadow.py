"""Shadow memory: who last touched each cell, and whether a new access races with them.

A record is one int: the stamp of an access, above the id of its unit. It is 0 for none. A cell has
the record of its last write. Of any number of reads it needs only two: the latest, and the rival
that is least ordered with it, since a write that races with any read races with one of those. The
same goes for atomics.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from rooftile.backends.sim.batch import Batch
from rooftile.ir.numerics import Values

_ID_BITS = 36
_ID_MASK = (1 << _ID_BITS) - 1
_PAGE = 64  # cells
_DENSE = 1 << 20  # cells; larger shadows keep only the pages that are touched
_RIVALS = {
    "load": ("store", "atomic"),
    "store": ("store", "load", "atomic"),
    "atomic": ("store", "load"),
}


class DataRace(NamedTuple):
    position: int  # in the new access
    stamp: int  # of the other access
    unit: int


class Shadow:
    def __init__(self, cells: int) -> None:
        self.pages = np.zeros(-(-cells // _PAGE), np.int32) if cells > _DENSE else None
        self.page_count = 1  # in the table, 0 stands for no page
        self.size = cells if self.pages is None else _PAGE
        self.records: dict[str, list[Values]] = {}  # by kind of op, made on first use
        self.latest = dict.fromkeys(_RIVALS, 0)  # stamps

    def contested(self, kind: str, settled: int) -> bool:
        """Whether an access could race, given that none up to the stamp `settled` can."""
        return any(self.latest[rival] > settled for rival in _RIVALS[kind])

    def locate(self, cells: Values) -> Values:
        """Where the records of these cells are."""
        if self.pages is None:
            return cells
        pages = cells // _PAGE
        if len(new := np.unique(pages[self.pages[pages] == 0])):
            self.pages[new] = np.arange(self.page_count, self.page_count + len(new))
            self.page_count += len(new)
        if self.page_count * _PAGE > self.size:
            self.size = 2 * self.page_count * _PAGE
            for columns in self.records.values():
                columns[:] = [np.pad(column, (0, self.size - len(column))) for column in columns]
        return np.asarray(self.pages[pages].astype(np.int64) * _PAGE + cells % _PAGE)

    def _rivals(self, kind: str, settled: int) -> Iterator[Values]:
        for rival in _RIVALS[kind]:
            if self.latest[rival] > settled:
                yield from self.records[rival]

    def check(
        self, batch: Batch, kind: str, at: Values, ids: Values, settled: int
    ) -> DataRace | None:
        """A race between an access and an earlier one."""
        for column in self._rivals(kind, settled):
            earlier = column[at]
            if (distances := _distances(batch, earlier, ids)).any():
                return _race(distances > 0, earlier)
        return None

    def record(
        self, batch: Batch, kind: str, at: Values, ids: Values, stamp: int
    ) -> DataRace | None:
        """Note an access, whose ids are in order. Gives a race between two of its own units."""
        if kind not in self.records:
            self.records[kind] = [
                np.zeros(self.size, np.int64) for _ in range(2 - (kind == "store"))
            ]
        self.latest[kind] = max(self.latest[kind], stamp)
        records = ids | stamp << _ID_BITS
        # Of several units that name one cell, the last to assign it wins.
        if kind == "store":
            (last,) = self.records[kind]
            last[at[::-1]] = records[::-1]
            lowest = last[at]
            return _race(lowest != records, lowest) if (lowest != records).any() else None
        last, rival = self.records[kind]
        candidates = [rival[at], last[at]]
        last[at[::-1]] = records[::-1]
        candidates.append(last[at])  # the lowest id is the farthest from the highest
        last[at] = records
        best, farthest = candidates[0], _distances(batch, candidates[0], ids)
        for candidate in candidates[1:]:
            distances = _distances(batch, candidate, ids)
            best = np.where(distances >= farthest, candidate, best)
            farthest = np.maximum(distances, farthest)
        rival[at] = best
        return None


def _race(racing: Values, others: Values) -> DataRace:
    position = int(racing.argmax())
    return DataRace(position, int(others[position]) >> _ID_BITS, int(others[position]) & _ID_MASK)


def _distances(batch: Batch, records: Values, ids: Values) -> Values:
    """0 where a record is ordered before the unit; else 1, 2 or 3 for another lane, plane, cube."""
    distances = np.zeros(len(ids), np.int8)
    others = np.flatnonzero((records != 0) & (records & _ID_MASK != ids))
    if len(others):
        records = records[others]
        mine, theirs = ids[others] // batch.lanes, (records & _ID_MASK) // batch.lanes
        cube, their_cube = mine // batch.planes, theirs // batch.planes
        row = (mine - batch.cubes.start * batch.planes) * batch.planes
        ordered = batch.ordered.reshape(-1)[row + theirs - their_cube * batch.planes]
        within = (records >> _ID_BITS > ordered) * (1 + (mine != theirs))
        distances[others] = np.where(cube == their_cube, within, 3)
    return distances
