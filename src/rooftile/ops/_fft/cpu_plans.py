"""The phases that a CPU takes a length in, and the launches of `on_vectors` for them."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import rooftile as rt
from rooftile.ops._arguments import Properties, restrided, scratch
from rooftile.ops._fft import lengths
from rooftile.ops._fft.lanes import FloatLayout
from rooftile.ops._fft.lines import Signals
from rooftile.ops._fft.on_vectors import (
    SPACE_BYTES,
    FourierPhase,
    SecondPhase,
    fourier_on_vectors,
    group_pitch,
)
from rooftile.ops._fft.roots import roots_table
from rooftile.ops._fft.stages import LineLengths

_SHORT_LINE = 1024  # up to here, one group is no more than a core's work
_SHORT_CONVOLUTION = 256  # up to here, idle lanes cost less than more launches
_MOST_GROUPS = 8  # that are moved together
_FAR = 1024  # bytes between points, from which long runs matter more than the nearest cache
_NEAR_GROUPS_BYTES, _FAR_GROUPS_BYTES = 16 << 10, 512 << 10
_FETCHED_BYTES = 512 << 10  # of the longest line that is fetched while the one before it is done

# In the units of `lengths.cost`.
_MOVING = 27  # a point in and out
_STARTING = 250  # a group
_TURNING = 10  # a point between the phases
_UNTANGLING = 50  # a point of a real line, in a launch of its own
# How much longer than its instructions a phase takes, by the most bytes in its two slots.
_SLOWING = (32 << 10, 1.0), (256 << 10, 1.3), (512 << 10, 1.5), (math.inf, 2.2)
_COST_OF_A_CUBE = 60_000  # less is not worth a thread
_CUBES_FOR_A_CORE = 4


def longest(properties: Properties) -> int:
    """Of a phase, once it is padded. Two groups and a spare slot then fit a cube's memory."""
    return SPACE_BYTES // (8 * properties.vector_bytes)


def _width(x: Signals) -> int:
    return x.properties.vector_bytes // x.part.itemsize


def _cost(x: Signals, length: int, lanes: int = 1) -> int:
    """Of a phase."""
    held = 4 * x.properties.vector_bytes * lengths.padded(length)
    slowing = next(factor for most, factor in _SLOWING if held <= most)
    groups: int = rt.cdiv(lanes, _width(x))
    return groups * int(slowing * (lengths.cost(length) + length * _MOVING + _STARTING))


def _line_cost(x: Signals, rows: int, columns: int) -> int:
    """Of two phases."""
    turning = rows * columns * _TURNING // _width(x)
    return _cost(x, rows, columns) + _cost(x, columns, rows) + turning


def _lane_order(x: Signals) -> list[int]:
    """Its axes. The lanes take the one whose lines lie nearest, of those that fill a vector."""
    axes, width = range(len(x.shape) - 1), _width(x)
    if len(axes) == 1:
        return [0, 1]
    full = [axis for axis in axes if x.shape[axis] >= width]
    if full:
        lanes = min(full, key=lambda axis: abs(x.strides[axis]))
    else:
        lanes = max(axes, key=lambda axis: x.shape[axis])
    return [*(axis for axis in axes if axis != lanes), lanes, -1]


