"""Times calls that are too short for the clock, or that disturb each other, in batches."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import partial
from itertools import repeat
from typing import Any

from rooftile.bench.timing import Contender, Timings, compare

Call = Callable[[], Any]


def _repeat(call: Call, count: int) -> None:
    for _ in repeat(None, count):
        call()


def compare_batches(calls: Mapping[str, Call], count: int) -> Timings:
    """The seconds are those of one call."""
    timings = compare({name: Contender(partial(_repeat, f, count)) for name, f in calls.items()})
    return Timings({name: [t / count for t in times] for name, times in timings.rounds.items()})


def speed_row(timings: Timings, ours: str, peer: str) -> dict[str, float]:
    ratio = timings.speedup(ours, over=peer)
    return {
        "rooftile_us": 1e6 * timings.seconds(ours),
        "peer_us": 1e6 * timings.seconds(peer),
        "ratio": ratio.median,
        "least": ratio.least,
        "greatest": ratio.greatest,
    }
