"""How the lines of an array are spread over units: the tuning space of the ops that stream."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

from rooftile.ops._arguments import device_for

_SHORT_LINE = 16  # elements; one unit takes such a line whole
_MEDIUM_LINE = 2048  # a plane takes such a line, with no barrier
_FEW_LINES = 8
_SMALL = 1 << 16  # elements; below this a second candidate cannot repay its compile


@dataclass(frozen=True)
class Spread:
    """A team of units takes a line, or `span` elements of it. Every spread suits every array."""

    team: int  # a power of two: one unit, a plane or a cube
    units: int  # in a cube
    width: int  # of a unit's vectors
    span: int
    across: bool = False  # whether a vector holds an element each of `width` neighbouring lines
    prefetch: bool = False  # whether to fetch the next line while this one is written
    # A CPU core gets more from memory by reading several places by turns. Reductions alone do.
    streams: int = 1  # parts of one line
    lines: int = 1  # whole lines, far apart

    def chunks(self, length: int) -> int:
        return -(-length // self.span)

    def launch(self, shape: tuple[int, ...], chunks: int = 1) -> tuple[int, int]:
        """The cube count and cube dim."""
        teams = -(-shape[-2] // self.width) if self.across else shape[-2]
        if len(shape) > 2:
            teams *= math.prod(shape[:-2])
        return -(-teams * chunks * self.team // (self.units * self.lines)), self.units


def spreads(x: Any, along: bool = False) -> list[Spread]:
    """The candidates for the lines of `x`, best first. `along` rules out `across`."""
    properties = device_for(x).properties
    (count, length), (between, within) = x.shape[-2:], x.strides[-2:]
    side_by_side = count >= _FEW_LINES and (abs(between) < abs(within) or length < _SHORT_LINE)
    across = side_by_side and not along
    dense = (between if across else within) == x.dtype.itemsize
    if properties.serial_units:
        found = _on_vectors(properties.vector_bytes // max(x.dtype.itemsize, 4), across, dense)
    elif "plane_ops" not in properties.features:  # a team needs them to merge its totals
        found = _on_teams(properties.plane_dim, properties.max_units, "short", across, dense)
    else:
        size = "short" if length < _SHORT_LINE else "medium" if length <= _MEDIUM_LINE else "long"
        found = _on_teams(properties.plane_dim, properties.max_units, size, across, dense)
    return found[: 1 if math.prod(x.shape) < _SMALL else None]


def elementwise_spreads(x: Any, along: bool = False) -> list[Spread]:
    """Short chunks, since none has a total to merge afterwards."""
    steps = 128 if device_for(x).properties.serial_units else 2
    return [
        spread if spread.across else replace(spread, span=steps * spread.team * spread.width)
        for spread in spreads(x, along)
    ]


@cache
def _on_vectors(lanes: int, across: bool, dense: bool) -> list[Spread]:
    if not dense:
        return [Spread(1, 1, lanes, 1024 * lanes, across)]
    # Four registers are four independent accumulators, which hide the latency of each.
    if across:  # a short span keeps few enough rows in flight for the hardware to prefetch them
        return [Spread(1, 1, 4 * lanes, span, True) for span in (32, 512)]
    return [Spread(1, 1, n * lanes, 8192 * lanes) for n in (4, 2)]


@cache
def _on_teams(plane_dim: int, max_units: int, size: str, across: bool, dense: bool) -> list[Spread]:
    units, width = min(256, max_units), 4 if dense else 1
    if across:  # neighbouring units take neighbouring lines, so their loads coalesce
        return [Spread(1, units, 1, span, True) for span in (128, 1024)]
    if size == "short":
        return [Spread(1, units, 1, 1024)]
    plane = Spread(plane_dim, units, width, max(_MEDIUM_LINE, 64 * width * plane_dim))
    cube = Spread(units, units, width, 32 * width * units)
    if size == "medium":
        return [plane, cube]
    return [cube, replace(cube, span=cube.span // 4), plane]


def configs(found: list[Spread]) -> list[dict[str, Any]]:
    return [{"spread": spread} for spread in dict.fromkeys(found)]
