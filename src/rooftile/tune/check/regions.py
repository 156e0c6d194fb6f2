"""Memory that the tuner watches: reading it, saving it and putting it back."""

from __future__ import annotations

import zlib
from dataclasses import dataclass

import numpy as np
from numpy.lib.array_utils import byte_bounds

from rooftile.runtime.device import DeviceView, Operand
from rooftile.runtime.operands import is_writeable, layout_of
from rooftile.runtime.overlap import overlap
from rooftile.tune.check.compare import Values, chunks, same_bits
from rooftile.tune.failures import require_room


def can_change(operand: Operand) -> bool:
    return is_writeable(operand) and 0 not in operand.shape


def read(operand: Operand) -> Values:
    """Its values on the host, with at least one axis. Host memory is not copied."""
    return np.atleast_1d(
        operand.device._read(operand) if isinstance(operand, DeviceView) else operand
    )


def write(operand: Operand, values: Values) -> None:
    if isinstance(operand, DeviceView):
        operand.device._write(operand, values.reshape(operand.shape))
    else:
        read(operand)[...] = values


def copy_of(operand: Operand) -> Values:
    require_room(operand.nbytes)
    return read(operand) if isinstance(operand, DeviceView) else read(operand).copy(order="K")


def checksum(values: Values) -> int:
    total = 0
    for at in chunks(values.shape):
        total = zlib.crc32(values[at].tobytes(), total)
    return total


def same_view(a: Operand, b: Operand) -> bool:
    return layout_of(a).__array_interface__ == layout_of(b).__array_interface__ and overlap(a, b)


def contains(outer: Operand, inner: Operand) -> bool:
    whole = layout_of(outer)
    (low, high), (start, end) = byte_bounds(whole), byte_bounds(layout_of(inner))
    if high - low == whole.nbytes and 0 not in whole.strides:  # it has no gaps
        return low <= start and end <= high and overlap(outer, inner)
    return same_view(outer, inner)


@dataclass(eq=False)
class ArraySpan:
    """Memory that the function may write, and what it held before."""

    name: str
    operand: Operand
    before: Values
    original: Operand | None = None  # the caller's memory, if `operand` is a copy of it
    own: Values | None = None  # the elements that the function writes, if others may write the rest
    written: bool = False  # by any run so far
    read_first: bool = False  # by a launch, before any had written it

    @classmethod
    def saving(cls, name: str, operand: Operand) -> ArraySpan:
        return cls(name, operand, copy_of(operand))

    def changed(self) -> bool:
        differs = not same_bits(read(self.operand), self.before)
        self.written |= differs
        return differs

    def restore(self) -> None:
        """Never writes an input, which another thread may be reading."""
        if self.own is not None:
            np.copyto(read(self.operand), self.before, where=self.own)
        elif self.written or self.changed():
            write(self.operand, self.before)
