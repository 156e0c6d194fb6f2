"""The tiles of one team: the layout of each, and one unit's part of it in any layout."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable

from rooftile.ir.nodes import Op
from rooftile.ir.passes.tiles.graph import Graph, tile_operands
from rooftile.ir.passes.tiles.spreading import stages
from rooftile.ir.passes.tiles.spreading.exchange import SharedExchange, SpreadTile
from rooftile.ir.passes.tiles.spreading.holders import Holders
from rooftile.ir.passes.tiles.spreading.layouts import Layout, dealt, own_sizes, restricted
from rooftile.ir.passes.tiles.spreading.matrices import MatrixProduct
from rooftile.ir.rewriting import rebuild
from rooftile.ir.tiles import Shape, Sizes, broadcast, dense_axis, is_tile, sizes_of, tile_type

_PRODUCT_WAYS = 8  # units along a product's columns, which leaves each a squarer block


class TeamTiles:
    def __init__(self, exchange: SharedExchange, holders: Holders, graph: Graph) -> None:
        self.exchange, self.w, self.unit, self.graph = exchange, exchange.w, exchange.unit, graph
        self.made: dict[Op, SpreadTile] = {}
        self.on_matrices = {
            op: MatrixProduct.of(op, holders.team, self.unit.plane_dim, self.w.target)
            for op in holders.ops
            if op.kind == "tile_dot"
        }
        self.staying = stages.staying(holders.ops, graph)
        self._layouts = self._infer(holders.ops)

    def _fresh(self, sizes: Sizes, dense: str | None = None, run: int = 0, **how: int) -> Layout:
        dense, run = dense or max(sizes, key=sizes.__getitem__), run or self.w.target.lanes
        return dealt(sizes, dense, self.unit.team, self.unit.plane_dim, run, **how)

    def product_layout(self, op: Op) -> Layout:
        if product := self.on_matrices[op]:
            return product.layout
        sizes = sizes_of(op)
        own = [axis for axis in sizes_of(op.args[1]) if axis in sizes] or sizes
        dense = max(own, key=sizes.__getitem__)
        layout = self._fresh(sizes, dense, dense_ways=_PRODUCT_WAYS)
        return {**layout, dense: layout[dense].blocked()}

    def _infer(self, ops: list[Op]) -> dict[Hashable, Layout]:
        """Products come first, then larger tiles. One that is a side of those is held as in them.

        A family's tiles include all that its slots ever hold, so this sees through loops.
        """
        families: dict[Hashable, list[Op]] = defaultdict(list)
        for op in ops:
            if _sizes(op) and op.kind != "tile_piece":
                families[self.graph.families[op]].append(op)

        def rank(family: Hashable) -> tuple[bool, int, int]:
            first, sizes = families[family][0], _sizes(families[family][0])
            count = int(tile_type(first.dtype, sizes).width)
            return not any(op.kind == "tile_dot" for op in families[family]), -count, -len(sizes)

        layouts: dict[Hashable, Layout] = {}
        earlier: list[tuple[Sizes, Layout]] = []
        for family in sorted(families, key=rank):
            members, sizes = families[family], _sizes(families[family][0])
            larger = (layout for whole, layout in earlier if sizes.items() <= whole.items())
            if product := next((op for op in members if op.kind == "tile_dot"), None):
                layout = self.product_layout(product)
            elif taker := self._taken_from_registers(members):
                layout = taker.left_layout
            elif not (layout := restricted(found, sizes) if (found := next(larger, None)) else {}):
                layout = self._fresh(sizes, self._dense(members), self._run(members))
                scanned = [op.attr for op in members if op.kind == "tile_scan"]
                layout = {**layout, **{axis: layout[axis].blocked() for axis in scanned}}
            layouts[family] = layout
            earlier.append((sizes, layout))
        return layouts

    def _taken_from_registers(self, members: list[Op]) -> MatrixProduct | None:
        """The product whose left operand is one of these, if no access to an array has a say."""
        moves = ("tile_load", "tile_store", "tile_apply", "tile_scan")
        if any(op.kind in moves and not stages.is_staged(op) for op in members):
            return None
        products = filter(None, self.on_matrices.values())
        return next((x for x in products if x.op.args[x.left] in members), None)

    def _run(self, members: list[Op]) -> int:
        """As many neighbours as fill a GPU's widest access to these tiles' narrowest array."""
        moved = [op.attr.buffer for op in members if op.kind in ("tile_load", "tile_store")]
        narrow = any(buffer.dtype.itemsize < 4 for buffer in moved) and not self.w.target.serial
        return self.w.target.lanes * (2 if narrow else 1)

    def _dense(self, members: list[Op]) -> str | None:
        """In the memory that these tiles come from or go to, or else those that they repeat."""
        repeated = [op.args[0] for op in members if op.kind == "tile_broadcast"]
        repeated = [op.args[0] if op.kind == "cast" else op for op in repeated]
        for op in [*members, *sorted(repeated, key=lambda op: -int(op.type.width))]:
            if op.kind in ("tile_load", "tile_store") and (axis := dense_axis(op)):
                return axis
            if op.kind == "tile_apply" and op.attr.along:
                return str(op.attr.along)
        return None

    def layout_of(self, op: Op) -> Layout:
        """That of the tile that an op gives, or else of those that it takes."""
        return self._layouts.get(self.graph.families[op]) or self._fresh(_sizes(op))

    def define(self, op: Op, own: Op, layout: Layout) -> None:
        self.made[op] = SpreadTile(own, layout, sizes_of(op))
        self.w.wholes[Shape(sizes_of(own))] = sizes_of(op)

    def spread(self, op: Op) -> SpreadTile:
        """In the layout that it has."""
        if op in self.made:
            return self.made[op]
        layout = self.layout_of(op)
        return SpreadTile(self.own(op, layout), layout, sizes_of(op))

    def own(self, op: Op, layout: Layout) -> Op:
        """This unit's part of a tile. A scalar stays as it is."""
        if not is_tile(op):
            return op
        if op in self.graph.free:
            places = {axis: self.unit.places(layout, axis) for axis in layout}
            return self._made_anew(op, places, own_sizes(layout))
        if op in self.staying:
            return self.exchange.read(stages.stage_of(op), layout)
        if op.kind == "tile_broadcast":
            inner = self.own(op.args[0], restricted(layout, sizes_of(op.args[0])))
            return broadcast(self.w, inner, own_sizes(layout))
        return self.exchange.converted(self.made[op], layout)

    def _made_anew(self, op: Op, places: dict[str, Op], sizes: Sizes) -> Op:
        """A free tile, at these places."""
        w = self.w
        if op.kind == "splat":
            return broadcast(w, op.args[0], sizes)
        if op.kind == "tile_iota":
            return broadcast(w, places[next(iter(sizes_of(op)))], sizes)
        if op.kind == "tile_slice":
            places = {axis: self._sliced(places.get(axis), at) for axis, at in op.attr}
        args = tuple([self._made_anew(arg, places, sizes) for arg in op.args])
        if op.kind in ("tile_slice", "tile_broadcast"):
            return args[0]
        return rebuild(w, Op(op.kind, tile_type(op.dtype, sizes), args, op.attr))

    def _sliced(self, places: Op | None, taken: int | range) -> Op:
        w = self.w
        if isinstance(taken, int):
            return w.narrow(taken)
        assert places is not None
        scaled = w.apply("mul", places, w.const(taken.step, places.type))
        return w.apply("add", scaled, w.const(taken.start, places.type))


def _sizes(op: Op) -> Sizes:
    return sizes_of(op) or next(map(sizes_of, tile_operands(op)), {})
