"""How much more of the host's memory this process can take."""

from __future__ import annotations

import ctypes
import os
import re
import sys
from collections.abc import Iterator
from pathlib import Path

# A control group's limit and use, and the prefix of the lines of memory.stat that count its
# descendants too.
_VERSION_1 = ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_")
_VERSION_2 = ("memory.max", "memory.current", "")
# `ulimit -v` and `ulimit -d`, each with what it limits.
_PROCESS_LIMITS = {"Max address space": "VmSize", "Max data size": "VmData"}


def free_memory(root: Path = Path("/")) -> int:
    """The bytes left under the tightest limit: the machine's, a container's or `ulimit`'s.

    Cached files count as free, and swap does not. It reads several files, so it is not for a warm
    call. `root` holds `proc` and `sys`.
    """
    return max(0, min(_of_machine(root), *_under_groups(root), *_under_ulimit(root), sys.maxsize))


def _of_machine(root: Path) -> int:
    if (kibibytes := _field(_read(root / "proc/meminfo"), "MemAvailable")) is not None:
        return kibibytes << 10
    if sys.platform == "win32":
        status = (ctypes.c_uint64 * 8)(64)  # a MEMORYSTATUSEX, which starts with its own size
        ctypes.windll.kernel32.GlobalMemoryStatusEx(status)
        return int(status[2])
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")  # macOS: all of it


def _under_groups(root: Path) -> Iterator[int]:
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, group = line.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        limit_file, use_file, prefix = _VERSION_1 if controllers else _VERSION_2
        # A container may see its own group at the top, under a name that is not there.
        path = Path(group.lstrip("/"))
        for ancestor in (path, *path.parents):
            folder = root / "sys/fs/cgroup" / controllers / ancestor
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
