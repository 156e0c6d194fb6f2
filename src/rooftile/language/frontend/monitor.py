"""Follows the undecorated code that a trace runs, through Python's profile hook.

Such code runs once, on stand-ins, where the kernel means it to run for each unit, on numbers. The
monitor notes what it reads of the process, and refuses what would make the two differ.
"""

from __future__ import annotations

import builtins
import gc
import os
import random
import signal
import sys
import time
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from numbers import Number
from types import CodeType, FrameType, ModuleType
from typing import Any

import numpy as np

from rooftile.errors import CompileError
from rooftile.ir.messages import Site
from rooftile.language.builtins import run_time_text, stand_ins
from rooftile.language.core.trace import FORWARDER, Trace
from rooftile.language.core.values import Value
from rooftile.language.rewriting.origins import Origin, in_library, origin_of
from rooftile.language.rewriting.twins import is_rewritten
from rooftile.language.watching.bytecode import Inspection, inspections, reads
from rooftile.language.watching.constants import MISSING
from rooftile.language.watching.draws import Draws
from rooftile.language.watching.profile_hook import call_with_hook
from rooftile.language.watching.reach import follow

_FORMAT = Value.__format__.__code__
_FORWARDING = vars(run_time_text)  # its frames make calls in the name of their callers
_SHOWING = ("__repr__", "__str__", "__format__")
_SHOWERS = ("dataclasses", "reprlib", "collections", "pprint", "string")  # they keep text whole
# What these run has no bearing on a kernel's result.
_BYSTANDERS = ("importlib._bootstrap", "logging", "warnings", "_py_warnings", "linecache")
_FILE_READERS = (
    "pathlib",
    "genericpath",
    "glob",
    "gzip",
    "bz2",
    "lzma",
    "zipfile",
    "numpy.lib",
    run_time_text.__name__,
)

_CLOCKS = "time perf_counter monotonic process_time thread_time clock_gettime".split()
_CHANGING = {  # by the name of the module or class that has the function
    "time": {*_CLOCKS, *(f"{name}_ns" for name in _CLOCKS)},
    "datetime": {"now", "utcnow", "today"},
    "date": {"today"},
    "posix": {"urandom", "getrandom", "times"},
    "nt": {"urandom", "times"},
    "_ssl": {"RAND_bytes"},
    "_uuid": {"generate_time_safe", "UuidCreate"},
}
_CALENDARS = {time.localtime, time.gmtime, time.ctime, time.asctime, time.strftime}
_INPUTS = {open, input, os.open, os.stat, os.listdir, os.scandir, os.system, np.fromfile}
# Functions without arguments that give some state of the process, and so can be asked again.
_GETTERS = {
    *("getpid", "getppid", "getcwd", "cpu_count", "get_ident", "get_native_id"),
    *("getrecursionlimit", "getcontext", "get_default_dtype", "get_num_threads"),
    *("is_grad_enabled", "is_inference_mode_enabled", "_get_float32_matmul_precision"),
}


class Impure(CompileError):
    """A call that would give each unit, or each launch, another answer."""

    @classmethod
    def of(cls, what: str) -> Impure:
        return cls(
            f"{what} would run once, at compile time, and not once for each unit. Call it before "
            "the launch, and pass the result"
        )


def _is_impure(function: Any) -> bool:
    """Whether a builtin reads a clock or the system's entropy."""
    owner = getattr(function, "__self__", None)
    if isinstance(owner, type):
        return any(function.__name__ in _CHANGING.get(c.__name__, ()) for c in owner.__mro__)
    return type(owner) is ModuleType and function.__name__ in _CHANGING.get(owner.__name__, ())


def _interrupts() -> set[CodeType]:
    """Code that may run at any moment, whatever the kernel does."""
    handlers = [*gc.callbacks, *map(signal.getsignal, signal.valid_signals())]
    functions: list[Any] = [getattr(f, "func", f) for f in handlers]
    return {f.__code__ for f in functions if hasattr(f, "__code__")}


