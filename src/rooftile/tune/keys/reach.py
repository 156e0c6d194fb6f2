"""Walks from a value to the objects and arrays that a function could change through it."""

from __future__ import annotations

import array
import sys
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from enum import Enum
from functools import partial
from itertools import islice
from operator import getitem
from types import (
    BuiltinFunctionType,
    CellType,
    FunctionType,
    MethodType,
    ModuleType,
    SimpleNamespace,
)
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from rooftile.errors import Error
from rooftile.language.watching.constants import attributes_of
from rooftile.runtime.device import Device, Operand
from rooftile.runtime.operands import is_array
from rooftile.runtime.tensors import torch_of
from rooftile.tune.keys.arguments import leaves, operand_of
from rooftile.tune.keys.naming import describe

Step: TypeAlias = "tuple[Callable[[Any, Any], Any], Any]"

PLAIN = frozenset((type(None), bool, int, float, complex, str, bytes))
_STATELESS = (type, ModuleType, Enum, Device, np.dtype, np.generic, np.ufunc, range)
_MOST_ITEMS = 4096  # a longer container is data, such as a vocabulary: too slow to search each time
MOST_PARTS = 1 << 15


class Part(NamedTuple):
    path: str  # from the value, such as ".layers[0].weight"
    steps: tuple[Step, ...]
    value: Any


def package_of(kind: type) -> str:
    return str(kind.__module__).partition(".")[0]


def is_stateless(value: Any) -> bool:
    """Whether `value` needs no copy: it never changes, or it is part of the program."""
    kind = type(value)
    if kind in PLAIN or kind is object or isinstance(value, _STATELESS):
        return not isinstance(value, np.void)  # a record is a view of its array
    if kind is BuiltinFunctionType:
        return isinstance(value.__self__, ModuleType | type | None)
    if kind is FunctionType:
        defaults = (*(value.__defaults__ or ()), *(value.__kwdefaults__ or {}).values())
        return not value.__closure__ and all(map(is_stateless, defaults))
    if kind is not MethodType and callable(value) and hasattr(value, "__wrapped__"):
        if not isinstance(kind.__call__, FunctionType):  # such as `lru_cache` makes
            return True
    ours = package_of(kind) == "rooftile"
    return ours and not is_array(value) and not hasattr(kind, "_rooftile_struct")


def _children(value: Any) -> Iterator[tuple[str, Step, Any]]:
    kind, names = type(value), []
    if isinstance(value, tuple | list | deque | Mapping) and len(value) <= _MOST_ITEMS:
        items = value.items() if isinstance(value, Mapping) else enumerate(value)
        for key, item in list(items):
            if type(item) not in PLAIN:
                yield f"[{describe(key)}]", (getitem, key), item
    if torch_of(value):
        names = ["grad"] if value.is_leaf else []
    elif kind in (MethodType, BuiltinFunctionType):
        names = ["__self__"]
    elif kind is FunctionType:
        names = ["__closure__", "__defaults__", "__kwdefaults__"]
    elif kind is CellType:
        names = ["cell_contents"]
    elif kind is partial:
        names = ["func", "args", "keywords"]
    elif has_own_attributes(value):
        names = list(attributes_of(value))
    for name in names:
        try:
            yield f".{name}", (getattr, name), getattr(value, name)
        except (AttributeError, ValueError):  # a cell that is empty
            continue


def has_own_attributes(value: Any) -> bool:
    """Those of a queue, a thread or a logger are not for us to look at."""
    kind = type(value)
    standard = package_of(kind) in sys.stdlib_module_names and kind.__module__ != "__main__"
    return not isinstance(value, np.ndarray) and (
        not standard or kind is SimpleNamespace or kind.__module__ in ("argparse", "types")
    )


def _walk(root: Any) -> Iterator[Part]:
    seen, waiting = {id(root): root}, deque([Part("", (), root)])
    while waiting:
        part = waiting.popleft()
        if is_stateless(part.value):
            continue
        yield part
        if is_array(part.value) and not torch_of(part.value):
            continue
        for name, step, child in _children(part.value):
            if id(child) not in seen:
                seen[id(child)] = child
                waiting.append(Part(part.path + name, (*part.steps, step), child))


def is_searched(value: Any) -> bool:
    """Whether `parts_of` finds all that a container holds, as far as its first item tells."""
    items = value.values() if isinstance(value, Mapping) else value
    whole = len(value) <= _MOST_ITEMS and not isinstance(value, set | frozenset)
    return whole or all(type(item) in PLAIN for item in islice(items, 1))


def parts_of(value: Any) -> Iterator[Part]:
    """`value` and all that it holds, each once, the nearest first."""
    return islice(_walk(value), MOST_PARTS)


def namespaces_in(values: tuple[Any, ...]) -> list[Any]:
    """The modules and classes among the arguments, as a class method's first is."""
    return [leaf for _, leaf, _ in leaves(values, "") if isinstance(leaf, type | ModuleType)]


def variables_of(namespace: Any) -> dict[str, Any]:
    """A module's or a class's own, but Python's and the methods."""
    return {
        name: value
        for name, value in vars(namespace).items()
        if not name.startswith("__") and not hasattr(type(value), "__get__")
    }


def readable_operand(value: Any) -> Operand | None:
    """None for an array that can't be read, which is not ours to refuse."""
    try:
        return operand_of(value.detach() if torch_of(value) else value, "an array")
    except Error:
        return None


def arrays_in(value: Any, *, growing: bool = False) -> Iterator[tuple[Part, Operand]]:
    """`growing`: also the buffers that it holds, which can't be resized while we view them."""
    for part in parts_of(value):
        if part.steps and isinstance(part.value, bytearray | array.array) and not growing:
            continue
        if is_array(part.value) and (operand := readable_operand(part.value)) is not None:
            yield part, operand
