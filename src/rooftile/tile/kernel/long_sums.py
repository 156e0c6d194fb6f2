"""Sums of any length: a short run is added up plainly, and then carried into a total.

One running f32 sum loses a digit for each hundredfold length, and stops counting ones at 2**24.
Carrying keeps what the total could not hold (Kahan), so the error stays that of one run.
"""

from __future__ import annotations

import itertools
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from rooftile.errors import CompileError
from rooftile.language import api as rt
from rooftile.language.builtins.tensor import Tensor, allocate
from rooftile.language.core.trace import active
from rooftile.language.core.values import kind_of, static_int
from rooftile.language.flow.loops import Range
from rooftile.tile.kernel.lowering import lanes
from rooftile.tile.kernel.regions import Region
from rooftile.tile.kernel.views import View
from rooftile.tile.partition.boxes import Int, cut_run

# From the vectors of a block of sums, and its offset among the unit's sums, to their new values.
Revision = Callable[[Sequence[Any], Int], Sequence[Any]]


def carry(total: Any, run: Any) -> tuple[Any, Any]:
    """Their sum, and what rounding left out of it. The next run starts from that."""
    carried = total + run
    taken = carried - total
    finite = abs(taken) < math.inf  # an infinite sum leaves nothing out
    # Choosing before the subtraction also keeps a shader compiler from cancelling the terms.
    return carried, rt.where(finite, run, 0) - rt.where(finite, taken, 0)


@dataclass(eq=False, repr=False, kw_only=True)
class Sums(View, ABC):
    """An accumulator of either kind."""

    _in_runs: list[str] = field(default_factory=list)  # the axis of each open loop over `runs`

    @property
    @abstractmethod
    def _held(self) -> int:
        """How many sums one unit has."""

    @abstractmethod
    def _revise(self, revision: Revision) -> None:
        """Replace each block of this unit's sums."""

    @rt.function
    def runs(self, axis: str, terms: int | None) -> Iterator[Region]:
        """Its region in runs of about this many terms along a summed axis, or for None, whole.

        What each run adds is carried into a total, so the error does not grow with their number.
        """
        region = self._bound
        span, instance = region._span(axis), region._launch.instance
        length = terms if terms is None else self._run_length(axis, terms)
        if length is None or not self.dtype.is_float:
            yield region
            return
        totals = allocate("local", self._held, self.dtype, "an accumulator")._unchecked()
        count = rt.cdiv(span.length, length)
        for run in range(count):
            part, exits = cut_run(span, run, run + 1, length, instance), len(active().exits)
            self._in_runs.append(axis)
            yield region._part({**region._box, axis: part})
            self._in_runs.pop()
            if len(active().exits) != exits:
                raise CompileError("leaving a loop over runs() early would lose the earlier runs")
            if count > 1:
                self._revise(partial(_carry_block, totals, run > 0, run == count - 1))

    def _run_length(self, axis: str, terms: int) -> int:
        """A whole number of steps."""
        region, terms = self._bound, static_int(terms, "the terms in a run")
        region._plain_span(axis, "runs")
        walk = next((level for level in region._below if axis in level.axes), None)
        if terms < 1 or axis in self.axes or not walk or walk.scope or walk.counts[axis]:
            raise CompileError(
                f"runs() takes an axis that {self} lacks and that walk_every cuts next below its "
                f"region, and at least 1 term: not {axis!r} and {terms}"
            )
        return int(rt.cdiv(terms, walk.tile[axis]) * walk.tile[axis])

    def _require_whole(self) -> None:
        if self._in_runs:
            raise CompileError(
                f"inside a loop over runs(), {self} holds only the latest run. "
                "Add to it with mma there, and load or store it after the loop"
            )


@rt.function
def _carry_block(
    totals: Tensor, begun: Any, last: Any, vectors: Sequence[Any], offset: Int
) -> list[Any]:
    """Take in a block of sums, and give what the accumulator goes on with.

    They pass through memory and a loop. Given straight code, a GPU's compiler would hold the totals
    in registers too, and so halve the cubes that fit on a core.
    """
    widths = [kind_of(vector).width for vector in vectors]
    *starts, size = itertools.accumulate([0, *[width or 1 for width in widths]])
    block, width = allocate("local", size, totals.dtype)._unchecked(), math.gcd(size, lanes())
    for start, vector in zip(starts, vectors, strict=True):
        block.store(start, vector if vector.shape else rt.vector(vector, 1))
    for at in Range(0, size, width, unroll=1):
        total, rest = carry(totals.load(offset + at, width, begun), block.load(at, width))
        totals.store(offset + at, total)
        block.store(at, rt.where(last, total, rest))
    return [block.load(at, n) if n else block[at] for at, n in zip(starts, widths, strict=True)]
