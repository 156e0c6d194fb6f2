"""Elements of few distinct values are counted with vectors, and written as one run of each.

That loses which element went where, so it serves only a sort without indices.
"""

from __future__ import annotations

from typing import Any

import rooftile as rt
from rooftile.ops._sort.keys import key_of, same_bits
from rooftile.ops._sort.vectors import covering, width

MOST_TALLIED = 32  # with many more, a pass for each value is slower than dealing the elements

_BLOCK = 2048


@rt.struct
class Tallies:
    """Values with distinct keys, and how often each was met. Unused places have a count of 0."""

    values: Any
    counts: Any

    def at(self, index: Any) -> Tallies:
        return Tallies(self.values[index], self.counts[index])

    @rt.function
    def take(self, line: Any, start: Any, stop: Any) -> None:
        """Count whole blocks, up to one with too many values or equal ones whose bits differ."""
        self.values.store(0, rt.vector(line[start], MOST_TALLIED))
        self.counts.store(0, rt.vector(self.counts.dtype(0), MOST_TALLIED))
        in_block, known = rt.shared(MOST_TALLIED, self.counts.dtype), 1
        for first in range(start, stop - _BLOCK + 1, _BLOCK):
            block, missing, own, seen = line[first : first + _BLOCK], _BLOCK, 0, 0
            while missing > 0:
                if own == known:
                    while seen < _BLOCK and self._has_key_of(block[seen]):
                        seen += 1
                    if seen == _BLOCK or known == MOST_TALLIED:
                        return
                    self.values[known] = block[seen]
                    known += 1
                in_block[own] = _count(block, self.values[own])
                own, missing = own + 1, missing - int(in_block[own])
            if missing < 0:  # another thread is writing the line
                return
            for at in range(own):
                self.counts[at] += in_block[at]

    def _has_key_of(self, element: Any) -> Any:
        return (key_of(self.values.load(0, MOST_TALLIED), 0) == key_of(element, 0)).any()


@rt.function
def _count(block: Any, value: Any) -> Any:
    found = rt.vector(rt.i32(0), 4 * width())
    for at in range(0, _BLOCK, len(found)):
        found += rt.i32(same_bits(block.load(at, len(found)), value))
    return found.sum()


@rt.function
def write_run(line: Any, start: Any, count: Any, value: Any) -> None:
    if count < width():
        for at in range(start, start + count):
            line[at] = value
    else:
        for at in covering(start, start + count):
            line.store(at, rt.vector(value, width()))
