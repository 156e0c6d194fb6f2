"""Which offsets are elements of a strided array, and which elements they are."""

from __future__ import annotations

from functools import cached_property

import numpy as np

from rooftile.ir.numerics import Values


class ElementLayout:
    def __init__(self, shape: tuple[int, ...], strides: tuple[int, ...]) -> None:
        """The strides are in the offsets' own steps."""
        self.shape, self.strides = shape, strides
        reaches = [(extent - 1) * stride for extent, stride in zip(shape, strides, strict=True)]
        self.least = 0 if 0 in shape else sum(min(reach, 0) for reach in reaches)
        self.span = 0 if 0 in shape else sum(map(abs, reaches)) + 1
        # The axes that move the offset, as (distance, extent, axis), the widest steps first.
        moving = [axis for axis, reach in enumerate(reaches) if reach and self.span]
        self.axes = sorted([(abs(strides[a]), shape[a], a) for a in moving], reverse=True)
        self.gapless, self.nested, inner = True, True, 1
        for distance, extent, _ in reversed(self.axes):
            self.gapless &= distance <= inner
            self.nested &= distance >= inner
            inner += distance * (extent - 1)

    def outside(self, places: Values) -> Values:
        """Which places, each an offset less `least`, are no element's."""
        beyond = places.view(np.uint64) >= self.span
        if self.gapless:
            return beyond
        if not self.nested:
            return np.asarray(self._places[np.searchsorted(self._places[:-1], places)] != places)
        for distance, extent, _ in self.axes:
            steps, places = np.divmod(places, distance)
            beyond |= steps >= extent
        return np.asarray(beyond | (places != 0))

    @cached_property
    def _places(self) -> Values:
        """Every element's place, in order. Axes that interleave allow no quicker test."""
        places = np.zeros(1, np.int64)
        for distance, extent, _ in self.axes:
            places = np.unique(places[:, None] + distance * np.arange(extent))
        return places

    def index(self, place: int) -> tuple[int, ...]:
        """The index of an element at this place, which must have one."""
        index = [0] * len(self.shape)
        for axis, steps in self._search(place, 0) or []:
            index[axis] = steps if self.strides[axis] > 0 else self.shape[axis] - 1 - steps
        return tuple(index)

    def _search(self, place: int, depth: int) -> list[tuple[int, int]] | None:
        if depth == len(self.axes):
            return None if place else []
        distance, extent, axis = self.axes[depth]
        for steps in range(min(place // distance, extent - 1), -1, -1):
            if (rest := self._search(place - steps * distance, depth + 1)) is not None:
                return [(axis, steps), *rest]
        return None
