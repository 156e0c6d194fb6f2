"""Runs a function so that what it did can be undone, wherever its launches wrote."""

from __future__ import annotations

import sys
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from rooftile.runtime.device import Device, Operand
from rooftile.runtime.observe import Launch, observe, unobserved
from rooftile.runtime.overlap import overlap
from rooftile.tune.check.compare import Values, identical
from rooftile.tune.check.regions import ArraySpan, can_change, contains, copy_of, read
from rooftile.tune.failures import interruptible, is_fatal

# A function of a call's values: a candidate, or the reference.
Function = Callable[..., Any]

_LEAST_PAUSE_SECONDS = 0.01


@dataclass
class Run:
    """What the launches of one run did."""

    fingerprints: list[str] = field(default_factory=list)
    seconds: float = 0.0  # of the whole run, with any compiling
    # Written memory that no region covers: scratch, a fresh output, or something that lasts.
    others: list[ArraySpan] = field(default_factory=list)
    touched: set[ArraySpan] = field(default_factory=set)
    consumed: set[ArraySpan] = field(
        default_factory=set
    )  # the last launch to touch it only read it


def restore(regions: Iterable[ArraySpan]) -> None:
    # Last saved, first restored: a later copy may hold what an earlier launch wrote.
    with unobserved():
        for region in reversed(list(regions)):
            region.restore()


class Sandbox(ABC):
    def __init__(self, device: Device, *, others: bool) -> None:
        """`others`: whether launches may write lasting memory that is no region yet."""
        self.regions: list[ArraySpan] = []
        self.last = Run()
        self._device, self._watches_others = device, others
        self._named: list[
            ArraySpan
        ] = []  # host code may write these unseen, and so may other threads
        self._shared: list[
            ArraySpan
        ] = []  # those that it does write, while there are other threads

    @property
    @abstractmethod
    def values(self) -> tuple[Any, ...]:
        """The arguments to run on."""

    @abstractmethod
    def restore_all(self) -> None:
        """Make the regions and the arguments' objects as they were."""

    def release(self) -> None:
        """A traceback may keep the sandbox alive, and must not keep its copies."""
        self.regions, self._named, self._shared, self.last = [], [], [], Run()

    def call(self, function: Function, *, wait: bool = True) -> Any:
        with interruptible():
            result = function(*self.values)
            if wait:
                self._device.synchronize()
        return result

    def run(self, function: Function, *, hidden: bool = True) -> Any:
        """Call once, saving what each launch is about to write. `settle` must follow."""
        self.last, start = Run(), time.perf_counter()
        try:
            with observe(self._see, alone=hidden):
                return self.call(function, wait=hidden)
        finally:
            self.last.seconds = time.perf_counter() - start
            if not is_fatal(sys.exception()):
                self._note_host_writes()

    def _note_host_writes(self) -> None:
        seen = (*self.regions, *self.last.others)
        unseen = [n for n in self._named if not any(contains(r.operand, n.operand) for r in seen)]
        self.last.others[:0] = [region for region in unseen if region.changed()]

    def _save(self, name: str, operand: Operand) -> None:
        with unobserved():
            self.last.others.append(ArraySpan.saving(name, operand))

    def _see(self, launch: Launch, run: Callable[[], None]) -> None:
        last = self.last
        last.fingerprints.append(launch.fingerprint)
        writes = [launch.args[n] for n in launch.writes if can_change(launch.args[n])]
        for operand in writes if self._watches_others else ():
            if not any(contains(r.operand, operand) for r in (*self.regions, *last.others)):
                self._save(f"an array that {launch.name} writes", operand)
        for region in (*self.regions, *last.others):
            reads = any(overlap(launch.args[n], region.operand) for n in launch.reads)
            region.read_first |= reads and region not in last.touched
            if any(overlap(operand, region.operand) for operand in writes):
                region.written = True
                last.touched.add(region)
                last.consumed.discard(region)
            elif reads:
                last.consumed.add(region)
        run()

    def settle(self, function: Function) -> None:
        """Sort out the other memory that the last run wrote, by running again.

        While we hold the first run's scratch, the second gets new memory. So what both write
        lasts, and becomes a region. What only the first wrote is scratch, or a table that the
        function fills once and keeps: restoring that would corrupt it.
        """
        first = self.last
        if not first.others:
            return
        self.restore_all()
        named = {
            region: read(copy_of(region.operand))
            for region in first.others
            if region in self._named
        }
        written: list[Operand] = []
        fingerprints: list[str] = []

        def see(launch: Launch, run: Callable[[], None]) -> None:
            fingerprints.append(launch.fingerprint)
            written.extend(launch.args[n] for n in launch.writes)
            run()

        start = time.perf_counter()
        try:
            with observe(see, alone=True):
                self.call(function)
        except Exception as error:  # most likely where the first run failed
            if is_fatal(error):
                raise
        self._settle_named(named, time.perf_counter() - start)
        launched = (region for region in first.others if region not in named)
        self.regions += [r for r in launched if any(overlap(r.operand, w) for w in written)]
        self.last = Run([each for each in first.fingerprints if each in fingerprints])

    def _settle_named(self, between: dict[ArraySpan, Values], seconds: float) -> None:
        """Host code shows only by changing the same elements again. If not, repeats are safe."""
        alone = threading.active_count() == 1
        for region, once in between.items():
            self._named.remove(region)
            twice = read(copy_of(region.operand))
            own = ~identical(read(region.before), once) & ~identical(once, twice)
            if own.any() and not alone:  # what changes while we rest is another thread's
                time.sleep(max(2 * seconds, _LEAST_PAUSE_SECONDS))
                own &= identical(twice, read(region.operand))
            if np.any(own):
                region.own = None if alone else own
                (self.regions if alone else self._shared).append(region)
