"""Sharing device memory with other libraries, with no copy."""

from __future__ import annotations

import sys
from collections import defaultdict, deque
from functools import cache
from typing import Any

from rooftile.backends.cuda import streams
from rooftile.backends.cuda.driver import Context
from rooftile.backends.cuda.pool import CudaAllocation
from rooftile.errors import LaunchError
from rooftile.ir.types import find_dtype
from rooftile.runtime import dlpack, forking
from rooftile.runtime.addresses import address_of, array_at
from rooftile.runtime.device import Device, DeviceView
from rooftile.runtime.symbolic.arrays import dense_strides

_BASE_ALIGNMENT = 256  # a view's offset is counted from such an address, and so shows alignment
_LEGACY_STREAM, _NO_STREAM = 1, -1  # as DLPack numbers them


@cache
def _from_torch_dtype(given: object) -> tuple[Any, int]:
    dtype = find_dtype(given)
    assert dtype is not None
    return dtype.dtype, dtype.itemsize


class _Lent(streams.CudaMemory):
    """Memory of a library whose streams we don't know, so it is kept until our work is done."""

    __slots__ = ("returned",)
    returned: deque[tuple[int, object]]

    def __del__(self) -> None:
        self.returned.append((self.stream, self.owner))


class Exchange:
    def __init__(self, device: Device, context: Context) -> None:
        self._device, self._context = device, context
        self._returned: deque[tuple[int, object]] = deque()
        self._in_use: deque[tuple[Any, list[object]]] = deque()  # until the event has passed
        self._lock = forking.lock()

    def adopt(self, x: Any) -> DeviceView:
        index, writeable = self._context.index, True
        torch, cupy = sys.modules.get("torch"), sys.modules.get("cupy")
        if torch is not None and isinstance(x, torch.Tensor):
            dtype, size = _from_torch_dtype(x.dtype)
            if x.is_contiguous() and 0 not in x.shape:  # as a launch list reads it
                strides = dense_strides(tuple(x.shape), size)
            else:
                strides = tuple([stride * size for stride in x.stride()])
            memory = streams.CudaMemory(x.data_ptr(), streams.of_torch(torch, index), x)
        elif cupy is not None and isinstance(x, cupy.ndarray):
            dtype, strides = x.dtype, x.strides
            memory = streams.CudaMemory(x.data.ptr, streams.of_cupy(cupy, index), x)
        else:
            memory = self._borrow(x)
            x = memory.owner
            dtype, strides, writeable = x.dtype, x.strides, x.flags.writeable
        offset = memory.address % _BASE_ALIGNMENT
        memory.address -= offset
        return DeviceView(self._device, memory, offset, tuple(x.shape), strides, dtype, writeable)

    def _borrow(self, producer: Any) -> streams.CudaMemory:
        stream = streams.current(self._context.index)
        with self._context, self._context.beside_capture():
            self.give_back()
        try:
            layout = dlpack.from_producer(producer, stream=int(stream) or _LEGACY_STREAM)
        except (BufferError, RuntimeError, TypeError, ValueError) as error:
            kind = type(producer).__name__
            raise LaunchError(f"a {kind} cannot be shared through DLPack: {error}") from None
        memory = _Lent(address_of(layout), stream, layout)
        memory.returned = self._returned
        return memory

    def give_back(self) -> None:
        """Let go of dropped memory whose work has ended. It never waits, and needs the context."""
        context, dropped = self._context, defaultdict(list)
        with self._lock:
            for _ in range(len(self._returned)):
                stream, owner = self._returned.popleft()
                if streams.is_capturing(context, stream):  # it would record the event
                    self._returned.append((stream, owner))
                else:
                    dropped[stream].append(owner)
            for stream, owners in dropped.items():
                self._in_use.append((event := context.new_event(), owners))
                context.call("cuEventRecord", event, stream)
            while self._in_use and not context.api.cuEventQuery(self._in_use[0][0])[0]:
                context.api.cuEventDestroy(self._in_use.popleft()[0])

    def export(
        self,
        view: DeviceView,
        *,
        stream: int | None = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> Any:
        place = dlpack.CUDA, self._context.index
        if copy or dl_device not in (None, place):
            raise BufferError(
                f"an array on {self._device} is only shared there: .numpy() copies it"
            )
        address = view.memory.address + view.offset
        layout = array_at(address, view, view.shape, view.strides, view.writeable)
        capsule = dlpack.to_capsule(layout, place, max_version=max_version)
        if isinstance(view.memory, CudaAllocation):
            view.memory.exported = True
        if stream != _NO_STREAM:
            theirs = streams.DEFAULT if stream is None or stream == _LEGACY_STREAM else stream
            with self._context:
                ours = view.memory.last_stream(streams.capture_of(self._context, theirs))
                streams.join(self._context, ours, theirs)
        return capsule
