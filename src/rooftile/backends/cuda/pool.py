"""Allocations from the driver's stream-ordered pool, which reuses memory with no waiting."""

from __future__ import annotations

import gc
import weakref
from collections import deque
from contextlib import suppress
from functools import cached_property
from typing import Any

from rooftile.backends.cuda import streams
from rooftile.backends.cuda.driver import Context, DriverError

_KEPT_FRACTION = 8  # up to one part in this many of the device's memory stays in the pool, unused
_ATOMIC_BYTES = 4  # an atomic on a narrower element touches the whole word around it


class CudaAllocation(streams.CudaMemory):
    """The pool's memory. A finaliser can run at any moment, so it only joins a queue."""

    __slots__ = ("__weakref__", "_released", "exported", "life")

    def __init__(self, address: int, stream: int, released: deque[tuple[int, int, bool]]) -> None:
        super().__init__(address, stream)
        self.exported = False  # if so, another library may be using it on a stream of its own
        self.life = weakref.ref(self)
        self._released = released

    def __del__(self) -> None:
        self._released.append((self.address, self.stream, self.exported))


class CudaPool:
    """Its methods need the context to be current."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self._capacity = context.memory_bytes()
        self._ordered = bool(context.attribute("MEMORY_POOLS_SUPPORTED"))  # virtual GPUs may not be
        self._released: deque[tuple[int, int, bool]] = deque()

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
        if size > self._capacity:
            return None
        if not size:
            return streams.CudaMemory(0, stream)
        size += -size % _ATOMIC_BYTES
        if streams.is_capturing(self._context, stream):
            # Nobody tells us when the graph is destroyed, so what it may replay is never freed.
            with self._context.beside_capture():
                address = self._try("cuMemAlloc", size)
            return streams.CudaMemory(address, stream) if address else None
        self.collect()
        address = self._take(size, stream)
        if not address:
            gc.collect()
            self.collect()
            self._context.call("cuCtxSynchronize")
            if self._ordered:
                self._context.call("cuMemPoolTrimTo", self._handle, 0)
            address = self._take(size, stream)
        return CudaAllocation(address, stream, self._released) if address else None

    def collect(self) -> None:
        """Free what has been dropped, each after the last work that used it."""
        with suppress(IndexError):  # the queue is empty; another thread may have emptied it
            while True:
                address, stream, exported = self._released.popleft()
                if exported or not self._ordered:
                    self._context.call("cuCtxSynchronize")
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
