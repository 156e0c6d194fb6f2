"""`tile.accumulator` on matrix instructions: each plane, or plane group, holds one leaf."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from dataclasses import dataclass, field, replace
from typing import Any, NoReturn

from rooftile.errors import CompileError
from rooftile.ir import matrix
from rooftile.ir.types import DType
from rooftile.language import api as rt
from rooftile.tile.kernel.accumulators import Accumulator
from rooftile.tile.kernel.long_sums import Revision, Sums
from rooftile.tile.kernel.products import summed_axis
from rooftile.tile.kernel.regions import Region, by_edge, cut_box
from rooftile.tile.kernel.sharing import Combine, check_whole_sum
from rooftile.tile.kernel.sources import FunctionSource, Strided, corner_of, restrict
from rooftile.tile.kernel.tiles import Tile
from rooftile.tile.kernel.vectors import tabulate
from rooftile.tile.kernel.views import Through, View, together
from rooftile.tile.partition.boxes import Box
from rooftile.tile.partition.level import Scope
from rooftile.tile.primitives import matrices
from rooftile.tile.primitives.leaves import GroupSums, PlaneSums, Side
from rooftile.tile.primitives.swizzling import SwizzledSource


@rt.function
def _leaves(region: Region, only: Collection[str] | None = None) -> Iterator[Region]:
    if region._below:
        for inner in region._next(only):
            yield from _leaves(inner, only)
    else:
        yield region


@dataclass(eq=False, repr=False, kw_only=True)
class Fragments(Sums):
    """An accumulator whose sums lie where the hardware puts them."""

    _sums: PlaneSums | GroupSums | None  # None for the loaders
    _kind: str
    _summed: set[str] = field(default_factory=set)  # the axes that products have run along

    def __repr__(self) -> str:
        return f"an accumulator of {self.axes}, on matrix instructions"

    @rt.function
    def mma(self, lhs: View, rhs: View) -> None:
        """Add the product of two swizzled stages, summed over the axis that they share."""
        given = matrix.KINDS[self._kind][0]
        for side in (lhs, rhs):
            staged = isinstance(side, View) and isinstance(side._source, SwizzledSource)
            if not staged or side.dtype is not given:
                raise CompileError(
                    f"{self} multiplies swizzled stages of {given}, not {side!r}. "
                    "Stage it with Reader.ASYNC, Reader.BULK or Reader.SWIZZLED"
                )
        into, lhs, rhs = together(self, lhs, rhs)
        summed, depth = summed_axis(lhs, rhs, self), matrix.DEPTH // given.itemsize
        self._summed.add(summed)
        left, right = (lhs, rhs) if self.axes[0] in lhs.axes else (rhs, lhs)
        if self.axes[0] not in left.axes or self.axes[1] not in right.axes:
            raise CompileError(f"each operand of {self} needs one of its axes")
        if not all(
            into._bound._is_regular(summed, side._home) for side in (lhs, rhs) if side._home
        ):
            raise CompileError(
                f"{self} takes whole steps of {summed!r}. Cut the walk before it is staged"
            )
        if self._sums is None:
            return
        for leaf in _leaves(into._bound):
            sizes = tuple([leaf._static_size(axis) for axis in self.axes])
            if leaf._detached or sizes != self._sums.shape or leaf._static_size(summed) % depth:
                raise CompileError(
                    f"{self} takes whole leaves, whose size along {summed!r} is a multiple of "
                    f"{depth}. Multiply at a step or a plane, and not under over()"
                )
            sources: list[Any] = [left._source, right._source]
            sides = [Side(s, axis, leaf) for s, axis in zip(sources, self.axes, strict=True)]
            self._sums.add(sides[0], sides[1], leaf._static_size(summed), depth)

    @property
    def _held(self) -> int:
        if self._sums is None:
            return 0
        rows, columns = self._sums.shape
        return rows // self._sums.rows * columns // 2

    def _revise(self, revision: Revision) -> None:
        if self._sums is not None:
            self._sums.revise(revision)

    def store(self, value: Any, **how: Any) -> None:
        _only_stored()

    def load(self, fill: Any = None, *, mask: Any = None) -> Tile:
        _only_stored()

    @rt.function
    def _copy_into(self, target: View, combine: Combine | None, through: Through | None) -> None:
        if sorted(target.axes) != sorted(self.axes) or isinstance(target, Accumulator):
            raise CompileError(f"{self} cannot be stored in {target}")
        self._require_whole()
        target._check_store(combine, sums=True)
        if self._home and target._source.memory == "global":
            check_whole_sum(self._home, self._summed, combine)
        if self._sums is None:
            return
        for leaf in _leaves(self._bound, self.axes):
            if leaf._detached:
                raise CompileError(f"{self} is stored by whole leaves, and not under over()")
            self._sums.settle()
            for box in by_edge(restrict(leaf._box, self.axes)):
                for part, tile in self._runs(leaf, box, target.dtype.itemsize):
                    _write(target, part, through(tile, part) if through else tile, combine == "add")

    def _runs(self, leaf: Region, box: Box, itemsize: int) -> Iterator[tuple[Region, Tile]]:
        """This unit's sums, as runs in a row that are long enough to store whole sectors."""
        sums, lane, (down, along) = self._sums, rt.lane(), self.axes
        assert sums is not None
        blocks = 1 if itemsize >= 4 else 2 if sums.shape[1] % 32 else 4
        shape = {down: 1, along: 2 * blocks}
        row = leaf._launch.instance.plane % (sums.rows // 16) * 16 + lane // 4
        column = lane % blocks * 8 + lane % 4 // blocks * 2 * blocks
        for band in range(sums.shape[0] // sums.rows):
            for first in range(0, sums.shape[1] // 8, blocks):
                for half in range(2):
                    starts = [4 * (first + block) + 2 * half for block in range(blocks)]
                    pairs = [[sums.element(band, i), sums.element(band, i + 1)] for i in starts]
                    at = {down: row + (band * sums.rows + 8 * half), along: column + 8 * first}
                    part = replace(leaf, _box={**leaf._box, **cut_box(box, shape, at)})
                    yield part, _as_row(shape, _exchanged(pairs))


def _exchanged(pairs: list[list[Any]]) -> list[Any]:
    """Neighbouring lanes each hold one pair of every block. Give each all the pairs of one."""
    for bit in (bit for bit in (1, 2) if bit < len(pairs)):
        upper = rt.lane() & bit != 0
        for low, high in ((pairs[i], pairs[i | bit]) for i in range(len(pairs)) if not i & bit):
            for i in range(2):
                got = rt.plane_shuffle_xor(rt.where(upper, low[i], high[i]), bit)
                low[i], high[i] = rt.where(upper, got, low[i]), rt.where(upper, high[i], got)
    return [element for pair in pairs for element in pair]


def _as_row(shape: dict[str, int], elements: list[Any]) -> Tile:
    along = list(shape)[1]
    return tabulate(shape, lambda at, width: rt.vector(elements[at[along] :][:width]))


def _write(target: View, part: Region, tile: Tile, atomic: bool) -> None:
    """A tile's vectors are sized for 32-bit elements, so narrower ones are joined into one."""
    source, shape = target._source, target._shape(part)
    along, whole = list(shape)[1], not any(part._box[axis].ragged for axis in shape)
    if atomic or not whole or not isinstance(source, Strided):
        target._put(part, tile, atomic)
        return
    tile = target._spread(tile, shape).astype(target.dtype)
    run = rt.vector([tile[0, i] for i in range(shape[along])])
    source.write(corner_of(part._box), dict.fromkeys(shape, 0), along, run, True)


def _only_stored(*_: Any) -> NoReturn:
    raise CompileError(
        "an accumulator on matrix instructions can only be added to with mma, and stored in a view"
    )


def accumulator(like: View, dtype: DType, kind: str) -> Any:
    region, wide = like._bound, matrices.types_of(kind)[1]
    if dtype is not wide or len(like.axes) != 2:
        raise CompileError(f"matrix={kind!r} sums in {wide}, over a view of two axes")
    levels = region._levels
    dealt = [level for level in levels if level.scope not in (None, Scope.CUBE)]
    walked = {axis for level in region._below if not level.scope for axis in level.axes}
    cuts = [cut for level in dealt for cut in level._cuts]
    if (
        len(dealt) != 1
        or dealt[0] not in region._below
        or (dealt[0].scope, dealt[0].group_size) not in _HOLDERS
        or any(cut.axis not in like.axes or not cut.count for cut in cuts)
        or walked & {*like.axes}
    ):
        raise CompileError(
            f"with matrix=, the levels below an accumulator give one leaf of {like.axes} to each "
            f"plane, or each group of {matrix.GROUP}, and only walk other axes. Not so {levels}"
        )
    holder = _HOLDERS[dealt[0].scope, dealt[0].group_size]
    rows, columns = (dict(levels._leaf).get(axis, 1) for axis in like.axes)
    if rows % holder.rows or columns % 16 or columns > matrix.MOST_ROWS:
        raise CompileError(
            f"with matrix=, a leaf has a multiple of {holder.rows} rows, and of 16 columns up to "
            f"{matrix.MOST_ROWS}, not {rows} x {columns}"
        )
    sums = None if region._launch.is_main is False else holder(kind, (rows, columns), dtype)
    source = FunctionSource(_only_stored, like.axes, dtype)
    return Fragments(source, region, region, _sums=sums, _kind=kind)


_HOLDERS: dict[tuple[Scope | None, int], type[PlaneSums | GroupSums]] = {
    (Scope.PLANE, 1): PlaneSums,
    (Scope.PLANE_GROUP, matrix.GROUP): GroupSums,
}
