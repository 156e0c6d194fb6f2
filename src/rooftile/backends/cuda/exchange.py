"""Sharing device memory with other libraries, with no copy."""

from __future__ import annotations

import sys
from collections import deque
from contextlib import suppress
from functools import cache
from typing import Any

from rooftile.backends.cuda import streams
from rooftile.backends.cuda.driver import Context
from rooftile.backends.cuda.pool import CudaAllocation
from rooftile.errors import LaunchError
from rooftile.ir.types import find_dtype
from rooftile.runtime import dlpack
from rooftile.runtime.addresses import address_of, array_at
from rooftile.runtime.device import Device, DeviceView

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

    def adopt(self, x: Any) -> DeviceView:
        index, writeable = self._context.index, True
        torch, cupy = sys.modules.get("torch"), sys.modules.get("cupy")
        if torch is not None and isinstance(x, torch.Tensor):
            dtype, size = _from_torch_dtype(x.dtype)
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
        with self._context:
            if not streams.is_capturing(self._context, stream):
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
        """Let go of the borrowed memory that has been dropped. The context must be current."""
        with suppress(IndexError):  # the queue is empty
            while True:
                stream, _owner = self._returned.popleft()
                self._context.call("cuStreamSynchronize", stream)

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
                streams.join(self._context, view.memory.stream, theirs)
        return capsule
