"""Gives run-time numbers Python's operators, and vectors their methods."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial, reduce
from itertools import product
from numbers import Number
from typing import Any

from rooftile.errors import CompileError
from rooftile.ir.nodes import Block
from rooftile.ir.types import DType, bool_, f64
from rooftile.language.builtins import complex_math, math, vectors
from rooftile.language.core import loose_floats
from rooftile.language.core.arithmetic import binary, compare, power, unary
from rooftile.language.core.complexes import ComplexValue, is_complex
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
from rooftile.language.core.promotion import Kind
from rooftile.language.core.python_ints import to_int
from rooftile.language.core.trace import active
from rooftile.language.core.values import (
    REAL_CLASSES,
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
    return _method("pow")(x, y)


def _item(x: Value) -> Value:
    if x.dtype.kind == "b":
        return Value(convert(x, x.dtype), True)
    return Value(convert(x, active().weak_float), True) if x.dtype.is_float else to_int(x)


def _swapped(function: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    return lambda x, y: function(y, x)


def is_operand(x: Any) -> bool:
    """Whether an operator takes `x` as a number, if only to say why it cannot."""
    return isinstance(x, Number | ComplexValue) or is_number(x) or holds_one_number(x)


def _in_place(function: Operator) -> Operator:
    def apply(x: Any, y: Any) -> Any:
        if isinstance(result := function(x, y), Value | ComplexValue):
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
# For each of Python's operators, the ufunc that NumPy's arrays give it.
UFUNC_NAMES = {
    **{name: name for name in ("add", "divmod", "matmul", "invert")},
    **{name: f"bitwise_{name}" for name in ("and", "or", "xor")},
    **{"sub": "subtract", "mul": "multiply", "truediv": "divide", "floordiv": "floor_divide"},
    **{"mod": "remainder", "pow": "power", "lshift": "left_shift", "rshift": "right_shift"},
    **{"eq": "equal", "ne": "not_equal", "lt": "less", "le": "less_equal", "gt": "greater"},
    **{"ge": "greater_equal", "neg": "negative", "pos": "positive", "abs": "absolute"},
}
OPERATORS = {UFUNC_NAMES[name]: f for name, f in (_BINARY | _COMPARISONS | _UNARY).items()}


def _method(name: str, reflected: bool = False) -> Operator:
    """An operator of two numbers, of which either may be complex."""
    function = (_BINARY | _COMPARISONS)[name]

    def apply(x: Any, y: Any) -> Any:
        if type(x) is Value and type(y) in REAL_CLASSES:
            return function(y, x) if reflected else function(x, y)
        if not is_operand(y):
            return NotImplemented
        x, y = (loaded(y), x) if reflected else (x, loaded(y))
        if not (is_complex(x) or is_complex(y)):
            return function(x, y)
        return complex_math.apply(UFUNC_NAMES[name], x, _as_python_takes(x, y))

    return apply


def _as_python_takes(x: Any, y: Any) -> Any:
    """An np.float64 is a Python float too, so Python's complex `x` computes with it as with one."""
    is_python = type(x) is complex or (isinstance(x, ComplexValue) and x.weak)
    if is_python and is_number(y) and kind_of(y) == Kind(f64) and active().weak_float is f64:
        return Value(to_op(y), True)
    return y


def _imaginary_part(x: Value) -> Any:
    return Value(convert(0, _real_part(x).dtype, kind_of(x).width), x.weak)


def _real_part(x: Value) -> Any:
    return to_int(x) if x.weak and x.dtype is bool_ and not x.shape else x


def _immutable(*_: Any) -> None:
    raise CompileError("a vector cannot be changed in place. Make a new one, or use rt.local")


_METHODS: dict[str, Any] = {
    **{f"__{name}__": _method(name) for name in _BINARY | _COMPARISONS},
    **{f"__r{name}__": _method(name, reflected=True) for name in _BINARY},
    "__pow__": _power,
    **{f"__i{name}__": _in_place(_method(name)) for name in _UPDATES},
    **{f"__{name}__": function for name, function in _UNARY.items()},
    "__floor__": lambda x: to_int(math.floor(unrounded(x)) if x.dtype.is_float else x),
    "__ceil__": lambda x: to_int(math.ceil(unrounded(x)) if x.dtype.is_float else x),
    "__trunc__": to_int,
    "__round__": _round,
    "real": property(_real_part),
    "imag": property(_imaginary_part),
    "conjugate": _real_part,
    "conj": _real_part,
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
for _name, _function in _METHODS.items():
    setattr(Value, _name, _function)

_OF_COMPLEX: dict[str, Callable[..., Any]] = {
    **{f"__{name}__": _method(name) for name in _BINARY | _COMPARISONS},
    **{f"__r{name}__": _method(name, reflected=True) for name in _BINARY},
    **{f"__i{name}__": _in_place(_method(name)) for name in ("add", "sub")},
    **{f"__{n}__": lambda z, n=n: complex_math.apply(UFUNC_NAMES[n], z) for n in _UNARY},
    "conjugate": lambda z: complex_math.apply("conjugate", z),
    "conj": lambda z: complex_math.apply("conjugate", z),
    "item": lambda z: complex_math.python_complex(z),
}
for _name, _function in _OF_COMPLEX.items():
    setattr(ComplexValue, _name, _function)
