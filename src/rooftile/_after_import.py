"""Adds a last step to someone else's import of a module."""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


def find_spec(
    asking: Any, name: str, path: Sequence[str] | None, step: Callable[[], None]
) -> ModuleSpec | None:
    """The module as the finders after `asking` find it, with a loader that also takes `step`."""
    for finder in sys.meta_path[sys.meta_path.index(asking) + 1 :]:
        if hasattr(finder, "find_spec") and (spec := finder.find_spec(name, path)):
            loader: Any = _Loader(spec.loader, step)
            spec.loader = spec.loader and loader
            return spec
    return None


class _Loader:
    def __init__(self, loader: Any, step: Callable[[], None]) -> None:
        self._loader, self._step = loader, step

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: ModuleType) -> None:
        assert module.__spec__
        module.__loader__ = module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        self._step()
