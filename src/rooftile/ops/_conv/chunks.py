"""Convolution on matrix instructions, whose stages are filled by copies of 16 bytes of channels.

An image or a filter whose channels do not lie in such chunks is first copied so that they do.
"""

from __future__ import annotations

import math
from typing import Any

import rooftile as rt
from rooftile import tile
from rooftile.ops._arguments import (
    ArrayView,
    Call,
    as_strided,
    device_for,
    dtype_of,
    scratch,
    to_view,
    unravel,
)
from rooftile.ops._conv.implicit import multiply_patches
from rooftile.ops._conv.window import Window, inside
from rooftile.ops._matmul import tensor_plans
from rooftile.ops._matmul.plan import MatmulProblem, Plan, rounded_sizes
from rooftile.tile import Reader, View

_CHUNK = 8  # channels


@rt.kernel(checked=False)
def _copy_chunks(source: rt.Tensor, target: rt.Tensor) -> None:
    """Both are [image, group, *spatial, channel]. Channels that `source` lacks become zeros."""
    image, group, chunk, *pixel = rt.position()
    line, first = source[(image, group, *pixel)], chunk * _CHUNK
    channels = [line[first + i] if first + i < len(line) else line.dtype(0) for i in range(_CHUNK)]
    target[(image, group, *pixel)].store(first, rt.vector(channels))


def by_group(call: Call, x: ArrayView, groups: int) -> Any:
    """[image, channel, *spatial] as [image, group, *spatial, channel]."""
    (images, channels, *extents), (image, channel, *steps) = x.shape, x.strides
    own = channels // groups
    shape, strides = (images, groups, *extents, own), (image, own * channel, *steps, channel)
    kept = [step if n > 1 else 0 for n, step in zip(shape[:-1], strides, strict=False)]
    return call.view(x, shape, (*kept, channel))


def in_chunks(call: Call, x: ArrayView, groups: int, flat: bool = True) -> ArrayView:
    """An image or a filter, or a copy of it with more channels. With `flat` False it is copied."""
    from rooftile.tile.primitives import reader_for  # on demand, since a first call is timed

    source = by_group(call, x, groups)
    (images, _, *extents, own), size = source.shape, x.dtype.itemsize
    dense = x.strides[1] == size and own % _CHUNK == 0
    if flat and dense and reader_for(source) is not Reader.SWIZZLED:
        return x
    chunks = rt.cdiv(own, _CHUNK)
    channels = groups * chunks * _CHUNK
    made = to_view(scratch(source, (images, *extents, channels), x.dtype), "scratch")
    image, *steps, _ = made.strides
    copy = as_strided(made, (images, channels, *extents), (image, size, *steps))
    _copy_chunks.over((images, groups, chunks, *extents))(source, by_group(call, copy, groups))
    return copy


@rt.struct
class PatchChunks:
    """The matrix of an image's patches, with `k` through all the channels of one tap at a time.

    With `channels_last` it is [group, m, k], and m counts the pixels of all the images. Otherwise
    it is [image, group, k, n], and n counts those of one.
    """

    x: Any  # [image, group, *spatial, channel]
    sizes: Any  # the result's spatial extents
    channels: rt.Const[int]
    window: rt.Const[Window]
    channels_last: rt.Const[bool]

    @property
    def dtype(self) -> Any:
        return self.x.dtype

    def __getitem__(self, batch: tuple[Any, ...]) -> View:
        def locate(first: Any, second: Any) -> tuple[Any, tuple[Any, ...], Any]:
            if self.channels_last:
                (group,), (image, *pixel), k = batch, unravel(first, (0, *self.sizes)), second
            else:
                (image, group), pixel, k = batch, unravel(second, self.sizes), first
            *tap, channel = unravel(k, (*self.window.taps, self.channels))
            place = self.window.source(pixel, tap)
            return self.x, (image, group, *place, channel), inside(place, self.x.shape[2:])

        @rt.function
        def element(first: Any, second: Any, width: int = 0) -> Any:
            x, index, there = locate(first, second)
            return x.load(index, width, there) if width else x[index] if there else x.dtype(0)

        axes = ("m", "k") if self.channels_last else ("k", "n")
        return tile.view(element, *axes, dtype=self.dtype, vectors_along="k", locate=locate)


def _configs(weights: Any, c: Any, channels_last: bool) -> list[dict[str, Plan]]:
    sizes = rounded_sizes(c.shape, weights.shape[-2 if channels_last else -1])
    problem = MatmulProblem(*sizes, dtype_of(c), True, False, True, device_for(c).properties)
    fit = tensor_plans.Fit(str(problem.dtype), (Reader.ASYNC, Reader.ASYNC), (True, True))
    return [{"plan": plan} for plan in tensor_plans.plans(problem, fit)]


def _work(x: Any, weights: Any, c: Any, window: Window) -> rt.Work:
    return window.work(x, math.prod(weights.shape[-3:]), c, x.shape[-1])


@rt.autotune(_configs, name="ops.conv.matrix", work=_work, writes=("c",), ranked=True)
def matrix_conv(
    x: Any,
    weights: Any,
    c: Any,
    bias: Any,
    sizes: tuple[int, ...],
    window: rt.Const[Window],
    channels_last: bool,
    epilogue: Any = None,
    *,
    plan: Plan,
) -> None:
    """`weights`, `c` and `bias` have the batch axes of the `PatchChunks` that the rest describe."""
    patches = PatchChunks(x, sizes, int(x.shape[-1]), window, channels_last)
    multiply_patches(patches, weights, c, bias, epilogue, plan)
