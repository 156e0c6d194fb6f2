"""Remembers the attributes and items of the caller's objects, to undo a run that failed."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable
from contextlib import suppress
from types import CellType
from typing import Any

from rooftile.language.constants import attributes_of
from rooftile.runtime.operands import is_array
from rooftile.tune.reach import has_own_attributes, parts_of


def _same(old: Iterable[Any], new: Iterable[Any]) -> bool:
    return list(map(id, old)) == list(map(id, new))


class Snapshot:
    """It is shallow, as each object is in it. The elements of arrays are not."""

    def __init__(self, values: tuple[Any, ...]) -> None:
        self.values = values
        found = [part.value for part in parts_of(values) if not is_array(part.value)]
        self._items = [(x, x.copy()) for x in found if isinstance(x, list | deque | set | dict)]
        self._attributes = [(x, attributes_of(x)) for x in found if has_own_attributes(x)]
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
