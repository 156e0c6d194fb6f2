"""The order of the passes that take a program to what WGSL can say, and what is refused."""

from __future__ import annotations

from dataclasses import dataclass

from rooftile.backends.wgpu.abilities import Abilities
from rooftile.backends.wgpu.cells import ACCESSES, CellLayout, buffer_of, use_cells
from rooftile.backends.wgpu.expansions import expand
from rooftile.backends.wgpu.expressions import FAST_MATH
from rooftile.backends.wgpu.nesting import refuse_deep_nesting
from rooftile.backends.wgpu.shader import OVER_UNITS, SMALL_INT, Variant
from rooftile.backends.wgpu.strict_floats import hide_floats, hide_products
from rooftile.errors import CompileError
from rooftile.ir.analyses import uniformity
from rooftile.ir.analyses.uniformity import Agreement
from rooftile.ir.nodes import Buffer, Op, Program
from rooftile.ir.passes import pipeline
from rooftile.ir.passes.dead_code import remove_dead_code
from rooftile.ir.passes.narrow_floats import lower_narrow_casts
from rooftile.ir.passes.narrow_index import narrow_index
from rooftile.ir.passes.proofs import apply_ranges
from rooftile.ir.passes.simplify import simplify
from rooftile.ir.rewriting import clone, rewrite
from rooftile.ir.types import f16, f64, i64
from rooftile.ir.verifier import verify

PLANE_OPS = ("plane_reduce", "plane_scan", "plane_ballot", "plane_shuffle", "sync_plane")


@dataclass(frozen=True)
class Lowered:
    program: Program
    layout: CellLayout
    waits: frozenset[Op]  # the loops in which a unit may be waiting for another
    storage_barriers: frozenset[Op]  # the cube's barriers that must order global memory too


def lower(program: Program, abilities: Abilities, variant: Variant) -> Lowered:
    program = clone(program)
    simplify(program)
    if program.index is i64 and apply_ranges(program):  # proofs are easiest before narrowing
        simplify(program)
    _refuse_divergent_barriers(program)
    if program.index is i64:
        units = OVER_UNITS if program.over_rank else 1
        most_int = None if variant.large else SMALL_INT
        narrow_index(program, lambda leaf: _greatest(leaf, abilities, variant, units), most_int)

    hide_products(program)
    casts = frozenset({f16} if abilities.half_casts else ())
    in_f64 = any(op.kind in FAST_MATH and op.dtype is f64 for op in program.body.walk())
    lowering = pipeline.Lowering(
        native_math=frozenset(FAST_MATH if program.fast_math and not in_f64 else ()),
        native_casts=casts,
        split_vectors=True,
        wide_access_bytes=16,
        flatten_over=OVER_UNITS,
        atomic_bits=64 if abilities.int64_atomics else 32,
        fma=False,  # WGSL's may round twice
    )
    program = pipeline.lower(program, lowering)
    _widen_plane_barriers(program)
    _refuse_what_is_missing(program, abilities)

    loops = (op for op in program.body.walk() if op.kind == "loop")
    waits = frozenset(op for op in loops if any(o.kind == "atomic" for o in op.blocks[0].walk()))
    coherent = any(op.kind == "sync_plane" for op in program.body.walk())
    layout = use_cells(program, dict(variant.homes), abilities, coherent)
    if coherent and abilities.planes_in_one_thread:
        rewrite(program, lambda b, op: None if op.kind == "sync_plane" else op)
    lower_narrow_casts(program, native=casts)  # those of atomics
    expand(program)
    hide_floats(program)
    remove_dead_code(program)
    refuse_deep_nesting(program)
    if pipeline.VERIFY:
        verify(program)
    return Lowered(program, layout, waits, _storage_barriers(program, layout))


def _storage_barriers(program: Program, layout: CellLayout) -> frozenset[Op]:
    """Those with an access to written global memory on each side. In a loop, any is on both."""
    written = {c.buffer for c in layout.arrays if c.writable}

    def touches(op: Op) -> bool:
        return op.kind in ACCESSES and buffer_of(op) in written

    ops = list(program.body.walk())
    marks = [i for i, op in enumerate(ops) if touches(op)]
    between = ops[marks[0] : marks[-1]] if marks else []
    for loop in ops:
        if loop.kind in ("for", "loop") and any(map(touches, loop.blocks[0].walk())):
            between += loop.blocks[0].walk()
    return frozenset(op for op in between if op.kind == "sync_cube")


def _greatest(leaf: Op, abilities: Abilities, variant: Variant, units: int) -> int | None:
    if leaf.kind == "extent":
        return abilities.max_extent(leaf.attr[0].dtype)
    if leaf.kind in ("grid", "position", "cube") and not variant.large:
        return abilities.max_dispatch * units
    return None


def _refuse_divergent_barriers(program: Program) -> None:
    for barrier in uniformity.divergent_barriers(program):
        group = barrier.kind.removeprefix("sync_")
        raise CompileError(
            f"in kernel {program.name}: {barrier.kind}() is in divergent control flow: some units "
            f"of a {group} may not reach it. Move it out of the branches, loops and early exits "
            f"that differ between units\n{barrier.site}"
        )


def _widen_plane_barriers(program: Program) -> None:
    """WGSL's plane barrier orders no memory, so the cube's stands in wherever it can."""
    barriers = [op for op in program.body.walk() if op.kind == "sync_plane"]
    control = uniformity.analyze(program).control if barriers else {}
    for op in barriers:
        if control[op] is Agreement.CUBE:
            op.kind = "sync_cube"


def _refuse_what_is_missing(program: Program, abilities: Abilities) -> None:
    heading = f"in kernel {program.name}: this adapter has no"
    for param in program.params:
        if isinstance(param, Buffer) and param.step != param.dtype.itemsize:
            raise CompileError(f"{heading} access to misaligned elements, as {param.name} has")
    for op in program.body.walk():
        where = f"\n{op.site}" if op.site else ""
        if op.kind in PLANE_OPS and not abilities.subgroup_size:
            raise CompileError(
                f"{heading} subgroups, which plane operations need. "
                f"Use shared memory and sync_cube(){where}"
            )
        if op.kind == "sync_plane" and not abilities.subgroup_barrier:
            raise CompileError(
                f"{heading} barrier for one plane alone. Have every plane reach it{where}"
            )
        for value in (op, *op.args):
            if not abilities.has(value.dtype):
                raise CompileError(
                    f"{heading} {value.dtype}. Use 32-bit types, and cast ints to rt.f32 "
                    f"before they meet a float or `/`{where}"
                )
