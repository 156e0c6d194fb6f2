"""When two compile-time values are the same: `1`, `1.0` and `True` differ, as do the two zeros."""

from __future__ import annotations

import dataclasses
from typing import Any

import numpy as np


def is_frozen_dataclass(x: Any) -> bool:
    params = getattr(type(x), "__dataclass_params__", None)
    return params is not None and bool(params.frozen)


def constant_key(x: Any) -> tuple[Any, ...]:
    """Equal for values that no kernel can tell apart. A TypeError if `x` has no hash."""
    cls = type(x)
    if isinstance(x, np.generic):
        return cls, x.tobytes()
    if isinstance(x, float | complex):
        return cls, repr(x)
    if isinstance(x, tuple | list | set | frozenset):
        return cls, *map(constant_key, x)
    if isinstance(x, dict):
        return cls, *map(constant_key, x.items())
    if is_frozen_dataclass(x):
        return cls, *(constant_key(getattr(x, f.name)) for f in dataclasses.fields(x) if f.init)
    hash(x)
    return cls, x


def is_immutable(x: Any) -> bool:
    """Whether the key of `x` can never change."""
    if isinstance(x, tuple | frozenset):
        return all(map(is_immutable, x))
    if is_frozen_dataclass(x):
        return all(is_immutable(getattr(x, f.name)) for f in dataclasses.fields(x) if f.init)
    return not isinstance(x, list | dict | set)


def same_constant(a: Any, b: Any) -> bool:
    if a is b:
        return True
    if type(a) is not type(b) or not is_immutable(a):
        return False
    try:
        return constant_key(a) == constant_key(b)
    except TypeError:  # run-time values and arrays are the same only as one object
        return False
