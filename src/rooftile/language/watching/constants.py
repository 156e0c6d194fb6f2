"""When two compile-time values are the same: `1`, `1.0` and `True` differ, as do the two zeros."""

from __future__ import annotations

import copy
import dataclasses
import reprlib
from collections.abc import Callable
from functools import cache, cached_property, lru_cache, partial
from types import CellType, FunctionType, MemberDescriptorType
from typing import Any

import numpy as np

from rooftile.language.core.values import Value
from rooftile.language.rewriting.origins import in_library
from rooftile.language.rewriting.twins import OWN_ATTRIBUTES, is_decorated, source_behind

MISSING = object()
_ATOMS = frozenset((int, str, bool, type(None)))


def is_frozen_dataclass(x: Any) -> bool:
    params = getattr(type(x), "__dataclass_params__", None)
    return params is not None and bool(params.frozen)


def is_generated(method: Any) -> bool:
    """Whether `dataclass` or `namedtuple` wrote it. A user's wrapper around it does not count."""
    if type(method) is not FunctionType:
        return False
    home = method.__globals__
    if home is vars(reprlib):  # which wraps a dataclass's `__repr__`
        return is_generated(getattr(method, "__wrapped__", None))
    of_namedtuple = "_tuple_new" in home and method.__name__ == "__new__"
    of_dataclass = method.__code__.co_qualname.startswith("__create_fn__")
    return of_namedtuple or of_dataclass or home is vars(dataclasses)


def undeclared(x: Any) -> dict[str, Any]:
    """What a user's frozen dataclass holds beside its fields, as its `__post_init__` may set."""
    cls, held = type(x), getattr(x, "__dict__", {})
    if in_library(cls.__module__):
        return {}
    fields = {f.name for f in dataclasses.fields(x)}
    return {
        name: value
        for name, value in held.items()
        if name not in fields and not isinstance(getattr(cls, name, None), cached_property)
    }


def _fields(cls: Any) -> list[str]:
    return [f.name for f in dataclasses.fields(cls) if f.init or f.compare]


_library_fields: Callable[[Any], list[str]]
_library_fields = cache(_fields)  # a user's class may be reloaded in place


def _attributes(x: Any) -> dict[str, Any] | None:
    """What decides the value of a frozen dataclass, or of a mutable object with its own `==`."""
    cls = type(x)
    if is_frozen_dataclass(x):
        if in_library(cls.__module__):
            return {name: getattr(x, name) for name in _library_fields(cls)}
        return {name: getattr(x, name) for name in _fields(cls)} | undeclared(x)
    by_value = isinstance(cls.__eq__, FunctionType) and cls.__hash__ is not None
    if by_value and not in_library(cls.__module__):
        return attributes_of(x)
    return None


def attributes_of(x: Any) -> dict[str, Any]:
    """An object's own attributes, from its dict and its slots."""
    cls: type = type(x)
    found = dict(getattr(x, "__dict__", ()))
    for name in _slots(cls):
        if hasattr(x, name):
            found[name] = getattr(x, name)
    return found


@lru_cache(maxsize=1024)
def _slots(cls: type) -> list[str]:
    slotted = [vars(base) for base in cls.__mro__ if "__slots__" in vars(base)]
    return [n for found in slotted for n, v in found.items() if isinstance(v, MemberDescriptorType)]


def constant_key(x: Any, inline: list[Any] | None = None) -> tuple[Any, ...]:
    """Equal for values that no kernel can tell apart. A TypeError if `x` has no hash.

    With `inline`, a function that is made anew at each call, such as a lambda or a partial, counts
    by its code and what it holds now, and is added to that list. Otherwise it counts by identity.
    """
    cls = type(x)
    if cls in _ATOMS:
        return cls, x
    if cls is Value:
        raise TypeError("it holds a run-time value")
    if inline is not None and is_inline(x):
        return inline_key(x, inline)
    if isinstance(x, np.generic):
        return cls, x.tobytes()
    if isinstance(x, float | complex):
        return cls, repr(x)
    if isinstance(x, tuple | list | set | frozenset):
        return cls, *[constant_key(item, inline) for item in x]
    if isinstance(x, dict):
        return cls, *[constant_key(item, inline) for item in x.items()]
    if isinstance(x, range):
        return cls, x.start, x.stop, x.step
    if (attributes := _attributes(x)) is not None:
        return cls, *attributes, *[constant_key(item, inline) for item in attributes.values()]
    hash(x)
    return cls, x


def is_inline(x: Any) -> bool:
    if type(x) is FunctionType:
        return "<" in x.__qualname__ and not in_library(x.__module__)
    return type(x) is partial


def inline_key(f: Any, inline: list[Any]) -> tuple[Any, ...]:
    if f in inline:
        return FunctionType, inline.index(f)
    inline.append(f)
    key: tuple[Any, ...]
    if type(f) is partial:
        key, held = (partial,), [f.func, *f.args, *f.keywords.items(), *vars(f).items()]
    else:
        key, held = (), []
        if is_decorated(f):
            key = (FunctionType,)
            if len(vars(f)) > len(OWN_ATTRIBUTES):
                held += [item for item in vars(f).items() if item[0] not in OWN_ATTRIBUTES]
            f = source_behind(f).function
        key += f.__code__, id(f.__globals__), f.__name__
        if f.__closure__:
            held += map(cell_value, f.__closure__)
        if f.__defaults__ or f.__kwdefaults__ or f.__dict__:
            held += [f.__defaults__, *(f.__kwdefaults__ or {}).items(), *vars(f).items()]
    for item in held:
        try:
            key += (constant_key(item, inline),)
        except (TypeError, RecursionError):  # an array, say, or a list that holds itself
            key += (_Identity(item),)
    return key


class _Identity:
    def __init__(self, x: Any) -> None:
        self.parts = x if type(x) is tuple else (x,)

    def __hash__(self) -> int:
        return hash(tuple(map(id, self.parts)))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Identity) and [*map(id, self.parts)] == [*map(id, other.parts)]


def cell_value(cell: CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return MISSING


def is_immutable(x: Any) -> bool:
    """Whether the key of `x` can never change."""
    if type(x) in _ATOMS:
        return True
    if isinstance(x, tuple | frozenset):
        return all(map(is_immutable, x))
    if (attributes := _attributes(x)) is not None:
        return is_frozen_dataclass(x) and all(map(is_immutable, attributes.values()))
    return not isinstance(x, list | dict | set)


def snapshot(x: Any) -> Any:
    """`x`, or a copy whose key stays the same. What is keyed by its identity is not copied."""
    if is_immutable(x):
        return x
    if isinstance(x, tuple):
        return tuple.__new__(type(x), map(snapshot, x))
    result = copy.copy(x)
    if isinstance(x, list | dict):
        for place, item in x.items() if isinstance(x, dict) else enumerate(x):
            result[place] = snapshot(item)
    for name, value in (_attributes(x) or {}).items():
        object.__setattr__(result, name, snapshot(value))
    return result


def same_constant(a: Any, b: Any) -> bool:
    if a is b:
        return True
    if type(a) is not type(b) or not is_immutable(a):
        return False
    try:
        return constant_key(a) == constant_key(b)
    except TypeError:  # run-time values and arrays are the same only as one object
        return False
