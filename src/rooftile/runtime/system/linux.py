"""Linux tells most things in files. A function's `root` is the folder of `proc` and `sys`."""

from __future__ import annotations

import math
import os
import re
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from rooftile.runtime.system.posix import change_times as change_times
from rooftile.runtime.system.posix import exit_last as exit_last
from rooftile.runtime.system.posix import physical_memory
from rooftile.runtime.system.posix import processor as processor

TICK_SECONDS = 0.0

# A control group's limit and use, and the prefix of the lines of memory.stat that count its
# descendants too.
_VERSION_1 = ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_")
_VERSION_2 = ("memory.max", "memory.current", "")
# `ulimit -v` and `ulimit -d`, each with what it limits.
_PROCESS_LIMITS = {"Max address space": "VmSize", "Max data size": "VmData"}


def model() -> str:
    with suppress(OSError), open("/proc/cpuinfo") as lines:
        for line in lines:
            if line.startswith("model name"):
                return line.partition(":")[2].strip()
    return processor()


def cache_bytes() -> list[int]:
    folders = sorted(Path("/sys/devices/system/cpu/cpu0/cache").glob("index*"))
    data = [folder for folder in folders if _read(folder / "type") != "Instruction"]
    return [int(_read(folder / "size").removesuffix("K") or 0) << 10 for folder in data]


def cores() -> int:
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1


def quota(root: Path = Path("/")) -> float:
    tightest = math.inf
    for folder, is_version_1 in _control_groups(root, "cpu"):
        files = ("cpu.cfs_quota_us", "cpu.cfs_period_us") if is_version_1 else ("cpu.max",)
        words = " ".join(_read(folder / name) for name in files).split()
        if len(words) == 2 and words[0].isdecimal():  # no limit is "max", or -1
            tightest = min(tightest, int(words[0]) / int(words[1]))
    return tightest


def scheduled() -> dict[str, tuple[float, float]]:
    times = {}
    for file in Path("/proc/self/task").glob("*/schedstat"):
        with suppress(FileNotFoundError, ProcessLookupError, PermissionError, ValueError):
            ran, waited, _ = map(int, file.read_bytes().split())
            times[file.parent.name] = ran / 1e9, waited / 1e9
    return times


def free_memory(root: Path = Path("/")) -> int:
    """Under the tightest limit: the machine's, a container's or `ulimit`'s.

    Cached files count as free, and swap does not.
    """
    kibibytes = _field(_read(root / "proc/meminfo"), "MemAvailable")
    of_machine = physical_memory() if kibibytes is None else kibibytes << 10
    return max(0, min(of_machine, *_under_groups(root), *_under_ulimit(root), sys.maxsize))


def _control_groups(root: Path, controller: str) -> Iterator[tuple[Path, bool]]:
    """The folders of the process's groups and their ancestors, and whether each is of version 1."""
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, group = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            # A container may see its own group at the top, under a name that is not there.
            path = Path(group.lstrip("/"))
            for ancestor in (path, *path.parents):
                yield root / "sys/fs/cgroup" / controllers / ancestor, bool(controllers)


def _under_groups(root: Path) -> Iterator[int]:
    for folder, is_version_1 in _control_groups(root, "memory"):
        limit_file, use_file, prefix = _VERSION_1 if is_version_1 else _VERSION_2
        if (limit := _read(folder / limit_file)).isdecimal():  # no limit is "max"
            stat = _read(folder / "memory.stat")
            files = (_field(stat, f"{prefix}{age}_file") for age in ("active", "inactive"))
            used = int(_read(folder / use_file) or 0) - sum(filter(None, files))
            yield int(limit) - max(used, 0)


def _under_ulimit(root: Path) -> Iterator[int]:
    limits = _read(root / "proc/self/limits")
    for name, use in _PROCESS_LIMITS.items():
        if (limit := _field(limits, name)) is not None:
            yield limit - ((_field(_read(root / "proc/self/status"), use) or 0) << 10)


def _field(text: str, name: str) -> int | None:
    """The first number on the line that starts with `name`."""
    found = re.search(rf"^{name}:?\s+(\d+)", text, re.MULTILINE)
    return int(found[1]) if found else None


def _read(path: Path) -> str:
    try:
        return path.read_text(errors="replace").strip()
    except OSError:
        return ""
