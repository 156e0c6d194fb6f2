"""When two compile-time values are the same: `1`, `1.0` and `True` differ, as do the two zeros."""

from __future__ import annotations

import copy
import dataclasses
import os
import sys
from functools import cached_property, lru_cache
from types import FunctionType, MemberDescriptorType
from typing import Any

import numpy as np

from rooftile.language.values import Value


def is_frozen_dataclass(x: Any) -> bool:
    params = getattr(type(x), "__dataclass_params__", None)
    return params is not None and bool(params.frozen)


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


def _attributes(x: Any) -> dict[str, Any] | None:
    """What decides the value of a frozen dataclass, or of a mutable object with its own `==`."""
    cls = type(x)
    if is_frozen_dataclass(x):
        names = [f.name for f in dataclasses.fields(x) if f.init or f.compare]
        return {name: getattr(x, name) for name in names} | undeclared(x)
    by_value = isinstance(cls.__eq__, FunctionType) and cls.__hash__ is not None
    if by_value and not in_library(cls.__module__):
        return attributes_of(x)
    return None


def attributes_of(x: Any) -> dict[str, Any]:
    """An object's own attributes, from its dict and its slots."""
    cls: type = type(x)
    slots = {name: getattr(x, name) for name in _slots(cls) if hasattr(x, name)}
    return {**getattr(x, "__dict__", {}), **slots}


@lru_cache(maxsize=1024)
def _slots(cls: type) -> list[str]:
    slotted = [vars(base) for base in cls.__mro__ if "__slots__" in vars(base)]
    return [n for found in slotted for n, v in found.items() if isinstance(v, MemberDescriptorType)]


@lru_cache(maxsize=1024)
def in_library(module: str | None) -> bool:
    """Whether a module is one whose globals stay as they are."""
    package = (module or "").partition(".")[0]
    if package not in sys.stdlib_module_names:
        return package in ("rooftile", "numpy", "torch", "ml_dtypes")
    path = getattr(sys.modules.get(package), "__file__", None)  # a user's file may take its name
    return path is None or path.startswith(os.path.dirname(os.__file__))


def constant_key(x: Any) -> tuple[Any, ...]:
    """Equal for values that no kernel can tell apart. A TypeError if `x` has no hash."""
    cls = type(x)
    if cls is int or cls is str:
        return cls, x
    if cls is Value:
        raise TypeError("it holds a run-time value")
    if isinstance(x, np.generic):
        return cls, x.tobytes()
    if isinstance(x, float | complex):
        return cls, repr(x)
    if isinstance(x, tuple | list | set | frozenset):
        return cls, *map(constant_key, x)
    if isinstance(x, dict):
        return cls, *map(constant_key, x.items())
    if isinstance(x, range):
        return cls, x.start, x.stop, x.step
    if (attributes := _attributes(x)) is not None:
        return cls, *attributes, *map(constant_key, attributes.values())
    hash(x)
    return cls, x


def is_immutable(x: Any) -> bool:
    """Whether the key of `x` can never change."""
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
