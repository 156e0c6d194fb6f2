"""Drops what cannot affect a launch: unused values, unread slots, and empty control ops."""

from __future__ import annotations

from collections import defaultdict

from rooftile.ir.nodes import Block, Label, Op, Program, Slot
from rooftile.ir.ops import OPS, Effect

# A `loop` is kept even when it computes nothing, since it may be waiting for another unit.
_ROOTS = {kind for kind, spec in OPS.items() if spec.effect is Effect.WRITE} - {"set"} | {"loop"}


def remove_dead_code(program: Program) -> None:
    owners: dict[Block, Op] = {}
    # A live `get` needs every `set` of its slot, and a live `scope` every `break` that leaves it.
    feeders: defaultdict[Slot | Label, list[Op]] = defaultdict(list)
    pending: list[Op] = []
    for op in program.body.walk():
        if op.kind in _ROOTS:
            pending.append(op)
        elif op.kind in ("set", "break"):
            feeders[op.attr].append(op)
        for inner in op.blocks:
            owners[inner] = op

    live: set[Op] = set()
    while pending:
        op = pending.pop()
        if op in live:
            continue
        live.add(op)
        pending += op.args
        if op.block is not None and op.block in owners:
            pending.append(owners[op.block])
        if op.kind in ("get", "scope"):
            pending += feeders.pop(op.attr, ())

    for block in (program.body, *owners):
        block.ops = [op for op in block.ops if op in live]
