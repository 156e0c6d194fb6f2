"""Reductions and running sums of one unit's tiles, along its vectors or across them."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace

from rooftile.ir.nodes import Op, Slot
from rooftile.ir.passes.tiles.looping.demand import limits_of
from rooftile.ir.passes.tiles.looping.elements import Elements, Storage, Visit
from rooftile.ir.passes.tiles.looping.nests import Nest
from rooftile.ir.passes.tiles.looping.storage import Place, Registers, swapped_halves
from rooftile.ir.tiles import Fold, Sizes, chunks, without
from rooftile.ir.types import SIGNED, DType, Type

Partial = Sequence[Op]  # a partial result: one vector or scalar for each of a fold's values
Allocate = Callable[[Sizes, DType, str], Storage]

_LANE = ""  # the axis of the partial results in one vector
_BEATS = {"max": 1, "min": -1}  # the order of a total and a term that replaces it
_SHORT_ROW = 32  # vectors. Shorter rows spend much of their time on folding the last one


class _Total:
    """A running partial result. In loops it lives in slots."""

    def __init__(self, reduction: TileReduction, width: int, looped: bool) -> None:
        self.reduction, self.w = reduction, reduction.w
        self.value: Partial | None = None
        identities = reduction.identity(width) if looped else []
        self.slots = [Slot(identity.type) for identity in identities]
        self._set(identities or None)

    def _set(self, value: Partial | None) -> None:
        self.value = value
        for slot, part in zip(self.slots, value or (), strict=False):
            self.w.set(slot, part)

    def get(self) -> Partial | None:
        return [self.w.get(slot) for slot in self.slots] or self.value

    def include(self, terms: Partial) -> None:
        self._set(self.reduction.include(self.get(), terms))


class TileReduction:
    """One `tile_reduce`, whose operands are ready for `nest`."""

    def __init__(self, elements: Elements, op: Op, nest: Nest, group: int) -> None:
        self.elements, self.w, self.nest, self.group = elements, elements.w, nest, group
        self.fold: Fold = op.attr
        _, self.identities, self.tiles, self.captured = self.fold.operands(op)
        self.limits = limits_of(op)

    def identity(self, width: int) -> Partial:
        return [self.w.splat(x, width) if width else x for x in self.identities]

    def combine(self, a: Partial, b: Partial) -> Partial:
        if self._is_extreme and a[0].type.width:
            return [self._extreme(self.fold.body.results[0].kind, a[0], b[0])]
        return self.fold.body.call(self.w, [*a, *b, *self.captured], a[0].type.width)

    @property
    def _is_extreme(self) -> bool:
        body, result = self.fold.body, self.fold.body.results[0]
        plain = body.block.ops == [result] and result.args == body.params
        return plain and result.kind in _BEATS and result.dtype.is_float and self.w.target.serial

    def _extreme(self, kind: str, total: Op, term: Op) -> Op:
        """As `max` or `min`, but a NaN sets every bit. On a CPU that beats choosing it."""
        w, bits = self.w, Type(SIGNED[total.dtype.bits], total.type.width)
        best = w.select(w.apply("lt", *(total, term)[:: _BEATS[kind]]), term, total)
        nans = w.select(w.apply("ne", term, term), w.const(-1, bits), w.const(0, bits))
        return w.bitcast(w.apply("or", w.bitcast(best, bits.dtype), nans), total.dtype)

    def include(self, total: Partial | None, terms: Partial) -> Partial:
        if not self.fold.products:
            return terms if total is None else self.combine(total, terms)
        x, y = terms
        return [self.w.apply("mul", x, y) if total is None else self.w.multiply_add(x, y, total[0])]

    def _terms(self, place: Place, width: int, visit: Visit) -> Partial:
        terms = [self.elements.piece(tile, place, width, visit) for tile in self.tiles]
        if (mask := self.elements.mask(self.limits, place, width, visit)) is None:
            return terms
        neutral = [*self.identity(width)] * (1 + self.fold.products)
        return [self.w.select(mask, x, y) for x, y in zip(terms, neutral, strict=True)]

    def _tree(self, partials: Sequence[Partial]) -> Partial:
        half = len(partials) // 2
        if not half:
            return partials[0]
        return self.combine(self._tree(partials[:half]), self._tree(partials[half:]))

    def across(self, results: Sequence[Storage]) -> None:
        """Vectors run along another axis, so each element has a total of its own."""
        w, axis, size = self.w, self.fold.axis, self.nest.sizes[self.fold.axis]
        nest = replace(self.nest, sizes=without(self.nest.sizes, axis), bounds={}, fetches=None)
        stop = size if nest.unrolled else self.limits.get(axis, size)
        at_a_time = self.group * (nest.lanes or w.target.lanes)
        for row in nest.rows():
            for run, outer in nest.runs(row, self.group):
                totals = [_Total(self, width, not nest.unrolled) for _, width in run]
                for index in w.loop(0, stop, unrolled=nest.unrolled):
                    visit = Visit(nest.axis, outer.inside, {axis: stop})
                    if fetches := self.nest.fetches:
                        fetches.advance(max(1, math.prod(self.nest.sizes.values()) // at_a_time))
                    for total, (place, width) in zip(totals, run, strict=True):
                        total.include(self._terms({**place, axis: index}, width, visit))
                for total, (place, _) in zip(totals, run, strict=True):
                    for result, part in zip(results, total.get() or (), strict=True):
                        result.write(w, place, nest.axis, part)

    def _row(self, row: Place) -> Partial:
        """One vector that holds all of a row's partial results."""
        w, nest = self.w, self.nest
        size = nest.sizes[nest.axis]
        widest = chunks(min(size, w.target.lanes), w.target.lanes)[0][1]
        count = min(self.group, max(1, size // (2 * widest or 1)))
        totals = [_Total(self, widest, not nest.unrolled) for _ in range(count)]
        rest: list[list[Op]] = [[] for _ in self.identities]
        for run, visit in nest.runs(row, count):
            for total, (place, width) in zip(totals, run, strict=False):
                terms = self._terms(place, width, visit)
                if width == widest:
                    total.include(terms)
                    continue
                for elements, part in zip(rest, self.include(None, terms), strict=True):
                    elements += [w.extract(part, i) for i in range(width)] or [part]
        partials = [partial for total in totals if (partial := total.get())]
        if rest[0]:
            pairs = zip(rest, self.identities, strict=True)
            partials.append([w.pack([*xs, *[x] * (widest - len(xs))]) for xs, x in pairs])
        return self._tree(partials)

    def _number(self, partial: Partial) -> Partial:
        w = self.w
        while width := partial[0].type.width:
            halves = range(width // 2), range(width // 2, width)
            low, high = (
                [w.permute(x, x, half) if width > 2 else w.extract(x, half[0]) for x in partial]
                for half in halves
            )
            partial = self.combine(low, high)
        return partial

    def _numbers(self, partials: Sequence[Partial]) -> Partial:
        """The `_number`s of a square of vectors, as one vector. They share their shuffles."""
        w, width = self.w, len(partials)
        while step := len(partials) // 2:
            low, high = swapped_halves(width, step)
            partials = [
                self.combine(
                    *(
                        [w.permute(x, y, side) for x, y in zip(a, b, strict=True)]
                        for side in (low, high)
                    )
                )
                for a, b in zip(partials[:step], partials[step:], strict=True)
            ]
        return partials[0]

    def to_numbers(self) -> Partial:
        """Of tiles that have no other axis."""
        return self._number(self._row({}))

    def along(self, results: Sequence[Storage], allocate: Allocate) -> None:
        """Vectors run along the axis, so each row ends in folding one."""
        w, nest, lanes = self.w, self.nest, self.w.target.lanes
        rest, axis = without(nest.sizes, nest.axis), results[0].axis
        short = lanes <= nest.sizes[nest.axis] <= _SHORT_ROW * lanes
        if not nest.unrolled and not (short and rest[axis] >= lanes):
            for row in nest.rows():
                for result, part in zip(results, self._number(self._row(row)), strict=True):
                    result.write(w, row, axis, part)
            return
        rows = {axis: min(rest[axis], lanes), _LANE: lanes}
        aside = [allocate(rows, x.dtype, _LANE) for x in self.identities if not nest.unrolled]
        for place, width, _ in Nest(w, rest, axis, nest.unrolled).pieces():
            partials = []
            for i in w.loop(0, width or 1, unrolled=nest.unrolled):
                partials.append(self._row({**place, axis: w.plus(place[axis], i)}))
                for memory, part in zip(aside, partials[-1], strict=False):
                    memory.write(w, {axis: i, _LANE: 0}, _LANE, part)
            if aside:
                places = [{axis: i, _LANE: 0} for i in range(width or 1)]
                partials = [[x.read(w, at, _LANE, lanes) for x in aside] for at in places]
            if width and width == partials[0][0].type.width:
                folded = self._numbers(partials)
            else:
                columns = zip(*map(self._number, partials), strict=True)
                folded = [w.pack(column) if width else column[0] for column in columns]
            for result, part in zip(results, folded, strict=True):
                result.write(w, place, axis, part)


def scan(elements: Elements, op: Op, nest: Nest, result: Storage) -> None:
    w, axis, tile = elements.w, op.attr, op.args[0]
    if axis != nest.axis:
        size, outer = nest.sizes[axis], replace(nest, sizes=without(nest.sizes, axis))
        for place, width, visit in outer.pieces():
            w.set(total := Slot(Type(op.dtype, width)), w.const(0, total.type))
            for index in w.loop(0, size, unrolled=nest.unrolled):
                at = {**place, axis: index}
                term = elements.piece(tile, at, width, Visit(nest.axis, visit.inside))
                w.set(total, so_far := w.apply("add", w.get(total), term))
                result.write(w, at, nest.axis, so_far)
        return
    for row in nest.rows():
        w.set(total := Slot(op.dtype.scalar), w.const(0, op.dtype))
        for [(place, width)], visit in nest.runs(row):
            sums, step = elements.piece(tile, place, width, visit), 1
            while step < width:
                earlier = [i - step if i >= step else width for i in range(width)]
                sums = w.apply("add", sums, w.permute(sums, w.const(0, sums.type), earlier))
                step *= 2
            before = w.get(total)
            sums = w.apply("add", w.splat(before, width) if width else before, sums)
            w.set(total, w.extract(sums, width - 1) if width else sums)
            result.write(w, place, axis, sums)


def turn(elements: Elements, op: Op, source: Nest, axis: str, result: Storage) -> None:
    """Copy a tile that `source` goes through into vectors along `axis`, a square at a time."""
    w, old = elements.w, source.axis
    outer = Nest(w, without(source.sizes, old), axis, source.unrolled, source.bounds)
    for corner, height, _ in outer.pieces():
        inner = replace(source, sizes={old: source.sizes[old]})
        for [(start, width)], sure in inner.runs({}):
            visit, square = Visit(old, sure.inside), Registers({axis: 0, old: 0}, old)
            for i in range(height or 1):
                place = {**corner, **start, axis: w.plus(corner[axis], i)}
                square.put({axis: i, old: 0}, elements.piece(op.args[0], place, width, visit))
            for j in range(width or 1):
                vector = square.read(w, {axis: 0, old: j}, axis, height)
                result.write(w, {**corner, old: w.plus(start[old], j)}, axis, vector)
