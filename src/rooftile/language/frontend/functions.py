"""`@function` and `@struct`: helpers and records that kernels use."""

from __future__ import annotations

import dataclasses
import functools
import inspect
from collections.abc import Callable
from types import FunctionType, SimpleNamespace
from typing import Any, TypeVar, cast, dataclass_transform

from rooftile.errors import CompileError
from rooftile.language.core.complexes import is_complex
from rooftile.language.core.trace import tracing
from rooftile.language.core.values import has_values, is_number
from rooftile.language.frontend import declared
from rooftile.language.frontend.annotations import Annotations, Fields
from rooftile.language.rewriting.origins import in_library
from rooftile.language.rewriting.twins import (
    GRADIENT,
    PythonSource,
    decorated,
    is_decorated,
    source_behind,
)
from rooftile.language.watching.constants import is_generated

_F = TypeVar("_F", bound=Callable[..., Any])
_C = TypeVar("_C", bound=type)


def source_of(given: Any, decorator: str) -> PythonSource:
    """The source of a function, which `@function` may have decorated."""
    if is_decorated(given):
        return source_behind(given)
    waits = inspect.iscoroutinefunction(given) or inspect.isasyncgenfunction(given)
    if waits or not isinstance(given, FunctionType):
        raise CompileError(
            f"@rt.{decorator} takes a plain Python function, not {given!r}. "
            "Put it directly above a `def`, below any other decorator"
        )
    return PythonSource(given)


def function(python_function: _F) -> _F:
    """Let kernels call this function, which is inlined. On the host it stays plain Python."""
    if is_decorated(python_function):
        return python_function
    source = source_of(python_function, "function")
    if not in_library(source.function.__module__):
        if (annotations := Annotations(source.function)).may_type_numbers():
            source.around = functools.partial(declared.call, annotations)
    made = decorated(source)
    vars(made)["gradient"] = functools.partial(_give_gradient, source.function)
    return cast(_F, made)


gradients_given = SimpleNamespace(count=0)  # so that a derivative knows when it may be outdated


def _give_gradient(original: FunctionType, derivative: _F) -> _F:
    """It takes the arguments and then the result's gradient, and gives the arguments' gradients."""
    made = function(derivative)
    own, given = (inspect.signature(f).parameters.values() for f in (original, made))
    if inspect.isgeneratorfunction(original) or any(p.kind is p.VAR_KEYWORD for p in own):
        raise CompileError(
            f"{original.__name__} yields or takes **keywords, so it cannot be given a gradient"
        )
    varies = any(p.kind is p.VAR_POSITIONAL for p in (*own, *given))
    if len(given) != len(own) + 1 and not varies:
        raise CompileError(
            f"the gradient of {original.__name__} must take its {len(own)} arguments, and then the "
            "gradient of its result"
        )
    vars(original)[GRADIENT] = made
    gradients_given.count += 1
    return made


def _cast_fields(made: Any) -> None:
    """Apply the fields' types to a struct that a kernel makes, as a launch does to its own."""
    if tracing.trace is None:
        return
    for name, role in fields_of(type(made)).roles.items():
        value = getattr(made, name, None)
        if (
            role.kind in ("number", "const")
            and role.dtype
            and (is_number(value) or is_complex(value))
        ):
            stays_known = role.kind == "const" and not has_values([value])
            convert = role.dtype.dtype.type if stays_known else role.dtype
            object.__setattr__(made, name, convert(value))


def _casting(init: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(init)
    def __init__(self: Any, /, *args: Any, **kwargs: Any) -> None:
        init(self, *args, **kwargs)
        _cast_fields(self)

    return __init__


def fields_of(cls: Any) -> Fields:
    """The fields of a struct or a named tuple, whose class may have been derived or reloaded."""
    fields: Fields | None = getattr(cls, "_rooftile_struct", None)
    if fields is None or not fields.are_of(cls):
        fields = Fields(cls)
        if dataclasses.is_dataclass(cls):
            cls._rooftile_struct = fields  # type: ignore[union-attr]
    return fields


@dataclass_transform(frozen_default=True)
def struct(cls: _C) -> _C:
    """An immutable dataclass of tensors, numbers and `Const`s, whose methods kernels can call."""
    if not isinstance(cls, type):
        raise CompileError(f"@rt.struct takes a class, not {cls!r}. Put it above a `class`")
    annotations = Annotations(cls)
    for name, member in list(vars(cls).items()):
        if name in annotations.names or name.startswith("__annotate"):
            continue  # a field's default, or the function that 3.14 keeps annotations in
        if isinstance(member, staticmethod | classmethod):
            setattr(cls, name, type(member)(function(member.__func__)))
        elif isinstance(member, property) and member.fget:
            setattr(cls, name, member.getter(function(member.fget)))
        elif isinstance(member, FunctionType) and not is_generated(member):
            setattr(cls, name, function(member))
    if "__dataclass_params__" not in vars(cls):
        dataclasses.dataclass(frozen=True)(cls)
    cls._rooftile_annotations = annotations  # type: ignore[attr-defined]
    cls._rooftile_struct = Fields(cls)  # type: ignore[attr-defined]
    if cls._rooftile_struct.have_dtypes():  # type: ignore[attr-defined]
        cls.__init__ = _casting(cls.__init__)  # type: ignore[misc]
    return cls
