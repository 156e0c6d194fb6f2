"""Scalar types, constants and pure ops as C++ expressions.

Ints compute as unsigned, since C++ leaves signed overflow undefined. Narrow floats are their bits.
"""

from __future__ import annotations

import math

from rooftile.backends.text import COMPARISONS, OPERATORS, bits_of
from rooftile.ir.types import UNSIGNED, DType, bool_, f32

# The toolkit's `exp` is within 2 ULP of the rounded result in f32 and 1 in f64, and so within our
# bounds. The others' are looser than ours, so only `fast_math` kernels call them.
EXACT_MATH = frozenset({"exp"})
LIBRARY_MATH = EXACT_MATH | {"exp2", "log", "log2", "rsqrt", "tanh", "erf", "sin", "cos"}

_FUNCTIONS = {
    **{name: name for name in ("sqrt", "floor", "ceil", "trunc", "rint", "fma", "copysign")},
    **{name: name for name in LIBRARY_MATH},
    "abs": "fabs",
}
_WRAPPING = ("add", "sub", "mul", "shl_raw")

ELEMENTWISE = frozenset(
    {*_FUNCTIONS, *OPERATORS}
    | {"neg", "not", "min", "max", "in_range", "mul_hi", "popcount", "clz"}
    | {"dot4_ss", "dot4_us", "dot4_uu"}
)


def c_type(dtype: DType) -> str:
    return UNSIGNED[dtype.bits].name if dtype.is_narrow_float else dtype.name


def word_type(dtype: DType) -> str:
    """An unsigned type for `dtype`'s bits that C++ does not promote to a signed one."""
    return "u64" if dtype.bits == 64 else "u32"


def literal(value: float, dtype: DType) -> str:
    if dtype is bool_:
        return "true" if value else "false"
    if dtype.is_int:
        if abs(value) < 2**31:
            return f"({dtype.name}){value}"
        return f"({dtype.name}){int(value) % 2**64:#x}ull"
    if dtype.is_narrow_float or not math.isfinite(value):
        unsigned = UNSIGNED[dtype.bits]
        return bitcast(literal(bits_of(value, dtype), unsigned), unsigned, dtype)
    return f"({float(value)!r}{'f' * (dtype is f32)})"


def bitcast(x: str, source: DType, to: DType) -> str:
    return x if c_type(source) == c_type(to) else f"bit_cast<{c_type(to)}>({x})"


def to_word(x: str, dtype: DType, word: str) -> str:
    """The bits of `x`, zero-extended."""
    return f"({word}){x if dtype is bool_ else bitcast(x, dtype, UNSIGNED[dtype.bits])}"


def from_word(word: str, dtype: DType) -> str:
    """The value in the low bits of `word`."""
    unsigned = UNSIGNED[dtype.bits]
    low = f"({unsigned.name})({word})"
    return f"({low} != 0)" if dtype is bool_ else bitcast(low, unsigned, dtype)


def cast(x: str, source: DType, to: DType) -> str:
    if source.is_narrow_float:
        return f"from_{source.name}({x})"
    if to.is_narrow_float:
        return f"to_{to.name}({x})"
    if source.is_float and to.is_int:  # C++ leaves a value out of range undefined
        least, greatest = to.bounds
        return (
            f"{x} >= {literal(float(greatest + 1), source)} ? {literal(greatest, to)}"
            f" : {x} > {literal(float(least), source)} ? ({to.name}){x}"
            f" : {x} == {x} ? {literal(least, to)} : {literal(0, to)}"
        )
    return f"({to.name}){x}"


def elementwise(kind: str, dtype: DType, *args: str) -> str:
    """`dtype` is that of the operands, which are names or literals."""
    x, y = args[0], args[-1]
    if kind in COMPARISONS:
        return f"{x} {COMPARISONS[kind]} {y}"
    if dtype.is_float:
        return _on_floats(kind, dtype, args)
    if kind.startswith("dot4"):
        return f"{kind}({', '.join(args)})"
    if kind == "in_range":
        return f"({word_type(dtype)}){x} < ({word_type(dtype)}){y}"
    if kind == "not" and dtype is bool_:
        return f"!{x}"
    return f"({dtype.name})({_on_ints(kind, dtype, x, y)})"


def _on_floats(kind: str, dtype: DType, args: tuple[str, ...]) -> str:
    if kind == "exp2" and dtype is f32:
        return f"fast_exp2({args[0]})"
    if kind in _FUNCTIONS:
        return f"{_FUNCTIONS[kind]}{'f' * (dtype is f32)}({', '.join(args)})"
    if kind in ("min", "max"):
        return f"{kind}_{dtype.name}({', '.join(args)})"
    if kind == "neg":
        return f"-{args[0]}"
    if kind == "mul":  # unlike `*`, these are never fused with a sum
        return f"__{'f' if dtype is f32 else 'd'}mul_rn({', '.join(args)})"
    return f" {OPERATORS[kind]} ".join(args)


def _on_ints(kind: str, dtype: DType, x: str, y: str) -> str:
    word, long = word_type(dtype), "ll" * (dtype.bits == 64)
    if kind in _WRAPPING:
        return f"({word}){x} {OPERATORS[kind]} ({word}){y}"
    if kind in OPERATORS:
        return f"{x} {OPERATORS[kind]} {y}"
    if kind == "mul_hi" and long:
        return f"__{'u' * (dtype.kind == 'u')}mul64hi({x}, {y})"
    return {
        "neg": f"0 - ({word}){x}",
        "abs": x if dtype.kind == "u" else f"{x} < 0 ? 0 - ({word}){x} : ({word}){x}",
        "not": f"~{x}",
        "min": f"{x} < {y} ? {x} : {y}",
        "max": f"{x} < {y} ? {y} : {x}",
        "mul_hi": f"({dtype.kind}64){x} * {y} >> {dtype.bits}",
        "popcount": f"__popc{long}((u{dtype.bits}){x})",
        "clz": f"__clz{long}((u{dtype.bits}){x}) - {max(0, 32 - dtype.bits)}",
    }[kind]
