"""Arithmetic on complex numbers, by NumPy's formulas, or by CPython's among weak ones."""

from __future__ import annotations

import cmath
import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from rooftile.errors import CompileError
from rooftile.ir.types import DType, bool_
from rooftile.language.builtins import math as real
from rooftile.language.builtins.math import copysign, maximum, minimum, where
from rooftile.language.core.arithmetic import common_kind
from rooftile.language.core.complexes import (
    ComplexValue,
    complex_of,
    is_complex,
    parts_of,
    to_complex,
)
from rooftile.language.core.promotion import Kind
from rooftile.language.core.slopes import with_slopes
from rooftile.language.core.trace import active
from rooftile.language.core.values import Paired, Value, convert, has_values, kind_of, known, loaded
from rooftile.language.flow.merging import either

_MAX_REPEATED = 100  # CPython and NumPy take a greater whole power by way of a logarithm


def _part_kind(*numbers: Any) -> Kind:
    kind = common_kind(*(parts_of(x)[0] for x in numbers))
    if kind.width:
        raise CompileError("a vector cannot be complex. Use np.array(v), or its elements")
    return kind._replace(dtype=complex_of(kind.dtype).part)


def _promoted(*numbers: Any) -> list[ComplexValue]:
    kind = _part_kind(*numbers)
    return [to_complex(x, kind.dtype, kind.weak) for x in numbers]


def _parts(*numbers: Any) -> list[Any]:
    """Of each number in turn. Those that need no cast keep what more is known of them."""
    kind = _part_kind(*numbers)
    parts: list[Any] = []
    for x in numbers:
        own = kind_of(parts_of(x)[0])
        if not own.weak and (own.dtype is not kind.dtype or not is_complex(x)):
            x = to_complex(x, kind.dtype)
        parts += parts_of(x)
    return parts


def _rarely(condition: Any, instead: Callable[[], Any], usual: Any) -> Any:
    if active().program.fast_math:
        return usual
    return either(convert(condition, bool_), instead, lambda: usual, rare=True)


def add(x: Any, y: Any) -> ComplexValue:
    a, b, c, d = _parts(x, y)
    return ComplexValue(a + c, b + d)


def subtract(x: Any, y: Any) -> ComplexValue:
    a, b, c, d = _parts(x, y)
    return ComplexValue(a - c, b - d)


def multiply(x: Any, y: Any) -> ComplexValue:
    a, b, c, d = _parts(x, y)
    if active().program.fast_math and not (is_complex(x) and is_complex(y)):
        return ComplexValue(a * c, b * c if is_complex(x) else a * d)
    return ComplexValue(a * c - b * d, a * d + b * c)


def divide(x: Any, y: Any) -> ComplexValue:
    """Smith's method, which overflows only where the quotient does."""
    top, bottom = _promoted(x, y)
    a, b, c, d = top.real, top.imag, bottom.real, bottom.imag
    flat = abs(c) >= abs(d) if known(d) != 0 else True
    large, small = where(flat, c, d), where(flat, d, c)
    is_zero, ratio = (c == 0) & (d == 0), small / large
    size = where(is_zero, 0.0, large + small * ratio)
    first, second = where(flat, a, b), where(flat, b, a)
    parts = first + second * ratio, where(flat, second - first * ratio, first * ratio - second)
    parts = where(is_zero, a, parts[0]), where(is_zero, b, parts[1])
    return ComplexValue(*(part / size if top.weak else part * (1 / size) for part in parts))


def power(x: Any, y: Any) -> ComplexValue:
    base, exponent = _promoted(x, y)
    n = known(exponent.real) if known(exponent.imag) == 0 else None
    if n is not None and abs(n) <= _MAX_REPEATED and n == int(n):
        return _whole_power(base, int(n))
    result = exp(multiply(exponent, log(base)))
    is_one, is_zero = equal(exponent, 0), equal(base, 0)
    of_zero = where(exponent.real > 0, 0.0, math.nan)
    parts = (where(is_zero, of_zero, part) for part in parts_of(result))
    whole = ComplexValue(*map(where, (is_one, is_one), (1.0, 0.0), parts))

    def slopes() -> Iterator[tuple[Any, Any]]:
        yield base, divide(multiply(exponent, whole), base)
        yield exponent, multiply(whole, log(base))

    return with_slopes(whole, slopes)


