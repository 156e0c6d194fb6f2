"""Buffers, and views of them. Strides and offsets count elements."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from rooftile.ops._arguments import DType
from rooftile.torch.compiler.sizes import (
    Extent,
    Extents,
    dense_strides_in,
    matching_runs,
    plain,
    same,
)


@dataclass(eq=False)
class TensorMemory:
    """An input's memory, or a dense array. Nothing reads an element before its only write."""

    dtype: DType
    shape: Extents
    constant: bool = False  # whether it follows from frozen weights alone
    leaves: bool = False  # whether torch has it, or will get it
    leads: bool = False  # whether what is computed from it should take its layout


class StridedView(NamedTuple):
    """With no storage, each element is its own offset: a count."""

    storage: TensorMemory | None
    shape: Extents
    strides: Extents
    offset: Extent = 0
    indexed: tuple[tuple[Extent, Extent], ...] = ()  # the extents and strides that data picks from

    @classmethod
    def whole(cls, storage: TensorMemory) -> StridedView:
        return cls(
            storage, storage.shape, dense_strides_in(storage.shape, range(len(storage.shape)))
        )

    def permuted(self, axes: Sequence[int]) -> StridedView:
        shape, strides = (tuple(sizes[axis] for axis in axes) for sizes in self[1:3])
        return self._replace(shape=shape, strides=strides)

    def expanded(self, shape: Extents) -> StridedView:
        own = (0 if n == 1 else step for n, step in zip(self.shape, self.strides, strict=True))
        return self._replace(shape=shape, strides=(*[0] * (len(shape) - len(self.shape)), *own))

    def sliced(self, axis: int, start: Extent, length: Extent, step: Extent = 1) -> StridedView:
        stride = self.strides[axis]
        return self._replace(
            shape=with_item(self.shape, axis, plain(length)),
            strides=with_item(self.strides, axis, plain(stride * step)),
            offset=plain(self.offset + start * stride),
        )

    def windowed(self, axis: int, count: Extent, step: int, taps: int, spacing: int) -> StridedView:
        """`count` windows along an axis. A new last axis runs through each."""
        starts = self.sliced(axis, 0, count, step)
        inside = plain(self.strides[axis] * spacing)
        return starts._replace(shape=(*starts.shape, taps), strides=(*starts.strides, inside))

    def reshaped(self, shape: Extents) -> StridedView | None:
        """None if no view has that shape."""
        strides: list[Extent] = [0] * len(shape)
        for old, new in matching_runs(self.shape, shape):
            if not all(map(self.follows, old, old[1:])):
                return None
            step = self.strides[old[-1]]
            for axis in reversed(new):
                strides[axis], step = step, plain(step * shape[axis])
        return self._replace(shape=shape, strides=tuple(strides))

    def follows(self, outer: int, inner: int) -> bool:
        """Whether the two axes can be taken as one."""
        return same(self.strides[outer], self.shape[inner] * self.strides[inner])

    def varies_along(self, axis: int) -> bool:
        return self.shape[axis] != 1 and self.strides[axis] != 0

    def sizes(self) -> list[Extent]:
        return [
            *self.shape,
            *self.strides,
            self.offset,
            *(n for pair in self.indexed for n in pair),
        ]


def with_item(sizes: Extents, axis: int, size: Extent) -> Extents:
    return (*sizes[:axis], size, *sizes[axis + 1 :])


def inverse(order: Sequence[int]) -> tuple[int, ...]:
    return tuple(sorted(range(len(order)), key=order.__getitem__))


def merged_axes(views: Sequence[StridedView], axes: Sequence[int]) -> list[tuple[Extent, int]]:
    """Joins neighbours where every view allows it. Gives each run's length and its fastest axis."""
    shape = views[0].shape
    runs: list[tuple[Extent, int]] = []
    for axis in axes:
        if shape[axis] == 1:
            continue
        if runs and all(view.follows(runs[-1][1], axis) for view in views):
            runs[-1] = plain(runs[-1][0] * shape[axis]), axis
        else:
            runs.append((shape[axis], axis))
    return runs


def along(view: StridedView, runs: Sequence[tuple[Extent, int]]) -> StridedView:
    """With the axes that `merged_axes` gave."""
    strides = tuple(view.strides[axis] for _, axis in runs)
    return view._replace(shape=tuple(length for length, _ in runs), strides=strides)
