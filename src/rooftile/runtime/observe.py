"""Lets the tuner and the profiler see launches, and counts the work that caches should save."""

from __future__ import annotations

import threading
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

from rooftile.ir.nodes import Program
from rooftile.runtime.device import Device, Executable
from rooftile.runtime.settings import current

# "traced": kernels traced; "compiled": programs compiled, not fetched from the store;
# "measured": timed samples of candidates and probes; "recorded": launch lists.
counters: Counter[str] = Counter()


@dataclass(frozen=True)
class Launch:
    name: str
    fingerprint: str  # of the kernel's IR
    device: Device
    grid: tuple[int, ...]
    args: tuple[Any, ...]  # operands and numbers
    reads: tuple[int, ...]  # positions in `args`; an atomic both reads and writes
    writes: tuple[int, ...]
    program: Program  # as traced
    executable: Executable


# Called with a compiled launch and a function that runs it.
Observer = Callable[[Launch, Callable[[], None]], None]


class _Observing(threading.local):
    observers: tuple[Observer, ...] = ()


observing = _Observing()


@contextmanager
def _observed_by(observers: tuple[Observer, ...]) -> Iterator[None]:
    before, observing.observers = observing.observers, observers
    current.change("observed", bool(observers))
    try:
        yield
    finally:
        observing.observers = before
        current.change("observed", bool(before))


def observe(observer: Observer, *, alone: bool = False) -> AbstractContextManager[None]:
    """Pass this thread's launches through `observer`, and unless `alone` through earlier ones."""
    return _observed_by((observer,) if alone else (*observing.observers, observer))


def unobserved() -> AbstractContextManager[None]:
    """Hide the tuner's own launches from a profiler, and from the tuning of an outer function."""
    return _observed_by(())


def run_observed(launch: Launch, run: Callable[[], None]) -> None:
    for observer in observing.observers:
        run = partial(observer, launch, run)
    run()
