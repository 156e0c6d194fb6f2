"""The leaf of a matrix product: a register tile of multiply-adds, along one run of the sum."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from rooftile.errors import CompileError
from rooftile.ir.types import DType
from rooftile.language import api as rt
from rooftile.language.flow.loops import Range
from rooftile.tile.kernel.lowering import lanes
from rooftile.tile.kernel.pairs import PairedStage, add_pair_products, in_pairs
from rooftile.tile.kernel.regions import Region, by_edge
from rooftile.tile.kernel.sources import Corner, Source, Strided, corner_of, inside_along, restrict
from rooftile.tile.kernel.tiles import Tile
from rooftile.tile.kernel.vectors import (
    Place,
    multiply_add,
    of_vectors,
    pieces,
    tabulate,
    vectors_of,
)
from rooftile.tile.kernel.views import View
from rooftile.tile.partition.boxes import Box, Int, cdiv, cut_tile

_SHORT_RUN = 32  # terms, which are not worth summing apart from the rest
_LONG_RUN = 576  # terms in a row. BLAS takes about as many
_MAX_UNROLL = 16
_IN_FLIGHT = 4  # independent sums, with which a dot product waits for its loads and not for them
_BUSY_SUMS = 8  # vectors of sums, with fewer of which multiply-adds wait for each other
_ROWS_AHEAD = 16
_MANY_TERMS = 256
_TERMS_AHEAD = 32
_LINE_BYTES = 64


@dataclass(frozen=True, eq=False)
class Operands:
    sources: tuple[Source, Source]
    summed: str  # the axis that they share, and the accumulator lacks
    last: str  # of the accumulator's axes
    depth: int  # terms in one pass of the loop
    multiply: Callable[[Any, Any, Any], Any] = multiply_add

    def is_one_run(self, box: Box) -> bool:
        return (box[self.summed].size or 0) <= _LONG_RUN

    def is_short(self, box: Box) -> bool:
        size = box[self.summed].size
        return size is not None and size <= _SHORT_RUN


def summed_axis(lhs: View, rhs: View, into: View) -> str:
    summed = {*lhs.axes, *rhs.axes} - {*into.axes}
    if len(summed) != 1 or not summed <= {*lhs.axes} & {*rhs.axes}:
        raise CompileError(
            f"mma sums over one axis that both operands have and the accumulator lacks, but "
            f"their axes are {lhs.axes}, {rhs.axes} and {into.axes}"
        )
    if not into.dtype.is_float and (lhs.dtype.is_float or rhs.dtype.is_float):
        raise CompileError(
            f"an accumulator of {into.dtype} would drop the fractions of {lhs.dtype} times "
            f"{rhs.dtype}. Make it one of rt.f32"
        )
    return summed.pop()


def operands(
    lhs: View, rhs: View, block: Region, summed: str, into: View
) -> tuple[Operands, Region]:
    """The operands for one block, and that block: in pairs, where both stages hold them."""
    last, left, right = into.axes[-1], lhs._source, rhs._source
    if isinstance(left, PairedStage) and isinstance(right, PairedStage) and into.dtype is rt.i32:
        regular = partial(block._is_regular, below=lhs._home or block)
        x, y = (side.whole_pairs(block._box, regular) for side in (left, right))
        if x and y and left.step is right.step and left.axis == summed:
            box = {**block._box, summed: in_pairs(block._box[summed], left.step.origin)}
            # LLVM regroups an unrolled sum of ints, and spills it.
            return Operands((x, y), summed, last, 1, add_pair_products), replace(block, _box=box)
    sources = lhs._source_for(block), rhs._source_for(block)
    return Operands(sources, summed, last, dict(block._levels._leaf).get(summed, 1)), block


class _Reader:
    """Reads one operand for a block. A row past the edge repeats the last: its sums go unused."""

    def __init__(self, source: Source, box: Box, dtype: DType, along: str) -> None:
        self.source, self.box, self.dtype, self.along = source, box, dtype, along
        self.seen: dict[tuple[Any, ...], Any] = {}

    def read(self, corner: Corner, place: Place, width: int, mask: Any) -> Any:
        source = self.source
        width = width if self.along in source.axes else 0
        own = {axis: at for axis, at in place.items() if axis in source.axes}
        if (key := (*own.values(), width)) not in self.seen:
            step = {axis: self.clamped(axis, at) for axis, at in own.items()}
            on = mask if self.along in source.axes and not source.padded else True
            self.seen[key] = self.dtype(source.read(corner, step, self.along, width, on))
        return self.seen[key]

    def clamped(self, axis: str, at: int) -> Int:
        span = self.box[axis]
        exact = axis == self.along or not span.ragged or self.source.padded or at == 0
        return at if exact else rt.minimum(at, span.length - 1)


@rt.function
def runs(given: Operands, block: Region) -> Iterator[Region]:
    """The block in equal parts along the sum, if a CPU would lose digits by taking it whole."""
    k, span = given.summed, block._box[given.summed]
    if rt.cube_dim() > 1 or given.is_one_run(block._box) or _by_dot_products(given):
        yield block
        return
    unit, instance = min(given.depth, _MAX_UNROLL), block._launch.instance
    size = cdiv(span.size, cdiv(span.size, _LONG_RUN) * unit) * unit
    for offset in Range(0, span.length, size, 1):
        part = cut_tile(span, offset, size, instance, inside=True, uniform=True)
        yield replace(block, _box={**block._box, k: part})


def _by_dot_products(given: Operands) -> bool:
    """Whether vectors run along the sum, and not along the accumulator's last axis."""
    k = given.summed
    return (
        given.depth % lanes() == 0
        and not any(source.padded for source in given.sources)
        and all(source.contiguous == k for source in given.sources if given.last in source.axes)
    )


