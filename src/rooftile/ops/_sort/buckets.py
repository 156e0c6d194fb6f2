"""On a CPU, all cores deal a long line into buckets, each of which one core then sorts.

The buckets are laid out from a sample. The middle one holds just the median. They are evenly spaced
out to the median distance from that, and then widen in step with the distance, so that outliers and
long tails leave the bulk well spread. Any layout gives the same result.
"""

from __future__ import annotations

from typing import Any

import rooftile as rt
from rooftile.ops._sort.keys import has_values, key_of, key_type, unsigned, value_of
from rooftile.ops._sort.pieces import Entries
from rooftile.ops._sort.vectors import bit_length, covering, running_sum, width

LEAST_BUCKETS, MOST_BUCKETS = 128, 4096

_OCTAVE_BITS = 3  # the buckets on each side span 2 ** this many doublings of the distance
_SAMPLES = 128
_BLOCK = 1024
_ONE = 0x3F800000  # the bits of 1.0


@rt.function
def _least_with(numbers: Any, below: Any) -> Any:
    """The number of that rank, counted from 0."""
    found = numbers.dtype(numbers.dtype.bounds[1])
    for i in range(len(numbers)):
        own, counts = numbers[i], rt.vector(rt.i32(0), width())
        for at in range(0, len(numbers), width()):
            counts += rt.i32(numbers.load(at, width()) <= own)
        found = min(found, own) if rt.i32(counts.sum()) > below else found
    return found


@rt.struct
class BucketLayout:
    median: Any  # a key
    shift: Any  # which brings the distances of ints that matter into 30 bits
    scale: Any  # and then the median distance to 1
    buckets: Any
    by_value: rt.Const[bool]

    def buckets_of(self, keys: Any) -> Any:
        apart = _distance(keys, self.median, self.by_value)
        if self.by_value:
            apart = rt.bitcast(apart, value_of(self.median).dtype)
        else:
            apart = rt.f32(rt.i32(rt.minimum(apart >> self.shift, 1 << 30)))
        half, fine = rt.i32(self.buckets // 2), bit_length(self.buckets) - 2 - _OCTAVE_BITS
        # A float's bits are a logarithm in even steps. Those of a NaN are past the last bucket.
        steps = rt.bitcast(rt.f32(apart * self.scale) + 1, rt.u32) - _ONE >> (
            rt.u32(23 - fine) & 31
        )
        away = rt.i32(rt.minimum(steps, rt.u32(half - 2))) + 1
        return half + rt.where(keys > self.median, away, 0) - rt.where(keys < self.median, away, 0)


def _distance(keys: Any, median: Any, by_value: bool) -> Any:
    """An unsigned int, or the bits of a float."""
    if by_value:
        return unsigned(abs(value_of(keys) - value_of(median)))
    return unsigned(rt.maximum(keys, median) - rt.minimum(keys, median))


@rt.function
def _layout(line: Any, buckets: Any, flip: Any) -> BucketLayout:
    by_value, stride = has_values(line.dtype), len(line) // _SAMPLES
    sample = rt.local(_SAMPLES, key_type(line.dtype))
    for i in range(_SAMPLES):  # off the beat of any period that the line has
        sample[i] = key_of(line[i * stride + (i * 0x9E3779B1 % 2**32 * stride >> 32)], flip)
    median = _least_with(sample, _SAMPLES // 2)
    distances, equal = rt.local(_SAMPLES, unsigned(median).dtype), 0
    for i in range(_SAMPLES):
        distances[i] = _distance(sample[i], median, by_value)
        equal += int(sample[i] == median)
    usual = _least_with(distances, (_SAMPLES - 1 + equal) // 2)
    if by_value:
        return BucketLayout(median, 0, 1 / rt.bitcast(usual, line.dtype), buckets, by_value)
    shift = usual.dtype(max(bit_length(usual) - 20, 0)) & usual.dtype.bits - 1
    scale = 1 / rt.f32(max(rt.i32(usual >> shift), 1))
    return BucketLayout(median, shift, scale, buckets, by_value)


@rt.function
def _find_places(counts: Any, chunk: Any, places: Any, starts: Any) -> None:
    """Where a chunk's part of each bucket goes. The first chunk's are the buckets' `starts`."""
    chunks, buckets = counts.shape
    before = zeros = rt.vector(counts.dtype(0), width())
    for at in range(0, buckets, width()):
        total = earlier = zeros
        for other in range(chunks):
            earlier = total if other == chunk else earlier
            total += counts.load((other, at), width())
        within = running_sum(total)
        places.store(at, before + within - total + earlier)
        if chunk == 0:
            starts.store(at + 1, before + within)
        before += within[-1]
    if chunk == 0:
        starts[0] = 0


@rt.kernel(plane_dim=1, checked=False)
def deal_chunks(
    x: rt.Tensor, counts: rt.Tensor, starts: rt.Tensor, out: Entries, moving: bool, flip: int
) -> None:
    """Count each chunk's elements by bucket. A second launch is `moving` them to `out`."""
    _, chunks, buckets = counts.shape
    row, chunk = divmod(rt.cube_pos(), chunks)
    line, target, length = x[row], out.at(row), x.shape[1]
    layout = _layout(line, buckets, flip)
    places, found = rt.shared(MOST_BUCKETS, counts.dtype), rt.shared(_BLOCK + width(), rt.i32)
    if moving:
        _find_places(counts[row], chunk, places, starts[row])
    else:
        for at in range(0, buckets, width()):
            places.store(at, rt.vector(places.dtype(0), width()))

    stop = (chunk + 1) * length // chunks
    for first in range(chunk * length // chunks, stop, _BLOCK):
        count = min(stop - first, _BLOCK)
        for at in covering(0, count):
            keys = key_of(line.load(first + at, width()), flip)
            found.store(at + width(), layout.buckets_of(keys))
        if moving:
            for at in rt.unroll(range(count), by=4):
                own = found[at + width()]
                places[own] = (to := places[own]) + 1
                target.values[to] = line[first + at]
                if target.indices is not None:
                    target.indices[to] = first + at
        else:
            for at in rt.unroll(range(count), by=4):
                places[found[at + width()]] += 1
    if not moving:
        for at in range(0, buckets, width()):
            counts.store((row, chunk, at), places.load(at, width()))
