"""An NVIDIA GPU as a device."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, cast

import numpy as np

from rooftile.backends.cuda import native, streams
from rooftile.backends.cuda.architectures import NOT_RUN, OLDEST, Architecture, Card
from rooftile.backends.cuda.batches import Batches
from rooftile.backends.cuda.driver import Context, Driver
from rooftile.backends.cuda.exchange import Exchange
from rooftile.backends.cuda.graphs import Graphs
from rooftile.backends.cuda.launch import Executable
from rooftile.backends.cuda.modules import Modules
from rooftile.backends.cuda.pool import CudaPool
from rooftile.backends.cuda.reports import Reports, region_of
from rooftile.backends.cuda.target import CudaTarget
from rooftile.errors import DeviceError, Error
from rooftile.ir.nodes import Program
from rooftile.ir.types import DType, find_dtype
from rooftile.runtime import dlpack, mirrors
from rooftile.runtime.device import Device, DeviceView, Operand
from rooftile.runtime.exiting import check_at_exit
from rooftile.runtime.faults import Ledger
from rooftile.runtime.operands import as_parts
from rooftile.runtime.symbolic.arrays import dense_strides

_FIRST_SPECIFIC = 90  # from here on, the fastest instructions need a target such as sm_90a


class CudaDevice(Device):
    on_host = False
    _note = NOT_RUN
    _target: CudaTarget

    def __init__(self, driver: Driver, index: int) -> None:
        self.name, self._index = f"cuda:{index}", index
        context = self._context = Context(driver, index)
        self._target = _target_of(context)
        self._dlpack_device = dlpack.CUDA, index
        self._pool, self._reports = CudaPool(context), Reports(context)
        self._modules = Modules(context, self._reports)
        self._graphs = Graphs(context, self._pool)
        self._batches = Batches(self._modules, self._graphs)
        self._exchange = Exchange(self, context)
        self._adopt, self._export = self._exchange.adopt, self._exchange.export
        check_at_exit(self.name, self._unraised)

    @property
    def _identity(self) -> str:
        p = self.properties
        return f"{p.model}, {p.cores} multiprocessors, driver {self._context.driver.version}"

    @property
    def _capturing(self) -> bool:
        """Whether launches are being recorded in a graph, and so do not run."""
        with self._context:
            return streams.is_capturing(self._context, streams.current(self._index))

    def _load(self, program: Program) -> Executable:
        return Executable(program, self._target.architecture, self._modules)

    @property
    def _launches_natively(self) -> bool:
        return native.functions() is not None

    def _add_launches(self, sheet: Any, launches: Sequence[Any], *, as_graph: bool) -> None:
        self._batches.add(sheet, launches, as_graph)

    def _prepared(
        self, run: Any, grid: tuple[int, ...], values: Sequence[Any]
    ) -> Callable[[], None]:
        return cast(Executable, run).prepared(grid, values)

    def _current_order(self) -> int | None:
        stream = streams.current(self._index)
        return None if stream and self._capturing else stream

    def _allocate(self, shape: tuple[int, ...], dtype: DType | np.dtype[Any]) -> DeviceView:
        strides = dense_strides(tuple([max(1, extent) for extent in shape]), dtype.itemsize)
        return self._new_view(shape, strides, np.dtype(dtype), math.prod(shape) * dtype.itemsize)

    def _new_view(
        self, shape: tuple[int, ...], strides: tuple[int, ...], dtype: np.dtype[Any], size: int
    ) -> DeviceView:
        memory = self._pool.allocate(size, streams.current(self._index))
        if memory is None:
            raise DeviceError(
                f"{self} is out of memory for {find_dtype(dtype)} of shape {shape} ({size:,} "
                "bytes): drop arrays that are no longer needed, or call torch.cuda.empty_cache()"
            )
        return DeviceView(self, memory, 0, shape, strides, dtype)

    def _read(self, source: Operand) -> np.ndarray[Any, Any]:
        assert isinstance(source, DeviceView)
        self._refuse_capture("be read")
        host = np.empty(source.shape, source.dtype)
        if host.size:
            dense = source
            if not _is_dense(source):
                dense = self._allocate(source.shape, source.dtype)
                self._copy(source, dense)
            with streams.using(self._context, [dense.memory]) as stream:
                places = host.ctypes.data, dense.memory.address + dense.offset
                self._context.call("cuMemcpyDtoHAsync", *places, host.nbytes, stream)
        self._finish(lambda ledger: ledger.raise_for_read(region_of(source)))
        return host

    def _write(self, target: Operand, values: np.ndarray[Any, Any]) -> None:
        assert isinstance(target, DeviceView)
        if not values.size:
            return
        # What a broadcast repeats crosses the bus once.
        once = [slice(None) if stride else slice(1) for stride in values.strides]
        host = np.asarray(values[(*once, ...)], order="C")
        if not _is_dense(target):
            self._scatter(host, target)
        elif host.size == 1 and len(byte := set(host.tobytes())) == 1:
            with streams.using(self._context, [target.memory]) as stream:
                address = target.memory.address + target.offset
                self._context.call("cuMemsetD8Async", address, byte.pop(), values.nbytes, stream)
        elif host.size < values.size:
            self._scatter(host, target)
        else:
            self._upload(host, target)
        with self._reports.lock, self._context:
            self._reports.make_room_for_a_note(streams.current(self._index))
            self._reports.ledger.overwritten(region_of(target))

    def _upload(self, host: np.ndarray[Any, Any], target: DeviceView) -> None:
        self._refuse_capture("be written from the host")
        with streams.using(self._context, [target.memory]) as stream:
            places = target.memory.address + target.offset, host.ctypes.data
            self._context.call("cuMemcpyHtoDAsync", *places, host.nbytes, stream)
            self._context.call("cuStreamSynchronize", stream)  # page-locked memory is read late

    def _scatter(self, host: np.ndarray[Any, Any], target: DeviceView) -> None:
        staged = self._allocate(host.shape, host.dtype)
        self._upload(host, staged)
        strides = tuple(s * (n > 1) for s, n in zip(staged.strides, staged.shape, strict=True))
        self._copy(replace(staged, shape=target.shape, strides=strides), target)

    def _copy(self, source: DeviceView, target: DeviceView) -> None:
        if source.dtype.kind == "c":
            source, target = (cast(DeviceView, as_parts(view)) for view in (source, target))
        mirrors.copy(source, target, self)

    def synchronize(self) -> None:
        self._finish(Ledger.raise_any)

    def _wait(self) -> None:
        self._finish(Ledger.raise_own)

    def _finish(self, then: Callable[[Ledger], None]) -> None:
        """Wait for every launch, and then ask the ledger something."""
        if self._context.driver.forked or not self._context.is_active():
            return  # this process has launched nothing
        self._refuse_capture("be waited for")
        with self._context:
            self._graphs.destroy_dropped()
            self._pool.collect()
            self._exchange.give_back()
            dropped = self._modules.take_dropped()

            def once_idle(ledger: Ledger) -> None:
                self._modules.unload(dropped)
                self._exchange.give_back()
                then(ledger)

            self._reports.collect(once_idle)

    def _time(self, work: Callable[[], object]) -> float:
        self._wait()
        context, stream = self._context, streams.current(self._index)
        with context.event(timed=True) as start, context.event(timed=True) as end:
            with context:
                context.call("cuEventRecord", start, stream)
            work()  # with the caller's own context current
            with context:
                context.call("cuEventRecord", end, stream)
            self._wait()
            with context:
                return float(context.call("cuEventElapsedTime", start, end)) / 1e3

    def _refuse_capture(self, what: str) -> None:
        if self._capturing:
            raise DeviceError(
                f"{self} cannot {what} while a graph is captured: do that before or afterwards"
            )

    def _unraised(self) -> list[Error]:
        errors: list[Error] = []
        if not self._context.driver.ruined:  # which the program has been told
            self._finish(lambda ledger: errors.extend(ledger.unraised()))
        return errors


def _target_of(context: Context) -> CudaTarget:
    major, minor = (context.attribute(f"COMPUTE_CAPABILITY_{part}") for part in ("MAJOR", "MINOR"))
    capability, model = 10 * major + minor, context.model()
    if capability < OLDEST:
        raise DeviceError(
            f"{model} has compute capability {major}.{minor}, and CUDA 13 needs {OLDEST / 10}: "
            "use this GPU through WebGPU, as wgpu:0"
        )
    shared_bytes = context.attribute("MAX_SHARED_MEMORY_PER_BLOCK_OPTIN")
    architecture = Architecture(capability, capability >= _FIRST_SPECIFIC, shared_bytes)
    cores, l2_bytes = map(context.attribute, ("MULTIPROCESSOR_COUNT", "L2_CACHE_SIZE"))
    resident = cores * context.attribute("MAX_THREADS_PER_MULTIPROCESSOR")
    card = Card(cores, l2_bytes, context.memory_bytes(), resident)
    return CudaTarget(architecture, architecture.properties(model, card))


def _is_dense(view: DeviceView) -> bool:
    """Whether the elements lie in row-major order, with nothing between them."""
    expected = view.dtype.itemsize
    for extent, stride in zip(view.shape[::-1], view.strides[::-1], strict=True):
        if extent > 1 and stride != expected:
            return False
        expected *= extent
    return True
