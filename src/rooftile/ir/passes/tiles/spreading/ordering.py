"""Puts barriers between accesses to memory of which one moves a spread tile, and one writes.

Two stores that the levels deal out get them too. Which unit moves which element is the
compiler's choice, so a kernel could not know that it needs them.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from rooftile.ir.analyses.uniformity import Agreement
from rooftile.ir.nodes import Block, Buffer, Op, Program
from rooftile.ir.passes.tiles.spreading.holders import barrier_for, control_levels
from rooftile.ir.passes.tiles.writer import TileTarget
from rooftile.ir.tiles import DealtStore


class _Touch(NamedTuple):
    memory: Buffer | None  # None for any argument, since they may share memory
    writes: bool
    planes: int  # that a tile is spread over, or 0
    store: DealtStore | None


def order_dealt_stores(program: Program, stores: Sequence[DealtStore], target: TileTarget) -> None:
    store_of = {op: store for store in stores for op in store.ops}
    # A CPU's plane runs in step, so it can always meet, though tiles use none of its shuffles.
    target = replace(target, plane_ops=target.plane_ops or target.serial)
    order_accesses(program, {}, control_levels(program), target, store_of)


def order_accesses(
    program: Program,
    planes: dict[Op, int],
    control: dict[Op, Agreement],
    target: TileTarget,
    store_of: Mapping[Op, DealtStore] = {},
) -> None:
    def touches(op: Op, spread: int = 0) -> set[_Touch]:
        spread = planes.get(op, spread)
        blocks = [op.attr.body.block] if op.kind == "tile_apply" else op.blocks
        found = {x for block in blocks for inner in block.ops for x in touches(inner, spread)}
        if op.kind in ("load", "store", "atomic", "tile_load", "tile_store"):
            buffer = op.attr[0] if op.kind == "atomic" else getattr(op.attr, "buffer", op.attr)
            if buffer.space != "local":
                memory = buffer if buffer.space == "shared" else None
                found.add(_Touch(memory, not op.kind.endswith("load"), spread, store_of.get(op)))
        return found

    def visit(block: Block, pending: set[_Touch]) -> None:
        ops, block.ops = block.ops, []
        for op in ops:
            own, inner = touches(op), [x for inner in op.blocks for x in inner.ops]
            if not inner or any(control[x] > control[op] for x in inner):
                widest = max((_meeting(x, y) for x in own for y in pending), default=0)
                if widest and (kind := barrier_for(widest, control[op], target)):
                    block.ops.append(barrier := Op(kind, site=op.site))
                    barrier.block, pending = block, _after(kind, pending)
            for nested in op.blocks:
                visit(nested, pending | own if op.kind in ("for", "loop") else pending)
            block.ops.append(op)
            pending = _after(op.kind, pending) | own

    visit(program.body, set())


def _meeting(a: _Touch, b: _Touch) -> int:
    """How many planes must meet between two accesses."""
    if a.memory is not b.memory or not (a.writes or b.writes):
        return 0
    if a.store and b.store and a.store is not b.store and (a.store.copies or b.store.copies):
        return max(a.store.team.planes, b.store.team.planes)
    return max(a.planes, b.planes)


def _after(kind: str, pending: set[_Touch]) -> set[_Touch]:
    if kind == "sync_cube":
        return set()
    return (
        {x for x in pending if (x.store.team if x.store else x).planes != 1}
        if kind == "sync_plane"
        else pending
    )
