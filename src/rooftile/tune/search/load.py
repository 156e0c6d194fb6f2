"""Tells whether other work is taking the processor, which makes timings unfit to keep."""

from __future__ import annotations

import hashlib
import os
import threading
import time
from contextlib import suppress
from functools import lru_cache

from rooftile.runtime import registry
from rooftile.runtime.system import TICK_SECONDS, scheduled

_LEAST_WAIT_SECONDS = 0.02  # less is no more than an interruption
_LOADED = 0.6  # seconds spent waiting for a core, for each second on one
_DOUBTFUL = 0.05  # compiling takes one core, and hardly waits while others are taken
_PROBE_SECONDS = max(0.03, 8 * TICK_SECONDS)
_SLOW_TUNING_SECONDS = 0.25


class LoadMeter:
    """Measures from its making."""

    def __init__(self, *, began_quiet: bool) -> None:
        """If so, only a probe is believed, as more threads than cores make each other wait."""
        self._began_quiet = began_quiet
        self._start, self._before = time.monotonic(), scheduled()

    def was_loaded(self) -> bool:
        if not self._before:
            return time.monotonic() - self._start > _SLOW_TUNING_SECONDS and not is_quiet()
        ran = waited = 0.0
        for thread, (running, waiting) in scheduled().items():
            before = self._before.get(thread, (0.0, 0.0))
            ran, waited = ran + running - before[0], waited + waiting - before[1]
        if waited < max(_DOUBTFUL * ran, _LEAST_WAIT_SECONDS):
            return False
        return (waited > _LOADED * ran and not self._began_quiet) or not is_quiet()


def is_quiet() -> bool:
    """Whether a launch would have its cores to itself now. One answer serves for a second."""
    cores = min(registry.device("cpu").properties.cores, os.cpu_count() or 1)
    return _gets_cores(cores, int(time.monotonic()))


@lru_cache(maxsize=1)
def _gets_cores(cores: int, second: int) -> bool:
    block, shares = bytes(1 << 18), list[float]()
    start = time.perf_counter()

    def spin() -> None:
        begun, used = time.perf_counter(), time.thread_time()
        while True:
            hashlib.sha256(block)  # which needs no GIL
            if (now := time.perf_counter()) > start + _PROBE_SECONDS:
                break
        shares.append((time.thread_time() - used) / (now - begun))

    threads = [threading.Thread(target=spin) for _ in range(cores)]
    with suppress(RuntimeError):  # no thread can be started
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
    return sum(shares) > 0.7 * cores
