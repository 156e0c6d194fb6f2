"""Applies the dtypes that annotate a variable, or an `@rt.function`'s parameters and result."""

from __future__ import annotations

import inspect
from types import FunctionType
from typing import Any

from rooftile.errors import CompileError
from rooftile.ir.types import DType, bool_
from rooftile.language.core.complexes import is_complex, parts_of
from rooftile.language.core.trace import active
from rooftile.language.core.values import Value, convert, is_number, kind_of
from rooftile.language.frontend.annotations import Annotations, dtype_of
from rooftile.language.rewriting.origins import in_library


def _typed(x: Any, dtype: DType, what: str) -> Any:
    """A Python number takes the type. A typed one is never narrowed in silence."""
    if is_complex(x) or (dtype.is_complex and is_number(x)):
        return _typed_complex(x, dtype, what)
    if not is_number(x):
        return x
    kind = kind_of(x)
    keeps_value = dtype.is_float or kind.dtype is bool_ or (dtype.is_int and kind.dtype.is_int)
    if kind.weak and keeps_value:
        return Value(convert(x, dtype, kind.width))
    if kind.dtype is not dtype:
        raise CompileError(
            f"{what} is annotated as {dtype}, but is {kind}. Cast it, or drop the annotation"
        )
    return x


def _typed_complex(x: Any, dtype: DType, what: str) -> Any:
    own = kind_of(parts_of(x)[0])
    if not dtype.is_complex or not (own.weak or dtype == x.dtype):
        found = "Python complex" if own.weak else x.dtype.name
        raise CompileError(
            f"{what} is annotated as {dtype}, but is {found}. Cast it, or drop the annotation"
        )
    return dtype(x) if own.weak else x


def annotated(value: Any, annotation: FunctionType) -> Any:
    """The value of `name: annotation = value`."""
    if not (is_number(value) or is_complex(value)):
        return value
    if in_library(annotation.__globals__.get("__name__")):
        return value
    if id(annotation.__code__) in active().helpers.twins:  # undecorated code's are only hints
        return value
    active().annotations.append(annotation)
    dtype = dtype_of(annotation)
    return _typed(value, dtype, "this variable") if dtype else value


def call(annotations: Annotations, twin: FunctionType, /, *args: Any, **named: Any) -> Any:
    def typed(x: Any, name: str, what: str) -> Any:
        role = annotations.role(name)
        applies = role.kind == "number" and role.dtype
        return _typed(x, applies, f"{what} of {twin.__name__}") if applies else x

    bound = inspect.signature(twin).bind(*args, **named)
    bound.apply_defaults()
    bound.arguments.update({n: typed(x, n, f"`{n}`") for n, x in bound.arguments.items()})
    return typed(twin(*bound.args, **bound.kwargs), "return", "the result")
