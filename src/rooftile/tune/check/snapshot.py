"""Remembers the attributes and items of the caller's objects, to undo a run that failed."""

from __future__ import annotations

import array
import logging
import random
from collections import deque
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from types import BuiltinFunctionType, CellType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np

from rooftile.language.watching.constants import attributes_of
from rooftile.runtime.operands import is_array
from rooftile.tune.keys.reach import (
    MOST_PARTS,
    has_own_attributes,
    is_searched,
    parts_of,
    variables_of,
)

_CALLABLES = (FunctionType, MethodType, BuiltinFunctionType, CellType, partial)


def _same(old: Iterable[Any], new: Iterable[Any]) -> bool:
    return list(map(id, old)) == list(map(id, new))


def _rewinder(value: Any) -> Callable[[], object] | None:
    """For a random generator, whose state is no attribute."""
    if isinstance(value, np.random.Generator):
        return partial(setattr, value.bit_generator, "state", value.bit_generator.state)
    if isinstance(value, random.Random) and not isinstance(value, random.SystemRandom):
        return partial(value.setstate, value.getstate())
    if isinstance(value, np.random.RandomState) or type(value).__module__ == "torch._C":
        return partial(value.set_state, value.get_state()) if hasattr(value, "get_state") else None
    return None


def _can_restore(value: Any) -> bool:
    """Not so an iterator, a stream or a buffer that grows, whose state we can't see."""
    if isinstance(value, tuple | list | deque | set | frozenset | dict):
        return is_searched(value)
    if isinstance(value, _CALLABLES) or _rewinder(value):
        return True
    if is_array(value):
        return not isinstance(value, bytearray | array.array)
    kind: Any = type(value)
    if kind.__hash__ not in (None, object.__hash__) and not has_own_attributes(value):
        return True  # a value, such as a path or a date
    if isinstance(value, slice | logging.Logger) or kind.__module__ == "torch":  # such as a dtype
        return True
    return has_own_attributes(value) and bool(hasattr(value, "__dict__") or attributes_of(value))


class Snapshot:
    """It is shallow, as each object is in it. The elements of arrays are not."""

    def __init__(self, values: tuple[Any, ...], namespaces: Iterable[Any] = ()) -> None:
        self._variables = [(namespace, variables_of(namespace)) for namespace in namespaces]
        roots = (*values, *(tuple(held.values()) for _, held in self._variables))
        found = [part.value for part in parts_of(roots)]
        self.is_whole = len(found) < MOST_PARTS and all(map(_can_restore, found))
        found = [value for value in found if not is_array(value)]
        self._items = [(x, x.copy()) for x in found if isinstance(x, list | deque | set | dict)]
        self._attributes = [(x, attributes_of(x)) for x in found if has_own_attributes(x)]
        self._rewinders = list(filter(None, map(_rewinder, found)))
        self._cells = []
        for cell in (x for x in found if type(x) is CellType):
            with suppress(ValueError):  # it is empty
                self._cells.append((cell, cell.cell_contents))

    def restore(self) -> None:
        for container, old in self._items:
            if isinstance(container, dict):
                if not (_same(old, container) and _same(old.values(), container.values())):  # type: ignore[union-attr]
                    container.clear()
                    container.update(old)
            elif not _same(old, container):
                container.clear()
                (container.update if isinstance(container, set) else container.extend)(old)
        for owner, attributes in self._attributes:
            now = attributes_of(owner)
            for name in now.keys() - attributes.keys():
                object.__delattr__(owner, name)
            for name, value in attributes.items():
                if name not in now or now[name] is not value:
                    object.__setattr__(owner, name, value)
        for namespace, variables in self._variables:
            now = variables_of(namespace)
            for name in now.keys() - variables.keys():
                if not isinstance(now[name], ModuleType):  # which an import has bound
                    delattr(namespace, name)
            for name, value in variables.items():
                if name not in now or now[name] is not value:
                    setattr(namespace, name, value)
        for cell, contents in self._cells:
            cell.cell_contents = contents
        for rewind in self._rewinders:
            rewind()
