"""Reductions and running sums of one unit's tiles, along its vectors or across them."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial

from rooftile.ir.nodes import Op, Slot
from rooftile.ir.passes.tiles.looping.demand import limits_of
from rooftile.ir.passes.tiles.looping.elements import Elements, Storage, Visit
from rooftile.ir.passes.tiles.looping.nests import Nest
from rooftile.ir.passes.tiles.looping.storage import Place, Registers, swapped_halves
from rooftile.ir.passes.tiles.writer import TileWriter
from rooftile.ir.tiles import Fold, Int, Sizes, chunks, without
from rooftile.ir.types import SIGNED, DType, Type, bool_

Partial = Sequence[Op]  # a partial result: one vector or scalar for each of a fold's values
Allocate = Callable[[Sizes, DType, str], Storage]

_LANE = ""  # the axis of the partial results in one vector
_BEATS = {"max": 1, "min": -1}  # the order of a total and a term that replaces it
_OF_MASKS = "and", "or"  # a CPU tests all of a mask's lanes in one instruction
_BLOCK = 16  # about how many terms, or blocks of them, a float sum adds in a row
_LIGHT = 12  # the weight of operands that leave registers for four totals
_LONG_ROW = 1 << 15  # elements. Its quarters are each many pages
_SHORT_ROW = 32  # vectors. Shorter rows spend much of their time on folding the last one


class _Total:
    """A running partial result. In loops it lives in slots."""

    def __init__(self, reduction: TileReduction, width: int, looped: bool) -> None:
        self.reduction, self.w, self.width = reduction, reduction.w, width
        self.value: Partial | None = None
        self.slots: list[Slot] = []
        if looped:
            self._start()

    def _start(self) -> None:
        identities = self.reduction.identity(self.width)
        self.slots = [Slot(identity.type) for identity in identities]
        self._set(identities)

    def _set(self, value: Partial) -> None:
        self.value = value
        for slot, part in zip(self.slots, value, strict=False):
            self.w.set(slot, part)

    def get(self) -> Partial | None:
        return [self.w.get(slot) for slot in self.slots] or self.value

    def include(self, terms: Partial) -> None:
        self._set(self.reduction.include(self.get(), terms))

    @contextmanager
    def block(self) -> Iterator[None]:
        """What is included inside is totalled by itself first."""
        outer = self.slots
        self._start()
        yield
        block, self.slots = self.get() or (), outer
        self._set(self.reduction.combine(self.get() or (), block))


class TileReduction:
    """One `tile_reduce`, whose operands are ready for `nest`."""

    def __init__(self, elements: Elements, op: Op, nest: Nest, weight: int | None) -> None:
        """`weight` is that of one vector of the operands. None: gathering it hides all latency."""
        self.elements, self.w, self.nest = elements, elements.w, nest
        self.fold: Fold = op.attr
        _, self.identities, self.tiles, self.captured = self.fold.operands(op)
        self.limits = limits_of(op)
        self.group = 1  # totals that go side by side in a row
        if weight is not None and not nest.unrolled and self.fold.body.only_computes:
            self._interleave(weight)

    def _interleave(self, weight: int) -> None:
        """In one wide vector, the steps of several chains alternate, and hide their latency."""
        nest, target, along = self.nest, self.w.target, self.nest.axis == self.fold.axis
        size = nest.sizes[nest.axis]
        light = weight <= _LIGHT and not nest.seldom
        few = size < _SHORT_ROW * target.lanes or (light and size == _SHORT_ROW * target.lanes)
        if not target.serial or (along and few):
            self.group = 4 if light else 2
            return
        vectors = 4 if light and all(tile.dtype.bits < 64 for tile in self.tiles) else 2
        if along and light and self.fold.count <= 2 and not (nest.fetches or self.fold.in_order):
            # A core gets more from memory by reading several places by turns.
            rows = list(without(nest.sizes, nest.axis).values())
            if len(rows) == 1 and rows[0] > 1:
                nest.together = next(n for n in (4, 3, 2, 1) if rows[0] % n == 0)
            elif size >= _LONG_ROW:
                self.group, nest.apart = 4, True
            if nest.together * self.group > 1:
                vectors = max(vectors // (2 * self.fold.count), 1)
        nest.lanes = vectors * target.lanes

    def identity(self, width: int) -> Partial:
        return [self.w.splat(x, width) if width else x for x in self.identities]

    def combine(self, a: Partial, b: Partial) -> Partial:
        if self._is_extreme and a[0].type.width:
            return [self._extreme(self.fold.body.results[0].kind, a[0], b[0])]
        w, body, width = self.w, self.fold.body, a[0].type.width
        if not width or body.only_computes:
            return body.call(w, [*a, *b, *self.captured], width)
        each = [
            self.combine(*([w.extract(x, i) for x in side] for side in (a, b)))
            for i in range(width)
        ]
        return [w.pack(column) for column in zip(*each, strict=True)]

    @property
    def _kind(self) -> str | None:
        """That of the one op which combines two partial results, if it takes no more."""
        body, result = self.fold.body, self.fold.body.results[0]
        return result.kind if body.block.ops == [result] and result.args == body.params else None

    @property
    def _is_extreme(self) -> bool:
        floats = self.fold.body.results[0].dtype.is_float
        return self._kind in _BEATS and floats and self.w.target.serial

    def _extreme(self, kind: str, total: Op, term: Op) -> Op:
        """As `max` or `min`, but a NaN sets every bit. On a CPU that beats choosing it."""
        w, bits = self.w, Type(SIGNED[total.dtype.bits], total.type.width)
        best = w.select(w.apply("lt", *(total, term)[:: _BEATS[kind]]), term, total)
        ordered = w.apply("or", w.apply("le", term, total), w.apply("lt", total, term))
        nans = w.select(ordered, w.const(0, bits), w.const(-1, bits))
        return w.bitcast(w.apply("or", w.bitcast(best, bits.dtype), nans), total.dtype)

    def include(self, total: Partial | None, terms: Partial) -> Partial:
        if total and self.fold.in_order:
            return self.fold.in_order.call(self.w, [*total, *terms], terms[0].type.width)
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

    def _passes(
        self, totals: list[_Total], size: int, start: Int, stop: Int, step: int
    ) -> Iterator[Int]:
        """A loop over up to `size` places. Sums in blocks of blocks round as pairwise ones."""
        body, passes = self.fold.body.block.walk(), -(-size // step)
        spans: list[int] = []  # of the blocks, outermost first
        if passes > _BLOCK and any(op.kind in ("add", "fma") and op.dtype.is_float for op in body):
            depth = 2 if passes <= (2 * _BLOCK) ** 2 else 3
            block = _BLOCK
            while 2 * block**depth < passes:
                block *= 2
            spans = [step * block**level for level in range(depth - 1, 0, -1)]
        return self._blocks(totals, spans, start, stop, step)

    def _blocks(
        self, totals: list[_Total], spans: list[int], start: Int, stop: Int, step: int
    ) -> Iterator[Int]:
        w = self.w
        if not spans:
            yield from w.loop(start, stop, step)
            return
        for first in w.loop(start, stop, spans[0]):
            with ExitStack() as blocks:
                for total in totals:
                    blocks.enter_context(total.block())
                end = w.least(w.plus(first, spans[0]), stop)
                yield from self._blocks(totals, spans[1:], first, end, step)

    def across(self, results: Sequence[Storage]) -> None:
        """Vectors run along another axis, so each element has a total of its own."""
        w, axis, size = self.w, self.fold.axis, self.nest.sizes[self.fold.axis]
        nest = replace(self.nest, sizes=without(self.nest.sizes, axis), bounds={}, fetches=None)
        stop = size if nest.unrolled else self.limits.get(axis, size)
        at_a_time = self.group * (nest.lanes or w.target.lanes)
        for row in nest.rows():
            for run, outer in nest.runs(row, self.group):
                totals = [_Total(self, width, not nest.unrolled) for _, width in run]
                for index in (
                    range(size) if nest.unrolled else self._passes(totals, size, 0, stop, 1)
                ):
                    visit = Visit(nest.axis, outer.inside, {axis: stop})
                    if fetches := self.nest.fetches:
                        fetches.advance(max(1, math.prod(self.nest.sizes.values()) // at_a_time))
                    for total, (place, width) in zip(totals, run, strict=True):
                        total.include(self._terms({**place, axis: index}, width, visit))
                for total, (place, _) in zip(totals, run, strict=True):
                    for result, part in zip(results, total.get() or (), strict=True):
                        result.write(w, place, nest.axis, part)

    def _rows(self, rows: Sequence[Place]) -> list[Partial]:
        """For each of these rows, which are read by turns, one vector of its partial results."""
        nest, size = self.nest, self.nest.sizes[self.nest.axis]
        widest = chunks(size, nest.lanes or self.w.target.lanes)[0][1]
        count = min(self.group, max(1, size // (2 * widest or 1)))
        totals = [[_Total(self, widest, not nest.unrolled) for _ in range(count)] for _ in rows]
        rests: list[list[list[Op]]] = [[[] for _ in self.identities] for _ in rows]
        loop = partial(
            self._passes,
            [total for own in totals for total in own],
            size // count if nest.apart else size,
        )
        for run, visit in nest.runs(rows[-1], count, loop=loop):
            for row, own, rest in zip(rows, totals, rests, strict=True):
                for total, (place, width) in zip(own, run, strict=False):
                    terms = self._terms({**place, **row}, width, visit)
                    if width == widest:
                        total.include(terms)
                        continue
                    for elements, part in zip(rest, self.include(None, terms), strict=True):
                        elements += [self.w.extract(part, i) for i in range(width)] or [part]
        return [self._joined(*pair, widest) for pair in zip(totals, rests, strict=True)]

    def _joined(self, totals: list[_Total], rest: list[list[Op]], width: int) -> Partial:
        partials = [value for total in totals if (value := total.get())]
        if rest[0]:
            pairs = zip(rest, self.identities, strict=True)
            partials.append([self.w.pack([*xs, *[x] * (width - len(xs))]) for xs, x in pairs])
        return self._number(self._tree(partials), self.w.target.lanes)

    def _number(self, value: Partial, down_to: int = 0) -> Partial:
        """Fold a vector in halves, to a number or to a vector of that width."""
        w, first = self.w, value[0]
        if not down_to and first.type.width and first.dtype is bool_ and self._kind in _OF_MASKS:
            return [w.pure("reduce", bool_.scalar, first, attr=self._kind)]
        while (width := value[0].type.width) > down_to:
            halves = range(width // 2), range(width // 2, width)
            low, high = (
                [w.permute(x, x, half) if width > 2 else w.extract(x, half[0]) for x in value]
                for half in halves
            )
            value = self.combine(low, high)
        return value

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
        return self._number(self._rows([{}])[0])

    def along(self, results: Sequence[Storage], allocate: Allocate) -> None:
        """Vectors run along the axis, so each row ends in folding one."""
        w, nest, lanes = self.w, self.nest, self.w.target.lanes
        rest, axis = without(nest.sizes, nest.axis), results[0].axis
        short = lanes <= nest.sizes[nest.axis] <= _SHORT_ROW * lanes
        if not nest.unrolled and not (short and rest[axis] >= lanes):
            together = nest.together
            for first in replace(nest, sizes={**nest.sizes, axis: rest[axis] // together}).rows():
                start = w.times(first[axis], together)
                rows = [{**first, axis: w.plus(start, i)} for i in range(together)]
                for row, value in zip(rows, self._rows(rows), strict=True):
                    for result, part in zip(results, self._number(value), strict=True):
                        result.write(w, row, axis, part)
            return
        square = {axis: min(rest[axis], lanes), _LANE: lanes}
        aside = [allocate(square, x.dtype, _LANE) for x in self.identities if not nest.unrolled]
        for place, width, _ in Nest(w, rest, axis, nest.unrolled).pieces():
            partials = []
            for i in w.loop(0, width or 1, unrolled=nest.unrolled):
                partials += self._rows([{**place, axis: w.plus(place[axis], i)}])
                for memory, part in zip(aside, partials[-1], strict=False):
                    memory.write(w, {axis: i, _LANE: 0}, _LANE, part)
            if aside:
                places = [{axis: i, _LANE: 0} for i in range(width or 1)]
                partials = [[x.read(w, at, _LANE, lanes) for x in aside] for at in places]
            side = partials[0][0].type.width
            if side and width == side:
                folded = self._numbers(partials)
            elif side and width > side:
                squares = [self._numbers(partials[at:][:side]) for at in range(0, width, side)]
                folded = [
                    w.pack([w.extract(x, i) for x in column for i in range(side)])
                    for column in zip(*squares, strict=True)
                ]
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
    widest = chunks(nest.sizes[axis], w.target.lanes)[0][1]
    for row in nest.rows():
        w.set(total := Slot(Type(op.dtype, widest)), w.const(0, total.type))
        for [(place, width)], visit in nest.runs(row):
            within = _running_sums(w, elements.piece(tile, place, width, visit))
            before = w.get(total)
            last = w.permute(within, within, [width - 1] * widest) if width else within
            w.set(
                total,
                w.apply("add", before, w.splat(last, widest) if widest and not width else last),
            )
            if width != widest:
                before = w.permute(before, before, range(width)) if width else w.extract(before, 0)
            result.write(w, place, axis, w.apply("add", before, within))


def _running_sums(w: TileWriter, vector: Op) -> Op:
    """The upper half of each run adds the last of the lower half, in ever longer runs.

    So each sum is `before + within`, where `before` is the very float that the part before ended
    on. Rounding keeps order, so sums of non-negative terms cannot fall, and none moves at a zero.
    """
    width = vector.type.width
    for half in (1 << level for level in range(width.bit_length() - 1)):
        lasts = [(i & -half) - 1 if i & half else width + i for i in range(width)]
        vector = w.apply("add", vector, w.permute(vector, w.const(0, vector.type), lasts))
    return vector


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
