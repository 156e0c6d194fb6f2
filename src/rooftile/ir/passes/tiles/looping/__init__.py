"""Lowers the tiles that one unit holds whole, to vectors: unrolled if small, and else in loops."""

from __future__ import annotations

from dataclasses import replace

from rooftile.ir.builder import Builder
from rooftile.ir.nodes import Op, Program, Slot
from rooftile.ir.passes.dead_code import remove_dead_code
from rooftile.ir.passes.tiles.graph import Graph, is_tile_op, tile_operands
from rooftile.ir.passes.tiles.looping import applications, folds
from rooftile.ir.passes.tiles.looping.demand import limits_of
from rooftile.ir.passes.tiles.looping.directions import choose_directions, working_sizes
from rooftile.ir.passes.tiles.looping.elements import Storage, Visit
from rooftile.ir.passes.tiles.looping.fusion import Fusion
from rooftile.ir.passes.tiles.looping.holding import Holding, Loops
from rooftile.ir.passes.tiles.looping.overlap import Memory, may_clash, written_by
from rooftile.ir.passes.tiles.looping.storage import Registers, Scratch, Slots
from rooftile.ir.passes.tiles.writer import TileTarget, TileWriter
from rooftile.ir.rewriting import rewrite
from rooftile.ir.tiles import Shape, Sizes, is_tile, sizes_of
from rooftile.ir.types import bool_


def lower_to_vectors(program: Program, target: TileTarget, wholes: dict[Shape, Sizes]) -> None:
    graph = Graph(program)
    directions = choose_directions(graph, target)
    if any(op not in graph.position for op in directions):
        remove_dead_code(program)
        graph = Graph(program)
    w = TileWriter(program, target)
    w.wholes = wholes
    rewrite(program, _Lowerer(w, Fusion(graph, directions, target)).rule, w)


