"""A window: which elements of the image each element of the result is made from."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import rooftile as rt
from rooftile.ops._arguments import Call, shown
from rooftile.tune import Work

_LIMIT = 2**31  # indices have 32 bits on some devices


@dataclass(frozen=True)
class Window:
    """One entry for each spatial axis. A tap is one place in the window. It is compiled in."""

    taps: tuple[int, ...]
    stride: tuple[int, ...]
    before: tuple[int, ...]  # the padding. What comes after only decides the result's size
    dilation: tuple[int, ...]

    def source(self, pixel: Sequence[Any], tap: Sequence[Any]) -> list[Any]:
        """Where in the image this tap of this pixel lies, along the first `len(tap)` axes."""
        axes = zip(pixel, tap, self.stride, self.before, self.dilation, strict=False)
        return [at * stride - before + t * dilation for at, t, stride, before, dilation in axes]

    def number(self, tap: Sequence[Any]) -> Any:
        """The place of this tap among all, counted row by row."""
        return sum(i * math.prod(self.taps[axis + 1 :]) for axis, i in enumerate(tap))

    def along_row(self, column: Any) -> Any:
        """Where the window of a pixel in this column starts, along the last axis."""
        return column * self.stride[-1] - self.before[-1]

    def work(self, x: Any, weights: int, out: Any, channels: int) -> Work:
        """With this many weights, and `channels` in a group. A wide stride skips part of `x`."""
        read = math.prod(
            min(n / stride, 1) for n, stride in zip(self.taps, self.stride, strict=True)
        )
        moved = int(read * x.size) + weights + out.size
        flops = 2 * out.size * channels * math.prod(self.taps)
        return Work(flops=flops, bytes=moved * x.dtype.itemsize, dtype=x.dtype)


@rt.struct
class AnyWindow(Window):
    """A window whose numbers are passed at run time."""


@rt.function
def places(counts: Sequence[int]) -> Iterator[tuple[Any, ...]]:
    """`numpy.ndindex`, as run-time loops."""
    if not counts:
        yield ()
        return
    for first in range(counts[0]) if counts[0] > 1 else (0,):
        for rest in places(counts[1:]):
            yield (first, *rest)


def inside(place: Sequence[Any], extents: Sequence[Any]) -> Any:
    found: Any = True
    for at, extent in zip(place, extents, strict=False):
        found = found & (at >= 0) & (at < extent)
    return found


def window_of(
    call: Call,
    image: tuple[int, ...],
    taps: tuple[int, ...],
    stride: Any,
    padding: Any,
    dilation: Any,
) -> tuple[Window, tuple[int, ...]]:
    """The window, and the result's spatial extents."""
    if 0 in taps:
        raise call.error("the spatial axes of weight must not be empty")
    taps = tuple(map(int, taps))  # most kernels compile them in
    strides = _per_axis(call, "stride", stride, len(taps), 1)
    dilations = _per_axis(call, "dilation", dilation, len(taps), 1)
    spans = tuple([(n - 1) * d + 1 for n, d in zip(taps, dilations, strict=True)])
    if not isinstance(padding, str):
        pads = [2 * n for n in _per_axis(call, "padding", padding, len(taps), 0)]
    elif padding not in ("same", "valid"):
        raise call.error(f'padding must be "same", "valid" or ints, not {shown(padding)}')
    elif padding == "same" and max(strides) > 1:
        raise call.error(f'padding="same" needs a stride of 1, not {shown(stride)}')
    else:
        pads = [span - 1 if padding == "same" else 0 for span in spans]
    padded = tuple([n + pad for n, pad in zip(image, pads, strict=True)])
    if any(span > n for span, n in zip(spans, padded, strict=True)):
        raise call.error(f"the window spans {spans}, more than the padded image's {padded}")
    sizes = [(n - span) // s + 1 for n, span, s in zip(padded, spans, strides, strict=True)]
    return Window(taps, strides, tuple([pad // 2 for pad in pads]), dilations), tuple(sizes)


def _per_axis(call: Call, name: str, given: Any, rank: int, least: int) -> tuple[int, ...]:
    items = given if isinstance(given, tuple | list) else (given,)
    if len(items) not in (1, rank):
        raise call.error(
            f"{name} is {shown(given)}, but must be one int, or one for each of {rank} axes"
        )
    values = tuple([int(call.integer(name, item)) for item in items])
    if min(values) < least or max(values) >= _LIMIT:
        raise call.error(f"{name} is {shown(given)}, but must be at least {least}, and below 2**31")
    return values * (rank // len(values))
