"""Lays array arguments out for a launch. Those that overlap share their shadow cells."""

from __future__ import annotations

import math
from collections.abc import Collection

import numpy as np
from numpy.lib.array_utils import byte_bounds
from numpy.lib.stride_tricks import as_strided

from rooftile.backends.sim.layout import ElementLayout
from rooftile.backends.sim.memory import History, Storage, bits
from rooftile.backends.sim.shadow import Shadow
from rooftile.ir.nodes import Buffer
from rooftile.ir.numerics import Values


def lay_out(
    arrays: dict[Buffer, Values], written: Collection[Buffer], watched: Collection[Buffer]
) -> dict[Buffer, Storage]:
    bounds = {b: byte_bounds(array) if array.size else (0, 0) for b, array in arrays.items()}
    storages = {}
    for aliases in _overlapping(bounds):
        low, high = bounds[aliases[0]][0], max(bounds[b][1] for b in aliases)
        cell = math.gcd(*[n for b in aliases for n in (b.step, bounds[b][0] - low)])  # bytes
        shadow = Shadow((high - low) // cell) if any(b in written for b in aliases) else None
        history = History(shadow, any(b in watched for b in aliases))
        for buffer in aliases:
            array = arrays[buffer]
            layout = ElementLayout(array.shape, tuple(s // buffer.step for s in array.strides))
            cells = (bounds[buffer][0] - low) // cell + np.arange(array.itemsize // cell)
            data = _flat(array, layout.span, buffer.step)
            storages[buffer] = Storage(layout, data, history, cells, buffer.step // cell)
    return storages


def _overlapping(bounds: dict[Buffer, tuple[int, int]]) -> list[list[Buffer]]:
    sets: list[list[Buffer]] = []
    end = 0
    for buffer, (low, high) in sorted(bounds.items(), key=lambda item: item[1]):
        if low >= end:
            sets.append([])
        sets[-1].append(buffer)
        end = max(end, high)
    return sets


def _flat(array: Values, span: int, step: int) -> Values:
    if not span:
        return np.zeros(1, array.dtype)  # what inactive units load
    backwards = tuple(axis for axis, stride in enumerate(array.strides) if stride < 0)
    forwards = np.flip(array, backwards) if backwards else array
    # By way of its bits, since `as_strided` forgets the dtypes that NumPy itself lacks.
    return as_strided(bits(forwards), (span,), (step,)).view(array.dtype)
