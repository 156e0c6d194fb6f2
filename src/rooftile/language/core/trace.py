"""The state of the kernel that this thread is tracing."""

from __future__ import annotations

import os
import sys
import threading
from collections.abc import Callable, Sequence
from types import CodeType, FrameType, ModuleType
from typing import Any, NoReturn

from rooftile.errors import CompileError, KernelError
from rooftile.ir.analyses.spans import Spans
from rooftile.ir.builder import Builder
from rooftile.ir.messages import Field, Message, Site
from rooftile.ir.nodes import Op, Program
from rooftile.ir.types import DTYPES, DType, f64
from rooftile.runtime.properties import Properties

MAX_OPS = 100_000
MAX_UNROLL = 100_000  # compile-time iterations in one kernel
MAX_CALL_DEPTH = 64
MAX_NESTED_ARMS = 16  # a longer chain of choices is laid out flat, since passes recurse on nests

FORWARDER = "_rt_forward"  # the name of every decorated function's own code
LANGUAGE_FOLDER = os.path.dirname(os.path.dirname(__file__))
_OWN_FOLDER = LANGUAGE_FOLDER + os.sep


def is_user_code(code: CodeType) -> bool:
    """Whether a frame belongs in a call chain: the tracer's own frames would only be noise."""
    return not code.co_filename.startswith(_OWN_FOLDER) and code.co_name != FORWARDER


class TooLong(CompileError):
    """A kernel is past a limit on its size."""


class TracingBuilder(Builder):
    """It knows the bounds of its ints, and notes for a kernel's report where each f64 is made."""

    def __init__(self, program: Program) -> None:
        super().__init__(program)
        self.spans = Spans(program)

    def append(self, op: Op) -> Op:
        if op.type.dtype is f64 and op.site is None and tracing.trace:
            op.site = tracing.trace.site()
        return super().append(op)


class Trace:
    def __init__(
        self, program: Program, properties: Properties, weak_float: DType, checked: bool
    ) -> None:
        self.program = program
        self.builder = TracingBuilder(program)
        self.properties = properties
        self.lacking = {dtype.name for dtype in DTYPES if dtype not in properties.dtypes}
        self.weak_int = program.index
        self.weak_float = weak_float
        self.checked = checked
        # If the program is to hold derivatives too: what calls a function that has its own.
        self.differentiating: Callable[..., Any] | None = None
        self.over_shape: Any = None  # "int", or the length of the tuple that `over` was given
        self.one_axis = False  # whether the cube count is an int
        self.entry: FrameType | None = None  # the frame that called the kernel's function
        self.alive = True  # False from an exit until the point where its path merges
        self.exits: list[Any] = []  # one Exit per `break` op, oldest first, until it is closed
        self.loop: Any = None  # the innermost run-time Loop whose body is being traced
        self.consumer: Any = None  # the Loop that is starting a generator
        self.formatted: list[tuple[Any, str]] = []  # run-time values that went into strings
        self.overrun: dict[int, Any] = {}  # by id: iterators that ran on past a run-time `break`
        self.chosen: dict[int, Any] = {}  # by id: tuples, structs and views that a merge rebuilt
        self.audits: dict[type, Callable[[], None]] = {}  # libraries' checks of the whole program
        self.hooks: ModuleType | None = None  # what rewritten code calls
        self.helpers: Any = None  # the Helpers of this kernel's traces
        self.monitor: Any = None  # a Monitor, if undecorated code may run
        self.ran: dict[int, CodeType] = {}  # by id: the users' and libraries' code that has run
        self.annotations: list[Any] = []  # a function for each that a variable was given
        self.refusal: tuple[CompileError, Site] | None = None
        self.unrolled = 0
        self.depth = 0

    @property
    def under_runtime_flow(self) -> bool:
        return self.builder.block is not self.program.body or bool(self.exits)

    def note_run(self, code: CodeType) -> None:
        self.ran[id(code)] = code

    def having(self, dtype: DType) -> Trace:
        """This trace, if its device has the type."""
        if dtype.is_complex:
            raise CompileError(f"a real type is needed here, not {dtype}. Use .real and .imag")
        if dtype.name in self.lacking:
            raise CompileError(
                f"{self.properties.model} has no {dtype}. Cast to a type that it has: "
                + ", ".join(t.name for t in DTYPES if t.name not in self.lacking)
            )
        return self

    def site(self, innermost: FrameType | None = None) -> Site:
        frames = []
        frame: FrameType | None = innermost or sys._getframe(1)
        while frame is not None and frame is not self.entry:
            if is_user_code(frame.f_code):
                frames.append((frame.f_code, frame.f_lasti))
            frame = frame.f_back
        return Site(tuple(reversed(frames)))

    def refuse(self, problem: str) -> NoReturn:
        """Raise an error that stands even if the kernel's own code catches it."""
        self.refusal = CompileError(problem), self.site()
        raise self.refusal[0]

    def report(
        self,
        kind: str,
        condition: Sequence[Op],
        parts: Sequence[str | Op | tuple[Op, str]],
        error: type[KernelError] = KernelError,
    ) -> None:
        """Emit a `check` or a `print`. A part is text, a value, or a value and its format."""
        specified = [(part, "") if isinstance(part, Op) else part for part in parts]
        text = tuple(p if isinstance(p, str) else Field(p[0].dtype, p[1]) for p in specified)
        fields = [part[0] for part in specified if not isinstance(part, str)]
        self.builder.effect(kind, *condition, *fields, attr=len(self.program.messages))
        self.program.messages.append(Message(text, self.site(), error))

    def check(
        self, condition: Op, *parts: str | Op, error: type[KernelError] = KernelError
    ) -> None:
        if condition.constant is not True:
            self.report("check", [condition], parts, error)

    def count_iteration(self) -> None:
        self.unrolled += 1
        self.limit_iterations()
        self.limit_size()

    def limit_iterations(self, to_come: int = 0) -> None:
        if self.unrolled + to_come > MAX_UNROLL:
            raise TooLong(
                f"more than {MAX_UNROLL:,} iterations would run at compile time. "
                "Use `for` over a plain `range`, which is a run-time loop"
            )

    def limit_size(self, to_come: int = 0) -> None:
        if self.builder.count + to_come > MAX_OPS:
            raise TooLong(
                f"the kernel grows past {MAX_OPS:,} operations. "
                "Unroll less: `for` over a plain `range` is a run-time loop"
            )


class _Tracing(threading.local):
    trace: Trace | None = None


tracing = _Tracing()


def active(what: str = "a run-time value") -> Trace:
    if (trace := tracing.trace) is None:
        raise CompileError(f"{what} can only be used inside a running @rt.kernel")
    return trace


def _apparent_class(stand_in: object) -> Any:
    trace = tracing.trace
    return trace.monitor.class_of(stand_in) if trace and trace.monitor else type(stand_in)


# A stand-in's `__class__`, which `isinstance` asks for: users' code sees what it stands for.
apparent_class: Any = property(_apparent_class)
