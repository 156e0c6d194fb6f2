"""One unit's view of its team: where its elements lie, and how it moves them."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from rooftile.ir.messages import Site
from rooftile.ir.nodes import Buffer, Op, Slot
from rooftile.ir.passes.tiles.spreading.layouts import Digit, Layout, own_sizes, run_axis
from rooftile.ir.passes.tiles.writer import TileWriter
from rooftile.ir.tiles import (
    Addressing,
    Int,
    Sizes,
    Team,
    Transfer,
    below,
    broadcast,
    chunks,
    iota,
    is_tile,
    real_limits,
    sizes_of,
    tile_type,
    without,
)
from rooftile.ir.types import UNSIGNED, bool_, u32

_MOST_UNROLLED = 128  # elements of one unit


def plane_among(w: TileWriter, team: Team, planes: int) -> Int:
    """This plane's place in a run of so many working ones."""
    if planes == 1:
        return 0
    plane = w.at(w.plus(w.leaf("plane"), -team.working.start))
    return plane if planes == w.program.planes else w.apply("mod", plane, w.index(planes))


class Unit:
    def __init__(self, w: TileWriter, team: Team) -> None:
        self.w, self.team, self.plane_dim = w, team, w.program.plane_dim

    @property
    def lane(self) -> Int:
        return self.w.leaf("lane") if self.plane_dim > 1 else 0

    def digit(self, digit: Digit) -> Op:
        w, divisor = self.w, digit.divisor
        number, count = self.lane, self.plane_dim
        if divisor >= self.plane_dim:
            number, count = plane_among(w, self.team, self.team.planes), self.team.planes
            divisor //= self.plane_dim
        value = w.apply("floordiv", w.at(number), w.index(divisor))
        return (
            value if divisor * digit.radix >= count else w.apply("mod", value, w.index(digit.radix))
        )

    def offset(self, digits: Iterable[Digit]) -> Int:
        return self.w.plus(*(self.w.times(self.digit(digit), digit.weight) for digit in digits))

    def is_first_holder(self, layout: Layout) -> Op:
        """Of the units that hold the same elements."""
        w, planes = self.w, self.team.planes
        digits = [x._replace(weight=x.divisor) for split in layout.values() for x in split.digits]
        if math.prod(digit.radix for digit in digits) == planes * self.plane_dim:
            return w.const(True, bool_)
        unit = w.plus(w.times(plane_among(w, self.team, planes), self.plane_dim), self.lane)
        return w.apply("eq", w.at(self.offset(digits)), w.at(unit))

    def places(self, layout: Layout, axis: str, skipping: str = "") -> Op:
        """The index along an axis of each element that it holds, as i32s."""
        w, split = self.w, layout[axis]
        parts = {name: part for name, part in split.parts(axis).items() if name != skipping}
        sizes = {name: size for name, (size, _) in parts.items()}
        places = broadcast(w, w.narrow(self.offset(split.digits)), sizes)
        for name, (size, weight) in parts.items():
            steps = iota(w, name, size)
            steps = w.apply("mul", steps, w.const(weight, steps.type))
            places = w.apply("add", places, broadcast(w, steps, sizes))
        return places

    def within(self, layout: Layout, limits: Mapping[str, Int], skipping: str = "") -> Op:
        """The mask of its elements that lie below these limits. It is a scalar if all do."""
        w, own = self.w, without(own_sizes(layout), skipping)
        masks = [
            below(w, self.places(layout, axis, skipping), w.narrow(limit), own)
            for axis, limit in limits.items()
            if isinstance(limit, Op) or limit < layout[axis].reach
        ]
        return both(w, masks, own)

    def move(
        self,
        kind: str,
        how: Transfer,
        given: Addressing,
        layout: Layout,
        sizes: Sizes,
        site: Site | None = None,
    ) -> Op:
        """Its part of a load or a store, whose tiles among `given` are its own already."""
        w, own = self.w, own_sizes(layout)
        strides = {
            name: w.at(w.times(given.strides[axis], weight))
            for axis in how.axes
            for name, (_, weight) in layout[axis].parts(axis).items()
        }
        corner = (w.times(self.offset(layout[a].digits), given.strides[a]) for a in how.axes)
        part = given._replace(start=w.at(w.plus(given.start, *corner)), strides=strides, limits={})
        how = replace(how, axes=tuple(strides), team=None)
        limits = real_limits(given.limits, sizes)
        runs = _Runs.of(w, how, part, own, layout, sizes)
        # Masked accesses are not vectors on a GPU, so the edge has code of its own.
        inside = w.all(w.less(sizes[axis] - 1, limit) for axis, limit in limits.items())
        result = Slot(tile_type(how.buffer.dtype, own))

        def ways() -> Iterator[Op | None]:
            for whole in w.branches(inside):
                edges = {**sizes, **({} if whole else limits)}
                if not runs or (
                    whole and runs.width <= w.target.lanes and not is_tile(part.offsets)
                ):
                    fit = w.const(False, bool_)
                else:
                    fit = w.const(True, bool_) if whole else runs.fit(limits)
                for by_runs in w.branches(fit):
                    if runs and by_runs:
                        firsts = self.within(layout, edges, runs.axis)
                        yield runs.move(kind, firsts, given.start, site)
                    else:
                        mask = both(w, [given.mask, self.within(layout, edges)], own)
                        yield part._replace(mask=mask).emit(w, kind, how, own, site)

        several = inside.constant is None or (runs is not None and not inside.constant)
        branches = kind == "tile_load" and several
        with w.when(self.is_first_holder(layout) if kind == "tile_store" else w.const(True, bool_)):
            for moved in ways():
                if branches:
                    assert moved is not None
                    w.set(result, moved)
        return w.get(result) if branches else moved or given.value

    def shuffled(self, value: Op, lanes: int) -> Op:
        """The scalar or the tile of the unit whose lane differs by these bits."""
        w = self.w
        source = w.apply("xor", w.at(self.lane), w.index(lanes))
        elements = [
            w.effect("plane_shuffle", element, source, type=element.type)
            for element in elements_of(w, value)
        ]
        return tile_of(w, sizes_of(value), elements)


