"""A CPU's transforms. Each lane of a vector has a line of its own, so the stages need no shuffles.

Short lines take one *phase*: a cube turns a few of them onto the lanes, transforms them, and turns
them back. A long line, or one with too few others, is read as a matrix and takes two. The first
transforms its columns, and the second its rows, once each point has been multiplied by a root.
"""

from __future__ import annotations

import math
import operator
from typing import Any

import rooftile as rt
from rooftile.ops._arguments import Properties, restrided, scratch, unravel
from rooftile.ops._fft import lengths, stages
from rooftile.ops._fft.lines import Signals
from rooftile.ops._fft.roots import Parts, roots_table, scaled
from rooftile.ops._fft.stages import LineLengths

_SPACE_BYTES = 2 << 20
_LINE = 64
_FAR = 1024  # bytes between points, from which groups are moved together
_MOST_GROUPS, _GROUPS_BYTES = 8, 512 << 10
_BLOCK = 32  # floats of a group that are moved before those of the next
_FETCHED_BYTES = 256 << 10

# In the units of `lengths.cost`.
_MOVING = 27  # a point in and out
_STARTING = 250  # a group
_SLOWING = 2048  # the length at which a phase takes twice its instructions' time
_COST_OF_A_CUBE = 60_000  # less is not worth a thread
_CUBES_FOR_A_CORE = 4


