"""NumPy 2's promotion rules, where bf16 promotes as f16 does."""

from __future__ import annotations

from functools import cache
from typing import NamedTuple

import numpy as np

from rooftile.errors import CompileError
from rooftile.ir.types import DType, Type, bf16, f16, f32, f64, find_dtype
from rooftile.language.core.trace import active

RANK = {"b": 0, "i": 1, "u": 1, "f": 2}


class Kind(NamedTuple):
    """A number's type in the language. A weak one gives way to the type that it meets."""

    dtype: DType
    weak: bool = False
    width: int = 0

    @property
    def type(self) -> Type:
        return Type(self.dtype, self.width)

    def __str__(self) -> str:
        python = {"b": "bool", "i": "int", "f": "float"}.get(self.dtype.kind)
        name = f"Python {python}" if self.weak else self.dtype.name
        what = "vector" if type(self.width) is int else "tile"
        return f"a {what} of {self.width} {name}" if self.width else name


def computable(kind: Kind) -> Kind:
    if kind.dtype.is_float and kind.dtype.bits == 8:
        raise CompileError(f"{kind.dtype} is a storage type. Cast it first, as in rt.f32(v)")
    return kind


@cache
def promote_typed(a: DType, b: DType) -> DType:
    if bf16 in (a, b):
        other = b if a is bf16 else a
        result = f32 if other is f16 else promote_typed(f16, f16 if other is bf16 else other)
        return bf16 if result is f16 else result
    promoted = find_dtype(np.promote_types(a.dtype, b.dtype))
    assert promoted is not None
    return promoted


def _promote_here(a: DType, b: DType) -> DType:
    """On a device with no f64, an int that meets a float gives f32."""
    result = promote_typed(a, b)
    return f32 if result is f64 and f64 not in (a, b) and "f64" in active().lacking else result


def promote(a: Kind, b: Kind) -> Kind:
    if a.width and b.width and a.width != b.width:
        raise CompileError(f"vectors of {a.width} and {b.width} elements cannot be combined")
    width = a.width or b.width
    if not (a.weak or b.weak):
        return Kind(_promote_here(a.dtype, b.dtype), False, width)
    first, second = (b, a) if a.weak else (a, b)  # a typed one first, to win a tie
    winner = second if RANK[second.dtype.kind] > RANK[first.dtype.kind] else first
    return Kind(winner.dtype, a.weak and b.weak, width)


def floating(kind: Kind) -> Kind:
    """What a math function makes of this kind."""
    if kind.dtype.is_float:
        return kind
    dtype = active().weak_float if kind.weak else _promote_here(kind.dtype, f16)
    return kind._replace(dtype=dtype)


def merged(a: Kind, b: Kind) -> Kind | None:
    """The one type of a variable that is `a` on one path and `b` on another, if there is one."""
    if a.width != b.width and not any(k.weak and not k.width for k in (a, b)):
        return None
    result = promote(a, b) if a.weak or b.weak else a
    return result if all(k.weak or k.dtype is result.dtype for k in (a, b)) else None
