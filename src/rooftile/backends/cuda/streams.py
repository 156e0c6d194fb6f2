"""Which stream work goes on, and keeping memory's uses in order across streams.

All work goes on the caller's current stream. Memory remembers the stream that it was last used on,
so the usual case, in which that is the same one, costs one comparison and no event.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

from rooftile.backends.cuda.driver import Context

DEFAULT = 0  # the legacy default stream, which is torch's and CuPy's default too


class CudaMemory:
    """Device memory. If it has an `owner`, it is another library's, and stays on that stream."""

    __slots__ = ("address", "captured", "life", "owner", "stream")

    def __init__(self, address: int, stream: int, owner: object = None) -> None:
        self.address = address
        self.stream = stream
        self.owner = owner
        self.life: object = None  # a weak reference to this, where its end is the memory's
        self.captured = 0, 0  # the last capture to use it, and the stream that it did so on

    def last_stream(self, capture: int) -> int:
        """As seen by work in this capture, or with 0 by work that runs."""
        return self.captured[1] if capture and self.captured[0] == capture else self.stream


class _Held(int):
    """A stream's handle that keeps it from being destroyed. Torch never destroys its own."""

    stream: object


def asking_torch(torch: Any, index: int) -> Callable[[], int]:
    """Gives its current stream. The public way takes microseconds."""
    return partial(torch._C._cuda_getCurrentRawStream, index)


def of_torch(torch: Any, index: int) -> int:
    handle: int = torch._C._cuda_getCurrentRawStream(index)
    return handle


def of_cupy(cupy: Any, index: int) -> int:
    stream = cupy.cuda.get_current_stream(index)
    handle = _Held(stream.ptr)
    handle.stream = stream
    return handle


def current(index: int) -> int:
    """Torch's current stream on this device unless that is the default one, and else CuPy's."""
    torch = sys.modules.get("torch")
    if torch is not None and torch.cuda.is_initialized() and (stream := of_torch(torch, index)):
        return stream
    cupy = sys.modules.get("cupy")
    return DEFAULT if cupy is None else of_cupy(cupy, index)


def is_capturing(context: Context, stream: int) -> bool:
    return stream != DEFAULT and bool(context.call("cuStreamIsCapturing", stream))


def capture_of(context: Context, stream: int) -> int:
    """A number for the capture that a stream is part of, or 0."""
    if not is_capturing(context, stream):
        return 0
    return 1 + int(context.call("cuStreamGetCaptureInfo", stream)[1])


def join(context: Context, first: int, then: int) -> None:
    """Make later work on `then` wait for what is on `first` now."""
    # A graph cannot wait for work outside it, so a capture must begin with that work complete.
    if first == then or capture_of(context, first) != capture_of(context, then):
        return
    with context.event() as event:
        context.call("cuEventRecord", event, first)
        context.call("cuStreamWaitEvent", then, event, 0)


@contextmanager
def using(context: Context, memories: Sequence[CudaMemory]) -> Iterator[int]:
    """Enter the context, and give a stream on which work with these memories is in order."""
    stream = current(context.index)
    with nullcontext() if context.is_current() else context:
        capture = capture_of(context, stream)
        for other in {memory.last_stream(capture) for memory in memories}:
            join(context, other, stream)
        yield stream
        for home in {memory.stream for memory in memories if memory.owner is not None}:
            join(context, stream, home)
        for memory in (memory for memory in memories if memory.owner is None):
            if capture:
                memory.captured = capture, stream
            else:
                memory.stream = stream