@dataclass(frozen=True)
class _Runs:
    """A GPU unit's part of a load or a store, as one access for each run of neighbours."""

    w: TileWriter
    buffer: Buffer
    part: Addressing
    own: Sizes
    dense: str

    @staticmethod
    def of(
        w: TileWriter, how: Transfer, part: Addressing, own: Sizes, layout: Layout, sizes: Sizes
    ) -> _Runs | None:
        plain = part.mask.constant is True and not how.adds and not w.target.serial
        if not plain or math.prod(own.values()) > _MOST_UNROLLED:
            return None
        offsets = part.offsets.args[0] if part.offsets.kind == "tile_broadcast" else part.offsets
        if offsets.constant != 0 and any(x.reach > sizes[axis] for axis, x in layout.items()):
            return None
        for axis, split in layout.items():
            dense = split.run > 1 and part.strides[run_axis(axis)].constant == 1
            one_access = split.run * how.buffer.dtype.itemsize <= 4 * w.target.lanes
            whole = sizes[axis] % split.run == 0 == split.run & (split.run - 1)
            if dense and one_access and whole and run_axis(axis) not in sizes_of(offsets):
                return _Runs(w, how.buffer, part._replace(offsets=offsets), own, axis)
        return None

    @property
    def axis(self) -> str:
        return run_axis(self.dense)

    @property
    def width(self) -> int:
        return self.own[self.axis]

    def fit(self, limits: Mapping[str, Int]) -> Op:
        """Whether these limits cut no run, and leave the tile its first."""
        w, aligned = self.w, self.buffer.alignment >= self.width * self.buffer.dtype.itemsize
        if not aligned or self.part.offsets.constant != 0:
            return w.const(False, bool_)
        rest = w.apply("and", w.at(limits.get(self.dense, 0)), w.index(self.width - 1))
        return w.all([w.less(rest, 1), *(w.less(0, limit) for limit in limits.values())])

    def move(self, kind: str, inside: Op, first: Op, site: Site | None) -> Op | None:
        """In place of a run that is not `inside`, the one at `first` is loaded.

        With no branch, all the loads are in flight before any is waited for.
        """
        w, part, others, loaded = self.w, self.part, without(self.own, self.axis), []
        for indices in itertools.product(*map(range, others.values())):
            place = dict(zip(others, indices, strict=True))
            steps = (w.times(at, part.strides[axis]) for axis, at in place.items())
            offset = w.at(w.plus(part.start, element_of(w, part.offsets, place), *steps))
            wanted = element_of(w, inside, place)
            if kind == "tile_load":
                run = w.load(self.buffer, w.select(wanted, offset, first), self.width, site=site)
                loaded += _or_else(w, wanted, run, part.value)
                continue
            items = [element_of(w, part.value, place | {self.axis: i}) for i in range(self.width)]
            with w.when(wanted):
                w.store(self.buffer, offset, w.pack(items), site=site)
        return tile_of(w, others | {self.axis: self.width}, loaded) if loaded else None


