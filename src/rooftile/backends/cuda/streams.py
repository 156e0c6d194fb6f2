"""Which stream work goes on, and keeping memory's uses in order across streams.

All work goes on the caller's current stream. Memory remembers the stream that it was last used on,
so the usual case, in which that is the same one, costs one comparison and no event.
"""

from __future__ import annotations

import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

from rooftile.backends.cuda.driver import Context

DEFAULT = 0  # the legacy default stream, which is torch's and CuPy's default too


class CudaMemory:
    """Device memory. If it has an `owner`, it is another library's, and stays on that stream."""

    __slots__ = ("address", "owner", "stream")
    life: object = None  # a weak reference to this, where its end is the memory's

    def __init__(self, address: int, stream: int, owner: object = None) -> None:
        self.address = address
        self.stream = stream
        self.owner = owner


class _Held(int):
    """A stream's handle that keeps it from being destroyed. Torch never destroys its own."""

    stream: object


def of_torch(torch: Any, index: int) -> int:
    handle: int = torch._C._cuda_getCurrentRawStream(index)  # the public way takes microseconds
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


def join(context: Context, first: int, then: int) -> None:
    """Make later work on `then` wait for what is on `first` now."""
    # A graph cannot wait for work outside it, so a capture must begin with that work complete.
    if first == then or is_capturing(context, first) or is_capturing(context, then):
        return
    with context.event() as event:
        context.call("cuEventRecord", event, first)
        context.call("cuStreamWaitEvent", then, event, 0)


@contextmanager
def using(context: Context, memories: Iterable[CudaMemory]) -> Iterator[int]:
    """Enter the context, and give a stream on which work with these memories is in order."""
    stream = current(context.index)
    elsewhere = [memory for memory in memories if memory.stream != stream]
    with nullcontext() if context.is_current() else context:
        for other in {memory.stream for memory in elsewhere}:
            join(context, other, stream)
        yield stream
        for home in {memory.stream for memory in elsewhere if memory.owner is not None}:
            join(context, stream, home)
        if elsewhere and not is_capturing(context, stream):
            for memory in (memory for memory in elsewhere if memory.owner is None):
                memory.stream = stream
