"""Convolution with one channel in each group, where a product would have nothing to reuse."""

from __future__ import annotations

import math
from typing import Any

import rooftile as rt
from rooftile import tile
from rooftile.ops._arguments import computed_in
from rooftile.ops._conv.window import Window, inside, places
from rooftile.ops._epilogues import parted
from rooftile.tune import Work, autotune

_TAPS_IN_A_RUN = 128


@rt.kernel(checked=False)
def depthwise_runs(
    x: rt.Tensor,
    weight: rt.Tensor,
    bias: rt.Tensor,
    out: rt.Tensor,
    window: rt.Const[Window],
    channels_last: rt.Const[bool],
    multiplier: rt.Const[int],
    run: rt.Const[int],
    epilogue: rt.Const[Any],
    operands: Any,
) -> None:
    """Neighbouring units are neighbours in memory. Each has `run` pixels of the first axis."""
    if channels_last:
        image, first, *rest, channel = rt.position()
    else:
        image, channel, first, *rest = rt.position()
    wide, source = computed_in(x.dtype), x[image, channel // multiplier]
    pixels = [(first * run + i, *rest) for i in rt.unroll(range(run))]

    def read(place: list[Any]) -> Any:
        return wide(source[tuple(place)]) if inside(place, source.shape) else wide(0)

    sums = (wide(0 if bias is None else bias[channel]),) * run
    *rows, columns = window.taps
    long = math.prod(window.taps) > 2 * _TAPS_IN_A_RUN
    piece = min(columns, _TAPS_IN_A_RUN) if long else columns  # of a row of taps
    earlier, pieces = (wide(0),) * run, 0
    for *row, part in places([*rows, rt.cdiv(columns, piece)]):
        for column in range(part * piece, min(part * piece + piece, columns)):
            tap = *row, column
            factor = wide(weight[(channel, 0, *tap)])
            under = [read(window.source(pixel, tap)) for pixel in pixels]
            sums = tuple([_multiply_add(factor, *pair) for pair in zip(under, sums, strict=True)])
        if long and (pieces := pieces + 1) % (_TAPS_IN_A_RUN // piece) == 0:
            earlier, sums = zip(*map(tile.carry, earlier, sums), strict=True)
    if long:
        sums = tuple([total + rest for total, rest in zip(earlier, sums, strict=True)])
    for pixel, total in zip(pixels, sums, strict=True):
        if run == 1 or pixel[0] < out.shape[2]:
            at = image, channel, *pixel
            out[at] = total if epilogue is None else epilogue(total, *[a[at] for a in operands])


def _multiply_add(x: Any, y: Any, total: Any) -> Any:
    return rt.fma(x, y, total) if rt.device_properties().fma else total + x * y


def _configs(out: Any, channels_last: bool) -> list[dict[str, int]]:
    """Runs along the axis of the neighbours would spread them apart."""
    return [{"run": run} for run in ((4, 8, 1) if channels_last or len(out.shape) > 3 else (1,))]


def _work(x: Any, weight: Any, out: Any, window: Window) -> Work:
    return window.work(x, weight.size, out, 1)


@autotune(
    _configs,
    name="ops.conv.depthwise",
    work=_work,
    writes=("out",),
    ranked=True,
    sum_order=lambda _: "tap by tap",
)
def depthwise_conv(
    x: Any,
    weight: Any,
    bias: Any,
    out: Any,
    window: rt.Const[Window],
    channels_last: bool,
    epilogue: Any = None,
    *,
    run: int,
) -> None:
    images, channels, first, *rest = out.shape
    pixels = rt.cdiv(first, run), *rest
    shape = (images, *pixels, channels) if channels_last else (images, channels, *pixels)
    multiplier = channels // x.shape[1]
    how = window, channels_last, multiplier, run
    depthwise_runs.over(shape)(x, weight, bias, out, *how, *parted(epilogue))
