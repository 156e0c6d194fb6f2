"""The time that is close enough to the roofline to end a search."""

from __future__ import annotations

import math
from collections.abc import Callable

from rooftile.tune.record import Roofline
from rooftile.tune.roofline.ceilings import Ceilings
from rooftile.tune.work import Work

_CLEARLY = 0.9  # of the roofline's time: faster than this is no accident of timing
_LARGE_BYTES = 1 << 21


class Bound:
    def __init__(self, work: Work, ceilings: Ceilings, threshold: float) -> None:
        self._work, self._ceilings, self._threshold = work, ceilings, threshold
        self._trusted: bool | None = None
        self._beaten = False
        self._read()
        # Checking memory's ceiling takes a working set of its own. Later, that would come on top
        # of the tuner's copies of the arguments.
        if work.bytes >= _LARGE_BYTES and self._memory > self._compute:
            self._holds()

    def _read(self) -> None:
        self._compute, self._memory = self._ceilings._terms(self._work)
        self._least = max(self._compute, self._memory)
        overhead = self._ceilings.launch_overhead() if self._least else 0.0
        self._overhead = overhead if 0 < overhead < math.inf else 0.0

    @property
    def limit(self) -> float | None:
        """None if there is no ceiling, or if it has turned out too low to end this search."""
        if not self._least or self._beaten or self._trusted is False:
            return None
        return self._least / self._threshold + self._overhead

    def is_reached(self, is_under: Callable[[float], bool]) -> bool:
        """Whether samples are under the limit, and still are once the ceiling has been checked."""

        def passes() -> bool:
            return self.limit is not None and is_under(self.limit)

        return passes() and self._holds() and passes()

    def _holds(self) -> bool:
        """Check the ceiling, once. That may lower `limit`."""
        if self._trusted is None:
            self._trusted = self._ceilings._check(self._work)
            self._read()
        return self._trusted

    def note(self, seconds: float) -> None:
        """A sample that clearly beats the ceiling raises it. Nobody knows how far is enough."""
        if 0 < seconds < _CLEARLY * self._least:
            self._beaten = True
            self._ceilings._raise(self._work, seconds)
            self._read()

    def is_far(self, seconds: float) -> bool:
        """Whether `seconds` is under half of the roofline."""
        return bool(self._least) and seconds > 2 * (self._least + self._overhead)

    def distance(self, seconds: float) -> float:
        """The most of `seconds` that tuning could save, as a share."""
        return 1 - (self._least + self._overhead) / seconds if seconds else 0.0

    def roofline(self) -> Roofline | None:
        if not self._least:
            return None
        caveat = ""
        if self._beaten:
            caveat = "a candidate beat the ceiling"
        elif self._trusted is False:
            caveat = "the ceiling was measured under load"
        return Roofline(
            flops=self._work.flops,
            bytes=self._work.bytes,
            seconds=self._least,
            bound_by="compute" if self._compute >= self._memory else "memory",
            threshold=self._threshold,
            launch_overhead=self._overhead,
            limit=self._least / self._threshold + self._overhead,
            caveat=caveat,
        )
