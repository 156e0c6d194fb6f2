"""Turns the neighbouring launches of a list into the records that `native` runs."""

from __future__ import annotations

import ctypes
import os
import sys
import weakref
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property, partial
from threading import Thread
from typing import Any, NamedTuple, cast

import numpy as np
from numpy.typing import NDArray

from rooftile.backends.cuda import native, streams, tensor_maps
from rooftile.backends.cuda.graphs import Graphs
from rooftile.backends.cuda.launch import Executable, KernelArgument, LoadedKernel, MapArgument
from rooftile.backends.cuda.modules import Modules
from rooftile.backends.cuda.native import BatchRecord, GpuRecord, LaunchRecord, MapRecord
from rooftile.runtime.faults import Footprint, Note, caller
from rooftile.runtime.lists.actions import KernelLaunch
from rooftile.runtime.symbolic.arrays import MemoryBlock
from rooftile.runtime.symbolic.launches import ArrayStart, BlockView
from rooftile.runtime.symbolic.numbers import Size, word_of
from rooftile.runtime.symbolic.worksheet import Step, Worksheet

_SUBMIT = ctypes.PYFUNCTYPE(ctypes.c_bool, *[ctypes.c_int64] * 5)


class Batches:
    """What the batches of one device share."""

    def __init__(self, modules: Modules, graphs: Graphs) -> None:
        self.context, self.reports, self.graphs = modules.context, modules.reports, graphs
        context, reports = self.context, self.reports
        self._objects = (  # those of the record, in its order
            *(partial(streams.current, context.index), sys.modules, "torch", "cupy"),
            *(reports.lock.acquire, reports.lock.release),
            *(reports.ledger, reports.ledger.notes, "spoiled", caller, "thread"),
            *(reports.make_room_for_a_note, self._refuse),
        )

    def add(self, sheet: Worksheet, launches: Sequence[KernelLaunch], as_graph: bool) -> None:
        functions = native.functions()
        assert functions is not None
        batch = _Batch(self, _Records(sheet, launches), as_graph and len(launches) > 1)
        if batch.reports:  # until a kernel needs them, they have no memory
            self.record[native.offset_of(GpuRecord, "zero")] = self.reports.zero
        sheet.constant(batch)
        sheet.add(Step.LAUNCH, functions["run_batch"], batch.address)

    @cached_property
    def record(self) -> NDArray[np.int64]:
        context, reports = self.context, self.reports
        counted = ctypes.addressof(reports.launches)
        fields = GpuRecord(1, int(context.handle), counted, 0, *map(id, self._objects))
        functions = map(context.driver.address_of, native.DRIVER_FUNCTIONS)
        record = np.array([*fields, *functions], np.int64)
        if hasattr(os, "register_at_fork"):
            usable = native.offset_of(GpuRecord, "usable")
            os.register_at_fork(after_in_child=partial(record.put, usable, 0))
        return record

    def _refuse(self, function: int, status: int) -> None:
        raise self.context.driver.refusal(native.DRIVER_FUNCTIONS[function], status)


class _SavedView(NamedTuple):
    """A view, each of whose numbers is a place among the saved words."""

    memory: int | None  # among the batch's views, or below 0 for a temporary. None: a tensor's
    start: tuple[int, int]
    shape: list[int]
    strides: list[int]
    dtype: np.dtype[Any]


class _Gone:
    """The life of a temporary, which ends with its batch."""

    def __call__(self) -> None:
        return None


class _BatchFootprint:
    """One note stands for all of a batch's launches, and is taken apart only after a fault."""

    def __init__(self) -> None:
        self.launches: list[tuple[int, Footprint, list[_SavedView]]] = []

    def notes(self, number: int, thread: Thread, details: Sequence[Any]) -> Iterator[Note]:
        words, lives = memoryview(details[0]).cast("q"), dict(enumerate(details[1:]))
        for at, (kernel, footprint, views) in enumerate(self.launches):
            regions = [
                (
                    None if memory is None else lives.setdefault(memory, _Gone()),
                    words[start[0]] + words[start[1]],
                    tuple([words[i] for i in shape]),
                    tuple([words[i] for i in strides]),
                    dtype,
                )
                for memory, start, shape, strides, dtype in views
            ]
            yield kernel + number + at, thread, footprint, regions


