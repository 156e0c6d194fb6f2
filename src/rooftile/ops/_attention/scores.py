"""What attention and its gradient both mean by a head, a score and a weight.

The axes are `i` for queries, `j` for keys, `d` for their features, and `e` for those of values.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import reduce
from operator import and_, or_
from typing import Any, NamedTuple, cast

import numpy as np

import rooftile as rt
from rooftile import tile
from rooftile.ops._arguments import computed_in, unravel
from rooftile.tile import Level, Reader, Region, Tile, View

HIDDEN = -math.inf  # the score of a key that a query does not see
FEATURES_IN_A_RUN = 256  # that one `dot` adds up
_LOG2_E = math.log2(math.e)
_AXES = {"q": "id", "k": "jd", "v": "je", "grad": "ie"}
_WALKED = {"i": ("q", "grad"), "j": ("k", "v")}


def score_unit(adds_mask: bool) -> float:
    """What scores are held times. In base 2 a weight costs least, but a mask could overflow."""
    return 1.0 if adds_mask else _LOG2_E


class Band(NamedTuple):
    """Query `i` sees the `width` keys that end with key `i + shift`."""

    shift: int
    width: int


class Staging(NamedTuple):
    """How a walk's blocks are copied to shared memory, ahead of the matrix instructions."""

    reader: Reader
    depth: int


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
    grad: rt.Tensor | None = None  # that of the result
    stages: Mapping[str, View] = field(default_factory=dict)  # of a step, by the matrix's name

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
        return score_unit(self.adds_mask)

    @property
    def lowest(self) -> Any:
        """Where a running maximum starts. It is finite, so that HIDDEN less it is not NaN."""
        return self.dtype(float(np.finfo(self.dtype.dtype).min))

    def weight(self, distance: Any) -> Any:
        """The exponential of a score less the greatest."""
        return rt.exp2(distance * _LOG2_E if self.adds_mask else distance)

    def operand(self, x: Tile) -> Tile:
        return x.astype(self.q.dtype if self.narrow else self.dtype)

    def padded(self, x: rt.Tensor, region: Region, *axes: str, fill: Any = 0) -> Tile:
        """Beside matrix instructions, masks would cost most. So `hide` deals with the edges."""
        return tile.view(x, *axes).at(region).load(fill if self.narrow else None)

    def block(self, name: str, region: Region) -> Tile:
        """Of one of the matrices, as an operand."""
        if name in self.stages:
            return self.stages[name].load(0)
        return self.operand(self.padded(getattr(self, name), region, *_AXES[name]))

    @rt.function
    def steps(
        self, region: Region, axis: str, first: Any, stop: Any, size: int, staging: Staging | None
    ) -> Iterator[tuple[Region, Head]]:
        """A walk over keys or queries, and the head to read each step from.

        A staged walk's last step goes on past `stop`, where all must be hidden.
        """
        rest = region.since(**{axis: first})
        if staging is None:
            for step in rest.until(**{axis: stop}).over(Level.every(**{axis: size})):
                yield step, self
        else:
            names, (reader, depth) = _WALKED[axis], staging
            views = [tile.view(getattr(self, name), *_AXES[name]) for name in names]
            count = rt.cdiv(rt.maximum(stop - rest.origin(axis), 0), size)
            for step, stages in tile.staged(rest, *views, depth=depth, readers=reader, steps=count):
                yield step, replace(self, stages=dict(zip(names, stages, strict=True)))

    def queries(self, region: Region) -> Tile:
        """As `products` takes them."""
        queries = self.block("q", region)
        return queries if self.narrow else queries * self.dtype(self.scale * self.unit)

    def keys(self, region: Region) -> Tile:
        return self.block("k", region)

    def values(self, region: Region) -> Tile:
        return self.block("v", region)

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
        given = self.padded(self.mask, step, "i", "j", fill=HIDDEN if self.adds_mask else 0)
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

    def _lead(self, step: Region) -> Any:
        """The place in the step of the last key that its first query sees."""
        assert self.band is not None
        return step.origin("i") + self.band.shift - step.origin("j")

    def is_edge(self, step: Region, summed: str) -> Any:
        """Whether a step has scores off the band, or past the end of an axis that is summed."""
        sizes = step.shape("i", "j")
        edge = reduce(or_, (step.size(axis) < sizes[axis] for axis in summed))
        if self.band is None:
            return edge
        lead = self._lead(step)
        return edge | (lead < sizes["j"] - 1) | (lead + sizes["i"] > self.band.width)

    def may_hide(self, step: Region, summed: str) -> Any:
        """It asks at run time only where the answer spares a stage a copy."""
        if self.stages and self.band is not None and self.mask is None:
            return self.is_edge(step, summed)
        return self.hides

    def _in_band(self, step: Region, i: Tile, j: Tile) -> Any:
        assert self.band is not None
        lead = self._lead(step)
        return (j <= i + _narrowed(lead)) & (j > i + _narrowed(lead - self.band.width))

    @rt.function
    def hide(self, scores: Tile, step: Region, given: Any, shown: Any, summed: str) -> Any:
        """Apply the mask and the band. A hidden key stays so even if its score is NaN."""
        if shown is not None:
            added = scores + given.astype(self.dtype) if self.adds_mask else scores
            scores = rt.where(shown, added, HIDDEN)
        if not self.narrow:
            if self.band is not None:
                i, j = [(step.indices(axis) - step.origin(axis)).astype(rt.i32) for axis in "ij"]
                scores = rt.where(self._in_band(step, i, j), scores, HIDDEN)
        elif self.is_edge(step, summed):
            places = {axis: tile.arange(**step.shape(axis)) for axis in "ij"}
            inside = reduce(and_, [places[axis] < rt.i32(step.size(axis)) for axis in summed])
            if self.band is not None:
                inside = inside & self._in_band(step, *places.values())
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


def cubes(p: Any, staging: Staging | None) -> Iterable[Region]:
    if staging is None or staging.reader is not Reader.BULK:
        return cast(Region, p)
    from rooftile.tile.primitives import by_role  # on demand, since a first call is timed

    return by_role(p)


def computes(cube: Region, staging: Staging | None) -> bool:
    """False in the copy of a kernel that load-only planes run."""
    if staging is None:
        return True
    from rooftile.tile.primitives import is_loader

    return not is_loader(cube)


def anywhere(flags: Any) -> Any:
    """Whether any element of a tile of bools is true."""
    for axis in flags.axes:
        flags = flags.max(axis, partial=True)
    return flags


def is_finite(x: Any) -> Any:
    return abs(x) < math.inf


def greater(a: Any, b: Any) -> Any:
    """It may drop a NaN, which is cheaper but on a recent GPU. That NaN still reaches the sums."""
    return rt.maximum(a, b) if rt.device_properties().matrix_instructions else rt.where(a > b, a, b)


def reciprocal(total: Any) -> Any:
    """A query that sees no key has sums of zero, which stay so."""
    return 1 / rt.where(total == 0, 1, total)
