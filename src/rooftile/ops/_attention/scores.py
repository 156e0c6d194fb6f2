"""What attention and its gradient both mean by a head, a score and a weight.

The axes are `i` for queries, `j` for keys, `d` for their features, and `e` for those of values.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

import rooftile as rt
from rooftile import tile
from rooftile.ops._arguments import computed_in, unravel
from rooftile.tile import Level, Region, Tile

HIDDEN = -math.inf  # the score of a key that a query does not see
FEATURES_IN_A_RUN = 256  # that one `dot` adds up
_LOG2_E = math.log2(math.e)


class Band(NamedTuple):
    """Query `i` sees the `width` keys that end with key `i + shift`."""

    shift: int
    width: int


@dataclass(frozen=True, eq=False)
class Head:
    """One head's matrices, and how its scores come from them."""

    scale: float
    band: Band | None
    narrow: bool  # whether products take their operands as they are stored, for matrix instructions
    q: rt.Tensor
    k: rt.Tensor
    v: rt.Tensor
    mask: rt.Tensor | None

    @property
    def dtype(self) -> Any:
        return computed_in(self.q.dtype)

    @property
    def hides(self) -> bool:
        return self.mask is not None or self.band is not None

    @property
    def adds_mask(self) -> bool:
        return self.mask is not None and self.mask.dtype != rt.bool_

    @property
    def unit(self) -> float:
        """What scores are held times. In base 2 a weight costs least, but a mask could overflow."""
        return 1.0 if self.adds_mask else _LOG2_E

    @property
    def lowest(self) -> Any:
        """Where a running maximum starts. It is finite, so that HIDDEN less it is not NaN."""
        return self.dtype(float(np.finfo(self.dtype.dtype).min))

    def weight(self, distance: Any) -> Any:
        """The exponential of a score less the greatest."""
        return rt.exp2(distance * _LOG2_E if self.adds_mask else distance)

    def operand(self, x: Tile) -> Tile:
        return x.astype(self.q.dtype if self.narrow else self.dtype)

    def queries(self, region: Region) -> Tile:
        """As `products` takes them."""
        queries = self.operand(load(self.q, region, "i", "d"))
        return queries if self.narrow else queries * self.dtype(self.scale * self.unit)

    def keys(self, region: Region) -> Tile:
        return self.operand(load(self.k, region, "j", "d"))

    def values(self, region: Region) -> Tile:
        return self.operand(load(self.v, region, "j", "e"))

    def keys_seen(self, region: Region) -> tuple[Any, Any]:
        """From which key, and up to which, some query of the region may see."""
        if self.band is None:
            return 0, self.k.shape[0]
        first = region.origin("i") + self.band.shift
        stop = rt.minimum(first + region.size("i"), self.k.shape[0])
        return rt.maximum(first - self.band.width + 1, 0), stop

    def queries_seeing(self, region: Region) -> tuple[Any, Any]:
        """From which query, and up to which, some key of the region may be seen."""
        if self.band is None:
            return 0, self.q.shape[0]
        first = region.origin("j") - self.band.shift
        return first, first + region.size("j") + self.band.width - 1

    def masking(self, step: Region) -> tuple[Any, Any]:
        """The mask's tile, and where it lets a query see a key."""
        if self.mask is None:
            return None, None
        given = load(self.mask, step, "i", "j")
        return given, given != HIDDEN if self.adds_mask else given

    @rt.function
    def products(self, step: Region, queries: Tile | None = None, keys: Tile | None = None) -> Any:
        """The scores before any is hidden. The caller may hold one operand already."""
        if step.shape("d")["d"] <= FEATURES_IN_A_RUN:
            queries = self.queries(step) if queries is None else queries
            total = tile.dot(queries, self.keys(step) if keys is None else keys, "d")
        else:
            total = tile.full(0, self.dtype, **step.shape("i", "j"))
            for run in step.over(Level.every(d=FEATURES_IN_A_RUN)):
                total += tile.dot(self.queries(run), self.keys(run), "d")
        return total * self.dtype(self.scale * self.unit) if self.narrow else total

    def hide(self, scores: Tile, step: Region, given: Any, shown: Any) -> Any:
        """Apply the mask and the band. A hidden key stays so even if its score is NaN."""
        if shown is not None:
            added = scores + given.astype(self.dtype) if self.adds_mask else scores
            scores = rt.where(shown, added, HIDDEN)
        if self.band is not None:
            i, j = ((step.indices(axis) - step.origin(axis)).astype(rt.i32) for axis in "ij")
            lead = step.origin("i") + self.band.shift - step.origin("j")
            inside = (j <= i + _narrowed(lead)) & (j > i + _narrowed(lead - self.band.width))
            scores = rt.where(inside, scores, HIDDEN)
        return scores


def _narrowed(bound: Any) -> Any:
    """As an i32, which compares alike with any place in a tile."""
    return rt.i32(rt.minimum(rt.maximum(bound, -(2**20)), 2**20))


def matrices(flat: Any, out: rt.Tensor, *tensors: Any) -> list[Any]:
    """Of each tensor, the matrix for this one of `out`. Neighbours share a shorter axis."""
    index = tuple(unravel(flat, out.shape[:-2])) if out.ndim > 2 else ()

    def matrix(x: rt.Tensor) -> Any:
        skipped = out.ndim - x.ndim
        axes = zip(index[skipped:], out.shape[skipped:], x.shape, strict=False)
        return x[tuple(i // (whole // own) for i, whole, own in axes)]

    return [None if x is None else matrix(x) for x in tensors]


def load(x: rt.Tensor, region: Region, *axes: str) -> Tile:
    return tile.view(x, *axes).at(region).load()


def store(x: rt.Tensor, region: Region, value: Tile, *axes: str) -> None:
    """To a tensor that is one head's, and so this cube's alone."""
    tile.view(x, *axes).at(region).store(value, combine="separate")


def anywhere(flags: Any) -> Any:
    """Whether any element of a tile of bools is true."""
    for axis in flags.axes:
        flags = flags.max(axis, partial=True)
    return flags


def is_finite(x: Any) -> Any:
    return abs(x) < math.inf


def greater(a: Any, b: Any) -> Any:
    """Cheaper than `rt.maximum`, since it may drop a NaN. That NaN still reaches the sums."""
    return rt.where(a > b, a, b)


def reciprocal(total: Any) -> Any:
    """A query that sees no key has sums of zero, which stay so."""
    return 1 / rt.where(total == 0, 1, total)
