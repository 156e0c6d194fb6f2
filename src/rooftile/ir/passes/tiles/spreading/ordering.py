"""Puts barriers between accesses to memory of which one moves a spread tile, and one writes.

Two stores that the levels deal out get them too. Which unit moves which element is the
compiler's choice, so a kernel could not know that it needs them.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from rooftile.errors import CompileError
from rooftile.ir.analyses.uniformity import Agreement
from rooftile.ir.messages import Site
from rooftile.ir.nodes import Block, Buffer, Op, Program
from rooftile.ir.passes.tiles.spreading.converging import converge, may_wait, parting_op
from rooftile.ir.passes.tiles.spreading.holders import barrier_for, control_levels
from rooftile.ir.passes.tiles.writer import TileTarget
from rooftile.ir.tiles import DealtStore


class _Touch(NamedTuple):
    buffer: Buffer
    writes: bool
    planes: int  # that a tile is spread over, or 0
    store: DealtStore | None


def order_dealt_stores(program: Program, stores: Sequence[DealtStore], target: TileTarget) -> None:
    # A CPU's plane runs in step, so it can always meet, though tiles use none of its shuffles.
    target = replace(target, plane_ops=target.plane_ops or target.serial)
    order_accesses(program, {}, control_levels(program), target, stores)


def order_accesses(
    program: Program,
    planes: dict[Op, int],
    control: dict[Op, Agreement],
    target: TileTarget,
    stores: Sequence[DealtStore],
) -> bool:
    """Says whether that has changed the branches and loops."""
    store_of = {op: store for store in stores for op in store.ops}
    apart: dict[Op, Op] = {}  # the barriers that only some units come to, and where they part

    def touches(op: Op, spread: int = 0) -> set[_Touch]:
        spread = planes.get(op, spread)
        blocks = [op.attr.body.block] if op.kind == "tile_apply" else op.blocks
        found = {x for block in blocks for inner in block.ops for x in touches(inner, spread)}
        if op.kind in ("load", "store", "atomic", "tile_load", "tile_store"):
            buffer = op.attr[0] if op.kind == "atomic" else getattr(op.attr, "buffer", op.attr)
            if buffer.space != "local":
                found.add(_Touch(buffer, not op.kind.endswith("load"), spread, store_of.get(op)))
        return found

    def barrier_before(
        op: Op, pairs: list[tuple[_Touch, _Touch]], around: tuple[Op, ...]
    ) -> Op | None:
        widest = max(_meeting(*pair) for pair in pairs)
        if kind := barrier_for(widest, control[op], target):
            return Op(kind, site=op.site)
        if widest == 1 and target.serial and control[op] <= Agreement.PLANE:
            return None  # a CPU's plane runs in step
        if all(a.store and a.store is b.store for a, b in pairs):
            return None  # its pieces come in no order
        has_roles = any(x.kind == "sync_planes" for outer in around for x in _top_level(outer))
        if may_wait(parting := parting_op(around, control)) or has_roles:
            _refuse_a_race(program, op, pairs)
            return None
        apart[barrier := Op("sync_cube", site=op.site)] = parting
        return barrier

    def visit(block: Block, pending: set[_Touch], around: tuple[Op, ...]) -> None:
        ops, done = block.ops, []
        for op in ops:
            own, inner = touches(op), _top_level(op)
            if not inner or any(control[x] > control[op] for x in inner):
                pairs = [(x, y) for x in own for y in pending if _meeting(x, y)]
                if pairs and (barrier := barrier_before(op, pairs, around)):
                    done.append(barrier)
                    barrier.block, pending = block, _after(barrier.kind, pending)
            for nested in op.blocks:
                repeats = op.kind in ("for", "loop")
                visit(nested, pending | own if repeats else pending, (*around, op))
            done.append(op)
            pending = _after(op.kind, pending) | own
        block.ops = done

    visit(program.body, set(), ())
    if apart:
        converge(program, apart)
    return bool(apart)


def _top_level(op: Op) -> list[Op]:
    return [inner for block in op.blocks for inner in block.ops]


def _meeting(a: _Touch, b: _Touch) -> int:
    """How many planes must meet between two accesses. Any two arguments may share memory."""
    may_meet = a.buffer is b.buffer or a.buffer.space == b.buffer.space == "global"
    if not may_meet or not (a.writes or b.writes):
        return 0
    if a.store and b.store and a.store is not b.store and (a.store.copies or b.store.copies):
        return max(a.store.team.planes, b.store.team.planes)
    return max(a.planes, b.planes)


def _refuse_a_race(program: Program, op: Op, pairs: list[tuple[_Touch, _Touch]]) -> None:
    """An accumulator's units read and write only their own parts, so it may update an array."""
    for a, b in pairs:
        if a.store and b.store and all(map(_is_of_an_accumulator, (a.store, b.store))):
            continue
        if a.buffer is b.buffer:
            raise CompileError(
                f"this must wait for the other units' access to {a.buffer.name}, but only some "
                "of the cube's units come here, and the rest may be waiting for them. Move it "
                f"after the branch or the loop in which they part\n{_site_of(op)}"
            )
        if not (a.store and a.store is b.store):
            first, second = sorted((a.buffer, b.buffer), key=program.params.index)
            program.unordered.setdefault((first, second), _site_of(op))


def _site_of(op: Op) -> Site | None:
    inner = (x for block in op.blocks for x in block.walk())
    return op.site or next((x.site for x in inner if x.site), None)


def _is_of_an_accumulator(store: DealtStore) -> bool:
    return not store.copies or all(x.attr.space == "local" for x in store.ops if x.kind == "store")


def _after(kind: str, pending: set[_Touch]) -> set[_Touch]:
    if kind == "sync_cube":
        return set()
    return (
        {x for x in pending if (x.store.team if x.store else x).planes != 1}
        if kind == "sync_plane"
        else pending
    )
