"""What a profile holds: launches, and the calls of tuned functions that made them."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from rooftile.runtime.device import Device
from rooftile.runtime.observe import unobserved
from rooftile.runtime.settings import settings
from rooftile.tune.profile.counting import LaunchSizes
from rooftile.tune.work import Work


class Roof(NamedTuple):
    """The ceilings that one call is held to, and the least time that each allows it."""

    peak_flops: float
    bandwidth: float
    compute_seconds: float
    memory_seconds: float

    @property
    def seconds(self) -> float:
        return max(self.compute_seconds, self.memory_seconds)


@dataclass(eq=False)
class TimedCall:
    """One call of a tuned function, with all of its launches, or one launch outside any."""

    function: str | None
    stated: Work | None
    threads: int | None
    device: Device | None = None
    seconds: float = 0.0
    launches: list[LaunchSizes] = field(default_factory=list)  # unless its work is stated

    @cached_property
    def work(self) -> Work | None:
        counts = [launch.work for launch in self.launches if launch.work]
        if not counts or len(counts) < len(self.launches):
            return self.stated
        flops, bytes = sum(count.flops for count in counts), sum(count.bytes for count in counts)
        return Work(flops, bytes, max(counts, key=lambda count: count.flops).dtype)

    @property
    def estimated(self) -> bool:
        return self.work is not None and not all(x.work and x.work.exact for x in self.launches)

    @cached_property
    def roof(self) -> Roof | None:
        from rooftile.tune.roofline.ceilings import Ceilings, ceilings_for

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
        return self.roof.seconds / self.seconds

    @property
    def bound(self) -> str | None:
        if self.roof is None:
            return None
        return "compute" if self.roof.compute_seconds >= self.roof.memory_seconds else "memory"


@dataclass(frozen=True)
class TimedLaunch:
    """A launch in a profile. Its properties describe the whole call that it is part of."""

    name: str
    device: str
    start: float  # seconds after the profile began
    seconds: float
    _call: TimedCall = field(repr=False)

    @property
    def function(self) -> str | None:
        """The tuned function that made this launch."""
        return self._call.function

    @property
    def work(self) -> Work | None:
        """As the tuned function states it, or else counted from the kernels' code."""
        return self._call.work

    @property
    def estimated(self) -> bool:
        """Whether `work` was counted with a guess, as for a loop whose length is data."""
        return self._call.estimated

    @property
    def share(self) -> float | None:
        """The fraction of the roofline reached, where the work is known."""
        return self._call.share

    @property
    def bound(self) -> str | None:
        """Which ceiling is the lower one for this work: "compute" or "memory"."""
        return self._call.bound
