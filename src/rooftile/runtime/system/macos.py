"""macOS tells most things through `sysctl`."""

from __future__ import annotations

import ctypes
import math
import os

from rooftile.runtime.system.posix import change_times as change_times
from rooftile.runtime.system.posix import exit_last as exit_last
from rooftile.runtime.system.posix import physical_memory
from rooftile.runtime.system.posix import processor as processor

TICK_SECONDS = 0.0


def model() -> str:
    return _text("machdep.cpu.brand_string") or processor()


def cache_bytes() -> list[int]:
    """Of the fastest cores. On Apple's, a cluster shares the second cache, and there is no third.

    A kernel's blocks are sized for a second cache of its own, so it is given a core's share.
    """
    fastest = "hw.perflevel0" if _number("hw.nperflevels") else "hw"
    first, second, third = (_number(f"{fastest}.{name}cachesize") for name in ("l1d", "l2", "l3"))
    sharers = _number(f"{fastest}.cpusperl2")
    return [first, second // sharers, second] if sharers and not third else [first, second, third]


def cores() -> int:
    """Not the efficiency cores: a launch would wait for the tasks that they took."""
    levels = [f"hw.perflevel{level}" for level in range(_number("hw.nperflevels"))]
    fast = [level for level in levels if _text(f"{level}.name") != "Efficiency"]
    return sum(_number(f"{level}.logicalcpu") for level in fast) or os.cpu_count() or 1


def quota() -> float:
    return math.inf


def scheduled() -> dict[str, tuple[float, float]]:
    return {}


def free_memory() -> int:
    """All of it: macOS compresses and swaps to make room, and keeps little free."""
    return physical_memory()


def _number(name: str) -> int:
    return int.from_bytes(_sysctl(name), "little")


def _text(name: str) -> str:
    return _sysctl(name).rstrip(b"\0").decode(errors="replace")


def _sysctl(name: str) -> bytes:
    """Empty if there is no such name."""
    value, size = ctypes.create_string_buffer(256), ctypes.c_size_t(256)
    lookup = ctypes.CDLL(None).sysctlbyname
    failed = lookup(name.encode(), value, ctypes.byref(size), None, ctypes.c_size_t(0))
    return b"" if failed else value.raw[: size.value]
