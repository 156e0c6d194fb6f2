"""The matrix of an image's patches (im2col), as a view. It is never in memory, but for a stage.

A GPU's units each ask for their own elements. A CPU packs a stage by copying runs: of pixels from
an image whose channels come first, and of channels from one whose channels come last.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import rooftile as rt
from rooftile import tile
from rooftile.ops._arguments import unravel
from rooftile.ops._conv.window import Window, inside, places
from rooftile.tile import Region, View

Int = Any  # a Python int, or a kernel's


@rt.struct
class Patches:
    """Stands for an operand of a product, with `k` along one patch.

    With `channels_last` it is [group, m, k], and m counts the pixels of all the images. Otherwise
    it is [image, group, k, n], and n counts those of one.
    """

    x: Any  # [image, group, channel, *spatial]
    rows: Any  # None, or x as [image, group, *spatial] with the channels inside the last axis
    sizes: Any  # the result's spatial extents
    window: Window
    channels_last: rt.Const[bool]
    by_tap: rt.Const[bool]  # whether k goes through all the channels of one tap before the next
    dense_rows: rt.Const[bool]  # whether neighbours along the last axis are neighbours in memory

    @property
    def dtype(self) -> Any:
        return self.x.dtype

    def __getitem__(self, batch: tuple[Int, ...]) -> View:
        def element(i: Int, j: Int, width: int = 0) -> Any:
            if not self.channels_last:
                return _elements(self, batch[1], [batch[0], *unravel(j, self.sizes)], i, width)
            return _elements(self, batch[0], unravel(i, (0, *self.sizes)), j, width)

        def along_pixels(k: Int, n: Int, width: int = 0) -> Any:
            return rt.vector([element(k, n + i) for i in range(width)]) if width else element(k, n)

        if self.channels_last:
            pack = partial(_pack_channels, self, batch[0])
            return tile.view(element, "m", "k", dtype=self.dtype, vectors_along="k", pack=pack)
        pack = partial(_pack_pixels, self, self.x[batch])
        return tile.view(along_pixels, "k", "n", dtype=self.dtype, vectors_along="n", pack=pack)


@rt.function
def _elements(patches: Patches, group: Int, pixel: Sequence[Int], k: Int, width: int) -> Any:
    """One element of a patch, or `width` of them along k."""
    x, window = patches.x[pixel[0], group], patches.window
    if patches.by_tap:
        tap, channel = unravel(k, (0, x.shape[0]))
    else:
        channel, tap = unravel(k, (0, math.prod(window.taps)))
    place = window.source(pixel[1:], unravel(tap, window.taps))
    there, channels = inside(place, x.shape[1:]), x[(slice(None), *place)]
    if not width:
        return channels[channel] if there else x.dtype(0)
    if channel + width <= x.shape[0]:
        return channels.load(channel, width) if there else rt.vector(x.dtype(0), width)
    return rt.vector([_elements(patches, group, pixel, k + i, 0) for i in range(width)])


@rt.function
def _row_pieces(start: Int, stop: Int, extents: Sequence[Int]) -> Iterator[tuple[Int, Int, Any]]:
    """Cuts flat pixels where a row ends. Gives each piece's bounds, and its first pixel."""
    while start < stop:
        pixel = unravel(start, extents)
        end = min(stop, start + extents[-1] - pixel[-1])
        yield start, end, pixel
        start = end


def _between(low: Int, high: Int, width: int) -> Any:
    """The mask of the lanes from `low` up to `high`, which may be any ints."""
    lane = rt.i32(rt.vector(range(width)))
    low, high = (rt.i32(rt.minimum(rt.maximum(n, 0), width)) for n in (low, high))
    return (lane >= low) & (lane < high)


def _bounds(step: Region, axis: str) -> tuple[Int, Int]:
    return step.origin(axis), step.origin(axis) + step.size(axis)


