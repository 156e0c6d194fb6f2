"""The launches of a sort on a CPU."""

from __future__ import annotations

from typing import Any

import rooftile as rt
from rooftile.ops._arguments import device_for, scratch
from rooftile.ops._sort.buckets import LEAST_BUCKETS, MOST_BUCKETS, deal_chunks
from rooftile.ops._sort.network import MOST_IN_NETWORK, MOST_LANES, sort_by_network
from rooftile.ops._sort.pieces import SLACK, Entries, sort_buckets, sort_lines
from rooftile.ops._sort.ranking import MOST_RANKED, rank_lines
from rooftile.ops._sort.tallies import MOST_TALLIED, Tallies

_TASK = 1 << 12  # the fewest elements that are worth a cube
_SHARED = 1 << 14  # a longer line is shared among the cores, if there are few lines
_CACHED = 1 << 18  # and one longer than this in any case


def _for_keys_of(x: Any, length: int) -> int:
    """A limit of a method that compares vectors, which hold half as many keys of 64 bits."""
    return length // 2 if x.dtype.itemsize == 8 else length


def suits_network(x: Any) -> bool:
    """Whether `sort_side_by_side` takes these lines, and is the fastest way to their values."""
    longest = _for_keys_of(x, MOST_IN_NETWORK)
    return len(x.shape) == 2 and x.shape[1] <= longest and x.shape[0] >= MOST_LANES


def sort_side_by_side(x: Any, values: Any, flip: int) -> None:
    lines, length = x.shape
    most = min(lines // MOST_LANES, 4 * device_for(x).properties.cores)
    turned = length >= MOST_LANES and x.strides[1] == values.strides[1] == x.dtype.itemsize
    sort_by_network[min(rt.cdiv(lines * length, _TASK), most), 1](x, values, flip, turned)


def sort_on_cores(x: Any, values: Any, indices: Any, wanted: int, flip: int) -> None:
    if indices is None and suits_network(x):
        sort_side_by_side(x, values, flip)
        return
    (lines, length), cores = x.shape, device_for(x).properties.cores
    counted_in = rt.i32 if length < 2**31 else rt.i64

    def spare(*shape: int) -> Entries:
        return Entries(
            scratch(x, shape, x.dtype), None if indices is None else scratch(x, shape, counted_in)
        )

    def entries(rows: int) -> Entries:
        return Entries(scratch(x, (rows, length), x.dtype) if values is None else values, indices)

    if length <= _SHARED or (length <= _CACHED and lines >= 2 * cores):
        tasks = min(lines, rt.cdiv(lines * length, _TASK), 8 * cores)
        if length <= _for_keys_of(x, MOST_RANKED):
            rank_lines[tasks, 1](x, values, indices, flip)
        else:
            room = spare(tasks, length + SLACK)
            sort_lines[tasks, 1](x, entries(tasks), room, values is not None, counted_in, flip)
        return

    buckets = min(max(1 << length.bit_length() - 9, LEAST_BUCKETS), MOST_BUCKETS)
    chunks = min(rt.cdiv(2 * cores, lines), length // (2 * _TASK))
    counts = scratch(x, (lines, chunks, buckets), counted_in)
    starts, out = scratch(x, (lines, buckets + 1), counted_in), entries(lines)
    tallies = None
    if indices is None:
        shape = lines, chunks, MOST_TALLIED
        tallies = Tallies(scratch(x, shape, x.dtype), scratch(x, shape, counted_in))
    for moving in (False, True):
        deal_chunks[lines * chunks, 1](x, counts, tallies, starts, out, moving, wanted, flip)
    tasks = 4 * chunks
    sort_buckets[lines * tasks, 1](out, spare(lines, length + tasks * SLACK), starts, wanted, flip)
