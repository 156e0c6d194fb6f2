"""Hides the tuner's own launches from a profiler, and from the tuning of an enclosing function."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from rooftile.runtime.observe import observing


@contextmanager
def unobserved() -> Iterator[None]:
    before, observing.observers = observing.observers, ()
    try:
        yield
    finally:
        observing.observers = before
