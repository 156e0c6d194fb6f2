"""Windows, through kernel32. It also has the memory and the symbols that loading code takes."""

from __future__ import annotations

import ctypes
import math
import os
import struct
import sys
from collections.abc import Sequence
from ctypes import byref, c_size_t, c_uint32, c_uint64, c_void_p
from functools import cache

assert sys.platform == "win32"

import winreg  # noqa: E402

TICK_SECONDS = 1 / 64

_THIS_PROCESS = c_void_p(-1)
_COMMIT_AND_RESERVE, _RELEASE = 0x3000, 0x8000
_READ_WRITE, _READ_EXECUTE = 0x04, 0x20
_CACHE_RELATION, _INSTRUCTION_CACHE = 2, 1
_JOB_LIMITS, _JOB_RATE, _JOB_MEMORY_USE = 9, 15, 28  # what a job can be asked
_HARD_CAP, _JOB_MEMORY_IS_LIMITED = 0x5, 0x200
_FIRST_BUILD_THAT_SPANS_GROUPS = 20348  # Windows Server 2022, and then Windows 11

# Our own, since `ctypes.windll` shares the types of its functions with the whole program.
_kernel = ctypes.WinDLL("kernel32", use_last_error=True)
_kernel.VirtualAlloc.restype = c_void_p


def processor() -> str:
    """Python's own, which Windows on ARM may be emulating."""
    return "ARM64" if "(ARM64)" in sys.version else "AMD64" if "(AMD64)" in sys.version else "x86"


def model() -> str:
    first = r"HARDWARE\DESCRIPTION\System\CentralProcessor\0"
    try:
        with winreg.OpenKey(winreg.HKEY_LOCAL_MACHINE, first) as key:
            return str(winreg.QueryValueEx(key, "ProcessorNameString")[0]).strip()
    except OSError:
        return processor()


def cache_bytes() -> list[int]:
    """Those of the first core."""
    records = ctypes.create_string_buffer(32 << 10)  # a group has at most 64 cores
    size = c_uint32(len(records))
    if not _kernel.GetLogicalProcessorInformation(records, byref(size)):
        return []
    fields = struct.iter_unpack("<QI4xB3xII4x", records.raw[: size.value])
    caches = {
        level: nbytes
        for mask, relation, level, nbytes, kind in fields
        if mask & 1 and relation == _CACHE_RELATION and kind != _INSTRUCTION_CACHE
    }
    return [caches[level] for level in sorted(caches)]


def cores() -> int:
    """A mask covers one group of up to 64, and is 0 once the process has threads in several."""
    ours, whole = c_size_t(), c_size_t()
    _kernel.GetProcessAffinityMask(_THIS_PROCESS, byref(ours), byref(whole))
    spans_groups = sys.getwindowsversion().build >= _FIRST_BUILD_THAT_SPANS_GROUPS
    if not ours or (ours.value == whole.value and spans_groups):
        return os.cpu_count() or 1
    return ours.value.bit_count()


def quota() -> float:
    flags, rate = _ask_job(_JOB_RATE, "<II")  # in ten-thousandths of the whole machine
    return (os.cpu_count() or 1) * rate / 10_000 if flags & _HARD_CAP == _HARD_CAP else math.inf


def scheduled() -> dict[str, tuple[float, float]]:
    return {}


def free_memory() -> int:
    """Under the tightest limit: memory, what Windows will still promise, or a container's."""
    status = (c_uint64 * 8)(64)  # a MEMORYSTATUSEX, which starts with its own size
    _kernel.GlobalMemoryStatusEx(status)
    free: int = min(status[2], status[4])
    flags, limit = _ask_job(_JOB_LIMITS, "<16xI100xQ16x")
    if flags & _JOB_MEMORY_IS_LIMITED:
        return max(0, min(free, limit - _ask_job(_JOB_MEMORY_USE, "<Q8x")[0]))
    return free


def _ask_job(question: int, layout: str) -> tuple[int, ...]:
    """Zeros if the process is in no job, which is what a container is."""
    answer = ctypes.create_string_buffer(struct.calcsize(layout))
    _kernel.QueryInformationJobObject(None, question, answer, len(answer), None)
    return struct.unpack(layout, answer.raw)


def change_times(paths: Sequence[str]) -> list[float]:
    """A folder's listing has them all, while `os.stat` would open each file."""
    folders = {os.path.dirname(path) for path in paths}
    listed = {entry.path: entry for folder in folders for entry in os.scandir(folder)}
    return [(listed[path].stat() if path in listed else os.stat(path)).st_mtime for path in paths]


def exit_last(status: int) -> bool:
    """Python's last hook takes no argument, so it gets a few instructions that pass one."""
    if processor() != "AMD64" or not (leave := find_symbol("exit")):
        return False
    # mov ecx, status; mov rax, leave; jmp rax
    code = struct.pack("<BI2sQ2s", 0xB9, status, b"\x48\xb8", leave, b"\xff\xe0")
    try:
        ctypes.memmove(address := allocate(len(code)), code, len(code))
        make_executable(address, len(code))
    except (MemoryError, OSError):
        return False
    return not ctypes.pythonapi.Py_AtExit(c_void_p(address))


def allocate(size: int) -> int:
    """The address of new pages, which hold zeros."""
    if address := _kernel.VirtualAlloc(None, c_size_t(size), _COMMIT_AND_RESERVE, _READ_WRITE):
        return int(address)
    raise MemoryError(f"Windows has no {size:,} bytes left for a kernel's code. Free some memory")


def make_executable(address: int, size: int) -> None:
    """These pages can then be written no more."""
    place = c_void_p(address), c_size_t(size)
    if not _kernel.VirtualProtect(*place, _READ_EXECUTE, byref(c_uint32())):
        raise ctypes.WinError(ctypes.get_last_error())
    _kernel.FlushInstructionCache(_THIS_PROCESS, *place)


def release(address: int) -> None:
    _kernel.VirtualFree(c_void_p(address), c_size_t(0), _RELEASE)


@cache
def find_symbol(name: str) -> int | None:
    """A function of Python, of the C library or of Windows."""
    for library in _libraries():
        try:
            return ctypes.cast(library[name], c_void_p).value
        except AttributeError:
            continue
    return None


@cache
def _libraries() -> Sequence[ctypes.CDLL]:
    c_library, waits, lowest = map(ctypes.CDLL, ("ucrtbase", "kernelbase", "ntdll"))
    return ctypes.pythonapi, c_library, _kernel, waits, lowest
