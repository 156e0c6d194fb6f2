"""Copies, compares and spoils arrays on their GPU, so that only a few words reach the host.

The arrays of one call have the same shape, and any layouts.
"""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from rooftile.ir.types import UNSIGNED, f32, f64, find_dtype, u32
from rooftile.language import api as rt
from rooftile.language.launch.kernel import Kernel
from rooftile.runtime.addresses import address_of
from rooftile.runtime.device import DeviceView
from rooftile.runtime.observe import unobserved
from rooftile.runtime.operands import allocate, as_parts, as_strided, layout_of
from rooftile.runtime.settings import recorded_by
from rooftile.tune.check.compare import Allowance, Values, is_inexact, poison_for

_WORD = 4
_PART_OF_COMPLEX = 0.7  # if both parts are within this much of an allowance, so is the whole


@rt.kernel(checked=False)
def _copy(source: rt.Tensor, target: rt.Tensor) -> None:
    at = rt.position()
    target[at] = source[at]


@rt.kernel(checked=False)
def _find_difference(a: rt.Tensor, b: rt.Tensor, found: rt.Tensor) -> None:
    at = rt.position()
    found[0] |= rt.u32(a[at] != b[at])


@rt.kernel(checked=False)
def _add_hashes(words: rt.Tensor, total: rt.Tensor) -> None:
    at = rt.position()
    mixed = rt.u32(words[at])
    for index in rt.unroll(at):
        mixed = (mixed ^ rt.u32(index)) * rt.u32(0x9E3779B1)
        mixed = (mixed ^ (mixed >> 15)) * rt.u32(0x85EBCA77)
    total[0] += mixed


@rt.kernel(checked=False)
def _find_stray(
    got: rt.Tensor,
    want: rt.Tensor,
    start: rt.Tensor | None,
    relative: Any,
    floor: Any,
    absolute: Any,
    rounding: Any,
    found: rt.Tensor,
) -> None:
    at, wide = rt.position(), relative.dtype
    x, y = wide(got[at]), wide(want[at])
    error = abs(x - y)
    close = (error <= relative * rt.maximum(abs(y), floor) + absolute) & (abs(y) < math.inf)
    if start is not None:
        close &= (x != wide(start[at])) | (error <= rounding * abs(y))
    found[0] |= rt.u32(not (close | (x == y) | ((x != x) & (y != y))))


@rt.function
def _computable(x: Any) -> Any:
    return rt.f32(x) if x.dtype.is_narrow_float else x


@rt.kernel(checked=False)
def _spoil(target: rt.Tensor, want: rt.Tensor, usual: Any, other: Any) -> None:
    at = rt.position()
    value = _computable(want[at])
    target[at] = other if (value != value) | (value == _computable(usual)) else usual


@rt.kernel(checked=False)
def _take_census(x: rt.Tensor, first: Any, counts: rt.Tensor) -> None:
    value, first = _computable(x[rt.position()]), _computable(first)
    counts[0] += rt.u32(value != 0)
    counts[1] += rt.u32((value != 0) & (value - value == 0 if x.dtype.is_float else True))
    counts[2] += rt.u32((value != first) & ((value == value) | (first == first)))


class Census(NamedTuple):
    not_zero: int
    finite_and_not_zero: int
    unlike_the_first: int


def _merged(*views: DeviceView) -> list[DeviceView]:
    """The same pairing of elements on the fewest axes, with the densest last."""
    layouts = [layout_of(view) for view in views]
    merged = np.nditer(layouts, order="K").itviews
    return [
        as_strided(view, new.shape or (1,), new.strides or (0,), address_of(new) - address_of(old))
        for view, old, new in zip(views, layouts, merged, strict=True)
    ]


def _merged_reals(*views: DeviceView) -> list[DeviceView]:
    return _merged(*(as_parts(view) if view.dtype.kind == "c" else view for view in views))


def _bits(*views: DeviceView) -> list[DeviceView]:
    """As unsigned ints, which are words wherever the layouts allow that."""
    merged = _merged_reals(*views)
    size, shape = merged[0].dtype.itemsize, merged[0].shape
    starts = [n for view in merged for n in (view.offset, *view.strides[:-1])]
    is_dense = all(view.strides[-1] == size for view in merged)
    if is_dense and not any(n % _WORD for n in (*starts, shape[-1] * size)):
        shape, kept = (*shape[:-1], shape[-1] * size // _WORD), len(shape) - 1
    elif size > _WORD:
        shape, kept = (*shape, size // _WORD), len(shape)
    else:
        return [replace(view, dtype=UNSIGNED[8 * size].dtype) for view in merged]
    return [
        replace(view, shape=shape, strides=(*view.strides[:kept], _WORD), dtype=u32.dtype)
        for view in merged
    ]


def _launch(kernel: Kernel, first: DeviceView, *others: Any, totals: int = 0) -> list[int]:
    """With `totals`, the kernel's last argument is that many words, which are returned."""
    device = first.device
    with unobserved(), recorded_by(None):
        if not totals:
            kernel.over(first.shape)(first, *others)
            return []
        device._write(words := allocate(device, (totals,), u32), np.zeros(totals, np.uint32))
        kernel.over(first.shape)(first, *others, words)
        return list(device._read(words).tolist())


def copy(source: DeviceView, target: DeviceView) -> None:
    _launch(_copy, *_bits(source, target))


def copy_of(source: DeviceView) -> DeviceView:
    """Dense and row-major."""
    dtype = find_dtype(source.dtype)
    assert dtype is not None
    made = allocate(source.device, source.shape, dtype)
    assert isinstance(made, DeviceView)
    copy(source, made)
    return made


def every(step: int, view: DeviceView) -> Values:
    """`view.flat[::step]`, on the host."""
    dense = view if layout_of(view).flags.c_contiguous else copy_of(view)
    some = as_strided(dense, (-(-view.size // step),), (step * view.dtype.itemsize,))
    return view.device._read(copy_of(some))


def same_bits(a: DeviceView, b: DeviceView) -> bool:
    return not _launch(_find_difference, *_bits(a, b), totals=1)[0]


def checksum(view: DeviceView) -> int:
    return _launch(_add_hashes, *_bits(view), totals=1)[0]


def all_close(
    got: DeviceView, want: DeviceView, start: DeviceView | None, allowance: Allowance
) -> bool:
    """Of floats. If it says so, so would `Comparison`, which is the judge where it does not."""
    x, y, *began = _merged_reals(got, want, *filter(None, [start]))
    wide = f64 if 8 in (x.dtype.itemsize, y.dtype.itemsize) else f32
    share = _PART_OF_COMPLEX if got.dtype.kind == "c" else 1
    relative, floor, absolute, rounding = allowance
    with np.errstate(all="ignore"):
        numbers = map(wide.dtype.type, (share * relative, floor, share * absolute, rounding))
        return not _launch(_find_stray, x, y, began[0] if began else None, *numbers, totals=1)[0]


def spoil(target: DeviceView, expected: DeviceView) -> None:
    """As `poison_for`."""
    target, expected = _merged(target, expected)
    usual = poison_for(np.zeros(1, target.dtype))
    other = np.ones(1, target.dtype) if is_inexact(target.dtype) else poison_for(usual)
    _launch(_spoil, target, expected, usual[0], other[0])


def census(view: DeviceView) -> Census:
    """Of an array that is not complex."""
    first = view.device._read(as_strided(view, (1,), (0,)))[0]
    return Census(*_launch(_take_census, *_merged(view), first, totals=len(Census._fields)))
