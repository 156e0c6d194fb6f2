"""The math builtins. On compile-time numbers and on the host they give what NumPy gives."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from rooftile.errors import CompileError
from rooftile.ir.ops import OPS
from rooftile.ir.types import UNSIGNED, DType, Type, bool_, f32, f64, find_dtype, i8, i32, u8, u32
from rooftile.language.builtins.vectors import vector_width
from rooftile.language.core import arithmetic
from rooftile.language.core.arithmetic import common_kind, compute
from rooftile.language.core.promotion import floating, promote_typed
from rooftile.language.core.trace import active, tracing
from rooftile.language.core.values import (
    Value,
    as_dtype,
    convert,
    elementwise,
    has_values,
    kind_of,
    loaded,
    to_op,
)
from rooftile.language.flow.merging import either
from rooftile.runtime.symbolic.numbers import Size

OfOne = Callable[[Any], Any]
OfTwo = Callable[[Any, Any], Any]
OfThree = Callable[[Any, Any, Any], Any]


def _is_python(x: Any) -> bool:
    return isinstance(x, int | float) and not isinstance(x, np.generic)


def _on_host(*numbers: Any) -> bool:
    return tracing.trace is None or all(map(_is_python, numbers))


def _evaluate(name: str, numbers: tuple[Any, ...], floats: bool) -> Any:
    """The op's own meaning on host numbers. Python numbers stay Python numbers."""
    dtype = as_dtype(np.result_type(*numbers))
    if floats and not dtype.is_float:
        weak = all(map(_is_python, numbers))
        dtype = f64 if weak else promote_typed(dtype, as_dtype("f16"))
    wide = f32 if dtype.is_narrow_float else dtype
    evaluate = OPS[name].evaluate
    assert evaluate is not None
    with np.errstate(all="ignore"):
        arrays = [np.asarray(x, dtype.dtype).astype(wide.dtype) for x in numbers]
        result = np.asarray(evaluate(*arrays)).astype(dtype.dtype)[()]
    return result.item() if all(map(_is_python, numbers)) else result


def _builtin(
    name: str, doc: str, on_values: Callable[..., Any], op: str = "", floats: bool = False
) -> Callable[..., Any]:
    op = op or name

    def builtin(*numbers: Any) -> Any:
        if len(numbers) != OPS[op].arity:
            raise TypeError(f"rt.{name} takes {OPS[op].arity} arguments, not {len(numbers)}")
        numbers = tuple(map(loaded, numbers))
        if each := elementwise(*numbers):
            return each(builtin, *numbers)
        return _evaluate(op, numbers, floats) if _on_host(*numbers) else on_values(op, *numbers)

    builtin.__name__ = builtin.__qualname__ = name
    builtin.__doc__ = doc
    return builtin


def _in_floats(op: str, *numbers: Any) -> Value:
    return compute(op, floating(common_kind(*numbers)), *numbers)


def _rounded(op: str, x: Any) -> Any:
    return _in_floats(op, x) if kind_of(x).dtype.is_float else x


def _in_ints(op: str, *numbers: Any) -> Value:
    kind = common_kind(*numbers)
    if not kind.dtype.is_int:
        raise CompileError(f"rt.{op} needs ints, not {kind}. Cast it, or use rt.bitcast")
    return compute(op, kind, *numbers)


def _float_function(name: str, doc: str) -> Callable[..., Any]:
    return _builtin(name, doc, _in_floats, floats=True)


exp: OfOne = _float_function("exp", "e to the power x.")
exp2: OfOne = _float_function("exp2", "2 to the power x.")
expm1: OfOne = _float_function("expm1", "exp(x) - 1, accurate near 0.")
log: OfOne = _float_function("log", "The natural logarithm.")
log2: OfOne = _float_function("log2", "The base-2 logarithm.")
log1p: OfOne = _float_function("log1p", "log(1 + x), accurate near 0.")
sqrt: OfOne = _float_function("sqrt", "The square root.")
rsqrt: OfOne = _float_function("rsqrt", "1 / sqrt(x).")
sin: OfOne = _float_function("sin", "The sine, of radians.")
cos: OfOne = _float_function("cos", "The cosine, of radians.")
tan: OfOne = _float_function("tan", "The tangent, of radians.")
tanh: OfOne = _float_function("tanh", "The hyperbolic tangent.")
atan2: OfTwo = _float_function("atan2", "The angle of the point (x, y), given as y, x.")
erf: OfOne = _float_function("erf", "The error function.")
erfc: OfOne = _float_function("erfc", "1 - erf(x), accurate for a large x.")
lgamma: OfOne = _float_function("lgamma", "The logarithm of the gamma function's magnitude.")
rint: OfOne = _float_function("rint", "The nearest whole number; the even one on a tie.")
copysign: OfTwo = _float_function("copysign", "The first number, with the sign of the second.")
fma: OfThree = _float_function("fma", "a * b + c, rounded once.")
fmod: OfTwo = _float_function("fmod", "The remainder with the sign of the dividend.")
floor: OfOne = _builtin("floor", "Round down, keeping the type.", _rounded)
ceil: OfOne = _builtin("ceil", "Round up, keeping the type.", _rounded)
trunc: OfOne = _builtin("trunc", "Round toward zero, keeping the type.", _rounded)
minimum: OfTwo = _builtin(
    "minimum", "The lesser number; NaN if either is.", arithmetic.binary, "min"
)
maximum: OfTwo = _builtin(
    "maximum", "The greater number; NaN if either is.", arithmetic.binary, "max"
)
popcount: OfOne = _builtin("popcount", "How many bits are set.", _in_ints)
clz: OfOne = _builtin("clz", "How many leading bits are zero.", _in_ints)
mul_hi: OfTwo = _builtin("mul_hi", "The high half of the double-width product.", _in_ints)


