"""How much an untuned key has been used, and when that pays for a slice of tuning."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

from rooftile.tune.record import show_seconds

_MOST_SHARE = 0.08  # of a key's time. The rest of the tenth is for slices that overrun
_LIKELY_GAIN = 0.2  # of the distance to the roofline: what a tuning can be expected to close
# What must be in hand before a slice starts: enough to compile, and to check and time two configs.
_COMPILE_SECONDS = 0.25
_SLICE_CALLS = 20


@dataclass(frozen=True)
class Usage:
    """Over all processes."""

    calls: int = 0
    seconds: float = 0.0  # the least that a call was seen to take, or 0 if none was timed
    tuning: float = 0.0  # the seconds of all probes and slices
    last_slice: float = 0.0
    distance: float = 1.0  # the part of a call's time that is above the roofline. 0: near enough

    def timed(self, seconds: float) -> Usage:
        return replace(self, seconds=min(filter(None, (self.seconds, seconds)), default=0.0))

    def after(self, calls: int, seconds: float) -> Usage:
        return replace(self.timed(seconds), calls=self.calls + calls)

    def charged(self, seconds: float) -> Usage:
        return replace(self, tuning=self.tuning + seconds, last_slice=seconds)

    @property
    def earnings(self) -> float:
        """The seconds of tuning that each call pays for."""
        return self.seconds * min(_MOST_SHARE, _LIKELY_GAIN * self.distance)

    def spent(self) -> Usage:
        """With nothing in hand."""
        return replace(self, tuning=max(self.tuning, self.calls * self.earnings))

    def price(self, overhead: float) -> float:
        """Of the next slice. `overhead` is what a turn costs besides."""
        return max(_COMPILE_SECONDS + _SLICE_CALLS * self.seconds + overhead, self.last_slice)

    def calls_until_slice(self, overhead: float) -> float:
        owed = self.tuning + self.price(overhead)
        return owed / self.earnings - self.calls if self.earnings else math.inf

    def why_untuned(self) -> str:
        if not self.distance:
            return "it was already near the roofline"
        calls = f"{self.calls:,} call{'s' * (self.calls != 1)}"
        spent = f"{calls} took about {show_seconds(self.calls * self.seconds)}"
        return f"its {spent}, too little to pay for {'more ' * bool(self.tuning)}tuning"
