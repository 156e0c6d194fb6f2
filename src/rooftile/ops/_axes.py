"""Merges axes on the host, so that arrays of any rank and strides share a few kernels.

Kernels see an array as lines along its last axis, with at least one axis before that.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from rooftile.ops._arguments import Call

Ints = tuple[int, ...]

_SHORT = 32  # a line of fewer elements is not worth its start and end


class Axis(NamedTuple):
    extent: int
    strides: Ints  # in bytes, for each array


def _axes(shape: Ints, strides: Sequence[Ints], chosen: Iterable[int]) -> list[Axis]:
    return [Axis(shape[i], tuple(each[i] for each in strides)) for i in chosen]


def _collapse(axes: list[Axis], keep_order: bool = False) -> list[Axis]:
    if not keep_order:
        axes = sorted(axes, key=lambda axis: -abs(axis.strides[0]))
    merged: list[Axis] = []
    for extent, strides in axes:
        if merged and merged[-1].strides == tuple(extent * stride for stride in strides):
            merged[-1] = Axis(merged[-1].extent * extent, strides)
        elif extent != 1:
            merged.append(Axis(extent, strides))
    return merged


def _pop_line(axes: list[Axis], itemsizes: Ints, keep_order: bool) -> Axis:
    """Take the finest axis, or the longest if the finest is short."""
    if not axes:
        return Axis(1, itemsizes)
    if keep_order or axes[-1].extent >= _SHORT:
        return axes.pop()
    return axes.pop(max(range(len(axes)), key=lambda i: axes[i].extent))


def _single(line: Axis) -> Axis:
    """The axis of just one line, with the strides that it has in a dense array."""
    return Axis(1, tuple(max(line.extent, 2) * abs(stride) for stride in line.strides))


def _views(axes: list[Axis]) -> tuple[Ints, ...]:
    return tuple(axis.extent for axis in axes), *zip(*(a.strides for a in axes), strict=True)


def as_lines(call: Call, axis: int, *arrays: Any) -> list[Any]:
    """Views with `axis` last, of arrays whose shapes differ along no other."""
    shape = arrays[0].shape
    others = _axes(shape, [x.strides for x in arrays], range(len(shape)))
    line = others.pop(axis) if shape else Axis(1, (0,) * len(arrays))
    (*counts, _), *strides = _views([*(_collapse(others) or [_single(line)]), line])
    pairs = zip(arrays, strides, strict=True)
    return [call.view(x, (*counts, x.shape[axis] if shape else 1), own) for x, own in pairs]


def as_elements(call: Call, keep_order: bool, *arrays: Any) -> list[Any]:
    """As `as_lines`, for an op that does not mind where its lines run."""
    shape, itemsizes = arrays[0].shape, tuple(x.dtype.itemsize for x in arrays)
    others = _collapse(_axes(shape, [x.strides for x in arrays], range(len(shape))), keep_order)
    line = _pop_line(others, itemsizes, keep_order)
    shape, *strides = _views([*(others or [_single(line)]), line])
    return [call.view(x, shape, own) for x, own in zip(arrays, strides, strict=True)]


def reduced(
    shape: Ints, strides: Ints, axes: Ints, out_strides: Ints, itemsizes: Ints, keep_order: bool
) -> tuple[Ints, ...]:
    """The shape and strides of the input, and then of the output.

    The input's axes become: reduced axes that merge with no other, kept axes, and the line.
    """
    others = [i for i in range(len(shape)) if i not in axes]
    if len(out_strides) > len(others):  # keepdims
        out_strides = tuple(out_strides[i] for i in others)
    pairs = zip(others, out_strides, strict=True)
    kept = _collapse([Axis(shape[i], (strides[i], stride)) for i, stride in pairs])
    outer = _collapse(_axes(shape, [strides], axes), keep_order)
    if 0 in shape:
        outer = [Axis(0, itemsizes[:1])]
    line = _pop_line(outer, itemsizes[:1], keep_order)
    kept = kept or [Axis(1, (*_single(line).strides, itemsizes[1]))]
    source = [*outer, *(Axis(extent, both[:1]) for extent, both in kept), line]
    return *_views(source), *_views([Axis(extent, both[1:]) for extent, both in kept])
