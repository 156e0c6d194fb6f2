"""Drops the selects that change nothing, or only padding which nothing reads."""

from __future__ import annotations

from rooftile.ir.builder import Builder
from rooftile.ir.nodes import Op, Program
from rooftile.ir.passes.dead_code import remove_dead_code
from rooftile.ir.passes.tiles.graph import Graph
from rooftile.ir.passes.tiles.looping import demand
from rooftile.ir.rewriting import rewrite
from rooftile.ir.tiles import is_tile, sizes_of


def _holds_within(mask: Op, limits: demand.Limits) -> bool:
    if mask.kind in ("and", "tile_broadcast"):
        return all(_holds_within(arg, limits) for arg in mask.args)
    if mask.kind != "lt" or [arg.kind for arg in mask.args] != ["tile_iota", "splat"]:
        return False
    [(axis, size)], stop = sizes_of(mask).items(), mask.args[1].args[0]
    if stop.constant is None:
        return limits.get(axis) is stop
    return bool(stop.constant >= size or stop.constant == limits.get(axis))


def drop_unread_masks(program: Program) -> None:
    if not any(op.kind == "select" and is_tile(op) for op in program.body.walk()):
        return
    unread = {
        op
        for op, limits in demand.needed_of(Graph(program), (), in_loops=False).items()
        if op.kind == "select" and _holds_within(op.args[0], limits)
    }

    def rule(b: Builder, op: Op) -> Op:
        return op.args[1] if op in unread else op

    if unread:
        rewrite(program, rule)
        remove_dead_code(program)
