"""Allocations from the driver's stream-ordered pool, which reuses memory with no waiting."""

from __future__ import annotations

import gc
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cached_property
from typing import Any, TypeAlias, TypeVar

from rooftile.backends.cuda import streams
from rooftile.backends.cuda.driver import Context, DriverError

_T = TypeVar("_T")

_KEPT_FRACTION = 8  # up to one part in this many of the device's memory stays in the pool, unused
_IDLE_FRACTION, _MOST_IDLE_KINDS = 64, 64  # past either, dropped memory goes back to the driver
_ATOMIC_BYTES = 4  # an atomic on a narrower element touches the whole word around it


_Kind: TypeAlias = tuple[int, int, bool]  # a size, its last stream, and whether it was exported
_Idle: TypeAlias = defaultdict[_Kind, list[int]]


class CudaAllocation(streams.CudaMemory):
    """The pool's memory. A finaliser can run at any moment, so it only joins a list."""

    __slots__ = ("__weakref__", "_idle", "_size", "exported")

    def __init__(self, address: int, stream: int, size: int, idle: _Idle) -> None:
        self.address = address
        self.stream = stream
        self.owner = None
        self.life = weakref.ref(self)
        self.captured = 0, 0
        self.exported = False  # if so, another library may be using it on a stream of its own
        self._size = size
        self._idle = idle

    def __del__(self) -> None:
        self._idle[self._size, self.stream, self.exported].append(self.address)


class CudaPool:
    """Dropped memory serves the next allocation of its size on its stream, with no call at all."""

    def __init__(self, context: Context) -> None:
        self._context, self._driver = context, context.driver
        self._capacity = context.memory_bytes()
        self._ordered = bool(context.attribute("MEMORY_POOLS_SUPPORTED"))  # virtual GPUs may not be
        self._idle: _Idle = defaultdict(list)
        self._emptied: list[tuple[_Kind, list[int]]] = []  # a finaliser may have found one before

    @cached_property
    def _handle(self) -> Any:
        api, call = self._context.api, self._context.call
        properties = api.CUmemPoolProps()
        properties.allocType = api.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
        properties.location.type = api.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
        properties.location.id = self._context.index
        pool = call("cuMemPoolCreate", properties)
        threshold = api.CUmemPool_attribute.CU_MEMPOOL_ATTR_RELEASE_THRESHOLD
        kept = api.cuuint64_t(self._capacity // _KEPT_FRACTION)
        call("cuMemPoolSetAttribute", pool, threshold, kept)
        return pool

    def allocate(self, size: int, stream: int) -> streams.CudaMemory | None:
        """None if there is no room."""
        size += -size % _ATOMIC_BYTES
        if stream:
            with self._context:
                if streams.is_capturing(self._context, stream):
                    return self._for_a_graph(size, stream)
        if (addresses := self._idle.get((size, stream, False))) and not self._driver.forked:
            try:
                return CudaAllocation(addresses.pop(), stream, size, self._idle)
            except IndexError:  # another thread was quicker
                pass
        with self._context:
            return self._from_the_driver(size, stream)

    def _for_a_graph(self, size: int, stream: int) -> streams.CudaMemory | None:
        """Nobody tells us when the graph is destroyed, so what it may replay is never freed."""
        with self._context.beside_capture():
            address = self._try("cuMemAlloc", size) if 0 < size <= self._capacity else 0
        return streams.CudaMemory(address, stream) if address or not size else None

    def _from_the_driver(self, size: int, stream: int) -> streams.CudaMemory | None:
        if not 0 < size <= self._capacity:
            return None if size else streams.CudaMemory(0, stream)
        idle = sum(kind[0] * len(addresses) for kind, addresses in self._idle.copy().items())
        if idle > self._capacity // _IDLE_FRACTION or len(self._idle) > _MOST_IDLE_KINDS:
            self.collect()
        address = self._take(size, stream)
        if not address:
            gc.collect()
            self.collect()
            self._context.call("cuCtxSynchronize")
            if self._ordered:
                self._context.call("cuMemPoolTrimTo", self._handle, 0)
            address = self._take(size, stream)
        return CudaAllocation(address, stream, size, self._idle) if address else None

    def collect(self) -> None:
        """Free what has been dropped, each after the last work that used it. Needs the context."""
        earlier = self._emptied
        self._emptied = lists = [*_drained(self._idle.popitem)]
        dropped = [(kind, a) for kind, some in (*earlier, *lists) for a in _drained(some.pop)]
        if any(exported or not self._ordered for (_, _, exported), _ in dropped):
            self._context.call("cuCtxSynchronize")
        for (_, stream, _), address in dropped:
            if self._ordered:
                self._context.call("cuMemFreeAsync", address, stream)
            else:
                self._context.call("cuMemFree", address)

    def _take(self, size: int, stream: int) -> int:
        if self._ordered:
            return self._try("cuMemAllocFromPoolAsync", size, self._handle, stream)
        return self._try("cuMemAlloc", size)

    def _try(self, function: str, *args: Any) -> int:
        try:
            return int(self._context.call(function, *args))
        except DriverError as error:
            if error.code != "OUT_OF_MEMORY":
                raise
            return 0


def _drained(pop: Callable[[], _T]) -> Iterator[_T]:
    """Each item goes to one thread only."""
    with suppress(LookupError):
        while True:
            yield pop()
