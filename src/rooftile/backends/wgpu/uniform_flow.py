"""What WGSL's rules about barriers need beyond our own.

We know that all units of a cube load the same value from the same place. WGSL doubts that of any
memory that can be written, and refuses a barrier that such a value leads to.
"""

from __future__ import annotations

from rooftile.backends.wgpu.lowering import PLANE_OPS, Lowered
from rooftile.ir.analyses.uniformity import Agreement, Uniformity
from rooftile.ir.nodes import Op, Slot


def doubted_values(lowered: Lowered, levels: Uniformity) -> dict[Op, list[Op]]:
    """For each branch, loop and check before a barrier: those of its operands that WGSL doubts."""
    ops = list(lowered.program.body.walk())
    doubted = _doubted(lowered, ops)
    found = {}
    for op in ops[: _end_of_barriers(ops)]:
        if op.kind in ("if", "for", "check") and levels.control[op] is Agreement.CUBE:
            steering = op.args[:1] if op.kind == "check" else op.args
            if all(levels.values[arg] is Agreement.CUBE for arg in steering):
                found[op] = [arg for arg in steering if arg in doubted]
    return found


def _end_of_barriers(ops: list[Op]) -> int:
    """The place in a program's ops from which on no barrier can be reached."""
    last = max(i for i, op in enumerate(ops) if op.kind == "sync_cube")
    for i, op in enumerate(ops[:last]):
        if op.kind in ("for", "loop"):
            if (end := i + sum(1 for _ in op.blocks[0].walk())) >= last:
                return end + 1
    return last


def _doubted(lowered: Lowered, ops: list[Op]) -> set[Op | Slot]:
    constant = {
        cells.buffer
        for cells in lowered.layout.arrays
        if cells.buffer.space == "global" and not cells.writable
    }
    users: dict[Op | Slot, list[Op | Slot]] = {}
    sources: list[Op | Slot] = []
    for op in ops:
        for arg in op.args:
            users.setdefault(arg, []).append(op.attr if op.kind == "set" else op)
            if arg.kind in ("plane", "lane"):  # the same for all, if a cube has only one
                sources.append(arg)
        if op.kind == "get":
            users.setdefault(op.attr, []).append(op)
        elif op.kind in (*PLANE_OPS, "atomic") or (op.kind == "load" and op.attr not in constant):
            sources.append(op)
    found: set[Op | Slot] = set()
    while sources:
        if (value := sources.pop()) not in found:
            found.add(value)
            sources += users.get(value, ())
    return found


def follows_a_check(lowered: Lowered) -> set[Op]:
    """The cube's barriers at which a unit may have failed since the one before."""
    body, found = lowered.program.body, set()
    for block in (body, *(block for op in body.walk() for block in op.blocks)):
        unsure = block is not body
        for op in block.ops:
            if op.kind == "sync_cube":
                if unsure:
                    found.add(op)
                unsure = False
            elif not unsure:
                within = (op, *(inner for part in op.blocks for inner in part.walk()))
                unsure = any(inner.kind == "check" or inner in lowered.waits for inner in within)
    return found
