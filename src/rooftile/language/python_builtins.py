"""Stand-ins for Python's own functions, which rewritten code calls with run-time values."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Iterable
from types import BuiltinFunctionType, MethodType
from typing import Any

import numpy as np

from rooftile.errors import CompileError
from rooftile.ir.types import DTYPES, f64
from rooftile.language import math as rt_math
from rooftile.language.arithmetic import common_kind, power, select, truth
from rooftile.language.conditions import all_of, any_of, chain
from rooftile.language.control import choose
from rooftile.language.loops import Range
from rooftile.language.operators import to_int
from rooftile.language.promotion import Kind, floating, merged
from rooftile.language.reporting import print_
from rooftile.language.tensor import Tensor
from rooftile.language.trace import active
from rooftile.language.values import Value, convert, fits, is_number, kind_of, known, plain_text


def _has_values(items: Iterable[Any]) -> bool:
    return any(isinstance(item, Value) for item in items)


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
        if not _has_values(keys) and not any(isinstance(k, tuple) and _has_values(k) for k in keys):
            return items[keys.index(builtin(keys))] if items else builtin(items, **options)
        best, best_key = items[0], keys[0]
        for item, item_key in zip(items[1:], keys[1:], strict=True):
            wins = chain(item_key, "Lt" if builtin is min else "Gt", best_key)
            best, best_key = _either(wins, item, best), _either(wins, item_key, best_key)
        return best

    return extreme


def _either(condition: Any, yes: Any, no: Any) -> Any:
    if not (is_number(yes) and is_number(no)):
        return choose(condition, lambda: yes, lambda: no)
    kind = merged(kind_of(yes), kind_of(no)) or common_kind(yes, no)
    if not (fits(yes, kind.dtype) and fits(no, kind.dtype)):
        kind = Kind(active().weak_int, True)
    return select(truth(condition), yes, no, kind)


def _isinstance(x: Any, classes: Any) -> bool:
    if not isinstance(x, Value):
        return isinstance(x, classes)
    python = {"b": bool, "i": int, "f": float}.get(x.dtype.kind) if x.weak else None
    return isinstance(x, classes) or issubclass(python or x.dtype.dtype.type, classes)


def _with_values(original: Callable[..., Any], stand_in: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *args, **options: (stand_in if _has_values(args) else original)(*args, **options)


def _log(x: Any, base: Any = None) -> Any:
    return rt_math.log(x) if base is None else rt_math.log(x) / rt_math.log(base)


def _pow(x: Any, y: Any) -> Any:
    if not _has_values((x, y)):
        return float(np.float64(x) ** np.float64(y))
    kind = floating(common_kind(x, y))
    return power(Value(convert(x, kind.dtype, kind.width), kind.weak), y)


def _in_double(formula: Callable[..., Any]) -> Callable[..., Any]:
    """A function made of several others, in the widest float so that its roundings don't show."""

    def function(*numbers: Any) -> Any:
        if not _has_values(numbers):
            return float(formula(*map(np.float64, numbers)))
        kind = floating(common_kind(*numbers))
        wide = f64 if f64 in active().properties.dtypes else active().weak_float
        result = formula(*map(wide, numbers))
        return Value(convert(result, kind.dtype, kind.width), kind.weak)

    return function


def _hypot(x: Any, y: Any) -> Any:
    large, small = rt_math.maximum(abs(x), abs(y)), rt_math.minimum(abs(x), abs(y))
    length = rt_math.where(large == 0, large, large * rt_math.sqrt(1 + (small / large) ** 2))
    return rt_math.where(rt_math.isinf(x) | rt_math.isinf(y), math.inf, length)


def _sinh(x: Any) -> Any:
    grown, half = rt_math.expm1(abs(x)), rt_math.exp(abs(x) / 2)
    size = rt_math.where(abs(x) < 40, (grown + grown / (grown + 1)) / 2, half / 2 * half)
    return rt_math.copysign(size, x)


def _cosh(x: Any) -> Any:
    half = rt_math.exp(abs(x) / 2)
    return half / 2 * half + 0.5 / half / half


_SAME_NAME = "exp exp2 expm1 log2 log1p sqrt sin cos tan tanh atan2 erf copysign fmod isnan isinf"
_MATH: dict[str, Callable[..., Any]] = {
    **{name: getattr(rt_math, name) for name in _SAME_NAME.split()},
    "log": _log,
    "log10": lambda x: rt_math.log2(x) * math.log10(2),
    "pow": _pow,
    "fabs": lambda x: rt_math.copysign(x, 1.0),
    "isfinite": lambda x: abs(x) < math.inf,
    "radians": lambda x: x * (math.pi / 180),
    "degrees": lambda x: x * (180 / math.pi),
    "atan": lambda x: rt_math.atan2(x, 1),
    "asin": lambda x: rt_math.atan2(x, rt_math.sqrt((1 - x) * (1 + x))),
    "acos": lambda x: rt_math.atan2(rt_math.sqrt((1 - x) * (1 + x)), x),
    "hypot": _in_double(_hypot),
    "sinh": _in_double(_sinh),
    "cosh": _in_double(_cosh),
    **({"fma": rt_math.fma} if hasattr(math, "fma") else {}),
}


def _math_function(name: str) -> Callable[..., Any]:
    def function(*numbers: Any) -> Any:
        if not any(isinstance(x, Value | np.generic) for x in numbers):
            try:
                return getattr(math, name)(*numbers)
            except (ValueError, OverflowError):
                pass  # a kernel gives the IEEE value, as the stand-in does
        result = _MATH[name](*numbers)
        return truth(result) if name.startswith("is") else result

    return function


def _refused(function: Callable[..., Any]) -> Callable[..., Any]:
    def refuse(*_: Any, **__: Any) -> Any:
        raise CompileError(
            f"{function.__name__}() cannot take a run-time value. "
            f"These of `math` can: {', '.join(sorted([*_MATH, 'floor', 'ceil', 'trunc', 'prod']))}"
        )

    return _with_values(function, refuse)


def _type(x: Any) -> Any:
    return x.dtype if not x.weak else {"b": bool, "i": int, "f": float}[x.dtype.kind]


_STAND_INS: dict[Any, Callable[..., Any]] = {
    **{f: _refused(f) for n, f in vars(math).items() if callable(f) and not n.startswith("_")},
    **{getattr(math, name): getattr(math, name) for name in ("floor", "ceil", "trunc", "prod")},
    **{getattr(math, name): _math_function(name) for name in _MATH},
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
    owner = f"{type(function.__self__).__module__}." if bound else ""
    if id(function) in _CLOCKS or owner.startswith(("random.", "numpy.random.")):
        raise CompileError(
            f"{function.__name__}() would run once, at compile time, and not once for each unit. "
            "Call it before the launch, and pass the result"
        )
    return _BY_IDENTITY.get(id(function), function)
