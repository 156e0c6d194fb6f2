"""Rooftile as one of the libraries that threadpoolctl reports on and limits.

A limit holds only for the libraries that were registered when it began. So we register as soon as
both of us are imported, in whichever order, and never import threadpoolctl ourselves.
"""

from __future__ import annotations

import sys
from importlib.machinery import ModuleSpec
from types import ModuleType

from rooftile.runtime.settings import current


class _Count(int):
    """threadpoolctl ends a limit by setting the count that it read, which must lift ours again."""

    limit: int | None


def register(threadpoolctl: ModuleType) -> None:
    if not hasattr(threadpoolctl, "register"):  # before version 3.2
        return

    class Controller(threadpoolctl.LibController):  # type: ignore[name-defined, misc]
        user_api = internal_api = "rooftile"
        # It finds a library by its file. We have none, so we name the one that makes our threads.
        filename_prefixes = ("libc.so", "libc-2", "ld-musl", "libsystem_pthread")

        def get_num_threads(self) -> int:
            from rooftile.backends.cpu import host

            count = _Count(host.thread_count())
            count.limit = current.thread_limit
            return count

        def set_num_threads(self, count: int) -> None:
            limit = count.limit if isinstance(count, _Count) else max(int(count), 1)
            type(current).thread_limit = limit

        def get_version(self) -> None:
            return None

    threadpoolctl.register(Controller)


def spec_that_registers(asking: object) -> ModuleSpec | None:
    """threadpoolctl as finders other than `asking` find it, with `register` as its last step."""
    others = (each for each in sys.meta_path if each is not asking and hasattr(each, "find_spec"))
    spec = next(filter(None, (each.find_spec("threadpoolctl", None) for each in others)), None)
    if spec and spec.loader and hasattr(spec.loader, "exec_module"):
        execute = spec.loader.exec_module

        def execute_and_register(module: ModuleType) -> None:
            execute(module)
            if module.__name__ == "threadpoolctl":  # a loader may serve many
                register(module)

        spec.loader.exec_module = execute_and_register  # type: ignore[method-assign]
    return spec
