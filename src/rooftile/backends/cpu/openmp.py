"""What a program tells OpenMP about its threads, and what OpenMP does to ours."""

from __future__ import annotations

import ctypes
import os
import re
from contextlib import suppress
from pathlib import Path

_BINDING = ("OMP_PROC_BIND", "OMP_PLACES", "GOMP_CPU_AFFINITY", "KMP_AFFINITY")
_RUNTIME = r"(?m)/.*/lib(?:g|i|)omp[^/\n]*\.so[.\d]*$"


def requested_threads() -> int | None:
    """The first number of `OMP_NUM_THREADS`. Like OpenMP, we ignore a value that is none."""
    first = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    return int(first) or None if first.isdecimal() else None


def cores_before_binding() -> set[int]:
    """The cores of all OpenMP's places if it has pinned this thread to one, and else none.

    Its runtime makes the places from the cores that the process had, and pins whoever loads it.
    """
    if not any(map(os.environ.get, _BINDING)):
        return set()
    with suppress(OSError):  # only Linux has these
        for path in set(re.findall(_RUNTIME, Path("/proc/self/maps").read_text(errors="replace"))):
            if os.sched_getaffinity(0) in (places := _places(path)):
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
