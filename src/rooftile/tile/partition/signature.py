"""The compile-time half of a partitioning."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import Any

from rooftile.tile.partition.levels import Levels


@dataclass(frozen=True)
class Signature:
    """All that a kernel knows of a partitioning while it is compiled."""

    levels: Levels
    axes: tuple[str, ...]
    extents: tuple[int | None, ...]
    """None where the extent is dynamic."""
    overhanging: tuple[str, ...]
    """The axes along which a tile may reach past the space.

    These include an axis that falls short of the counts stated for it, even by whole tiles.
    """

    @cached_property
    def _hash(self) -> int:
        return hash((self.levels, self.axes, self.extents, self.overhanging))

    def __hash__(self) -> int:
        return self._hash

    def __reduce__(self) -> tuple[Any, ...]:
        # Leaves the cached hash behind: a string's hash differs from one process to the next.
        return Signature, (self.levels, self.axes, self.extents, self.overhanging)
