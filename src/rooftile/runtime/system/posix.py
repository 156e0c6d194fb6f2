"""What Linux and macOS have in common."""

from __future__ import annotations

import ctypes
import os
from collections.abc import Sequence


def processor() -> str:
    return os.uname().machine


def physical_memory() -> int:
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def change_times(paths: Sequence[str]) -> list[float]:
    return [os.stat(path).st_mtime for path in paths]


def exit_last(status: int) -> bool:
    try:
        libc = ctypes.CDLL(None)
        register = libc["__cxa_atexit"]
    except (AttributeError, OSError):
        return False
    register(libc._exit, ctypes.c_void_p(status), None)
    register(libc.fflush, None, None)  # the last to be registered is the first to run
    return True
