"""The order of the passes that take a traced program to what an emitter prints."""

from __future__ import annotations

from dataclasses import dataclass

from rooftile.ir.nodes import Op, Program
from rooftile.ir.passes.dead_code import remove_dead_code
from rooftile.ir.passes.integers import lower_integers
from rooftile.ir.passes.overflow import lower_overflow_tests
from rooftile.ir.passes.own_sums import sum_in_units
from rooftile.ir.passes.proofs import apply_ranges
from rooftile.ir.passes.repeats import drop_repeats, reuse_loads
from rooftile.ir.passes.serial import avoid_missing_atomics, without_replacements
from rooftile.ir.passes.simplify import simplify
from rooftile.ir.passes.totals import flatten_with_totals
from rooftile.ir.passes.vectors import split_vectors
from rooftile.ir.rewriting import clone
from rooftile.ir.types import DType
from rooftile.ir.verifier import verify

VERIFY = False  # tests turn this on, to check what `lower` gives

_MATH = frozenset(
    {"exp", "exp2", "expm1", "log", "log2", "log1p", "rsqrt", "erf", "erfc", "lgamma"}
    | {"pow", "sin", "cos", "tan", "tanh", "atan2", "fmod", "floordiv", "mod"}
)


@dataclass(frozen=True)
class Lowering:
    """What a target has, and so what is rewritten away for it."""

    native_math: frozenset[str] = frozenset()  # math functions that the emitter prints itself
    native_casts: frozenset[DType] = frozenset()  # narrow floats that it converts itself
    split_vectors: bool = False
    # With `split_vectors`: the most bytes in an access that stays whole. The emitter then aligns
    # each shared buffer that states no alignment to this many bytes.
    wide_access_bytes: int = 0
    flatten_over: int = 0  # units per cube for an `over` program, or 0 to leave it one
    atomic_bits: int = 64  # of the widest element that it updates atomically
    replaces: bool = False  # whether it has the atomic "replace"
    keeps_ints: bool = False  # whether the back end calls `lower_ints` itself
    fma: bool = True  # whether the target has a fused multiply-add


def lower(program: Program, lowering: Lowering) -> Program:
    """A copy of `program` with the same meaning, in the ops that the target has."""
    program = clone(program if lowering.replaces else without_replacements(program))
    simplify(program)
    if program.updates_apart:
        drop_repeats(program)
    if program.units == 1 and not program.over_rank and reuse_loads(program):
        simplify(program)
    if apply_ranges(program):
        simplify(program)
    if sum_in_units(program):
        simplify(program)

    avoid_missing_atomics(program, lowering.atomic_bits)
    # These two are imported on demand: many kernels need neither, and a first call is timed.
    missing = _MATH - lowering.native_math
    if any(op.kind in missing and op.dtype.is_float for op in program.body.walk()):
        from rooftile.ir.passes.math.lowering import lower_math

        lower_math(program, native=lowering.native_math, fma=lowering.fma)
    if any(map(_casts_narrow_float, program.body.walk())):
        from rooftile.ir.passes.narrow_floats import lower_narrow_casts

        lower_narrow_casts(program, native=lowering.native_casts)

    if not lowering.keeps_ints:
        lower_ints(program)
    if lowering.flatten_over and program.over_rank:  # late, as it hides the positions' ranges
        flatten_with_totals(program, lowering.flatten_over)
    if lowering.split_vectors:
        split_vectors(program, lowering.wide_access_bytes)
    remove_dead_code(program)

    if VERIFY:
        verify(program)
    return program


def lower_ints(program: Program) -> None:
    lower_overflow_tests(program)
    lower_integers(program)


def _casts_narrow_float(op: Op) -> bool:
    return op.kind == "cast" and (op.dtype.is_narrow_float or op.args[0].dtype.is_narrow_float)
