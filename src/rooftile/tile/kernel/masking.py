"""Runs a loop's body for some workers only, while the others still reach its barriers."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from rooftile.ir.builder import Builder
from rooftile.ir.nodes import TOUCHES, VOID, Block, Op, Slot
from rooftile.language.core.arithmetic import truth
from rooftile.language.core.trace import active
from rooftile.language.core.values import Value
from rooftile.language.frontend.functions import function

_GUARDED = ("load", "store", "check", "print", "tile_load", "tile_store", "tile_apply", *TOUCHES)


@function
def only_if(condition: Any) -> Iterator[None]:
    """`for _ in only_if(c):` is `if c:`, except that every unit reaches a barrier inside."""
    taken = truth(condition)
    trace = active()
    block, first, exits = trace.builder.block, len(trace.builder.block.ops), len(trace.exits)
    if taken:
        yield None
    if isinstance(taken, Value) and len(trace.exits) == exits:
        _release_barriers(trace.builder, block, first)


def _release_barriers(b: Builder, block: Block, at: int) -> None:
    """Replace the `if` at this place by its body, with each access under its own `if`."""
    branch = block.ops[at]
    then = branch.blocks[0]
    if not any(op.kind == "sync_cube" for op in then.walk()):
        return
    condition, after = branch.args[0], block.ops[at + 1 :]
    replaced: dict[Op, Op] = {}

    def guard(ops: list[Op]) -> None:
        for op in ops:
            op.args = tuple(replaced.get(arg, arg) for arg in op.args)
            if op.kind not in _GUARDED:
                b.append(op)
                for inner in op.blocks:
                    nested, inner.ops = inner.ops, []
                    with b.inside(inner):
                        guard(nested)
                continue
            result = None if op.type is VOID else Slot(op.type)
            if result:
                b.set(result, b.const(0, op.type))
            with b.inside(b.control("if", condition).blocks[0]):
                b.append(op)
                if result:
                    b.set(result, op)
            if result:
                replaced[op] = b.get(result)

    del block.ops[at:]
    body, then.ops = then.ops, []
    guard(body)
    b.append(branch)  # its other arm puts back the variables of the units that were masked
    block.ops += after
