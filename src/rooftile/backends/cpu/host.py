"""This computer, as the CPU's back end uses it: whether it can, and with how many threads."""

from __future__ import annotations

import math
import os
import sys
from functools import cache

from rooftile.backends.cpu import openmp
from rooftile.errors import DeviceError
from rooftile.runtime import system
from rooftile.runtime.settings import current

MAX_THREADS = 1024
TYPICAL_CACHES = (32 << 10, 512 << 10, 16 << 20)

_PROCESSORS = {"linux": ("x86_64", "aarch64"), "darwin": ("x86_64", "arm64"), "win32": ("AMD64",)}


def is_supported() -> bool:
    return system.processor() in _PROCESSORS.get(sys.platform, ()) and sys.maxsize > 2**32


def require_support() -> None:
    if not is_supported():
        bits = sys.maxsize.bit_length() + 1
        advice = ". Python for x86-64 runs on Windows on ARM" * (system.processor() == "ARM64")
        raise DeviceError(
            "the cpu device needs a 64-bit Python, on Linux or macOS with x86-64 or ARM, or on "
            f"Windows with x86-64. This is a {bits}-bit Python on {sys.platform} with "
            f"{system.processor()}{advice}"
        )


def thread_count() -> int:
    """How many threads this thread's launches may use."""
    wanted, limit = current.threads or default_threads(), current.thread_limit
    return limit if limit and limit < wanted else wanted


@cache
def default_threads() -> int:
    return min(usable_cores(), openmp.requested_threads() or MAX_THREADS)


def usable_cores() -> int:
    cores = len(openmp.cores_before_binding()) or system.cores()
    return math.ceil(min(cores, system.quota(), MAX_THREADS))


if hasattr(os, "register_at_fork"):  # a pool's worker often narrows its affinity first
    os.register_at_fork(after_in_child=default_threads.cache_clear)


@cache
def cache_bytes() -> tuple[int, ...]:
    """The sizes of the data caches, nearest first."""
    return tuple(filter(None, system.cache_bytes())) or TYPICAL_CACHES


model = cache(system.model)