def _whole_power(base: ComplexValue, n: int) -> ComplexValue:
    if n <= 0:
        return divide(1, _whole_power(base, -n)) if n else to_complex(1, base.real.dtype, base.weak)
    result, square = None, base
    while n:
        if n & 1:
            result = square if result is None else multiply(result, square)
        if n := n >> 1:
            square = multiply(square, square)
    return ComplexValue(*parts_of(result))


def equal(x: Any, y: Any) -> Any:
    a, b, c, d = _parts(x, y)
    return (a == c) & (b == d)


def not_equal(x: Any, y: Any) -> Any:
    a, b, c, d = _parts(x, y)
    return (a != c) | (b != d)


def absolute(z: Any) -> Any:
    x, y = parts_of(*_promoted(z))
    square, limits = x * x + y * y, np.finfo(x.dtype.dtype)
    in_range = (square > float(limits.tiny / limits.eps)) & (square < math.inf)

    def scaled() -> Any:
        scale = 2.0 ** (limits.maxexp * 3 // 4)
        factor = where(square > 1, x * 0 + 1 / scale, x * 0 + scale)
        length = real.sqrt((x * factor) ** 2 + (y * factor) ** 2) / factor
        return where(real.isinf(x) | real.isinf(y), math.inf, length)

    length = _rarely(in_range ^ True, scaled, real.sqrt(square))
    return with_slopes(length, lambda: [(p, where(length == 0, 0, p / length)) for p in (x, y)])


def angle(z: Any) -> Any:
    x, y = parts_of(*_promoted(z))
    return real.atan2(y, x)


def exp(z: Any) -> ComplexValue:
    x, y = parts_of(*_promoted(z))
    cos, sin, size = real.cos(y), real.sin(y), real.exp(x)

    def extreme() -> ComplexValue:
        """The parts may be finite where the size is not, and C99 keeps some NaNs out of them."""
        root, no_angle = real.exp(x / 2), (abs(y) < math.inf) ^ True
        parts = [where(x == -math.inf, copysign(root, p), root * p * root) for p in (cos, sin)]
        return ComplexValue(
            where(no_angle & (x == math.inf), x, parts[0]), where(y == 0, y, parts[1])
        )

    ordinary = abs(x) < float(np.log(np.finfo(x.dtype.dtype).max)) - 1
    result: ComplexValue = _rarely(ordinary ^ True, extreme, ComplexValue(size * cos, size * sin))
    return with_slopes(result, lambda: [(ComplexValue(x, y), result)])


def log(z: Any) -> ComplexValue:
    x, y = parts_of(*_promoted(z))
    large, small = maximum(abs(x), abs(y)), minimum(abs(x), abs(y))
    near_one, ratio = (large > 0.5) & (large < 2), where(small == large, 1.0, small / large)
    rest = where(near_one, (large - 1) * (large + 1) + small * small, ratio * ratio)
    size = real.log(where(near_one, 1.0, large)) + real.log1p(rest) / 2
    result = ComplexValue(where(real.isinf(x) | real.isinf(y), math.inf, size), real.atan2(y, x))
    return with_slopes(result, lambda: [(ComplexValue(x, y), divide(1, z))])


def sqrt(z: Any) -> ComplexValue:
    x, y = parts_of(*_promoted(z))
    is_large = (abs(x) > 1) | (abs(y) > 1)
    u, v = (where(is_large, part / 4, part * 2.0**60) for part in (x, y))
    root = real.sqrt((abs(u) + absolute(ComplexValue(u, v))) / 2)
    large = where(is_large, root * 2, root * 2.0**-30)
    small = where(real.isinf(y), math.inf, where(large == 0, 0.0, abs(y) / large / 2))
    large = where(real.isinf(y), math.inf, large)
    result = ComplexValue(where(x < 0, small, large), copysign(where(x < 0, large, small), y))
    return with_slopes(result, lambda: [(ComplexValue(x, y), divide(0.5, result))])


def _test(of_part: Callable[[Any], Any], both: bool = False) -> Callable[[Any], Any]:
    def test(z: Any) -> Any:
        first, second = map(of_part, parts_of(*_promoted(z)))
        return first & second if both else first | second

    return test


def _signed(signs: tuple[bool, bool]) -> Callable[[Any], ComplexValue]:
    return lambda z: ComplexValue(
        *(p if s else -p for p, s in zip(parts_of(z), signs, strict=True))
    )


def select(condition: Any, yes: Any, no: Any) -> Any:
    if is_complex(condition):
        return where(not_equal(condition, 0), yes, no)
    first, second = map(parts_of, _promoted(yes, no))
    return ComplexValue(*map(where, (condition, condition), first, second))


# By the names of NumPy's ufuncs and of Rooftile's functions.
FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{f.__name__: f for f in (add, subtract, multiply, divide, power, equal, not_equal)},
    **{f.__name__: f for f in (absolute, exp, log, sqrt)},
    "negative": _signed((False, False)),
    "positive": _signed((True, True)),
    "conjugate": _signed((True, False)),
    "square": lambda z: multiply(z, z),
    "reciprocal": lambda z: divide(1, z),
    "isnan": _test(real.isnan),
    "isinf": _test(real.isinf),
    "isfinite": _test(lambda part: abs(part) < math.inf, both=True),
    "where": select,
}


