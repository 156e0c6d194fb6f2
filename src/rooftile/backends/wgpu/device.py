"""A WebGPU adapter as a device: its memory, and copies to and from it."""

from __future__ import annotations

import math
import os
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np
import wgpu

from rooftile.backends.wgpu.adapters import Connection, refuse_if_forked
from rooftile.backends.wgpu.executable import ShaderLauncher, region_of
from rooftile.backends.wgpu.queue import Queue
from rooftile.backends.wgpu.target import TYPICAL_CORES, WgpuTarget
from rooftile.errors import DeviceError, LaunchError
from rooftile.ir.nodes import Program
from rooftile.ir.types import DType
from rooftile.runtime.device import Device, DeviceView, Executable, Operand
from rooftile.runtime.exiting import check_at_exit
from rooftile.runtime.pool import Pool

_IDLE_BYTES = 256 << 20


class WgpuMemory:
    """A buffer from the pool. No two share a byte, so views overlap only if theirs is the same."""

    __slots__ = ("__weakref__", "buffer", "life", "nbytes")

    def __init__(self, pool: Pool[Any], nbytes: int) -> None:
        self.buffer = pool.take(nbytes)
        self.nbytes = nbytes
        self.life = weakref.ref(self)
        # Not `__del__`: in a cycle of garbage, the buffer would be finalized too.
        weakref.finalize(self, pool.give, self.buffer, nbytes).atexit = False


class WgpuDevice(Device):
    on_host = False

    def __init__(self, name: str, connection: Connection) -> None:
        self.name = name
        self._connection = connection
        self._abilities = connection.abilities
        cores = (os.cpu_count() or 1) if connection.software else TYPICAL_CORES
        self._target = WgpuTarget(self._abilities, connection.model, cores)
        self._note = "a software driver, which runs on the CPU" if connection.software else ""
        self._queue = Queue(connection.gpu)
        self._pool = Pool(self._create_buffer, self._destroy_buffer, _IDLE_BYTES)
        check_at_exit(name, lambda: self._queue.finish(self._queue.ledger.unraised) or ())

    @property
    def _identity(self) -> str:
        return f"{self._connection.model} ({self._connection.driver})"

    def _load(self, program: Program) -> Executable:
        refuse_if_forked()
        return ShaderLauncher(program, self._abilities, self._queue)

    def _expect_launches(self, count: int) -> None:
        refuse_if_forked()
        with self._queue.lock:
            self._queue.keep_together(count)

    def synchronize(self) -> None:
        self._queue.finish(self._queue.ledger.raise_any)

    def _wait(self) -> None:
        self._queue.finish(self._queue.ledger.raise_own)

    def _time(self, work: Callable[[], object]) -> float:
        return self._queue.time(work) if self._queue.stopwatch else super()._time(work)

    def _create_buffer(self, size: int) -> Any:
        try:
            return self._queue.gpu.create_buffer(size=size, usage="STORAGE|COPY_SRC|COPY_DST")
        except wgpu.GPUError as error:
            raise MemoryError(str(error)) from None

    def _destroy_buffer(self, buffer: Any) -> None:
        self._queue.wait()  # recorded launches may still use it
        for launcher in self._queue.launchers:
            launcher.bind_groups.clear()
        self._queue.launchers.clear()
        buffer.destroy()

    def _allocate(self, shape: tuple[int, ...], dtype: DType) -> Operand:
        refuse_if_forked()
        if not self._abilities.has(dtype.part):
            raise LaunchError(f"{self} has no {dtype}. Convert the array to a 32-bit type")
        nbytes, limit = math.prod(shape) * dtype.itemsize, self._abilities.max_array_bytes
        if nbytes > limit:
            raise DeviceError(
                f"{dtype} of shape {shape} takes {nbytes:,} bytes, past the binding limit of "
                f"{limit:,} for one array on {self}. Split it into several arrays"
            )
        with self._queue.lock:
            memory = WgpuMemory(self._pool, nbytes)
        steps = [max(1, extent) for extent in shape]
        strides = tuple(math.prod(steps[i + 1 :]) * dtype.itemsize for i in range(len(shape)))
        return DeviceView(self, memory, 0, shape, strides, dtype.dtype)

    def _read(self, source: Operand) -> np.ndarray[Any, Any]:
        assert isinstance(source, DeviceView)
        refuse_if_forked()
        with self._queue.lock:
            self._queue.collect_reports()
            self._queue.ledger.raise_for_read(region_of(source))
            if 0 in source.shape:
                return np.empty(source.shape, source.dtype)
            start, stop = _words_around(source)
            data = self._queue.read(source.memory.buffer, start, stop - start)
        values = np.require(_within(data, start, source), requirements=("C", "W"))
        return values.reshape(source.shape)

    def _write(self, target: Operand, values: np.ndarray[Any, Any]) -> None:
        assert isinstance(target, DeviceView)
        refuse_if_forked()
        if 0 in target.shape:
            return
        (start, stop), memory = _words_around(target), target.memory
        data = np.empty(stop - start, np.uint8)
        view = _within(data, start, target)
        dense = view.flags.c_contiguous or view.flags.f_contiguous
        with self._queue.lock:
            # Copies move whole words, so whatever else lies in those is fetched first.
            if not (dense and view.nbytes >= min(stop, memory.nbytes) - start):
                data[:] = self._queue.read(memory.buffer, start, stop - start)
            view[...] = values
            self._queue.write(memory.buffer, start, data)
            self._queue.make_room_for_a_note()
            self._queue.ledger.overwritten(region_of(target))


def _words_around(view: DeviceView) -> tuple[int, int]:
    """The start and the end, in bytes, of the words that a view spans."""
    reaches = [stride * (n - 1) for stride, n in zip(view.strides, view.shape, strict=True)]
    start = view.offset + sum(min(0, reach) for reach in reaches)
    stop = view.offset + sum(max(0, reach) for reach in reaches) + view.dtype.itemsize
    return start - start % 4, stop + -stop % 4


def _within(data: np.ndarray[Any, Any], start: int, view: DeviceView) -> np.ndarray[Any, Any]:
    """`view`, in a host copy of its memory's bytes from `start` on."""
    return np.ndarray(view.shape, view.dtype, data, view.offset - start, view.strides)
