"""Identities that the builder applies. Each gives a simpler value with the same bits, or None."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Protocol

from rooftile.ir.nodes import Op
from rooftile.ir.types import DType, Type, bool_, f32


class Building(Protocol):
    """What an identity may build with."""

    def const(self, value: Any, type: DType | Type) -> Op: ...
    def apply(self, kind: str, *args: Op) -> Op: ...
    def select(self, condition: Op, yes: Op, no: Op) -> Op: ...
    def cast(self, value: Op, dtype: DType) -> Op: ...
    def bitcast(self, value: Op, dtype: DType) -> Op: ...
    def splat(self, value: Op, width: int) -> Op: ...


def _add(b: Building, type: Type, attr: Any, x: Op, y: Op) -> Op | None:
    if type.dtype.is_float:
        return None
    if x.constant is not None:
        return b.apply("add", y, x)
    if y.constant == 0:
        return x
    if y.constant is not None and x.kind == "add" and x.args[1].constant is not None:
        return b.apply("add", x.args[0], b.apply("add", x.args[1], y))
    return None


def _sub(b: Building, type: Type, attr: Any, x: Op, y: Op) -> Op | None:
    if type.dtype.is_float:
        return None
    if x is y:
        return b.const(0, type)
    if x.kind == "add" and y in x.args:
        return x.args[y is x.args[0]]
    return None if y.constant is None else b.apply("add", x, b.apply("neg", y))


def _mul(b: Building, type: Type, attr: Any, x: Op, y: Op) -> Op | None:
    if x.constant is not None:
        return b.apply("mul", y, x)
    if y.constant == 1:
        return x
    return y if y.constant == 0 and type.dtype.is_int else None


def _floordiv(b: Building, type: Type, attr: Any, x: Op, y: Op) -> Op | None:
    return x if y.constant == 1 and type.dtype.is_int else None


def _mod(b: Building, type: Type, attr: Any, x: Op, y: Op) -> Op | None:
    return b.const(0, type) if y.constant == 1 and type.dtype.is_int else None


def _shift(b: Building, type: Type, attr: Any, x: Op, y: Op) -> Op | None:
    return x if y.constant == 0 else None


def _and(b: Building, type: Type, attr: Any, x: Op, y: Op) -> Op | None:
    if x.constant is not None:
        return b.apply("and", y, x)
    if x is y or y.constant is True:
        return x
    return y if y.constant == 0 else None


def _or(b: Building, type: Type, attr: Any, x: Op, y: Op) -> Op | None:
    if x.constant is not None:
        return b.apply("or", y, x)
    if x is y or y.constant == 0:
        return x
    return y if y.constant is True else None


def _not(b: Building, type: Type, attr: Any, x: Op) -> Op | None:
    return x.args[0] if x.kind == "not" else None


def _select(b: Building, type: Type, attr: Any, condition: Op, yes: Op, no: Op) -> Op | None:
    if condition.constant is not None:
        return yes if condition.constant else no
    if yes is no:
        return yes
    if condition.kind == "not":
        return b.select(condition.args[0], no, yes)
    if type.dtype is bool_:  # as `and` and `or`, from which the ranges learn
        if no is condition or no.constant is False:
            return b.apply("and", condition, yes)
        if yes is condition or yes.constant is True:
            return b.apply("or", condition, no)
        if yes.constant is False:
            return b.apply("and", b.apply("not", condition), no)
        if no.constant is True:
            return b.apply("or", b.apply("not", condition), yes)
    if type.dtype.is_int and condition.kind in ("lt", "le") and {yes, no} == set(condition.args):
        return b.apply("min" if yes is condition.args[0] else "max", *condition.args)
    return None


def _cast(b: Building, type: Type, attr: Any, x: Op) -> Op | None:
    if x.kind == "splat":
        return b.splat(b.cast(x.args[0], type.dtype), type.width)
    if x.kind != "cast":
        return None
    source, middle = x.args[0].dtype, x.dtype
    if source.is_float:  # widening a float loses nothing
        exact = middle.is_float and middle.bits > max(source.bits, 16)
        return b.cast(x.args[0], type.dtype) if exact and type.dtype in (source, f32) else None
    if middle.is_int and all(map(middle.holds, source.bounds)):
        return b.cast(x.args[0], type.dtype)
    return None


def _bitcast(b: Building, type: Type, attr: Any, x: Op) -> Op | None:
    return b.bitcast(x.args[0], type.dtype) if x.kind == "bitcast" else None


def _pack(b: Building, type: Type, attr: Any, *items: Op) -> Op | None:
    return b.splat(items[0], type.width) if all(item is items[0] for item in items) else None


def _extract(b: Building, type: Type, index: int, x: Op) -> Op | None:
    return x.args[0] if x.kind == "splat" else x.args[index] if x.kind == "pack" else None


IDENTITIES: dict[str, Callable[..., Op | None]] = {
    "add": _add,
    "sub": _sub,
    "mul": _mul,
    "floordiv": _floordiv,
    "mod": _mod,
    "shl": _shift,
    "shr": _shift,
    "and": _and,
    "or": _or,
    "not": _not,
    "select": _select,
    "cast": _cast,
    "bitcast": _bitcast,
    "pack": _pack,
    "extract": _extract,
}
