"""Memory that the tuner watches: reading it, saving it and putting it back."""

from __future__ import annotations

import math
import zlib
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.lib.array_utils import byte_bounds

from rooftile.errors import DeviceError
from rooftile.runtime.device import DeviceView, Operand
from rooftile.runtime.operands import is_writeable, layout_of
from rooftile.runtime.overlap import overlap
from rooftile.tune.check.compare import (
    Comparison,
    Tolerance,
    Values,
    chunks,
    is_inexact,
    same_bits,
    sampling_step,
)
from rooftile.tune.failures import is_fatal, require_room

_LEAST_DEVICE_BYTES = 4 << 20  # less is read back sooner than a kernel is compiled
_MOST_AXES = 14  # a kernel's 16, less those that complex numbers and words add
_LEAST_SCALE = 1e-30  # below it, a GPU may take an error for zero


def can_change(operand: Operand) -> bool:
    return is_writeable(operand) and 0 not in operand.shape


def read(operand: Operand) -> Values:
    """Its values on the host, with at least one axis. Host memory is not copied."""
    return np.atleast_1d(
        operand.device._read(operand) if isinstance(operand, DeviceView) else operand
    )


def stays_on_device(*operands: Operand | None) -> bool:
    """Whether these arrays are better worked on by their GPU than read back."""
    first, *others = (operand for operand in operands if operand is not None)
    if not (isinstance(first, DeviceView) and _LEAST_DEVICE_BYTES <= first.nbytes):
        return False
    alike = (isinstance(x, DeviceView) and x.device is first.device for x in others)
    return all(alike) and 0 < len(first.shape) <= _MOST_AXES and first.size < 2**31


def kernels() -> Any:
    from rooftile.tune.check import on_device  # on demand, as it loads the compiler

    return on_device


def write(operand: Operand, source: Operand) -> None:
    if stays_on_device(operand, source):
        kernels().copy(source, operand)
    elif isinstance(operand, DeviceView):
        operand.device._write(operand, read(source).reshape(operand.shape))
    else:
        read(operand)[...] = read(source)


def copy_of(operand: Operand) -> Operand:
    """A large array's copy is on its GPU, if there is room for it. Otherwise it is as `read`'s."""
    if stays_on_device(operand):
        try:
            made: Operand = kernels().copy_of(operand)
            return made
        except DeviceError as error:
            if is_fatal(error):
                raise
    require_room(operand.nbytes)
    return read(operand) if isinstance(operand, DeviceView) else read(operand).copy(order="K")


def are_equal(a: Operand, b: Operand) -> bool:
    """Bit for bit."""
    return bool(kernels().same_bits(a, b)) if stays_on_device(a, b) else same_bits(read(a), read(b))


def checksum(operand: Operand) -> int:
    if stays_on_device(operand):
        return int(kernels().checksum(operand))
    total, values = 0, read(operand)
    for at in chunks(values.shape):
        total = zlib.crc32(values[at].tobytes(), total)
    return total


def surely_passes(
    got: Operand, want: Operand, tolerance: Tolerance, start: Operand | None = None
) -> bool:
    """What their GPU can tell. Where it has a doubt, or there is none, the host must compare."""
    if not stays_on_device(got, want, start):
        return False
    floats = is_inexact(got.dtype) and is_inexact(want.dtype)
    if not floats or (got.dtype.kind == "c") != (want.dtype.kind == "c"):
        return got.dtype == want.dtype and are_equal(got, want)
    sample = kernels().every(sampling_step(want.size), want)
    allowance = Comparison(sample, got.dtype, tolerance).allowance(got.dtype)
    if 0 < allowance.floor < _LEAST_SCALE or not (allowance.relative or allowance.absolute):
        return got.dtype == want.dtype and are_equal(got, want)
    start = start if allowance.rounding < math.inf else None
    return bool(kernels().all_close(got, want, start, allowance))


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
    before: Operand
    original: Operand | None = None  # the caller's memory, if `operand` is a copy of it
    own: Values | None = None  # the elements that the function writes, if others may write the rest
    written: bool = False  # by any run so far
    read_first: bool = False  # by a launch, before any had written it

    @classmethod
    def saving(cls, name: str, operand: Operand) -> ArraySpan:
        return cls(name, operand, copy_of(operand))

    def changed(self) -> bool:
        differs = not are_equal(self.operand, self.before)
        self.written |= differs
        return differs

    def restore(self) -> None:
        """Never writes an input, which another thread may be reading."""
        if self.own is not None:
            np.copyto(read(self.operand), read(self.before), where=self.own)
        elif self.written or self.changed():
            write(self.operand, self.before)