def _origin(frame: FrameType) -> Origin:
    if frame.f_globals is _FORWARDING:
        return Origin.LIBRARY
    return origin_of(frame.f_globals.get("__name__"))


def _cause(frame: FrameType | None) -> FrameType | None:
    """The nearest frame that is not a library's: whoever this work is done for."""
    while frame is not None and _origin(frame) is Origin.LIBRARY:
        frame = frame.f_back
    return frame


class Monitor:
    def __init__(self, trace: Trace, draws: Draws) -> None:
        self.trace, self.draws = trace, draws
        self.on_step = partial(draws.locate, trace) if draws.suspects else None
        self.namespaces: list[tuple[CodeType, dict[str, Any]]] = []  # of users' code that ran
        self.objects: list[Any] = []  # context variables and generators, however they were reached
        self.settings: dict[Hashable, Callable[[], Any]] = {}  # what to read again at each launch
        self.installed: Site | None = None  # a call of a package, which may hide state in C
        self._ours: dict[int, dict[str, Any]] = {}  # the globals of our own modules, by id
        self._questions: dict[int, list[Inspection]] = {}  # by the id of code that has run
        self._interrupts = _interrupts()
        self._ignored: FrameType | None = None  # nothing counts until this frame returns

    def run(self, function: Callable[[], Any]) -> Any:
        return call_with_hook(self._event, function)

    @contextmanager
    def ignoring(self) -> Iterator[None]:
        self._ignored = sys._getframe(2)
        try:
            yield
        finally:
            self._ignored = None

    def _event(self, frame: FrameType, event: str, argument: Any) -> None:
        if self._ignored is not None:
            if frame is self._ignored and event == "return":
                self._ignored = None
        elif id(frame.f_globals) in self._ours:
            if event == "call":
                if frame.f_code is _FORMAT:
                    self._formatting(frame)
                if self.on_step and frame.f_back and _origin(frame.f_back) is not Origin.OURS:
                    self.on_step(frame.f_back)
        elif (origin := _origin(frame)) is Origin.OURS:
            self._ours[id(frame.f_globals)] = frame.f_globals
            self._event(frame, event, argument)
        else:
            if event == "call":
                self._entering(frame, origin)
            elif event == "c_call":
                forwards = frame.f_globals is _FORWARDING
                self._calling((forwards and frame.f_back) or frame, argument)
            elif event == "return" and origin is not Origin.LIBRARY:
                self._inspect(frame)
            if self.on_step:
                self.on_step(frame)

    def _refuse(self, error: CompileError, frame: FrameType) -> None:
        """The tracer raises this at the end, since a library may not expect it here."""
        if self.trace.refusal is None:
            self.trace.refusal = error, self.trace.site(frame)

    def _entering(self, frame: FrameType, origin: Origin) -> None:
        code, module = frame.f_code, str(frame.f_globals.get("__name__"))
        if id(code) not in self.trace.ran:
            aside = code.co_name == "__del__" or code in self._interrupts
            finalizer = code.co_qualname == "finalize.__call__"
            if aside or finalizer or (origin is Origin.LIBRARY and module.startswith(_BYSTANDERS)):
                self._ignored = frame
                return
            if is_rewritten(code) or code.co_name == FORWARDER:
                return
            self.trace.note_run(code)
            if origin is not Origin.LIBRARY:
                self.namespaces.append((code, frame.f_globals))
            if origin is Origin.INSTALLED and self.installed is None:
                self.installed = self.trace.site(frame.f_back)
        if origin is not Origin.LIBRARY:
            self._inspect(frame)
        elif code.co_qualname.startswith("_Environ."):
            environment, key = frame.f_locals.get("self"), frame.f_locals.get("key")
            if str(key).startswith("ROOFTILE_") and not _is_for_user(frame):
                return
            if code.co_name == "__getitem__" and isinstance(key, str | bytes):
                self.settings[key] = partial(environment.get, key)  # type: ignore[union-attr]
            elif code.co_name in ("__iter__", "__len__", "__repr__"):
                self.settings["environment", None] = os.environ.copy

    def _calling(self, frame: FrameType, function: Any) -> None:
        owner, name = getattr(function, "__self__", None), function.__name__
        if type(owner) is ContextVar:
            if name == "get" and _is_for_user(frame):
                self.objects.append(owner)
        elif isinstance(owner, random.Random):
            if name == "seed" and frame.f_locals.get("a") is None:
                self._refuse(Impure.of("a generator's seeding from the system"), frame)
            elif not any(owner is known for known in self.objects):
                self.objects.append(owner)
        elif type(owner).__name__ == "Generator" and name == "seed":  # torch's
            self._refuse(Impure.of("a generator's seeding from the system"), frame)
        elif (owner is None or isinstance(owner, ModuleType | type)) and _is_for_user(frame):
            direct = _origin(frame) is Origin.USER
            if _is_impure(function):
                self._refuse(Impure.of(f"{name}()"), frame)
            elif function is globals and direct:
                problem = "globals() cannot run in a kernel. Name the variables"
                self._refuse(CompileError(problem), frame)
            elif function is print and direct:
                self._printing(frame)
            elif function in _CALENDARS and direct:
                self._refuse(Impure.of(f"{name}()"), frame)
            elif function in _INPUTS and _reads_for_user(frame):
                self._refuse(Impure.of(f"{name}(), which reads from outside the program,"), frame)
            elif direct and name in _GETTERS and in_library(function.__module__):
                self.settings[function] = lambda: repr(function())

    def _printing(self, frame: FrameType) -> None:
        """A helper that has run-time values prints for each unit, once it is rewritten."""
        if _has_stand_ins(frame):
            if self.trace.helpers.could_rewrite(code for code, _ in self.trace.site(frame).frames):
                self.trace.refuse("`print` needs this function to be an @rt.function")

    def _formatting(self, frame: FrameType) -> None:
        """Rewritten code keeps track of text that is made from a run-time value. No other does."""
        asking: FrameType | None = frame
        is_direct = True  # and not for one of our own messages
        is_handed_on = False  # to a library, which may do anything with the text
        while asking is not None and asking is not self.trace.entry:
            code = asking.f_code
            if is_rewritten(code):
                if is_handed_on:
                    self._refuse(CompileError(run_time_text.PROBLEM), asking)
                return
            if _origin(asking) in (Origin.USER, Origin.INSTALLED) and code.co_name not in _SHOWING:
                problem = (
                    f"{code.co_name} makes text from a value that is only known at run time. Use "
                    "the number, or decorate the function with @rt.function to print it"
                )
                self._refuse(CompileError(problem), asking)
                if is_direct:  # before the text can be written anywhere
                    raise self.trace.refusal[0]  # type: ignore[index]
                return
            is_direct &= code.co_name in _SHOWING or _origin(asking) is not Origin.OURS
            module = asking.f_globals.get("__name__")
            is_handed_on |= origin_of(module) is Origin.LIBRARY and module not in _SHOWERS
            asking = asking.f_back

    def _inspect(self, frame: FrameType) -> None:
        code = frame.f_code
        if is_rewritten(code):
            return
        if id(code) not in self._questions:
            self._questions[id(code)] = [*inspections(code), *_renamed_inspections(frame)]
        if not (questions := self._questions[id(code)]):
            return
        misled = [question for question in questions if _misleads(question, frame)]
        if not misled and self.trace.helpers.could_rewrite([code]) and _has_stand_ins(frame):
            misled = [question for question in questions if question.fleeting]
        if code.co_name.startswith("__") and len(misled) == 1 and misled[0].function == "type":
            # An operator cannot be rewritten, and mostly asks only whether `other` is its own kind.
            misled = misled if _names_a_number_type(frame) else []
        if misled and self.trace.refusal is None:
            problem = (
                f"`{misled[0].function}` in undecorated code would see a stand-in for a run-time "
                f"value. Decorate {code.co_name} with @rt.function, or use `isinstance`"
            )
            outer = self.trace.site(frame.f_back).frames
            self.trace.refusal = CompileError(problem), Site((*outer, (code, misled[0].offset)))

    def class_of(self, stand_in: Any) -> type:
        """The `__class__` of a value or a tensor, for the code that is asking."""
        asking = sys._getframe(2)
        if id(asking.f_globals) in self._ours or not _is_for_user(asking):
            return type(stand_in)
        meant = stand_ins.stood_for(stand_in)
        if asking.f_code.co_name == "__instancecheck__":  # an abstract class asks `type` as well
            cls = asking.f_locals.get("cls")
            if isinstance(cls, type) and issubclass(type(stand_in), cls):
                if not stand_ins.is_instance(stand_in, cls):
                    problem = (
                        f"undecorated code would take this run-time number for a {cls.__name__}. "
                        "Decorate the function with @rt.function"
                    )
                    self._refuse(CompileError(problem), asking)
        return meant


