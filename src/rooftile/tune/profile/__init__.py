"""`with profile() as p:` times each launch, and holds it against the roofline."""

from __future__ import annotations

import os
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rooftile.runtime.observe import Launch, observe, observing
from rooftile.runtime.settings import current
from rooftile.tune.profile.counting import LaunchSizes
from rooftile.tune.profile.timed import TimedCall, TimedLaunch
from rooftile.tune.work import Work


class _OpenCalls(threading.local):
    calls: tuple[TimedCall, ...] = ()


_open = _OpenCalls()


@contextmanager
def call(name: str, work: Work | None) -> Iterator[None]:
    """Mark the launches within as one call of a tuned function, which does `work`."""
    outer = _open.calls
    _open.calls = (*outer, TimedCall(name, work, current.threads))
    try:
        yield
    finally:
        _open.calls = outer


class Profile:
    """The launches of a `with profile()` block. Printing it gives a table."""

    def __init__(self) -> None:
        self.launches: list[TimedLaunch] = []
        self._began = time.perf_counter()
        self._sizes: dict[LaunchSizes, LaunchSizes] = {}

    def _observe(self, launch: Launch, run: Callable[[], None]) -> None:
        start = time.perf_counter() - self._began
        seconds = launch.device._time(run)
        sizes = LaunchSizes.of(launch)
        sizes = self._sizes.setdefault(sizes, sizes)  # so that like launches are counted once
        own = TimedCall(None, None, current.threads)
        # Where profiles nest, each sees the launch, and it must count once towards a call.
        first = next(o for o in observing.observers if _is_profile(o)) == self._observe
        for enclosing in (own, *_open.calls * first):
            enclosing.device = launch.device
            enclosing.seconds += seconds
            enclosing.launches += [sizes] * (enclosing.stated is None)
        known = [c for c in _open.calls if c.stated is not None] or _open.calls or [own]
        timed = TimedLaunch(launch.name, launch.device.name, start, seconds, known[-1])
        self.launches.append(timed)

    def __repr__(self) -> str:
        from rooftile.tune.profile.report import text_table

        return text_table(self.launches)

    def _repr_html_(self) -> str:
        from rooftile.tune.profile.report import html_table

        return html_table(self.launches)

    def save_trace(self, path: str | os.PathLike[str]) -> None:
        """Write a Chrome trace, which Perfetto and chrome://tracing open."""
        from rooftile.tune.profile.report import chrome_trace, saving

        trace = chrome_trace(self.launches)
        with saving(path), open(path, "w", encoding="utf-8") as file:
            file.write(trace)

    def save_plot(self, path: str | os.PathLike[str]) -> None:
        """Draw the calls of known work under the roofline, in the format of the path's suffix."""
        from rooftile.tune.profile.plot import roofline_figure
        from rooftile.tune.profile.report import saving, summarize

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
