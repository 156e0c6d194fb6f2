"""Refuses control flow that is deeper than a driver can follow.

A driver turns each early exit into a branch around all that follows it. Past 80 levels of branches,
Mesa's software driver ignores their conditions and reports nothing.
"""

from __future__ import annotations

from typing import NamedTuple

from rooftile.errors import CompileError
from rooftile.ir.nodes import Block, Label, Program

MAX_NESTING = 72  # the rest is for what the emitter writes around a check or a print
_LEVELS = {"scope": 0, "if": 1, "for": 3, "loop": 3}  # a loop starts with exits of its own


class _Nesting(NamedTuple):
    deepest: int
    last: int  # the level at the block's end
    exits: set[Label]  # the outer scopes that it may leave


def refuse_deep_nesting(program: Program) -> None:
    depth = _measure(program.body).deepest
    if depth > MAX_NESTING:
        raise CompileError(
            f"kernel {program.name} nests its control flow {depth} levels deep, past the "
            f"{MAX_NESTING} that every WebGPU driver gets right. Each `elif` is a level, and so is "
            "each early exit in a row, as from an unrolled loop. Use a run-time loop or a table"
        )


def _measure(block: Block) -> _Nesting:
    deepest, level, exits = 0, 0, set[Label]()
    for op in block.ops:
        if op.kind == "break":
            exits.add(op.attr)
        elif op.blocks:
            inner = list(map(_measure, op.blocks))
            deepest = max(deepest, level + _LEVELS[op.kind] + max(n.deepest for n in inner))
            if leaving := {label for n in inner for label in n.exits} - {op.attr}:
                exits |= leaving
                level += 1
                if op.kind == "if" and any(side.breaks for side in op.blocks):
                    level += max(n.last for n in inner)  # the rest joins the side that stays
    return _Nesting(max(deepest, level), level, exits)
