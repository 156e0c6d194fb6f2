"""`@function` and `@struct`: helpers and records that kernels use."""

from __future__ import annotations

import dataclasses
import functools
import inspect
from collections.abc import Callable
from types import CellType, CodeType, FunctionType
from typing import Any, TypeVar, cast, dataclass_transform

from rooftile.errors import CompileError
from rooftile.language.source import source_lines, syntax_tree
from rooftile.language.trace import tracing

_F = TypeVar("_F", bound=Callable[..., Any])
_C = TypeVar("_C", bound=type)

_rewritten: dict[tuple[str, CodeType], CodeType] = {}


class Source:
    """A Python function, and its rewritten twin once a kernel needs that."""

    def __init__(self, function: Any, decorator: str) -> None:
        if not isinstance(function, FunctionType) or inspect.iscoroutinefunction(function):
            raise CompileError(f"@rt.{decorator} takes a plain Python function, not {function!r}")
        self.function = function
        self.lines = source_lines(function)

    @functools.cached_property
    def traced(self) -> FunctionType:
        from rooftile.language import hooks, rewrite
        from rooftile.language.rewrite_expressions import HOOKS

        function, code = self.function, self.function.__code__
        if HOOKS in code.co_freevars:  # defined inside a function that is rewritten
            return function
        key = code.co_filename, code
        if key not in _rewritten:
            _rewritten[key] = rewrite.rewritten(syntax_tree(code, self.lines), code)
        cells = dict(zip(code.co_freevars, function.__closure__ or (), strict=True))
        cells[HOOKS] = CellType(hooks)
        closure = tuple(cells[name] for name in _rewritten[key].co_freevars)
        twin = FunctionType(
            _rewritten[key], function.__globals__, None, function.__defaults__, closure
        )
        twin.__kwdefaults__ = function.__kwdefaults__
        return twin


def undecorated(f: Any) -> Any:
    """What `@function` was given, if it made `f`. Otherwise `f`."""
    return f.__wrapped__ if getattr(f, "__globals__", None) is globals() else f


def function(python_function: _F) -> _F:
    """Let kernels call this function, which is inlined. On the host it stays plain Python."""
    if undecorated(python_function) is not python_function:
        return python_function
    source = Source(python_function, "function")

    @functools.wraps(python_function)
    def call(*args: Any, **kwargs: Any) -> Any:
        return (source.traced if tracing.trace else python_function)(*args, **kwargs)

    return cast(_F, call)


@dataclass_transform(frozen_default=True)
def struct(cls: _C) -> _C:
    """An immutable dataclass of tensors, numbers and `Const`s, whose methods kernels can call."""
    if not isinstance(cls, type):
        raise CompileError(f"@rt.struct takes a class, not {cls!r}")
    for name, member in list(vars(cls).items()):
        if name in vars(cls).get("__annotations__", ()):
            continue  # a field's default
        if isinstance(member, staticmethod | classmethod):
            setattr(cls, name, type(member)(function(member.__func__)))
        elif isinstance(member, property) and member.fget:
            setattr(cls, name, member.getter(function(member.fget)))
        elif isinstance(member, FunctionType) and member.__code__.co_filename != "<string>":
            setattr(cls, name, function(member))
    cls._rooftile_struct = True  # type: ignore[attr-defined]
    if "__dataclass_params__" not in vars(cls):
        dataclasses.dataclass(frozen=True)(cls)
    return cls
