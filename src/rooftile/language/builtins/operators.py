"""Gives run-time values Python's operators, NumPy's ufuncs and the methods of a vector."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from functools import partial, reduce
from itertools import product
from numbers import Number
from typing import Any

import numpy as np

from rooftile.errors import CompileError
from rooftile.ir.nodes import Block
from rooftile.ir.types import DType, bool_
from rooftile.language.builtins import math, python_math, vectors
from rooftile.language.core import loose_floats
from rooftile.language.core.arithmetic import binary, compare, power, unary
from rooftile.language.core.mixed import (
    Constants,
    Mixed,
    constants_of,
    gathered,
    may_be_python,
    mixed_of,
    python_number,
    unrounded,
)
from rooftile.language.core.python_ints import to_int
from rooftile.language.core.trace import active
from rooftile.language.core.values import (
    InMemory,
    Value,
    assigned,
    bits_of,
    cast,
    cast_op,
    convert,
    holds_one_number,
    is_number,
    kind_of,
    known,
    loaded,
    to_op,
)
from rooftile.language.flow.merging import either

Operator = Callable[..., Any]


def _operator(name: str, function: Operator) -> Operator:
    """An operator of `arithmetic`, for numbers that are more than their ops too."""

    def on_one_path(*numbers: Any) -> Any:
        return loose_floats.extended(name, function(*numbers), *numbers)

    def apply(*numbers: Any) -> Any:
        numbers = tuple(map(loaded, numbers))
        if not any(isinstance(x, Value) and x.beyond for x in numbers):
            return function(*numbers)
        if any(map(mixed_of, numbers)) and all(map(may_be_python, numbers)):
            return _on_both_paths(on_one_path, numbers)
        return on_one_path(*numbers)

    return apply


def _on_both_paths(function: Operator, numbers: Sequence[Any]) -> Any:
    """As among Python numbers where all are that, and elsewhere as NumPy does."""
    b = active().builder
    flags = [number.is_python for number in map(mixed_of, numbers) if number]
    is_python = reduce(partial(b.apply, "and"), flags)
    typed = [Value(bits_of(x)) if mixed_of(x) and len(flags) == 1 else x for x in numbers]
    if constants := _agreed_constants(function, numbers):
        result = function(*typed)
        plain = result.dtype is bool_
        return result if plain else Value(result.op, False, Mixed(is_python, constants))
    return either(
        is_python, lambda: function(*map(python_number, numbers)), lambda: function(*typed)
    )


def _agreed_constants(function: Operator, numbers: Sequence[Any]) -> Constants | None:
    """The results among Python numbers, if those are known now and NumPy's way gives them too."""
    b, results = active().builder, []
    options = [constants_of(x) or () for x in numbers]
    with b.inside(apart := Block()):
        for constants in product(*options):
            pairs = zip(numbers, constants, strict=True)
            typed = function(*(cast(c, x.dtype) if mixed_of(x) else c for x, c in pairs))
            python = function(*constants)
            if apart.ops or cast_op(python, typed.dtype) is not typed.op:
                return None
            results.append(known(python))
    return gathered(results, typed.dtype) if results else None


def numpy_scalar(dtype: DType, x: Any) -> Value:
    """`np.uint8(x)` and its like. Unlike a cast, they refuse a Python number that does not fit."""
    return Value(assigned(x, dtype, kind_of(x).width))


def _divmod(x: Any, y: Any) -> tuple[Value, Value]:
    return _BINARY["floordiv"](x, y), _BINARY["mod"](x, y)


def _round(x: Value, digits: None = None) -> Value:
    if digits is not None:
        raise CompileError("round() takes no digits in a kernel. Scale the value, and use rt.rint")
    return to_int(math.rint(unrounded(x)) if x.dtype.is_float else x)


def _power(x: Value, y: Any, modulus: Any = None) -> Any:
    if modulus is not None:
        raise CompileError("pow() takes no modulus in a kernel. Square and reduce in a loop")
    return _on_numbers(_BINARY["pow"])(x, y)


def _item(x: Value) -> Value:
    if x.dtype.kind == "b":
        return Value(convert(x, x.dtype), True)
    return Value(convert(x, active().weak_float), True) if x.dtype.is_float else to_int(x)


