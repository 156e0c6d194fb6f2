"""In a kernel: passes over rows of any length, which are one tile or else a walk of several."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import rooftile as rt
from rooftile import tile
from rooftile.ops._arguments import DType
from rooftile.ops._exponents import is_finite
from rooftile.tile import Region, Tile

Term = Callable[[Region], Any]  # gives a tile for each step


@rt.struct
class Rows:
    cube: Region
    walks: rt.Const[bool]
    dtype: rt.Const[DType]

    def steps(self) -> Any:
        return self.cube if self.walks else (self.cube,)

    def full(self, number: Any) -> Tile:
        return tile.full(number, self.dtype, **self.cube.shape("m"))

    def kept(self, term: Term) -> Term:
        """Computed once if the rows are one tile, and otherwise in each pass."""
        whole = None if self.walks else term(self.cube)
        return term if whole is None else lambda step: whole

    def greatest(self, term: Term) -> Tile:
        """It may miss a NaN, which is cheaper. The sum that follows finds that."""
        peak = self.full(-math.inf)
        for step in self.steps():
            peak = rt.maximum(peak, term(step).reduce(_greater, "n", -math.inf))
        return peak

    def totals(self, sums: Term, count: int) -> Any:
        """Kahan's sums over the steps, each of which gives `count` sums of its own."""
        if not self.walks:
            return sums(self.cube)
        totals = lost = (self.full(0),) * count
        for step in self.cube:
            pairs = [_add(*terms) for terms in zip(totals, sums(step), lost, strict=True)]
            totals, lost = tuple([pair[0] for pair in pairs]), tuple([pair[1] for pair in pairs])
        return totals

    def total(self, term: Term, times: Term | None = None) -> Tile:
        def sums(step: Region) -> Any:
            return [tile.dot(term(step), times(step), "n") if times else term(step).sum("n")]

        return self.totals(sums, 1)[0]  # type: ignore[no-any-return]


def _greater(a: Any, b: Any) -> Any:
    return rt.maximum(a, b) if rt.device_properties().matrix_instructions else rt.where(a > b, a, b)


def _add(total: Tile, term: Tile, lost: Tile) -> tuple[Tile, Tile]:
    after = total + (term + lost)
    return after, rt.where(is_finite(after), (term + lost) - (after - total), 0)
