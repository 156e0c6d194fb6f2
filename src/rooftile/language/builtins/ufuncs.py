"""NumPy's ufuncs, and a few of SciPy's, on run-time numbers."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from rooftile.errors import CompileError
from rooftile.ir.types import bool_, f32, i8
from rooftile.language.builtins import complex_math, math, python_math
from rooftile.language.builtins.math import isnan, maximum, minimum, where
from rooftile.language.builtins.operators import OPERATORS
from rooftile.language.core.arithmetic import common_kind
from rooftile.language.core.complexes import ComplexValue, is_complex, parts_of
from rooftile.language.core.promotion import floating
from rooftile.language.core.slopes import with_slopes
from rooftile.language.core.values import Value, convert, kind_of, to_op

Function = Callable[..., Any]


def _alike(function: Function, floats: bool = False) -> Function:
    """`function`, of its arguments in their common type."""

    def apply(*numbers: Any) -> Any:
        kind = floating(common_kind(*numbers)) if floats else common_kind(*numbers)
        return function(*(Value(convert(x, kind.dtype, kind.width)) for x in numbers))

    return apply


def _logical(function: Function) -> Function:
    return lambda *numbers: function(*(Value(convert(x, bool_, kind_of(x).width)) for x in numbers))


def _fmod(x: Any, y: Any) -> Any:
    if x.dtype.is_float:
        return math.fmod(x, y)
    floored = x % y
    return where((floored != 0) & ((x < 0) != (y < 0)), floored - y, floored)


def _reciprocal(x: Any) -> Any:
    if not x.dtype.is_float:
        raise CompileError(f"np.reciprocal needs a float, not {x.dtype}. Write 1 / x")
    return 1 / x


def _as_number(x: Any) -> Any:
    return i8(x) if x.dtype is bool_ else x


def _sign(x: Any) -> Any:
    one = x.dtype(1)
    return where(x > 0, one, where(x < 0, -one, abs(x)))


def _logaddexp(x: Any, y: Any) -> Any:
    total = where(x == y, x + 0.6931471805599453, maximum(x, y) + math.log1p(math.exp(-abs(x - y))))
    return with_slopes(total, lambda: [(a, 1 / (1 + math.exp(b - a))) for a, b in ((x, y), (y, x))])


def _float_power(x: Any, y: Any) -> Any:
    return python_math.widest_float()(x) ** python_math.widest_float()(y)


def _of_scipy(function: Function) -> Function:
    """SciPy has no loop for floats of 16 bits, and takes ints as f64s."""

    def apply(x: Any) -> Any:
        if x.dtype.is_float:
            return function(f32(x) if x.dtype.is_narrow_float else x)
        return function(python_math.widest_float()(x))

    return apply


_SAME_NAME = "exp exp2 expm1 log log2 log1p sqrt sin cos tan tanh floor ceil trunc rint copysign"
_OF_MATH = "log10 sinh cosh cbrt hypot fabs radians degrees"
_REAL: dict[str, Function] = {
    **OPERATORS,
    **{n: getattr(math, n) for n in f"{_SAME_NAME} minimum maximum isnan isinf".split()},
    **{name: python_math.keeping_type(name) for name in _OF_MATH.split()},
    **{f"arc{n}": python_math.keeping_type(f"a{n}") for n in "sin cos tan sinh cosh tanh".split()},
    **{f"logical_{n}": _logical(getattr(operator, f"__{n}__")) for n in ("and", "or", "xor")},
    "logical_not": _logical(operator.invert),
    "deg2rad": python_math.keeping_type("radians"),
    "rad2deg": python_math.keeping_type("degrees"),
    "arctan2": math.atan2,
    "isfinite": lambda x: abs(x) < np.inf if x.dtype.is_float else x == x,
    "square": lambda x: _as_number(x) * _as_number(x),
    "conjugate": _as_number,
    "reciprocal": _reciprocal,
    "sign": _sign,
    "signbit": _alike(lambda x: math.copysign(1, x) < 0, floats=True),
    "fmod": _alike(_fmod),
    "modf": _alike(python_math.modf, floats=True),
    "fmin": _alike(lambda x, y: where(isnan(x), y, where(isnan(y), x, minimum(x, y)))),
    "fmax": _alike(lambda x, y: where(isnan(x), y, where(isnan(y), x, maximum(x, y)))),
    "heaviside": _alike(lambda x, y: where(x == 0, y, maximum(_sign(x), 0)), floats=True),
    "logaddexp": _alike(_logaddexp, floats=True),
    "float_power": _float_power,
    "erf": _of_scipy(math.erf),
    "erfc": _of_scipy(math.erfc),
    "gammaln": _of_scipy(lambda x: where(x == -np.inf, x, math.lgamma(x))),
}


def _typed(x: Any) -> Any:
    return ComplexValue(*map(_typed, parts_of(x))) if is_complex(x) else Value(to_op(x))


def apply(name: str, *numbers: Any) -> Any:
    """The ufunc of this name, on numbers or vectors."""
    if all(kind_of(parts_of(x)[0]).weak for x in numbers):  # it gives NumPy's types, never Python's
        numbers = tuple(map(_typed, numbers))
    if any(map(is_complex, numbers)):
        return complex_math.apply(name, *numbers)
    if name not in _REAL:
        raise CompileError(
            f"the ufunc {name} cannot take a run-time value. Write it as an @rt.function of "
            f"operators and of these, which can: {', '.join(sorted(_REAL))}"
        )
    return _REAL[name](*numbers)
