"""Tells which of a tape's arrays share memory, and keeps none of them alive."""

from __future__ import annotations

import math
import weakref
from bisect import bisect_right
from collections.abc import Callable
from functools import lru_cache
from operator import attrgetter
from typing import Any

import numpy as np

from rooftile.runtime.addresses import address_of, array_at
from rooftile.runtime.device import Device, Operand
from rooftile.runtime.operands import device_of
from rooftile.runtime.overlap import overlap, overlaps_itself
from rooftile.runtime.symbolic.arrays import span_of

Ints = tuple[int, ...]
Layout = tuple[Ints, Ints, np.dtype[Any]]  # a shape, strides and a dtype
Life = Callable[[], object]  # gives what holds the memory, and None once that has gone

_low = attrgetter("low")


class Stretch:
    """A run of bytes that regions cover without a break. One array will hold their gradients."""

    __slots__ = ("device", "high", "low", "regions")

    def __init__(self, first: ArrayRegion, device: Device) -> None:
        self.low, self.high, self.regions, self.device = first.low, first.high, [first], device


class ArrayRegion:
    """The elements of one view, for as long as their memory lasts."""

    __slots__ = (
        *("address", "allocated", "dtype", "high", "is_dense", "life", "low", "nbytes"),
        *("name", "neighbours", "shape", "stretch", "strides"),
    )
    stretch: Stretch

    def __init__(self, view: Operand, address: int, name: tuple[str, str]) -> None:
        self.name = name  # of its first argument, and of that one's kernel
        self.shape, self.strides, self.dtype = view.shape, view.strides, view.dtype
        low, high, self.nbytes, self.is_dense = _extent(self.shape, self.strides, self.dtype)
        self.address, self.low, self.high = address, address + low, address + high
        self.life, self.allocated = _allocation(view)
        self.neighbours: list[ArrayRegion] = []  # those that share a byte with it

    def __str__(self) -> str:
        return " of ".join(filter(None, self.name))

    def covers(self, other: ArrayRegion) -> bool:
        return other is self or (
            self.is_dense and self.low <= other.low and other.high <= self.high
        )

    def on_host(self) -> np.ndarray[Any, Any] | None:
        """A view that keeps the memory alive, unless it has gone."""
        if (owner := self.life()) is None:
            return None
        return array_at(self.address, _Holder(owner, self.dtype), self.shape, self.strides, False)  # type: ignore[arg-type]


class _Holder:
    def __init__(self, owner: object, dtype: np.dtype[Any]) -> None:
        self.owner, self.dtype = owner, dtype


@lru_cache(maxsize=1024)
def _extent(shape: Ints, strides: Ints, dtype: np.dtype[Any]) -> tuple[int, int, int, bool]:
    """The span, the bytes of the elements, and whether they fill the span."""
    if 0 in shape:
        return 0, 0, 0, True
    (low, high), size = span_of(shape, strides, dtype.itemsize), math.prod(shape) * dtype.itemsize
    return (
        low,
        high,
        size,
        size == high - low and not overlaps_itself(_ghost(shape, strides, dtype)),
    )


def _ghost(shape: Ints, strides: Ints, dtype: np.dtype[Any], offset: int = 0) -> Operand:
    return array_at((1 << 62) + offset, np.empty(0, dtype), shape, strides, False)


@lru_cache(maxsize=1 << 14)
def _layouts_meet(first: Layout, second: Layout, distance: int) -> bool:
    return overlap(_ghost(*first), _ghost(*second, distance))


def _meet(a: ArrayRegion, b: ArrayRegion) -> bool:
    if a.high <= b.low or b.high <= a.low:
        return False
    layouts = (a.shape, a.strides, a.dtype), (b.shape, b.strides, b.dtype)
    return (a.is_dense and b.is_dense) or _layouts_meet(*layouts, b.address - a.address)


def _allocation(view: Operand) -> tuple[Life, int]:
    """What the view is a part of, and its bytes. Memory whose end we can't see is kept alive."""
    if not isinstance(view, np.ndarray):
        memory = view.memory
        return memory.life or (lambda: memory), view.nbytes
    root: Any = view
    while isinstance(root, np.ndarray) and root.base is not None:
        root = getattr(root.base, "owner", root.base)  # through an `array_at` or a tensor's view
    if isinstance(root, np.ndarray) and root.flags.owndata:
        return weakref.ref(root), root.nbytes
    if type(root).__module__ == "torch.storage" and root.resizable():  # its own, and may move
        storage, address = weakref.ref(root), root.data_ptr()

        def life() -> object:
            return (
                found if (found := storage()) is not None and found.data_ptr() == address else None
            )

        return life, root.nbytes()
    return lambda: view, view.nbytes


class RegionMap:
    def __init__(self) -> None:
        self._regions: dict[tuple[int, Ints, Ints, np.dtype[Any]], ArrayRegion] = {}
        self._stretches: list[Stretch] = []  # by address

    def of(self, view: Operand, name: str = "an array", kernel: str = "") -> ArrayRegion:
        if isinstance(view, np.ndarray):
            address = address_of(view)
        else:  # each device has addresses of its own, and memory with none gets a made-up one
            start = getattr(view.memory, "address", 0) or id(view.memory) << 40
            address = (id(view.device) << 128) + start + view.offset
        key = address, view.shape, view.strides, view.dtype
        if (region := self._regions.get(key)) is None or region.life() is None:
            region = self._regions[key] = ArrayRegion(view, address, (name, kernel))
            region.stretch = Stretch(region, device_of(view))
            if region.nbytes:
                self._place(region)
        return region

    def _place(self, region: ArrayRegion) -> None:
        stretches, stretch = self._stretches, region.stretch
        first = end = bisect_right(stretches, region.high - 1, key=_low)
        while first and stretches[first - 1].high > region.low:
            first -= 1
        for other in stretches[first:end]:
            if other.regions[0].life() is None:  # its memory has been freed, and is in use again
                continue
            for neighbour in other.regions:
                if _meet(region, neighbour):
                    region.neighbours.append(neighbour)
                    neighbour.neighbours.append(region)
            if len(other.regions) >= len(stretch.regions):
                stretch, other = other, stretch
            for member in other.regions:
                member.stretch = stretch
            stretch.regions += other.regions
            stretch.low, stretch.high = min(stretch.low, other.low), max(stretch.high, other.high)
        stretches[first:end] = [stretch]
