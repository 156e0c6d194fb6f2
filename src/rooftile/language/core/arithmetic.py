"""What the operators mean on run-time values: NumPy's meaning, or Python's among weak ones."""

from __future__ import annotations

import math
import operator
from typing import Any

import numpy as np

from rooftile.errors import CompileError
from rooftile.ir.analyses.spans import within
from rooftile.ir.nodes import Op, Slot
from rooftile.ir.types import UNSIGNED, DType, bool_, f32, i8
from rooftile.language.core import python_ints
from rooftile.language.core.promotion import Kind, computable, floating, promote, promote_typed
from rooftile.language.core.trace import active
from rooftile.language.core.values import (
    Paired,
    Value,
    convert,
    fits,
    kind_of,
    known,
    loaded,
    to_op,
)

_BITWISE = ("and", "or", "xor")
_ON_BOOLS = {"add": "or", "mul": "and", "min": "and", "max": "or"}


def common_kind(*numbers: Any) -> Kind:
    kind = computable(kind_of(numbers[0]))
    for number in numbers[1:]:
        kind = promote(kind, computable(kind_of(number)))
    return kind


def widened(x: Any, kind: Kind) -> Op:
    """`x` as `kind`, ready to compute on: narrow floats compute in f32, as in NumPy."""
    op = convert(x, kind.dtype, kind.width)
    return active().builder.cast(op, f32) if kind.dtype.is_narrow_float else op


def compute(name: str, kind: Kind, *numbers: Any) -> Value:
    b = active().builder
    return Value(b.cast(b.apply(name, *[widened(x, kind) for x in numbers]), kind.dtype), kind.weak)


def _without_bool(kind: Kind) -> Kind:
    if kind.dtype is not bool_:
        return kind
    return kind._replace(dtype=active().weak_int if kind.weak else i8)


def _is_python_int(kind: Kind) -> bool:
    return kind.weak and kind.dtype.is_int and not kind.width


def binary(name: str, x: Any, y: Any) -> Value:
    kind = common_kind(x, y)
    if kind.dtype.is_float:
        if name in (*_BITWISE, "shl", "shr", "mul_hi"):
            raise CompileError(
                f"a bit operation needs ints, not {kind}. Cast it, or use rt.bitcast"
            )
    elif name == "div":
        if kind.weak and not kind.width:
            python_ints.require_divisor(y)
        kind = kind._replace(dtype=active().weak_float)
    elif kind.dtype is bool_ and name not in _BITWISE:
        if name == "sub" and not kind.weak:
            raise CompileError("bools cannot be subtracted. Use ^, or cast them to ints")
        if name in ("min", "max") or (name in _ON_BOOLS and not kind.weak):
            name = _ON_BOOLS[name]
        else:
            kind = _without_bool(kind)
    if _is_python_int(kind) and name not in ("min", "max", "mul_hi"):
        return python_ints.binary(name, x, y)
    return compute(name, kind, x, y)


def unary(name: str, x: Any) -> Value:
    """`neg`, `pos`, `abs` or `not`, which is `~`."""
    kind = common_kind(x)
    if kind.weak:
        kind = _without_bool(kind)
    if kind.dtype is bool_ and name in ("neg", "pos"):
        raise CompileError("a bool has no sign. Use ~ or `not`, or cast it to an int")
    if kind.dtype.is_float and name == "not":
        raise CompileError(f"~ needs an int or a bool, not {kind}")
    if name == "pos" or (name == "abs" and kind.dtype.kind in "bu"):
        return Value(convert(x, kind.dtype, kind.width), kind.weak)
    return python_ints.unary(name, x) if _is_python_int(kind) else compute(name, kind, x)


def compare(name: str, x: Any, y: Any) -> Value:
    """`eq`, `ne`, `lt` or `le`. Ints compare exactly, whatever their types."""
    b = active().builder
    kind = common_kind(x, y)
    kinds = kind_of(x), kind_of(y)
    if not any(k.dtype.is_float for k in kinds):
        result = _compare_ints(
            name, python_ints.comparable(x), python_ints.comparable(y), kind.width
        )
    else:
        result = b.apply(name, widened(x, kind), widened(y, kind))
        if kind.weak and any(map(_is_python_int, kinds)) and not kind.width:
            result = _settle_tie(name, x, y, kind.dtype, result)
    return Value(result, kind.weak)


def _settle_tie(name: str, x: Any, y: Any, dtype: DType, rounded: Op) -> Op:
    """Python compares an int with a float exactly, even one that would round to that float."""
    trace = active()
    b, (whole, other) = trace.builder, (y, x) if kind_of(x).dtype.is_float else (x, y)
    exact = 1 << np.finfo(dtype.dtype).nmant + 1
    small = abs(known(other) or 0) < exact and known(other) is not None
    if small or within(python_ints.bounds_of(whole), (-exact, exact)):
        return rounded
    if (n := known(whole)) is not None and (n == int(dtype.dtype.type(n)) or abs(n) >> 63):
        return rounded
    as_float, beyond = convert(other, dtype), b.const(float(trace.weak_int.bounds[1] + 1), dtype)
    among_ints = b.select(
        b.apply("lt", as_float, beyond),
        b.apply(name, convert(x, trace.weak_int), convert(y, trace.weak_int)),
        b.const(name == "ne" or (name != "eq" and whole is x), bool_),
    )
    return b.select(b.apply("eq", convert(whole, dtype), as_float), among_ints, rounded)


