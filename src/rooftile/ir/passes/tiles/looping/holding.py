"""Puts off computing large tiles until loops need them, and holds those that cannot wait."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

from rooftile.ir.nodes import Op
from rooftile.ir.passes.tiles.certainty import Certainty
from rooftile.ir.passes.tiles.graph import tile_operands, weight
from rooftile.ir.passes.tiles.looping.ahead import Fetches, Prefetcher
from rooftile.ir.passes.tiles.looping.demand import Limits, limits_of
from rooftile.ir.passes.tiles.looping.elements import Elements, Storage, Visit
from rooftile.ir.passes.tiles.looping.fusion import Fusion
from rooftile.ir.passes.tiles.looping.nests import Nest
from rooftile.ir.passes.tiles.looping.overlap import ANYTHING, Memory, memory_of
from rooftile.ir.passes.tiles.looping.products import BlockedProduct, Blocking
from rooftile.ir.passes.tiles.looping.storage import (
    Place,
    Registers,
    Scratch,
    ScratchPool,
    Slots,
    pieces,
)
from rooftile.ir.passes.tiles.writer import TileWriter
from rooftile.ir.tiles import Sizes, dense_axis, sizes_of
from rooftile.ir.types import DType

_EPILOGUE = 12  # the weight of what may follow a product while its sums are in registers
_LIGHT_BODY = 8  # of a loop whose own counting would show
_LONG_CHAIN = 20
_STRAIGHT_PRODUCT = 1024  # multiply-adds of vectors
_MANY_VECTORS = 32  # which repay a second copy of their loops, with no masks
_FEW_READS = 2  # of an operand, which a packed copy would not repay


@dataclass
class Loops:
    """A nest whose operands are ready."""

    nest: Nest
    weight: int = 0  # of its body
    product: Op | None = None  # whose blocks stand in for the nest
    copies: dict[Op, Scratch] = field(default_factory=dict)  # of the tiles that it keeps
    body: list[Op] = field(default_factory=list)  # the tiles that it computes

    @property
    def gathers(self) -> bool:
        """Whether it loads its vectors an element at a time."""
        return any(
            op.kind == "tile_load" and dense_axis(op) is None and self.nest.axis in sizes_of(op)
            for op in self.body
        )

    @property
    def is_light(self) -> bool:
        return self.weight <= _LIGHT_BODY


class Holding:
    def __init__(self, w: TileWriter, fusion: Fusion) -> None:
        self.w, self.fusion, self.graph = w, fusion, fusion.graph
        self.elements = Elements(w)
        self.held = self.elements.held
        self.pool = ScratchPool(w)
        self.now, self._op = 0, self.graph.ops[0]  # a position, and the op there
        self.prefetcher = Prefetcher(w, self.graph)
        self._live: dict[Op, int] = {}  # each tile that has been made, with its last use
        self._taken: set[Memory] = set()  # scratch memory, by the current op
        self._packed: list[Op] = []  # held for the current op, and else never

    def advance(self, op: Op) -> None:
        self.now, self._op = self.graph.position[op], op
        self._live = {tile: last for tile, last in self._live.items() if last >= self.now}
        self._taken.clear()
        self.elements.spilled.clear()
        while self._packed:
            del self.held[self._packed.pop()]

    def define(self, op: Op) -> None:
        if not isinstance(self.held.get(op), Registers):
            self._live[op] = self.graph.last_use(op)

    def chain(self, *roots: Op) -> list[Op]:
        return self.fusion.chain(list(roots), self.held)

    def reads(self, *roots: Op) -> set[Memory]:
        found: set[Memory] = set()
        for op in self.chain(*roots):
            if isinstance(storage := self.held.get(op), Scratch):
                found.add(storage.buffer)
            elif storage is None and op.kind == "tile_load":
                memory = memory_of(op.attr.buffer)
                found |= {memory} if op.attr.buffer.space == "local" else {memory, ANYTHING}
        return found

    def protect(self, written: set[Memory], since: int) -> None:
        """Hold what is still to be used from `since` on, if it would read any of this memory."""
        for op in [op for op, last in self._live.items() if last >= since] if written else ():
            for part in self.chain(op):
                separate = part in self.fusion.kept or sizes_of(part) != sizes_of(op)
                if (part is op or separate) and self.reads(part) & written:
                    self.hold(part)

    def scratch(self, sizes: Sizes, dtype: DType, axis: str) -> Scratch:
        taken = self.pool.take(sizes, dtype, axis, self._taken | self.reads(*self._live))
        self._taken.add(taken.buffer)
        return taken

    def storage_for(self, op: Op, unrolled: bool) -> Storage:
        sizes, axis = sizes_of(op), self.direction(op)
        return Registers(sizes, axis) if unrolled else self.scratch(sizes, op.dtype, axis)

    def direction(self, op: Op) -> str:
        sizes = sizes_of(op)
        return self.fusion.directions.get(op) or max(sizes, key=sizes.__getitem__)

    def hold(self, op: Op, axis: str | None = None) -> None:
        """Compute a tile now, or copy it if it is held."""
        sizes, small, axis = sizes_of(op), op in self.fusion.small, axis or self.direction(op)
        self._taken |= self.reads(op)
        loops = self.prepare([op], sizes, axis, small, self.fusion.needed.get(op, {}), making=op)
        if not small:
            storage = self.scratch(sizes, op.dtype, axis)
            self.write(op, loops, storage)
            self.held[op] = storage
        elif any(isinstance(limit, Op) for _, limit in loops.nest.limits):
            self.write(op, loops, slots := Slots(sizes, op.dtype, axis, self.w.target.lanes))
            self.held[op] = slots.get(self.w)
        else:
            self.write(op, loops, registers := Registers(sizes, axis))
            self.held[op] = registers
        self.finish(loops)

    def write(self, op: Op, loops: Loops, into: Storage | Slots) -> None:
        for place, width, visit in self.pieces(loops):
            into.write(self.w, place, visit.axis, self.elements.piece(op, place, width, visit))

    def pieces(self, loops: Loops) -> Iterator[tuple[Place, int, Visit]]:
        w, nest = self.w, loops.nest
        self.elements.copies = loops.copies
        selects = self._worth_unmasking(loops)
        if op := loops.product:
            product = BlockedProduct(self.elements, op, Blocking.of(op, nest.axis, w.target))
            for block in product.blocks(nest.unrolled, self._is_straight(op), nest.bounds):
                if nest.fetches:
                    nest.fetches.advance(product.block_count)
                (first, _), (last, vector) = block[0], block[-1]
                last = {**last, nest.axis: w.plus(last[nest.axis], max(vector.type.width - 1, 0))}
                unmasked, chosen = Certainty(w, (first, last)).of_selects(selects)
                for usual in w.branches(unmasked):
                    visit = Visit(nest.axis, chosen=chosen if usual else {})
                    yield from product.pieces(block, visit)
        elif nest.seldom:
            yield from nest.pieces()
        elif nest.unrolled and nest.limits:  # most tiles lie inside the space, and need no masks
            edges = (w.less(nest.sizes[a] - 1, n) for a, n in nest.limits if a in nest.sizes)
            for whole in w.branches(w.all(edges)):
                yield from replace(nest, whole=whole).pieces()
        else:
            unmasked, chosen = Certainty(w).of_selects(selects)
            nest = replace(nest, lanes=nest.lanes or self._lanes_for(loops))
            for usual in w.branches(unmasked):
                for place, width, visit in nest.pieces(4 if loops.is_light and usual else 1):
                    visit.chosen = chosen if usual else {}
                    yield place, width, visit

    def _lanes_for(self, loops: Loops) -> int:
        """In one wide vector, the steps of several chains alternate, and hide their latency."""
        nest, target = loops.nest, self.w.target
        long = nest.sizes[nest.axis] >= _MANY_VECTORS * target.lanes
        if nest.unrolled or loops.gathers or not (target.serial and long):
            return 0
        return target.lanes * (4 if loops.weight > _LONG_CHAIN else 2 if loops.weight > 16 else 1)

    def _worth_unmasking(self, loops: Loops) -> list[Op]:
        """A select that is passed over would leave a kept mask unwritten."""
        nest, target = loops.nest, self.w.target
        many = math.prod(nest.sizes.values()) >= _MANY_VECTORS * target.lanes
        if nest.unrolled or not (many and target.serial and (loops.product or loops.is_light)):
            return []
        if any(op.kind == "tile_slice" for op in loops.body):  # which moves places
            return []
        selects = [op for op in loops.body if op.kind == "select"]
        return [op for op in selects if not loops.copies.keys() & self.chain(op.args[0])]

    def finish(self, loops: Loops) -> None:
        self.held.update(loops.copies)
        self.elements.copies = {}

    def prepare(
        self,
        roots: list[Op],
        sizes: Sizes,
        axis: str,
        unrolled: bool,
        bounds: Limits,
        *,
        making: Op | None = None,
        in_any_order: bool = True,
        keeps: bool = True,
    ) -> Loops:
        """Hold what loops over `roots` cannot compute as they go.

        `in_any_order`: they may follow a product's blocks. `keeps`: they visit each place once.
        """
        self._taken |= self.reads(*roots)
        while True:
            body, in_step = self._body(roots)
            work = sum(weight(op) for op in body if op not in self.graph.free)
            products = [op for op in body if op.kind == "tile_dot"]
            leads = in_any_order and work <= _EPILOGUE
            product = next((op for op in products if leads and op in in_step), None)
            kept = [op for op in body if op in self.fusion.kept and op is not making]
            early = [
                op for op in kept if not (keeps and op in in_step and self._covers(op, bounds))
            ]
            # A product that a kept tile is made from is computed by the loops that keep that tile.
            early += [op for op in kept if {*self._body([op])[0]} & {*products} - {product}]
            early += [op for op in products if op is not product]
            if not early:
                break
            self.hold(early[0])
        if product:
            self._prepare_operands(product, axis)
            if any(op in self.held for op in body):  # holding an operand kept a part of the body
                how = {"in_any_order": in_any_order, "keeps": keeps}
                return self.prepare(roots, sizes, axis, unrolled, bounds, making=making, **how)
        if not unrolled:
            self._spill(self._leaves(body, roots))
        loads = [op for op in body if op.kind == "tile_load"]
        order = next((op.attr.axes for op in loads if sizes_of(op) == sizes), tuple(sizes))
        limits = [pair for op in loads for pair in limits_of(op).items()]
        nest = Nest(self.w, {a: sizes[a] for a in order}, axis, unrolled, bounds, limits)
        copies = {op: self.scratch(sizes, op.dtype, axis) for op in kept}
        nest.seldom = self._op in self.graph.seldom
        loops = Loops(nest, work, product, copies, body)
        nest.fetches = self._fetches(loops, loads, keeps and not unrolled)
        return loops

    def _fetches(self, loops: Loops, loads: list[Op], in_passes: bool) -> Fetches | None:
        product, elements = loops.product, math.prod(loops.nest.sizes.values())
        sides = self.chain(*product.args[:2]) if product else []
        sides = [op for op in sides if op.kind == "tile_load"]
        idle = self.prefetcher.note(loads + sides) and self._op.kind != "tile_store"
        if not in_passes or all(op in self.graph.free for op in loops.body or [self._op]):
            return None
        if not (product or idle):
            return None
        time = sizes_of(product.args[0])[product.attr.summed] // 2 if product else loops.weight
        streamed = [op for op in sides if op not in self.held]
        return self.prefetcher.take(self._op, elements * max(time, _LIGHT_BODY), streamed)

    def _covers(self, op: Op, bounds: Limits) -> bool:
        return bounds.items() <= self.fusion.needed[op].items()

    def _body(self, roots: list[Op]) -> tuple[list[Op], set[Op]]:
        """What loops over `roots` would compute, and which of that only at their own place."""
        found: dict[Op, None] = {}
        elsewhere: set[Op] = set()

        def visit(op: Op, in_step: bool) -> None:
            if op in self.held or (op in found and (in_step or op in elsewhere)):
                return
            if not in_step:
                elsewhere.add(op)
            passes_on = in_step and op.kind not in ("tile_broadcast", "tile_slice")
            for arg in () if op.kind == "tile_dot" else tile_operands(op):
                visit(arg, passes_on)
            found[op] = None

        for root in roots:
            visit(root, True)
        return list(found), found.keys() - elsewhere

    def _leaves(self, body: list[Op], roots: list[Op]) -> list[Op]:
        operands = [arg for op in body if op.kind != "tile_dot" for arg in tile_operands(op)]
        return [op for op in (*roots, *operands) if op in self.held]

    def read_out_of_step(self, root: Op) -> set[Op]:
        """The tiles that computing one element of `root` reads at other places."""
        moving = ("tile_broadcast", "tile_slice", "tile_dot")
        movers = [op for op in self.chain(root) if op.kind in moving and op not in self.held]
        return set(self.chain(*(arg for op in movers for arg in tile_operands(op))))

    def _spill(self, tiles: list[Op]) -> None:
        w, spilled = self.w, self.elements.spilled
        for op in tiles:
            if isinstance(held := self.held.get(op), Registers) and op not in spilled:
                axis = self.direction(op)
                spilled[op] = memory = self.scratch(held.sizes, op.dtype, axis)
                for place, width in pieces(held.sizes, axis, w.target.lanes):
                    memory.write(w, place, axis, held.read(w, place, axis, width))

    def _is_straight(self, op: Op) -> bool:
        """Whether a product is small enough to unroll its sum."""
        small = self.fusion.small
        work = int(op.type.width) * sizes_of(op.args[0])[op.attr.summed] / self.w.target.lanes
        operands = all(side in small or side in self.graph.free for side in op.args[:2])
        return op in small and operands and work <= _STRAIGHT_PRODUCT

    def _prepare_operands(self, op: Op, axis: str) -> None:
        """An operand is read where it lies only if a packed copy would be no quicker."""
        blocking, target = Blocking.of(op, axis, self.w.target), self.w.target
        if self._is_straight(op):
            return
        for side in op.args[:2]:
            if side in self.held or side.kind == "splat":
                continue
            body = self._body([side])[0]
            simple = not any(x.kind == "tile_dot" or x in self.fusion.kept for x in body)
            if not target.serial:
                in_place = simple and side not in self.graph.free
            elif axis in sizes_of(side):
                light = side in self.fusion.light and blocking.row_blocks <= _FEW_READS
                in_place = light or (simple and blocking.row_blocks == 1)
            else:
                in_place = side.kind == "tile_load" and side in self.fusion.light
                in_place = in_place and dense_axis(side) == op.attr.summed
                in_place = in_place and limits_of(side).items() <= limits_of(op).items()
            if not in_place:
                self._packed += [side] * (side in self.graph.free or side.kind == "tile_broadcast")
                self.hold(side, axis if axis in sizes_of(side) else None)
        self._spill(self._leaves(self._body([*op.args[:2]])[0], [*op.args[:2]]))
