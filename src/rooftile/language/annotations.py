"""What the annotations of a kernel's parameters and a struct's fields ask for."""

from __future__ import annotations

import re
from typing import Annotated, Any, Literal, TypeVar, get_args

from rooftile.ir.types import DTYPES, DType

_MARK = "rooftile.Const"
_T = TypeVar("_T")

Const = Annotated[_T, _MARK]
"""`n: Const`, or `n: Const[int]`: a compile-time argument. Each value gets its own code."""

Role = Literal["const", "tensor", "any"] | DType


def is_const(annotation: Any) -> bool:
    if isinstance(annotation, str):
        return re.search(r"\bConst\b", annotation) is not None
    parts = get_args(annotation)
    return any(part is _MARK or (not isinstance(part, str) and is_const(part)) for part in parts)


def role_of(annotation: Any) -> Role:
    """A dtype gives a number argument that type. Annotations may be strings, and aren't run."""
    if is_const(annotation):
        return "const"
    if isinstance(annotation, DType):
        return annotation
    name = annotation if isinstance(annotation, str) else getattr(annotation, "__name__", "")
    name = name.rpartition(".")[2]
    if name == "Tensor":
        return "tensor"
    return next((t for t in DTYPES if name == t.name.replace("bool", "bool_")), "any")
