"""How many units run side by side, and the program lowered to suit."""

from __future__ import annotations

from rooftile.backends.cpu.codegen.arithmetic import native_casts
from rooftile.backends.cpu.machine import Machine
from rooftile.ir.builder import Builder
from rooftile.ir.nodes import Op, Program
from rooftile.ir.passes.pipeline import Lowering, lower
from rooftile.ir.rewriting import clone, rewrite
from rooftile.ir.uniformity import splits_at_planes


def lower_to_lanes(program: Program, machine: Machine) -> tuple[Program, int]:
    """A lowered copy of the program, and the number of lanes in its planes."""
    ops = list(program.body.walk())
    has_vectors = any(op.type.width for op in ops)
    cooperates = any(op.kind.startswith("plane_") or op.kind == "sync_plane" for op in ops)
    if program.over_rank:
        # Two registers at once hide the latency of each, and halve the cost of scalar work.
        lanes = 1 if has_vectors else machine.vector_bytes // 2
    else:
        if program.plane_dim > 1 and not cooperates and (has_vectors or program.units == 1):
            program = _one_unit_planes(program)
        elif any(_divides_unit_pos(op, program.plane_dim) for op in ops):
            program = _split_unit_pos(program)
        lanes = program.plane_dim
    lowering = Lowering(
        native_casts=native_casts(machine),
        split_vectors=has_vectors and lanes > 1,
        fma=bool(machine.features & {"fma", "neon"}),
    )
    return lower(program, lowering), lanes


def _one_unit_planes(original: Program) -> Program:
    """The same units, run in turn, which leaves the vector registers to their own vectors."""
    program, plane_dim = clone(original), original.plane_dim
    program.plane_dim = 1

    def rule(b: Builder, op: Op) -> Op:
        if op.kind == "plane" and original.planes == 1:
            return b.index(0)
        if op.kind in ("plane", "lane"):
            return b.apply(
                "mod" if op.kind == "lane" else "floordiv", b.leaf("plane"), b.index(plane_dim)
            )
        return op

    rewrite(program, rule)
    return program


def _divides_unit_pos(op: Op, plane_dim: int) -> bool:
    return op.kind in ("floordiv", "mod") and splits_at_planes(op, plane_dim)


def _split_unit_pos(original: Program) -> Program:
    """In a cube whose rows are whole planes, make the row uniform and the column linear."""
    program = clone(original)

    def rule(b: Builder, op: Op) -> Op:
        if not _divides_unit_pos(op, program.plane_dim):
            return op
        first, lane = op.args[0].args
        part = b.apply(op.kind, first, op.args[1])
        return b.apply("add", part, lane) if op.kind == "mod" else part

    rewrite(program, rule)
    return program