def phases_for(x: Signals, length: int, is_real: bool) -> tuple[int, ...]:
    """Their lengths. Nothing, if several launches are needed or would be faster.

    `is_real` says that one phase would also save the launch that a real line needs.
    """
    x, width, limit = x.permuted(_lane_order(x)), _width(x), longest(x.properties)
    sides = {side for side in lengths.divisors(length) if lengths.fits(side, limit)}
    whole = (length,) if length in sides and not lengths.is_better_split(length) else ()
    if x.side_by_side and x.shape[-2] >= width // 2:
        return whole
    if length > _SHORT_CONVOLUTION and lengths.padded(length) != length:
        if x.shape[-2] * (length // lengths.primes(length)[-1]) <= width // 4:
            return ()
    halves = [rows for rows in sorted(sides) if 1 < rows < length and length // rows in sides]
    if not halves:
        return whole
    rows = min(
        halves, key=lambda side: (_line_cost(x, side, length // side), max(side, length // side))
    )
    cost = _line_cost(x, rows, length // rows) + is_real * length * _UNTANGLING // width
    fewest = _cost(x, length) // cost + 1  # lines, for one phase to be faster
    enough = fewest if length <= _SHORT_LINE else 2 * width * x.properties.cores
    return whole if whole and fewest <= width and x.shape[-2] >= enough else (rows, length // rows)


class _PhaseLaunches(NamedTuple):
    phases: tuple[FourierPhase, FourierPhase]
    second: SecondPhase
    cubes: tuple[int, int]
    numbers: list[tuple[int, int, int]]  # for each launch


def launch(
    x: Signals,
    out: Signals,
    lines: list[LineLengths],
    tables: rt.Tensor,
    real: int,
    sign: float,
    scale: float,
) -> None:
    """`lines` has the lengths of `phases_for`. For two, neither array is cropped or padded."""
    if len(lines) == 1:
        order = _lane_order(x)
        x, out = x.permuted(order), out.permuted(order)
        plan = _one_phase(x, out, lines[0], tables)
    else:
        x, out = x.split(lines[0].length).transposed(), out.split(lines[1].length).transposed()
        plan = _two_phases(x, out, lines[0], lines[1])
    given = _layout(x), _layout(out), _outer(x.shape, 1), plan.phases
    for numbers in plan.numbers:
        fourier_on_vectors[plan.cubes, 1](*given, numbers, tables, plan.second, real, sign, scale)


def _outer(numbers: Sequence[int], filler: int) -> tuple[int, ...]:
    """All but the last two. Filled out to two, so that most ranks share a kernel."""
    return (filler,) * (4 - len(numbers)) + tuple(numbers[:-2])


def _layout(x: Signals) -> FloatLayout:
    size = x.part.itemsize
    second = size if x.imag is None else x.imag
    low, high = (0, size) if x.is_real else (min(second, 0), max(second, 0) + size)
    for extent, stride in zip(x.shape, x.strides, strict=True):
        if stride < 0:
            low += (extent - 1) * stride
        else:
            high += (extent - 1) * stride
    floats = restrided(x.array, ((high - low) // size,), (size,), x.offset + low, floats=True)
    *_, lane, point = strides = [stride // size for stride in x.strides]
    line = (2 * point, point, x.length) if x.is_real else (point, second // size, 2 * x.length)
    return FloatLayout(floats, -low // size, _outer(strides, 0), lane, *line, x.is_real)


def _groups(line: LineLengths, *moved: Signals) -> int:
    """Lines that lie side by side are moved several groups at a time, in longer runs."""
    if not (strides := [abs(each.strides[-1]) for each in moved if each.side_by_side]):
        return 1
    group_bytes = 2 * moved[0].properties.vector_bytes * line.padded
    least, room = (1, _NEAR_GROUPS_BYTES) if max(strides) < _FAR else (2, _FAR_GROUPS_BYTES)
    return max(least, min(_MOST_GROUPS, room // group_bytes))


def _cubes(cost: int, properties: Properties, for_a_core: int = _CUBES_FOR_A_CORE) -> int:
    if properties.cores == 1 or cost < 2 * _COST_OF_A_CUBE:
        return 1
    return min(cost // _COST_OF_A_CUBE, for_a_core * properties.cores)


def _one_phase(x: Signals, out: Signals, line: LineLengths, tables: rt.Tensor) -> _PhaseLaunches:
    """While a group of dense lines is transformed, the next is fetched."""
    width, size = _width(x), x.part.itemsize
    x_step, out_step = (width * a.strides[-2] // size for a in (x, out))
    pace = 0 if x.side_by_side else rt.cdiv(2 * width * line.length, lengths.steps(line.length))
    coming = (x_step, x_step), (out_step, out_step)
    phase = FourierPhase(line, x.shape[-2], _groups(line, x, out), coming, pace)

    rows, groups = math.prod(x.shape[:-2]), rt.cdiv(x.shape[-2], width)
    cubes = _cubes(rows * groups * _cost(x, line.length), x.properties)
    geometry = (min(groups, cubes), rows) if rows < cubes else (1, cubes)
    unused = SecondPhase(scratch(x.array, (geometry[1], 2), x.part), tables, tables)
    return _PhaseLaunches((phase, phase), unused, geometry, [(0, 1, 1)])


def _two_phases(x: Signals, out: Signals, first: LineLengths, last: LineLengths) -> _PhaseLaunches:
    width, size, properties = _width(x), x.part.itemsize, x.properties
    rows, columns, count = first.length, last.length, math.prod(x.shape[:-2])
    length, step = rows * columns, math.isqrt(columns)

    def phase(number: int, line: LineLengths, lanes: int, moved: Signals) -> FourierPhase:
        """Each fetches half of the next line."""
        share = length // rt.cdiv(lanes, width) if 2 * length * size <= _FETCHED_BYTES else 0
        x_next, out_next = (a.strides[-3] // size + number * length for a in (x, out))
        coming = (x_next, share), (out_next, share)
        pace = rt.cdiv(share, lengths.steps(line.length))
        return FourierPhase(line, lanes, _groups(line, moved), coming, pace)

    floats = rt.cdiv(rows, width) * group_pitch(columns, width) * 2 * width
    cost = count * _line_cost(x, rows, columns)
    cubes = _cubes(cost, properties, _CUBES_FOR_A_CORE if floats * size <= 128 << 10 else 1)
    if cubes == 1 or count >= 4 * cubes or count % cubes == 0:
        # A cube takes whole lines, so what lies between the phases stays in its cache.
        geometry, numbers = (1, cubes), [(0, 2, 2)]
    else:
        geometry = rt.cdiv(_cubes(cost // 2, properties), count), count
        numbers = [(0, 1, 2), (1, 2, 2)]
    fine = roots_table(x.array, x.part, length, rows, step, 1)
    coarse = roots_table(x.array, x.part, length, rows, rt.cdiv(columns, step), step)
    second = SecondPhase(scratch(x.array, (geometry[1], floats), x.part), fine, coarse)
    phases = phase(0, first, columns, x), phase(1, last, rows, out)
    return _PhaseLaunches(phases, second, geometry, numbers)
