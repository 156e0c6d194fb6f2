"""Puts barriers between accesses to memory of which one moves a spread tile, and one writes.

Which unit moves which element is the compiler's choice, so a kernel could not know that it needs
them.
"""

from __future__ import annotations

from typing import NamedTuple

from rooftile.ir.analyses.uniformity import Agreement
from rooftile.ir.nodes import Block, Buffer, Op, Program
from rooftile.ir.passes.tiles.spreading.holders import barrier_for
from rooftile.ir.passes.tiles.writer import TileTarget


class _Touch(NamedTuple):
    memory: Buffer | None  # None for any argument, since they may share memory
    writes: bool
    planes: int  # that a tile is spread over, or 0


def order_accesses(
    program: Program, planes: dict[Op, int], control: dict[Op, Agreement], target: TileTarget
) -> None:
    def touches(op: Op, spread: int = 0) -> set[_Touch]:
        spread = planes.get(op, spread)
        blocks = [op.attr.body.block] if op.kind == "tile_apply" else op.blocks
        found = {x for block in blocks for inner in block.ops for x in touches(inner, spread)}
        if op.kind in ("load", "store", "atomic", "tile_load", "tile_store"):
            buffer = op.attr[0] if op.kind == "atomic" else getattr(op.attr, "buffer", op.attr)
            if buffer.space != "local":
                memory = buffer if buffer.space == "shared" else None
                found.add(_Touch(memory, not op.kind.endswith("load"), spread))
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
    return max(a.planes, b.planes) if a.memory is b.memory and (a.writes or b.writes) else 0


def _after(kind: str, pending: set[_Touch]) -> set[_Touch]:
    if kind == "sync_cube":
        return set()
    return {x for x in pending if x.planes != 1} if kind == "sync_plane" else pending
