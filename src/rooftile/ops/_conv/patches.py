"""The matrix of an image's patches (im2col), as a view. It is never in memory, but for a stage.

A GPU's units each ask for their own elements. A CPU packs a stage by copying runs: of pixels from
an image whose channels come first, and of channels from one whose channels come last.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Any

from rooftile.language import api as rt
from rooftile.language.values import known
from rooftile.ops._conv.window import Window, inside
from rooftile.tile import View
from rooftile.tile.boxes import Box, Int
from rooftile.tile.regions import nest
from rooftile.tile.sources import FunctionSource, Strided
from rooftile.tile.tiles import lanes


@rt.struct
class Patches:
    """Stands for an operand of a product, with `k` along one patch.

    With `channels_last` it is [group, m, k], and m counts the pixels of all the images. Otherwise
    it is [image, group, k, n], and n counts those of one.
    """

    x: Any  # [image, group, channel, *spatial]
    rows: Any  # None, or x as [image, group, *spatial] with the channels inside the last axis
    sizes: Any  # the result's spatial extents
    window: rt.Const[Window]
    channels_last: rt.Const[bool]
    by_tap: rt.Const[bool]  # whether k goes through all the channels of one tap before the next

    @property
    def dtype(self) -> Any:
        return self.x.dtype

    def __getitem__(self, batch: tuple[Int, ...]) -> View:
        def element(i: Int, j: Int, width: int = 0) -> Any:
            if not self.channels_last:
                return _elements(self, batch[1], [batch[0], *_unravel(j, self.sizes)], i, width)
            return _elements(self, batch[0], _unravel(i, (0, *self.sizes)), j, width)

        def along_pixels(k: Int, n: Int, width: int = 0) -> Any:
            return rt.vector([element(k, n + i) for i in range(width)]) if width else element(k, n)

        if self.channels_last:
            source = FunctionSource(element, ("m", "k"), self.dtype, "k")
            source.pack = lambda stage, box: _pack_channels(self, batch[0], stage, box)
        else:
            source = FunctionSource(along_pixels, ("k", "n"), self.dtype, "n")
            source.pack = lambda stage, box: _pack_pixels(self, self.x[batch], stage, box)
        return View(source)


def _unravel(flat: Int, extents: Sequence[Int]) -> list[Int]:
    """The index along each axis, with the last fastest. The first extent does not matter."""
    index = []
    for extent in reversed(extents[1:]):
        above = flat // extent
        index.append(flat - above * extent)
        flat = above
    return [flat, *reversed(index)] if extents else []


@rt.function
def _elements(patches: Patches, group: Int, pixel: Sequence[Int], k: Int, width: int) -> Any:
    """One element of a patch, or `width` of them along k."""
    x, window = patches.x[pixel[0], group], patches.window
    if patches.by_tap:
        tap, channel = _unravel(k, (0, x.shape[0]))
    else:
        channel, tap = _unravel(k, (0, math.prod(window.taps)))
    place = window.source(pixel[1:], _unravel(tap, window.taps))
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
        pixel = _unravel(start, extents)
        end = min(stop, start + extents[-1] - pixel[-1])
        yield start, end, pixel
        start = end


def _between(low: Int, high: Int, width: int) -> Any:
    """The mask of the lanes from `low` up to `high`, which may be any ints."""
    lane = rt.i32(rt.vector(range(width)))
    low, high = (rt.i32(rt.minimum(rt.maximum(n, 0), width)) for n in (low, high))
    return (lane >= low) & (lane < high)


@rt.function
def _pack_pixels(patches: Patches, x: rt.Tensor, stage: Strided, box: Box) -> None:
    """For each vector of pixels and each tap, one mask serves all the channels."""
    window, k, n = patches.window, box["k"], box["n"]
    width, channels, taps = min(lanes(), stage.panel), x.shape[0], math.prod(window.taps)
    stride = window.stride[-1]
    # Two whole vectors and a shuffle are much cheaper than a gather.
    spread = 2 if stride == 2 and known(x.strides[-1]) == x.dtype.itemsize else 1
    step, lane = stride // spread, rt.i32(rt.vector(range(width)))
    for first in range(n.origin, n.origin + rt.cdiv(n.length, stage.panel) * stage.panel, width):
        if first >= n.end:  # its sums go unused, but leftovers could be slow denormals
            for row in range(k.origin, k.end):
                stage.write({"k": row, "n": first}, {}, "n", rt.vector(0, width), True)
        for start, end, pixel in _row_pieces(first, min(first + width, n.end), patches.sizes):
            earlier = lane < rt.i32(start - first)
            own = _between(spread * (start - first), spread * (end - first), spread * width)
            corner = [*pixel[:-1], pixel[-1] - (start - first)]
            for index in nest([(0, count, 1) for count in window.taps]):
                tap = sum([i * math.prod(window.taps[a + 1 :]) for a, i in enumerate(index)])
                *place, column = window.source(corner, index)
                lines = x[(slice(None), *place, slice(column % step, None, step))]
                extent = lines.shape[1] if inside(place, x.shape[1:]) else column // step
                mask = own & _between(-(column // step), extent - column // step, spread * width)
                if patches.by_tap:
                    base, pitch = tap * channels, 1
                    low, high = max(k.origin - base, 0), min(k.end - base, channels)
                else:
                    base, pitch = tap, taps
                    low, high = [i // taps + (tap < i % taps) for i in (k.origin, k.end)]
                for channel in range(low, high):
                    at = {"k": base + channel * pitch, "n": first}
                    new = lines.load((channel, column // step), spread * width, mask)[::spread]
                    old = stage.read(at, {}, "n", width, True)
                    stage.write(at, {}, "n", rt.where(earlier, old, stage.dtype(new)), True)


@rt.function
def _pack_channels(patches: Patches, group: Int, stage: Strided, box: Box) -> None:
    """A run is one tap's channels, or with `rows` those of a whole row of taps."""
    x, window, m, k = patches.x, patches.window, box["m"], box["k"]
    joined, channels, width = patches.rows is not None, x.shape[2], lanes()
    outer = window.taps[:-1] if joined else window.taps
    length = channels * (window.taps[-1] if joined else 1)
    for start, end, (image, *pixel) in _row_pieces(m.origin, m.end, (0, *patches.sizes)):
        for run in range(k.origin // length, rt.cdiv(k.end, length)):
            low = max(run * length, k.origin)
            count, tap = min((run + 1) * length, k.end) - low, _unravel(run, outer)
            for row in range(start, end):
                here = [*pixel[:-1], pixel[-1] + (row - start)]
                place, offset = window.source(here, tap), low - run * length
                if joined:
                    line = patches.rows[(image, group, *place)]
                    offset += (here[-1] * window.stride[-1] - window.before[-1]) * channels
                else:
                    line = x[(image, group, slice(None), *place)]
                extent = line.shape[0] if inside(place, x.shape[3:]) else 0
                # A last vector may run into the next run's place, which is written afterwards.
                whole = min(count + width - 1, extent - offset, k.origin + k.size - low)
                whole = max(whole, 0) // width * width if offset >= 0 else 0
                for j in range(0, whole, width):
                    stage.write(
                        {"m": row, "k": low + j}, {}, "k", line.load(offset + j, width), True
                    )
                for j in range(whole, count, width):
                    values = line.load(
                        offset + j, width, _between(-offset - j, extent - offset - j, width)
                    )
                    room = _between(0, k.origin + k.size - low - j, width)
                    stage.write({"m": row, "k": low + j}, {}, "k", values, room)
