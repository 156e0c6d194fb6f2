"""A CPU's kernel. Each lane of a vector has a line of its own, so the stages need no shuffles.

Short lines take one *phase*: a cube turns a few of them onto the lanes, transforms them, and turns
them back. A long line, or one with too few others, is read as a matrix and takes two. The first
transforms its columns, and the second its rows, once each point has been multiplied by a root.
"""

from __future__ import annotations

import math
import operator

import rooftile as rt
from rooftile.ops._arguments import unravel
from rooftile.ops._fft import stages
from rooftile.ops._fft.lanes import FloatLayout, GroupSlots, VectorSpace, loop, transpose
from rooftile.ops._fft.roots import Parts
from rooftile.ops._fft.stages import LineLengths

SPACE_BYTES = 2 << 20


@rt.struct
class FourierPhase:
    line: LineLengths
    lanes: int  # the count of its lines
    groups: int  # that are moved together, so that strided memory is used in long runs
    # For `x` and `out`: the place to fetch from during the first group, and the step to the next.
    coming: tuple[tuple[int, int], tuple[int, int]]
    pace: int


@rt.struct
class SecondPhase:
    """What comes between the phases. Point `p` of lane `l` is multiplied by root `p * l`."""

    middle: rt.Tensor  # for each line under way: [group, point, part, lane], flat
    fine: rt.Tensor  # the roots for each `p` below `len(fine)`
    coarse: rt.Tensor  # and for its multiples


@rt.function
def _share(count: int, axis: int) -> tuple[int, int]:
    cube, cubes = rt.cube_pos(axis), rt.cube_count(axis)
    return count * cube // cubes, count * (cube + 1) // cubes


@rt.function
def _complete(space: VectorSpace, slot: int, count: int, is_real: bool, points: int) -> None:
    """Make so many `points` of the `count` floats that were loaded, with zeros."""
    width, start, zero = space.width, space.at(slot), space.zero().real
    for i in loop(count - 1 if is_real else -1, -1, -1):
        space.put(slot, i, Parts(space.floats.load(start + i * width, width), zero))
    for i in loop(2 * count if is_real else count, 2 * points):
        space.floats.store(start + i * width, zero)


def group_pitch(points: int, width: int) -> int:
    """From one group's points to the next's. The spare ones keep them apart in the cache."""
    return points + -points % width + 5


@rt.function
def _hand_over(
    space: VectorSpace, slot: int, middle: rt.Tensor, lane: int, phase: FourierPhase
) -> None:
    """The first phase's points become the second's lanes."""
    width, length = space.width, phase.line.length
    for point in loop(length, rt.cdiv(length, width) * width):
        space.put(slot, point, space.zero())
    for group in loop(rt.cdiv(length, width)):
        source = space.at(slot, group * width)
        target = space.at(group * group_pitch(phase.lanes, width), lane)
        for part in loop(0, 2 * width, width):
            rows = [space.floats.load(source + part + 2 * i * width, width) for i in range(width)]
            for i, row in enumerate(transpose(rows)):
                middle.store(target + part + 2 * i * width, row)


@rt.function
def _take_over(
    space: VectorSpace, slot: int, second: SecondPhase, middle: rt.Tensor, group: int, length: int
) -> None:
    width, step = space.width, len(second.fine)
    held, start = VectorSpace(middle, width), group * group_pitch(length, width)

    def roots(table: rt.Tensor, row: int) -> Parts:
        return Parts(*[table.load((row, part, group * width), width) for part in (0, 1)])

    for row in loop(len(second.coarse)):
        coarse, first = roots(second.coarse, row), row * step
        for i in loop(min(step, length - first)):
            space.put(
                slot + first, i, held.get(start + first, i) * (roots(second.fine, i) * coarse)
            )


@rt.kernel(plane_dim=1, checked=False)
def fourier_on_vectors(
    x: FloatLayout,
    out: FloatLayout,
    extents: tuple[int, ...],
    phases: tuple[FourierPhase, FourierPhase],
    numbers: tuple[int, int, int],
    tables: rt.Tensor,
    second: SecondPhase,
    real: int,
    sign: float,
    scale: float,
) -> None:
    """Run the phases from `numbers[0]` up to `numbers[1]`, of `numbers[2]` in all.

    Axis 0 of the cubes shares out a phase's groups, and axis 1 the outer axes.
    """
    dtype = tables.dtype
    width = rt.device_properties().vector_bytes // dtype.itemsize
    space = VectorSpace(rt.shared(SPACE_BYTES // dtype.itemsize, dtype), width)
    middle = second.middle[rt.cube_pos(1)]
    x_sign = dtype(1.0 if x.is_real else sign)
    scales = dtype(scale), dtype(scale if out.is_real else sign * scale)
    for row in loop(*_share(math.prod(extents), 1)):
        index = unravel(row, extents)
        starts = [a.start + sum(map(operator.mul, index, a.outer)) for a in (x, out)]
        for number in loop(numbers[0], numbers[1]):
            phase = phases[0] if number == 0 else phases[1]
            line, reads, writes = phase.line, number == 0, number + 1 == numbers[2]
            pitch = group_pitch(line.padded, width)
            begin, end = _share(rt.cdiv(phase.lanes, width), 0)
            for first in loop(begin, end, phase.groups):
                groups = min(phase.groups, end - first)
                lane = first * width
                if reads:
                    slots = GroupSlots(groups, pitch, pitch, phase.lanes - lane)
                    x.load(space, slots, starts[0] + lane * x.lane, x_sign)
                # Each result lands in its own slot, or each in the one before it.
                spare = shift = 0
                for group in loop(groups):
                    slot, count = (group + 1) * pitch, x.count if reads else 2 * line.length
                    if not reads:
                        _take_over(space, slot, second, middle, first + group, line.length)
                    points = max(line.padded, line.length + 1)
                    _complete(space, slot, count, reads and x.is_real, points)
                    coming = [
                        (a.floats, start + at + (first + group) * step)
                        for a, start, (at, step) in zip((x, out), starts, phase.coming, strict=True)
                    ]
                    fetching = VectorSpace(space.floats, width, tuple(coming), phase.pace)
                    slot, spare = stages.transform(fetching, tables, line, real, (slot, spare))
                    shift = slot - group * pitch
                    if not writes:
                        _hand_over(space, slot, middle, (first + group) * width, phase)
                    elif out.is_real:
                        for i in loop(out.count):
                            space.floats.store(space.at(slot) + i * width, space.get(slot, i).real)
                if writes:
                    slots = GroupSlots(groups, shift, pitch, phase.lanes - lane)
                    out.store(space, slots, starts[1] + lane * out.lane, scales)
