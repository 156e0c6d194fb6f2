"""Finds how much of each tile anything reads, so that a CPU's loops can stop at its padding."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Container, Iterable

from rooftile.ir.nodes import Block, Op, Program, Slot
from rooftile.ir.ops import OPS, Effect
from rooftile.ir.passes.tiles.graph import Graph, is_elementwise
from rooftile.ir.passes.tiles.looping.directions import working_sizes
from rooftile.ir.tiles import Addressing, Int, is_tile, moved_sizes, real_limits

Limits = dict[str, Int]

_LIMITED = ("tile_load", "tile_store", "tile_reduce", "tile_dot")


def limits_of(op: Op) -> Limits:
    """Where the elements end that a load, a store, a reduction or a product works on."""
    if op.kind == "tile_dot":
        sizes = working_sizes(op.args[0]) | working_sizes(op.args[1])
        return real_limits(op.attr.limits(op), sizes)
    if op.kind == "tile_reduce":
        return real_limits({op.attr.axis: op.args[0]}, working_sizes(op))
    return real_limits(Addressing.of(op).limits, moved_sizes(op))


def hoist_limits(program: Program) -> bool:
    """Out of the loops that don't change them, so that equal ones can become one. Gives if any."""
    ops = list(program.body.walk())
    wanted = {n for op in ops if op.kind in _LIMITED for n in limits_of(op).values()}
    for op in reversed(ops):
        if op in wanted and OPS[op.kind].effect is Effect.PURE:
            wanted.update(op.args)
    moved = False
    for loop in (op for op in reversed(ops) if op.kind in ("for", "loop")):
        [body], outer = loop.blocks, loop.block
        assert outer is not None
        for op in [*body.ops]:
            pure = OPS[op.kind].effect is Effect.PURE and not op.type.width
            if op in wanted and pure and not any(x.block is body or x is loop for x in op.args):
                body.ops.remove(op)
                outer.ops.insert(outer.ops.index(loop), op)
                op.block, moved = outer, True
    return moved


def _shared(demands: Iterable[Limits | None]) -> Limits | None:
    """None stands for no reader yet."""
    known = [limits for limits in demands if limits is not None]
    if not known:
        return None
    return {axis: n for axis, n in known[0].items() if all(x.get(axis) == n for x in known)}


def needed_of(graph: Graph, whole: Container[Op], in_loops: bool = True) -> dict[Op, Limits]:
    """For each tile and each `set` of one, limits that nothing reads past. `whole` ones have none.

    `in_loops`: what is past them may be left unwritten, and not just have any value. A slot starts
    with no reader, and gains them until nothing changes.
    """
    accesses: dict[Slot, list[Op]] = defaultdict(list)
    for op in graph.ops:
        if op.kind in ("get", "set"):
            accesses[op.attr].append(op)
    ops = [op for op in graph.ops if op not in graph.free and (is_tile(op) or op.kind == "set")]
    needed: dict[Op, Limits | None] = dict.fromkeys(ops)

    def demand(user: Op) -> Limits | None:
        if user.kind == "tile_reduce" and not in_loops:
            results = _shared(needed.get(result, {}) for result in graph.users[user])
            return results if results is None else results | limits_of(user)
        if user.kind in ("tile_store", "tile_reduce", "tile_dot"):
            return limits_of(user)
        passes_on = is_elementwise(user) or user.kind in ("tile_broadcast", "tile_turn", "set")
        return needed[user] if passes_on else {}

    def find(op: Op) -> Limits | None:
        others = accesses[op.attr] if op.kind == "set" else []
        reads = [needed[x] for x in others if x.kind == "get"]
        found = {} if op in whole else _shared(reads or map(demand, graph.users[op]))
        return found and {
            axis: limit
            for axis, limit in found.items()
            if axis in working_sizes(op)
            and (isinstance(limit, int) or _serves(graph, limit, op, others))
        }

    while True:
        before = dict(needed)
        for op in reversed(ops):
            needed[op] = _shared([needed[op], find(op)])
        if needed == before or not accesses:
            return {op: limits or {} for op, limits in needed.items()}


def _serves(graph: Graph, limit: Op, op: Op, accesses: list[Op]) -> bool:
    """Whether an op can see a limit, which stays the same while its slot, if any, has a value."""
    if limit.block is None:
        return True
    if accesses and not _spans(graph, limit.block, accesses):
        return False
    return graph.position[limit] < graph.position[op]


def _spans(graph: Graph, block: Block, accesses: list[Op]) -> bool:
    """Whether each run of the block sets the slot afresh, and nothing else uses it."""
    first, last = accesses[0], block.ops[-1]
    ends_inside = graph.position[accesses[-1]] <= graph.end.get(last, graph.position[last])
    return first.kind == "set" and first.block is block and ends_inside
