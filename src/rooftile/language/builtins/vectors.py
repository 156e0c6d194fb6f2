"""Making vectors, picking their elements, and reducing them."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Sequence
from itertools import islice
from typing import Any

import numpy as np

from rooftile.errors import CompileError, KernelIndexError
from rooftile.ir.nodes import ConstantTable, Op
from rooftile.ir.types import SIGNED, UNSIGNED, bool_, i8, i16, i32, u8, u16, u32, u64
from rooftile.language.core.arithmetic import common_kind, compare, select, widened
from rooftile.language.core.complexes import ComplexValue, is_complex, parts_of
from rooftile.language.core.mixed import may_be_python
from rooftile.language.core.promotion import Kind, merged
from rooftile.language.core.trace import active, tracing
from rooftile.language.core.values import (
    InSlots,
    Value,
    convert,
    elementwise,
    fits,
    has_values,
    kind_of,
    loaded,
    op_of,
    static_int,
    to_index,
)
from rooftile.language.flow.merging import either

MAX_WIDTH = 256
_MAX_SELECTED = 8  # more constants than this are looked up in memory


def vector_width(width: Any) -> int:
    count = static_int(width, "a vector's width")
    if not 1 <= count <= MAX_WIDTH:
        raise CompileError(f"a vector has 1 to {MAX_WIDTH} elements. Use several, or rt.local")
    return count


def vector(elements: Any, width: int | None = None) -> Any:
    """A vector of these elements, or with `width` of one element repeated."""
    if tracing.trace is None:
        return np.array(elements) if width is None else np.full(width, elements)
    if width is not None:
        kind = kind_of(elements)
        return Value(convert(elements, kind.dtype, vector_width(width)), kind.weak)
    if not isinstance(elements, Iterable):
        raise CompileError("rt.vector takes a sequence of numbers, or one number and a width")
    items = list(islice(elements, MAX_WIDTH + 1))
    vector_width(len(items))
    kinds = {kind_of(item) for item in items}
    kind = kinds.pop() if len(kinds) == 1 else common_kind(*items)
    return Value(_packed([convert(item, kind.dtype) for item in items]), kind.weak)


def _packed(items: Sequence[Op]) -> Op:
    """Elements of one vector, or of two that are alike, take one shuffle."""
    builder = active().builder
    if len(set(items)) > 1 and all(item.kind == "extract" for item in items):
        first, *others = dict.fromkeys(item.args[0] for item in items)
        if len(others) <= 1 and all(other.type == first.type for other in others):
            picks = [item.attr + first.type.width * (item.args[0] is not first) for item in items]
            return builder.permute(first, others[0] if others else first, picks)
    return builder.pack(items)


def permute(a: Value, b: Value, indices: Sequence[int]) -> Value:
    """Elements of two like vectors laid end to end."""
    return Value(active().builder.permute(op_of(a), op_of(b), indices), a.weak)


def element(v: Value, index: Any) -> Any:
    if isinstance(index, slice):
        indices = range(len(v))[index]
        vector_width(len(indices))
        return permute(v, v, indices)
    if isinstance(index := loaded(index), Value):
        return pick(list(v), index)
    return Value(active().builder.extract(op_of(v), range(len(v))[index]), v.weak)


def pick(items: Sequence[Any], index: Value) -> Any:
    """`items[index]`, for numbers or tuples of them, and a run-time index."""
    trace = active()
    if kind_of(index) == Kind(bool_, weak=True):
        index = Value(convert(index, trace.weak_int), True)
    if not items:
        raise CompileError("an empty sequence cannot be indexed")
    checked_index(index, len(items))
    return _picked(items, index)


def checked_index(index: Value, count: int) -> Op:
    trace = active()
    position, b = to_index(index, "an index"), trace.builder
    if index.dtype.bits > position.dtype.bits:  # it must not wrap into range
        position = b.select(compare("eq", index, Value(position)).op, position, b.index(-1))
    if trace.checked:
        inside = b.apply("in_range", position, b.index(count))
        text = f" is out of range for {count} elements"
        trace.check(inside, "index ", position, text, error=KernelIndexError)
    return position


def _picked(items: Sequence[Any], index: Value) -> Any:
    result = items[0]
    rows = type(result) in (tuple, list)
    if rows and all(type(row) in (tuple, list) and len(row) == len(result) for row in items):
        return tuple(_picked(column, index) for column in zip(*items, strict=True))
    if any(map(is_complex, items)):
        return ComplexValue(*_picked([parts_of(item) for item in _complexes(items)], index))
    if elementwise(result) is InSlots._elementwise:
        for i, item in enumerate(items[1:], 1):
            result = either(compare("eq", index, i).op, lambda: item, lambda: result)  # noqa: B023
        return result
    constants = len(items) > _MAX_SELECTED and not has_values(items)
    kinds = map(kind_of, {type(item): item for item in items}.values() if constants else items)
    kind = functools.reduce(_one_kind, sorted(kinds, key=lambda kind: kind.weak))
    if constants:
        return _looked_up(items, kind, index)
    for i, item in enumerate(items[1:], 1):
        active().count_iteration()
        result = choice(compare("eq", index, i), item, result)
    return result


def _complexes(items: Sequence[Any]) -> list[Any]:
    """With each Python int or float as a complex number too."""
    if not all(is_complex(x) or kind_of(x).weak for x in items):
        raise CompileError("a run-time index needs elements that are all complex or all real")
    return [x if is_complex(x) else x + 0j for x in items]


def _one_kind(a: Kind, b: Kind) -> Kind:
    if (kind := merged(a, b)) is None:
        raise CompileError(
            f"a run-time index needs elements of one type, not {a} and {b}. Cast them"
        )
    return kind


def _looked_up(items: Sequence[Any], kind: Kind, index: Value) -> Value:
    b, dtype = active().having(kind.dtype).builder, kind.dtype
    if dtype.is_int:
        ends = min(items), max(items)
        for end in ends:
            convert(end, dtype)  # refuses one that does not fit
        # The narrowest type tells the ranges the most.
        dtype = next(
            t for t in (u8, i8, u16, i16, u32, i32, dtype) if all(t.holds(int(n)) for n in ends)
        )
    values = np.array(items, dtype.dtype).view(UNSIGNED[dtype.bits].dtype)
    at = b.cast(to_index(index, "an index"), i32)
    words = [
        b.pure(
            "lookup",
            u32.scalar,
            at,
            attr=ConstantTable((values >> shift).astype(np.uint32).tobytes()),
        )
        for shift in range(0, dtype.bits, 32)
    ]
    bits = b.cast(words[0], UNSIGNED[dtype.bits])
    if dtype.bits == 64:
        bits = b.apply("or", bits, b.apply("shl", b.cast(words[1], u64), b.const(32, u64)))
    return Value(b.cast(bits if dtype is bool_ else b.bitcast(bits, dtype), kind.dtype), kind.weak)


def choice(condition: Any, yes: Any, no: Any) -> Any:
    """`yes if condition else no`, for numbers that are already there, of any two types."""
    kinds = kind_of(yes), kind_of(no)
    kind = merged(*kinds)
    if kind is None:
        return select(condition, yes, no, common_kind(yes, no))
    if kind.width and not (fits(yes, kind.dtype) and fits(no, kind.dtype)):
        return select(condition, yes, no, Kind(active().weak_int, True, kind.width))
    if kind.width or kind.weak or not (may_be_python(yes) or may_be_python(no)):
        return select(condition, yes, no, kind)
    return either(convert(condition, bool_), lambda: yes, lambda: no)


def reduce(v: Value, how: str) -> Value:
    """As NumPy's: sums and products of ints are 64-bit."""
    trace = active()
    kind = common_kind(v)._replace(width=len(v))
    if how in ("and", "or"):
        kind = kind._replace(dtype=bool_)
    elif how in ("add", "mul") and not kind.dtype.is_float:
        bits = max(trace.weak_int.bits, kind.dtype.bits)
        kind = kind._replace(dtype=(UNSIGNED if kind.dtype.kind == "u" else SIGNED)[bits])
    elif kind.dtype is bool_:
        how = "and" if how == "min" else "or"
    op = widened(v, kind)
    result = trace.builder.pure("reduce", op.dtype.scalar, op, attr=how)
    return Value(trace.builder.cast(result, kind.dtype), kind.weak)