def _is_for_user(frame: FrameType) -> bool:
    cause = _cause(frame)
    return cause is not None and _origin(cause) is not Origin.OURS


def _reads_for_user(frame: FrameType | None) -> bool:
    """A package may read its own data. What the user's code has it read can change."""
    while frame is not None and str(frame.f_globals.get("__name__")).startswith(_FILE_READERS):
        frame = frame.f_back
    return frame is not None and _origin(frame) is Origin.USER


def _has_stand_ins(frame: FrameType) -> bool:
    return any(map(stand_ins.holds_stand_ins, frame.f_locals.values()))


def _renamed_inspections(frame: FrameType) -> Iterator[Inspection]:
    """Uses of `type` and its like under other names. Any variable may be their subject."""
    code = frame.f_code
    for read in reads(code):
        found = frame.f_globals.get(read.name) if read.source == "global" else None
        for step in read.steps:
            found = follow(found, step) if type(found) is ModuleType else None
        if found is type or found is hasattr or found is getattr:
            variables = code.co_varnames + code.co_cellvars
            yield Inspection(found.__name__, variables, None, None, read.offset)


def _misleads(question: Inspection, frame: FrameType) -> bool:
    variables = frame.f_locals
    subjects = [variables.get(name) for name in question.variables]
    if question.steps is None or not subjects:
        return any(map(stand_ins.holds_stand_ins, subjects))
    [subject] = subjects
    for step in question.steps:
        if stand_ins.stood_for(subject) is np.ndarray and step[0] == "item":
            return not isinstance(subject, np.ndarray)  # an element of a tensor
        subject = MISSING if type(subject) is Value else follow(subject, step)
    if stand_ins.stood_for(subject) is type(subject):
        return False
    if question.function == "is":
        return stand_ins.stood_for(subject) is bool
    other = question.compared_with or ""
    if isinstance(cls := variables.get(other, frame.f_globals.get(other)), type):
        return cls is stand_ins.stood_for(subject)
    name = question.attribute
    return name is None or hasattr(subject, name) != stand_ins.has_attribute(subject, name)


def _names_a_number_type(frame: FrameType) -> bool:
    if "__name__" in frame.f_code.co_names:
        return True
    for read in reads(frame.f_code):
        found = frame.f_locals.get(read.name, frame.f_globals.get(read.name))
        found = getattr(builtins, read.name, None) if found is None else found
        for step in read.steps:
            found = found if (following := follow(found, step)) is MISSING else following
        for item in found if isinstance(found, tuple | list | set | dict) else [found]:
            if isinstance(item, type) and issubclass(item, Number | np.generic | np.ndarray):
                return True
    return False
