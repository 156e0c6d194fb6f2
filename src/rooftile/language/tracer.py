"""Runs a kernel's function once, on stand-ins for its arguments, to get its IR."""

from __future__ import annotations

import inspect
import math
import re
import sys
import traceback
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from rooftile.errors import CompileError, InvalidConfig, LaunchError
from rooftile.ir.messages import Site
from rooftile.ir.nodes import Program
from rooftile.ir.types import f32, f64, i32, i64
from rooftile.ir.verifier import verify
from rooftile.language.arguments import Signature, in_kernel
from rooftile.language.functions import Source
from rooftile.language.tensor import TooMuchMemory
from rooftile.language.trace import Trace, is_user_code, tracing
from rooftile.language.values import FIELD_MARK
from rooftile.runtime.observe import counters
from rooftile.runtime.properties import Properties


@dataclass(frozen=True)
class Options:
    plane_dim: int | None
    checked: bool
    fast_math: bool
    narrow_weak: bool


@dataclass(frozen=True)
class Geometry:
    """The part of a launch's shape that the code depends on."""

    cube_dim: tuple[int, int, int] = (1, 1, 1)
    plane_dim: int = 1
    one_axis: bool = False
    over_shape: int | str | None = None  # as `Trace.over_shape`


def trace_kernel(
    source: Source,
    options: Options,
    geometry: Geometry,
    signatures: Sequence[Signature],
    properties: Properties,
    small: bool,
) -> Program:
    """`small` says that every offset and int argument fits 32 bits."""
    narrow_ints = i64 not in properties.dtypes or (options.narrow_weak and small)
    narrow_floats = f64 not in properties.dtypes or options.narrow_weak
    shape = geometry.over_shape
    program = Program(
        source.function.__name__,
        cube_dim=geometry.cube_dim,
        plane_dim=geometry.plane_dim,
        over_rank=0 if shape is None else max(1, shape) if isinstance(shape, int) else 1,
        index=i32 if narrow_ints else i64,
        fast_math=options.fast_math,
    )
    trace = Trace(program, properties, f32 if narrow_floats else f64, options.checked)
    trace.over_shape, trace.one_axis = shape, geometry.one_axis
    counters["traced"] += 1
    if tracing.trace is not None:
        raise CompileError("a kernel cannot launch another. Make that one an @rt.function")
    tracing.trace = trace
    try:
        with np.errstate(all="ignore"):
            _run(source, trace, signatures)
    except (InvalidConfig, LaunchError):
        raise
    except Exception as error:
        raise _located(error, program.name) from error
    finally:
        tracing.trace = None
    verify(program)
    return program


def _run(source: Source, trace: Trace, signatures: Sequence[Signature]) -> None:
    signature = inspect.signature(source.function, follow_wrapped=False)
    pairs = zip(signature.parameters, signatures, strict=True)
    bound = signature.bind_partial()
    bound.arguments.update({name: in_kernel(given, name) for name, given in pairs})
    trace.entry = sys._getframe()
    if source.traced(*bound.args, **bound.kwargs) is not None:
        raise _at_definition(
            source, "a kernel cannot return or yield a value. Store it in a tensor"
        )
    trace.limit_size()
    limits = ("shared", trace.properties.shared_bytes), ("local", trace.properties.local_bytes)
    for space, limit in limits:
        buffers = trace.program.allocations(space)  # type: ignore[arg-type]
        size = sum(math.prod(buffer.shape) * buffer.dtype.itemsize for buffer in buffers)
        if size > limit:
            raise _at_definition(source, str(TooMuchMemory(space, size, limit)))  # type: ignore[arg-type]


def _at_definition(source: Source, problem: str) -> CompileError:
    code = source.function.__code__
    return CompileError(f'{problem}\n  File "{code.co_filename}", line {code.co_firstlineno}')


def _located(error: Exception, kernel: str) -> CompileError:
    """The error with the user's lines, carets and call chain."""
    frames = []
    step: Any = error.__traceback__
    while step is not None:
        if is_user_code(step.tb_frame.f_code):
            frames.append((step.tb_frame.f_code, step.tb_lasti))
        step = step.tb_next
    if place := getattr(error, "place", None):
        frames[-1:] = [
            (code.replace(co_name=frames[-1][0].co_name), at) for code, at in place.frames
        ]
    if isinstance(error, RecursionError):
        problem = "calls are nested too deeply. Calls are inlined, so use a loop for recursion"
    elif isinstance(error, CompileError):
        problem = str(error)
    else:
        problem = traceback.format_exception_only(error)[-1].strip()
    problem = re.sub(f"{FIELD_MARK}\\d+{FIELD_MARK}", "<run-time value>", problem)
    chain = Site(tuple(dict.fromkeys(frames)))  # a recursive call shows once
    return CompileError(f"in kernel {kernel}: {problem}\n{chain}".rstrip())
