"""Fewer accesses for the same effect, where a branch hides that."""

from __future__ import annotations

from rooftile.ir.analyses.polynomials import Polynomials
from rooftile.ir.builder import Builder
from rooftile.ir.nodes import Block, Op, Program, Slot
from rooftile.ir.ops import OPS, Effect


def join_stores(program: Program) -> bool:
    """Where both sides of an `if` end by storing to one element, store once, after it.

    Says whether there was such an `if`; `simplify` should follow, and may make it a `select`.
    """
    changed = False
    for branch in reversed([op for op in program.body.walk() if op.kind == "if"]):
        while _join_last(program, branch):
            changed = True
    return changed


def _is_plain_store(op: Op) -> bool:
    return op.kind == "store" and len(op.args) == 3 and not op.args[2].type.width


def _join_last(program: Program, branch: Op) -> bool:
    stores = [_last_effect(side) for side in branch.blocks]
    first, second = stores
    if not (
        first
        and second
        and first.attr is second.attr
        and all(map(_is_plain_store, (first, second)))
    ):
        return False
    polynomials, outer = Polynomials(), branch.block
    offset = polynomials.of(first.args[0])
    if offset != polynomials.of(second.args[0]) or outer is None:
        return False
    b, slot = Builder(program), Slot(first.args[2].type)
    at = outer.ops.index(branch) + 1
    later, outer.ops = outer.ops[at:], outer.ops[:at]
    with b.inside(outer):
        b.store(first.attr, offset.build(b), b.get(slot), site=first.site)
    outer.ops += later
    for store in (first, second):
        store.kind, store.args, store.attr, store.site = "set", store.args[2:], slot, None
    return True


def _last_effect(block: Block) -> Op | None:
    effects = (op for op in reversed(block.ops) if OPS[op.kind].effect is not Effect.PURE)
    return next((op for op in effects if op.kind not in ("get", "set")), None)
