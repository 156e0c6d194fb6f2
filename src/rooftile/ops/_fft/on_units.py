"""A GPU's transforms. A cube holds a tile of lines in shared memory, and reads and writes it once.

Neighbouring units move neighbouring elements, whether those are points of a line or lines that lie
side by side. In the stages they take the same point of different lines.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

import rooftile as rt
from rooftile.ops._arguments import DType, Properties, unravel
from rooftile.ops._fft import stages
from rooftile.ops._fft.lines import KernelLines, Signals, read_or_zero, write
from rooftile.ops._fft.roots import Parts, as_order, root, scaled
from rooftile.ops._fft.stages import LineLengths

_UNITS = 256
_TILE_BYTES = 16 << 10  # leaves room for several cubes on a multiprocessor
_BANK_BITS = 5  # after each 32 floats comes a gap, so that a stride of 8 meets every bank
_READS = 4  # that a unit has under way at once
_RUN_BYTES = 32  # the least that memory moves


@rt.struct
class SharedSpace:
    """A `LineSpace` of [point, line]. This unit takes every `step`-th point of a line."""

    floats: rt.Tensor  # [part, place]
    lines: int
    line: int
    first: int
    step: int

    def at(self, slot: int, point: int) -> int:
        place = (slot + point) * self.lines + self.line
        return place + (place >> _BANK_BITS)

    def get(self, slot: int, point: int) -> Parts:
        at = self.at(slot, point)
        return Parts(self.floats[0, at], self.floats[1, at])

    def put(self, slot: int, point: int, value: Parts) -> None:
        at = self.at(slot, point)
        self.floats[0, at], self.floats[1, at] = value.real, value.imag

    def zero(self) -> Parts:
        return Parts(self.floats.dtype(0), self.floats.dtype(0))

    def index(self, number: int) -> int:
        return number

    def points(self, count: int) -> Iterator[int]:
        at = self.first
        while at < count:
            yield at
            at += self.step

    def butterflies(self, count: int, span: int) -> Iterator[tuple[int, int]]:
        for at in self.points(count):
            yield at, at - at % span

    def parts(self, count: int, parts: int, span: int) -> Iterator[tuple[int, int, int]]:
        for task in self.points(count * parts):
            part, at = divmod(task, count)
            yield at, at - at % span, part

    def wait(self) -> None:
        rt.sync_cube()

    def fetch(self, done: int, count: int) -> None:
        pass


@rt.function
def _space(floats: rt.Tensor, lines: int, side_by_side: bool) -> SharedSpace:
    unit, step = rt.u32(rt.unit_pos()), rt.cube_dim() // lines
    first, line = divmod(unit, lines) if side_by_side else divmod(unit, step)[::-1]
    return SharedSpace(floats, lines, line, first, step)


@rt.kernel(checked=False)
def fourier_on_units(
    x: KernelLines,
    out: KernelLines,
    tables: rt.Tensor,
    sizes: tuple[int, int, int],
    sign: float,
    scale: float,
    turn: Any,
    side_by_side: tuple[bool, bool],
    real: rt.Const[int],
    tile: rt.Const[int],
) -> None:
    """`sizes` are a line's length, its padded one, and a cube's lines, which are a power of two.

    `turn` is None, or an order and a factor for each axis of the lines. Those give each line a
    number, and its point `k` is multiplied by root `k * number`.
    """
    extents, dtype, (length, padded, lines) = x.shape[:-1], tables.dtype, map(rt.u32, sizes)
    floats = rt.shared((2, _places(tile)), dtype)
    first, count = rt.cube_pos() * int(lines), math.prod(extents)
    room = max(padded, length + 1)

    space = _space(floats, lines, side_by_side[0])
    index = unravel(min(first + int(space.line), count - 1), extents)
    start = space.first
    while start < room:
        points = [start + i * space.step for i in range(_READS)]
        values = [read_or_zero(x, index, point, dtype) for point in points]
        for point, value in zip(points, values, strict=True):
            if point < room:
                space.put(0, point, Parts(value.real, value.imag * dtype(sign)))
        start += _READS * space.step
    rt.sync_cube()
    space, slots = _space(floats, lines, True), (rt.u32(0), room)
    slot, _ = stages.transform(space, tables, LineLengths(length, padded, 0), real, slots)

    space = _space(floats, lines, side_by_side[1])
    if (line := first + int(space.line)) < count:
        index = unravel(line, extents)
        for point in space.points(rt.u32(out.shape[-1])):
            value = space.get(slot, point)
            if turn is not None:
                order, factors = turn
                number = sum([i * factor for i, factor in zip(index, factors, strict=True)])
                value = value * root(number * int(point), order, dtype)
            value = Parts(value.real * dtype(scale), scaled(value.imag, dtype(sign * scale)))
            write(out, (*index, point), value)


def _places(tile: int) -> int:
    """For two slots, each with so many points, and one more for each line."""
    points = 2 * (tile + _UNITS)
    return points + (points >> _BANK_BITS)


def longest(properties: Properties, part: DType) -> int:
    """Of a line that a cube can hold, once it is padded."""
    points = 1 << 13
    while 2 * _places(points) * part.itemsize > properties.shared_bytes:
        points //= 2
    return points


def lines_in_a_run(part: DType) -> int:
    return _RUN_BYTES // (2 * part.itemsize)


def launch(
    x: Signals,
    out: Signals,
    line: LineLengths,
    tables: rt.Tensor,
    real: int,
    sign: float,
    scale: float,
    turned: bool = False,
) -> None:
    """With `turned`, lines are a matrix's columns. Point `k` of column `j` gets root `k * j`."""
    properties, part, rank = x.properties, x.part, len(x.shape) - 1
    # The lines of a tile are those that lie nearest, in the array whose points do not.
    leader = out if abs(out.strides[-1]) > abs(x.strides[-1]) else x
    axes = sorted(range(rank), key=lambda a: (x.shape[a] > 1, -abs(leader.strides[a])))
    factors = tuple(int(axis == rank - 1) for axis in axes)
    turn = (as_order(line.length * x.shape[-2]), factors) if turned else None
    x, out = x.permuted([*axes, -1]), out.permuted([*axes, -1])
    sides = x.side_by_side, out.side_by_side
    wanted = (1 << (line.padded - 1).bit_length()) * (lines_in_a_run(part) if any(sides) else 1)
    tile = min(longest(properties, part), max(wanted, _TILE_BYTES // (2 * part.itemsize)))
    units, count = min(_UNITS, properties.max_units), math.prod(x.shape[:-1])
    lines = min(units, 1 << (tile // line.padded).bit_length() - 1)
    while lines > 1 and count <= lines // 2:
        lines //= 2
    sizes = line.length, line.padded, lines
    fourier_on_units[rt.cdiv(count, lines), units](
        x.argument(), out.argument(), tables, sizes, sign, scale, turn, sides, real, tile
    )