def apply(name: str, *numbers: Any) -> Any:
    if name not in FUNCTIONS:
        raise CompileError(
            f"{name.replace('<lambda>', 'this')} cannot take a complex number in a kernel. "
            "Work on .real and .imag, or use "
            f"these, which can: {', '.join(sorted(FUNCTIONS))}"
        )
    return FUNCTIONS[name](*map(loaded, numbers))


def _elementwise(function: Callable[..., Any], *numbers: Any) -> Any:
    """What a cast or one of Rooftile's functions does where a complex number takes part."""
    if not isinstance(function, DType):
        return apply(function.__name__, *numbers)
    if not function.is_complex:
        raise CompileError(f"a complex number cannot be cast to {function}. Take .real or abs()")
    return to_complex(numbers[0], function.part)


Paired._elementwise = staticmethod(_elementwise)


def python_complex(real: Any = 0, imag: Any = None) -> ComplexValue:
    """The builtin `complex`."""
    if imag is None:
        return to_complex(real, active().weak_float, weak=True)
    if is_complex(real := loaded(real)) or is_complex(imag := loaded(imag)):
        raise CompileError("complex(a, b) takes two real numbers in a kernel. Write a + 1j * b")
    return ComplexValue(_python_float(real), _python_float(imag))


def _python_float(x: Any) -> Value:
    if isinstance(x, Value) and x.weak and x.dtype.is_float and not x.shape:
        return x
    return Value(convert(x, active().weak_float), True)


def _rect(size: Any, turn: Any) -> ComplexValue:
    size, turn = _python_float(size), _python_float(turn)
    cos, sin = real.cos(turn), real.sin(turn)
    imag = where(turn == 0, turn * copysign(1.0, size), size * sin)
    return ComplexValue(size * cos, with_slopes(imag, lambda: [(size, sin), (turn, size * cos)]))


def _of_cmath(name: str) -> Callable[..., Any]:
    def function(*given: Any, **options: Any) -> Any:
        if not has_values(given):
            return getattr(cmath, name)(*given, **options)
        if name not in _CMATH:
            raise CompileError(
                f"cmath.{name}() cannot take a run-time value. These can: {', '.join(_CMATH)}"
            )
        return _CMATH[name](*(given if name == "rect" else map(python_complex, given)))

    return function


_CMATH: dict[str, Callable[..., Any]] = {
    **{name: FUNCTIONS[name] for name in ("exp", "sqrt", "isnan", "isinf", "isfinite")},
    "log": lambda z, base=None: log(z) if base is None else divide(log(z), log(base)),
    "phase": angle,
    "polar": lambda z: (absolute(z), angle(z)),
    "rect": _rect,
}
STAND_INS: dict[Any, Callable[..., Any]] = {
    function: _of_cmath(name)
    for name, function in vars(cmath).items()
    if callable(function) and not name.startswith("_")
}
