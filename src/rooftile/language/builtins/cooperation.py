"""Barriers, plane operations and atomics."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from rooftile.errors import CompileError, KernelIndexError
from rooftile.ir.nodes import Op
from rooftile.ir.types import DType, bool_, f32, u64
from rooftile.language.builtins.math import where
from rooftile.language.builtins.position import cooperating, lane, plane_dim
from rooftile.language.builtins.tensor import Tensor
from rooftile.language.builtins.vectors import vector
from rooftile.language.core import python_ints
from rooftile.language.core.arithmetic import common_kind, widened
from rooftile.language.core.complexes import ComplexValue, is_complex, parts_of
from rooftile.language.core.fitting import require_fit
from rooftile.language.core.trace import active
from rooftile.language.core.values import (
    InSlots,
    Value,
    assigned,
    cast,
    cast_op,
    convert,
    kind_of,
    known,
    loaded,
    to_index,
    to_op,
)


def sync_cube() -> None:
    """Wait for every unit of the cube, and see what they wrote."""
    trace = cooperating("sync_cube")
    trace.builder.effect("sync_cube", site=trace.site())


def sync_plane() -> None:
    """Wait for every unit of the plane, and see what they wrote."""
    trace = cooperating("sync_plane")
    trace.builder.effect("sync_plane", site=trace.site())


def _plane_op(name: str, kind: str, value: Op, *rest: Op, attr: Any = None) -> Op:
    type = u64.scalar if kind == "plane_ballot" else value.type
    trace = cooperating(name).having(type.dtype)
    return trace.builder.effect(kind, value, *rest, type=type, attr=attr, site=trace.site())


def _is_array(x: Any) -> bool:
    return issubclass(type(x), (InSlots, Tensor, np.ndarray)) and bool(x.shape)


def _by_parts(function: Callable[[Any], Any], x: Any) -> Any:
    """`function` of each element of a small array, or of each part of a complex number."""
    if _is_array(x):
        return InSlots._elementwise(function, x)
    return ComplexValue(*map(function, parts_of(x)))


def _combine(name: str, op: str, attr: Any, x: Any) -> Any:
    trace = cooperating(name)
    is_sum = attr == "add" or op == "plane_scan"
    if _is_array(x := loaded(x)) or (is_sum and is_complex(x)):
        return _by_parts(partial(_combine, name, op, attr), x)
    kind = common_kind(x)
    if kind.width:
        return vector([_combine(name, op, attr, item) for item in x])
    if attr in ("and", "or"):
        kind = kind._replace(dtype=bool_)
    elif kind.dtype is bool_ and attr in ("min", "max"):
        attr = "and" if attr == "min" else "or"
    elif kind.dtype is bool_:  # summing bools counts them
        kind = kind._replace(dtype=trace.weak_int)
    result = _plane_op(name, op, widened(x, kind), attr=attr)
    if kind.weak and kind.dtype.is_int and attr not in ("min", "max") and trace.checked:
        most, units = max(map(abs, python_ints.bounds_of(x))), plane_dim()
        if not kind.dtype.holds(most**units if attr == "mul" else most * units):
            rough: Any = Value(_plane_op(name, op, cast_op(x, f32), attr=attr))
            wraps = abs(rough - cast(Value(result), f32)) > 2.0 ** (kind.dtype.bits - 1)
            return python_ints.wrapped(result, to_op(wraps ^ True))
    return Value(trace.builder.cast(result, kind.dtype), kind.weak)


def _combiner(name: str, op: str, attr: Any, doc: str) -> Callable[[Any], Any]:
    def combiner(x: Any) -> Any:
        return _combine(name, op, attr, x)

    combiner.__name__ = combiner.__qualname__ = name
    combiner.__doc__ = f"{doc}, among the units of the plane that reach this call together."
    return combiner


plane_sum = _combiner("plane_sum", "plane_reduce", "add", "The sum of x")
plane_prod = _combiner("plane_prod", "plane_reduce", "mul", "The product of x")
plane_min = _combiner("plane_min", "plane_reduce", "min", "The least x")
plane_max = _combiner("plane_max", "plane_reduce", "max", "The greatest x")
plane_all = _combiner("plane_all", "plane_reduce", "and", "Whether every x is true")
plane_any = _combiner("plane_any", "plane_reduce", "or", "Whether some x is true")
plane_inclusive_sum = _combiner(
    "plane_inclusive_sum", "plane_scan", True, "The sum up to this lane"
)
plane_exclusive_sum = _combiner(
    "plane_exclusive_sum", "plane_scan", False, "The sum below this lane"
)


def plane_ballot(x: Any) -> Any:
    """A u64 whose bit i tells whether x is true in lane i."""
    return Value(_plane_op("plane_ballot", "plane_ballot", convert(x, bool_)))


def plane_shuffle(x: Any, source: Any) -> Any:
    """The x of lane `source`, which may differ between units."""
    trace = cooperating("plane_shuffle")
    if _is_array(x := loaded(x)) or is_complex(x):
        return _by_parts(lambda part: plane_shuffle(part, source), x)
    kind, b = kind_of(x), trace.builder
    if kind.width:
        return vector([plane_shuffle(item, source) for item in x])
    place = to_index(source, "a lane")
    if trace.checked:
        inside = b.apply("in_range", place, b.index(plane_dim()))
        text = f" is out of range for a plane of {plane_dim()} units"
        trace.check(inside, "lane ", place, text, error=KernelIndexError)
    return Value(_plane_op("plane_shuffle", "plane_shuffle", to_op(x), place), kind.weak)


def plane_broadcast(x: Any, source: Any = 0) -> Any:
    """The x of lane `source`, for every unit."""
    return plane_shuffle(x, source)


def _shuffle_or_keep(x: Any, source: Any) -> Any:
    return plane_shuffle(x, where((source >= 0) & (source < plane_dim()), source, lane()))


def _distance(x: Any) -> Value:
    return Value(to_index(x, "a distance between lanes"), True)


def plane_shuffle_xor(x: Any, mask: Any) -> Any:
    """The x of lane `lane() ^ mask`, or this unit's own if the plane has no such lane."""
    return _shuffle_or_keep(x, lane() ^ _distance(mask))


