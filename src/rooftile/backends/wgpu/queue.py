"""Orders a device's work. Launches are recorded, and submitted together."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeVar
from weakref import WeakSet

import numpy as np
import wgpu

from rooftile.backends.wgpu import reports
from rooftile.backends.wgpu.adapters import forked, refuse_if_forked
from rooftile.errors import DeviceError
from rooftile.runtime import forking
from rooftile.runtime.faults import Footprint, Ledger, Region, caller

T = TypeVar("T")

BATCH = 64  # dispatches. A submission costs as much as several of them
_UNIFORM_BYTES = 1 << 20  # for 4,096 dispatches, at the usual alignment
_STAGED_BYTES = 32 << 20  # written data waits in host memory until the next submission
_TIMESTAMPS = 512


class Queue:
    """Callers hold `lock`, once they know that this process is not a forked one."""

    def __init__(self, gpu: Any) -> None:
        self.gpu = gpu
        self.lock = forking.lock()
        self.uniforms = gpu.create_buffer(size=_UNIFORM_BYTES, usage="UNIFORM|COPY_DST")
        self.report = gpu.create_buffer(size=reports.TOTAL_BYTES, usage="STORAGE|COPY_SRC|COPY_DST")
        self.launchers: WeakSet[Any] = WeakSet()  # whose bind groups go when any buffer does
        self.ledger = Ledger()
        self.stopwatch = _Stopwatch(gpu) if "timestamp-query" in gpu.features else None
        self._alignment: int = gpu.limits["min-uniform-buffer-offset-alignment"]
        self._encoder: Any = None
        self._commands: Any = None
        self._pipeline: Any = None
        self._bound: tuple[Any, bytes] | None = None
        self._arguments = bytearray()  # of the batch, which go to `uniforms` with it
        self._dispatches, self._most_dispatches = 0, BATCH
        self._staged = 0
        self._busy = False

    def note(self, kernel: Footprint, regions: list[Region]) -> int:
        """A number for a launch. One that repeats the last shares its number, and its uniforms."""
        notes, thread = self.ledger.notes, caller.thread
        if notes:
            number, last_thread, last_kernel, last_regions = notes[-1]
            if last_kernel is kernel and last_thread is thread and last_regions == regions:
                return number
        self.make_room_for_a_note()
        notes.append((len(notes) + 1, thread, kernel, regions))
        return len(notes)

    def make_room_for_a_note(self) -> None:
        if len(self.ledger.notes) >= reports.MAX_LAUNCHES:
            self.collect_reports()

    def keep_together(self, count: int) -> None:
        """Have the next launches, so many of them, go in one submission."""
        if len(self.ledger.notes) + count > reports.MAX_LAUNCHES:
            self.collect_reports()
        if self._dispatches + count > BATCH:
            self.submit()
            self._most_dispatches = max(count, BATCH)

    def dispatch(self, pipeline: Any, group: Any, arguments: bytes, cubes: Sequence[int]) -> None:
        if len(self._arguments) + len(arguments) > _UNIFORM_BYTES:
            self.submit()
        commands = self._commands or self._begin()
        if pipeline is not self._pipeline:
            commands.set_pipeline(pipeline)
            self._pipeline = pipeline
        if (group, arguments) != self._bound:
            offset = len(self._arguments)
            self._arguments += arguments + bytes(-len(arguments) % self._alignment)
            commands.set_bind_group(0, group, (offset,))
            self._bound = group, arguments
        commands.dispatch_workgroups(*cubes)
        self._dispatches += 1
        if self._dispatches >= self._most_dispatches:
            self.submit()

    def _begin(self) -> Any:
        timestamps = self.stopwatch.next_pass() if self.stopwatch else None
        self._encoder = self.gpu.create_command_encoder()
        self._commands = self._encoder.begin_compute_pass(timestamp_writes=timestamps)
        return self._commands

    def submit(self) -> None:
        encoder, commands, arguments = self._encoder, self._commands, self._arguments
        if commands is None:
            return
        self._encoder = self._commands = self._pipeline = self._bound = None
        self._most_dispatches = BATCH
        self._arguments, self._dispatches, self._staged, self._busy = bytearray(), 0, 0, True
        try:
            commands.end()
            if arguments:
                self.gpu.queue.write_buffer(self.uniforms, 0, arguments)
            self.gpu.queue.submit([encoder.finish()])
        except wgpu.GPUError as error:
            raise DeviceError(f"the driver refused a batch of launches: {error}") from None

    def write(self, buffer: Any, offset: int, data: np.ndarray[Any, Any]) -> None:
        self.submit()
        try:
            self.gpu.queue.write_buffer(buffer, offset, data)
            self._staged += data.nbytes
            if self._staged > _STAGED_BYTES:
                self._staged = 0
                self.gpu.queue.submit([])
                self.gpu.queue.on_submitted_work_done_sync()
        except wgpu.GPUError as error:
            raise DeviceError(f"cannot copy {data.nbytes:,} bytes to the device: {error}") from None

    def read(self, buffer: Any, offset: int, size: int) -> np.ndarray[Any, Any]:
        self.submit()
        try:
            data = self.gpu.queue.read_buffer(buffer, offset, size)
        except (wgpu.GPUError, RuntimeError) as error:
            raise DeviceError(f"cannot copy {size:,} bytes from the device: {error}") from None
        self._busy = False
        return np.frombuffer(data, np.uint8)

    def wait(self) -> None:
        self.submit()
        if self._busy:
            self.gpu.queue.on_submitted_work_done_sync()
            self._busy = False

    def collect_reports(self) -> None:
        """Print what kernels have printed, and tell the ledger of their faults."""
        if not self.ledger.notes:
            return
        header = self.read(self.report, 0, 4 * reports.HEADER_WORDS).view(np.uint32).tolist()
        if not any(header):
            self.ledger.settle({})
            return
        words = self.read(self.report, 0, reports.used_bytes(header)).view(np.uint32).tolist()
        messages = {number: kernel.messages for number, _, kernel, _ in self.ledger.notes}
        self.write(self.report, 0, np.zeros(reports.COUNTED_WORDS, np.uint32))
        self.ledger.settle(reports.faults(words, messages))
        reports.print_lines(words, messages)

    def finish(self, then: Callable[[], T]) -> T | None:
        """Wait for every launch, and then ask the ledger something."""
        if forked():  # the launches were the parent's
            return None
        with self.lock:
            self.collect_reports()
            self.wait()
            return then()

    def time(self, work: Callable[[], object]) -> float:
        """The seconds that the device spends on the launches of `work`, by its own clock."""
        refuse_if_forked()
        stopwatch = self.stopwatch
        assert stopwatch is not None
        with self.lock:
            self.finish(self.ledger.raise_own)
            before = stopwatch.seconds()
            stopwatch.users += 1
        try:
            work()
        finally:
            with self.lock:
                stopwatch.users -= 1
        with self.lock:
            self.finish(self.ledger.raise_own)
            return stopwatch.seconds() - before


class _Stopwatch:
    """Adds up the time between the timestamps at the two ends of each batch."""

    def __init__(self, gpu: Any) -> None:
        from wgpu.backends.wgpu_native import lib

        self.users = 0
        self._gpu = gpu
        self._queries = gpu.create_query_set(type="timestamp", count=_TIMESTAMPS)
        self._results = gpu.create_buffer(size=8 * _TIMESTAMPS, usage="QUERY_RESOLVE|COPY_SRC")
        # wgpu gives ticks, and only its C interface knows how long one is.
        self._tick = 1e-9 * float(lib.wgpuQueueGetTimestampPeriod(gpu.queue._internal))
        self._used = 0
        self._ticks = 0

    def next_pass(self) -> dict[str, Any] | None:
        if not self.users:
            return None
        if self._used == _TIMESTAMPS:
            self.seconds()
        self._used += 2
        return {
            "query_set": self._queries,
            "beginning_of_pass_write_index": self._used - 2,
            "end_of_pass_write_index": self._used - 1,
        }

    def seconds(self) -> float:
        """The total so far. Every timed batch must have been submitted."""
        if self._used:
            encoder = self._gpu.create_command_encoder()
            encoder.resolve_query_set(self._queries, 0, self._used, self._results, 0)
            self._gpu.queue.submit([encoder.finish()])
            data = self._gpu.queue.read_buffer(self._results, 0, 8 * self._used)
            stamps = np.frombuffer(data, np.int64)
            self._ticks += int(np.maximum(stamps[1::2] - stamps[::2], 0).sum())
            self._used = 0
        return self._ticks * self._tick