class _Records:
    """The launches' records, and the memory that they point to."""

    def __init__(self, sheet: Worksheet, launches: Sequence[KernelLaunch]) -> None:
        self._sheet = sheet
        self._kept: list[NDArray[Any]] = []
        self._temporaries: dict[MemoryBlock, int] = {}
        self.number_word, self.turn_word = (sheet.word(0, varies=True) for _ in range(2))
        self.kernels: list[LoadedKernel] = []
        self.footprint, self.has_tensors = _BatchFootprint(), False
        self.views: dict[int, int] = {}  # the place of each slot, and of each word
        self.saved: dict[int, int] = {}
        self.launches = np.array([self._launch(each) for each in launches], np.int64)

    def keep(self, values: Sequence[Any], dtype: type = np.int64) -> int:
        self._kept.append(np.array(values, dtype))
        return int(self._kept[-1].ctypes.data)

    def _launch(self, launch: KernelLaunch) -> LaunchRecord:
        run = cast(Executable, launch.run)
        kernel = run.kernel_for(launch.grid, launch.values)
        cubes, arguments = kernel.arguments(launch.grid, launch.values)
        views = [self._saved_view(launch.values[i], run.dtypes[i]) for i in run.footprint.arrays]
        self.footprint.launches.append((kernel.number, run.footprint, views))

        fills: list[tuple[int, int, int]] = []
        maps: list[MapRecord] = []
        for at, parameter in enumerate(kernel.emitted.parameters):
            if parameter.source == "launch":
                first = kernel.number + len(self.kernels)
                arguments[at] = Size(self._sheet, self.number_word, 1, first)
            elif parameter.source == "turn":
                arguments[at] = Size(self._sheet, self.turn_word)
        values = self._values([0 if type(x) is MapArgument else x for x in arguments], fills)
        pointers = [values + 8 * at for at in range(len(arguments))]
        for at, x in enumerate(arguments):
            if type(x) is MapArgument:
                maps.append(self._map(x, fills))
                pointers[at] = maps[-1].place
        self.kernels.append(kernel)
        return LaunchRecord(
            function=kernel.function,
            cubes_x_y=0,
            cubes_z_units_x=kernel.emitted.program.units << 32,
            units_y_z=1 << 32 | 1,
            shared_bytes=kernel.emitted.shared_bytes,
            parameters=self.keep(pointers),
            extra=0,
            kernel=0,
            context=0,
            grid=self._values(cubes, fills),
            fill_count=len(fills),
            fills=self.keep(fills),
            map_count=len(maps),
            maps=self.keep(maps),
        )

    def _values(self, values: Sequence[KernelArgument], fills: list[tuple[int, int, int]]) -> int:
        """The address of words that hold these, once the fills have been made."""
        address, sheet = self.keep([x if type(x) is int else 0 for x in values]), self._sheet
        for at, x in enumerate(values):
            if type(x) is ArrayStart:
                fills.append((address + 8 * at, x.block.address, word_of(sheet, x.offset)))
            elif type(x) is Size and x.word == self.number_word:  # set after the list's arithmetic
                fills.append((address + 8 * at, x.word, sheet.word_with(x.shift)))
            elif type(x) is Size:
                fills.append((address + 8 * at, x.in_word(), sheet.word_with(0)))
        return address

    def _map(self, x: MapArgument, fills: list[tuple[int, int, int]]) -> MapRecord:
        room, rank = self.keep([0] * 2 * tensor_maps.BYTES, np.uint8), len(x.fields.extents)
        return MapRecord(
            place=room + -room % tensor_maps.BYTES,
            element=x.fields.element,
            rank=rank,
            values=self._values([x.address, x.fields.kept_bits], fills),
            extents=self._values(x.fields.extents, fills),
            strides=self._values(x.fields.strides, fills),
            box=self.keep(x.fields.box, np.uint32),
            steps=self.keep([1] * rank, np.uint32),
        )

    def _saved_view(self, x: BlockView, dtype: np.dtype[Any]) -> _SavedView:
        def saved(word: int) -> int:
            return self.saved.setdefault(word, len(self.saved))

        block, memory = x.block, None
        if slot := block.within or block.operand:
            memory = self.views.setdefault(slot.number, len(self.views))
        if block.within:
            memory = self._temporaries.setdefault(block, -1 - len(self._temporaries))
        self.has_tensors |= memory is None
        offset, *sizes = (saved(word_of(self._sheet, n)) for n in (x.offset, *x.shape, *x.strides))
        rank = len(x.shape)
        return _SavedView(memory, (saved(block.address), offset), sizes[:rank], sizes[rank:], dtype)

    def finish(self) -> None:
        """Let go of the recording."""
        del self._sheet, self._temporaries


class _Batch:
    """A list keeps it, and it keeps all that its record points to."""

    def __init__(self, shared: Batches, records: _Records, as_graph: bool) -> None:
        self._shared, self._records = shared, records
        self.reports = any(kernel.number for kernel in records.kernels)
        self._callbacks = _weakly(self._detour), _weakly(self._build_graph)
        self._tensors_stream = None
        if records.has_tensors:
            self._tensors_stream = streams.asking_torch(sys.modules["torch"], shared.context.index)
        fields = BatchRecord(
            gpu=shared.record.ctypes.data,
            launch_count=len(records.launches),
            launches=records.launches.ctypes.data,
            view_count=len(records.views),
            views=records.keep([*records.views]),
            tensors_stream=id(self._tensors_stream) if self._tensors_stream else 0,
            reports=self.reports,
            saved_count=len(records.saved),
            saved=records.keep([*records.saved]),
            number_word=records.number_word,
            turn_word=records.turn_word,
            footprint=id(records.footprint),
            detour=id(self._callbacks[0]),
            build_graph=id(self._callbacks[1]) if as_graph else 0,
        )
        records.finish()
        self._record = np.array(fields, np.int64)
        self.address: int = self._record.ctypes.data

    def _detour(self, words: int, slots: int) -> None:
        context, records = self._shared.context, self._records
        views: list[Any] = [
            ctypes.py_object.from_address(slots + 8 * slot).value for slot in records.views
        ]
        memories = [view.memory for view in views]
        if self._tensors_stream:
            memories.append(streams.CudaMemory(0, self._tensors_stream(), "torch's tensors"))
        with streams.using(context, memories) as stream:
            if capturing := streams.is_capturing(context, stream):
                for kernel in records.kernels:
                    kernel.keep_loaded()
            submit = _SUBMIT(cast(dict[str, int], native.functions())["submit"])
            submit(self.address, words, slots, stream, capturing)

    def _build_graph(self, stream: int) -> None:
        self._shared.graphs.build(self, self._record, self._records.launches, stream, self.reports)


def _weakly(method: Callable[..., None]) -> Callable[..., None]:
    """So that a batch is in no cycle, and its graph and its kernels go as soon as its list does."""
    reference = weakref.WeakMethod(method)
    return lambda *arguments: cast(Callable[..., None], reference())(*arguments)
