"""Arrays as lines of complex numbers: how the host describes them, and how a kernel reads them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

import rooftile as rt
from rooftile.ops._arguments import DType, Properties, device_for, dtype_of, restrided, scratch
from rooftile.ops._fft.roots import Parts

Ints = tuple[int, ...]

_FEW = 4  # lines that lie side by side, but fill no vector


@rt.struct
class RealPairs:
    """Real numbers, of which each two stand for a complex one."""

    floats: rt.Tensor  # [..., point, 2]

    @property
    def shape(self) -> Any:
        return self.floats.shape[:-1]


KernelLines: TypeAlias = "RealPairs | rt.Tensor"


@rt.function
def read(x: KernelLines, index: Ints, dtype: DType) -> Parts:
    """An element of `RealPairs`, or of a complex or a real tensor."""
    if isinstance(x, RealPairs):
        return Parts(dtype(x.floats[(*index, 0)]), dtype(x.floats[(*index, 1)]))
    found = x[index]
    if x.dtype.is_complex:
        return Parts(dtype(found.real), dtype(found.imag))
    return Parts(dtype(found), dtype(0))


@rt.function
def read_or_zero(x: KernelLines, line: Sequence[int], point: int, dtype: DType) -> Parts:
    """A line goes on with zeros."""
    return read(x, (*line, point), dtype) if point < x.shape[-1] else Parts(dtype(0), dtype(0))


@rt.function
def write(x: KernelLines, index: Ints, value: Parts) -> None:
    """A real tensor takes the real part."""
    if isinstance(x, RealPairs):
        x.floats[(*index, 0)], x.floats[(*index, 1)] = value.real, value.imag
    elif x.dtype.is_complex:
        x[index] = complex(value.real, value.imag)
    else:
        x[index] = value.real


class Signals(NamedTuple):
    """A view of `array`, as lines along its last axis. At least one axis comes before that."""

    array: rt.Tensor
    shape: Ints
    strides: Ints  # in bytes
    imag: int | None = None  # of `RealPairs`: the bytes from a real part to its imaginary one
    offset: int = 0

    @classmethod
    def of(cls, array: rt.Tensor) -> Signals:
        return cls(array, tuple(array.shape), tuple(array.strides))

    @classmethod
    def of_row(cls, table: rt.Tensor, row: int, length: int) -> Signals:
        """The start of a row of a table of roots."""
        stride, imag, size = table.strides
        return cls(table, (1, length), (stride, size), imag, row * stride)

    @property
    def length(self) -> int:
        return self.shape[-1]

    @property
    def part(self) -> DType:
        return dtype_of(self.array).part

    @property
    def properties(self) -> Properties:
        return device_for(self.array).properties

    @property
    def side_by_side(self) -> bool:
        """Whether the next line lies nearer than the next point, as a matrix's columns do."""
        return abs(self.strides[-2]) < abs(self.strides[-1]) and self.shape[-2] >= _FEW

    @property
    def is_real(self) -> bool:
        return self.imag is None and not dtype_of(self.array).is_complex

    def holds(self, part: DType) -> bool:
        """Whether it is made of floats of this type, which lie whole floats apart."""
        return self.part is part and all(stride % part.itemsize == 0 for stride in self.strides)

    def argument(self) -> KernelLines:
        if self.imag is None:
            view: rt.Tensor = restrided(self.array, self.shape, self.strides, self.offset)
            return view
        return RealPairs(
            restrided(self.array, (*self.shape, 2), (*self.strides, self.imag), self.offset)
        )

    def cropped(self, length: int) -> Signals:
        return self._replace(shape=(*self.shape[:-1], length))

    def paired(self) -> Signals:
        """Real lines of an even length, as complex ones of half that."""
        *others, stride = self.strides
        return self.cropped(self.length // 2)._replace(strides=(*others, 2 * stride), imag=stride)

    def split(self, rows: int) -> Signals:
        """Each line as a matrix with so many rows."""
        *others, stride = self.strides
        columns = self.length // rows
        shape, strides = (*self.shape[:-1], rows, columns), (*others, columns * stride, stride)
        return self._replace(shape=shape, strides=strides)

    def permuted(self, axes: Sequence[int]) -> Signals:
        shape, strides = (tuple([each[a] for a in axes]) for each in (self.shape, self.strides))
        return self._replace(shape=shape, strides=strides)

    def transposed(self) -> Signals:
        return self.permuted([*range(len(self.shape) - 2), -1, -2])

    def scratch(self, length: int, part: DType, real: bool = False) -> Signals:
        """As many lines, of this length, which lie the same way in memory."""
        dtype, (*others, lines, _) = part if real else np.dtype(f"c{2 * part.itemsize}"), self.shape
        if self.side_by_side:
            return Signals.of(scratch(self.array, (*others, length, lines), dtype)).transposed()
        return Signals.of(scratch(self.array, (*others, lines, length), dtype))
