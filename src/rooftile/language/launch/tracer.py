"""Runs a kernel's function on stand-ins for its arguments, to get its IR."""

from __future__ import annotations

import re
import sys
import traceback
from collections.abc import Sequence
from functools import partial
from types import CodeType
from typing import Any

import numpy as np

from rooftile.errors import CompileError, InvalidConfig, LaunchError
from rooftile.ir.messages import Site
from rooftile.ir.nodes import Program
from rooftile.ir.printer import fingerprint, finished
from rooftile.ir.types import f32, f64, i32, i64
from rooftile.ir.verifier import verify
from rooftile.language.builtins.tensor import TooMuchMemory, require_room
from rooftile.language.core.trace import TooLong, Trace, is_user_code, tracing
from rooftile.language.core.values import FIELD_MARK
from rooftile.language.frontend import hooks
from rooftile.language.frontend.dependencies import Dependencies
from rooftile.language.frontend.helpers import Helpers
from rooftile.language.frontend.monitor import Impure, Monitor
from rooftile.language.launch.arguments import Signature, in_kernel
from rooftile.language.launch.parameters import parameter_names
from rooftile.language.launch.request import Geometry, Options, Traced, TraceRequest
from rooftile.language.launch.sharing import Sharing
from rooftile.language.rewriting.twins import PythonSource
from rooftile.language.watching import harmless
from rooftile.language.watching.draws import Draws
from rooftile.language.watching.guard import unchanged_test
from rooftile.language.watching.reach import ObjectWalk
from rooftile.runtime import room
from rooftile.runtime.observe import counters
from rooftile.runtime.properties import Properties

_MAX_REPEATS = 3  # to find a generator, see it change, and see it change again


def trace_kernel(request: TraceRequest) -> Traced:
    source, options, geometry, signatures, properties, small, differentiating = request
    room.require(4 << 20, "compiling this kernel")
    counters["traced"] += 1
    roots = request.roots()
    helpers = Helpers(source.function)
    before = ObjectWalk()
    for root in roots:
        before.visit(root)
    unwatched = harmless.plain_functions(source.function, before)
    draws = Draws() if unwatched is None else None
    earlier: Trace | None = None  # one that was in doubt
    impurity: CompileError | None = None
    repeats = 0
    while True:
        trace = _blank_trace(source, options, geometry, properties, small)
        trace.hooks, trace.helpers, trace.differentiating = hooks, helpers, differentiating
        for function in unwatched or ():  # nothing will tell whether it ran
            trace.note_run(function.__code__)
        try:
            _run(source, trace, signatures, draws)
            dependencies, in_doubt = _examine(roots, before, trace, earlier, draws)
        except Exception as error:
            passes = isinstance(error, InvalidConfig | LaunchError)
            if passes and not isinstance(error, CompileError):
                raise
            located = _located(error, source, trace)
            impurity = located if isinstance(error, Impure) else impurity
            if _rewriting_may_help(error) and helpers.blame([c for c, _ in _frames(error, trace)]):
                continue
            raise impurity or located from error
        impurity = None
        if not in_doubt or repeats == _MAX_REPEATS:
            verify(trace.program)
            _expect_short_rows(trace.program, dict(geometry.short_rows))
            program, walk = finished(trace.program), dependencies.walk
            fresh, varies = unchanged_test(walk, source.function), Sharing(program).varies
            return Traced(program, fresh, walk.holds_elements, varies, trace.annotations)
        earlier, repeats = trace, repeats + 1


def _blank_trace(
    source: PythonSource, options: Options, geometry: Geometry, properties: Properties, small: bool
) -> Trace:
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
        short_axis=geometry.short_axis,
    )
    trace = Trace(program, properties, f32 if narrow_floats else f64, options.checked)
    trace.over_shape, trace.one_axis = shape, geometry.one_axis
    return trace


def _expect_short_rows(program: Program, lengths: dict[int, int]) -> None:
    """Only those that the kernel loops over, so that other kernels keep one code for all sizes."""
    loops = (op for op in program.body.walk() if op.kind == "for") if lengths else ()
    for buffer, axis in (x.attr for loop in loops for x in loop.args if x.kind == "extent"):
        if axis == buffer.ndim - 1 and (length := lengths.get(program.params.index(buffer))):
            program.short_rows[buffer] = length


def _rewriting_may_help(error: Exception) -> bool:
    is_size = isinstance(error, TooLong | TooMuchMemory)
    return isinstance(error, CompileError | TypeError) and not is_size


def _examine(
    roots: Sequence[Any],
    before: ObjectWalk,
    trace: Trace,
    earlier: Trace | None,
    draws: Draws | None,
) -> tuple[Dependencies, bool]:
    """What the trace read, and whether it takes another to show that it is the same each time."""
    if draws and draws.recurred():
        trace.refusal = Impure.of("a random draw"), draws.site
        raise trace.refusal[0]
    dependencies = Dependencies(roots, trace, before)
    state = dependencies.hidden_state()
    if earlier and fingerprint(earlier.program) != fingerprint(trace.program):
        problem = "code that gives another result each time, as a counter or a generator does,"
        site = draws.site if draws and draws.site.frames else state
        trace.refusal = Impure.of(problem), site or Site(())
        raise trace.refusal[0]
    unseen = draws and (draws.add(x for _, x in dependencies.walk.streams) or draws.suspects)
    return dependencies, bool(unseen) or (state is not None and earlier is None)


def _run(
    source: PythonSource, trace: Trace, signatures: Sequence[Signature], draws: Draws | None
) -> None:
    if draws:
        draws.start()
        trace.monitor = Monitor(trace, draws)
    tracing.trace = trace
    try:
        with np.errstate(all="ignore"):
            _call(source, trace, signatures)
    finally:
        tracing.trace = trace.entry = None  # a frame would keep its callers' arrays alive


def _call(source: PythonSource, trace: Trace, signatures: Sequence[Signature]) -> None:
    code = source.function.__code__
    pairs = zip(parameter_names(code), signatures, strict=True)
    named = {name: in_kernel(given, name) for name, given in pairs}
    first = [named.pop(name) for name in code.co_varnames[: code.co_argcount]]
    trace.entry, twin = sys._getframe(), source.twin()
    trace.note_run(code)
    call = partial(twin, *first, **named)
    try:
        result = trace.monitor.run(call) if trace.monitor else call()
    except Exception as error:
        # What the monitor refused came first, and may be why the rest went wrong.
        if trace.refusal and not isinstance(error, CompileError):
            raise trace.refusal[0] from error
        raise
    if result is not None:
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


def _frames(error: Exception, trace: Trace) -> list[tuple[CodeType, int]]:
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
    return frames


def _located(error: Exception, source: PythonSource, trace: Trace) -> CompileError:
    """The error with the user's lines, carets and call chain."""
    frames = _frames(error, trace)
    problem = re.sub(f"{FIELD_MARK}(\\d+(?=<))?", "", _problem(error, trace))
    chain = Site(tuple(dict.fromkeys(frames)))  # a recursive call shows once
    if not frames:  # the fault is the whole kernel's
        code = source.function.__code__
        problem += f'\n  File "{code.co_filename}", line {code.co_firstlineno}'
    kind = TooMuchMemory if isinstance(error, TooMuchMemory) else CompileError
    return kind(f"in kernel {trace.program.name}: {problem}\n{chain}".rstrip())
