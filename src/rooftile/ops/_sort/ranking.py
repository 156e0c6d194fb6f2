"""Sorts of a few elements: each goes after the lesser ones, and after the equal ones before it."""

from __future__ import annotations

from typing import Any

import rooftile as rt
from rooftile.ops._sort.keys import key_of, key_type
from rooftile.ops._sort.vectors import lanes, width

MOST_RANKED = 64  # elements in a line of `rank_lines`


@rt.kernel(checked=False)
def rank_elements(x: rt.Tensor, values: rt.Tensor, indices: rt.Tensor, flip: int) -> None:
    """A unit for each element, on any device and with any strides."""
    *row, at = rt.position()
    line, place = x[tuple(row)], rt.i32(0)
    key = key_of(element := line[at], flip)
    for other in range(len(line)):
        found = key_of(line[other], flip)
        place += rt.i32((found < key) | ((found == key) & (rt.i32(other) < rt.i32(at))))
    place = min(place, rt.i32(len(line) - 1))  # even if another thread is changing `x`
    if values is not None:
        values[(*row, place)] = element
    if indices is not None:
        indices[(*row, place)] = at


@rt.function
def find_ranks(keys: Any, count: Any, places: Any) -> None:
    """`keys` ends in the greatest key, from `count` to the end of a vector."""
    for at in range(0, count, width()):
        own, place = keys.load(at, width()), rt.vector(keys.dtype(at), width())
        for first in range(0, at, width()):
            place -= sum(keys.dtype(keys[first + i] > own) for i in range(width()))
        for i in rt.unroll(range(width())):
            other = keys[at + i]
            place += keys.dtype((other < own) | ((other == own) & (lanes(keys.dtype) > i)))
        for first in range(at + width(), count, width()):
            place += sum(keys.dtype(keys[first + i] < own) for i in range(width()))
        places.store(at, rt.i32(place))


@rt.kernel(plane_dim=1, checked=False)
def rank_lines(x: rt.Tensor, values: rt.Tensor, indices: rt.Tensor, flip: int) -> None:
    """On a CPU, each cube takes a run of lines."""
    task, tasks, (lines, length) = rt.cube_pos(), rt.cube_count(), x.shape
    keys, places = (rt.shared(MOST_RANKED, t) for t in (key_type(x.dtype), rt.i32))
    whole = (length - 1) // width() * width()
    inside = lanes(rt.i32) < rt.i32(length - whole)
    for row in range(task * lines // tasks, (task + 1) * lines // tasks):
        for at in range(0, whole, width()):
            keys.store(at, key_of(x.load((row, at), width()), flip))
        last = key_of(x.load((row, whole), width(), mask=inside), flip)
        keys.store(whole, rt.where(inside, last, keys.dtype.bounds[1]))
        find_ranks(keys, length, places)
        for at in rt.unroll(range(length), by=2):
            if values is not None:
                values[row, places[at]] = x[row, at]
            if indices is not None:
                indices[row, places[at]] = at