class _Lowerer:
    def __init__(self, w: TileWriter, fusion: Fusion) -> None:
        self.w, self.fusion, self.graph = w, fusion, fusion.graph
        self.holding = Holding(w, fusion)
        self.elements, self.held = self.holding.elements, self.holding.held
        self.slots: dict[Slot, Scratch | Slots] = {}
        self.numbers: dict[Op, Op] = {}  # the results of reductions that leave no axis
        for op in self.graph.ops:
            if op.kind in ("get", "set") and op.attr not in self.slots:
                self.slots[op.attr] = self._slot_for(op)

    def _slot_for(self, op: Op) -> Scratch | Slots:
        sizes, dtype, axis = working_sizes(op), op.attr.type.dtype, self.fusion.directions[op]
        if op in self.fusion.small:
            return Slots(sizes, dtype, axis, self.w.target.lanes)
        return self.holding.pool.take(sizes, dtype, axis, None)

    def _written_by(self, op: Op) -> set[Memory]:
        places = (self.slots.get(x, x) if isinstance(x, Slot) else x for x in written_by(op))
        return {place.buffer if isinstance(place, Scratch) else place for place in places}

    def rule(self, b: Builder, op: Op) -> Op | None:
        if op not in self.graph.position:  # a leaf
            return op
        if op in self.graph.free or op.kind == "tile_broadcast":
            return None
        holding, is_ours = self.holding, is_tile_op(op)
        if is_ours or op.blocks or not op.type.width:
            written = self._written_by(op)
            if is_ours or written:
                holding.advance(op)
                holding.protect(written, holding.now + 1)
        if not is_ours:
            return op
        result = self._lower(op)
        if is_tile(op) and op.kind != "tile_result":
            holding.define(op)
        return result

    def _lower(self, op: Op) -> Op | None:
        match op.kind:
            case "get":
                slot = self.slots[op.attr]
                self.held[op] = slot.get(self.w) if isinstance(slot, Slots) else slot
            case "set":
                self._set(op)
            case "tile_store":
                self._store(op)
            case "tile_pack":
                self.held[op] = Registers.of(op, self.w.target.lanes)
            case "tile_piece":
                return self._piece(op)
            case "tile_reduce":
                self._reduce(op)
            case "tile_result":
                return self.numbers.get(op)
            case "tile_turn" | "tile_scan" | "tile_apply":
                self._make(op)
            case _ if op in self.fusion.at_once:
                self.holding.hold(op)
        return None

    def _loops(self, op: Op, **how: bool) -> Loops:
        """Over the operands of an op that gives no tile."""
        limits = self.fusion.needed[op] if op.kind == "set" else limits_of(op)
        axis, small = self.fusion.directions[op], op in self.fusion.small
        loops = self.holding.prepare(
            tile_operands(op), working_sizes(op), axis, small, limits, making=None, **how
        )
        if op.kind != "set":
            loops.nest.limits = [*loops.nest.limits, *limits.items()]
        return loops

    def _set(self, op: Op) -> None:
        holding, slot, [value] = self.holding, self.slots[op.attr], op.args
        if self.held.get(value) is slot:
            return
        if isinstance(slot, Scratch):
            if any(self.held.get(x) is slot for x in holding.read_out_of_step(value)):
                holding.hold(value)
        holding.write(value, loops := self._loops(op), slot)
        holding.finish(loops)

    def _piece(self, op: Op) -> Op:
        (place, axis), [tile] = op.attr, op.args
        if tile not in self.held and tile not in self.graph.free:
            self.holding.prepare(
                [tile], sizes_of(tile), axis, True, {}, in_any_order=False, keeps=False
            )
        return self.elements.piece(tile, dict(place), op.type.width, Visit(axis))

    def _clash(self, store: Op, tile: Op) -> Op:
        w, holding = self.w, self.holding
        loads = [op for op in holding.chain(tile) if op.kind == "tile_load" and op not in self.held]
        out_of_step = holding.read_out_of_step(tile) if loads else set()
        safe = (w.apply("not", may_clash(w, op, store, op not in out_of_step)) for op in loads)
        return w.apply("not", w.all(safe))

    def _store(self, op: Op) -> None:
        """A tile is loaded whole before any of it is stored, even if their loops are one."""
        w, holding, value = self.w, self.holding, op.args[0]
        for operand in tile_operands(op)[1:]:
            for load in holding.chain(operand):
                if load.kind == "tile_load" and load not in self.held:
                    holding.hold(load)
        loops = self._loops(op)
        clash = self._clash(op, value)
        if clash.constant is True or (loops.product and clash.constant is None):
            holding.hold(value)
            loops, clash = self._loops(op), w.const(False, bool_)
        nest = loops.nest
        nest.sizes = {axis: nest.sizes[axis] for axis in op.attr.axes}
        if op.attr.adds and not nest.unrolled:
            nest.lanes = 1
        for clashes in w.branches(clash):
            if clashes:
                self._store_by_way_of_scratch(op, loops)
                continue
            for place, width, visit in holding.pieces(loops):
                self.elements.store(op, value, place, width, visit)
        holding.finish(loops)

    def _store_by_way_of_scratch(self, op: Op, loops: Loops) -> None:
        value, nest = op.args[0], loops.nest
        memory = self.holding.scratch(nest.sizes, value.dtype, nest.axis)
        self.elements.copies = loops.copies
        for place, width, visit in nest.pieces():
            memory.write(self.w, place, nest.axis, self.elements.piece(value, place, width, visit))
        self.elements.spilled[value] = memory
        for place, width, visit in replace(nest, limits=[*limits_of(op).items()]).pieces():
            self.elements.store(op, value, place, width, visit)
        del self.elements.spilled[value]

    def _reduce(self, op: Op) -> None:
        holding, loops = self.holding, self._loops(op, in_any_order=False)
        nest, self.elements.copies = loops.nest, loops.copies
        reduction = folds.TileReduction(
            self.elements, op, nest, None if loops.gathers else loops.weight
        )
        used = {user.attr: user for user in self.graph.users[op]}
        rest = {axis: n for axis, n in nest.sizes.items() if axis != op.attr.axis}
        if not rest:
            numbers = reduction.to_numbers()
            self.numbers |= {user: numbers[i] for i, user in used.items()}
        else:
            axis = holding.direction(next(iter(used.values())))
            results: list[Storage] = [
                Registers(rest, axis) if nest.unrolled else holding.scratch(rest, x.dtype, axis)
                for x in reduction.identities
            ]
            if nest.axis == op.attr.axis:
                reduction.along(results, holding.scratch)
            else:
                reduction.across(results)
            for i, user in used.items():
                self.held[user] = results[i]
                holding.define(user)
        holding.finish(loops)

    def _make(self, op: Op) -> None:
        """A tile whose op has loops of its own."""
        holding, small, axis = self.holding, op in self.fusion.small, self.fusion.directions[op]
        turns, source = op.kind == "tile_turn", op.args[0]
        if turns and small and isinstance(held := self.held.get(source), Registers):
            self.held[op] = held  # which turn over as they are read
            return
        loops = holding.prepare(
            tile_operands(op),
            sizes_of(op),
            holding.direction(source) if turns else axis,
            small,
            self.fusion.needed[op] if turns else {},
            in_any_order=False,
            keeps=False,
        )
        result = holding.storage_for(op, small and op.kind != "tile_apply")
        if turns:
            folds.turn(self.elements, op, loops.nest, axis, result)
        elif op.kind == "tile_scan":
            folds.scan(self.elements, op, loops.nest, result)
        else:
            assert isinstance(result, Scratch)
            applications.apply(self.elements, op, loops.nest, result)
        self.held[op] = result
