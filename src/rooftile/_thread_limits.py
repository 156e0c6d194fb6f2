"""Rooftile as one of the libraries that threadpoolctl reports on and limits.

A limit holds only for the libraries that were registered when it began. So we register as soon as
both of us are imported, in whichever order, and are never the first to import it.
"""

from __future__ import annotations

from rooftile.runtime.settings import current


class _Count(int):
    """threadpoolctl ends a limit by setting the count that it read, which must lift ours again."""

    limit: int | None


def register() -> None:
    import threadpoolctl

    if not hasattr(threadpoolctl, "register"):  # before version 3.2
        return

    class Controller(threadpoolctl.LibController):  # type: ignore[misc]
        user_api = internal_api = "rooftile"
        # It finds a library by its file. We have none, so we name the one that makes our threads.
        filename_prefixes = ("libc.so", "libc-2", "ld-musl", "libsystem_pthread", "kernel32")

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
