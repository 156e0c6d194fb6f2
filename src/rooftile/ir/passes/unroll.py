"""Writes out short loops with constant bounds, so that later passes see each pass's numbers."""

from __future__ import annotations

from collections.abc import Callable, Iterable

from rooftile.ir.builder import Builder
from rooftile.ir.nodes import Block, Label, Op, Program


def unroll_loops(program: Program, most_ops: int, wanted: Callable[[Op, int], bool]) -> bool:
    """Unroll each innermost loop that is `wanted(loop, trips)` and grows to no more than
    `most_ops`. Says whether there was one; `simplify` should follow, and then another call."""
    b, changed = Builder(program), False
    for loop in [op for op in program.body.walk() if op.kind == "for" and not _nests(op)]:
        bounds = [arg.constant for arg in loop.args]
        if None in bounds:
            continue
        counters, body = range(*bounds)[: most_ops + 1], list(loop.blocks[0].walk())
        if (
            len(counters) * len(body) > most_ops
            or loop.blocks[0].breaks
            or not wanted(loop, len(counters))
        ):
            continue
        outer = loop.block
        assert outer
        passes = []
        for counter in counters:
            passes += copy_ops(loop.blocks[0].ops, outer, {loop: b.const(counter, loop.dtype)})
        at = outer.ops.index(loop)
        outer.ops[at : at + 1] = passes
        changed = True
    return changed


def _nests(loop: Op) -> bool:
    return any(op.kind in ("for", "loop") for op in loop.blocks[0].walk())


def copy_ops(ops: Iterable[Op], home: Block, copies: dict[Op, Op]) -> list[Op]:
    """Copies to put in `home`, with scopes of their own. `copies` gains each of them."""
    labels: dict[Label, Label] = {}

    def copy(op: Op, block: Block) -> Op:
        attr = op.attr
        if op.kind == "scope":
            attr = labels[op.attr] = Label()
        elif op.kind == "break":
            attr = labels.get(attr, attr)
        args = tuple([copies.get(arg, arg) for arg in op.args])
        twin = copies[op] = Op(op.kind, op.type, args, attr, site=op.site)
        twin.block, twin.blocks = block, tuple(Block() for _ in op.blocks)
        for inner, original in zip(twin.blocks, op.blocks, strict=True):
            inner.ops = [copy(nested, inner) for nested in original.ops]
        return twin

    return [copy(op, home) for op in ops]