def where(condition: Any, yes: Any, no: Any) -> Any:
    """`yes` where `condition` holds, and else `no`. Both are evaluated."""
    if each := elementwise(condition, yes, no):
        return each(where, condition, yes, no)
    if _is_python(yes) and _is_python(no) and isinstance(condition, int | float | np.generic):
        return type(yes + no if type(yes) is not type(no) else yes)(yes if condition else no)
    if tracing.trace is None:
        return np.where(condition, yes, no)[()]
    kinds = kind_of(yes), kind_of(no)
    ints = all(kind.dtype.is_int and not kind.width for kind in kinds)
    if (
        ints
        and has_values([x for x in (yes, no) if kind_of(x).weak])
        and not all(k.weak for k in kinds)
    ):
        if not kind_of(condition).width:  # the Python int need fit only if it is chosen
            return either(convert(condition, bool_), lambda: yes, lambda: no)
    same = kinds[0] == kinds[1]  # then storage types can be selected too
    return arithmetic.select(condition, yes, no, kind_of(yes) if same else common_kind(yes, no))


def isnan(x: Any) -> Any:
    """Whether x is NaN."""
    return each(isnan, x) if (each := elementwise(x)) else x != x


def isinf(x: Any) -> Any:
    """Whether x is infinite, of either sign."""
    return each(isinf, x) if (each := elementwise(x)) else abs(x) == math.inf


def cdiv(a: Any, b: Any) -> Any:
    """a / b, rounded up."""
    if type(a) in (int, Size) and type(b) in (int, Size):  # first: most launches count their cubes
        return -(-a // b)
    if each := elementwise(a, b):
        return each(cdiv, a, b)
    if _on_host(a, b):
        return a // b + (a % b != 0)
    if type(b) is int and b > 0 and kind_of(a).weak and not kind_of(a).dtype.is_float:
        return (a + (b - 1)) // b
    return a // b + (a % b != 0)


def bitcast(x: Any, dtype: Any) -> Any:
    """The same bits, read as another type of the same size. A vector's may be of any size."""
    if each := elementwise(x):
        return each(lambda part: bitcast(part, dtype), x)
    target, on_host = as_dtype(dtype), tracing.trace is None
    source = find_dtype(np.asarray(x).dtype) if on_host else kind_of(x).dtype
    width = (np.shape(x) or (0,))[-1] if on_host else kind_of(x).width
    if source is None or bool_ in (source, target) or (source.bits != target.bits and not width):
        raise CompileError(
            f"{source} cannot be bitcast to {target}: both must be numbers of one size. "
            "Cast it to a type of that size first"
        )
    count, rest = divmod(width * source.bits, target.bits)
    if rest:
        raise CompileError(f"a vector of {width} {source} is not a whole number of {target}")
    if on_host:
        return np.asarray(x, order="C").view(target.dtype)[()]
    b, bits = active().having(target).builder, to_op(x)
    if source.bits != target.bits:
        wanted = Type(UNSIGNED[target.bits], vector_width(count))
        bits = b.pure("regroup", wanted, b.bitcast(bits, UNSIGNED[source.bits]))
    made, trace = b.bitcast(bits, target), active()
    if trace.differentiating and target.is_float and source is not target:
        made = b.pure("from_bits", made.type, made, attr=trace.site())
    return Value(made)


def dot4(a: Any, b: Any, c: Any = 0) -> Any:
    """`c` plus the four products of the bytes of `a` and `b`, as an i32 that wraps.

    An i32 holds four signed bytes, and a u32 four unsigned ones. A vector of i8 or u8 stands for a
    quarter as many of those, and one of four bytes for a single number.
    """
    a, b, c = map(loaded, (a, b, c))
    if each := elementwise(a, b, c):
        return each(dot4, a, b, c)
    (a, a_sign), (b, b_sign) = sorted(map(_four_bytes, (a, b)), key=lambda side: side[1] == "s")
    name = f"dot4_{a_sign}{b_sign}"
    if tracing.trace is None:
        return _evaluate(name, (a, b, _as_i32(c)), floats=False)
    return compute(name, common_kind(a, b, c := _as_i32(c)), a, b, c)


def _type_of(x: Any) -> DType | None:
    """None for a Python int."""
    if tracing.trace is None:
        return None if type(x) is int else as_dtype(np.asarray(x).dtype)
    kind = kind_of(x)
    return None if kind.weak and kind.dtype.is_int else kind.dtype


def _as_i32(x: Any) -> Any:
    if (dtype := _type_of(x)) not in (i32, None):
        raise CompileError(f"rt.dot4 adds to an i32, not to {dtype}. Cast it")
    return np.int32(x) if tracing.trace is None else Value(convert(x, i32, kind_of(x).width))


def _four_bytes(x: Any) -> tuple[Any, str]:
    """As i32s, and "s" if the bytes are signed or else "u"."""
    if (dtype := _type_of(x)) is None:
        return _as_i32(x), "s"
    if dtype not in (i32, u32) and not (dtype in (i8, u8) and x.shape):
        raise CompileError(
            f"rt.dot4 takes four bytes as an i32 or a u32, or a vector of i8 or u8, not {dtype}"
        )
    words = bitcast(x, i32)
    return words[0] if dtype.bits == 8 and x.shape == (
        4,
    ) else words, "s" if dtype.kind == "i" else "u"
