"""Runs a kernel's function once, on stand-ins for its arguments, to get its IR."""

from __future__ import annotations

import inspect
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
from rooftile.language.tensor import TooMuchMemory, require_room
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
        plane_dim_asked=options.plane_dim is not None,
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
    except Exception as error:
        if isinstance(error, InvalidConfig | LaunchError) and not isinstance(error, CompileError):
            raise
        raise _located(error, source, trace) from error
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
        raise CompileError("a kernel cannot yield. Store its results in a tensor")
    for audit in trace.audits.values():
        audit()
    if trace.refusal:
        raise trace.refusal[0]
    trace.limit_size()
    require_room("shared", trace.program.allocations("shared"))
    require_room("local", trace.program.allocations("local"))


def _problem(error: Exception, trace: Trace) -> str:
    if isinstance(error, CompileError):
        return str(error)
    if isinstance(error, RecursionError):
        return "calls or expressions are nested too deeply. Use a loop, or several statements"
    problem = "".join(traceback.format_exception_only(error)).strip()
    if re.search(r"'(Value|Tensor|Range)'", problem):
        problem = re.sub(r"'(Value|Tensor|Range)'", lambda m: f"'run-time {m[1].lower()}'", problem)
        return f"{problem}. Work on single elements, or make this value an rt.Const"
    if trace.under_runtime_flow:
        return (
            f"{problem}\nThis was raised while compiling, which runs every run-time branch and "
            "loop body. To fail only when a unit gets here, use `assert`"
        )
    return problem


def _located(error: Exception, source: Source, trace: Trace) -> CompileError:
    """The error with the user's lines, carets and call chain."""
    frames = []
    step: Any = error.__traceback__
    while step is not None:
        package = step.tb_frame.f_globals.get("__name__", "").partition(".")[0]
        rewriting = package in ("ast", "functools")
        if is_user_code(step.tb_frame.f_code) and not rewriting:
            frames.append((step.tb_frame.f_code, step.tb_lasti))
        step = step.tb_next
    if trace.refusal and error is trace.refusal[0]:
        frames = list(trace.refusal[1].frames)
    if place := getattr(error, "place", None):
        frames[-1:] = [
            (code.replace(co_name=frames[-1][0].co_name), at) for code, at in place.frames
        ]
    problem = re.sub(f"{FIELD_MARK}(\\d+(?=<))?", "", _problem(error, trace))
    chain = Site(tuple(dict.fromkeys(frames)))  # a recursive call shows once
    if not frames:  # the fault is the whole kernel's
        code = source.function.__code__
        problem += f'\n  File "{code.co_filename}", line {code.co_firstlineno}'
    kind = TooMuchMemory if isinstance(error, TooMuchMemory) else CompileError
    return kind(f"in kernel {trace.program.name}: {problem}\n{chain}".rstrip())
