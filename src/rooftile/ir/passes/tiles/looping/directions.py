"""Chooses the axis that each tile's vectors run along, and turns tiles over where two differ."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator
from functools import cache

from rooftile.ir.nodes import Op
from rooftile.ir.passes.tiles.graph import Graph, tile_operands, weight
from rooftile.ir.passes.tiles.writer import TileTarget
from rooftile.ir.tiles import chunks, dense_axis, is_tile, sizes_of

_TRIPS = 8  # that a loop is taken to make
_TURN = 5  # instructions to turn one vector over
_PACK = 3  # to copy one that a product reads many times
_ACROSS = 4  # and to fold one into a number
_SWEEPS = 4

Directions = dict[Op, str]


@cache
def _row_vectors(size: int, lanes: int) -> int:
    return size // lanes + len(chunks(size % lanes, lanes))


def vector_count(sizes: dict[str, int], axis: str, lanes: int) -> int:
    return math.prod(sizes.values()) // sizes[axis] * _row_vectors(sizes[axis], lanes)


def working_sizes(op: Op) -> dict[str, int]:
    """Of the tiles that an op goes through."""
    return sizes_of(op) or next(map(sizes_of, tile_operands(op)), {})


def choose_directions(graph: Graph, target: TileTarget) -> Directions:
    """For each op but the free ones. This adds `tile_turn`s, and so outdates the graph."""
    choice = _Choice(graph, target.lanes)
    components = defaultdict(list)
    for family, members in choice.members.items():
        components[graph.components[members[0]]].append(family)
    for families in components.values():
        choice.settle(families)
    return choice.apply()


class _Choice:
    def __init__(self, graph: Graph, lanes: int) -> None:
        self.graph, self.lanes = graph, lanes
        self.family = {op: graph.families[op] for op in graph.ops if op not in graph.free}
        self.members: dict[Hashable, list[Op]] = defaultdict(list)
        self.touching: dict[Hashable, dict[Op, None]] = defaultdict(dict)  # whose cost it changes
        self.axis: dict[Hashable, str] = {}
        self.fixed = {op: axis for op in self.family if (axis := _fixed_axis(op))}
        for op, family in self.family.items():
            if working_sizes(op) and (op.kind != "tile_piece" or op.type.width):
                self.members[family].append(op)
                for other in (op, *op.args):
                    if other in self.family:
                        self.touching[self.family[other]][op] = None

    def along(self, op: Op) -> str:
        """The direction in which its users find a tile."""
        return self.axis[self.family[op]]

    def works_along(self, op: Op) -> str:
        """The direction in which an op goes through its tiles, and leaves its result."""
        if op.kind == "tile_result":
            fold = op.args[0]
            if self.along(fold) != fold.attr.axis:
                return self.along(fold)
        return self.fixed.get(op) or self.along(op)

    def mismatched(self, op: Op) -> Iterator[Op]:
        """The operands that the op needs turned over."""
        axis = self.works_along(op)
        for arg in dict.fromkeys(op.args):
            if arg in self.family and sizes_of(arg).get(axis, 1) > 1 and self.along(arg) != axis:
                yield arg

    def cost(self, op: Op) -> float:
        def turning(tile: Op) -> float:
            trips: int = _TRIPS ** len(self.graph.loops[tile])
            sizes = sizes_of(tile)
            slow = 1 if sum(size >= self.lanes for size in sizes.values()) > 1 else 2
            return _TURN * slow * trips * int(tile.type.width) / self.lanes

        sizes, axis = working_sizes(op), self.works_along(op)
        if op.kind == "tile_piece":
            return (
                turning(op.args[0]) / len(self.graph.users[op.args[0]]) * any(self.mismatched(op))
            )
        vectors = vector_count(sizes, axis, self.lanes)
        work: float = weight(op) * vectors
        if op.kind == "tile_dot":
            work = vectors * sizes_of(op.args[0])[op.attr.summed] / 2
            packed = (x for x in op.args[:2] if x.kind == "tile_load" and axis in sizes_of(x))
            work += sum(_PACK * int(x.type.width) / self.lanes for x in packed)
        elif op.kind == "tile_reduce" and axis == op.attr.axis:
            work += _ACROSS * math.prod(sizes.values()) / sizes[axis]
        elif op.kind == "tile_scan" and axis == op.attr:
            work *= 2 * _ACROSS
        turned = [*self.mismatched(op), *([op] if is_tile(op) and axis != self.along(op) else [])]
        trips: int = _TRIPS ** len(self.graph.loops[op])
        return work * trips + sum(map(turning, turned))

    def settle(self, families: list[Hashable]) -> None:
        """Start with one axis wherever it can be had, improve a family at a time, keep the best."""
        options = {}
        for family in families:
            sizes = working_sizes(self.members[family][0])
            axes = sorted(sizes, key=lambda axis: -sizes[axis])
            is_piece = self.members[family][0].kind == "tile_piece"
            options[family] = axes[:1] + [a for a in axes[1:] if sizes[a] > 1 and not is_piece]
        ops = [op for family in families for op in self.members[family]]
        open_ = [family for family in families if len(options[family]) > 1]
        outcomes = []
        for seed in dict.fromkeys(axis for f in open_ or families[:1] for axis in options[f]):
            self.axis |= {f: seed if seed in axes else axes[0] for f, axes in options.items()}
            for _ in range(_SWEEPS):
                if not [family for family in open_ if self._improve(family, options[family])]:
                    break
            outcomes.append((sum(map(self.cost, ops)), {f: self.axis[f] for f in families}))
        self.axis |= min(outcomes, key=lambda outcome: outcome[0])[1]

    def _improve(self, family: Hashable, axes: list[str]) -> bool:
        def cost(axis: str) -> float:
            self.axis[family] = axis
            return sum(map(self.cost, self.touching[family]))

        before = self.axis[family]
        self.axis[family] = best = min([before, *(a for a in axes if a != before)], key=cost)
        return best != before

    def apply(self) -> Directions:
        directions: Directions = {}
        turns: dict[Op, dict[str, Op]] = defaultdict(dict)
        ops = [op for members in self.members.values() for op in members]
        made = {op: self.works_along(op) for op in ops}

        def turned(arg: Op, axis: str) -> Op:
            arg = arg.args[0] if arg.kind == "tile_turn" else arg
            if arg not in made or sizes_of(arg).get(axis, 1) == 1 or made[arg] == axis:
                return arg
            if arg.kind == "tile_broadcast":  # its operand is the smaller
                inner = turned(arg.args[0], axis)
                return _once(turns[arg], axis, lambda: Op(arg.kind, arg.type, (inner,)))
            return _once(turns[arg], axis, lambda: Op("tile_turn", arg.type, (arg,)))

        for op in sorted(ops, key=self.graph.position.__getitem__):
            directions[op] = made[op]
            if op.kind != "tile_piece":
                op.args = tuple([turned(arg, made[op]) for arg in op.args])
        for block in dict.fromkeys(op.block for op in turns):
            assert block is not None
            block.ops = [new for op in block.ops for new in (op, *turns.get(op, {}).values())]
            for op in block.ops:
                op.block = block
        return directions | {op: axis for each in turns.values() for axis, op in each.items()}


def _once(made: dict[str, Op], axis: str, make: Callable[[], Op]) -> Op:
    if axis not in made:
        made[axis] = make()
    return made[axis]


def _fixed_axis(op: Op) -> str | None:
    """The axis that an op works along, whatever its users prefer."""
    axis: str | None = None
    if op.kind in ("tile_load", "tile_store"):
        axis = dense_axis(op)
    elif op.kind == "tile_pack":
        axis = op.attr[-1]
    elif op.kind == "tile_apply":
        axis = op.attr.along
    elif op.kind == "tile_piece":
        axis = op.attr[1]
    return axis
