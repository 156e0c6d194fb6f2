"""A program as the C++ source of one kernel. No name or text of the user's appears in it."""

from __future__ import annotations

import importlib
import math
from dataclasses import dataclass

from rooftile.backends.cuda import (
    accesses,
    carrying_on,
    cooperation,
    expressions,
    narrowing,
    prelude,
    reporting,
)
from rooftile.backends.cuda.architectures import Architecture
from rooftile.backends.cuda.control import Control
from rooftile.backends.cuda.dialect import CUDA, Dialect
from rooftile.backends.cuda.widening import Groups, widen_over
from rooftile.backends.cuda.writer import Handler, Parameter, Writer
from rooftile.errors import CompileError
from rooftile.ir.nodes import Buffer, Op, Program
from rooftile.ir.ops import OPS, Effect
from rooftile.ir.passes import pipeline
from rooftile.ir.passes.dead_code import remove_dead_code
from rooftile.ir.passes.totals import flatten_with_totals
from rooftile.ir.passes.vectors import split_vectors
from rooftile.ir.types import bf16, f16
from rooftile.ir.verifier import verify

ENTRY = "rooftile_kernel"
_ACCESS_BYTES = 16
_OVER_UNITS = 256
_SHARED_ALIGNMENT = 1024  # the most that a buffer may ask for: the period of the widest swizzle


@dataclass(frozen=True)
class EmittedKernel:
    source: str
    parameters: tuple[Parameter, ...]
    program: Program  # as lowered. For `over`, what `widen_over` and `flatten_over` add comes last
    shared_bytes: int
    groups: Groups  # under `over`, the elements that each unit takes


def emit(
    program: Program, architecture: Architecture, dialect: Dialect = CUDA, *, narrow: bool = True
) -> EmittedKernel:
    """`narrow` code serves only the launches that `narrowing.fits`."""
    lowered, groups = _lower(narrowing.narrowed(program) if narrow else program)
    control = Control(lowered)
    w = _write_body(lowered, control, architecture, dialect)
    memory, shared_bytes = _allocate(w)
    if shared_bytes > architecture.shared_bytes:
        raise CompileError(
            f"{program.name} needs {shared_bytes:,} bytes of shared memory once it is aligned, and "
            f"{architecture.name} has {architecture.shared_bytes:,}. Use smaller shared arrays"
        )
    start = [*_places(lowered), *["int leaving = 0;"] * bool(control.voting), *memory]
    start += [f"{expressions.c_type(s.type.dtype)} {name};" for s, name in w.slots.items()]
    parameters = tuple(w.parameters.values())
    # One cube to a multiprocessor lets a kernel have all of the registers. `over` wants many cubes,
    # but if the assembler aims for the most, it saves registers by putting off a wide unit's loads.
    least_cubes = ", 1" if not program.over_rank else ", 2" * (groups.width > 1)
    bounds = f"{lowered.units}{least_cubes}"
    lines = [
        "".join([prelude.TYPES, dialect.prelude, prelude.BASICS, *w.required]),
        f'extern "C" __global__ void __launch_bounds__({bounds}) {ENTRY}(',
        ",\n".join(f"    {parameter.declaration}" for parameter in parameters) + ") {",
        *(f"  {line}" for line in (*start, *w.prologue)),
        *w.lines,
        "}\n",
    ]
    return EmittedKernel("\n".join(lines), parameters, lowered, shared_bytes, groups)


def _write_body(
    program: Program, control: Control, architecture: Architecture, dialect: Dialect
) -> Writer:
    kinds = {op.kind for op in program.body.walk()}
    handlers = _HANDLERS | control.handlers()
    primitives = kinds - handlers.keys()
    if primitives:
        handlers |= importlib.import_module("rooftile.backends.cuda.primitives").HANDLERS
    if "check" in kinds and any(OPS[kind].effect is not Effect.PURE for kind in primitives):
        carrying_on.confine(program)
        carrying = carrying_on.CarryingWriter(program, architecture, dialect, handlers)
        carrying.write_body(control)
        return carrying
    w = Writer(program, architecture, dialect, handlers)
    w.block(program.body)
    return w


def _lower(program: Program) -> tuple[Program, Groups]:
    math_functions = expressions.LIBRARY_MATH if program.fast_math else expressions.EXACT_MATH
    lowered = pipeline.lower(program, pipeline.Lowering(math_functions, frozenset((f16, bf16))))
    groups = Groups()
    if lowered.over_rank:
        groups = widen_over(lowered, _ACCESS_BYTES)
        flatten_with_totals(lowered, _OVER_UNITS)
    split_vectors(lowered, _ACCESS_BYTES)
    remove_dead_code(lowered)
    if pipeline.VERIFY:
        verify(lowered)
    return lowered, groups


def _places(program: Program) -> list[str]:
    """A cube is launched flat, so that each `PLANE_DIM` units in a row are a hardware plane."""
    lanes = "(Lanes)-1"
    if rest := program.units % program.plane_dim:
        lanes = f"plane == {program.planes - 1} ? (Lanes){(1 << rest) - 1:#x} : {lanes}"
    return [
        "const u32 plane = threadIdx.x / PLANE_DIM, lane = threadIdx.x % PLANE_DIM;",
        f"Lanes lanes = {lanes};",
    ]


def _allocate(w: Writer) -> tuple[list[str], int]:
    """The declarations of shared and local buffers, and the bytes of shared memory."""

    def alignment(buffer: Buffer) -> int:
        return max(buffer.alignment, _ACCESS_BYTES)

    lines, end = [], 0
    for buffer in sorted(w.allocations, key=alignment, reverse=True):
        name, count = w.allocations[buffer], max(1, math.prod(buffer.shape))
        if buffer.space == "local":
            element = expressions.c_type(buffer.dtype)
            lines.append(f"__align__({_ACCESS_BYTES}) {element} {name}_data[{count}];")
            lines.append(f"char* const {name} = (char*){name}_data;")
        else:
            start = end + -end % alignment(buffer)
            lines.append(f"char* const {name} = shared_memory + {start};")
            end = start + count * buffer.dtype.itemsize
    if end:
        lines.insert(0, f"extern __shared__ __align__({_SHARED_ALIGNMENT}) char shared_memory[];")
    return lines, end + -end % _ACCESS_BYTES


def _elementwise(w: Writer, op: Op) -> str:
    operands = [w.name(arg) for arg in op.args]
    if op.kind == "mul" and op.dtype.is_float and w.program.fast_math:
        return " * ".join(operands)  # which the compiler may fuse with a sum
    return expressions.elementwise(op.kind, op.args[0].dtype, *operands)


def _conversion(w: Writer, op: Op) -> str:
    convert = expressions.cast if op.kind == "cast" else expressions.bitcast
    return convert(w.name(op.args[0]), op.args[0].dtype, op.dtype)


_HANDLERS: dict[str, Handler] = {
    **dict.fromkeys(expressions.ELEMENTWISE, _elementwise),
    "cast": _conversion,
    "bitcast": _conversion,
    "select": lambda w, op: "{} ? {} : {}".format(*map(w.name, op.args)),
    "splat": lambda w, op: [w.name(op.args[0])] * op.type.width,
    "pack": lambda w, op: [w.name(arg) for arg in op.args],
    "extract": lambda w, op: w.elements(op.args[0])[op.attr],
    "get": lambda w, op: w.slot(op.attr),
    "set": lambda w, op: w.line(f"{w.slot(op.attr)} = {w.name(op.args[0])};"),
    **accesses.HANDLERS,
    **cooperation.HANDLERS,
    **reporting.HANDLERS,
}
