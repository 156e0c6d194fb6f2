"""The one reduction kernel, and the passes that it is launched in."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import rooftile as rt
from rooftile import tile
from rooftile.ops._arguments import DType, device_for, scratch
from rooftile.ops._exponents import is_finite
from rooftile.ops._tiling import (
    Config,
    any_of,
    batch_of,
    configs,
    is_small,
    partitioning,
    side_by_side,
)
from rooftile.tile import Partitioning, Region, Space, Tile, View

_STREAMS = 3  # lines that a CPU core reads by turns. Four, a power of two apart, share a cache set


def _the_total(total: Any, side: Any, centre: Any, count: Any) -> Any:
    return total


class Reducer(NamedTuple):
    """A tuple, so that a launch looks inside it for changes to what a user's function reads.

    A total may have a side, such as its position or its exponent, which passes hand on with it.
    """

    dtype: DType  # of the total
    method: Callable[..., Any]  # gives a `ReducedPart`'s totals and their sides, or None
    rule: Any = None  # what the method needs to know, such as how two numbers combine
    finish: Callable[..., Any] = _the_total  # of the total, its side, the centre and the count
    side: DType | None = None
    spare: bool = False  # whether the side is needed only by a total that is not finite
    centre: Reducer | None = None  # finds a number for each result, for the method to measure from


@rt.struct
class ReducedPart:
    """The tile that a cube reduces: some lines of `x`, or a chunk of each."""

    cube: Region
    rows: Any  # the axis "m", or a tile of the lines' indices
    x: Any
    sides: Any  # of the elements of `x`, if those are an earlier pass's totals
    outer: rt.Const[int]  # how many leading axes of `x` are reduced too
    first_pass: rt.Const[bool]
    dtype: rt.Const[Any]
    centre: Any = None

    def read(self, array: Any, along: Any = "n", mask: Any = None) -> Tile:
        """Of an array with the shape of `x`."""
        part = tile.view(array[batch_of(array, self.cube)], self.rows, along).at(self.cube)
        return part.load(mask=mask)

    def load(self) -> Tile:
        return self.read(self.x).astype(self.dtype)

    def by_line(self, array: Any) -> View:
        """Of an array with an element for each result."""
        return tile.view(array[batch_of(self.x, self.cube)[self.outer :]], self.rows).at(self.cube)

    def row(self) -> Any:
        """Which of the lines that go into one result these are."""
        return (
            self.cube.origin("b") // math.prod(self.x.shape[self.outer : -2]) if self.outer else 0
        )


def _far_apart(cube: Region, count: Any) -> Any:
    """A line from each part of the array. Past its end, the last line is taken again."""
    height = cube.shape("m")["m"]
    nth = cube.indices("m") - cube.origin("m")
    return rt.minimum(nth * rt.cdiv(count, height) + cube.origin("m") // height, count - 1)


@rt.kernel(checked=False)
def reduction(
    p: Partitioning,
    x: rt.Tensor,
    sides: rt.Tensor,
    centres: rt.Tensor,
    out: rt.Tensor,
    parts: rt.Tensor,
    count: int,
    first_pass: rt.Const[bool],
    apart: rt.Const[bool],
    reducer: rt.Const[Reducer],
) -> None:
    """Reduce each line into `out`, or else each chunk into `parts`, with its side in `out`.

    `count` is how many elements go into each result.
    """
    for cube in p:
        outer = 0 if parts is None else x.ndim - parts.ndim
        part = ReducedPart(
            cube,
            _far_apart(cube, x.shape[-2]) if apart else "m",
            x,
            sides,
            outer,
            first_pass,
            reducer.dtype,
        )
        if centres is not None:
            part = replace(part, centre=part.by_line(centres).load())
        elif finder := reducer.centre:
            part = replace(
                part, centre=finder.finish(*finder.method(part, finder.rule), None, count)
            )
        total, side = reducer.method(part, reducer.rule)
        if parts is None:
            result = reducer.finish(total, side, part.centre, count)
            part.by_line(out).store(result, combine="separate")
        else:
            span = cube.shape("n")["n"]
            chunk = part.row() * rt.cdiv(x.shape[-1], span) + cube.origin("n") // span
            part.by_line(parts[..., chunk]).store(total, combine="separate")
            if out is not None and (not reducer.spare or any_of(~is_finite(total))):
                part.by_line(out[..., chunk]).store(side, combine="separate")


def configs_for(x: Any, how: Any = None) -> list[Config]:
    # From memory, a CPU core gets more by reading several lines by turns, or parts of a long one.
    # Across lines, a short tile keeps few enough rows in flight for the hardware to prefetch.
    along, caches = [(_STREAMS, 8192), (1, 8192)], device_for(x).properties.cache_bytes
    if x.shape[-1] > 8192 or x.shape[-2] < 16 or is_small(x) or how in ("argmax", "argmin"):
        along = [(1, 65536 if x.shape[-1] > 8192 else 8192)]
    elif how in ("sum", "mean") and caches and x.nbytes <= caches[-1] // 2:
        along.reverse()
    across = [(32, 512), (32, 32)] if x.shape[-1] <= 512 or is_small(x) else [(32, 32), (32, 512)]
    return configs(x, along, across, per_unit=256)


def _launch(config: Config, x: Any, *arguments: Any, reducer: Reducer) -> None:
    p, apart = partitioning(x, **config), config["m"] == _STREAMS
    if apart:  # no tile overhangs
        extents = {**p.space, "m": rt.cdiv(x.shape[-2], _STREAMS) * _STREAMS}
        p = Partitioning(Space(**extents), p.levels).all_dynamic()
    reduction[p](x, *arguments, apart, reducer)


def reduce_lines(x: Any, out: Any, reducer: Reducer, config: Config) -> None:
    """Reduce every axis of `x` but the `out.ndim` that come before its last.

    Chunks are merged by another pass and never by atomics, so every run rounds alike.
    """
    kept, sides, centres, count, first = out.shape, None, None, x.shape[-1], True
    while len(x.shape) > len(kept) + 1 or x.shape[-1] > config["n"]:
        if reducer.centre and centres is None:  # a cube that has whole lines finds it by itself
            centres = scratch(x, kept, reducer.dtype)
            reduce_lines(x, centres, reducer.centre, config)
        rows = math.prod(x.shape[: -1 - len(kept)])
        shape, across = (*kept, rows * rt.cdiv(x.shape[-1], config["n"])), side_by_side(x)
        parts = scratch(x, shape, reducer.dtype, across)
        beside = reducer.side and scratch(x, shape, reducer.side, across)
        _launch(config, x, sides, centres, beside, parts, count, first, reducer=reducer)
        x, sides, count, first, config = parts, beside, count * rows, False, configs_for(parts)[0]
    _launch(config, x, sides, centres, out, None, count, first, reducer=reducer)
