"""Takes out of a loop the gathers that give the same values in every pass, such as `p[i, 0]`.

LLVM leaves those in, because a check stands before each. Here the start of the first pass is copied
in front of the loop, checks and all, so that a fault is still the one that would have come first.
"""

from __future__ import annotations

from itertools import takewhile

from rooftile.ir.analyses.uniformity import Agreement, analyze
from rooftile.ir.nodes import VOID, Block, Op, Program
from rooftile.ir.ops import OPS, Effect
from rooftile.ir.types import bool_

_CHANGES_MEMORY = ("store", "atomic", "sync_cube", "sync_plane")


def hoist_loads(program: Program, lanes: int) -> None:
    loops = [op for op in program.body.walk() if op.kind == "for" and op.args[2].constant]
    levels = analyze(program, lanes).values if loops else {}
    for loop in loops:
        body = loop.blocks[0]
        if any(levels[bound] is Agreement.VARYING for bound in loop.args):
            continue
        if any(op.kind in _CHANGES_MEMORY for op in body.walk()):
            continue
        start = list(takewhile(_only_reads, body.ops))
        changing = {loop}
        for op in start:
            if op.kind == "get" or not changing.isdisjoint(op.args):
                changing.add(op)
        loads = [op for op in start if op.kind == "load" and op not in changing]
        if gathers := [op for op in loads if levels[op] is Agreement.VARYING]:
            _hoist(loop, start[: start.index(gathers[-1]) + 1], changing)


def _only_reads(op: Op) -> bool:
    return op.kind in ("get", "load", "check") or OPS[op.kind].effect is Effect.PURE


def _hoist(loop: Op, start: list[Op], changing: set[Op]) -> None:
    body, outer, first_pass = loop.blocks[0], loop.block, {loop: loop.args[0]}
    assert outer
    body.ops[: len(start)] = [op for op in start if op in changing]
    for op in start:
        if op in changing:
            args = tuple(first_pass.get(arg, arg) for arg in op.args)
            first_pass[op] = Op(op.kind, op.type, args, op.attr, site=op.site)
    guarded = Block()
    guarded.ops = [*(first_pass.get(op, op) for op in start), loop]
    runs = Op("lt", bool_.scalar, loop.args[:2][:: 1 if loop.args[2].constant > 0 else -1])
    guard = Op("if", VOID, (runs,), blocks=(guarded, Block()))
    at = outer.ops.index(loop)
    outer.ops[at : at + 1] = [runs, guard]
    runs.block = guard.block = outer
    for op in guarded.ops:
        op.block = guarded