def _channels_in(patches: Patches, step: Region, tap: Int) -> tuple[Int, Int, Int, int]:
    """The bounds of this tap's channels in a step, the row of its channel 0, and their distance."""
    channels, taps = patches.x.shape[2], math.prod(patches.window.taps)
    start, end = _bounds(step, "k")
    if patches.by_tap:
        base = tap * channels
        return rt.maximum(start - base, 0), rt.minimum(end - base, channels), base - start, 1
    low, high = (i // taps + (tap < i % taps) for i in (start, end))
    return low, high, tap - start, taps


@rt.function
def _pack_pixels(patches: Patches, x: rt.Tensor, stage: rt.Tensor, step: Region) -> None:
    """For a vector of pixels and a column of taps, one mask serves every row and channel."""
    window, width, panel = patches.window, rt.device_properties().vector_bytes // 4, stage.shape[2]
    (*rows, columns), (origin, stop) = window.taps, _bounds(step, "n")
    # Two whole vectors and a shuffle are much cheaper than a gather.
    spread = 2 if window.stride[-1] == 2 and patches.dense_rows else 1
    apart, wide = window.stride[-1] // spread, spread * width
    for offset in range(0, rt.cdiv(stop - origin, panel) * panel, width):
        first, own, lane = origin + offset, stage[offset // panel], offset % panel
        if first >= stop:  # its sums go unused, but leftovers could be slow denormals
            for row in range(step.size("k")):
                own.store((row, lane), rt.vector(0, width))
        for start, end, pixel in _row_pieces(first, min(first + width, stop), patches.sizes):
            piece = _between(spread * (start - first), spread * (end - first), wide)
            left = window.along_row(pixel[-1] - (start - first))
            for column in range(columns):
                at, phase = divmod(left + column * window.dilation[-1], apart)
                lines = x[..., phase::apart]
                mask = piece & _between(-at, lines.shape[-1] - at, wide)
                for index in places(rows):
                    place, tap = window.source(pixel, index), window.number((*index, column))
                    low, high, base, pitch = _channels_in(patches, step, tap)
                    for channel in range(low, high):
                        new, to = rt.vector(stage.dtype(0), width), (base + channel * pitch, lane)
                        if inside(place, x.shape[1:]):
                            run = lines.load((channel, *place, at), wide, mask)
                            new = stage.dtype(run[::spread])
                        # Each piece is zero in the others' lanes, and a masked store is slow.
                        own.store(to, new + own.load(to, width) if start > first else new)


@rt.function
def _pack_channels(patches: Patches, group: Int, stage: rt.Tensor, step: Region) -> None:
    """A run is one tap's channels, or with `rows` those of a whole row of taps."""
    x, window, width = patches.x, patches.window, rt.device_properties().vector_bytes // 4
    (top, bottom), (first, stop) = _bounds(step, "m"), _bounds(step, "k")
    joined, channels = patches.rows is not None, x.shape[2]
    outer = window.taps[:-1] if joined else window.taps
    length = channels * (window.taps[-1] if joined else 1)
    for start, end, (image, *pixel) in _row_pieces(top, bottom, (0, *patches.sizes)):
        for run in range(first // length, rt.cdiv(stop, length)):
            low, tap = max(run * length, first), unravel(run, outer) if outer else []
            count, room = min((run + 1) * length, stop) - low, first + stage.shape[2] - low
            # A last vector may reach into the place of the next run, which is written afterwards.
            whole = min(count + width - 1, room) // width * width
            for row in range(start, end):
                here, own = [*pixel[:-1], pixel[-1] + (row - start)], stage[0, row - top]
                place, at = window.source(here, tap), low - run * length
                if joined:
                    line = patches.rows[(image, group, *place)]
                    at += window.along_row(here[-1]) * channels
                else:
                    line = x[(image, group, slice(None), *place)]
                extent = line.shape[0] if inside(place, x.shape[3:]) else 0
                plain = whole if (at >= 0) & (at + whole <= extent) else 0
                for j in range(0, plain, width):
                    own.store(low - first + j, line.load(at + j, width))
                for j in range(plain, count, width):
                    values = line.load(at + j, width, _between(-at - j, extent - at - j, width))
                    own.store(low - first + j, values, _between(0, room - j, width))
