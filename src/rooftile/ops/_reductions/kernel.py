"""The one reduction kernel, and the passes that it is launched in."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import rooftile as rt
from rooftile import tile
from rooftile.ops._arguments import DType, scratch
from rooftile.ops._exponents import is_finite
from rooftile.ops._tiling import (
    Config,
    any_of,
    batch_of,
    configs,
    is_small,
    lines,
    partitioning,
    side_by_side,
)
from rooftile.tile import Partitioning, Region, Tile, View


def _the_total(total: Any, side: Any, centre: Any, count: Any) -> Any:
    return total


class Reducer(NamedTuple):
    """A tuple, so that a launch looks inside it for changes to what a user's function reads.

    A total may have a side, such as its position or its exponent, which passes hand on with it.
    """

    dtype: DType  # of the total
    method: Callable[..., Any]  # gives a `Part`'s totals and their sides, or None
    rule: Any = None  # what the method needs to know, such as how two numbers combine
    finish: Callable[..., Any] = _the_total  # of the total, its side, the centre and the count
    side: DType | None = None
    spare: bool = False  # whether the side is needed only by a total that is not finite
    centre: Reducer | None = None  # finds a number for each result, for the method to measure from


@rt.struct
class Part:
    """The tile that a cube reduces: some lines of `x`, or a chunk of each."""

    cube: Region
    x: Any
    sides: Any  # of the elements of `x`, if those are an earlier pass's totals
    outer: rt.Const[int]  # how many leading axes of `x` are reduced too
    first_pass: rt.Const[bool]
    dtype: rt.Const[Any]
    centre: Any = None

    def load(self) -> Tile:
        return lines(self.x, self.cube).load().astype(self.dtype)

    def by_line(self, array: Any) -> View:
        """Of an array with an element for each result."""
        return tile.view(array[batch_of(self.x, self.cube)[self.outer :]], "m").at(self.cube)

    def row(self) -> Any:
        """Which of the lines that go into one result these are."""
        return (
            self.cube.origin("b") // math.prod(self.x.shape[self.outer : -2]) if self.outer else 0
        )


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
    reducer: rt.Const[Reducer],
) -> None:
    """Reduce each line into `out`, or else each chunk into `parts`, with its side in `out`.

    `count` is how many elements go into each result.
    """
    for cube in p:
        outer = 0 if parts is None else x.ndim - parts.ndim
        part = Part(cube, x, sides, outer, first_pass, reducer.dtype)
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


def configs_for(x: Any) -> list[Config]:
    # A CPU core gets more from memory by reading several lines by turns, or parts of a long one.
    # Across lines, a short tile keeps few enough rows in flight for the hardware to prefetch.
    along = [(3, 8192), (1, 8192)]  # four lines a power of two apart would share a cache set
    if x.shape[-1] > 8192 or x.shape[-2] < 16 or is_small(x):
        along = [(1, 65536 if x.shape[-1] > 8192 else 8192)]
    across = [(32, 512), (32, 32)] if x.shape[-1] <= 512 or is_small(x) else [(32, 32), (32, 512)]
    return configs(x, along, across, per_unit=256)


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
        launch = reduction[partitioning(x, **config)]
        launch(x, sides, centres, beside, parts, count, first, reducer)
        x, sides, count, first, config = parts, beside, count * rows, False, configs_for(parts)[0]
    reduction[partitioning(x, **config)](x, sides, centres, out, None, count, first, reducer)
