"""Drops the loads and checks that a unit has already made, in a kernel with atomics.

`sums[label[i], 0] += a` and `sums[label[i], 1] += b` are then seen to update one row.
"""

from __future__ import annotations

from rooftile.ir.builder import Builder
from rooftile.ir.nodes import Op, Program
from rooftile.ir.rewriting import rebuild, rewrite


def drop_repeats(program: Program) -> None:
    if not program.updates_apart:  # only then is an array that no op writes known to stay as it is
        return
    written = set(program.buffers("store", "atomic"))
    loops = (op for op in program.body.walk() if op.kind == "loop")
    innermost = {op: loop for loop in loops for op in loop.blocks[0].walk()}
    earlier: dict[object, Op] = {}

    def rule(b: Builder, op: Op) -> Op | None:
        if op.kind == "check":
            key: object = op.args[0]
        elif op.kind == "load" and op.attr.space == "global" and op.attr not in written:
            key = op.attr, op.type, op.args, innermost.get(op)  # a `while` may watch for the host
        else:
            return rebuild(b, op)
        if (first := earlier.get(key)) and first.block and first.block.open:
            return first if op.kind == "load" else None
        earlier[key] = op
        return op

    rewrite(program, rule)
