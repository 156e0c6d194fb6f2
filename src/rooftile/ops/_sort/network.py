"""On a CPU, a sorting network takes many short lines at once, one on each lane of its vectors.

It is Batcher's merge exchange, which serves any length, on sorted blocks that fit the registers:
where it would compare two elements, two blocks are merged. It is not stable, so it gives no
indices, and it moves only keys. Zeros and NaNs, whose keys do not tell their bits, are put back.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any

import rooftile as rt
from rooftile.ops._sort.keys import element_of, key_of, key_type, same_bits
from rooftile.ops._sort.vectors import bit_length, covering

MOST_LANES = 8  # of 32-bit keys
MOST_IN_NETWORK = 1024  # elements in a line

_BLOCK = 8


@rt.function
def _merging(length: Any, run: Any, bits: Any) -> Iterator[tuple[Any, Any]]:
    """The pairs that put places `run` apart in order, once those twice as far apart are."""
    for step in range(bits - bit_length(run) + 1):
        first, apart = (run, (1 << bits - step) - run) if step else (0, run)
        for start in range(first, length - apart, 2 * run):
            for at in range(start, min(start + run, length - apart)):
                yield at, at + apart


def _exchanged(vectors: list[Any], pairs: Iterable[tuple[int, int]]) -> list[Any]:
    for low, high in pairs:
        a, b = vectors[low], vectors[high]
        vectors[low], vectors[high] = rt.minimum(a, b), rt.maximum(a, b)
    return vectors


_SORT_BLOCK = [pair for run in (4, 2, 1) for pair in _merging(_BLOCK, run, 3)]
_MERGE_BLOCKS = [*_merging(2 * _BLOCK, 1, 4)]  # of which one has the even places


def _transposed(rows: list[Any]) -> list[Any]:
    """Each round swaps the off-diagonal squares of one size."""
    count = len(rows)
    for size in (1 << bit for bit in range(count.bit_length() - 1)):
        rows = [
            rt.vector([rows[i ^ (i ^ j) & size][j ^ (i ^ j) & size] for j in range(count)])
            for i in range(count)
        ]
    return rows


@rt.function
def _sort_columns(keys: Any, blocks: Any, lanes: int) -> None:
    for block in range(blocks):
        places = [(block * _BLOCK + i, 0) for i in range(_BLOCK)]
        found = _exchanged([keys.load(at, lanes) for at in places], _SORT_BLOCK)
        for at, vector in zip(places, found, strict=True):
            keys.store(at, vector)
    bits = bit_length(blocks - 1)
    for bit in range(bits - 1, -1, -1):
        for pair in _merging(blocks, 1 << bit, bits):
            taken = [keys.load((b * _BLOCK + i, 0), lanes) for i in range(_BLOCK) for b in pair]
            for i, vector in enumerate(_exchanged(taken, _MERGE_BLOCKS)):
                keys.store((pair[i // _BLOCK] * _BLOCK + i % _BLOCK, 0), vector)


@rt.function
def _put_back(line: Any, values: Any, key: Any, flip: Any) -> None:
    """The elements with this key, in their first order."""
    to, beyond = 0, len(line)
    while to < beyond:
        middle = (to + beyond) // 2
        to, beyond = (middle + 1, beyond) if key_of(values[middle], flip) < key else (to, middle)
    for at in range(len(line)):
        if to == len(line) or key_of(values[to], flip) != key:
            break
        if key_of(element := line[at], flip) == key:
            values[to] = element
            to += 1


@rt.function
def _load_columns(x: Any, row: Any, keys: Any, flip: Any, lanes: int, turned: bool) -> Any:
    """Gives whether the keys tell every element's bits."""
    exact, step = rt.vector(True, lanes), lanes if turned else 1
    for at in covering(0, x.shape[1], step):
        if turned:
            found = [x.load((row + i, at), lanes) for i in range(lanes)]
            for i in rt.unroll(range(lanes)):
                rt.prefetch(x, (row + lanes + i, at))
        else:
            found = [x.T.load((at, row), lanes)]
        own = [key_of(elements, flip) for elements in found]
        for i, key in enumerate(_transposed(own) if turned else own):
            keys.store((at + i, 0), key)
            if x.dtype.is_float:
                exact &= same_bits(found[i], element_of(own[i], x.dtype, flip))
    return exact.all()


@rt.function
def _store_columns(values: Any, row: Any, keys: Any, flip: Any, lanes: int, turned: bool) -> None:
    for at in covering(0, values.shape[1], lanes if turned else 1):
        if turned:
            columns = [keys.load((at + i, 0), lanes) for i in range(lanes)]
            for i, key in enumerate(_transposed(columns)):
                values.store((row + i, at), element_of(key, values.dtype, flip))
                rt.prefetch(values, (row + lanes + i, at))
        else:
            values.T.store((at, row), element_of(keys.load((at, 0), lanes), values.dtype, flip))


@rt.kernel(plane_dim=1, checked=False)
def sort_by_network(x: rt.Tensor, values: rt.Tensor, flip: int, turned: rt.Const[bool]) -> None:
    """Each cube takes a run of lines, which are at least as many as a vector has lanes.

    Dense lines that are as long as that are `turned` into columns a square at a time.
    """
    task, tasks, (lines, length) = rt.cube_pos(), rt.cube_count(), x.shape
    dtype, wide, blocks = x.dtype, key_type(x.dtype), rt.cdiv(length, _BLOCK)
    lanes = MOST_LANES * 4 // wide.itemsize
    keys = rt.shared((MOST_IN_NETWORK, lanes), wide)
    for at in range(length, blocks * _BLOCK):
        keys.store((at, 0), rt.vector(wide(wide.bounds[1]), lanes))
    for row in covering(task * lines // tasks, (task + 1) * lines // tasks, lanes):
        exact = _load_columns(x, row, keys, flip, lanes, turned)
        _sort_columns(keys, blocks, lanes)
        _store_columns(values, row, keys, flip, lanes, turned)
        if dtype.is_float and not exact:
            for line in range(row, row + lanes):
                for nan in range(2):
                    lost = key_of(dtype(float("nan") if nan else 0.0), flip)
                    _put_back(x[line], values[line], lost, flip)
