"""Gives run-time values Python's operators, NumPy's ufuncs and the methods of a vector."""

from __future__ import annotations

import operator
from collections.abc import Callable
from functools import partial
from numbers import Number
from typing import Any

import numpy as np

from rooftile.errors import CompileError
from rooftile.language import math, vectors
from rooftile.language.arithmetic import binary, compare, power, unary
from rooftile.language.trace import active
from rooftile.language.values import Value, cast, convert, is_number, kind_of


def to_int(x: Any) -> Value:
    """`int(x)`."""
    return Value(convert(x, active().weak_int), True)


def _divmod(x: Any, y: Any) -> tuple[Value, Value]:
    return binary("floordiv", x, y), binary("mod", x, y)


def _round(x: Value, digits: None = None) -> Value:
    if digits is not None:
        raise CompileError("round() takes no digits in a kernel. Scale the value, and use rt.rint")
    return to_int(math.rint(x) if x.dtype.is_float else x)


def _power(x: Value, y: Any, modulus: Any = None) -> Any:
    if modulus is not None:
        raise CompileError("pow() takes no modulus in a kernel. Square and reduce in a loop")
    return _on_numbers(power)(x, y)


def _item(x: Value) -> Value:
    if x.dtype.kind == "b":
        return Value(convert(x, x.dtype), True)
    return Value(convert(x, active().weak_float), True) if x.dtype.is_float else to_int(x)


def _swapped(function: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    return lambda x, y: function(y, x)


def _on_numbers(function: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    return lambda x, y: function(x, y) if isinstance(y, Number) or is_number(y) else NotImplemented


_BINARY: dict[str, Callable[[Any, Any], Any]] = {
    **{n: partial(binary, n) for n in ("add", "sub", "mul", "floordiv", "mod", "and", "or", "xor")},
    "truediv": partial(binary, "div"),
    "lshift": partial(binary, "shl"),
    "rshift": partial(binary, "shr"),
    "pow": power,
    "divmod": _divmod,
}
_COMPARISONS: dict[str, Callable[[Any, Any], Any]] = {
    **{name: partial(compare, name) for name in ("eq", "ne", "lt", "le")},
    "gt": _swapped(partial(compare, "lt")),
    "ge": _swapped(partial(compare, "le")),
}
_SAME_NAME = "exp exp2 expm1 log log2 log1p sqrt sin cos tan tanh floor ceil trunc rint copysign"
_UFUNCS: dict[str, Callable[..., Any]] = {
    **{name: getattr(math, name) for name in f"{_SAME_NAME} minimum maximum isnan isinf".split()},
    "arctan2": math.atan2,
    "add": _BINARY["add"],
    "subtract": _BINARY["sub"],
    "multiply": _BINARY["mul"],
    "divide": _BINARY["truediv"],
    "floor_divide": _BINARY["floordiv"],
    "remainder": _BINARY["mod"],
    "divmod": _divmod,
    "power": power,
    "bitwise_and": _BINARY["and"],
    "bitwise_or": _BINARY["or"],
    "bitwise_xor": _BINARY["xor"],
    "left_shift": _BINARY["lshift"],
    "right_shift": _BINARY["rshift"],
    "equal": _COMPARISONS["eq"],
    "not_equal": _COMPARISONS["ne"],
    "less": _COMPARISONS["lt"],
    "less_equal": _COMPARISONS["le"],
    "greater": _COMPARISONS["gt"],
    "greater_equal": _COMPARISONS["ge"],
    "negative": operator.neg,
    "absolute": operator.abs,
    "invert": operator.invert,
}


def _ufunc(_: Value, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
    if ufunc.__name__ not in _UFUNCS or method != "__call__" or options:
        raise CompileError(f"np.{ufunc.__name__} cannot run in a kernel. Use Rooftile's math")
    numbers = [x[()] if isinstance(x, np.ndarray) and not x.ndim else x for x in inputs]
    if all(kind_of(x).weak for x in numbers):  # a ufunc gives NumPy's types, never Python's
        numbers = [cast(x, kind_of(x).dtype) for x in numbers]
    return _UFUNCS[ufunc.__name__](*numbers)


def _no_array(*_: Any, **__: Any) -> Any:
    raise CompileError(
        "NumPy cannot hold a run-time value. Use Rooftile's math, a tuple, or rt.local for an array"
    )


def _immutable(*_: Any) -> None:
    raise CompileError("a vector cannot be changed in place. Make a new one, or use rt.local")


_METHODS: dict[str, Callable[..., Any]] = {
    **{f"__{name}__": _on_numbers(f) for name, f in (_BINARY | _COMPARISONS).items()},
    **{f"__r{name}__": _on_numbers(_swapped(f)) for name, f in _BINARY.items()},
    "__pow__": _power,
    "__neg__": lambda x: unary("neg", x),
    "__pos__": lambda x: unary("pos", x),
    "__abs__": lambda x: unary("abs", x),
    "__invert__": lambda x: unary("not", x),
    "__floor__": lambda x: to_int(math.floor(x)),
    "__ceil__": lambda x: to_int(math.ceil(x)),
    "__trunc__": to_int,
    "__round__": _round,
    "__array_ufunc__": _ufunc,
    "__array__": _no_array,
    "__getitem__": vectors.element,
    "__setitem__": _immutable,
    "item": _item,
    "bit_count": lambda x: to_int(math.popcount(abs(x))),
    "bit_length": lambda x: abs(x).dtype.bits - to_int(math.clz(abs(x))),
    "sum": lambda v: vectors.reduce(v, "add"),
    "prod": lambda v: vectors.reduce(v, "mul"),
    "min": lambda v: vectors.reduce(v, "min"),
    "max": lambda v: vectors.reduce(v, "max"),
    "all": lambda v: vectors.reduce(v, "and"),
    "any": lambda v: vectors.reduce(v, "or"),
}
for _name, _method in _METHODS.items():
    setattr(Value, _name, _method)
