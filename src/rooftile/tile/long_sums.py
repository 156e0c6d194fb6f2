"""Sums of any length: a short run is added up plainly, and then carried into a total.

One running f32 sum loses a digit for each hundredfold length, and stops counting ones at 2**24.
Carrying keeps what the total could not hold (Kahan), so the error stays that of one run.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, Protocol

from rooftile.ir.types import DType
from rooftile.language import api as rt
from rooftile.language.tensor import Tensor, allocate
from rooftile.tile.boxes import Int, cut_run
from rooftile.tile.regions import Region

Revision = Callable[[Any, Int], Any]  # from a vector of sums and its offset, to its new value


class Sums(Protocol):
    """An accumulator of either kind."""

    @property
    def dtype(self) -> DType: ...

    @property
    def _held(self) -> int:
        """How many sums one unit has."""

    def _revise(self, revision: Revision) -> None:
        """Replace each vector of this unit's sums."""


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
    totals = allocate("local", max(sums._held, 1), sums.dtype, "an accumulator")._unchecked()
    count = rt.cdiv(span.length, length)
    for run in range(count):
        part = cut_run(span, run, run + 1, length, instance)
        yield replace(region, _box={**region._box, axis: part})
        if count > 1:
            sums._revise(_carrying(totals, run > 0, run == count - 1))


def _carrying(totals: Tensor, begun: Any, last: Any) -> Revision:
    def revision(run: Any, offset: Int) -> Any:
        vector = run if run.shape else rt.vector(run, 1)
        total, rest = carry(totals.load(offset, len(vector), begun), vector)
        totals.store(offset, total)
        revised = rt.where(last, total, rest)
        return revised if run.shape else revised[0]

    return revision
