"""Lets a package load each of its parts when one of the part's names is first asked for."""

from __future__ import annotations

import time
from collections.abc import Callable, Mapping
from importlib import import_module
from types import ModuleType

IMPORTED_AT = time.time()  # a source file that is newer may not be what this process runs


def import_part(name: str) -> ModuleType:
    """Its packages come first, so threads take the locks of their imports in one order.

    Before 3.15, Python locks a module and then waits for its package. That is a deadlock if another
    thread is loading the package, and the package imports the module.
    """
    if package := name.rpartition(".")[0]:
        import_part(package)
    return import_module(name)


def loader(
    namespace: dict[str, object], parts: Mapping[str, str], packages: str = ""
) -> tuple[Callable[[str], object], Callable[[], list[str]]]:
    """The `__getattr__` and `__dir__` of the package whose globals are `namespace`.

    `parts` maps each module within it to its names, with spaces between. `packages` are those that
    are attributes themselves. Call this where type checkers don't look, or they would pass any
    misspelt name, and give them plain imports instead.
    """
    package = namespace["__name__"]
    homes = {name: part for part, names in parts.items() for name in names.split()}

    def find(name: str) -> object:
        if name not in homes and name not in packages.split():
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        from rooftile._collector import paused

        with paused(lasting=True):
            module = import_part(f"{package}.{homes.get(name, name)}")
        if name not in homes:
            return module
        # All at once, so that the package does not change while a kernel is being traced.
        namespace.update({each: getattr(module, each) for each in parts[homes[name]].split()})
        return namespace[name]

    return find, lambda: namespace["__all__"]  # type: ignore[return-value]
