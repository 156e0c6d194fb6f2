"""A product of spread tiles. Its operands reach the units that need them through shared memory."""

from __future__ import annotations

from dataclasses import replace

from rooftile.ir.nodes import Op, Slot
from rooftile.ir.passes.tiles.spreading.exchange import (
    Posted,
    Posting,
    SpreadTile,
    room_for,
    runs_along,
)
from rooftile.ir.passes.tiles.spreading.layouts import AxisLayout, Layout, own_sizes
from rooftile.ir.passes.tiles.spreading.tiles import TeamTiles
from rooftile.ir.tiles import Addressing, Contraction, Int, real_limits, sizes_of, tile_type
from rooftile.ir.types import i32


class TeamProducts:
    """`room` is the shared memory that one team's operands may take."""

    def __init__(self, tiles: TeamTiles, room: int) -> None:
        self.tiles, self.exchange, self.w, self.room = tiles, tiles.exchange, tiles.w, room
        self._ready: dict[tuple[Op, int], Op | Posted] = {}
        self._frugal = sum(self._bytes(op) for op in tiles.on_matrices) > room

    def _bytes(self, op: Op, depth: int = 0) -> int:
        summed, dtype = op.attr.summed, op.args[0].dtype
        sides = [sizes_of(side) | ({summed: depth} if depth else {}) for side in op.args[:2]]
        return dtype.itemsize * sum(max(room_for(x, axis, dtype)[1] for axis in x) for x in sides)

    def _edge(self, op: Op, side: int) -> dict[str, Int]:
        """Past which an operand must be made 0 for matrix instructions, which sum all of it."""
        tile, summed = op.args[side], op.attr.summed
        edge = real_limits({summed: op.attr.limits(op)[summed]}, sizes_of(tile))
        if tile.kind == "tile_load" and tile.args[0].constant == 0:
            if edge.items() <= real_limits(Addressing.of(tile).limits, sizes_of(tile)).items():
                return {}
        return edge if self.tiles.on_matrices[op] else {}

    def _operand(self, op: Op, side: int) -> SpreadTile:
        tile = self.tiles.spread(op.args[side])
        if edge := self._edge(op, side):
            mask, zero = self.tiles.unit.within(tile.layout, edge), self.w.const(0, tile.own.type)
            tile = tile._replace(own=self.w.select(mask, tile.own, zero))
        return tile

    def _posting(self, op: Op, side: int) -> Posting:
        tile, product = self._operand(op, side), self.tiles.on_matrices[op]
        if product:
            return Posting(tile, product.dense(side), product.grouped)
        return Posting(tile, runs_along(tile.layout))

    def _make_ready(self, op: Op, sides: list[int], lasting: bool) -> None:
        product = self.tiles.on_matrices[op]
        if product and not product.grouped and product.left in sides:
            left = self.exchange.converted(self._operand(op, product.left), product.left_layout)
            self._ready[op, product.left] = left
            sides = [side for side in sides if side != product.left]
        if sides:
            posted = self.exchange.post([self._posting(op, side) for side in sides], lasting)
            self._ready.update(zip([(op, side) for side in sides], posted, strict=True))

    def hoist(self, tile: Op) -> None:
        """Get a tile ready, where it is made, for the products in loops that it is not in."""
        graph = self.tiles.graph
        for op in graph.users[tile] if not self._frugal else ():
            if op.kind == "tile_dot" and len(graph.loops[op]) > len(graph.loops[tile]):
                side = op.args.index(tile)
                edge = [n for n in self._edge(op, side).values() if isinstance(n, Op)]
                if all(graph.position.get(n, -1) < graph.position[tile] for n in edge):
                    self._make_ready(op, [side], lasting=True)

    def sum_of(self, op: Op) -> Op | None:
        """The addition that matrix instructions make as well, by starting from its other term."""
        [user, *others] = self.tiles.graph.users[op]
        adds = user.kind == "add" and user.block is op.block and not others
        last = adds and max(user.args, key=self.tiles.graph.position.__getitem__) is op
        first = adds and not any(arg.kind == "tile_dot" for arg in user.args if arg is not op)
        alone = (first or last) and user.args[0] is not user.args[1]
        return user if alone and self.tiles.on_matrices[op] else None

    def multiply(self, op: Op, total: Op | None = None) -> None:
        """Make a product, or the `total` that is its `sum_of`."""
        product, layout = self.tiles.on_matrices[op], self.tiles.product_layout(op)
        depth = size = sizes_of(op.args[0])[op.attr.summed]
        while not product and depth > 1 and self._bytes(op, depth) > self.room:
            depth = -(-depth // 2)
        if depth < size:
            self.tiles.define(op, self._in_parts(op, layout, depth), layout)
            return
        addend = total and self.tiles.own(total.args[total.args[0] is op], layout)
        self._make_ready(op, [side for side in (0, 1) if (op, side) not in self._ready], False)
        first = product.left if product else 0
        left, right = self._ready[op, first], self._ready[op, 1 - first]
        assert isinstance(right, Posted)
        if isinstance(left, Op):
            assert product is not None
            own = product.by_plane(self.tiles.unit, left, right, addend)
        elif product:
            own = product.by_group(self.tiles.unit, left, right, addend)
        else:
            own = self._by_unit(op, layout, [left, right], op.attr.limits(op)[op.attr.summed])
        self.tiles.define(total or op, own, layout)

    def _by_unit(self, op: Op, layout: Layout, posted: list[Posted], limit: Op) -> Op:
        """Each unit multiplies the rows and the columns that its sums need."""
        w, summed = self.w, op.attr.summed
        whole = AxisLayout(posted[0].sizes[summed])
        sides = [
            self.exchange.read(x, {axis: layout.get(axis, whole) for axis in x.sizes})
            for x in posted
        ]
        [name], sizes = whole.parts(summed), sizes_of(sides[0]) | sizes_of(sides[1])
        limits = [limit if axis == name else w.const(size, i32) for axis, size in sizes.items()]
        type = tile_type(op.dtype, own_sizes(layout))
        return w.pure("tile_dot", type, *sides, *limits, attr=Contraction(name, tuple(sizes)))

    def _in_parts(self, op: Op, layout: Layout, depth: int) -> Op:
        """For operands that do not fit shared memory whole."""
        w, summed = self.w, op.attr.summed
        postings, limit = [self._posting(op, side) for side in (0, 1)], op.attr.limits(op)[summed]
        w.set(total := Slot(tile_type(op.dtype, own_sizes(layout))), w.const(0, total.type))
        for first in w.loop(0, w.at(limit), depth):
            posted = self.exchange.post(
                [replace(x, window=(summed, first, depth)) for x in postings]
            )
            left = w.narrow(w.least(depth, w.apply("sub", w.at(limit), w.at(first))))
            part = self._by_unit(op, layout, posted, left)
            w.set(total, w.apply("add", w.get(total), part))
        return w.get(total)
