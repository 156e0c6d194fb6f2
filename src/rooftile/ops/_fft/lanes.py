"""In a CPU's kernel: moving lines between an array and the lanes of vectors.

A *group* is as many lines as a vector has lanes. Each group has a slot in the cube's memory.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any

import rooftile as rt
from rooftile.ops._fft.roots import Parts, scaled

_LINE = 64  # bytes, of a cache
_ROWS_AHEAD = 8


@rt.function
def loop(*bounds: int) -> Iterable[int]:
    """A range that is not unrolled, which keeps the kernel quick to compile."""
    return rt.unroll(range(*bounds), by=1)


@rt.struct
class VectorSpace:
    """A `LineSpace` for one unit. A point is a vector of real parts and one of imaginary parts."""

    floats: rt.Tensor
    width: rt.Const[int]
    coming: tuple[tuple[rt.Tensor, int], ...] = ()  # arrays, and where each is needed next
    pace: int = 0  # the floats to fetch there for each point of a stage

    def at(self, slot: int, point: int = 0) -> int:
        return slot * (2 * self.width) + point * (2 * self.width)

    def get(self, slot: int, point: int) -> Parts:
        at, width = self.at(slot, point), self.width
        return Parts(self.floats.load(at, width), self.floats.load(at + width, width))

    def put(self, slot: int, point: int, value: Parts) -> None:
        at = self.at(slot, point)
        self.floats.store(at, value.real)
        self.floats.store(at + self.width, value.imag)

    def zero(self) -> Parts:
        return Parts(*[rt.vector(self.floats.dtype(0), self.width)] * 2)

    def index(self, number: int) -> int:
        return int(number)

    def points(self, count: int) -> Iterable[int]:
        return loop(count)

    def butterflies(self, count: int, span: int) -> Iterator[tuple[int, int]]:
        base = 0
        for at in loop(count):
            base = rt.where(at == base + span, at, base)
            yield at, base

    def parts(self, count: int, parts: int, span: int) -> Iterator[tuple[int, int, int]]:
        for at, base in self.butterflies(count, span):
            for part in loop(parts):
                yield at, base, part

    def wait(self) -> None:
        pass

    def fetch(self, done: int, count: int) -> None:
        """So that memory works while the stages do. Most lines have two stages or more."""
        for floats, start in self.coming:
            for i in rt.unroll(range(0, count * self.width, _LINE // floats.dtype.itemsize)):
                rt.prefetch(floats, start + done * self.pace + i)


@rt.struct
class GroupSlots:
    count: int
    first: int  # the slot of the first group
    pitch: int  # from each to the next
    lines: int  # from the first group's first to the array's last


@rt.struct
class FloatLayout:
    """Where lines lie among `floats`. With strides as numbers, all layouts share one kernel.

    A line is `count` floats, of which each two are a *pair*.
    """

    floats: rt.Tensor
    start: int
    outer: tuple[int, ...]
    lane: int
    pair: int
    second: int  # from the first float of a pair
    count: int
    is_real: bool  # whether each float is a point, and not each pair

    def load(self, space: VectorSpace, groups: GroupSlots, at: int, sign: float) -> None:
        """Each float of the groups at `at` becomes a vector. `sign` multiplies every second."""
        width, floats, held = space.width, self.floats, space.floats
        transposed, interleaved = self._counts(groups, width)
        for rows, place in self._blocks(space, groups, at, transposed):
            for i, vector in enumerate(transpose([floats.load(row, width) for row in rows])):
                held.store(place + i * width, vector * sign if i % 2 else vector)
        for source, place in self._runs(space, groups, at, interleaved):
            a, b = floats.load(source, width), floats.load(source + width, width)
            held.store(place, _picked(a, b, range(0, 2 * width, 2)))
            held.store(place + width, _picked(a, b, range(1, 2 * width, 2)) * sign)
        for source, place, lanes, odd in self._rest(space, groups, at, transposed + interleaved):
            factor = sign if odd else 1
            if self.lane == 1 and lanes == width:
                held.store(place, floats.load(source, width) * factor)
            else:
                held.store(place, space.zero().real)
                for lane in loop(lanes):
                    held[place + lane] = floats[source + lane * self.lane] * factor

    def store(
        self, space: VectorSpace, groups: GroupSlots, at: int, scales: tuple[float, float]
    ) -> None:
        """The reverse of `load`. `scales` has a factor for each float of a pair."""
        width, floats, held = space.width, self.floats, space.floats

        def vectors(place: int, count: int) -> list[Any]:
            return [
                scaled(held.load(place + i * width, width), scales[i % 2]) for i in range(count)
            ]

        transposed, interleaved = self._counts(groups, width)
        for rows, place in self._blocks(space, groups, at, transposed):
            pairs = list(zip(rows, transpose(vectors(place, width)), strict=True))
            for row, vector in pairs[::-1]:  # the last line hides the lanes past it
                floats.store(row, vector)
        for target, place in self._runs(space, groups, at, interleaved):
            real, imag = vectors(place, 2)
            for half in (0, width):
                picks = [(half + i) // 2 + i % 2 * width for i in range(width)]
                floats.store(target + half, _picked(real, imag, picks))
        for target, place, lanes, odd in self._rest(space, groups, at, transposed + interleaved):
            scale = scales[1] if odd else scales[0]
            if self.lane == 1 and lanes == width:
                floats.store(target, scaled(held.load(place, width), scale))
            else:
                for lane in loop(lanes):
                    floats[target + lane * self.lane] = scaled(held[place + lane], scale)

    def _counts(self, groups: GroupSlots, width: int) -> tuple[int, int]:
        """Of the groups that `_blocks` serves, and of those that `_runs` does."""
        transposed = interleaved = 0
        if self.second == 1 and self.pair == 2 and self.count >= width:
            transposed = groups.count
        elif self.second == 1 and self.lane == 2 and self.count & 1 == 0:
            interleaved = min(groups.count, groups.lines // width)
        return transposed, interleaved

    def _blocks(
        self, space: VectorSpace, groups: GroupSlots, at: int, count: int
    ) -> Iterator[tuple[list[int], int]]:
        """For dense lines: a vector's worth of each, and their place. The last block overlaps."""
        width = space.width
        for group in loop(count):
            lines = [min(group * width + lane, groups.lines - 1) for lane in range(width)]
            rows, start = (
                [at + line * self.lane for line in lines],
                groups.first + group * groups.pitch,
            )
            for wanted in loop(0, self.count, width):
                column = min(wanted, self.count - width)
                yield [row + column for row in rows], space.at(start) + column * width

    def _runs(
        self, space: VectorSpace, groups: GroupSlots, at: int, count: int
    ) -> Iterator[tuple[int, int]]:
        """For complex lines that lie side by side: a point of each in a group, and its place."""
        for pair in loop(self.count >> 1 if count else 0):
            for group in loop(count):
                found = at + pair * self.pair + group * (2 * space.width)
                rt.prefetch(self.floats, found + _ROWS_AHEAD * self.pair + 2 * space.width - 1)
                yield found, space.at(groups.first + group * groups.pitch, pair)

    def _rest(
        self, space: VectorSpace, groups: GroupSlots, at: int, first: int
    ) -> Iterator[tuple[int, int, int, int]]:
        """For any layout: a float of a group, its place, its lanes, and which of a pair it is."""
        width = space.width
        for i in loop(self.count if first < groups.count else 0):
            row = at + (i >> 1) * self.pair + (i & 1) * self.second
            for group in loop(first, groups.count):
                place = space.at(groups.first + group * groups.pitch) + i * width
                lanes = min(groups.lines - group * width, width)
                yield row + group * width * self.lane, place, lanes, i & 1


def _picked(a: Any, b: Any, picks: Iterable[int]) -> Any:
    return rt.vector([a[i] if i < len(a) else b[i - len(a)] for i in picks])


def transpose(rows: list[Any]) -> list[Any]:
    """Of a square. Most shuffles stay within 16 bytes, where they are cheapest."""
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
        high = [i + block for i in low]
        for row in [row for row in range(width) if not row & block]:
            a, b = rows[row], rows[row + block]
            rows[row], rows[row + block] = _picked(a, b, low), _picked(a, b, high)
        block *= 2
    return rows
