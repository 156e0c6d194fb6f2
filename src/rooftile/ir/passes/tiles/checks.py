"""Lowers a check on every element of a tile, such as that its Python ints fit an i32."""

from __future__ import annotations

from rooftile.ir.builder import Builder
from rooftile.ir.nodes import Op, Program, Slot
from rooftile.ir.passes.tiles.certainty import Certainty
from rooftile.ir.passes.tiles.writer import TileTarget, TileWriter
from rooftile.ir.rewriting import rewrite
from rooftile.ir.tiles import Body, Fold, is_tile, sizes_of
from rooftile.ir.types import bool_, i32


def _tests_a_tile(op: Op) -> bool:
    return op.kind == "reduce" and is_tile(op.args[0])


def lower_checks(program: Program, target: TileTarget) -> None:
    """Bounds on the elements mostly settle it, and only otherwise is each one looked at."""
    w = TileWriter(program, target)

    def rule(b: Builder, op: Op) -> Op:
        if not _tests_a_tile(op):
            return op
        [mask], true = op.args, w.const(True, bool_)
        w.set(holds := Slot(bool_.scalar), true)
        for sure in w.branches(Certainty(w).always(mask, True)):
            if not sure:
                for axis, size in sizes_of(mask).items():
                    [mask] = Fold(axis, Body.of("and", bool_)).emit(
                        w, w.const(size, i32), true, mask
                    )
                w.set(holds, mask)
        return w.get(holds)

    if any(map(_tests_a_tile, program.body.walk())):
        rewrite(program, rule, w)
