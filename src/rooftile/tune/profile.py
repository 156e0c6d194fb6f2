"""`with profile() as p:` times each launch, and holds tuned functions against the roofline."""

from __future__ import annotations

import math
import os
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple

from rooftile.runtime.observe import Launch, observe, observing
from rooftile.runtime.settings import current, settings
from rooftile.tune.launches import unobserved

if TYPE_CHECKING:
    from rooftile.runtime.device import Device
    from rooftile.tune.work import Work


class Roof(NamedTuple):
    """The ceilings that one call is held to, and the least time that each allows it."""

    peak_flops: float
    bandwidth: float
    compute_seconds: float
    memory_seconds: float


@dataclass(eq=False)
class Call:
    """One call of a tuned function. Its work is spread over all of its launches."""

    name: str
    work: Work | None
    threads: int | None
    device: Device | None = None
    seconds: float = 0.0

    @cached_property
    def roof(self) -> Roof | None:
        from rooftile.tune.ceilings import Ceilings, ceilings_for

        if self.work is None or self.device is None:
            return None
        work = self.work
        # Ceilings depend on the thread count, and their probes are no part of any profile.
        threads = {"threads": self.threads} if self.threads else {}
        with settings(**threads), unobserved():
            ceilings = ceilings_for(self.device)
            peak = ceilings.peak_flops(work.dtype) if work.flops else math.inf
            bandwidth = ceilings.bandwidth(work.bytes) if work.bytes else math.inf
        # Both terms, though a search skips the bandwidth of work that is surely compute-bound.
        compute, memory = Ceilings(flops=peak, bandwidth=bandwidth)._terms(work)
        return Roof(peak, bandwidth, compute, memory) if compute or memory else None

    @property
    def share(self) -> float | None:
        if self.roof is None or self.seconds <= 0:
            return None
        return max(self.roof.compute_seconds, self.roof.memory_seconds) / self.seconds

    @property
    def bound(self) -> str | None:
        if self.roof is None:
            return None
        return "compute" if self.roof.compute_seconds >= self.roof.memory_seconds else "memory"


class _OpenCalls(threading.local):
    calls: tuple[Call, ...] = ()


_open = _OpenCalls()


@contextmanager
def call(name: str, work: Work | None) -> Iterator[None]:
    """Mark the launches within as one call of a tuned function, which does `work`."""
    outer = _open.calls
    _open.calls = (*outer, Call(name, work, current.threads))
    try:
        yield
    finally:
        _open.calls = outer


@dataclass(frozen=True)
class TimedLaunch:
    """A launch in a profile. `share` and `bound` describe the whole call that it is part of."""

    name: str
    device: str
    start: float  # seconds after the profile began
    seconds: float
    _call: Call | None = field(repr=False)

    @property
    def function(self) -> str | None:
        """The tuned function that made this launch."""
        return self._call.name if self._call else None

    @property
    def share(self) -> float | None:
        """The fraction of the roofline reached, where the work is known."""
        return self._call.share if self._call else None

    @property
    def bound(self) -> str | None:
        """Which ceiling is the lower one for this work: "compute" or "memory"."""
        return self._call.bound if self._call else None


class Profile:
    """The launches of a `with profile()` block. Printing it gives a table."""

    def __init__(self) -> None:
        self.launches: list[TimedLaunch] = []
        self._began = time.perf_counter()

    def _observe(self, launch: Launch, run: Callable[[], None]) -> None:
        start = time.perf_counter() - self._began
        seconds = launch.device._time(run)
        # Where profiles nest, each sees the launch, and it must count once towards a call.
        if next(o for o in observing.observers if _is_profile(o)) == self._observe:
            for enclosing in _open.calls:
                enclosing.device = launch.device
                enclosing.seconds += seconds
        known = [c for c in _open.calls if c.work is not None] or _open.calls
        timed = TimedLaunch(
            launch.name, launch.device.name, start, seconds, known[-1] if known else None
        )
        self.launches.append(timed)

    def __repr__(self) -> str:
        from rooftile.tune.profile_report import text_table

        return text_table(self.launches)

    def _repr_html_(self) -> str:
        from rooftile.tune.profile_report import html_table

        return html_table(self.launches)

    def save_trace(self, path: str | os.PathLike[str]) -> None:
        """Write a Chrome trace, which Perfetto and chrome://tracing open."""
        from rooftile.tune.profile_report import chrome_trace, saving

        trace = chrome_trace(self.launches)
        with saving(path), open(path, "w", encoding="utf-8") as file:
            file.write(trace)

    def save_plot(self, path: str | os.PathLike[str]) -> None:
        """Draw the calls of known work under the roofline, in the format of the path's suffix."""
        from rooftile.tune.plot import roofline_figure
        from rooftile.tune.profile_report import saving, summarize

        figure = roofline_figure(summarize(self.launches))
        with saving(path):
            figure.savefig(path, dpi=150)


def _is_profile(observer: object) -> bool:
    return isinstance(getattr(observer, "__self__", None), Profile)


@contextmanager
def profile() -> Iterator[Profile]:
    """Time this thread's launches. Each is waited for, so none overlaps another."""
    recorded = Profile()
    with observe(recorded._observe):
        yield recorded
