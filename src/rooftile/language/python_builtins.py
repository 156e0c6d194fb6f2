"""Stand-ins for Python's own functions, which rewritten code calls with run-time values."""

from __future__ import annotations

import functools
import operator
import time
from collections.abc import Callable
from types import BuiltinFunctionType, MethodType
from typing import Any

import numpy as np

from rooftile.errors import CompileError
from rooftile.ir.types import DTYPES
from rooftile.language import math as rt_math
from rooftile.language import python_math
from rooftile.language.arithmetic import common_kind, select, truth
from rooftile.language.conditions import all_of, any_of, chain
from rooftile.language.control import choose
from rooftile.language.loops import Range
from rooftile.language.operators import to_int
from rooftile.language.promotion import Kind, merged
from rooftile.language.reporting import print_
from rooftile.language.tensor import Tensor
from rooftile.language.trace import active
from rooftile.language.values import (
    Value,
    convert,
    fits,
    has_values,
    is_number,
    kind_of,
    known,
    plain_text,
)


def _range(*bounds: Any) -> Any:
    if all(known(bound) is not None for bound in bounds) or not 1 <= len(bounds) <= 3:
        return range(*bounds)
    return Range(0, bounds[0]) if len(bounds) == 1 else Range(*bounds)


def _float(x: Any) -> Value:
    return Value(convert(x, active().weak_float), True)


def _extreme(builtin: Callable[..., Any]) -> Callable[..., Any]:
    """Python's `min` or `max`: a later item wins only by a true comparison, so NaN rarely does."""

    def extreme(*args: Any, **options: Any) -> Any:
        items = list(args[0]) if len(args) == 1 else list(args)
        key = options.get("key") or (lambda item: item)
        keys = [key(item) for item in items]
        if not has_values(keys) and not any(isinstance(k, tuple) and has_values(k) for k in keys):
            return items[keys.index(builtin(keys))] if items else builtin(items, **options)
        best, best_key = items[0], keys[0]
        for item, item_key in zip(items[1:], keys[1:], strict=True):
            wins = chain(item_key, "Lt" if builtin is min else "Gt", best_key)
            best, best_key = _either(wins, item, best), _either(wins, item_key, best_key)
        return best

    return extreme


def _is_python_int(x: Any) -> bool:
    return isinstance(x, Value) and x.weak and x.dtype.is_int


def _either(condition: Any, yes: Any, no: Any) -> Any:
    if not (is_number(yes) and is_number(no)):
        return choose(condition, lambda: yes, lambda: no)
    kind = merged(kind_of(yes), kind_of(no)) or common_kind(yes, no)
    # `max(pixel, n)` must be n, and not n wrapped to the pixel's type.
    wraps = kind.dtype.is_int and kind.dtype.bits < 32 and any(map(_is_python_int, (yes, no)))
    if wraps or not (fits(yes, kind.dtype) and fits(no, kind.dtype)):
        kind = Kind(active().weak_int, True)
    return select(truth(condition), yes, no, kind)


def _isinstance(x: Any, classes: Any) -> bool:
    if not isinstance(x, Value):
        return isinstance(x, classes) or (isinstance(x, Range) and issubclass(range, classes))
    return isinstance(x, classes) or issubclass(_type(x), classes)


def _with_values(original: Callable[..., Any], stand_in: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *args, **options: (stand_in if has_values(args) else original)(*args, **options)


def _type(x: Value) -> type:
    return {"b": bool, "i": int, "f": float}[x.dtype.kind] if x.weak else x.dtype.dtype.type


def _applying(original: Callable[..., Any]) -> Callable[..., Any]:
    """For `map(int, ...)` and its like, which call their first argument."""
    return lambda function, /, *args, **options: original(callee(function), *args, **options)


_STAND_INS: dict[Any, Callable[..., Any]] = {
    **python_math.STAND_INS,
    **{dtype.dtype.type: _with_values(dtype.dtype.type, dtype) for dtype in DTYPES},
    range: _range,
    len: lambda x: x.shape[0] if isinstance(x, Tensor) and x.ndim else len(plain_text(x)),
    int: _with_values(int, to_int),
    float: _with_values(float, _float),
    bool: _with_values(bool, truth),
    type: _with_values(type, _type),
    min: _extreme(min),
    max: _extreme(max),
    any: any_of,
    all: all_of,
    isinstance: _isinstance,
    print: print_,
    map: _applying(map),
    functools.reduce: _applying(functools.reduce),
    operator.is_: lambda x, y: chain(x, "Is", y),
    operator.is_not: lambda x, y: chain(x, "IsNot", y),
    np.isscalar: _with_values(np.isscalar, lambda x: not x.shape),
    np.where: _with_values(np.where, rt_math.where),
}
_BY_IDENTITY = {id(original): stand_in for original, stand_in in _STAND_INS.items()}


_BY_NAME = {id(f) for f in (eval, exec, globals, locals)}
_CLOCKS = {
    id(getattr(time, n + s)) for n in ("time", "perf_counter", "monotonic") for s in ("", "_ns")
}


def callee(function: Any) -> Any:
    """What a call of `function` in rewritten code calls."""
    if id(function) in _BY_NAME:
        raise CompileError(f"{function.__name__}() cannot run in a kernel. Name the variables")
    bound = isinstance(function, MethodType | BuiltinFunctionType)
    if isinstance(function, BuiltinFunctionType) and function.__name__ not in ("join", "format"):
        plain_text(function.__self__)
    owner = f"{type(function.__self__).__module__}." if bound else ""
    if id(function) in _CLOCKS or owner.startswith(("random.", "numpy.random.")):
        raise CompileError(
            f"{function.__name__}() would run once, at compile time, and not once for each unit. "
            "Call it before the launch, and pass the result"
        )
    return _BY_IDENTITY.get(id(function), function)
