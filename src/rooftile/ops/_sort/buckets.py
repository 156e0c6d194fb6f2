"""On a CPU, all cores deal a long line into buckets, each of which one core then sorts.

The buckets are laid out from a sample. The middle one holds just the median. They are evenly spaced
out to about the quartiles, and then widen in step with the distance, so that outliers and long
tails leave the bulk well spread. A bucket that would still get much of the sample, as that of a
tight cluster does, is cut at keys from the sample. Any layout gives the same result.
"""

from __future__ import annotations

from typing import Any

import rooftile as rt
from rooftile.ops._sort.keys import has_values, key_of, key_type, unsigned
from rooftile.ops._sort.pieces import Entries
from rooftile.ops._sort.ranking import find_ranks
from rooftile.ops._sort.tallies import MOST_TALLIED, Tallies, write_run
from rooftile.ops._sort.vectors import bit_length, covering, lanes, running_sum, width

LEAST_BUCKETS, MOST_BUCKETS = 256, 4096

_OCTAVE_BITS = 3  # the buckets on each side span 2 ** this many doublings of the distance
_SAMPLES = 128
_CUTS = 16  # at most, so a bucket of unequal keys gets about one in this many at worst
_BLOCK = 1024
_LINE_BYTES = 64
_ONE = 0x3F800000  # the bits of 1.0


@rt.struct
class BucketLayout:
    middle: Any  # the median as a finite float, or else as a key
    shift: Any  # which brings the distances of keys that matter into 30 bits
    scale: Any  # and then that of a quartile to 1
    half: Any  # of the buckets
    coarseness: Any  # the bits of an f32 that tell no buckets apart
    flip: Any

    def buckets_of(self, elements: Any) -> Any:
        if has_values(elements.dtype):
            ahead = elements - self.middle
            apart, below, equal = abs(ahead), ahead < 0, ahead == 0
            turned = -rt.i32(below) ^ rt.i32(self.flip)
        else:
            keys = key_of(elements, self.flip)
            apart = rt.minimum(_distance(keys, self.middle) >> self.shift, 1 << 30)
            apart, equal = rt.f32(rt.i32(apart)), keys == self.middle
            turned = -rt.i32(keys < self.middle)
        # A float's bits are a logarithm in even steps. Those of a NaN are past the last bucket.
        steps = rt.bitcast(rt.f32(apart * self.scale) + 1, rt.u32) - _ONE >> self.coarseness
        away = rt.i32(rt.minimum(steps, rt.u32(self.half - _CUTS - 2))) + 1
        return self.half + (rt.where(equal, 0, away) ^ turned)


def _distance(a: Any, b: Any) -> Any:
    return unsigned(rt.maximum(a, b) - rt.minimum(a, b))


@rt.function
def _sorted_sample(line: Any, flip: Any) -> Any:
    drawn, sample = (rt.shared(_SAMPLES, line.dtype) for _ in range(2))
    keys, places = (rt.shared(_SAMPLES, dtype) for dtype in (key_type(line.dtype), rt.i32))
    stride = len(line) // _SAMPLES
    for i in range(_SAMPLES):  # off the beat of any period that the line has
        drawn[i] = line[i * stride + (i * 0x9E3779B1 % 2**32 * stride >> 32)]
        keys[i] = key_of(drawn[i], flip)
    find_ranks(keys, _SAMPLES, places)
    for i in range(_SAMPLES):
        sample[places[i]] = drawn[i]
    return sample


