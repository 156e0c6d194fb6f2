"""Layouts: which of a tile's elements each unit of a team holds."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from rooftile.ir.tiles import Sizes, Team


class Digit(NamedTuple):
    """A unit's elements lie `unit // divisor % radix * weight` further along an axis."""

    divisor: int
    radix: int
    weight: int


@dataclass(frozen=True)
class AxisLayout:
    """Along one axis, a unit holds `count` runs of `run` neighbours, `stride` apart.

    Each element has one holder along the axis. The last units' may lie past the tile's end.
    """

    run: int
    count: int = 1
    stride: int = 0
    digits: tuple[Digit, ...] = ()  # lightest first

    @staticmethod
    def stacked(
        run: int, count: int, low: Sequence[Digit], high: Sequence[Digit] = ()
    ) -> AxisLayout:
        """`low` digits choose among neighbouring runs, and `high` ones among whole blocks."""
        digits, weight, stride = [], run, 0
        for digit in (*low, None, *high):
            if digit is None:
                stride, weight = weight * (count > 1), weight * count
            elif digit.radix > 1:
                digits.append(digit._replace(weight=weight))
                weight *= digit.radix
        return AxisLayout(run, count, stride, tuple(digits))

    @property
    def ways(self) -> int:
        return math.prod(digit.radix for digit in self.digits)

    @property
    def reach(self) -> int:
        return self.run * self.count * self.ways

    def parts(self, axis: str) -> dict[str, tuple[int, int]]:
        """The axes that stand for this one in a unit's own tile, with their sizes and weights."""
        runs = {axis: (self.count, self.stride)} if self.count > 1 or self.run == 1 else {}
        return runs | ({run_axis(axis): (self.run, 1)} if self.run > 1 else {})

    def blocked(self) -> AxisLayout:
        """With the same holders, each of one run."""
        return AxisLayout.stacked(self.run * self.count, 1, self.digits)


Layout = Mapping[str, AxisLayout]


def run_axis(axis: str) -> str:
    return f"{axis}.run"


def own_sizes(layout: Layout) -> dict[str, int]:
    """Of the tile that one unit holds."""
    return {
        name: size
        for axis, split in layout.items()
        for name, (size, _) in split.parts(axis).items()
    }


def restricted(layout: Layout, sizes: Sizes) -> Layout:
    return {axis: layout[axis] for axis in sizes}


def _cdiv(a: int, b: int) -> int:
    return -(-a // b)


def dealt(
    sizes: Sizes, dense: str, team: Team, plane_dim: int, run: int, dense_ways: int = 1 << 10
) -> Layout:
    """Planes take blocks, along the axes that the levels name. Their units take turns at runs.

    The runs lie along `dense`, which up to `dense_ways` neighbouring units share.
    """
    left, high = dict(sizes), {axis: list[Digit]() for axis in sizes}
    divisor, cuts = plane_dim, [("", team.group), *reversed(team.plane_cuts)]
    if math.prod(count for _, count in cuts) != team.planes:
        cuts = [("", team.planes)]
    for axis, count in cuts:
        if left.get(axis, 1) == 1:
            axis = max(left, key=lambda name: (name != dense and left[name] >= count, left[name]))
        if left[axis] > 1:
            high[axis].append(Digit(divisor, count, 0))
            left[axis] = _cdiv(left[axis], count)
        divisor *= count

    ways, room = dict.fromkeys(sizes, 1), plane_dim
    for axis, count in team.unit_cuts:
        if axis in sizes and room % count == 0:
            ways[axis], room = count, room // count
    others = sorted((axis for axis in sizes if axis != dense), key=lambda axis: -left[axis])
    spare = math.prod(left[axis] for axis in others)
    while run > 1 and (left[dense] % run or left[dense] // run * spare < plane_dim):
        run //= 2
    low: dict[str, list[Digit]] = {}
    left[dense] = _cdiv(left[dense], run)
    for axis, most in ((dense, dense_ways), *((axis, room) for axis in (*others, dense))):
        while room > 1 and ways[axis] < min(left[axis], most):
            ways[axis], room = 2 * ways[axis], room // 2
    divisor = 1
    for axis in (dense, *others):
        low[axis] = [Digit(divisor, ways[axis], 0)]
        divisor *= ways[axis]
    return {
        axis: AxisLayout.stacked(
            run if axis == dense else 1, _cdiv(left[axis], ways[axis]), low[axis], high[axis]
        )
        for axis in sizes
    }
