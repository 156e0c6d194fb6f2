"""What a profile holds: launches, and the calls of tuned functions that made them."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from rooftile.runtime.device import Device
from rooftile.runtime.observe import unobserved
from rooftile.runtime.settings import settings
from rooftile.tune.work import Work


class Roof(NamedTuple):
    """The ceilings that one call is held to, and the least time that each allows it."""

    peak_flops: float
    bandwidth: float
    compute_seconds: float
    memory_seconds: float


@dataclass(eq=False)
class TimedCall:
    """One call of a tuned function. Its work is spread over all of its launches."""

    name: str
    work: Work | None
    threads: int | None
    device: Device | None = None
    seconds: float = 0.0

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
        return max(self.roof.compute_seconds, self.roof.memory_seconds) / self.seconds

    @property
    def bound(self) -> str | None:
        if self.roof is None:
            return None
        return "compute" if self.roof.compute_seconds >= self.roof.memory_seconds else "memory"


@dataclass(frozen=True)
class TimedLaunch:
    """A launch in a profile. `share` and `bound` describe the whole call that it is part of."""

    name: str
    device: str
    start: float  # seconds after the profile began
    seconds: float
    _call: TimedCall | None = field(repr=False)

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
