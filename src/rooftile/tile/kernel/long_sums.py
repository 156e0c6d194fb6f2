"""Sums of any length: a short run is added up plainly, and then carried into a total.

One running f32 sum loses a digit for each hundredfold length, and stops counting ones at 2**24.
Carrying keeps what the total could not hold (Kahan), so the error stays that of one run.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, Protocol

from rooftile.ir.types import DType
from rooftile.language import api as rt
from rooftile.language.builtins.tensor import Tensor, allocate
from rooftile.language.core.values import kind_of
from rooftile.language.flow.loops import Range
from rooftile.tile.kernel.lowering import lanes
from rooftile.tile.kernel.regions import Region
from rooftile.tile.partition.boxes import Int, cut_run

# From the vectors of a block of sums, and its offset among the unit's sums, to their new values.
Revision = Callable[[Sequence[Any], Int], Sequence[Any]]


class Sums(Protocol):
    """An accumulator of either kind."""

    @property
    def dtype(self) -> DType: ...

    @property
    def _held(self) -> int:
        """How many sums one unit has."""

    def _revise(self, revision: Revision) -> None:
        """Replace each block of this unit's sums."""


def carry(total: Any, run: Any) -> tuple[Any, Any]:
    """Their sum, and what rounding left out of it. The next run starts from that."""
    carried = total + run
    taken = carried - total
    finite = abs(taken) < math.inf  # an infinite sum leaves nothing out
    # Choosing before the subtraction also keeps a shader compiler from cancelling the terms.
    return carried, rt.where(finite, run, 0) - rt.where(finite, taken, 0)


@rt.function
def in_runs(sums: Sums, region: Region, axis: str, length: int) -> Iterator[Region]:
    """The region in runs along a summed axis. After the last, `sums` has all that they added.

    `length` is a multiple of the tiles that the levels below cut.
    """
    span, instance = region._box[axis], region._launch.instance
    totals = allocate("local", sums._held, sums.dtype, "an accumulator")._unchecked()
    count = rt.cdiv(span.length, length)
    for run in range(count):
        part = cut_run(span, run, run + 1, length, instance)
        yield replace(region, _box={**region._box, axis: part})
        if count > 1:
            sums._revise(partial(_carry_block, totals, run > 0, run == count - 1))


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