@rt.function
def accumulate(start: Tile, given: Operands, block: Region) -> Tile:
    """`start` plus the product of the operands over the block."""
    k, last, depth = given.summed, start.axes[-1], given.depth
    vectored = [source for source in given.sources if last in source.axes]
    staged = any(source.padded for source in given.sources)
    if _by_dot_products(given):
        return start + _dot_products(start, given, block._box, depth)
    masked = [] if all(source.padded for source in vectored) else [last]
    if given.is_short(block._box) and not staged:  # so that whole steps need no loop
        masked.append(k)
    for edge in by_edge(restrict(block._box, masked)):
        box, total = {**block._box, **edge}, start
        for rows, columns in _live_part(start, given, box):
            unroll = min(depth, _MAX_UNROLL) if (rows, columns) == _ends(start) else 1
            for offset in _run(box, given, unroll):
                _fetch_later_terms(start, given, box, offset)
                total = _outer_product(total, given, box, offset, rows, columns)
    return total


def _ends(sums: Tile) -> tuple[int, int]:
    return sums.shape[0], sums.shape[-1]


@rt.function
def _live_part(sums: Tile, given: Operands, box: Box) -> Iterator[tuple[int, int]]:
    """The rows and columns to multiply. A CPU has short loops for edges that leave few."""
    (rows, columns), down, along = _ends(sums), box[sums.axes[0]], box[sums.axes[-1]]
    vectors = cdiv(columns, lanes())
    few_rows, few_columns = cdiv(_BUSY_SUMS, vectors), cdiv(vectors, 2) * lanes()
    apart = rt.cube_dim() == 1 and len(sums.axes) == 2 and not given.is_short(box)
    if apart and along.ragged and few_columns < columns and along.length <= few_columns:
        yield rows, few_columns
    elif apart and down.ragged and 3 * few_rows <= 2 * rows and down.length <= few_rows:
        yield few_rows, columns
    else:
        yield rows, columns


def _run(box: Box, given: Operands, unroll: int) -> Any:
    """The offsets along the summed axis. Where zeros follow the edge, their count is fixed."""
    span = box[given.summed]
    fixed = span.size is not None and all(source.zero_filled for source in given.sources)
    return Range(0, span.size if fixed else span.length, 1, unroll)


