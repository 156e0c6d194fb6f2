"""Lays a list's temporaries out in one piece of memory, which they take turns to use."""

from __future__ import annotations

import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from rooftile.errors import DeviceError
from rooftile.runtime.device import Device, DeviceView, Operand
from rooftile.runtime.lists.actions import NewArray
from rooftile.runtime.operands import to_operand
from rooftile.runtime.symbolic.arrays import ArrayKind
from rooftile.runtime.symbolic.numbers import maximum, value_of

LINE = 64  # bytes: each temporary starts on a cache line
GPU_LINE = 256


@dataclass(eq=False)
class _Place:
    lines: Any  # the most that any of its users needs
    free_after: int  # the last action that uses it so far


def offsets(temporaries: Sequence[NewArray], line: int) -> tuple[list[Any], Any]:
    """The byte offset of each, and the size of the whole. They are in the order of first use."""
    places: list[_Place] = []
    chosen = []
    for each in temporaries:
        lines = -(-math.prod(each.shape) * each.dtype.itemsize // line)
        free = [place for place in places if place.free_after < each.first_use]
        if free:
            place = min(free, key=lambda place: _misfit(value_of(place.lines), value_of(lines)))
            place.lines, place.free_after = maximum(place.lines, lines), each.last_use
        else:
            places.append(place := _Place(lines, each.last_use))
        chosen.append(place)
    starts, end = {}, 0
    for place in places:
        starts[place], end = end, end + place.lines * line
    return [starts[place] for place in chosen], end


def _misfit(has: int, needs: int) -> tuple[bool, int]:
    """The smallest place that is large enough is best, and after that the largest."""
    return has < needs, abs(has - needs)


class SpareMemory:
    """Keeps the memory of finished replays for the next. Each thread takes a piece of its own."""

    def __init__(self, most_bytes: float) -> None:
        self._most_bytes = most_bytes
        self._pieces: list[np.ndarray[Any, Any]] = []
        self._on_gpus: dict[Device, tuple[Hashable, DeviceView]] = {}

    def take(self, size: int) -> np.ndarray[Any, Any]:
        try:
            if len(piece := self._pieces.pop()) >= size:
                return piece
            del piece
        except IndexError:
            pass
        try:
            piece = np.empty(size + LINE, np.uint8)
        except (MemoryError, ValueError) as error:
            raise DeviceError(f"cpu is out of memory for {size:,} bytes of temporaries") from error
        return piece[-piece.ctypes.data % LINE :]

    def release(self) -> None:
        self._pieces.clear()

    def give(self, piece: np.ndarray[Any, Any]) -> None:
        if len(piece) <= self._most_bytes:
            self._pieces.append(piece)

    def take_on(self, device: Device, kind: ArrayKind, size: int) -> Operand:
        """A GPU may still be using a spare piece, so that serves only work that comes after."""
        order, piece = self._on_gpus.pop(device, (None, None))
        if piece and piece.shape[0] >= size and order == device._current_order():
            return piece
        del piece
        return to_operand(kind.empty((size,), np.dtype(np.uint8)), "temporaries")

    def give_on(self, piece: DeviceView) -> None:
        order = piece.device._current_order()
        if order is not None and piece.shape[0] <= self._most_bytes:
            self._on_gpus[piece.device] = order, piece