def _or_else(w: TileWriter, wanted: Op, run: Op, fill: Op) -> list[Op]:
    """The elements of a run, or fills. Those of 16 bits are chosen two at a time, as they lie."""
    items = [w.extract(run, i) for i in range(run.type.width)]
    if run.dtype.bits != 16 or wanted.constant or not w.target.matrix_instructions:
        return [w.select(wanted, item, fill) for item in items]
    pairs = (items[i : i + 2] for i in range(0, len(items), 2))
    words = [w.select(wanted, word_of(w, pair), word_of(w, [fill, fill])) for pair in pairs]
    halves = (w.apply("shr", word, w.const(shift, u32)) for word in words for shift in (0, 16))
    return [w.bitcast(w.cast(half, UNSIGNED[16]), run.dtype) for half in halves]


def word_of(w: TileWriter, elements: Sequence[Op]) -> Op:
    """The u32 that they make, with the first one low."""
    word = w.const(0, u32)
    for i, element in enumerate(elements):
        bits = w.cast(w.bitcast(element, UNSIGNED[element.dtype.bits]), u32)
        word = w.apply("or", word, w.apply("shl", bits, w.const(element.dtype.bits * i, u32)))
    return word


def both(w: TileWriter, masks: Sequence[Op], sizes: Sizes) -> Op:
    real = [broadcast(w, mask, sizes) for mask in masks if mask.constant is not True]
    for mask in real[1:]:
        real[0] = w.apply("and", real[0], mask)
    return real[0] if real else w.const(True, bool_)


def element_of(w: TileWriter, tile: Op, place: Mapping[str, int]) -> Op:
    """Along an axis that `place` lacks, the first."""
    sizes = sizes_of(tile)
    at = tuple([(axis, place.get(axis, 0)) for axis in sizes])
    return w.pure("tile_piece", tile.dtype.scalar, tile, attr=(at, at[-1][0])) if sizes else tile


def elements_of(w: TileWriter, tile: Op) -> list[Op]:
    sizes = sizes_of(tile)
    places = itertools.product(*map(range, sizes.values()))
    return [element_of(w, tile, dict(zip(sizes, place, strict=True))) for place in places]


def tile_of(w: TileWriter, sizes: Sizes, elements: Sequence[Op]) -> Op:
    """From its elements, with the last axis fastest."""
    if not sizes:
        return elements[0]
    length = list(sizes.values())[-1]
    vectors = [
        w.pack(elements[row + start :][:width]) if width else elements[row + start]
        for row in range(0, len(elements), length)
        for start, width in chunks(length, w.target.lanes)
    ]
    return w.pure("tile_pack", tile_type(elements[0].dtype, sizes), *vectors, attr=tuple(sizes))
