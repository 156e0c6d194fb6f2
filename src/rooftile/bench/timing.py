"""Times contenders side by side. The machine drifts, so only ratios within a round count."""

from __future__ import annotations

import math
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any, NamedTuple

from rooftile.runtime.system import TICK_SECONDS

ROUNDS = 5
_WARM_SECONDS = 0.02
_BURST_SECONDS = 0.04
_PAUSE_SECONDS = max(0.015, 2 * TICK_SECONDS)
_MOST_PAUSES = 30


class Contender(NamedTuple):
    run: Callable[[], Any]
    within: Callable[[], AbstractContextManager[object]] = nullcontext  # entered outside the timing


class Ratio(NamedTuple):
    """How many times faster, over the rounds."""

    median: float
    least: float
    greatest: float


@dataclass(frozen=True)
class Timings:
    rounds: Mapping[str, Sequence[float]]  # each contender's best seconds in each round

    def seconds(self, name: str) -> float:
        return statistics.median(self.rounds[name])

    def speedup(self, name: str, *, over: str) -> Ratio:
        ratios = [b / a for a, b in zip(self.rounds[name], self.rounds[over], strict=True)]
        return Ratio(statistics.median(ratios), min(ratios), max(ratios))


def settle() -> None:
    """Wait until the process is idle: BLAS and OpenMP workers spin for a while after a call."""
    for _ in range(_MOST_PAUSES):
        used = time.process_time()
        time.sleep(_PAUSE_SECONDS)
        if time.process_time() - used < 0.1 * _PAUSE_SECONDS:
            return


def best_of_burst(run: Callable[[], object], seconds: float) -> float:
    """The least time of one call, among as many as fit in `seconds`, and at least one."""
    best, end = math.inf, time.perf_counter() + seconds
    while True:
        start = time.perf_counter()
        run()
        now = time.perf_counter()
        best = min(best, now - start)
        if now >= end:
            return best


def compare(contenders: Mapping[str, Contender], rounds: int = ROUNDS) -> Timings:
    """In each round each contender has a pause, a warm-up and a burst, and another goes first."""
    names = list(contenders)
    found: dict[str, list[float]] = {name: [] for name in names}
    for turn in range(rounds):
        first = turn % len(names)
        for name in names[first:] + names[:first]:
            run, within = contenders[name]
            with within():
                settle()
                best_of_burst(run, _WARM_SECONDS)
                found[name].append(best_of_burst(run, _BURST_SECONDS))
    return Timings(found)
