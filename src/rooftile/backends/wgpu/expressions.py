"""WGSL for values. Types under 32 bits live in 32: ints extended, and floats as their bits."""

from __future__ import annotations

import numpy as np

from rooftile.backends.text import OPERATORS, bits_of
from rooftile.ir.nodes import Op
from rooftile.ir.types import UNSIGNED, DType, Type, bool_, f16, f32

FAST_MATH = {name: name for name in ("exp", "exp2", "log", "log2", "sin", "cos")} | {
    "rsqrt": "inverseSqrt"
}
_FUNCTIONS = {
    **{name: name for name in ("min", "max", "abs", "sqrt", "floor", "ceil", "trunc", "fma")},
    **{"rint": "round", "popcount": "countOneBits", "clz": "countLeadingZeros"},
    **FAST_MATH,
}
_SUBGROUP = {"add": "Add", "mul": "Mul", "min": "Min", "max": "Max", "and": "And", "or": "Or"}
_SUFFIXES = {"i32": "i", "u32": "u", "f32": "f", "i64": "li", "u64": "lu", "f64": "lf"}
_OVERFLOWING = frozenset(
    {"add", "sub", "mul", "neg", "abs", "not", "shl_raw", "cast", "bitcast"}
    | {"plane_reduce", "plane_scan"}
)


def type_name(type: Type | DType) -> str:
    dtype, width = (type, 0) if isinstance(type, DType) else type
    if dtype.bits >= 32 or dtype is bool_:
        name = dtype.name
    else:
        name = "i32" if dtype.kind == "i" else "u32"
    return f"vec{width}<{name}>" if width else name


def literal(value: float, dtype: DType) -> str:
    name = type_name(dtype)
    if dtype is bool_:
        return "true" if value else "false"
    if dtype.is_narrow_float:
        return f"{bits_of(value, dtype)}u"
    if dtype.is_int and value < 0:  # the least int is not the negative of any literal
        return f"{name}({value + 1} - 1)" if value == dtype.bounds[0] else f"{name}({value})"
    text = f"{value!r}{_SUFFIXES[name]}"
    return f"({text})" if text.startswith("-") else text


def expression(op: Op, args: list[str]) -> str:
    """A pure op or a plane op, given its operands' names."""
    text, dtype = _unwrapped(op, args), op.dtype
    if op.kind not in _OVERFLOWING or dtype.bits >= 32 or dtype is bool_:
        return text
    if dtype.kind == "i":
        return f"(({text}) << {32 - dtype.bits}u) >> {32 - dtype.bits}u"
    return f"({text}) & {(1 << dtype.bits) - 1}u"


def _unwrapped(op: Op, args: list[str]) -> str:
    x, y, source = args[0], args[-1], op.args[0].dtype
    match op.kind:
        case "ne" if source.is_float:
            # A driver may assume that there are no NaNs, and WGSL's `!=` is false for them.
            return _is_nan(x, source) if x == y else f"!({x} == {y})"
        case "xor" if source is bool_:
            return f"{x} != {y}"
        case "not":
            return f"!{x}" if source is bool_ else f"~{x}"
        case "neg":
            return f"-{x}"
        case "shl_raw" | "shr_raw":
            count = op.args[1].constant
            y = f"u32({y})" if count is None else f"{count % source.bits}u"
            return f"{x} {OPERATORS[op.kind]} {y}"
        case "select":
            return f"select({y}, {args[1]}, {x})"
        case "cast":
            return _cast(x, source, op.dtype)
        case "bitcast":
            return _bitcast(x, source, op.dtype)
        case "dot4_ss" | "dot4_uu":
            words = ", ".join(f"bitcast<u32>({word})" for word in args[:2])
            name = "dot4I8Packed" if op.kind == "dot4_ss" else "dot4U8Packed"
            return f"bitcast<i32>({name}({words})) + {y}"
        case "extract":
            return f"{x}[{op.attr}]"
        case "pack":
            return f"{type_name(op.type)}({', '.join(args)})"
        case "plane_reduce" if source is bool_:
            return f"subgroup{'All' if op.attr == 'and' else 'Any'}({x})"
        case "plane_reduce":
            return f"subgroup{_SUBGROUP[op.attr]}({x})"
        case "plane_scan":
            return f"subgroup{'In' if op.attr else 'Ex'}clusiveAdd({x})"
        case "plane_ballot":
            return f"u64(subgroupBallot({x}).x) | (u64(subgroupBallot({x}).y) << 32u)"
        case "plane_shuffle" if source is bool_:
            return f"subgroupShuffle(u32({x}), u32({y})) != 0u"
        case "plane_shuffle":
            return f"subgroupShuffle({x}, u32({y}))"
    if op.kind in OPERATORS:
        return f"({x} {OPERATORS[op.kind]} {y})"
    return f"{_FUNCTIONS[op.kind]}({', '.join(args)})"


def _is_nan(x: str, dtype: DType) -> str:
    bits = UNSIGNED[dtype.bits]
    magnitude = f"bitcast<{bits}>({x}) & {literal(bits.bounds[1] >> 1, bits)}"
    return f"({magnitude}) > {literal(bits_of(np.inf, dtype), bits)}"


def _bitcast(x: str, source: DType, target: DType) -> str:
    return x if type_name(source) == type_name(target) else f"bitcast<{type_name(target)}>({x})"


def _cast(x: str, source: DType, target: DType) -> str:
    if source is f16:
        return f"unpack2x16float({x}).x"
    if target is f16:
        return f"pack2x16float(vec2<{f32}>({x}, 0.0))"
    if source.is_float or target.is_float:
        return f"{type_name(target)}({x})"
    resized = f"{source.kind}{max(32, target.bits)}"  # it is the source's sign that is extended
    x = x if resized == type_name(source) else f"{resized}({x})"
    return x if resized == type_name(target) else f"bitcast<{type_name(target)}>({x})"


def words(op: Op, name: str) -> list[str]:
    """A scalar's bits as u32s, the low ones first."""
    dtype = op.dtype
    if op.constant is not None:
        bits = bits_of(op.constant, dtype)
        return [f"{(bits >> shift) & 0xFFFFFFFF}u" for shift in range(0, dtype.bits, 32)]
    if dtype.bits == 64:
        return [f"u32(bitcast<u64>({name}))", f"u32(bitcast<u64>({name}) >> 32u)"]
    return [f"u32({name})" if dtype is bool_ else f"bitcast<u32>({name})"]
