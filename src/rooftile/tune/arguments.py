"""Finds the arrays, numbers and constants inside an argument, however they are nested."""

from __future__ import annotations

import dataclasses
import sys
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import suppress
from enum import Enum
from functools import lru_cache
from numbers import Number
from types import FunctionType, ModuleType
from typing import Any

import numpy as np

from rooftile.errors import Error
from rooftile.language.annotations import is_const
from rooftile.language.constants import attributes_of
from rooftile.runtime.device import DeviceView, Operand
from rooftile.runtime.operands import Pinned, is_array, to_operand
from rooftile.tune.naming import describe

_MOST_HELD = 4096  # a longer container is data, such as a vocabulary: too slow to search each time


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


def held_arrays(value: Any, path: str) -> Iterator[tuple[str, Any]]:
    """The arrays among the attributes of a leaf that is a plain object, such as `self`."""
    if isinstance(value, type | ModuleType | FunctionType) or is_array(value):
        return
    for name, attribute in attributes_of(value).items():
        if isinstance(attribute, tuple | list | dict) and len(attribute) > _MOST_HELD:
            continue
        for where, leaf, _ in leaves(attribute, f"{path}.{name}"):
            if is_array(leaf):
                leaf = leaf.detach() if getattr(leaf, "requires_grad", False) else leaf
                with suppress(Error):  # one that cannot be read is not ours to refuse
                    operand_of(leaf, where)
                    yield where, leaf


def _is_compile_time(value: Any) -> bool:
    """A frozen dataclass is, as in a kernel, unless it is a struct."""
    frozen = getattr(getattr(value, "__dataclass_params__", None), "frozen", False)
    return frozen and not hasattr(value, "_rooftile_struct")


def counts_by_value(value: Any, constant: bool) -> bool:
    """Whether a leaf that is no array is part of the key. If not, only its type is."""
    if constant or isinstance(value, bool | np.bool_ | str | Enum | np.dtype | frozenset):
        return True
    return callable(value) or type(value).__module__ == "torch"


# The rest makes the dispatcher's memo key, on every call. It only has to be quick, and to tell
# apart whatever the stored key tells apart.


def exact(value: Any) -> Any:
    """For a constant: 1, 1.0 and True differ, as do 0.0 and -0.0."""
    kind = type(value)
    if kind is float:
        return value.hex()
    if kind is tuple:
        return tuple(map(exact, value))
    if kind is FunctionType and not value.__closure__:
        return value.__code__  # a lambda at the call is a new object each time
    try:
        hash(value)
    except TypeError:
        return raw(value) if is_array(value) else describe(value)
    return kind, value


def raw(value: Any) -> Hashable:
    kind = type(value)
    return (_READERS.get(kind) or _reader(value))(value)


def raw_with_ints(value: Any) -> Hashable:
    return (int, value) if type(value) is int else raw(value)


def _raw_view(view: Any) -> Hashable:
    return view.shape, view.strides, view.dtype, getattr(view, "device", None)


def _raw_pinned(array: Pinned) -> Hashable:
    operand = array._operand
    return operand.shape, operand.strides, operand.dtype, array._device


def _raw_foreign(array: Any) -> Hashable:
    return _raw_view(to_operand(array, type(array).__name__))


def _raw_nested(value: Any) -> Hashable:
    return tuple(
        (path, exact(leaf) if constant and not is_array(leaf) else raw(leaf))
        for path, leaf, constant in leaves(value, "")
    )


def _raw_sequence(value: Any) -> Hashable:
    nested = any(type(item) in (tuple, list) for item in value)  # and so perhaps in itself
    return _raw_nested(value) if nested else tuple(map(raw, value))


def _struct_reader(kind: Any) -> Callable[[Any], Hashable]:
    """Generated, since quantised weights are a struct, and decoding passes them on every call."""
    fields = (f"{'exact' if const else 'raw'}(s.{name}), " for name, const in _fields_of(kind))
    reader: Callable[[Any], Hashable] = eval(
        f"lambda s: ({''.join(fields)})", {"exact": exact, "raw": raw}
    )
    return reader


_READERS: dict[type, Callable[[Any], Hashable]] = {tuple: _raw_sequence, list: _raw_sequence}


def _reader(value: Any) -> Callable[[Any], Hashable]:
    reader: Callable[[Any], Hashable]
    if isinstance(value, np.ndarray | DeviceView):
        reader = _raw_view
    elif isinstance(value, Pinned):
        reader = _raw_pinned
    elif isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ())):
        reader = _raw_tensor
    elif is_array(value):
        reader = _raw_foreign
    elif hasattr(type(value), "_rooftile_struct"):
        reader = _struct_reader(type(value))
    elif isinstance(value, tuple | list | Mapping) or hasattr(type(value), "__dataclass_fields__"):
        reader = _raw_nested
    else:
        reader = exact if counts_by_value(value, False) else type
    _READERS[type(value)] = reader
    return reader


def _raw_tensor(tensor: Any) -> Hashable:
    try:
        return tensor.shape, tensor.stride(), tensor.dtype, tensor.device
    except RuntimeError:  # sparse or nested: the slow path refuses it by name
        return None


def operand_of(array: Any, name: str) -> Operand:
    """Unlike a kernel, a host function may take a NumPy array of any dtype."""
    return np.asarray(array) if isinstance(array, np.ndarray) else to_operand(array, name)


def hashable(value: Any) -> Any:
    try:
        hash(value)
    except TypeError:
        return describe(value)
    return value
