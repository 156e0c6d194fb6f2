"""What a program tells OpenMP about its threads, what OpenMP does to ours, and its own team."""

from __future__ import annotations

import ctypes
import os
import re
import sys
import threading
import time
from contextlib import suppress
from functools import cache
from pathlib import Path

_BINDING = ("OMP_PROC_BIND", "OMP_PLACES", "GOMP_CPU_AFFINITY", "KMP_AFFINITY")
_RUNTIME = r"(?m)/.*/lib(?:g|i|)omp[^/\n]*\.so[.\d]*$"
_LEAST_STACK_BYTES = 1 << 20  # a kernel's larger arrays are in scratch memory
_FORKED_WITHOUT_EXEC = 0x40  # among Linux's flags for a process
_SOFT_PAUSE = 1


def requested_threads() -> int | None:
    """The first number of `OMP_NUM_THREADS`. Like OpenMP, we ignore a value that is none."""
    first = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    return int(first) or None if first.isdecimal() else None


def cores_before_binding() -> set[int]:
    """The cores of all OpenMP's places if it has pinned this thread to one, and else none.

    Its runtime makes the places from the cores that the process had, and pins whoever loads it.
    """
    if sys.platform != "linux" or not any(map(os.environ.get, _BINDING)):
        return set()
    with suppress(OSError):
        for path in set(re.findall(_RUNTIME, Path("/proc/self/maps").read_text(errors="replace"))):
            places = _places(path)  # LLVM's runtime pins this thread only once it is asked
            if os.sched_getaffinity(0) in places:
                return set().union(*places)
    return set()


def _places(path: str) -> list[set[int]]:
    places = []
    with suppress(OSError, AttributeError):  # not such a runtime, or one from before OpenMP 4.5
        runtime = ctypes.CDLL(path, os.RTLD_NOLOAD)
        for place in range(runtime.omp_get_num_places()):
            cores = (ctypes.c_int * runtime.omp_get_place_num_procs(place))()
            runtime.omp_get_place_proc_ids(place, cores)
            places.append(set(cores))
    return places


@cache
def _process() -> ctypes.CDLL:
    """The C library, and whatever else is loaded for all to use, now or later."""
    return ctypes.CDLL(None)


def shared_runtime() -> ctypes.CDLL | None:
    """The runtime that torch, or another library, has loaded for the whole process."""
    needed = "GOMP_parallel", "GOMP_parallel_start", "omp_pause_resource_all"
    return _process() if all(hasattr(_process(), name) for name in needed) else None


def team_clock(runtime: ctypes.CDLL, sign_in: int) -> int | None:
    """The processor-time clock of a thread of the caller's team, if it has one that can help us.

    `sign_in` is a native function, which stores the second thread's id at its argument. The only
    way to meet a team is to run a region, and that starts one if there is none. We end such a team
    again: a child that the program forks later would wait for its threads for ever.
    """
    size = runtime.omp_get_max_threads()
    comes_whole = not runtime.omp_get_dynamic() and size <= runtime.omp_get_thread_limit()
    if size < 2 or not comes_whole or runtime.omp_get_level() or _may_have_forked():
        return None
    threads, member = os.listdir("/proc/self/task"), ctypes.c_ulong()
    try:
        runtime.GOMP_parallel(ctypes.c_void_p(sign_in), ctypes.byref(member), 0, 0)
    finally:  # also after Ctrl-C
        clock = time.pthread_getcpuclockid(member.value) if member else None
        if is_new := clock and str(~(clock >> 3)) not in threads:  # the id is in the clock's bits
            runtime.omp_pause_resource_all(_SOFT_PAUSE)
    usable = clock and not is_new and _stack_bytes(member) >= _LEAST_STACK_BYTES
    return clock if usable else None


def _may_have_forked() -> bool:
    """Whether this thread made the process by a fork, even before Rooftile was imported."""
    if threading.get_native_id() != os.getpid():
        return False
    with suppress(OSError):
        flags = int(Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()[6])
        return not flags or bool(flags & _FORKED_WITHOUT_EXEC)  # some sandboxes report no flags
    return True


def _stack_bytes(thread: ctypes.c_ulong) -> int:
    attributes, size = (ctypes.c_uint64 * 16)(), ctypes.c_size_t()
    if not _process().pthread_getattr_np(thread, attributes):
        _process().pthread_attr_getstacksize(attributes, ctypes.byref(size))
        _process().pthread_attr_destroy(attributes)
    return size.value
