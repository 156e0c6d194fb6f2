"""The matrix of an image's patches (im2col), as a view. It is never in memory, but for a stage.

A GPU's units each ask for their own elements. A CPU packs a stage by copying runs: of pixels from
an image whose channels come first, and of channels from one whose channels come last.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Any

from rooftile.language import api as rt
from rooftile.language.core.values import known
from rooftile.ops._conv.window import Window, inside
from rooftile.tile import View
from rooftile.tile.kernel.lowering import lanes
from rooftile.tile.kernel.regions import nest
from rooftile.tile.kernel.sources import FunctionSource
from rooftile.tile.partition.boxes import Box, Int, Span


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


def _ravel(index: Sequence[Int], extents: Sequence[int]) -> Int:
    return sum(i * math.prod(extents[axis + 1 :]) for axis, i in enumerate(index))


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


def _channels_in(patches: Patches, k: Span, tap: Int) -> tuple[Int, Int, Int, int]:
    """The bounds of this tap's channels in a step, the k of its channel 0, and their distance."""
    channels, taps = patches.x.shape[2], math.prod(patches.window.taps)
    if patches.by_tap:
        base = tap * channels
        return rt.maximum(k.origin - base, 0), rt.minimum(k.end - base, channels), base, 1
    low, high = (i // taps + (tap < i % taps) for i in (k.origin, k.end))
    return low, high, tap, taps


@rt.function
def _pack_pixels(patches: Patches, x: rt.Tensor, stage: Any, box: Box) -> None:
    """For a vector of pixels and a column of taps, one mask serves every row and channel."""
    window, k, n, width = patches.window, box["k"], box["n"], lanes()
    *rows, columns = window.taps
    # Two whole vectors and a shuffle are much cheaper than a gather.
    spread = 2 if window.stride[-1] == 2 and known(x.strides[-1]) == x.dtype.itemsize else 1
    step, wide = window.stride[-1] // spread, spread * width
    for first in range(n.origin, n.origin + rt.cdiv(n.length, stage.panel) * stage.panel, width):
        if first >= n.end:  # its sums go unused, but leftovers could be slow denormals
            for row in range(k.origin, k.end):
                stage.write({"k": row, "n": first}, {}, "n", rt.vector(0, width), True)
        for start, end, pixel in _row_pieces(first, min(first + width, n.end), patches.sizes):
            own = _between(spread * (start - first), spread * (end - first), wide)
            left = window.along_row(pixel[-1] - (start - first))
            for column in range(columns):
                at, phase = divmod(left + column * window.dilation[-1], step)
                lines = x[..., phase::step]
                mask = own & _between(-at, lines.shape[-1] - at, wide)
                for index in nest([(0, count, 1) for count in rows]):
                    place = window.source(pixel, index)
                    tap = _ravel((*index, column), window.taps)
                    low, high, base, pitch = _channels_in(patches, k, tap)
                    for channel in range(low, high):
                        new = rt.vector(stage.dtype(0), width)
                        if inside(place, x.shape[1:]):
                            new = stage.dtype(
                                lines.load((channel, *place, at), wide, mask)[::spread]
                            )
                        corner = {"k": base + channel * pitch, "n": first}
                        # Each piece is zero in the others' lanes, and a masked store is slow.
                        if start > first:
                            new += stage.read(corner, {}, "n", width, True)
                        stage.write(corner, {}, "n", new, True)


@rt.function
def _pack_channels(patches: Patches, group: Int, stage: Any, box: Box) -> None:
    """A run is one tap's channels, or with `rows` those of a whole row of taps."""
    x, window, m, k = patches.x, patches.window, box["m"], box["k"]
    joined, channels, width = patches.rows is not None, x.shape[2], lanes()
    outer = window.taps[:-1] if joined else window.taps
    length = channels * (window.taps[-1] if joined else 1)
    for start, end, (image, *pixel) in _row_pieces(m.origin, m.end, (0, *patches.sizes)):
        for run in range(k.origin // length, rt.cdiv(k.end, length)):
            low, tap = max(run * length, k.origin), _unravel(run, outer)
            count, room = min((run + 1) * length, k.end) - low, k.origin + k.size - low
            # A last vector may reach into the place of the next run, which is written afterwards.
            whole = min(count + width - 1, room) // width * width
            for row in range(start, end):
                here = [*pixel[:-1], pixel[-1] + (row - start)]
                place, at = window.source(here, tap), low - run * length
                if joined:
                    line = patches.rows[(image, group, *place)]
                    at += window.along_row(here[-1]) * channels
                else:
                    line = x[(image, group, slice(None), *place)]
                extent = line.shape[0] if inside(place, x.shape[3:]) else 0
                plain = whole if (at >= 0) & (at + whole <= extent) else 0
                for j in range(0, plain, width):
                    stage.write({"m": row, "k": low + j}, {}, "k", line.load(at + j, width), True)
                for j in range(plain, count, width):
                    values = line.load(at + j, width, _between(-at - j, extent - at - j, width))
                    fits = _between(0, room - j, width)
                    stage.write({"m": row, "k": low + j}, {}, "k", values, fits)