@rt.struct
class VectorSpace:
    """See `stages`. A point is a vector of real parts, and then one of imaginary parts."""

    floats: Any
    width: rt.Const[int]
    coming: Any = ()  # arrays, each with the place from which it is needed next
    pace: Any = 0  # the floats to fetch there for each point of a stage

    def at(self, slot: Any, point: Any) -> Any:
        return slot * (2 * self.width) + point * (2 * self.width)

    def get(self, slot: Any, point: Any) -> Parts:
        at, width = self.at(slot, point), self.width
        return Parts(self.floats.load(at, width), self.floats.load(at + width, width))

    def put(self, slot: Any, point: Any, value: Parts) -> None:
        at = self.at(slot, point)
        self.floats.store(at, value.real)
        self.floats.store(at + self.width, value.imag)

    def zero(self) -> Parts:
        return Parts(*[rt.vector(self.floats.dtype(0), self.width)] * 2)

    def index(self, number: Any) -> Any:
        return int(number)

    def points(self, count: Any) -> Any:
        return _loop(count)

    def butterflies(self, count: Any, span: Any) -> Any:
        base = 0
        for at in _loop(count):
            base = rt.where(at == base + span, at, base)
            yield at, base

    def parts(self, count: Any, parts: Any, span: Any) -> Any:
        for at, base in self.butterflies(count, span):
            for part in _loop(parts):
                yield at, base, part

    def wait(self) -> None:
        pass

    def fetch(self, done: Any, count: int) -> None:
        """So that memory works while the stages do."""
        for floats, start in self.coming:
            for i in rt.unroll(range(rt.cdiv(count * self.width * floats.dtype.itemsize, _LINE))):
                rt.prefetch(floats, start + done * self.pace + i * _LINE // floats.dtype.itemsize)


@rt.struct
class FloatLayout:
    """Where lines lie among `floats`. With strides as numbers, all layouts share one kernel.

    A line is a run of `count` floats, of which each two are a *pair*.
    """

    floats: Any
    start: int
    outer: tuple[int, ...]
    lane: int
    pair: int
    second: int  # from the first float of a pair
    count: int
    is_real: bool  # whether each float is a point, and not each pair

    def place(self, number: Any) -> Any:
        return (number >> 1) * self.pair + (number & 1) * self.second


@rt.struct
class FourierPhase:
    line: LineLengths
    lanes: int  # the count of its lines. A *group* is as many of them as a vector holds
    groups: int  # that are moved together, so that strided memory is used in long runs
    # For `x` and `out`: the place to fetch from during the first group, and the step to the next.
    coming: tuple[tuple[int, int], tuple[int, int]]
    pace: int


@rt.struct
class SecondPhase:
    """What comes between the phases. Point `p` of lane `l` is multiplied by root `p * l`."""

    middle: Any  # for each line under way: [group, point, part, lane], flat
    fine: Any  # the roots for each `p` below `len(fine)`
    coarse: Any  # and for its multiples


@rt.function
def _loop(*bounds: Any) -> Any:
    return rt.unroll(range(*bounds), by=1)


@rt.function
def _share(count: Any, axis: int) -> Any:
    cube, cubes = rt.cube_pos(axis), rt.cube_count(axis)
    return count * cube // cubes, count * (cube + 1) // cubes


def _picked(a: Any, b: Any, picks: Any) -> Any:
    return rt.vector([a[i] if i < len(a) else b[i - len(a)] for i in picks])


def _transposed(rows: list[Any]) -> list[Any]:
    """Most shuffles stay within 16 bytes, where they are cheapest."""
    width = len(rows)
    block, rows = min(width, 16 // rows[0].dtype.itemsize), list(rows)
    for _ in range(block.bit_length() - 1):
        zips = [
            [i - i % block + half + i % block // 2 + i % 2 * width for i in range(width)]
            for half in (0, block // 2)
        ]
        firsts = [row for row in range(width) if row % block < block // 2]
        rows = [_picked(rows[row], rows[row + block // 2], z) for row in firsts for z in zips]
    while block < width:
        low = [i + (width - block) * bool(i & block) for i in range(width)]
        for row in [row for row in range(width) if not row & block]:
            a, b = rows[row], rows[row + block]
            rows[row], rows[row + block] = (
                _picked(a, b, low),
                _picked(a, b, [i + block for i in low]),
            )
        block *= 2
    return rows


@rt.function
def _load(
    space: VectorSpace, slot: Any, x: FloatLayout, at: Any, lanes: Any, run: Any, sign: Any
) -> None:
    """This `run` of the floats of a group, which starts at `at`. Each becomes a vector.

    `sign` multiplies the second of each pair.
    """
    width, floats, (first, stop), start = space.width, x.floats, run, space.at(slot, 0)
    if x.pair == 2 and x.second == 1 and stop >= width:
        rows = [at + min(lane, lanes - 1) * x.lane for lane in range(width)]
        for wanted in _loop(first, stop, width):
            column = min(wanted, stop - width)
            found = _transposed([floats.load(row + column, width) for row in rows])
            for i, vector in enumerate(found):
                space.floats.store(
                    start + column * width + i * width, vector * sign if i % 2 else vector
                )
    elif x.lane == 2 and x.second == 1 and lanes >= width and not stop & 1:
        for pair in _loop(first >> 1, stop >> 1):
            a, b = [floats.load(at + pair * x.pair + i, width) for i in (0, width)]
            real, imag = [_picked(a, b, range(i, 2 * width, 2)) for i in (0, 1)]
            space.put(slot, pair, Parts(real, imag * sign))
    else:
        for i in _loop(first, stop):
            source, target, factor = at + x.place(i), start + i * width, sign if i & 1 else 1
            if x.lane == 1 and lanes >= width:
                space.floats.store(target, floats.load(source, width) * factor)
            else:
                space.floats.store(target, space.zero().real)
                for lane in _loop(min(lanes, width)):
                    space.floats[target + lane] = floats[source + lane * x.lane] * factor


@rt.function
def _store(
    space: VectorSpace, slot: Any, out: FloatLayout, at: Any, lanes: Any, run: Any, scales: Any
) -> None:
    """The reverse of `_load`. `scales` has a factor for each float of a pair."""
    width, floats, (first, stop), start = space.width, out.floats, run, space.at(slot, 0)

    def vector(at: Any, scale: Any) -> Any:
        return scaled(space.floats.load(start + at, width), scale)

    if out.pair == 2 and out.second == 1 and stop >= width:
        rows = [at + min(lane, lanes - 1) * out.lane for lane in range(width)]
        for wanted in _loop(first, stop, width):
            column = min(wanted, stop - width)
            found = _transposed(
                [vector(column * width + i * width, scales[i % 2]) for i in range(width)]
            )
            for lane in rt.unroll(range(width - 1, -1, -1)):  # the last real lane hides the others
                floats.store(rows[lane] + column, found[lane])
    elif out.lane == 2 and out.second == 1 and lanes >= width and not stop & 1:
        for pair in _loop(first >> 1, stop >> 1):
            parts = [vector(2 * pair * width + i * width, scales[i]) for i in (0, 1)]
            for half in (0, width):
                picks = [(half + i) // 2 + i % 2 * width for i in range(width)]
                floats.store(at + pair * out.pair + half, _picked(parts[0], parts[1], picks))
    else:
        for i in _loop(first, stop):
            target, scale = at + out.place(i), scales[1] if i & 1 else scales[0]
            if out.lane == 1 and lanes >= width:
                floats.store(target, vector(i * width, scale))
            else:
                for lane in _loop(min(lanes, width)):
                    found = space.floats[start + i * width + lane]
                    floats[target + lane * out.lane] = scaled(found, scale)


@rt.function
def _complete(space: VectorSpace, slot: Any, count: Any, is_real: Any, points: Any) -> None:
    """Make so many `points` of the `count` floats that were loaded, with zeros."""
    width, start, zero = space.width, space.at(slot, 0), space.zero().real
    for i in _loop(count - 1 if is_real else -1, -1, -1):
        space.put(slot, i, Parts(space.floats.load(start + i * width, width), zero))
    for i in _loop(2 * count if is_real else count, 2 * points):
        space.floats.store(start + i * width, zero)


def _pitch(points: Any, width: int) -> Any:
    """From one group's points to the next's. The spare ones keep them apart in the cache."""
    return rt.cdiv(points, width) * width + 5


@rt.function
def _hand_over(
    space: VectorSpace, slot: Any, middle: rt.Tensor, lane: Any, phase: FourierPhase
) -> None:
    """The first phase's points become the second's lanes."""
    width, length = space.width, phase.line.length
    for point in _loop(length, rt.cdiv(length, width) * width):
        space.put(slot, point, space.zero())
    for group in _loop(rt.cdiv(length, width)):
        source = space.at(slot, group * width)
        target = space.at(group * _pitch(phase.lanes, width), lane)
        for part in _loop(0, 2 * width, width):
            rows = [space.floats.load(source + part + 2 * i * width, width) for i in range(width)]
            for i, row in enumerate(_transposed(rows)):
                middle.store(target + part + 2 * i * width, row)


@rt.function
def _take_over(
    space: VectorSpace, slot: Any, second: SecondPhase, middle: rt.Tensor, group: Any, length: Any
) -> None:
    width, step = space.width, len(second.fine)
    held, start = VectorSpace(middle, width), group * _pitch(length, width)

    def roots(table: rt.Tensor, row: Any) -> Parts:
        return Parts(*[table.load((row, part, group * width), width) for part in (0, 1)])

    for row in _loop(len(second.coarse)):
        coarse, first = roots(second.coarse, row), row * step
        for i in _loop(min(step, length - first)):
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
    space = VectorSpace(rt.shared(_SPACE_BYTES // dtype.itemsize, dtype), width)
    middle = second.middle[rt.cube_pos(1)]
    x_sign = dtype(1.0 if x.is_real else sign)
    scales = dtype(scale), dtype(scale if out.is_real else sign * scale)
    for row in _loop(*_share(math.prod(extents), 1)):
        index = unravel(row, extents)
        starts = [a.start + sum(map(operator.mul, index, a.outer)) for a in (x, out)]
        for number in _loop(numbers[0], numbers[1]):
            phase = phases[0] if number == 0 else phases[1]
            line, reads, writes = phase.line, number == 0, number + 1 == numbers[2]
            pitch = _pitch(line.padded, width)
            block = 2 * pitch if phase.groups == 1 else _BLOCK
            begin, end = _share(rt.cdiv(phase.lanes, width), 0)
            for first in _loop(begin, end, phase.groups):
                groups = min(phase.groups, end - first)
                for at in _loop(0, x.count if reads else 0, block):
                    for group in _loop(groups):
                        lane, run = (first + group) * width, (at, min(at + block, x.count))
                        slot, start = (group + 1) * pitch, starts[0] + lane * x.lane
                        _load(space, slot, x, start, phase.lanes - lane, run, x_sign)
                # Each result lands in its own slot, or each in the one before it.
                spare = shift = 0
                for group in _loop(groups):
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
                        for i in _loop(out.count):
                            space.floats.store(
                                space.at(slot, 0) + i * width, space.get(slot, i).real
                            )
                for at in _loop(0, out.count if writes else 0, block):
                    for group in _loop(groups):
                        lane, run = (first + group) * width, (at, min(at + block, out.count))
                        slot, start = group * pitch + shift, starts[1] + lane * out.lane
                        _store(space, slot, out, start, phase.lanes - lane, run, scales)


def longest(properties: Properties) -> int:
    """Of a phase, once it is padded."""
    return _SPACE_BYTES // (8 * properties.vector_bytes)


def _width(x: Signals) -> int:
    return x.properties.vector_bytes // x.part.itemsize


def _cost(length: int, lanes: int, width: int) -> int:
    """Of a phase. A long one leaves the nearer caches."""
    in_cache = lengths.cost(length) + length * _MOVING + _STARTING
    groups: int = rt.cdiv(lanes, width)
    return groups * (in_cache + in_cache * lengths.padded(length) // _SLOWING)


def _line_cost(rows: int, columns: int, width: int) -> int:
    return _cost(rows, columns, width) + _cost(columns, rows, width)


def _lane_axis(x: Signals) -> int:
    """The one whose lines lie nearest, unless it is too short."""
    axes = range(len(x.shape) - 2, -1, -1)
    return axes[0] if x.shape[-2] >= _width(x) else max(axes, key=lambda axis: x.shape[axis])


def phases_for(x: Signals, length: int, longest_whole: int) -> tuple[int, ...]:
    """Their lengths, or nothing if two are too few."""
    width, limit = _width(x), longest(x.properties)
    sides = [
        side for side in lengths.divisors(length) if side <= limit and lengths.padded(side) <= limit
    ]
    matrices = [
        (side, length // side) for side in sides if 1 < side < length and length // side in sides
    ]
    best: tuple[int, ...] = min(
        matrices, key=lambda matrix: _line_cost(matrix[0], matrix[1], width), default=()
    )
    if length not in sides or (best and lengths.is_better_split(length)):
        return best
    if not best:
        return (length,)
    if x.side_by_side and x.shape[-2] >= width // 2:
        return (length,)
    fewest = _cost(length, 1, width) // _line_cost(best[0], best[1], width) + 1
    fills = fewest <= width and x.shape[_lane_axis(x)] >= fewest
    return (length,) if fills and length <= longest_whole else best


def launch(
    x: Signals,
    out: Signals,
    lines: list[LineLengths],
    tables: Any,
    real: int,
    sign: float,
    scale: float,
) -> None:
    """`lines` has the lengths of `phases_for`. For two, neither array is cropped or padded."""
    if len(lines) == 1:
        axis = _lane_axis(x)
        order = [*(other for other in range(len(x.shape) - 1) if other != axis), axis, -1]
        x, out = x.permuted(order), out.permuted(order)
        phases, launches, second = _one_phase(x, out, lines[0], tables)
    else:
        x, out = x.split(lines[0].length).transposed(), out.split(lines[1].length).transposed()
        phases, launches, second = _two_phases(x, out, *lines)
    given = _layout(x), _layout(out), x.shape[:-2] or (1,), phases
    for cubes, numbers in launches:
        fourier_on_vectors[cubes, 1](*given, numbers, tables, second, real, sign, scale)


def _layout(x: Signals) -> FloatLayout:
    size = x.part.itemsize
    second = size if x.imag is None else x.imag
    low, high = (0, size) if x.is_real else (min(second, 0), max(second, 0) + size)
    for extent, stride in zip(x.shape, x.strides, strict=True):
        if stride < 0:
            low += max(extent - 1, 0) * stride
        else:
            high += max(extent - 1, 0) * stride
    floats = restrided(x.array, ((high - low) // size,), (size,), x.offset + low, floats=True)
    *outer, lane, point = [stride // size for stride in x.strides]
    line = (2 * point, point, x.length) if x.is_real else (point, second // size, 2 * x.length)
    return FloatLayout(floats, -low // size, tuple(outer) or (0,), lane, *line, x.is_real)


def _groups(line: LineLengths, *moved: Signals) -> int:
    """Lines that lie side by side are moved as many at a time as the second cache holds."""
    if not any(each.side_by_side and abs(each.strides[-1]) >= _FAR for each in moved):
        return 1
    group_bytes = 2 * moved[0].properties.vector_bytes * line.padded
    return max(2, min(_MOST_GROUPS, _GROUPS_BYTES // group_bytes))


def _cubes(cost: Any, properties: Properties, for_a_core: int = _CUBES_FOR_A_CORE) -> int:
    if properties.cores == 1 or cost < 2 * _COST_OF_A_CUBE:
        return 1
    return min(cost // _COST_OF_A_CUBE, for_a_core * properties.cores)


def _one_phase(x: Signals, out: Signals, line: LineLengths, tables: Any) -> Any:
    width, size = _width(x), x.part.itemsize
    rows, groups = math.prod(x.shape[:-2]), rt.cdiv(x.shape[-2], width)
    cubes = _cubes(rows * groups * _cost(line.length, 1, width), x.properties)
    steps = [width * a.strides[-2] // size for a in (x, out)]
    pace = rt.cdiv(2 * width * line.length, lengths.steps(line.length) or 1)
    coming = (steps[0], steps[0]), (steps[1], steps[1])
    phase = FourierPhase(
        line, x.shape[-2], _groups(line, x, out), coming, 0 if x.side_by_side else pace
    )
    geometry = min(groups, cubes) if rows < cubes else 1, min(rows, cubes)
    unused = SecondPhase(scratch(x.array, (geometry[1], 2), x.part), tables, tables)
    return (phase, phase), [(geometry, (0, 1, 1))], unused


def _two_phases(x: Signals, out: Signals, first: LineLengths, last: LineLengths) -> Any:
    width, size, properties = _width(x), x.part.itemsize, x.properties
    rows, columns, count = first.length, last.length, math.prod(x.shape[:-2])
    length, step = rows * columns, math.isqrt(columns)
    fine = roots_table(x.array, x.part, length, rows, step, 1)
    coarse = roots_table(x.array, x.part, length, rows, rt.cdiv(columns, step), step)

    def phase(number: int, line: LineLengths, lanes: int, moved: Signals) -> FourierPhase:
        """Each phase fetches half of the next line, if a cache can hold that."""
        share = length // rt.cdiv(lanes, width) if 2 * length * size <= _FETCHED_BYTES else 0
        coming = [(a.strides[-3] // size + number * length, share) for a in (x, out)]
        pace = rt.cdiv(share, lengths.steps(line.length))
        return FourierPhase(line, lanes, _groups(line, moved), (coming[0], coming[1]), pace)

    cost = count * _line_cost(rows, columns, width)
    cubes = _cubes(cost, properties, _CUBES_FOR_A_CORE if length <= 8192 else 1)
    if cubes == 1 or count >= 4 * cubes or count % cubes == 0:
        # A cube takes whole lines, so what lies between the phases stays in its cache.
        launches = [((1, cubes), (0, 2, 2))]
    else:
        geometry = rt.cdiv(_cubes(cost // 2, properties), count), count
        launches = [(geometry, (number, number + 1, 2)) for number in (0, 1)]
    floats = rt.cdiv(rows, width) * _pitch(columns, width) * 2 * width
    second = SecondPhase(scratch(x.array, (launches[0][0][1], floats), x.part), fine, coarse)
    return (phase(0, first, columns, x), phase(1, last, rows, out)), launches, second
