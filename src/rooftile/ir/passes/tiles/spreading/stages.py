"""Tiles that are loaded from swizzled stages. They stay there, and are read as they are used."""

from __future__ import annotations

from dataclasses import replace

from rooftile.ir import matrix
from rooftile.ir.nodes import TOUCHES, Block, Buffer, Op, Program
from rooftile.ir.ops import OPS, Effect
from rooftile.ir.passes.tiles.graph import Graph
from rooftile.ir.passes.tiles.spreading.exchange import Panels, Posted
from rooftile.ir.tiles import Addressing, sizes_of


def is_staged(op: Op) -> bool:
    return op.kind == "tile_load" and op.attr.swizzled


def stage_of(op: Op) -> Posted:
    """Where a staged tile, or a slice that `staying` lists, lies."""
    if op.kind == "tile_slice":
        whole, taken = stage_of(op.args[0]), dict(op.attr)
        assert whole.panels is not None
        rows, columns, _, (row, column) = whole.panels
        corner = row + taken[rows].start, column + taken[columns].start
        return replace(whole, sizes=sizes_of(op), panels=whole.panels._replace(corner=corner))
    (rows, columns), sizes = op.attr.axes, sizes_of(op)
    panels, strides = Panels(rows, columns, sizes[rows]), {rows: sizes[columns], columns: 1}
    return Posted(op.attr.buffer, Addressing.of(op).start, strides, sizes, panels)


def staying(ops: list[Op], graph: Graph) -> set[Op]:
    """The staged tiles, and their aligned slices, whose stage lasts until their last use."""
    found: set[Op] = set()
    for op in ops:
        if is_staged(op) or (op.kind == "tile_slice" and op.args[0] in found and _is_aligned(op)):
            buffer, lifetime = (
                stage_of(op).buffer,
                range(graph.position[op], graph.last_use(op) + 1),
            )
            if not any(at in lifetime and _ends(x, buffer) for x, at in graph.position.items()):
                found.add(op)
    return found


def _is_aligned(op: Op) -> bool:
    """Whether a slice starts at a chunk, in a row that the swizzle does not move."""
    taken = dict(op.attr)
    if not all(isinstance(part, range) and part.step == 1 for part in taken.values()):
        return False
    rows, columns = (taken[axis].start for axis in stage_of(op.args[0]).strides)
    return bool(rows % 8 == columns * op.dtype.itemsize % matrix.CHUNK == 0)


def _ends(op: Op, stage: Buffer) -> bool:
    """Whether it may write the stage, or tell the loaders that they may."""
    if op.kind == "store":
        return op.attr is stage
    writes = TOUCHES.get(op.kind, ("",))[0] == "store" and op.attr[0] is stage
    return writes or op.kind == "barrier_arrive"


def fence_plain_reads(program: Program) -> None:
    """Before a stage is released, since the next bulk copy could overtake them even so."""
    stages = {op.attr[0] for op in program.body.walk() if op.kind == "bulk_copy"}

    def reads(op: Op) -> bool:
        if op.kind == "tile_load":
            return op.attr.buffer in stages
        if op.kind == "load_matrices":
            return op.attr[0] in stages
        return op.kind == "load" and op.attr in stages

    def visit(block: Block) -> bool:
        """Gives whether it ends with reads that no fence has followed."""
        ops, block.ops, unfenced = block.ops, [], False
        for at, op in enumerate(ops):
            if unfenced and op.kind == "sync_plane" and _then_arrives(ops[at + 1 :]):
                block.ops.append(fence := Op("fence_shared"))
                fence.block, unfenced = block, False
            block.ops.append(op)
            nested = [visit(inner) for inner in op.blocks]
            unfenced = op.kind != "fence_shared" and (unfenced or any(nested) or reads(op))
        return unfenced

    if stages:
        visit(program.body)


def _then_arrives(ops: list[Op]) -> bool:
    """Whether the next of them with an effect has a lane arrive at a barrier, for its plane."""
    first = next((op for op in ops if OPS[op.kind].effect is not Effect.PURE), None)
    inside = (op for block in (first.blocks if first else ()) for op in block.walk())
    return any(op.kind == "barrier_arrive" for op in inside)