def plane_shuffle_up(x: Any, delta: Any) -> Any:
    """The x of lane `lane() - delta`, or this unit's own if the plane has no such lane."""
    return _shuffle_or_keep(x, lane() - _distance(delta))


def plane_shuffle_down(x: Any, delta: Any) -> Any:
    """The x of lane `lane() + delta`, or this unit's own if the plane has no such lane."""
    return _shuffle_or_keep(x, lane() + _distance(delta))


def _operands(how: str, dtype: DType, *values: Any) -> list[Op]:
    """As elements. An int is compared with the element as it is, and not once it has wrapped."""
    b, first = active().builder, values[0]
    if dtype.is_int and kind_of(first).dtype.is_int and not kind_of(first).width:
        least, greatest = dtype.bounds
        if how in ("min", "max"):
            loses = first > greatest if how == "min" else first < least
            neutral = b.const(greatest if how == "min" else least, dtype)
            if isinstance(first, Value):
                require_fit(to_op(first), dtype, only=convert(loses ^ True, bool_))
            elif not loses:
                return [convert(known(first), dtype)]
            return [b.select(convert(loses, bool_), neutral, cast_op(first, dtype))]
        if how == "cas" and known(first) is None and first.dtype.bits > dtype.bits:
            expected, possible = cast_op(first, dtype), (first >= least) & (first <= greatest)
            return [expected, b.select(to_op(possible), assigned(values[1], dtype), expected)]
    return [assigned(value, dtype) for value in values]


def _atomic(how: str, x: Tensor, index: Any, *values: Any) -> Any:
    trace = active(f"rt.atomic_{how}")
    if not isinstance(x, Tensor):
        raise CompileError(f"rt.atomic_{how} takes a tensor and an index, as in (x, i, ...)")
    if x.dtype.is_complex:
        raise CompileError(f"rt.atomic_{how} takes a real tensor. Use .real and .imag, or `+=`")
    bitwise = how in ("and", "or", "xor")
    if not (x.dtype.is_int or (x.dtype.is_float and x.dtype.bits > 8 and not bitwise)):
        raise CompileError(f"rt.atomic_{how} does not work on {x.dtype}. Use an int tensor")
    if x._buffer.step != x.dtype.itemsize:
        raise CompileError(f"atomics need aligned elements, and {x} has none. Pass a copy")
    operands = [x._element(index), *_operands(how, x.dtype, *map(loaded, values))]
    attr, type = (x._buffer, how), x.dtype.scalar
    return Value(trace.builder.effect("atomic", *operands, type=type, attr=attr, site=trace.site()))


def _updater(how: str, doc: str) -> Callable[[Tensor, Any, Any], Any]:
    def updater(x: Tensor, index: Any, value: Any) -> Any:
        return _atomic(how, x, index, value)

    updater.__name__ = updater.__qualname__ = f"atomic_{how}"
    updater.__doc__ = f"Atomically set x[index] to {doc}, and give the old element."
    return updater


atomic_add = _updater("add", "its sum with value")
atomic_min = _updater("min", "the lesser of it and value")
atomic_max = _updater("max", "the greater of it and value")
atomic_and = _updater("and", "its bitwise and with value")
atomic_or = _updater("or", "its bitwise or with value")
atomic_xor = _updater("xor", "its bitwise xor with value")
atomic_exchange = _updater("exchange", "value")


def atomic_cas(x: Tensor, index: Any, expected: Any, value: Any) -> Any:
    """Atomically set x[index] to value if it has the bits of `expected`; give the old element."""
    return _atomic("cas", x, index, expected, value)
