"""A CPU's sort of pieces that fit one core's cache: whole lines, or the buckets of long ones.

One counting pass deals a piece into about as many bins as it has elements, evenly spaced from its
least key to its greatest. Most elements are then a few places from their own, and vectors find that
place by counting the neighbours that are out of order. A crowded bin is a piece in its turn.
"""

from __future__ import annotations

from typing import Any

import rooftile as rt
from rooftile.ops._arguments import DType
from rooftile.ops._sort.keys import has_values, key_of, key_type, unsigned, value_of
from rooftile.ops._sort.vectors import bit_length, covering, lanes, running_sum, width

SLACK = 16  # elements past the end of a task's spare memory, which a vector may read

_CROWDED = 16  # a bin of more elements is dealt again
_FEW = 32  # a piece of no more is not dealt
_FINE_BITS = 14  # a piece gets a bin for every one or two elements, if that is at most 2 ** this
_COARSE_BITS = 11  # a longer one gets at most 2 ** this many bins,
_CHILD_BITS = 9  # in place of 2 ** this many times as many
_LEAST_BITS = 5
_MAGNITUDES = 64  # a float is small if the range of its piece is this many times as large
_BLOCK = _CROWDED << _COARSE_BITS  # holds any piece that is dealt finely, and any run of thin bins
# A pass leaves at most 2 ** _COARSE_BITS crowded bins, and all but the first settle _LEAST_BITS.
_MOST_WAITING = (64 // _LEAST_BITS + 2) << _COARSE_BITS


@rt.struct
class Entries:
    """Elements, and their indices or None."""

    values: Any
    indices: Any

    @property
    def arrays(self) -> list[Any]:
        return [array for array in (self.values, self.indices) if array is not None]

    def at(self, index: Any) -> Entries:
        return Entries(self.values[index], None if self.indices is None else self.indices[index])

    def put(self, to: Any, source: Entries, at: Any) -> None:
        for own, other in zip(self.arrays, source.arrays, strict=True):
            own[to] = other[at]

    def put_vector(self, source: Entries, at: Any) -> None:
        for own, other in zip(self.arrays, source.arrays, strict=True):
            own.store(at, other.load(at, width()))


@rt.struct
class PieceSorter:
    """A unit's working memory."""

    spare: Entries
    counts: Any  # for each bin: its size, then where it starts, then where it ends
    places: Any  # for each element of a block: its bin, and later its place
    keys: Any  # of a run of thin bins, between two margins
    flip: Any

    def keys_at(self, entries: Entries, at: Any) -> Any:
        return key_of(entries.values.load(at, width()), self.flip)

    @rt.function
    def is_sorted(self, piece: Entries, size: Any) -> Any:
        for at in covering(0, size - 1):
            if (self.keys_at(piece, at + 1) < self.keys_at(piece, at)).any():
                return False
        return True

    @rt.function
    def extremes(self, piece: Entries, size: Any) -> tuple[Any, Any]:
        least = greatest = self.keys_at(piece, size - width())
        for at in range(0, size - width(), width()):
            keys = self.keys_at(piece, at)
            least, greatest = rt.minimum(least, keys), rt.maximum(greatest, keys)
        return least.min(), greatest.max()

    @rt.function
    def is_even(self, piece: Entries, size: Any, least: Any, greatest: Any) -> Any:
        """Whether even steps in value suit these floats better than steps in their keys.

        Each doubling has as many keys, so those suit only floats of many magnitudes.
        """
        small = (value_of(greatest) - value_of(least)) / _MAGNITUDES
        sizes = abs(value_of(self.keys_at(piece, (size - width()) // 2)))
        return rt.i32((sizes > 0) & (sizes < small)).sum() <= width() // 2

    @rt.function
    def starts_from_counts(self, bins: Any) -> Any:
        """Gives the greatest count."""
        before = most = rt.vector(self.counts.dtype(0), width())
        for at in range(0, bins, width()):
            counts = self.counts.load(at, width())
            within = running_sum(counts)
            self.counts.store(at, before + within - counts)
            before, most = before + within[-1], rt.maximum(most, counts)
        return int(most.max())

    @rt.function
    def deal(self, piece: Entries, size: Any, by_value: Any) -> tuple[Any, Any]:
        """Deal a piece into `spare`. Gives the count of bins, and the most unequal keys in one."""
        counts, places = self.counts, self.places
        least, greatest = self.extremes(piece, size)
        bits = max(bit_length(size - 1) - 1, _LEAST_BITS)
        if bits > _FINE_BITS:
            bits = min(max(bits - _CHILD_BITS, _LEAST_BITS), _COARSE_BITS)
        span = unsigned(greatest - least)
        shift = span.dtype(max(bit_length(span) - bits, 0)) & span.dtype.bits - 1
        bins = int(span >> shift) + 1
        if has_values(piece.values.dtype):
            scale = ((1 << bits) - 2) / (value_of(greatest) - value_of(least))
            by_value = by_value and shift > 0 and 0 < scale < float("inf")
            by_value = by_value and self.is_even(piece, size, least, greatest)
            bins = 1 << bits if by_value else bins

        for at in range(0, bins, width()):
            counts.store(at, rt.vector(counts.dtype(0), width()))
        fullest = 0
        for moving in range(2):
            for first in range(0, size, _BLOCK):
                count = min(size - first, _BLOCK)
                if not moving or size > _BLOCK:
                    for at in covering(0, count):
                        keys = self.keys_at(piece, first + at)
                        if has_values(piece.values.dtype) and by_value:
                            found = _rounded((value_of(keys) - value_of(least)) * scale)
                        else:
                            found = rt.i32(unsigned(keys - least) >> shift)
                        places.store(at + width(), found)
                if moving:
                    for at in rt.unroll(range(count), by=4):
                        own = places[at + width()]
                        counts[own] = (to := counts[own]) + 1
                        self.spare.put(to, piece, first + at)
                else:
                    for at in rt.unroll(range(count), by=4):
                        counts[places[at + width()]] += 1
            if not moving:
                fullest = self.starts_from_counts(bins)
        return bins, fullest if shift > 0 else 1

    @rt.function
    def settle(self, piece: Entries, start: Any, stop: Any, reach: Any) -> None:
        """Sort a run of `spare` into `piece`, where no pair out of order is over `reach` apart."""
        keys, size = self.keys, stop - start
        for at in range(0, size, width()):
            keys.store(_FEW + at, self.keys_at(self.spare, start + at))
        for at in range(0, reach, width()):
            keys.store(_FEW + size + at, rt.vector(keys.dtype(keys.dtype.bounds[1]), width()))
        for at in range(0, size, 2 * width()):
            own = keys.load(_FEW + at, 2 * width())
            place = keys.dtype(at) + keys.dtype(rt.vector(range(2 * width())))
            for away in range(1, reach + 1):
                place += keys.dtype(keys.load(_FEW + at + away, len(own)) < own)
                place -= keys.dtype(keys.load(_FEW + at - away, len(own)) > own)
            self.places.store(at, rt.i32(place))
        source, target = self.spare.at(slice(start, None)), piece.at(slice(start, None))
        for at in rt.unroll(range(size), by=4):
            target.put(self.places[at], source, at)

    @rt.function
    def sort(self, line: Entries, start: Any, stop: Any, waiting: Any) -> None:
        waiting[0, 0], waiting[0, 1], top, by_value = start, stop - start, 1, True
        while top:
            top -= 1
            first, size = int(waiting[top, 0]), int(waiting[top, 1])
            piece = line.at(slice(first, None))
            if size <= _FEW:
                for at in range(size):
                    self.spare.put(at, piece, at)
                bins, fullest = 0, size
            elif self.is_sorted(piece, size):
                continue
            else:
                bins, fullest = self.deal(piece, size, by_value)
                by_value = False
                if fullest == 1:
                    for at in covering(0, size):
                        piece.put_vector(self.spare, at)
                    continue

            done, own = 0, 0 if fullest > _CROWDED else bins
            while done < size:
                # The next run of thin bins goes from `done` to `thin`, and a crowded one to `end`.
                thin, end, most = size, size, fullest
                if own < bins:
                    thin, most = done, 1
                    while own < bins:
                        end, own = int(self.counts[own]), own + 1
                        if end - thin > _CROWDED:
                            break
                        thin, most = end, max(most, end - thin)
                if done < thin:
                    self.settle(piece, done, thin, most - 1)
                if thin < end:
                    for at in covering(thin, end):
                        piece.put_vector(self.spare, at)
                    waiting[top, 0], waiting[top, 1] = first + thin, end - thin
                    top += 1
                done = end


def _rounded(number: Any) -> Any:
    """A small float that is not negative, as an int next to it: the low bits of a large sum."""
    large = 2.0**52 if number.dtype.bits == 64 else 2.0**23
    return rt.i32(rt.bitcast(number + large, key_type(number.dtype))) & 2**23 - 1


@rt.function
def _working_memory(spare: Entries, counted_in: DType, flip: Any) -> tuple[PieceSorter, Any]:
    keys = rt.shared(_BLOCK + 4 * _FEW, key_type(spare.values.dtype))
    keys.store(0, rt.vector(keys.dtype(keys.dtype.bounds[0]), _FEW))
    counts, places = rt.shared(1 << _FINE_BITS, counted_in), rt.shared(_BLOCK + _FEW, rt.i32)
    return PieceSorter(spare, counts, places, keys, flip), rt.shared((_MOST_WAITING, 2), counted_in)


@rt.kernel(plane_dim=1, checked=False)
def sort_lines(
    x: rt.Tensor,
    out: Entries,
    spare: Entries,
    keeps_values: rt.Const[bool],
    counted_in: rt.Const[DType],
    flip: int,
) -> None:
    """Each cube sorts a run of lines. Unless it `keeps_values`, it has one line of `out.values`."""
    task, tasks, (lines, length) = rt.cube_pos(), rt.cube_count(), x.shape
    sorter, waiting = _working_memory(spare.at(task), counted_in, flip)
    for row in range(task * lines // tasks, (task + 1) * lines // tasks):
        indices = None if out.indices is None else out.indices[row]
        line = Entries(out.values[row if keeps_values else task], indices)
        for at in covering(0, length):
            line.values.store(at, x.load((row, at), width()))
            if indices is not None:
                indices.store(at, at + lanes(indices.dtype))
        sorter.sort(line, 0, length, waiting)


@rt.kernel(plane_dim=1, checked=False)
def sort_buckets(out: Entries, spare: Entries, starts: rt.Tensor, wanted: int, flip: int) -> None:
    """Each cube sorts the buckets that start in its share of a line's first `wanted` places."""
    tasks, buckets = rt.cube_count() // len(starts), starts.shape[1] - 1
    row, task = divmod(rt.cube_pos(), tasks)
    bucket, beyond = 0, buckets
    while bucket < beyond:
        middle = (bucket + beyond) // 2
        if int(starts[row, middle]) < task * wanted // tasks:
            bucket = middle + 1
        else:
            beyond = middle
    # Its buckets all use the start of one stretch, so that stays in the cache.
    own = spare.at((row, slice(int(starts[row, bucket]) + task * SLACK, None)))
    sorter, waiting = _working_memory(own, starts.dtype, flip)
    while (start := int(starts[row, bucket])) < (task + 1) * wanted // tasks:
        bucket += 1
        if (stop := int(starts[row, bucket])) > start + 1:
            sorter.sort(out.at(row), start, stop, waiting)
