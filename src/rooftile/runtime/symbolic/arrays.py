"""Descriptions of arrays, whose sizes may be symbolic."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from rooftile.runtime.device import Device, Operand
from rooftile.runtime.symbolic.worksheet import ObjectSlot, Worksheet

Ints = tuple[Any, ...]  # each an int or a Size


class ArrayKind(Protocol):
    """Makes the arrays of one library, on one device."""

    def empty(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Any:
        """Dense and row-major."""

    def view(self, array: Any, shape: Ints, strides: Ints, offset: int) -> Any:
        """Of an array of this kind. Strides and offset are in bytes."""

    def add_allocation(
        self, sheet: Worksheet, block: MemoryBlock, shape: Ints, dtype: np.dtype[Any]
    ) -> bool:
        """Add steps that are quicker than a call of `empty`, if there are any."""


@dataclass(eq=False, slots=True)
class MemoryBlock:
    """The memory of one array that a list is given, or makes."""

    kind: ArrayKind
    device: Device | None  # None: it runs wherever host arrays do
    allocate: Callable[[ArrayKind, Ints, np.dtype[Any]], StandIn]  # another, in the same list
    address: int  # the word that holds it
    start: Any = 0  # the address of a given array, as a Size
    identity: Any = None  # where memory has no address: a Size that only this memory has
    misalignment: int = 0  # on a GPU, the offset in its memory modulo 16
    aligned: bool = True  # on the host, whether each element is
    given: bool = False
    counts_writes: bool = False
    array: ObjectSlot | None = None  # where a replay holds it, once it does
    operand: ObjectSlot | None = None
    within: ObjectSlot | None = None  # of a temporary: the memory that it lies in


class StandIn:
    """A strided view of a block. It reads like a NumPy array, but has no elements.

    `array` and `operand` are the whole block in this call, as the user and as a launch see it.
    """

    __slots__ = (
        *("array", "block", "dtype", "is_number", "is_whole", "kind", "offset"),
        *("operand", "shape", "strides", "writeable"),
    )
    __hash__ = None  # type: ignore[assignment]  # so that no cache can keep what it says

    def __init__(
        self,
        block: MemoryBlock,
        array: Any,
        operand: Operand,
        shape: Ints,
        strides: Ints,
        writeable: bool,
    ) -> None:
        self.block, self.array, self.operand = block, array, operand
        self.shape, self.strides, self.writeable = shape, strides, writeable
        self.kind = block.kind
        self.offset: Any = 0  # in bytes, from the block's first element
        self.dtype: np.dtype[Any] = operand.dtype
        self.is_whole = True  # whether it stands for `array` itself
        self.is_number = False  # whether it stands for the one element, as `x[()]` does in NumPy

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def itemsize(self) -> int:
        return self.dtype.itemsize

    @property
    def size(self) -> Any:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> Any:
        return self.size * self.dtype.itemsize

    def view(self, shape: Sequence[Any], strides: Sequence[Any], offset: Any = 0) -> StandIn:
        made = StandIn(
            self.block, self.array, self.operand, tuple(shape), tuple(strides), self.writeable
        )
        made.offset, made.dtype, made.is_whole = self.offset + offset, self.dtype, False
        made.kind = self.kind
        return made

    def as_kind(self, kind: ArrayKind) -> StandIn:
        made = self.view(self.shape, self.strides)
        made.kind = kind
        return made

    def transpose(self, axes: Sequence[int]) -> StandIn:
        return self.view([self.shape[a] for a in axes], [self.strides[a] for a in axes])

    def as_number(self) -> StandIn:
        made = self.view((), ())
        made.is_number = True
        return made

    def __repr__(self) -> str:
        return f"<an array of {self.dtype}>"


class Disguised:
    """An object that users hold in a stand-in's place."""

    __slots__ = ("_stand_in",)

    def __init__(self, stand_in: StandIn) -> None:
        self._stand_in = stand_in

    def _unwrap(self) -> StandIn:
        return self._stand_in


def dense_strides(shape: Ints, itemsize: int) -> Ints:
    """Those of a new row-major array that is not empty."""
    strides = [itemsize] * len(shape)
    for axis in range(len(shape) - 1, 0, -1):
        strides[axis - 1] = strides[axis] * shape[axis]
    return tuple(strides)


def is_dense(shape: Ints, strides: Ints, itemsize: int) -> bool:
    """Whether it is row-major, as NumPy and torch judge: the stride of a lone element is free."""
    if 0 in shape:
        return True
    expected = itemsize
    for extent, stride in zip(shape[::-1], strides[::-1], strict=True):
        if stride != expected and extent != 1:
            return False
        expected = expected * extent
    return True


def span_of(shape: Ints, strides: Ints, itemsize: int) -> tuple[Any, Any]:
    """The first byte and the end of an array that is not empty, from its first element."""
    low, high = 0, itemsize
    for extent, stride in zip(shape, strides, strict=True):
        if stride < 0:
            low = low + stride * (extent - 1)
        else:
            high = high + stride * (extent - 1)
    return low, high
