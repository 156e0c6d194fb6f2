"""Remembers the attributes and items of the caller's objects, to undo a run that failed."""

from __future__ import annotations

import random
from collections import deque
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from types import CellType
from typing import Any

import numpy as np

from rooftile.language.constants import attributes_of
from rooftile.runtime.operands import is_array
from rooftile.tune.reach import has_own_attributes, parts_of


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


class Snapshot:
    """It is shallow, as each object is in it. The elements of arrays are not."""

    def __init__(self, values: tuple[Any, ...]) -> None:
        self.values = values
        found = [part.value for part in parts_of(values) if not is_array(part.value)]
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
        for cell, contents in self._cells:
            cell.cell_contents = contents
        for rewind in self._rewinders:
            rewind()
