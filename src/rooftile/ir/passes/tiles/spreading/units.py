"""One unit's view of its team: where its elements lie, and how it moves them."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

from rooftile.ir.messages import Site
from rooftile.ir.nodes import Op, Slot
from rooftile.ir.passes.tiles.spreading.layouts import Digit, Layout, own_sizes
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
    real_limits,
    sizes_of,
    tile_type,
)
from rooftile.ir.types import bool_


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

    def within(self, layout: Layout, limits: Mapping[str, Int]) -> Op:
        """The mask of its elements that lie below these limits. It is a scalar if all do."""
        w, own = self.w, own_sizes(layout)
        masks = [
            below(w, self.places(layout, axis), w.narrow(limit), own)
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
        # Masked accesses are not vectors on a GPU, so the edge has code of its own.
        inside = w.all(w.less(sizes[axis] - 1, limit) for axis, limit in limits.items())
        result = Slot(tile_type(how.buffer.dtype, own))
        with w.when(self.is_first_holder(layout) if kind == "tile_store" else w.const(True, bool_)):
            for whole in w.branches(inside):
                edges = self.within(layout, {**sizes, **({} if whole else limits)})
                mask = both(w, [given.mask, edges], own)
                moved = part._replace(mask=mask).emit(w, kind, how, own, site)
                if kind == "tile_load" and inside.constant is None:
                    w.set(result, moved)
        return w.get(result) if kind == "tile_load" and inside.constant is None else moved

    def shuffled(self, value: Op, lanes: int) -> Op:
        """The scalar or the tile of the unit whose lane differs by these bits."""
        w = self.w
        source = w.apply("xor", w.at(self.lane), w.index(lanes))
        elements = [
            w.effect("plane_shuffle", element, source, type=element.type)
            for element in elements_of(w, value)
        ]
        return tile_of(w, sizes_of(value), elements)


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
