"""Decides which tiles are held, where, and how much of them anything reads.

A small tile is unrolled into registers where it is made. A large one is a part of the loops of
whatever uses it, unless that would compute it twice: then it is kept in scratch memory.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Container, Hashable

from rooftile.ir.nodes import Op
from rooftile.ir.passes.tiles.graph import Graph, tile_operands
from rooftile.ir.passes.tiles.looping.demand import needed_of
from rooftile.ir.passes.tiles.looping.directions import Directions, vector_count, working_sizes
from rooftile.ir.passes.tiles.writer import TileTarget
from rooftile.ir.tiles import dense_axis, is_tile

_BESIDE_LOOPS = 4  # vectors. Where loops take the registers, little else is worth unrolling
_UNIT_ELEMENTS = 128  # that a GPU's unit unrolls
_SHORT_SUM = 8
_LONGEST_CHAIN = 96
_MADE_IN_PLACE = ("tile_apply", "tile_scan", "tile_result", "tile_turn", "tile_pack", "get")


class Fusion:
    def __init__(self, graph: Graph, directions: Directions, target: TileTarget) -> None:
        self.graph, self.directions, self.target = graph, directions, target
        self.small = self._small()
        self.light: set[Op] = set()  # no dearer to read again than a copy of them would be
        self.at_once: set[Op] = set()  # held where they are made
        self.kept: set[Op] = set()  # held by the first loops that compute them
        self.needed = needed_of(graph, self.small if target.serial else graph.position)
        tiles = [op for op in graph.ops if is_tile(op) and op not in graph.free]
        depths: dict[Op, int] = {}
        for op in tiles:
            if self._is_light(op):
                self.light.add(op)
            depths[op] = 1 + max((depths.get(arg, 0) for arg in op.args), default=0)
            if depths[op] >= _LONGEST_CHAIN and op.kind != "tile_broadcast":
                self.at_once.add(op)
                depths[op] = 0
        self._sinks: dict[Op, set[Op]] = {}
        for op in reversed(tiles):
            if op.kind != "tile_broadcast":
                self._place(op)

    def _small(self) -> set[Op]:
        graph, target = self.graph, self.target
        families: dict[Hashable, list[Op]] = defaultdict(list)
        for op in self.directions:
            if op in graph.users and op.kind != "tile_piece":
                families[graph.families[op]].append(op)
        counts: dict[Hashable, int] = {}
        for family, (first, *rest) in families.items():
            sizes = working_sizes(first)
            axis = self.directions[first] if target.serial else next(iter(sizes))
            counts[family] = vector_count(sizes, axis, target.lanes if target.serial else 1)
            if any(map(self._is_taken_apart, (first, *rest))):
                counts[family] = 0
        most = target.registers if target.serial else _UNIT_ELEMENTS
        looped = {
            graph.components[ops[0]]
            for family, ops in families.items()
            if target.serial and counts[family] > most
        }
        return {
            op
            for family, ops in families.items()
            if counts[family] <= (_BESIDE_LOOPS if graph.components[ops[0]] in looped else most)
            for op in ops
            if target.serial or not self._streams_into_products(op)
        }

    def _is_taken_apart(self, op: Op) -> bool:
        """Whether library code handles its vectors one by one."""
        pieces = (user for user in self.graph.users[op] if user.kind == "tile_piece")
        return op.kind == "tile_pack" or any(piece.type.width for piece in pieces)

    def _streams_into_products(self, op: Op) -> bool:
        """Whether it is read from memory as a long sum goes, and for nothing else."""
        source = op.args[0] if op.kind == "cast" else op
        if source.kind != "tile_load":
            return False
        users = [
            last
            for user in self.graph.users[source]
            for last in (self.graph.users[user] if user.kind == "cast" else [user])
        ]
        return all(
            user.kind == "tile_dot"
            and user.block is source.block
            and working_sizes(source)[user.attr.summed] > _SHORT_SUM
            for user in users
        )

    def _is_light(self, op: Op) -> bool:
        if op.kind == "tile_load":
            offsets, mask = op.args[1:3]
            rows_only = offsets.kind == "tile_broadcast" and dense_axis(op) not in working_sizes(
                offsets.args[0]
            )
            plain = (not is_tile(offsets) or rows_only) and (not is_tile(mask))
            return plain and (dense_axis(op) is not None or not self.target.serial)
        return op.kind in ("cast", "bitcast") and op.args[0] in self.light

    def _place(self, op: Op) -> None:
        users = list(self.graph.consumers(op))
        sinks = set().union(*(self._sinks.get(user, {user}) for user in users))
        repeated = any(user.kind == "tile_broadcast" for user in self.graph.users[op])
        if (
            op in self.small
            or op in self.at_once
            or op.kind in _MADE_IN_PLACE
            or any(user.block is not op.block or user.kind == "tile_slice" for user in users)
            or (repeated and op not in self.light)
        ):
            self.at_once.add(op)
        elif len(sinks) > 1 and op not in self.light:
            self.kept.add(op)
        elif op.kind != "tile_dot":
            self._sinks[op] = sinks

    def chain(self, roots: list[Op], held: Container[Op]) -> list[Op]:
        """The tiles that computing these goes through, operands first. It stops at `held` ones."""
        found: dict[Op, None] = {}

        def visit(op: Op) -> None:
            if op not in found:
                for arg in () if op in held else tile_operands(op):
                    visit(arg)
                found[op] = None

        for root in roots:
            visit(root)
        return list(found)
