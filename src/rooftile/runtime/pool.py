"""Keeps freed device allocations for reuse, since asking a driver for one is slow."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import Generic, TypeVar

Block = TypeVar("Block")

SMALLEST = 256


def size_class(nbytes: int) -> int:
    """The least of eight sizes per power of two that holds `nbytes`. At most an eighth is waste."""
    step = max(SMALLEST, 1 << max(0, (nbytes - 1).bit_length() - 4))
    return max(SMALLEST, -(-nbytes // step) * step)


class Pool(Generic[Block]):
    """A block may be handed out again at once, so all work on it must be in one queue.

    `allocate(size)` raises a MemoryError when the device is full. Idle blocks are then freed, and
    it is asked once more. No lock is taken: `give` is called from finalizers, at any moment.
    """

    def __init__(
        self, allocate: Callable[[int], Block], free: Callable[[Block], None], idle_limit: int
    ) -> None:
        self._allocate = allocate
        self._free = free
        self._idle_limit = idle_limit
        self._idle: dict[int, deque[Block]] = {}

    @property
    def idle_bytes(self) -> int:
        return sum(size * len(blocks) for size, blocks in self._idle.copy().items())

    def take(self, nbytes: int) -> Block:
        """A block of `size_class(nbytes)` bytes, with any contents."""
        size = size_class(nbytes)
        with suppress(LookupError):
            return self._idle[size].pop()
        self.trim(self._idle_limit)
        try:
            return self._allocate(size)
        except MemoryError:
            self.trim(0)
            return self._allocate(size)

    def give(self, block: Block, nbytes: int) -> None:
        """Return what `take(nbytes)` gave. It never calls the driver."""
        self._idle.setdefault(size_class(nbytes), deque()).append(block)

    def trim(self, limit: int) -> None:
        """Free idle blocks, the largest first, until at most `limit` bytes of them remain."""
        excess = self.idle_bytes - limit
        for size, blocks in sorted(self._idle.copy().items(), reverse=True):
            with suppress(IndexError):
                while excess > 0:
                    self._free(blocks.popleft())
                    excess -= size