def _swapped(function: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    return lambda x, y: function(y, x)


def _on_numbers(function: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    def apply(x: Any, y: Any) -> Any:
        numeric = isinstance(y, Number) or is_number(y) or holds_one_number(y)
        return function(x, y) if numeric else NotImplemented

    return apply


def _in_place(function: Operator) -> Operator:
    def apply(x: Any, y: Any) -> Any:
        if isinstance(result := function(x, y), Value):
            result.in_place = True
        return result

    return apply


_OPS = {"truediv": "div", "lshift": "shl", "rshift": "shr"}
_UPDATES = ("add", "sub", "mul", "and", "or", "xor")  # in any order, these give the same total
_BINARY: dict[str, Operator] = {
    **{
        n: _operator(n, partial(binary, _OPS.get(n, n)))
        for n in (*_UPDATES, "floordiv", "mod", *_OPS)
    },
    "pow": _operator("pow", power),
    "divmod": _divmod,
}
_COMPARISONS: dict[str, Operator] = {
    **{name: _operator(name, partial(compare, name)) for name in ("eq", "ne", "lt", "le")},
    "gt": _swapped(_operator("lt", partial(compare, "lt"))),
    "ge": _swapped(_operator("le", partial(compare, "le"))),
}
_UNARY = {
    name: _operator(name, partial(unary, "not" if name == "invert" else name))
    for name in ("neg", "pos", "abs", "invert")
}
_SAME_NAME = "exp exp2 expm1 log log2 log1p sqrt sin cos tan tanh floor ceil trunc rint copysign"
_OF_MATH = "log10 sinh cosh cbrt hypot fabs radians degrees"
_UFUNCS: dict[str, Operator] = {
    **{
        name: getattr(math, name)
        for name in f"{_SAME_NAME} minimum maximum isnan isinf erf".split()
    },
    **{name: python_math.keeping_type(name) for name in _OF_MATH.split()},
    **{f"arc{n}": python_math.keeping_type(f"a{n}") for n in "sin cos tan sinh cosh tanh".split()},
    "deg2rad": python_math.keeping_type("radians"),
    "rad2deg": python_math.keeping_type("degrees"),
    "isfinite": lambda x: abs(x) < np.inf,
    "square": lambda x: x * x,
    "arctan2": math.atan2,
    "add": _BINARY["add"],
    "subtract": _BINARY["sub"],
    "multiply": _BINARY["mul"],
    "divide": _BINARY["truediv"],
    "floor_divide": _BINARY["floordiv"],
    "remainder": _BINARY["mod"],
    "divmod": _divmod,
    "power": _BINARY["pow"],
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


def apply_ufunc(_: Any, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
    name = ufunc.__name__
    if name not in _UFUNCS:
        raise CompileError(
            f"the ufunc {name} cannot take a run-time value. Write it as an @rt.function of "
            f"operators and of these, which can: {', '.join(sorted(_UFUNCS))}"
        )
    if method != "__call__" or options:
        raise CompileError(f"in a kernel, call {name} with its operands alone, and cast the result")
    numbers = [x[()] if isinstance(x, np.ndarray) and not x.ndim else loaded(x) for x in inputs]
    if all(kind_of(x).weak for x in numbers):  # a ufunc gives NumPy's types, never Python's
        numbers = [Value(to_op(x)) for x in numbers]
    return _UFUNCS[name](*numbers)


def _no_array(*_: Any, **__: Any) -> Any:
    active().refuse(  # NumPy's own functions may catch the error, as `array_equal` does
        "NumPy cannot hold a run-time value. Use Rooftile's math, a tuple, or rt.local for an array"
    )


def _immutable(*_: Any) -> None:
    raise CompileError("a vector cannot be changed in place. Make a new one, or use rt.local")


_METHODS: dict[str, Callable[..., Any]] = {
    **{f"__{name}__": _on_numbers(f) for name, f in (_BINARY | _COMPARISONS).items()},
    **{f"__r{name}__": _on_numbers(_swapped(f)) for name, f in _BINARY.items()},
    "__pow__": _power,
    **{f"__i{name}__": _in_place(_on_numbers(_BINARY[name])) for name in _UPDATES},
    **{f"__{name}__": function for name, function in _UNARY.items()},
    "__floor__": lambda x: to_int(math.floor(unrounded(x)) if x.dtype.is_float else x),
    "__ceil__": lambda x: to_int(math.ceil(unrounded(x)) if x.dtype.is_float else x),
    "__trunc__": to_int,
    "__round__": _round,
    "__array_ufunc__": apply_ufunc,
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


def _element(tensor: Any) -> Value:
    if tensor.shape:
        raise CompileError(f"{tensor!r} has axes, and a number is needed. Work on its elements")
    element: Value = tensor[()]
    return element


def _loading(method: Operator) -> Operator:
    return lambda tensor, *others: method(_element(tensor), *others)


def _updating(function: Operator) -> Operator:
    """As in NumPy, `total += v` changes an array with no axes, and does not rebind its name."""

    def update(tensor: Any, other: Any) -> Any:
        tensor[()] = function(_element(tensor), other)
        return tensor

    return update


for _name in (*_BINARY, *(f"r{n}" for n in _BINARY), *_UNARY, "lt", "le", "gt", "ge"):
    setattr(InMemory, f"__{_name}__", _loading(_METHODS[f"__{_name}__"]))
for _name in ("__floor__", "__ceil__", "__trunc__", "__round__"):
    setattr(InMemory, _name, _loading(_METHODS[_name]))
InMemory.item = lambda self: _item(_element(self))  # type: ignore[attr-defined]
for _name in _BINARY.keys() - {"divmod"}:
    setattr(InMemory, f"__i{_name}__", _updating(getattr(operator, f"i{_name}")))
InMemory.__array_ufunc__ = apply_ufunc  # type: ignore[attr-defined]
