"""Stand-ins for the functions of Python's `math`."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from functools import reduce
from typing import Any

import numpy as np

from rooftile.errors import CompileError
from rooftile.ir.types import DType, f64
from rooftile.language.builtins import math as rt_math
from rooftile.language.builtins.math import (
    atan2,
    copysign,
    exp,
    expm1,
    isinf,
    log,
    log1p,
    log2,
    maximum,
    minimum,
    sqrt,
    trunc,
    where,
)
from rooftile.language.core import loose_floats
from rooftile.language.core.arithmetic import common_kind, power, truth, widened
from rooftile.language.core.mixed import mixed_of
from rooftile.language.core.promotion import floating
from rooftile.language.core.slopes import with_slopes
from rooftile.language.core.trace import active
from rooftile.language.core.values import (
    InSlots,
    Paired,
    Value,
    convert,
    elementwise,
    has_values,
    kind_of,
    loaded,
)

_AS_THEY_ARE = ("floor", "ceil", "trunc", "prod")  # they only call a number's own methods
_LARGE = 1e8  # past this, 1 is lost beside its square


def _log(x: Any, base: Any = None) -> Any:
    return log(x) if base is None else log(x) / log(base)


def _pow(x: Any, y: Any) -> Any:
    if not has_values((x, y)):
        return float(np.float64(x) ** np.float64(y))
    kind = floating(common_kind(x, y))
    return power(Value(convert(x, kind.dtype, kind.width), kind.weak), y)


def widest_float() -> DType:
    return f64 if f64 in active().properties.dtypes else active().weak_float


def modf(x: Any) -> tuple[Any, Any]:
    fraction = copysign(where(isinf(x), 0, x - trunc(x)), x)
    return with_slopes(fraction, lambda: [(x, 1.0)]), trunc(x)


def _in_double(formula: Callable[..., Any], slope: Callable[..., Any]) -> Callable[..., Any]:
    """A function made of several others, in the widest float so that its roundings don't show.

    `slope` gives its derivative along one argument, from that and the result.
    """

    def function(*numbers: Any) -> Any:
        if not has_values(numbers):
            return float(formula(*map(np.float64, numbers)))
        kind = floating(common_kind(*numbers))
        wide = [*map(widest_float(), numbers)]
        plain = formula(*wide)
        result = with_slopes(plain, lambda: [(x, slope(x, plain)) for x in wide])
        return Value(convert(result, kind.dtype, kind.width), kind.weak)

    return function


def _log10(x: Any) -> Any:
    """Exact at the powers of ten, since `int(math.log10(n))` counts digits."""
    estimate = log2(x) * math.log10(2)
    whole = rt_math.rint(estimate)
    power_of_ten: Any = 1.0
    for bit in range(5):  # exact up to 1e22, the last such power that a float holds
        power_of_ten = power_of_ten * where(whole // 2**bit % 2 == 1, 10.0**2**bit, 1.0)
    result = where((x == power_of_ten) & (abs(whole) < 23), whole, estimate)
    return with_slopes(result, lambda: [(x, math.log10(math.e) / x)])


def _hypot(x: Any, y: Any) -> Any:
    large, small = maximum(abs(x), abs(y)), minimum(abs(x), abs(y))
    length = where(large == 0, large, large * sqrt(1 + (small / large) ** 2))
    return where(isinf(x) | isinf(y), math.inf, length)


def _sinh(x: Any) -> Any:
    grown, half = expm1(abs(x)), exp(abs(x) / 2)
    return copysign(where(abs(x) < 40, (grown + grown / (grown + 1)) / 2, half / 2 * half), x)


def _cosh(x: Any) -> Any:
    half = exp(abs(x) / 2)
    return half / 2 * half + 0.5 / half / half


def _asinh(x: Any) -> Any:
    size = abs(x)
    small = log1p(size + size * size / (1 + sqrt(1 + size * size)))
    return copysign(where(size > _LARGE, log(size) + math.log(2), small), x)


def _acosh(x: Any) -> Any:
    small = where(x >= 1, log1p(x - 1 + sqrt((x - 1) * (x + 1))), math.nan)
    return where(x > _LARGE, log(x) + math.log(2), small)


def _atanh(x: Any) -> Any:
    return copysign(log1p(2 * abs(x) / (1 - abs(x))) / 2, x)


def _cbrt(x: Any) -> Any:
    root = copysign(rt_math.exp2(log2(abs(x)) / 3), x)
    return where((x == 0) | isinf(x), x, root + (x / (root * root) - root) / 3)  # Newton's step


def _isclose(a: Any, b: Any, *, rel_tol: Any = 1e-9, abs_tol: Any = 0.0) -> Any:
    near = abs(a - b) <= maximum(rel_tol * maximum(abs(a), abs(b)), abs_tol)
    return (a == b) | (near & (maximum(abs(a), abs(b)) < math.inf))


def _dist(p: Iterable[Any], q: Iterable[Any]) -> Any:
    differences = [_as_float(a) - _as_float(b) for a, b in zip(p, q, strict=True)]
    return STAND_INS[math.hypot](*differences)


_SAME_NAME = (
    "exp exp2 expm1 log2 log1p sqrt sin cos tan tanh atan2 erf erfc lgamma "
    "copysign fmod isnan isinf"
)
_FORMULAS: dict[str, Callable[..., Any]] = {
    **{name: getattr(rt_math, name) for name in _SAME_NAME.split()},
    "log": _log,
    "log10": _log10,
    "pow": _pow,
    "fabs": lambda x: copysign(x, 1.0),
    "modf": modf,
    "isfinite": lambda x: abs(x) < math.inf,
    "isclose": _isclose,
    "radians": lambda x: x * (math.pi / 180),
    "degrees": lambda x: x * (180 / math.pi),
    "atan": lambda x: atan2(x, 1),
    "asin": lambda x: atan2(x, sqrt((1 - x) * (1 + x))),
    "acos": lambda x: atan2(sqrt((1 - x) * (1 + x)), x),
    "hypot": _in_double(
        lambda first, *rest: reduce(_hypot, rest, abs(first)), lambda x, r: where(r == 0, 0, x / r)
    ),
    "sinh": _in_double(_sinh, lambda x, r: _cosh(x)),
    "cosh": _in_double(_cosh, lambda x, r: _sinh(x)),
    "asinh": _in_double(_asinh, lambda x, r: 1 / _hypot(x, 1.0)),
    "acosh": _in_double(_acosh, lambda x, r: 1 / (sqrt(x - 1) * sqrt(x + 1))),
    "atanh": _in_double(_atanh, lambda x, r: 1 / ((1 - x) * (1 + x))),
    "cbrt": _in_double(_cbrt, lambda x, r: 1 / (3 * r * r)),
    **({"fma": rt_math.fma} if hasattr(math, "fma") else {}),
}


def _as_float(x: Any) -> Any:
    """A Python float, as in CPython. A vector of floats keeps its type."""
    if isinstance(x, np.generic):
        return float(x.item())
    if not isinstance(x := loaded(x), Value) or (x.dtype.is_float and (x.weak or x.shape)):
        return x
    return Value(convert(x, active().weak_float, kind_of(x).width), True)


def _is_narrow(x: Any) -> bool:
    """Whether `x` is a float of at most 32 bits, on every path."""
    if not isinstance(x, Value) or x.weak or x.shape or not x.dtype.is_float or x.dtype.bits > 32:
        return False
    return (number := mixed_of(x)) is None or number.is_exact(x.dtype)


def _on_values(name: str, given: Sequence[Any], options: dict[str, Any]) -> Any:
    formula = _FORMULAS[name]
    numbers = [x if _is_narrow(x) else _as_float(x) for x in map(loaded, given)]
    rough = any(_is_narrow(x) or loose_floats.is_loose(x) for x in numbers)
    scalars = not any(kind_of(x).width for x in numbers)
    if rough and scalars and name in loose_floats.FUNCTIONS and active().weak_float is f64:
        if len(numbers) == 2 and name in ("pow", "log") and not has_values(numbers[1:]):
            return loose_floats.call("pow", lambda x: formula(x, numbers[1]), numbers[:1])
        return loose_floats.call("pow" if name == "log" and numbers[1:] else name, formula, numbers)
    # These are exact in their arguments' own type, which is the quicker one.
    exact = name in ("isnan", "isinf", "isfinite", "modf", "fmod") and all(map(_is_narrow, numbers))
    result = formula(*(numbers if exact or not scalars else map(_as_float, numbers)), **options)
    if name.startswith("is"):
        return truth(result)
    return tuple(map(_as_float, result)) if isinstance(result, tuple) else _as_float(result)


def keeping_type(name: str) -> Callable[..., Any]:
    """NumPy's twin of a function of `math`."""

    def function(*numbers: Any) -> Any:
        kind = floating(common_kind(*numbers))
        result = _FORMULAS[name](*(Value(widened(x, kind)) for x in numbers))
        return Value(convert(result, kind.dtype, kind.width))

    return function


def _stand_in(name: str) -> Callable[..., Any]:
    original = getattr(math, name)

    def function(*given: Any, **options: Any) -> Any:
        if name not in _FORMULAS:
            if not has_values(given):
                return original(*given, **options)
            known = ", ".join(sorted([*_FORMULAS, *_AS_THEY_ARE, "dist"]))
            raise CompileError(
                f"{name}() cannot take a run-time value. These of `math` can: {known}"
            )
        if (each := elementwise(*given)) in (InSlots._elementwise, Paired._elementwise):
            raise CompileError(
                f"math.{name} takes real numbers. For an array or a complex number, use NumPy's"
            )
        if each:
            return _FORMULAS[name](*given, **options)
        if has_values((*given, *options.values())):
            return _on_values(name, given, options)
        try:
            return original(*given, **options)
        except (ValueError, OverflowError):  # a kernel gives the IEEE value, as the formula does
            return _FORMULAS[name](*map(_as_float, given), **options)

    return function


STAND_INS: dict[Any, Callable[..., Any]] = {
    **{
        function: _stand_in(name)
        for name, function in vars(math).items()
        if callable(function) and not name.startswith("_") and name not in _AS_THEY_ARE
    },
    math.dist: _dist,
}
