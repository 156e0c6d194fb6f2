"""Boxes, and the integer arithmetic on them that runs both on the host and in a kernel.

An `Int` is a plain int or a traced one. Nothing here branches on one unless it is plain.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Protocol, TypeAlias

from rooftile.tile.partition.level import Cut
from rooftile.tile.partition.signature import Signature

Int: TypeAlias = Any
Bool: TypeAlias = Any

PITCH_STEPS = 256


class IntArithmetic(Protocol):
    """What operators can't say. In a kernel, the `rooftile` module itself serves."""

    def minimum(self, a: Int, b: Int, /) -> Int: ...
    def maximum(self, a: Int, b: Int, /) -> Int: ...


@dataclass(frozen=True)
class Instance:
    """Who is asking. Any position may be traced."""

    cube: tuple[Int, Int, Int] = (0, 0, 0)
    plane: Int = 0
    """The index among the cube's working planes, so not counting fillers."""
    lane: Int = 0
    plane_dim: int = 1
    arithmetic: IntArithmetic | None = None
    """Needed only if some value is traced."""

    def minimum(self, a: Int, b: Int) -> Int:
        if self.arithmetic is None or (is_plain(a) and is_plain(b)):
            return min(a, b)
        return self.arithmetic.minimum(a, b)

    def maximum(self, a: Int, b: Int) -> Int:
        if self.arithmetic is None or (is_plain(a) and is_plain(b)):
            return max(a, b)
        return self.arithmetic.maximum(a, b)


class Spacing(NamedTuple):
    """An evened axis, as a launch passes it. The host divides, so that no kernel has to."""

    tiles: Int
    pitch: Int
    """A tile's mean length, in `PITCH_STEPS`ths of a tile of the level below. A walk's is whole."""


@dataclass(frozen=True)
class Span:
    """A box along one axis. Only `origin`, `end` and `offset` may be traced."""

    origin: Int
    end: Int
    """Clipped to the space: at or before `origin` if the box lies wholly outside."""
    size: int | None
    """The nominal size; None if it is known only at run time."""
    ragged: bool
    """Whether `end` may fall short of `origin + size`, so that accesses need a mask."""
    grain: int
    """Known to divide the length, so that tiles whose size divides it can't overhang."""
    offset: Int = 0
    """`origin`, counted from the origin of the box that this one was cut from."""
    uniform: bool = True
    """Whether all units of the cube have the same span."""
    comb: tuple[int, int] | None = None
    """`(tile, stride)` if the box holds only the first `tile` of every `stride` elements."""
    spacing: Spacing | None = None
    """Of the tiles of an evened level further in."""
    occupied: bool = False
    """Whether some of it is known to lie inside the space, although it is ragged."""

    @property
    def length(self) -> Int:
        """What is really there, if the span has no comb: 0 or less if nothing is."""
        return self.end - self.origin if self.size is None or self.ragged else self.size


Box: TypeAlias = Mapping[str, Span]


def root_box(signature: Signature, numbers: Sequence[Int]) -> Box:
    """The whole space, from the dynamic extents and then the spacing of each evened axis."""
    passed = iter(numbers)
    box = {}
    for axis, static in zip(signature.axes, signature.extents, strict=True):
        extent = next(passed) if static is None else static
        reach = signature.levels._reach_of(axis)
        overhangs = axis in signature.overhanging
        grain = static if static is not None else 1 if overhangs else reach.tile
        if reach.span is None:
            box[axis] = Span(0, extent, static, False, grain)
        elif overhangs:
            box[axis] = Span(0, extent, reach.span, True, grain)
        else:
            box[axis] = Span(0, reach.span, reach.span, False, reach.span)
    for axis in signature.levels._evened:
        box[axis] = replace(box[axis], spacing=Spacing(next(passed), next(passed)))
    return box


def is_interior(box: Box) -> Bool:
    """Whether no part of the box overhangs: plain True if none can."""
    inside: Bool = True
    for span in box.values():
        if span.ragged:
            whole = span.length == span.size
            inside = whole if inside is True else inside & whole
    return inside


def as_interior(box: Box) -> Box:
    """The box for code that runs only where `is_interior`: nothing cut from it needs a mask."""
    return {
        axis: replace(span, end=span.origin + span.size, ragged=False, grain=span.size)
        if span.ragged and span.size is not None
        else span
        for axis, span in box.items()
    }


def cut_tile(
    span: Span, offset: Int, tile: int, instance: Instance, *, inside: bool, uniform: bool
) -> Span:
    """The tile at `offset`. `inside` promises that it starts before the end of `span`."""
    origin = span.origin + offset
    uniform = uniform and span.uniform
    if inside and span.grain % tile == 0:
        return Span(origin, origin + tile, tile, False, tile, offset, uniform, None, span.spacing)
    end = instance.minimum(origin + tile, span.end)
    grain = math.gcd(span.grain, tile)
    return Span(origin, end, tile, True, grain, offset, uniform, None, span.spacing)


def cut_evenly(span: Span, cut: Cut, index: Int, instance: Instance) -> Span:
    """The longer tiles are spread among the others, so that runs of tiles are even too."""
    assert span.spacing is not None and cut.evened_in
    whole, fraction = span.spacing.pitch // PITCH_STEPS, span.spacing.pitch % PITCH_STEPS

    def start(i: Int) -> Int:  # in parts, so that no product is much larger than the result
        longer = i // PITCH_STEPS * fraction + i % PITCH_STEPS * fraction // PITCH_STEPS
        return (i * whole + longer) * cut.evened_in

    offset, grain = start(index), math.gcd(span.grain, cut.evened_in)
    end = instance.minimum(span.origin + start(index + 1), span.end)
    return Span(span.origin + offset, end, cut.tile, True, grain, offset, span.uniform)


def cut_run(span: Span, first: Int, stop: Int, tile: int, instance: Instance) -> Span:
    """The tiles from `first` up to `stop` as one box, for a level further in to go through."""
    offset = first * tile
    end = instance.minimum(span.origin + stop * tile, span.end)
    grain = math.gcd(span.grain, tile)
    return Span(
        span.origin + offset, end, None, False, grain, offset, span.uniform, None, span.spacing
    )


def is_plain(value: Int) -> bool:
    return isinstance(value, int)


def cdiv(a: Int, b: Int) -> Int:
    return a if is_plain(b) and b == 1 else (a + (b - 1)) // b
