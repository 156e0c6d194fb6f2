"""Takes out of a loop the gathers that give the same values in every pass, such as `p[i, 0]`.

LLVM leaves those in, because a check stands before each. Here the start of the first pass is copied
in front of the loop, checks and all, so that a fault is still the one that would have come first.
"""

from __future__ import annotations

from itertools import product, takewhile

from rooftile.backends.cpu.codegen.interior import Separation
from rooftile.ir.analyses.uniformity import Agreement, analyze
from rooftile.ir.nodes import VOID, Block, Op, Program
from rooftile.ir.ops import OPS, Effect
from rooftile.ir.types import bool_


def hoist_loads(
    program: Program, lanes: int, separations: dict[Separation, None] | None = None
) -> None:
    """With `separations` to add to, loads also leave loops that write other arrays."""
    loops = [op for op in program.body.walk() if op.kind == "for" and op.args[2].constant]
    levels = analyze(program, lanes).values if loops else {}
    for loop in loops:
        body = loop.blocks[0]
        if separations is None and any(levels[bound] is Agreement.VARYING for bound in loop.args):
            continue
        ops = list(body.walk())
        written = [op.attr for op in ops if op.kind == "store"]
        written += [op.attr[0] for op in ops if op.kind == "atomic"]
        if any(op.kind.startswith("sync_") for op in ops) or (written and separations is None):
            continue
        start = list(takewhile(_only_reads, body.ops))
        changing = {loop}
        for op in start:
            rewritten = op.kind == "load" and op.attr in written
            if op.kind == "get" or rewritten or not changing.isdisjoint(op.args):
                changing.add(op)
        loads = [op for op in start if op.kind == "load" and op not in changing]
        # LLVM takes a scalar out by itself, unless a store might change it.
        costly = [op for op in loads if levels[op] is Agreement.VARYING or (written and lanes == 1)]
        if not costly:
            continue
        checks = [op for op in start if op.kind == "check" and op not in changing]
        hoisted = start[: max(map(start.index, costly + checks)) + 1]
        _hoist(loop, hoisted, changing)
        if separations is not None:
            for load, buffer in product((op for op in loads if op in hoisted), written):
                if load.attr.space == buffer.space == "global":
                    separations[Separation(load.attr, buffer)] = None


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
