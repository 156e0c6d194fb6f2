"""Finds the arrays, numbers and constants inside an argument, however they are nested."""

from __future__ import annotations

import dataclasses
from collections.abc import Hashable, Iterator, Mapping
from enum import Enum
from functools import lru_cache, partial
from numbers import Number
from types import FunctionType, MethodType
from typing import Any

import numpy as np

from rooftile.ir.types import find_dtype
from rooftile.language.frontend.annotations import is_const
from rooftile.language.rewriting.twins import is_decorated, source_behind
from rooftile.runtime.device import DeviceView, Operand
from rooftile.runtime.operands import is_array, pinned_device, to_operand
from rooftile.tune.keys.naming import captured, describe

_BY_VALUE = frozenset((int, bool, str, bytes, type, type(None)))
_DEEPEST = 8  # closures within closures, where one may hold itself


def is_number(value: Any) -> bool:
    """A bool is a flag, and not a number: it usually chooses other code."""
    numeric = isinstance(value, Number | np.generic)
    return numeric and not isinstance(value, bool | np.bool_ | Enum | str)


@lru_cache(maxsize=256)
def _fields_of(kind: Any) -> list[tuple[str, bool]]:
    return [(field.name, is_const(field.type)) for field in dataclasses.fields(kind)]


def leaves(
    value: Any, path: str, constant: bool = False, inside: tuple[int, ...] = ()
) -> Iterator[tuple[str, Any, bool]]:
    """Each part of `value` that holds no other: its path, itself, and whether it is constant."""
    parts: list[tuple[str, Any, bool]]
    if id(value) in inside:
        return
    if isinstance(value, np.ndarray | DeviceView):  # which is a dataclass
        yield path, value, constant
        return
    if isinstance(value, tuple | list):
        parts = [(f"{path}[{n}]", item, constant) for n, item in enumerate(value)]
    elif isinstance(value, Mapping):
        parts = [(f"{path}[{describe(key)}]", item, constant) for key, item in value.items()]
        parts.sort(key=lambda part: part[0])
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        parts = [
            (f"{path}.{name}", getattr(value, name, None), constant or annotated)
            for name, annotated in _fields_of(value.__class__)
        ]
    else:
        yield path, value, constant
        return
    found = [leaf for p, v, c in parts for leaf in leaves(v, p, c, (*inside, id(value)))]
    if _is_compile_time(value) and not any(is_array(leaf) for _, leaf, _ in found):
        yield path, value, True
    else:
        yield from found


def _is_compile_time(value: Any) -> bool:
    """A frozen dataclass is, as in a kernel, unless it is a struct."""
    frozen = getattr(getattr(value, "__dataclass_params__", None), "frozen", False)
    return frozen and not hasattr(value, "_rooftile_struct")


def counts_by_value(value: Any, constant: bool) -> bool:
    """Whether a leaf that is no array is part of the key. If not, only its type is."""
    if constant or isinstance(value, bool | np.bool_ | str | Enum | np.dtype | frozenset):
        return True
    return callable(value) or type(value).__module__ == "torch"


# The rest is for what a launch list cannot describe by itself. It only has to be quick, and to tell
# apart whatever the stored key tells apart.


def exact(value: Any, depth: int = 0) -> Any:
    """For a constant: 1, 1.0 and True differ, as do 0.0 and -0.0."""
    kind: Any = type(value)
    if kind is float:
        return value.hex()
    if kind is tuple:
        return tuple([exact(item, depth) for item in value])
    if kind in _BY_VALUE:
        return kind, value
    # A lambda, a partial or a bound method that is written in the call is a new object each time.
    if kind is FunctionType and is_decorated(value):
        return kind, exact(source_behind(value).function, depth)
    if kind is FunctionType and not value.__closure__:
        return value.__code__
    if kind is FunctionType:
        held = captured(value) if depth < _DEEPEST else ()
        return value.__code__, *[exact(x, depth + 1) for _, x in held if x is not value]
    if kind is partial:
        return kind, exact((value.func, value.args, tuple(value.keywords.items())), depth)
    if kind is MethodType:
        return kind, exact((value.__func__, value.__self__), depth)
    if is_array(value):
        return raw(value)
    if kind.__hash__ is object.__hash__ and not _has_name(value):
        return kind  # as in the stored key, and so that no list keeps it alive
    try:
        hash(value)
    except TypeError:
        return describe(value)
    return kind, value


def _has_name(value: Any) -> bool:
    """Whether `describe` says more of an object than its type, though it has no hash of its own."""
    named = hasattr(value, "__name__") or hasattr(value, "__wrapped__")
    return named or dataclasses.is_dataclass(value) or find_dtype(value) is not None


def raw(value: Any) -> Hashable:
    """For an argument that is not annotated as a constant."""
    if is_array(value):
        operand = operand_of(value, type(value).__name__)
        return operand.shape, operand.strides, operand.dtype, pinned_device(value)
    if isinstance(value, tuple | list | Mapping) or hasattr(type(value), "__dataclass_fields__"):
        return tuple(
            (path, exact(leaf) if constant and not is_array(leaf) else raw(leaf))
            for path, leaf, constant in leaves(value, "")
        )
    kind: type = type(value)
    return exact(value) if counts_by_value(value, False) else kind


def operand_of(array: Any, name: str) -> Operand:
    """Unlike a kernel, a host function may take a NumPy array of any dtype."""
    return np.asarray(array) if isinstance(array, np.ndarray) else to_operand(array, name)


def hashable(value: Any) -> Any:
    try:
        hash(value)
    except TypeError:
        return describe(value)
    return value
