"""Loads a view's elements once, where it is made, for the reads that no write can come before."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence

from rooftile.ir.builder import Builder
from rooftile.ir.nodes import Block, Op, Program, Slot
from rooftile.ir.ops import OPS, Effect


def load_at_origins(program: Program, loads: Mapping[Op, Sequence[Op]], checked: bool) -> None:
    """`loads` are listed by the op that marks their view's origin."""
    order = {op: place for place, op in enumerate(program.body.walk())}
    owners: dict[Block | None, Op] = {block: op for op in order for block in op.blocks}
    written = program.buffers("store", "atomic")
    for origin, reads in loads.items():
        b, home, early = Builder(program), origin.block, Block()
        assert home is not None
        with b.inside(early):
            by_offset: defaultdict[Op, list[Op]] = defaultdict(list)
            for load in reads:
                offset = _made_at(b, load.args[0], order, order[origin])
                if offset and _is_inside(load, home, owners):
                    by_offset[offset].append(load)
            for offset, same in by_offset.items():
                first = same[0]
                # A load that the unit would not have made could race with another unit's store.
                harmless = checked and first.attr not in written
                if (same[1:] or first.block is not home) and (harmless or _reaches(home, same)):
                    slot = Slot(first.type)
                    b.set(slot, b.load(first.attr, offset, site=first.site))
                    for load in same:
                        load.kind, load.args, load.attr, load.site = "get", (), slot, None
        for op in early.ops:
            op.block = home
        place = home.ops.index(origin)
        home.ops[place:place] = early.ops


def _made_at(b: Builder, op: Op, order: Mapping[Op, int], place: int) -> Op | None:
    """The same value, from only what the program has computed before `place`."""
    if op.block is None or order[op] < place:
        return op
    if OPS[op.kind].effect is not Effect.PURE:
        return None
    args = [made for arg in op.args if (made := _made_at(b, arg, order, place))]
    return b.pure(op.kind, op.type, *args, attr=op.attr) if len(args) == len(op.args) else None


def _is_inside(op: Op, block: Block, owners: Mapping[Block | None, Op]) -> bool:
    while op.block is not block and op.block in owners:
        op = owners[op.block]
    return op.block is block


def _reaches(block: Block, loads: Collection[Op]) -> bool:
    """Whether every path through the block makes one of the loads, if its loops run at all."""
    for op in block.ops:
        if op.kind in ("for", "loop"):
            found = any(inner in loads for inner in op.blocks[0].walk())
        elif op.kind == "scope":  # its first op may leave it, as an early `return` does
            found = op.blocks[0].ops[0].kind != "if" and _reaches(op.blocks[0], loads)
        else:
            found = all(_reaches(arm, loads) for arm in op.blocks) if op.blocks else op in loads
        if found:
            return True
    return False
