"""The ways in which an output differs between runs of the trusted function itself."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from rooftile.runtime.device import Operand
from rooftile.tune.check import compare
from rooftile.tune.check.compare import Comparison, Tolerance, Values
from rooftile.tune.check.regions import read, surely_passes

# An allocator keeps notes at the ends of a free block, so poison does not last there.
_HEAD_BYTES, _TAIL_BYTES = 32, 8


@dataclass
class Variation:
    unordered: bool = False  # as where atomics hand out the slots
    unwritten: Values | None = None  # the elements of a new array that hold what its memory held

    def difference(
        self, got: Operand, want: Operand, tolerance: Tolerance, start: Operand | None = None
    ) -> str:
        """The first way in which `got` is wrong, or ""."""
        if surely_passes(got, want, tolerance, start):
            return ""
        got, want, start = read(got), read(want), None if start is None else read(start)
        if self.unwritten is not None:
            blank = np.zeros((), want.dtype)
            got, want = np.where(self.unwritten, blank, got), np.where(self.unwritten, blank, want)
        found = Comparison(want, got.dtype, tolerance).difference(got, start)
        if not (found and self.unordered):
            return found
        got, want = compare.sorted_flat(got), compare.sorted_flat(want)
        found = Comparison(want, got.dtype, tolerance).difference(got)
        return found and f", once sorted, {found}"

    def learn(self, again: Operand, first: Operand, tolerance: Tolerance) -> bool:
        """From a new array in memory that was poisoned. Whether that excuses more than before."""
        if not compare.can_poison(first.dtype) or not self.difference(again, first, tolerance):
            return False
        again, first = read(again), read(first)
        if not Variation(True, self.unwritten).difference(again, first, tolerance):
            self.unordered = True
            return True
        poisoned = _with_ends(compare.identical(again, compare.poison_for(first)), first.itemsize)
        if self.unwritten is None and not poisoned.any():
            known, self.unordered = self.unordered, True
            return not known
        self.unwritten = poisoned if self.unwritten is None else poisoned | self.unwritten
        if not self.difference(again, first, tolerance):
            return True
        if Variation(True, self.unwritten).difference(again, first, tolerance):
            self.unwritten |= ~Comparison(first, first.dtype, tolerance).close(again, (...,))
        else:
            self.unordered = True
        return True


def _with_ends(mask: Values, itemsize: int) -> Values:
    """Extends a run of poison that stops just short of an end."""
    flat = mask.flatten()
    for part, reach in ((flat, _HEAD_BYTES), (flat[::-1], _TAIL_BYTES)):
        count = -(-reach // itemsize)
        if len(part) > 2 * count and part[count : 2 * count].all() and part[: count + 1].any():
            part[:count] = True
    return flat.reshape(mask.shape)
