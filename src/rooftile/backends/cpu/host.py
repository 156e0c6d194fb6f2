"""What the operating system says about this computer's processor."""

from __future__ import annotations

import ctypes
import math
import os
import platform
import sys
from contextlib import suppress
from functools import cache
from pathlib import Path

from rooftile.backends.cpu import openmp
from rooftile.runtime.settings import current

MAX_THREADS = 1024
TYPICAL_CACHES = (32 << 10, 512 << 10, 16 << 20)


def thread_count() -> int:
    """How many threads this thread's launches may use."""
    wanted, limit = current.threads or default_threads(), current.thread_limit
    return limit if limit and limit < wanted else wanted


@cache
def default_threads() -> int:
    return min(usable_cores(), openmp.requested_threads() or MAX_THREADS)


def usable_cores() -> int:
    if sys.platform == "linux":
        cores = len(openmp.cores_before_binding() or os.sched_getaffinity(0))
    else:
        cores = os.cpu_count() or 1
    quota = cpu_quota(Path("/sys/fs/cgroup"), _read(Path("/proc/self/cgroup")))
    return math.ceil(min(cores, quota, MAX_THREADS))


if hasattr(os, "register_at_fork"):  # a pool's worker often narrows its affinity first
    os.register_at_fork(after_in_child=default_threads.cache_clear)


def cpu_quota(root: Path, membership: str) -> float:
    """The tightest limit, in cores, on the process's control groups and on their ancestors."""
    quota = math.inf
    for line in membership.splitlines():
        _, controllers, group = line.split(":", 2)
        if controllers and "cpu" not in controllers.split(","):
            continue
        files = ("cpu.cfs_quota_us", "cpu.cfs_period_us") if controllers else ("cpu.max",)
        path = Path(group.lstrip("/"))
        for folder in (path, *path.parents):
            words = " ".join(_read(root / controllers / folder / name) for name in files).split()
            if len(words) == 2 and words[0].isdecimal():  # no limit is "max", or -1
                quota = min(quota, int(words[0]) / int(words[1]))
    return quota


@cache
def cache_bytes() -> tuple[int, ...]:
    """The sizes of the data caches, nearest first."""
    if sys.platform == "darwin":
        names = ("hw.l1dcachesize", "hw.l2cachesize", "hw.l3cachesize")
        sizes = [int.from_bytes(_sysctl(name), "little") for name in names]
    else:
        folders = sorted(Path("/sys/devices/system/cpu/cpu0/cache").glob("index*"))
        data = [folder for folder in folders if _read(folder / "type") != "Instruction"]
        sizes = [int(_read(folder / "size").removesuffix("K") or 0) << 10 for folder in data]
    return tuple(filter(None, sizes)) or TYPICAL_CACHES


@cache
def model() -> str:
    if sys.platform == "darwin":
        return _sysctl("machdep.cpu.brand_string").rstrip(b"\0").decode()
    with suppress(OSError), open("/proc/cpuinfo") as lines:
        for line in lines:
            if line.startswith("model name"):
                return line.partition(":")[2].strip()
    return platform.machine()


def _read(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""


def _sysctl(name: str) -> bytes:
    value, size = ctypes.create_string_buffer(256), ctypes.c_size_t(256)
    lookup = ctypes.CDLL(None).sysctlbyname
    failed = lookup(name.encode(), value, ctypes.byref(size), None, ctypes.c_size_t(0))
    return b"" if failed else value.raw[: size.value]
