"""A GPU's sort, by digits from the lowest up.

A cube sorts a tile in shared memory, four bits at a time. That is all for a line that fits a tile.
A longer one takes a pass for each byte of its keys: cubes count the bytes of their tiles, the
counts are summed, and cubes sort each tile by that byte and move its runs to their places. So
neighbouring units read neighbours and mostly write them, and no cube waits for another.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import rooftile as rt
from rooftile.ops._arguments import DType, Properties, device_for, dtype_of, scratch
from rooftile.ops._sort.keys import key_of, key_type, unsigned

_BITS = 4  # of the digit that a tile is sorted by at once
_DIGITS = 1 << _BITS
_BYTES = 256  # the values of the digit of a pass
_LEAST_UNITS = 32
_CUBES = 8  # for each multiprocessor


def _spread(at: Any) -> Any:
    """A gap after every 32 words, so that units with runs of their own use different banks."""
    return at + (at >> 5)


def fits(properties: Properties, dtype: DType, units: int, items: int) -> bool:
    tile = _spread(units * items) * (key_type(dtype).itemsize + 4)
    words = _spread(units * _DIGITS) + 2 * units + 2 * _BYTES + 16
    return units <= properties.max_units and tile + 4 * words <= properties.shared_bytes


def _digits_of(element: Any, flip: Any) -> Any:
    """The key, counted from the least that the element's type has."""
    return unsigned(key_of(element, flip)) + 2 ** (element.dtype.bits - 1)


def _byte(digits: Any, shift: Any) -> Any:
    return rt.i32(digits >> digits.dtype(shift)) & _BYTES - 1


@rt.function
def _each(count: int) -> Iterator[Any]:
    """This unit's share of so many things, which neighbours take in turn."""
    for first in range(0, count, rt.cube_dim()):
        if (at := first + rt.unit_pos()) < count:
            yield at


@rt.function
def _sum_before(count: Any, sums: Any) -> Any:
    """The sum of earlier units' counts. `sums` has a word for each unit, free since a barrier."""
    unit, units = rt.unit_pos(), rt.cube_dim()
    if "plane_ops" in rt.device_properties().features and units % rt.plane_dim() == 0:
        through = rt.plane_inclusive_sum(count)
        if rt.lane() == rt.plane_dim() - 1:
            sums[rt.plane_pos()] = through
        rt.sync_cube()
        for plane in range(rt.plane_pos()):
            through += sums[plane]
        return through - count
    through = count
    for bit in range((units - 1).bit_length()):
        sums[unit] = through
        rt.sync_cube()
        if unit >= 1 << bit:
            through += sums[unit - (1 << bit)]
        rt.sync_cube()
    return through - count


@rt.function
def _starts_from_counts(counts: Any, each: int, sums: Any) -> None:
    """An exclusive running sum in place, of `each` counts for a unit, with their gaps."""
    first = rt.unit_pos() * each
    own = [counts[_spread(first + i)] for i in range(each)]
    before = _sum_before(sum(own[1:], own[0]), sums)
    for i in rt.unroll(range(each)):
        counts[_spread(first + i)] = before
        before += own[i]
    rt.sync_cube()


@rt.struct
class SharedTile:
    digits: Any
    origins: Any  # where in the tile each key was at first
    counts: Any  # for each digit, of each unit
    sums: Any
    items: rt.Const[int]

    @rt.function
    def load(self, line: Any, first: Any, flip: Any) -> None:
        """Past the line's end are the greatest keys, which therefore stay at the tile's end."""
        for item in rt.unroll(range(self.items)):
            at, digits = item * rt.cube_dim() + rt.unit_pos(), ~self.digits.dtype(0)
            if first + at < len(line):
                digits = _digits_of(line[first + at], flip)
            self.digits[_spread(at)], self.origins[_spread(at)] = digits, at
        rt.sync_cube()

    @rt.function
    def sort(self, start: Any, stop: Any) -> None:
        """By those bits of the keys."""
        unit, units, counts = rt.i32(rt.unit_pos()), rt.cube_dim(), self.counts
        run = [_spread(unit * self.items + item) for item in range(self.items)]
        for shift in range(start, stop, _BITS):
            digits, origins = [self.digits[at] for at in run], [self.origins[at] for at in run]
            cells = [_spread((_byte(own, shift) & _DIGITS - 1) * units + unit) for own in digits]
            for digit in rt.unroll(range(_DIGITS)):
                counts[_spread(digit * units + unit)] = 0
            earlier = [_take(counts, cell) for cell in cells]
            rt.sync_cube()
            _starts_from_counts(counts, _DIGITS, self.sums)
            for item in rt.unroll(range(self.items)):
                to = _spread(counts[cells[item]] + earlier[item])
                self.digits[to], self.origins[to] = digits[item], origins[item]
            rt.sync_cube()


def _take(counts: Any, cell: Any) -> Any:
    counts[cell] = (count := counts[cell]) + 1
    return count


def _new_tile(dtype: DType, items: int) -> SharedTile:
    units, digits = rt.cube_dim(), rt.u64 if dtype.bits == 64 else rt.u32
    sizes = units * items, units * _DIGITS
    origins, counts = (rt.shared(_spread(size), rt.i32) for size in sizes)
    return SharedTile(
        rt.shared(len(origins), digits), origins, counts, rt.shared(units, rt.i32), items
    )


