"""A block of few distinct values is counted with vectors, and written as one run of each.

That loses which element went where, so it serves only a sort without indices.
"""

from __future__ import annotations

from typing import Any

import rooftile as rt
from rooftile.ops._sort.keys import key_of, key_type, same_bits
from rooftile.ops._sort.vectors import covering, width

MOST_TALLIED = 32  # with many more, a pass for each value is slower than dealing the elements


@rt.struct
class Tallies:
    """The values met so far, and how often the last block has each. No two have one key."""

    values: Any
    keys: Any
    counts: Any

    @rt.function
    def take(self, block: Any, known: Any) -> Any:
        """Count a block of whole fours of vectors. Gives how many values are known then.

        Gives 0 if they are too many, or if the block has equal elements whose bits differ.
        """
        own = left = 0
        missing = len(block)
        while missing > 0:
            if own == known:
                while left < len(block) and self._knows(block[left]):
                    left += 1
                if left == len(block) or known == MOST_TALLIED:
                    return 0
                self._add(block[left], known)
                known += 1
            found = rt.vector(rt.i32(0), 4 * width())
            for at in range(0, len(block), len(found)):
                found += rt.i32(same_bits(block.load(at, len(found)), self.values[own]))
            self.counts[own] = found.sum()
            own, missing = own + 1, missing - int(self.counts[own])
        for absent in range(own, known):
            self.counts[absent] = 0
        return known if missing == 0 else 0

    def _knows(self, element: Any) -> Any:
        return (self.keys.load(0, MOST_TALLIED) == key_of(element, 0)).any()

    def _add(self, element: Any, place: Any) -> None:
        """The places that are not yet used repeat the newest key."""
        self.values[place] = element
        for at in range(place, MOST_TALLIED):
            self.keys[at] = key_of(element, 0)


@rt.function
def tallies_of(first: Any) -> Tallies:
    """They know one value."""
    types = first.dtype, key_type(first.dtype), rt.i32
    tallies = Tallies(*(rt.shared(MOST_TALLIED, dtype) for dtype in types))
    tallies._add(first, 0)
    return tallies


@rt.function
def write_run(line: Any, start: Any, count: Any, value: Any) -> None:
    if count < width():
        for at in range(start, start + count):
            line[at] = value
    else:
        for at in covering(start, start + count):
            line.store(at, rt.vector(value, width()))
