"""How hard the tuner looks."""

from __future__ import annotations

from enum import Enum


class Effort(Enum):
    """The values of the `tune_effort` setting that measure, from the least to the most."""

    MINIMAL = "minimal"
    BALANCED = "balanced"
    EXTENSIVE = "extensive"
    FULL = "full"

    @property
    def threshold(self) -> float | None:
        """The fraction of the roofline that ends the search. None: nothing ends it early."""
        return {"minimal": 0.6, "balanced": 0.8, "extensive": 0.95, "full": None}[self.value]

    def _covers(self, other: Effort) -> bool:
        order = list(Effort)
        return order.index(self) >= order.index(other)

    def _bucket(self, size: int) -> int:
        """`size` rounded up: to a power of two, to a quarter of the way to one, or not at all."""
        if self is Effort.FULL or size <= 1:
            return size
        power = 1 << (size - 1).bit_length()
        step = max(power // 8, 1) if self is Effort.EXTENSIVE else power
        return -(-size // step) * step
