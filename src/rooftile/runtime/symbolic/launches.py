"""A launch in a list, for a back end whose native code can make it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from rooftile.ir.types import DType, f32, f64
from rooftile.runtime.symbolic.arrays import ArrayKind, Ints, MemoryBlock, StandIn
from rooftile.runtime.symbolic.numbers import (
    Real,
    Size,
    TypedNumber,
    bits_of,
    computed,
    real,
    signed,
)


class BlockView(NamedTuple):
    """A stand-in, less this call's memory, which is then freed when the caller is done with it."""

    block: MemoryBlock
    kind: ArrayKind
    offset: Any
    shape: Ints
    strides: Ints
    is_whole: bool
    is_number: bool
    as_parts: bool  # whether it shows complex numbers as pairs of floats

    @classmethod
    def of(cls, x: StandIn) -> BlockView:
        as_parts = x.dtype is not x.operand.dtype
        return cls(x.block, x.kind, x.offset, x.shape, x.strides, x.is_whole, x.is_number, as_parts)


class ArrayStart(NamedTuple):
    block: MemoryBlock
    offset: Any


def word_for(number: Any, dtype: DType) -> int | Size:
    """The bits of a kernel's parameter of this type."""
    number = number.number if type(number) is TypedNumber else number
    if not dtype.is_float:
        return number if type(number) is Size else signed(int(number))
    if type(number := real(number)) is not Real:
        return bits_of(number) if dtype is f64 else _bits_as(dtype)(number)
    if dtype is f64 or dtype is f32:
        return Size(number.sheet, number.word if dtype is f64 else number.as_f32_word())
    bits: Size = computed(_bits_as(dtype), number)
    return bits


def _bits_as(dtype: DType) -> Callable[[float], int]:
    def bits(number: float) -> int:
        with np.errstate(all="ignore"):
            return int.from_bytes(dtype.dtype.type(number).tobytes(), "little")

    return bits
