"""The host's side of `report_layout`: it prints what kernels printed, and finds their faults."""

from __future__ import annotations

import ctypes
import itertools
import sys
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from rooftile.backends.cuda import report_layout as layout
from rooftile.backends.cuda import streams
from rooftile.backends.cuda.driver import Context
from rooftile.errors import Error
from rooftile.ir.messages import Message
from rooftile.runtime import forking
from rooftile.runtime.device import DeviceView
from rooftile.runtime.faults import Ledger, Region, details_lost

_WORD = 8


def region_of(view: DeviceView) -> Region:
    memory = view.memory
    return memory.life, memory.address + view.offset, view.shape, view.strides, view.dtype


class Reports:
    """Its methods need the context to be current. Memory is taken once a kernel needs it.

    Every launch holds `lock`, so whoever has it and has waited finds the device idle.
    """

    def __init__(self, context: Context) -> None:
        self.address = 0
        self.lock = forking.lock()
        self.ledger = Ledger()
        self.launches = ctypes.c_uint32()  # so far. Native code counts too
        self._context = context
        self._stream = None  # our own, so that no capture records what is done here
        self._kernels: dict[int, Sequence[Message]] = {}
        self._numbers = itertools.count(1)

    @property
    def zero(self) -> int:
        """The address of words that are always 0."""
        return self.address + layout.ZEROS * _WORD

    def register(self, messages: Sequence[Message]) -> int:
        """The high bits of the number of each launch of a kernel with these messages."""
        with self.lock:
            if not self.address:
                flags = self._context.api.CUstream_flags.CU_STREAM_NON_BLOCKING
                self._stream = self._context.call("cuStreamCreate", flags)
                self.address = int(self._context.call("cuMemAlloc", layout.WORDS * _WORD))
                self._clear(layout.WORDS)
            self._kernels[number := next(self._numbers)] = messages
            return number << layout.KERNEL_SHIFT

    def unregister(self, number: int) -> None:
        self._kernels.pop(number >> layout.KERNEL_SHIFT, None)

    def collect(self, then: Callable[[Ledger], None]) -> None:
        """Wait for the device, print its lines and settle its faults. `then` may raise one."""
        notes = self.ledger.notes
        last = notes[-1:]
        self._context.call("cuCtxSynchronize")  # the long wait holds up no other thread
        with self.lock:
            if notes and not (last and notes[-1] is last[0]):
                self._context.call("cuCtxSynchronize")
            self._settle()
            then(self.ledger)

    def next_launch(self) -> int:
        """The low bits of a launch's number. The caller holds `lock`."""
        self.launches.value += 1
        return self.launches.value

    def make_room_for_a_note(self, stream: int) -> None:
        """For a program that waits only through another library. The caller holds `lock`.

        The driver queues far fewer launches than half of the notes, so those have ended.
        """
        if len(self.ledger.notes) < layout.MAX_LAUNCHES:
            return
        with self._context.beside_capture():
            failed = self.address and self._read(layout.FAULTS, 1)[0]
        if not failed:
            self.ledger.settle({}, len(self.ledger.notes) // 2)
        elif not streams.is_capturing(self._context, stream):
            self.collect(lambda ledger: None)

    def _settle(self) -> None:
        head = self._read(0, layout.FAILED) if self.address else [0] * layout.FAILED
        if not any(head):
            self.ledger.settle({})
            return
        words = self._read(0, layout.PRINTS + min(head[layout.PRINTED], layout.PRINT_WORDS))
        self._clear(len(words))
        self.ledger.settle(self._faults(words))
        self._print(words[layout.PRINTS :])
        if head[layout.PRINTED] > layout.PRINT_WORDS:
            print("rooftile: kernels printed too much, and the rest is lost", file=sys.stderr)

    def _faults(self, words: list[int]) -> dict[int, Callable[[], Error]]:
        found: dict[int, Callable[[], Error]] = {}
        for record in range(min(words[layout.FAULTS], layout.FAULT_RECORDS)):
            at = layout.RECORDS + record * layout.RECORD_WORDS
            if words[at]:  # or else a graph that another thread replays is writing it now
                message = self._message(words, at)
                values = message.decode(words[at + 2 : at + layout.RECORD_WORDS])
                found[words[at]] = partial(message.fault, values)
        for launch in filter(None, words[layout.FAILED : layout.RECORDS]):
            found.setdefault(launch, details_lost)
        return found

    def _print(self, words: list[int]) -> None:
        at = 0
        while at < len(words) and words[at]:
            message = self._message(words, at)
            start, at = at + 2, at + 2 + len(message.fields)
            print(message.text(message.decode(words[start:at])), end="")

    def _message(self, words: list[int], at: int) -> Message:
        return self._kernels[words[at] >> layout.KERNEL_SHIFT][words[at + 1]]

    def _read(self, first: int, count: int) -> list[int]:
        words = np.empty(count, np.uint64)
        if count:
            source = self.address + first * _WORD
            self._context.call("cuMemcpyDtoHAsync", words, source, words.nbytes, self._stream)
            self._context.call("cuStreamSynchronize", self._stream)
        return list(words.tolist())

    def _clear(self, count: int) -> None:
        self._context.call("cuMemsetD8Async", self.address, 0, count * _WORD, self._stream)
        self._context.call("cuStreamSynchronize", self._stream)
