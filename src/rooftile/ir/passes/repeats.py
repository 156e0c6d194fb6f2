"""Drops the checks that a unit has already made, and loads of what it has just loaded or stored.

`sums[label[i], 0] += a` and `sums[label[i], 1] += b` are then seen to update one row.
"""

from __future__ import annotations

from collections.abc import Iterable
from itertools import chain

from rooftile.ir.builder import Builder
from rooftile.ir.nodes import Block, Buffer, Op, Program
from rooftile.ir.ops import OPS, Effect
from rooftile.ir.rewriting import rebuild, rewrite
from rooftile.ir.types import Type

_Load = tuple[Buffer, Type, tuple[Op, ...]]


def drop_repeats(program: Program) -> None:
    written = set(program.buffers("store", "atomic"))
    loops = (op for op in program.body.walk() if op.kind == "loop")
    innermost = {op: loop for loop in loops for op in loop.blocks[0].walk()}
    earlier: dict[object, Op] = {}
    writes = 0  # so far. Any may change any array, unless the arrays are known to lie apart

    def element(op: Op) -> object:
        stays = program.updates_apart and op.attr not in written
        # A `while` may watch for the host.
        return op.attr, op.args[:2], innermost.get(op), None if stays else writes

    def rule(b: Builder, op: Op) -> Op | None:
        nonlocal writes
        writes += _writes(op) or (
            op.kind in ("for", "loop") and any(map(_writes, op.blocks[0].walk()))
        )
        if op.kind == "check":
            key: object = op.args[0]
        elif _is_plain(op):
            key = element(op)
        else:
            return rebuild(b, op)
        first = earlier.get(key)
        if op.kind != "store" and first and first.block and first.block.open:
            return {"check": None, "load": first, "store": first.args[-1]}[first.kind]
        earlier[key] = op
        return op

    rewrite(program, rule)


def _writes(op: Op) -> bool:
    return OPS[op.kind].effect is Effect.WRITE and op.kind not in ("set", "check")


def _is_plain(op: Op) -> bool:
    """Whether it is an access of one element of an argument, with no mask."""
    whole = len(op.args) == {"load": 2, "store": 3}.get(op.kind)
    return whole and op.attr.space == "global" and not (op.type.width or op.args[-1].type.width)


def reuse_loads(program: Program) -> bool:
    """In a cube of one unit, use a load's value again while its memory must be unchanged.

    Says whether any was. A tile's vectors are loaded at each use, so many are.
    """
    equal: dict[Op, Op] = {}

    def forget(known: dict[_Load, Op], ops: Iterable[Op]) -> None:
        for op in ops:
            if op.kind == "store":
                is_argument = op.attr.space == "global"  # which may overlap any other
                for key in list(known):
                    if key[0] is op.attr or (is_argument and key[0].space == "global"):
                        del known[key]
            elif op.kind == "loop" or (_writes(op) and op.kind != "prefetch"):
                known.clear()

    def visit(block: Block, known: dict[_Load, Op]) -> None:
        for op in block.ops:
            if equal:
                op.args = tuple([equal.get(arg, arg) for arg in op.args])
            if op.kind == "load":
                if (first := known.setdefault((op.attr, op.type, op.args), op)) is not op:
                    equal[op] = first
            elif op.blocks:
                inside = dict(known)
                if known:
                    forget(known, chain([op], *(inner.walk() for inner in op.blocks)))
                for inner in op.blocks:
                    visit(inner, dict(known if op.kind in ("for", "loop") else inside))
            elif known:
                forget(known, [op])

    visit(program.body, {})
    return bool(equal)
