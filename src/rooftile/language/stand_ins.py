"""What users' code should see when it asks a run-time value or a tensor what it is."""

from __future__ import annotations

from typing import Any

import numpy as np

from rooftile.language.constants import attributes_of, is_frozen_dataclass
from rooftile.language.tensor import Tensor
from rooftile.language.values import Value


def stood_for(x: Any) -> type:
    """The class that `x` would have in plain Python."""
    if type(x) is Tensor:
        return np.ndarray
    if type(x) is not Value:
        return type(x)
    return {"b": bool, "i": int, "f": float}[x.dtype.kind] if x.weak else x.dtype.dtype.type


def is_scalar(x: Any) -> bool:
    return type(x) is Value and not x.shape


def is_instance(x: Any, classes: Any) -> bool:
    # A scalar's own class has a vector's methods, which would make it a collection.
    own = not is_scalar(x) or classes is Value
    return issubclass(stood_for(x), classes) or (own and issubclass(type(x), classes))


def has_attribute(x: Any, name: str) -> bool:
    if is_scalar(x):
        return hasattr(stood_for(x), name)
    return hasattr(x, name) or (type(x) is Tensor and hasattr(np.ndarray, name))


def _parts(x: Any) -> list[Any]:
    if isinstance(x, tuple | list | set | frozenset):
        return list(x)
    return [*x, *x.values()] if isinstance(x, dict) else []


def holds_stand_ins(x: Any, depth: int = 3) -> bool:
    if type(x) in (Value, Tensor):
        return True
    parts = _parts(x) or (attributes_of(x).values() if is_frozen_dataclass(x) else ())
    return depth > 0 and any(holds_stand_ins(part, depth - 1) for part in parts)