def _compare_ints(name: str, x: Any, y: Any, width: int) -> Op:
    trace = active()
    b = trace.builder

    def settled(x_is_less: bool) -> Op:
        return b.const(name == "ne" or (name != "eq" and x_is_less), Kind(bool_, True, width).type)

    types = [_without_bool(kind_of(number)).dtype for number in (x, y)]
    for side, number in enumerate((x, y)):
        if isinstance(number, int):  # a literal takes the other side's type, if it can
            if not fits(number, types[1 - side]):
                return settled((number < 0) == (side == 0))
            types[side] = types[1 - side]
    dtype = promote_typed(*types)
    if dtype.is_int and dtype.bits <= max(trace.weak_int.bits, *(t.bits for t in types)):
        return b.apply(name, convert(x, dtype, width), convert(y, dtype, width))
    # No type holds both: the signed side is either negative, or fits the unsigned type.
    side = int(types[1].kind == "i")
    signed, dtype = convert((x, y)[side], types[side], width), UNSIGNED[types[1 - side].bits]
    negative = b.apply("lt", signed, b.const(0, signed.type))
    sides = (b.cast(convert(n, t, width), dtype) for n, t in zip((x, y), types, strict=True))
    unsigned = b.apply(name, *sides)
    return b.select(negative, settled(side == 0), unsigned)


def truth(x: Any) -> Any:
    """`bool(x)`: a Python bool where that is known, and else a weak run-time one."""
    if isinstance(x := loaded(x), Paired):
        return truth(operator.ne(x, 0))
    if not isinstance(x, Value):
        return bool(x)
    if x.shape:
        raise CompileError("a vector has no single truth. Use .any(), .all() or rt.where")
    op = convert(x, bool_)
    return Value(op, True) if op.constant is None else op.constant


def select(condition: Any, yes: Any, no: Any, kind: Kind) -> Value:
    width = promote(kind, Kind(bool_, True, kind_of(condition).width)).width
    choices = convert(yes, kind.dtype, width), convert(no, kind.dtype, width)
    return Value(active().builder.select(convert(condition, bool_, width), *choices), kind.weak)


def power(x: Any, y: Any) -> Value:
    kind = _without_bool(common_kind(x, y))
    exponent = None if isinstance(y, Value) else known(y)
    if kind.dtype.is_float:
        return _float_power(x, y, exponent, kind)
    if exponent is None:
        op, fits = _int_power(convert(x, kind.dtype, kind.width), y, _is_python_int(kind))
        return python_ints.wrapped(op, fits) if fits else Value(op, kind.weak)
    if exponent >= 0 and _is_python_int(kind):
        return python_ints.power(x, exponent)
    if exponent >= 0:
        return Value(_repeated_product(convert(x, kind.dtype, kind.width), exponent), kind.weak)
    if not kind.weak:
        raise CompileError(f"{kind} cannot have a negative power. Cast it to a float first")
    if not kind.width:
        python_ints.require_divisor(x)
    return _float_power(x, y, exponent, floating(kind))


def _repeated_product(base: Op, exponent: int) -> Op:
    b = active().builder
    result = b.const(1, base.type)
    for bit in f"{exponent:b}":
        result = b.apply("mul", result, result)
        if bit == "1":
            result = b.apply("mul", result, base)
    return result


def _float_power(x: Any, y: Any, exponent: Any, kind: Kind) -> Value:
    b = active().builder
    base = widened(x, kind)
    if exponent in (0, 1, 2, 3, 4):  # few enough roundings to stay within pow's bound
        result = _repeated_product(base, int(exponent))
    elif exponent == -1:
        result = b.apply("div", b.const(1, base.type), base)
    elif exponent == 0.5:  # pow differs from sqrt at -0.0 and -inf
        infinite = b.apply("eq", base, b.const(-math.inf, base.type))
        result = b.apply("abs", b.select(infinite, base, b.apply("sqrt", base)))
    else:
        result = b.apply("pow", base, widened(y, kind))
    return Value(b.cast(result, kind.dtype), kind.weak)


def _int_power(base: Op, y: Any, watched: bool = False) -> tuple[Op, Op | None]:
    """The power, and if it is `watched`, whether the type holds it."""
    trace = active()
    b = trace.builder
    if base.type.width:
        exponents = list(y) if y.shape else [y] * base.type.width
        return b.pack([_int_power(b.extract(base, i), e)[0] for i, e in enumerate(exponents)]), None
    dtype: DType = _without_bool(kind_of(y)).dtype
    exponent, zero, one = convert(y, dtype), b.const(0, dtype), b.const(1, dtype)
    trace.check(b.apply("le", zero, exponent), "an int cannot have the negative power ", to_op(y))
    result, fits = Slot(base.type), Slot(bool_.scalar)
    b.set(result, b.const(1, base.type))
    b.set(fits, b.const(True, bool_))
    bits = b.apply("sub", b.const(dtype.bits, dtype), b.apply("clz", exponent))
    first = b.apply("sub", b.cast(bits, trace.weak_int), b.index(1))
    loop = b.control("for", first, b.index(-1), b.index(-1))
    with b.inside(loop.blocks[0]):
        bit = b.apply("and", b.apply("shr", exponent, b.cast(loop, dtype)), one)
        so_far = b.get(result)
        for factor in (so_far, b.select(b.apply("ne", bit, zero), base, b.const(1, base.type))):
            if watched:
                b.set(fits, b.apply("and", b.get(fits), b.apply("mul_fits", so_far, factor)))
            so_far = b.apply("mul", so_far, factor)
        b.set(result, so_far)
    return b.get(result), b.get(fits) if watched else None
