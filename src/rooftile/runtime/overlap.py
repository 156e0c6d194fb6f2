"""Whether arrays share memory. Asked of stand-ins, the answer becomes a guard."""

from __future__ import annotations

import math
from functools import partial
from typing import Any

import numpy as np

from rooftile.runtime.addresses import address_of, array_at
from rooftile.runtime.device import DeviceView
from rooftile.runtime.operands import ArrayView, layout_of
from rooftile.runtime.symbolic.arrays import StandIn, span_of
from rooftile.runtime.symbolic.numbers import Size, computed, value_of, word_of

_WORK = 10_000  # steps spent on an exact answer, before "they may" has to do


def overlap(a: ArrayView, b: ArrayView) -> bool:
    """Whether two arrays may share a byte."""
    if isinstance(a, StandIn) or isinstance(b, StandIn):
        assert isinstance(a, StandIn) and isinstance(b, StandIn)
        return _stand_ins_overlap(a, b)
    if isinstance(a, DeviceView) or isinstance(b, DeviceView):
        if not (isinstance(a, DeviceView) and isinstance(b, DeviceView) and a.device is b.device):
            return False
        if a.memory is not b.memory and not hasattr(a.memory, "address"):
            return False
        a, b = layout_of(a), layout_of(b)
    try:
        return bool(np.shares_memory(a, b, _WORK))  # type: ignore[arg-type]
    except (np.exceptions.TooHardError, OverflowError):
        return True


def same_elements(a: ArrayView, b: ArrayView) -> bool:
    """Whether each element of one is the element of the other that has the same index."""
    if a is b:
        return True
    if not overlap(a, b) or a.dtype != b.dtype or a.shape != b.shape:
        return False
    steps = zip(a.strides, b.strides, a.shape, strict=True)
    return _distance(a, b) == 0 and all(left == right or n == 1 for left, right, n in steps)


def _distance(a: Any, b: Any) -> Any:
    """The bytes from the first element of `a` to that of `b`, which lie in one memory."""
    if not isinstance(a, StandIn):
        return address_of(layout_of(b)) - address_of(layout_of(a))
    return b.offset - a.offset + (0 if a.block is b.block else b.block.start - a.block.start)


def _stand_ins_overlap(a: StandIn, b: StandIn) -> bool:
    first, second = a.block, b.block
    if first is not second:
        if not (first.given and second.given) or _memory_kind(a) is not _memory_kind(b):
            return False
        if first.identity is not None:
            one, other = first.identity, second.identity
            if _are_apart((one, one + 1), (other, other + 1)):
                return False
            _ = one == other
    if 0 in a.shape or 0 in b.shape:
        return False
    spans = []
    for x in (a, b):
        start = x.offset if first is second else x.block.start + x.offset
        spans.append(tuple([start + end for end in span_of(x.shape, x.strides, x.itemsize)]))
    if _are_apart(*spans):
        return False
    if value_of(distance := _distance(a, b)) == 0:
        return bool(distance == 0)
    layouts = partial(_layouts_overlap, a.dtype, b.dtype, a.ndim, b.ndim)
    return bool(computed(layouts, distance, *a.shape, *a.strides, *b.shape, *b.strides))


def _memory_kind(x: StandIn) -> object:
    return x.operand.device if isinstance(x.operand, DeviceView) else None


def _are_apart(first: tuple[Any, ...], second: tuple[Any, ...]) -> bool:
    """If so, a guard keeps them apart, in whichever order. If not, there is no guard yet."""
    ends = (*first, *second)
    low, high, other_low, other_high = map(value_of, ends)
    if high > other_low and other_high > low:
        return False
    if sheet := next((end.sheet for end in ends if type(end) is Size), None):
        sheet.require_apart(*[word_of(sheet, end) for end in ends])
    return True


def _layouts_overlap(
    first: np.dtype[Any], second: np.dtype[Any], rank: int, other_rank: int, distance: int, *n: int
) -> bool:
    a, b = n[: 2 * rank], n[2 * rank :]
    return overlap(
        array_at(1 << 62, np.empty(0, first), a[:rank], a[rank:], False),
        array_at((1 << 62) + distance, np.empty(0, second), b[:other_rank], b[other_rank:], False),
    )


def overlaps_itself(x: ArrayView) -> bool:
    """Whether two of an array's elements may share a byte, as those of a broadcast array do."""
    if (isinstance(x, np.ndarray) and x.flags.forc) or 0 in x.shape:
        return False
    if isinstance(x, StandIn) and x.is_whole and not x.block.given:
        return False
    span = itemsize = x.dtype.itemsize
    axes = [(abs(stride), n) for stride, n in zip(x.strides, x.shape, strict=True)]
    for stride, extent in sorted(axes, key=lambda axis: (value_of(axis[0]), value_of(axis[1]))):
        if stride < span and extent > 1:
            return bool(computed(partial(_elements_meet, itemsize), *x.shape, *x.strides))
        span = span + stride * (extent - 1)
    return False  # each axis steps over all of the finer ones


def _elements_meet(itemsize: int, *sizes: int) -> bool:
    shape, strides = sizes[: len(sizes) // 2], sizes[len(sizes) // 2 :]
    if math.prod(shape) > _WORK:
        return True
    offsets = np.zeros(1, np.int64)
    for stride, extent in zip(strides, shape, strict=True):
        offsets = np.add.outer(offsets, stride * np.arange(extent)).ravel()
    return bool((np.diff(np.sort(offsets)) < itemsize).any())
