"""How many units run side by side, and the program lowered to suit."""

from __future__ import annotations

from rooftile.backends.cpu.codegen.arithmetic import native_casts
from rooftile.backends.cpu.codegen.plan import BodyPlan, general_copy, plan_body
from rooftile.backends.cpu.machine import Machine
from rooftile.ir.analyses.uniformity import is_unit_pos, splits_at_planes
from rooftile.ir.builder import Builder
from rooftile.ir.nodes import Op, Program
from rooftile.ir.passes.dead_code import remove_dead_code
from rooftile.ir.passes.pipeline import Lowering, lower
from rooftile.ir.rewriting import clone, rewrite
from rooftile.ir.types import f64


def lower_to_lanes(program: Program, machine: Machine) -> BodyPlan:
    """Lowered copies of the program, and the number of lanes in the planes of each."""
    ops = list(program.body.walk())
    has_vectors = any(op.type.width for op in ops)
    cooperates = any(op.kind.startswith("plane_") or op.kind == "sync_plane" for op in ops)
    # Two registers at once hide the latency of each, and halve the cost of scalar work.
    best = machine.vector_bytes // (4 if _carries_f64(program) else 2)
    if program.over_rank:
        lanes = program.plane_dim if program.plane_dim_asked else 1 if has_vectors else best
    else:
        if not cooperates and program.plane_dim > 1:
            if has_vectors or program.units == 1:
                program = _one_unit_planes(program)
            elif 2 * program.plane_dim == best and _ignores_planes(program, ops, best):
                program = _wider_planes(program, best)
        if any(_divides_unit_pos(op, program.plane_dim) for op in program.body.walk()):
            program = _split_unit_pos(program)
        lanes = program.plane_dim
    updates_rows = lanes == 1 and any(op.kind == "atomic" for op in ops)
    lowering = Lowering(
        native_casts=native_casts(machine),
        split_vectors=has_vectors and lanes > 1,
        replaces=True,
        keeps_ints=bool(program.over_rank) and (not has_vectors or updates_rows),
        fma=machine.has_fma,
    )
    program = lower(program, lowering)
    if lowering.keeps_ints:
        return plan_body(program, lanes, machine, lanes_fixed=program.plane_dim_asked)
    return BodyPlan(general_copy(program, lanes))


def _carries_f64(original: Program) -> bool:
    """Tracing leaves slots for Python floats that nothing computes on, which must not count."""

    def reads_f64(program: Program) -> bool:
        kinds = {op.kind for op in program.body.walk() if op.dtype is f64}
        return "get" in kinds and not kinds <= {"get", "select"}

    if not reads_f64(original):
        return False
    remove_dead_code(program := clone(original))
    return reads_f64(program)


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


def _ignores_planes(program: Program, ops: list[Op], lanes: int) -> bool:
    """Whether planes of `lanes` units would fit the cube's rows, and make no other difference."""
    if program.cube_dim[0] % lanes:
        return False
    for op in ops:
        if op.kind == "mul" and _names_plane(op):
            if op.args[1].constant != program.plane_dim:
                return False
        elif any(map(_names_plane, op.args)) and not is_unit_pos(op, program.plane_dim):
            return False
    return True


def _names_plane(op: Op) -> bool:
    return op.kind in ("plane", "lane") or (op.kind == "mul" and op.args[0].kind == "plane")


def _wider_planes(original: Program, lanes: int) -> Program:
    program = clone(original)
    program.plane_dim = lanes

    def rule(b: Builder, op: Op) -> Op:
        scales = op.kind == "mul" and _names_plane(op)
        return b.apply("mul", op.args[0], b.index(lanes)) if scales else op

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
