"""What users' code should see when it asks a run-time value or a tensor what it is."""

from __future__ import annotations

import sys
from typing import Any

import numpy as np

from rooftile.errors import CompileError
from rooftile.language.builtins.tensor import Tensor
from rooftile.language.core.complexes import ComplexValue
from rooftile.language.core.trace import tracing
from rooftile.language.core.values import InSlots, Value
from rooftile.language.rewriting.origins import in_library
from rooftile.language.watching.constants import attributes_of, is_frozen_dataclass

StandIn = Value | ComplexValue | Tensor | InSlots


def stood_for(x: Any) -> type:
    """The class that `x` would have in plain Python."""
    if issubclass(type(x), Tensor | InSlots):
        return np.ndarray
    if type(x) is ComplexValue:
        return complex if x.weak else x.dtype.dtype.type
    if type(x) is not Value:
        return type(x)
    return {"b": bool, "i": int, "f": float}[x.dtype.kind] if x.weak else x.dtype.dtype.type


def is_scalar(x: Any) -> bool:
    return type(x) in (Value, ComplexValue) and not x.shape


def is_instance(x: Any, classes: Any) -> bool:
    # A scalar's own class has a vector's methods, which would make it a collection.
    own = not is_scalar(x) or classes in (Value, ComplexValue)
    return issubclass(stood_for(x), classes) or (own and issubclass(type(x), classes))


def has_attribute(x: Any, name: str) -> bool:
    if is_scalar(x):
        return hasattr(stood_for(x), name)
    return hasattr(x, name) or (stood_for(x) is np.ndarray and hasattr(np.ndarray, name))


def _parts(x: Any) -> list[Any]:
    if isinstance(x, tuple | list | set | frozenset):
        return list(x)
    return [*x, *x.values()] if isinstance(x, dict) else []


def holds_stand_ins(x: Any, depth: int = 3) -> bool:
    if issubclass(type(x), StandIn):
        return True
    parts = _parts(x) or (attributes_of(x).values() if is_frozen_dataclass(x) else ())
    return depth > 0 and any(holds_stand_ins(part, depth - 1) for part in parts)


class _Lacking:
    """An attribute of the real thing. Code that catches its absence would take the wrong path."""

    def __init__(self, name: str) -> None:
        self.name = name

    def __get__(self, x: Any, cls: type) -> Any:
        asking = sys._getframe(1).f_globals.get("__name__")
        if tracing.trace and not in_library(asking) and hasattr(stood_for(x), self.name):
            remedy = "Loop over the elements" if x.shape else "Use operators and rt's math"
            tracing.trace.refuse(f"a run-time value has no `.{self.name}`. {remedy}")
        raise AttributeError(f"{cls.__name__!r} object has no attribute {self.name!r}")


def _copied(x: Any, _: object = None) -> Any:
    if type(x) is Tensor:
        raise CompileError("a kernel cannot copy a tensor. Fill an rt.local with its elements")
    return x


def refuse_missing(cls: type, *real: type) -> None:
    """Make an error of each attribute that the `real` classes have, and their stand-in lacks."""
    for name in {name for other in real for name in dir(other) if name[0] != "_"} - {*dir(cls)}:
        setattr(cls, name, _Lacking(name))


refuse_missing(Value, np.float64, np.int64, int)
refuse_missing(ComplexValue, np.complex128)
refuse_missing(Tensor, np.ndarray)
for _cls in (Value, ComplexValue, Tensor):
    for _name in ("__copy__", "__deepcopy__"):
        setattr(_cls, _name, _copied)