@rt.function
def _layout(sample: Any, buckets: Any, flip: Any) -> BucketLayout:
    median, before, after = key_of(sample[_SAMPLES // 2], flip), 0, 0
    for i in range(_SAMPLES):
        key = key_of(sample[i], flip)
        before, after = before + int(key < median), after + int(key > median)
    quartiles = sample[before // 2], sample[_SAMPLES - 1 - after // 2]
    common = rt.i32(buckets // 2), rt.u32(25 + _OCTAVE_BITS - bit_length(buckets)) & 31, flip
    if has_values(sample.dtype):
        middle = sample[_SAMPLES // 2]
        middle = middle if abs(middle) < float("inf") else sample.dtype(0)
        return BucketLayout(middle, 0, 1 / max(abs(q - middle) for q in quartiles), *common)
    usual = max(_distance(key_of(q, flip), median) for q in quartiles)
    shift = usual.dtype(max(bit_length(usual) - 20, 0)) & usual.dtype.bits - 1
    return BucketLayout(median, shift, 1 / rt.f32(max(rt.i32(usual >> shift), 1)), *common)


@rt.function
def _find_cuts(sample: Any, layout: BucketLayout) -> tuple[Any, Any]:
    """Keys, above each of which elements go one bucket further, and their count."""
    cuts, count, step = rt.shared(_CUTS, key_type(sample.dtype)), 0, _SAMPLES // _CUTS
    for at in range(0, _SAMPLES, step):
        ends = rt.vector([sample[at], sample[at + step - 1]])
        buckets, keys = layout.buckets_of(ends), key_of(ends, layout.flip)
        if buckets[0] == buckets[1] and keys[0] != keys[1]:
            cuts[count] = keys[0]
            count += 1
    return cuts, count


@rt.function
def _find_places(counts: Any, chunk: Any, places: Any, starts: Any, wanted: Any) -> Any:
    """Where a chunk's part of each bucket goes. The first chunk's are the buckets' `starts`.

    Gives the end of the buckets that hold the first `wanted` places.
    """
    chunks, buckets = counts.shape
    before = zeros = rt.vector(counts.dtype(0), width())
    needed = zeros + counts.dtype.bounds[1]
    for at in range(0, buckets, width()):
        total = earlier = zeros
        for other in range(chunks):
            earlier = total if other == chunk else earlier
            total += counts.load((other, at), width())
        ends = before + running_sum(total)
        places.store(at, ends - total + earlier)
        if chunk == 0:
            starts.store(at + 1, ends)
        needed = rt.where(ends < counts.dtype(wanted), needed, rt.minimum(needed, ends))
        before = zeros + ends[-1]
    if chunk == 0:
        starts[0] = 0
    return int(needed.min())


@rt.function
def _all_equal(numbers: Any, count: Any) -> Any:
    if count < width():
        return False
    for at in covering(0, count):
        if (numbers.load(at, width()) != numbers[0]).any():
            return False
    return True


@rt.function
def _count_distinct(sample: Any) -> Any:
    count = 1
    for i in range(1, _SAMPLES):
        count += int(key_of(sample[i], 0) != key_of(sample[i - 1], 0))
    return count


@rt.kernel(plane_dim=1, checked=False)
def deal_chunks(
    x: rt.Tensor,
    counts: rt.Tensor,
    tallies: Tallies | None,
    starts: rt.Tensor,
    out: Entries,
    moving: bool,
    wanted: int,
    flip: int,
) -> None:
    """Count each chunk's elements by bucket. A second launch is `moving` them to `out`.

    The elements of buckets past the first `wanted` places all go to one place, on a cache line of
    the chunk's own. That limit also holds if another thread changes `x` between the launches.
    """
    _, chunks, buckets = counts.shape
    row, chunk = divmod(rt.cube_pos(), chunks)
    line, target, length = x[row], out.at(row), x.shape[1]
    sample = _sorted_sample(line, flip)
    layout = _layout(sample, buckets, flip)
    cuts, cut_count = _find_cuts(sample, layout)
    places, padded = rt.shared(MOST_BUCKETS, counts.dtype), rt.shared(_BLOCK + width(), rt.i32)
    found = padded[width() :]  # the vector that covers a short block starts before it
    last = length - 1
    if moving:
        needed = _find_places(counts[row], chunk, places, starts[row], wanted)
        last = min(needed + chunk * 2 * _LINE_BYTES, last)
    else:
        for at in range(0, buckets, width()):
            places.store(at, rt.vector(places.dtype(0), width()))

    def find_buckets(source: Any, start: Any, count: Any) -> None:
        for at in covering(0, count):
            elements = source.load(start + at, width())
            own = layout.buckets_of(elements)
            if cut_count:
                keys = key_of(elements, flip)
                for cut in range(cut_count):
                    own += rt.i32(keys > cuts[cut])
            padded.store(at + width(), own)

    begin, stop = chunk * length // chunks, (chunk + 1) * length // chunks
    if tallies is not None:
        tallied = tallies.at((row, chunk))
        if not moving:
            tallied.take(line, begin, stop if _count_distinct(sample) <= MOST_TALLIED else begin)
        find_buckets(tallied.values, 0, MOST_TALLIED)
        for i in range(MOST_TALLIED):
            run = int(tallied.counts[i])
            if moving:
                start = min(int(places[found[i]]), length - run)
                write_run(target.values, start, run, tallied.values[i])
            places[found[i]] += places.dtype(run)
            begin += run

    for first in range(begin, stop, _BLOCK):
        count = min(stop - first, _BLOCK)
        find_buckets(line, first, count)

        if _all_equal(found, count):  # as in a line that is nearly sorted
            start = min(int(places[found[0]]), length - count)
            places[found[0]] += places.dtype(count)
            for at in covering(0, count if moving and start <= last else 0):
                target.values.store(start + at, line.load(first + at, width()))
                if target.indices is not None:
                    target.indices.store(start + at, first + at + lanes(target.indices.dtype))
        elif moving:
            for at in rt.unroll(range(count), by=4):
                places[found[at]] = (place := places[found[at]]) + 1
                to = min(int(place), last)
                target.values[to] = line[first + at]
                if target.indices is not None:
                    target.indices[to] = first + at
                for array in target.arrays:  # too many streams for the processor to follow
                    rt.prefetch(array, to + _LINE_BYTES // array.dtype.itemsize)
        else:
            for at in rt.unroll(range(count), by=4):
                places[found[at]] += 1
    if not moving:
        for at in range(0, buckets, width()):
            counts.store((row, chunk, at), places.load(at, width()))
