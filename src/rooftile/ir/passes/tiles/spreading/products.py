"""A product of spread tiles. Its operands reach the units that need them through shared memory."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace

from rooftile.ir.nodes import Op, Slot
from rooftile.ir.passes.tiles.spreading import stages
from rooftile.ir.passes.tiles.spreading.exchange import (
    Posted,
    Posting,
    SpreadTile,
    room_for,
    runs_along,
)
from rooftile.ir.passes.tiles.spreading.layouts import AxisLayout, Layout, own_sizes
from rooftile.ir.passes.tiles.spreading.matrices import MatrixProduct
from rooftile.ir.passes.tiles.spreading.tiles import TeamTiles
from rooftile.ir.tiles import Addressing, Contraction, Int, real_limits, sizes_of, tile_type
from rooftile.ir.types import i32

_ROOMY_WORDS = 160  # of a unit's 255 registers, that products may keep for themselves


class TeamProducts:
    """`room` is the shared memory that one team's operands may take."""

    def __init__(self, tiles: TeamTiles, room: int) -> None:
        self.tiles, self.exchange, self.w, self.room = tiles, tiles.exchange, tiles.w, room
        self._ready: dict[tuple[Op, int], Op | Posted] = {}
        self._frugal = self._needed_to_hoist() > room
        products = [x for x in tiles.on_matrices.values() if x]
        hoisted = [x for x in products if self._is_invariant(x.op, x.left)]
        held = sum(x.words[0] for x in products) + sum(x.words[1] for x in hoisted)
        self._crowded = held > _ROOMY_WORDS

    def _bytes(self, op: Op, sides: Iterable[int] = (0, 1), depth: int = 0) -> int:
        summed, dtype = op.attr.summed, op.args[0].dtype
        each = [sizes_of(op.args[side]) | ({summed: depth} if depth else {}) for side in sides]
        return dtype.itemsize * sum(max(room_for(x, axis, dtype)[1] for axis in x) for x in each)

    def _is_invariant(self, op: Op, side: int) -> bool:
        """Whether an operand is made outside a loop that the product is in."""
        loops = self.tiles.graph.loops
        return len(loops[op]) > len(loops[op.args[side]])

    def _needed_to_hoist(self) -> int:
        """Invariant operands keep their shared memory, and the others take turns."""
        lasting, passing = 0, 0
        for op in self.tiles.on_matrices:
            posted = [side for side in (0, 1) if not self._in_place(op, side)]
            kept = [side for side in posted if self._is_invariant(op, side)]
            others = [x for x in posted if x not in kept and not self._is_fragments(op, x)]
            lasting += self._bytes(op, kept)
            passing = max(passing, self._bytes(op, others))
        return lasting + passing

    def _in_place(self, op: Op, side: int) -> Posted | None:
        """The stage that matrix instructions read an operand from, if they can."""
        product, tile = self.tiles.on_matrices[op], op.args[side]
        if not product or tile not in self.tiles.staying or self._edge(op, side):
            return None
        return stage if product.reads(side, stage := stages.stage_of(tile)) else None

    def _is_fragments(self, op: Op, side: int) -> bool:
        """Whether each unit has what its instructions take of an operand, or can make that."""
        product, tile = self.tiles.on_matrices[op], op.args[side]
        if not product or side != product.left:
            return False
        return tile in self.tiles.staying or self.tiles.layout_of(tile) == product.left_layout

    def _edge(self, op: Op, side: int) -> dict[str, Int]:
        """Past which an operand must be made 0 for matrix instructions, which sum all of it."""
        tile, summed = op.args[side], op.attr.summed
        edge = real_limits({summed: op.attr.limits(op)[summed]}, sizes_of(tile))
        if tile.kind == "tile_load" and tile.args[0].constant == 0:
            if edge.items() <= real_limits(Addressing.of(tile).limits, sizes_of(tile)).items():
                return {}
        return edge if self.tiles.on_matrices[op] else {}

    def _operand(self, op: Op, side: int, layout: Layout | None = None) -> SpreadTile:
        given = op.args[side]
        if layout is None:
            tile = self.tiles.spread(given)
        else:
            tile = SpreadTile(self.tiles.own(given, layout), layout, sizes_of(given))
        if edge := self._edge(op, side):
            mask, zero = self.tiles.unit.within(tile.layout, edge), self.w.const(0, tile.own.type)
            tile = tile._replace(own=self.w.select(mask, tile.own, zero))
        return tile

    def _posting(self, op: Op, side: int) -> Posting:
        tile, product = self._operand(op, side), self.tiles.on_matrices[op]
        if product:
            return Posting(tile, product.dense(side), product.grouped)
        return Posting(tile, runs_along(tile.layout))

    def _stays_in_registers(self, product: MatrixProduct, lasting: bool) -> bool:
        """Of a left operand. Only a plane group reads shared memory at no cost."""
        if lasting:
            return not (product.grouped or self._crowded)
        as_it_is = self._is_fragments(product.op, product.left)
        return as_it_is or (self._frugal and not product.grouped)

    def _make_ready(self, op: Op, sides: list[int], lasting: bool) -> None:
        product = self.tiles.on_matrices[op]
        for side in sides:
            if stage := self._in_place(op, side):
                self._ready[op, side] = stage
            elif product and side == product.left and self._stays_in_registers(product, lasting):
                self._ready[op, side] = self._operand(op, side, product.left_layout).own
        if sides := [side for side in sides if (op, side) not in self._ready]:
            posted = self.exchange.post([self._posting(op, side) for side in sides], lasting)
            self._ready.update(zip([(op, side) for side in sides], posted, strict=True))

    def hoist(self, tile: Op) -> None:
        """Get a tile ready, where it is made, for the products in loops that it is not in."""
        graph = self.tiles.graph
        for op in graph.users[tile] if not self._frugal else ():
            if op.kind == "tile_dot" and self._is_invariant(op, side := op.args.index(tile)):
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
        product = self.tiles.on_matrices[op]
        # A running sum of 8-bit floats keeps only about 14 bits, so it is better added apart.
        return user if alone and product and not product.kind.startswith("f8") else None

    def multiply(self, op: Op, total: Op | None = None) -> None:
        """Make a product, or the `total` that is its `sum_of`."""
        product, layout = self.tiles.on_matrices[op], self.tiles.product_layout(op)
        depth = size = sizes_of(op.args[0])[op.attr.summed]
        while not product and depth > 1 and self._bytes(op, depth=depth) > self.room:
            depth = -(-depth // 2)
        if depth < size:
            self.tiles.define(op, self._in_parts(op, layout, depth), layout)
            return
        addend = total and self.tiles.own(total.args[total.args[0] is op], layout)
        self._make_ready(op, [side for side in (0, 1) if (op, side) not in self._ready], False)
        first = product.left if product else 0
        left, right = self._ready[op, first], self._ready[op, 1 - first]
        assert isinstance(right, Posted)
        if product:
            multiply = product.by_group if product.grouped else product.by_plane
            own = multiply(self.tiles.unit, left, right, addend)
        else:
            assert isinstance(left, Posted)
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
