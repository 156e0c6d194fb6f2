"""Asks for memory before work that must not run out of it.

LLVM ends the process when an allocation fails. So may CPython, once even small ones fail.
"""

from __future__ import annotations

import mmap


def require(size: int, purpose: str, *, read_only: bool = False) -> None:
    """A mapping that is never touched costs nothing, and meets the same limits as `malloc`."""
    try:
        mmap.mmap(-1, size, access=mmap.ACCESS_READ if read_only else mmap.ACCESS_COPY).close()
    except OSError:
        raise MemoryError(
            f"{purpose} needs {size >> 20} MiB of memory, which the process cannot get. "
            "Free some, or raise the process's limit"
        ) from None