@rt.kernel(checked=False)
def sort_tiles(
    x: rt.Tensor, values: rt.Tensor, indices: rt.Tensor, flip: int, items: rt.Const[int]
) -> None:
    """A cube sorts a line that fits its tile."""
    row, tile = rt.cube_pos(), _new_tile(x.dtype, items)
    tile.load(x[row], 0, flip)
    tile.sort(0, x.dtype.bits)
    for at in range(rt.unit_pos(), x.shape[1], rt.cube_dim()):
        origin = tile.origins[_spread(at)]
        if values is not None:
            values[row, at] = x[row, origin]
        if indices is not None:
            indices[row, at] = origin


@rt.kernel(checked=False)
def count_bytes(x: rt.Tensor, counts: rt.Tensor, span: int, shift: int, flip: int) -> None:
    """`counts[line, byte, chunk]`, for chunks of `span` elements."""
    row, chunk = divmod(rt.cube_pos(), counts.shape[2])
    own, first = rt.shared(_BYTES, rt.i32), chunk * span
    for byte in _each(_BYTES):
        own[byte] = 0
    rt.sync_cube()
    for at in range(first + rt.unit_pos(), min(first + span, x.shape[1]), rt.cube_dim()):
        rt.atomic_add(own, _byte(_digits_of(x[row, at], flip), shift), 1)
    rt.sync_cube()
    for byte in _each(_BYTES):
        counts[row, byte, chunk] = own[byte]


@rt.kernel(checked=False)
def sum_counts(counts: rt.Tensor, totals: rt.Tensor) -> None:
    """Each count becomes the sum of those of earlier chunks. A cube takes one byte of one line."""
    row, byte = divmod(rt.cube_pos(), _BYTES)
    own, chunks = counts[row, byte], counts.shape[2]
    each, total = rt.cdiv(chunks, rt.cube_dim()), counts.dtype(0)
    first = rt.unit_pos() * each
    for at in range(first, min(first + each, chunks)):
        total += own[at]
    before = _sum_before(total, rt.shared(rt.cube_dim(), counts.dtype))
    for at in range(first, min(first + each, chunks)):
        own[at], before = before, before + own[at]
    if rt.unit_pos() == rt.cube_dim() - 1:
        totals[row, byte] = before


@rt.kernel(checked=False)
def move_bytes(
    source: tuple[rt.Tensor, rt.Tensor],
    target: tuple[rt.Tensor, rt.Tensor],
    counts: rt.Tensor,
    totals: rt.Tensor,
    span: int,
    shift: int,
    flip: int,
    items: rt.Const[int],
) -> None:
    """Move elements and indices to their places by one byte. The first pass reads no indices."""
    (x, old_indices), (values, indices), units = source, target, rt.cube_dim()
    row, chunk = divmod(rt.cube_pos(), counts.shape[2])
    tile, each = _new_tile(x.dtype, items), rt.cdiv(_BYTES, units)
    places = rt.shared(_spread(each * units), counts.dtype)  # where each byte's next element goes
    for byte in _each(each * units):
        places[_spread(byte)] = totals[row, byte] if byte < _BYTES else 0
    rt.sync_cube()
    _starts_from_counts(places, each, rt.shared(units, counts.dtype))
    for byte in _each(_BYTES):
        places[_spread(byte)] += counts[row, byte, chunk]

    def byte_at(at: Any) -> Any:
        return _byte(tile.digits[_spread(at)], shift)

    stop = min((chunk + 1) * span, x.shape[1])
    for first in range(chunk * span, stop, units * items):
        count = min(stop - first, units * items)
        tile.load(x[row], first, flip)
        tile.sort(shift, shift + 8)
        for at in range(rt.unit_pos(), count, units):
            if at == 0 or byte_at(at - 1) != byte_at(at):
                places[_spread(byte_at(at))] -= at
        rt.sync_cube()
        for at in range(rt.unit_pos(), count, units):
            origin, to = first + int(tile.origins[_spread(at)]), places[_spread(byte_at(at))] + at
            values[row, to] = x[row, origin]
            if indices is not None:
                indices[row, to] = origin if shift == 0 else int(old_indices[row, origin])
        rt.sync_cube()
        for at in range(rt.unit_pos(), count, units):
            if at == count - 1 or byte_at(at + 1) != byte_at(at):
                places[_spread(byte_at(at))] += at + 1
        rt.sync_cube()


def sort_in_cubes(x: Any, values: Any, indices: Any, flip: int, units: int, items: int) -> None:
    lines, length = x.shape
    if length <= units * items:
        while units > _LEAST_UNITS and length <= units // 2 * items:
            units //= 2
        sort_tiles[lines, units](x, values, indices, flip, items)
        return

    counted_in, passes = rt.i32 if length < 2**31 else rt.i64, dtype_of(x).itemsize
    most_chunks = rt.cdiv(_CUBES * device_for(x).properties.cores, lines)
    span = rt.cdiv(length, units * items * most_chunks) * units * items
    chunks = rt.cdiv(length, span)
    counts = scratch(x, (lines, _BYTES, chunks), counted_in)
    totals = scratch(x, (lines, _BYTES), counted_in)

    def spare() -> tuple[Any, Any]:
        narrow = None if indices is None else scratch(x, x.shape, counted_in)
        return scratch(x, x.shape, x.dtype), narrow

    # Passes take turns between two pairs of arrays, and end in the results.
    last = scratch(x, x.shape, x.dtype) if values is None else values, indices
    turns = last, spare() if passes > 1 else last
    source = x, turns[passes % 2][1]
    for byte in range(passes):
        target = turns[(passes - 1 - byte) % 2]
        count_bytes[lines * chunks, units](source[0], counts, span, 8 * byte, flip)
        sum_counts[lines * _BYTES, _LEAST_UNITS](counts, totals)
        move_bytes[lines * chunks, units](
            source, target, counts, totals, span, 8 * byte, flip, items
        )
        source = target
