"""Pickles a kernel as the pickler at hand would pickle a function of the same name.

`pickle` sends a function's name. cloudpickle sends its code, unless the receiver can import it. A
class cannot ask which of them is at work, so a kernel holds two real functions that are named after
it, and lets the pickler treat those as it likes: a marker, and a parcel with the kernel's state.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any


def _lookup(module: str, qualname: str) -> Any:
    found: Any = sys.modules.get(module)
    for name in qualname.split("."):
        found = getattr(found, name, None)
    return found


def _named_after(owner: Any, attribute: str) -> Callable[[], None]:
    def carrier() -> None: ...

    carrier.__module__, carrier.__qualname__ = owner.__module__, f"{owner.__qualname__}.{attribute}"
    return carrier


def equip(owner: Any, state: tuple[Any, ...]) -> None:
    """`owner._define(*state)` must make a blank object a copy of it."""
    owner._marker = _named_after(owner, "_marker")
    owner._parcel = _named_after(owner, "_parcel")
    owner._parcel.state = state


def reduce(owner: Any, protocol: int) -> str | tuple[Any, ...]:
    if _lookup(owner.__module__, owner.__qualname__) is not owner:
        return object.__new__, (type(owner),), owner._parcel.state, None, None, _fill
    if protocol < 4:  # these find a dotted name through its owner, which is being pickled
        return str(owner.__qualname__)
    return _found_or_blank, (type(owner), owner._marker), owner._parcel, None, None, _unpack


def _found_or_blank(cls: type, marker: Any) -> Any:
    found = _lookup(marker.__module__, marker.__qualname__.rpartition(".")[0])
    return found if getattr(found, "_marker", None) is marker else object.__new__(cls)


def _fill(blank: Any, state: tuple[Any, ...]) -> None:
    blank._define(*state)


def _unpack(owner: Any, parcel: Any) -> None:
    if not vars(owner):
        owner._define(*parcel.state)
