"""Takes apart the objects that only hold others, and makes their like from new parts."""

from __future__ import annotations

import operator
import threading
import weakref
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Mapping, Sequence
from enum import Enum
from functools import partial
from types import FunctionType, SimpleNamespace
from typing import Any, NamedTuple

from rooftile.language.rewriting.origins import Origin, in_library, origin_of
from rooftile.language.watching.constants import attributes_of, is_frozen_dataclass
from rooftile.runtime.lists.description import WithAttributes

MUTABLE = (list, dict, deque, set)
_NAMESPACES = (SimpleNamespace, threading.local, *weakref.ProxyTypes)
_VALUES = (Enum, type, int, float, complex, str, bytes, frozenset)


class Contents(NamedTuple):
    make: Callable[..., Any]  # from the parts
    parts: Sequence[Any]  # of a dict, its keys and then its values


def is_record(x: Any) -> bool:
    """Whether it is a struct, or a user's frozen dataclass."""
    cls = type(x)
    frozen = is_frozen_dataclass(x) and not in_library(cls.__module__)
    return frozen or hasattr(cls, "_rooftile_struct")


def is_instance(x: Any) -> bool:
    """Whether all of its state is in its attributes, as far as one can tell."""
    cls: Any = type(x)
    origin = origin_of(cls.__module__)
    if origin is Origin.LIBRARY:
        by_value = cls.__eq__ is not object.__eq__ and cls.__hash__ is not None
        has_state = type(cls.__init__) is FunctionType and not by_value
        return cls in _NAMESPACES or (has_state and not isinstance(x, _VALUES))
    has_attributes = hasattr(x, "__dict__") or hasattr(cls, "__slots__")
    return origin is not Origin.OURS and has_attributes and not isinstance(x, _VALUES)


def is_library_mapping(x: Any) -> bool:
    """Whether it is a mapping such as `os.environ`, which is no dict and has no parts to copy."""
    cls = type(x)
    is_librarys = origin_of(cls.__module__) is Origin.LIBRARY
    return is_librarys and issubclass(cls, Mapping) and not issubclass(cls, dict)


def _tuple(cls: type[tuple[Any, ...]], *items: Any) -> Any:
    return tuple.__new__(cls, items)


def _list(cls: Any, *items: Any) -> Any:
    list.extend(made := list.__new__(cls), items)
    return made


def _deque(limit: int | None, *items: Any) -> Any:
    return deque(items, limit)


def _dict(cls: Any, factory: Any, *parts: Any) -> Any:
    made, half = cls.__new__(cls), len(parts) // 2
    put: Any = OrderedDict.__setitem__ if isinstance(made, OrderedDict) else dict.__setitem__
    for key, value in zip(parts[:half], parts[half:], strict=True):
        put(made, key, value)
    if isinstance(made, defaultdict):
        made.default_factory = factory
    return made


def contents_of(x: Any) -> Contents | None:
    cls: Any = type(x)
    if isinstance(x, tuple):
        if cls is not tuple and not hasattr(cls, "_make") and in_library(cls.__module__):
            return None  # such as a `torch.Size`, which holds only constants
        return Contents(partial(_tuple, cls), [*tuple.__iter__(x)])
    if isinstance(x, list):
        return Contents(partial(_list, cls), [*list.__iter__(x)])
    if cls is deque:
        return Contents(partial(_deque, x.maxlen), [*x])
    if isinstance(x, dict):
        base: Any = OrderedDict if isinstance(x, OrderedDict) else dict
        factory = x.default_factory if isinstance(x, defaultdict) else None
        return Contents(partial(_dict, cls, factory), [*base.keys(x), *base.values(x)])
    if is_record(x):
        attributes = attributes_of(x)
        return Contents(WithAttributes(cls, [*attributes]), [*attributes.values()])
    return None


def mapped(function: Callable[[Any], Any], x: Any) -> Any:
    """`x` with `function` applied to whatever is no container. What does not change is kept."""
    if (contents := contents_of(x)) is None:
        return function(x)
    parts = [mapped(function, part) for part in contents.parts]
    return x if all(map(operator.is_, parts, contents.parts)) else contents.make(*parts)


def leaves_of(x: Any) -> list[Any]:
    """In the order in which `mapped` meets them."""
    contents = contents_of(x)
    return [leaf for part in contents.parts for leaf in leaves_of(part)] if contents else [x]
