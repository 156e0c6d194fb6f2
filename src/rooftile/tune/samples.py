"""The timings of one candidate."""

from __future__ import annotations

import statistics
from dataclasses import dataclass

from rooftile.errors import TuneError

PROGRESS = 0.98  # a time must be under this share of another to count as better
_WARM = 3  # from this many samples on, the first can be spared


@dataclass(frozen=True)
class Stats:
    min: float
    median: float
    mean: float
    max: float
    variance: float


class SampleSet:
    """Seconds that one candidate took, in the order that they were measured."""

    def __init__(self) -> None:
        self._samples: list[float] = []
        self._stalled = 0

    def push(self, seconds: float) -> None:
        before = self.best
        self._samples.append(float(seconds))
        # The third push drops the first sample, so `best` before and after are not comparable.
        if before is None or len(self) == _WARM or seconds < PROGRESS * before:
            self._stalled = 0
        else:
            self._stalled += 1

    def __len__(self) -> int:
        return len(self._samples)

    @property
    def reliable(self) -> list[float]:
        """The samples, without the first once there are three: it still carries warm-up cost."""
        return self._samples[1 if len(self) >= _WARM else 0 :]

    @property
    def best(self) -> float | None:
        return min(self.reliable, default=None)

    @property
    def converged(self) -> bool:
        """Whether two pushes in a row have not improved `best` by 2%."""
        return self._stalled >= 2

    def any_under(self, limit: float) -> bool:
        return self.confirmed_under(limit, 1)

    def confirmed_under(self, limit: float, required: int) -> bool:
        """Whether `required` samples are at or under `limit`. The first counts: it errs slow."""
        return sum(seconds <= limit for seconds in self._samples) >= required

    def stats(self) -> Stats:
        """Of the reliable samples."""
        if not (kept := self.reliable):
            raise TuneError("there are no samples yet: push one first")
        mean = statistics.fmean(kept)
        variance = statistics.fmean((seconds - mean) ** 2 for seconds in kept)
        return Stats(min(kept), statistics.median(kept), mean, max(kept), variance)

    def __repr__(self) -> str:
        return f"SampleSet({self._samples})"
