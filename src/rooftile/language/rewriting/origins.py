"""Whose a module is: ours, a known library's, an installed package's, or the user's."""

from __future__ import annotations

import os
import sys
from enum import Enum, auto
from functools import lru_cache
from typing import Any

_INSTALLED = tuple(f"{os.sep}{name}{os.sep}" for name in ("site-packages", "dist-packages"))
# Windows keeps the standard library's compiled modules apart.
_STANDARD = os.path.dirname(os.__file__), os.path.join(sys.base_exec_prefix, "DLLs")


class Origin(Enum):
    OURS = auto()
    LIBRARY = auto()  # the standard library, NumPy and torch, whose globals stay as they are
    INSTALLED = auto()  # too large to watch as a whole, so only the code that runs is followed
    USER = auto()


_FIXED = (Origin.OURS, Origin.LIBRARY)


@lru_cache(maxsize=4096)
def _origin(package: str) -> Origin:
    if package == "rooftile":
        return Origin.OURS
    if package in ("numpy", "torch", "ml_dtypes"):
        return Origin.LIBRARY
    module = sys.modules.get(package)
    path = getattr(module, "__file__", None)
    if package in sys.stdlib_module_names:  # a user's file may take such a name
        if path is None or path.startswith(_STANDARD):
            return Origin.LIBRARY
    path = path or next(iter(getattr(module, "__path__", ())), "")
    installed = package != "__main__" and any(folder in path for folder in _INSTALLED)
    return Origin.INSTALLED if installed else Origin.USER


@lru_cache(maxsize=4096)
def _origin_of_name(module: str) -> Origin:
    if module.startswith("rooftile.bench."):  # whose calls must cost what a user's do
        return Origin.USER
    return _origin(module.partition(".")[0])


def origin_of(module: Any) -> Origin:
    """`module` is a `__module__`, or the `__name__` in a function's globals."""
    return _origin_of_name(module) if isinstance(module, str) else Origin.USER


def in_library(module: Any) -> bool:
    """Whether a module is one whose globals stay as they are."""
    return isinstance(module, str) and _origin_of_name(module) in _FIXED
