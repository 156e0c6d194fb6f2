"""Lets a formula state its derivative, where its own steps would give another at some points."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any, TypeVar, cast

from rooftile.language.core.complexes import ComplexValue, parts_of
from rooftile.language.core.trace import tracing
from rooftile.language.core.values import Value, convert, kind_of, to_op

_Number = TypeVar("_Number")
Slopes = Callable[[], Iterable[tuple[Any, Any]]]  # numbers, each with the derivative along it


def with_slopes(result: _Number, slopes: Slopes) -> _Number:
    """`result` itself. Complex ones have complex slopes."""
    trace = tracing.trace
    if trace is None or not trace.differentiating:
        return result
    if not isinstance(result, ComplexValue):
        return cast(_Number, _sloped(result, slopes()))
    pairs = [(*parts_of(z), *parts_of(slope)) for z, slope in slopes()]
    real = [pair for x, y, u, v in pairs for pair in ((x, u), (y, -v))]
    imag = [pair for x, y, u, v in pairs for pair in ((x, v), (y, u))]
    return cast(_Number, ComplexValue(_sloped(result.real, real), _sloped(result.imag, imag)))


def _sloped(result: Any, pairs: Iterable[tuple[Any, Any]]) -> Any:
    if not isinstance(result, Value):
        return result
    kind, value = kind_of(result), to_op(result)
    args = [convert(x, kind.dtype, kind.width) for pair in pairs for x in pair]
    return Value(result.trace.builder.pure("sloped", value.type, value, *args), result.weak)
