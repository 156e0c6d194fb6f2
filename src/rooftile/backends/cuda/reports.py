"""The host's side of `report_layout`: it prints what kernels printed, and raises their faults."""

from __future__ import annotations

import itertools
import sys
import threading
from collections.abc import Iterator, Sequence

import numpy as np

from rooftile.backends.cuda import report_layout as layout
from rooftile.backends.cuda.driver import Context
from rooftile.ir.messages import Message

_WORD = 8


class Reports:
    """Its methods need the context to be current. Memory is taken once a kernel needs it."""

    def __init__(self, context: Context) -> None:
        self.address = 0
        self._context = context
        self._stream = None  # our own, so that no capture records what is done here
        self._kernels: list[Sequence[Message]] = [()]
        self._lock = threading.Lock()

    def register(self, messages: Sequence[Message]) -> Iterator[int]:
        """The numbers for the launches of a kernel with these messages."""
        with self._lock:
            if not self.address:
                flags = self._context.api.CUstream_flags.CU_STREAM_NON_BLOCKING
                self._stream = self._context.call("cuStreamCreate", flags)
                self.address = int(self._context.call("cuMemAlloc", layout.WORDS * _WORD))
                self._clear(layout.WORDS)
            self._kernels.append(messages)
            return itertools.count((len(self._kernels) - 1) << layout.KERNEL_SHIFT)

    def deliver(self) -> None:
        """Call this once the device is idle."""
        with self._lock:
            if not self.address:
                return
            head = self._read(0, layout.PRINTS)
            if head[layout.CLAIMED] and not head[layout.FAULT]:
                return  # another thread's launch is writing its fault at this very moment
            if not (head[layout.CLAIMED] or head[layout.PRINTED]):
                return
            records = self._read(layout.PRINTS, min(head[layout.PRINTED], layout.PRINT_WORDS))
            self._clear(layout.PRINTS + len(records))
        self._print(records)
        if head[layout.PRINTED] > layout.PRINT_WORDS:
            print("rooftile: kernels printed too much, and the rest is lost", file=sys.stderr)
        if head[layout.CLAIMED]:
            message = self._message(head, layout.FAULT)
            raise message.fault(message.decode(head[layout.FAULT + 2 :]))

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