def _fetch_later_terms(like: Tile, given: Operands, box: Box, offset: Int) -> None:
    """A CPU's own prefetcher cannot follow a leaf down the rows of an operand that is in place."""
    k, last = given.summed, like.axes[-1]
    if rt.cube_dim() > 1 or (box[k].size or 0) < _MANY_TERMS:
        return
    corner = {**corner_of(box), k: box[k].origin + offset}
    for source in given.sources:
        if source.contiguous == last and source.memory == "global":
            for at in range(0, like.shape[-1], _LINE_BYTES // source.dtype.itemsize):
                source.prefetch(corner, {k: _TERMS_AHEAD, last: at})


def _outer_product(
    total: Tile, given: Operands, box: Box, offset: Int, rows: int, columns: int
) -> Tile:
    k, last = given.summed, total.axes[-1]
    corner = {**corner_of(box), k: box[k].origin + offset}
    lhs, rhs = (_Reader(source, box, total.dtype, last) for source in given.sources)
    vectors = []
    for (place, width), so_far in zip(pieces(total._sizes), vectors_of(total), strict=True):
        if place[total.axes[0]] >= rows or place[last] >= columns:
            vectors.append(so_far)
            continue
        mask = inside_along(box, last, place[last], width)
        y, x = (side.read(corner, place, width, mask) for side in (rhs, lhs))
        vectors.append(given.multiply(x, y, so_far))
    return of_vectors(total._sizes, vectors)


@rt.function
def _dot_products(like: Tile, given: Operands, box: Box, depth: int) -> Tile:
    """For operands that are contiguous along the sum: a vector of partial sums per element."""
    span, width = box[given.summed], lanes()
    places = [
        p | {like.axes[-1]: p[like.axes[-1]] + i}
        for p, w in pieces(like._sizes)
        for i in range(w or 1)
    ]
    whole = span.length if span.grain % width == 0 else span.length - span.length % width
    run = min(depth, _MAX_UNROLL * width)
    in_runs = whole if span.grain % run == 0 else whole - whole % run
    count = max(1, min(run // width, _IN_FLIGHT // len(places)))  # of sets of sums, in turns
    sets = (tuple([rt.vector(like.dtype(0), width) for _ in places]),) * count
    for start in Range(0, in_runs, run, 1):
        _fetch_later_rows(like, given, box, start)
        first = span.origin + start  # added first, so that LLVM sees which vectors share a scale
        for offset in rt.unroll(range(0, run, width)):
            sets = *sets[1:], _add_products(sets[0], places, given, box, first + offset, True)
    sums = tuple([sum(parts[1:], parts[0]) for parts in zip(*sets, strict=True)])
    if run > width and span.grain % run != 0:
        for offset in Range(in_runs, whole, width, 1):
            sums = _add_products(sums, places, given, box, span.origin + offset, True)
    if span.grain % width != 0 and (whole < span.length) & (whole >= 0):
        rest = rt.i32(rt.vector(range(width))) < rt.i32(span.length - whole)
        sums = _add_products(sums, places, given, box, span.origin + whole, rest)
    totals = [like.dtype(vector.sum()) for vector in sums]
    return _gathered(like, totals)


def _fetch_later_rows(like: Tile, given: Operands, box: Box, offset: Int) -> None:
    """A CPU that converts an operand is too busy to run far ahead in it by itself."""
    k, last = given.summed, like.axes[-1]
    corner, rows = {**corner_of(box), k: box[k].origin + offset}, like._sizes[last]
    for source in given.sources:
        as_is = isinstance(source, Strided) and source.dtype is like.dtype
        if rt.cube_dim() == 1 and last in source.axes and not as_is:
            for row in range(rows):
                source.prefetch(corner, {last: _ROWS_AHEAD + row})


def _add_products(
    sums: tuple[Any, ...], places: list[Place], given: Operands, box: Box, at: Int, mask: Any
) -> tuple[Any, ...]:
    k = given.summed
    corner = {**corner_of(box), k: at}
    lhs, rhs = (_Reader(source, box, sums[0].dtype, k) for source in given.sources)

    def added(so_far: Any, place: Place) -> Any:
        x, y = (side.read(corner, place, lanes(), mask) for side in (lhs, rhs))
        return given.multiply(x, y, so_far)

    return tuple(map(added, sums, places))


def _gathered(like: Tile, elements: list[Any]) -> Tile:
    remaining = iter(elements)
    return tabulate(
        like._sizes,
        lambda _, w: rt.vector([next(remaining) for _ in range(w)]) if w else next(remaining),
    )
