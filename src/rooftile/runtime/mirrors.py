"""Arrays that are laid out as another is, and the copying and zeroing of views, on any device.

The views are a launch's values, so they hold no complex numbers.
"""

from __future__ import annotations

import math
from functools import cache, reduce
from typing import Any

import numpy as np

from rooftile.errors import LaunchError
from rooftile.ir.builder import Builder
from rooftile.ir.nodes import Buffer, Op, Program
from rooftile.ir.types import UNSIGNED, DType, find_dtype, i32, i64
from rooftile.runtime.device import Device, DeviceView, Executable, Operand
from rooftile.runtime.operands import allocate, as_strided
from rooftile.runtime.symbolic.arrays import span_of

_WIDEST_ACCESS = 16  # bytes


def blank_like(
    view: Operand, device: Device, dtype: DType | np.dtype[Any] | None = None
) -> Operand:
    """An array with the shape of `view` and its strides in elements. Its elements are not set."""
    element = find_dtype(view.dtype if dtype is None else dtype)
    assert element is not None
    old, new = view.dtype.itemsize, element.itemsize
    if old != new and any(stride % old for stride in view.strides):
        raise LaunchError(
            f"an array of {view.dtype} whose strides {view.strides} are not whole elements has no "
            f"like of {element}: pass a copy"
        )
    strides = tuple([stride * new // old for stride in view.strides])
    low, high = (0, 0) if 0 in view.shape else span_of(view.shape, strides, new)
    first = -(low - low % _WIDEST_ACCESS)
    memory = allocate(device, (-(-(first + high) // new),), element)
    return as_strided(memory, view.shape, strides, first)


def copy_of(view: Operand, device: Device) -> Operand:
    """A copy with the same strides."""
    made = blank_like(view, device)
    once = [n if stride else min(n, 1) for n, stride in zip(view.shape, view.strides, strict=True)]
    if tuple(once) == view.shape:
        copy(view, made, device)
    else:  # a broadcast
        copy(as_strided(view, once, view.strides), as_strided(made, once, view.strides), device)
    return made


def copy(source: Operand, target: Operand, device: Device) -> None:
    """They have one shape and one dtype, and share no memory."""
    if isinstance(target, np.ndarray):
        target[...] = source
    else:
        assert isinstance(source, DeviceView)
        _move(device, source, target)


def zero(view: Operand, device: Device) -> None:
    if isinstance(view, np.ndarray):
        view[...] = 0
    else:
        _move(device, view)


def _move(device: Device, *views: DeviceView) -> None:
    shape, size = views[0].shape, views[0].dtype.itemsize
    if 0 in shape:
        return
    if not shape:
        views = tuple([as_strided(view, (1,), (size,)) for view in views])
    alignment = math.gcd(size, *[n for view in views for n in (view.offset, *view.strides)])
    _mover(device, len(views), size, len(shape) or 1, alignment)(shape or (1,), *views)


@cache
def _mover(device: Device, count: int, itemsize: int, rank: int, alignment: int) -> Executable:
    """Launch it over the views' shape, with a source and a target, or with one view to zero."""
    dtype = UNSIGNED[8 * itemsize]
    *sources, target = (
        Buffer(name, "global", dtype, (), (False,) * rank, alignment)
        for name in ("from", "to")[-count:]
    )
    program = Program(
        "copy" if sources else "zero",
        [*sources, target],
        plane_dim=device.properties.plane_dim,
        over_rank=rank,
        index=i64 if i64 in device.properties.dtypes else i32,
    )
    b = Builder(program)

    def offset(buffer: Buffer) -> Op:
        terms = [
            b.apply("mul", b.leaf("position", axis), b.leaf("stride", (buffer, axis)))
            for axis in range(rank)
        ]
        return reduce(lambda x, y: b.apply("add", x, y), terms)

    value = b.load(sources[0], offset(sources[0])) if sources else b.const(0, dtype)
    b.store(target, offset(target), value)
    return device._load(program)
