"""Tells whoever listens how a tuning is going. With no listener, a terminal gets a status line."""

from __future__ import annotations

import shutil
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from rooftile.tune.record import show_seconds

_QUIET_SECONDS = 1.0
_CLEAR_LINE = "\r\x1b[K"


@dataclass(frozen=True)
class Event:
    """A candidate has been sampled, or rejected."""

    function: str
    config: str
    fate: str  # "measured", "wrong", "failed" or "invalid"
    seconds: float | None  # this candidate's best
    lead: float | None  # the leader's best
    share: float | None  # of the roofline, for the leader
    tried: int
    total: int


Listener = Callable[[Event], None]


class _Listening(threading.local):
    listener: Listener | None = None


_listening = _Listening()


@contextmanager
def listen(listener: Listener) -> Iterator[None]:
    """Send this thread's events to `listener`, in place of the status line."""
    before, _listening.listener = _listening.listener, listener
    try:
        yield
    finally:
        _listening.listener = before


@contextmanager
def reporting() -> Iterator[Listener]:
    """Where the events of one tuning go."""
    if _listening.listener:
        yield _listening.listener
        return
    start, shown = time.monotonic(), False

    def show(event: Event) -> None:
        nonlocal shown
        if time.monotonic() - start < _QUIET_SECONDS or not (sys.stderr and sys.stderr.isatty()):
            return
        line = f"rooftile: tuning {event.function}, {event.tried} of {event.total} candidates"
        if event.lead is not None:
            line += f", best {show_seconds(event.lead)}"
        if event.share is not None:
            line += f" ({event.share:.0%} of the roofline)"
        shown = True
        line = line[: shutil.get_terminal_size().columns - 1]  # a wrapped line cannot be cleared
        print(_CLEAR_LINE + line, end="", file=sys.stderr, flush=True)

    try:
        yield show
    finally:
        if shown:
            print(_CLEAR_LINE, end="", file=sys.stderr, flush=True)
