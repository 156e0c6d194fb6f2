"""Which of the arrays that a kernel updates are shared among the units of one launch."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import lru_cache
from itertools import combinations, permutations
from typing import Any, NamedTuple

import numpy as np

from rooftile.ir.nodes import Buffer, Op, Program
from rooftile.ir.passes.aliases import merged, possible_aliases
from rooftile.ir.passes.updates import Updates
from rooftile.runtime.addresses import address_of
from rooftile.runtime.device import Operand
from rooftile.runtime.operands import layout_of, overlap

Grid = tuple[int, ...]


class SharedVariant(NamedTuple):
    """What the code of a launch depends on, beyond its signature."""

    updates: Updates
    shared: frozenset[Buffer]
    aliased: bool
    apart: bool

    def program(self) -> Program:
        return self.updates.sharing(self.shared, self.aliased, self.apart)


class Sharing:
    def __init__(self, program: Program) -> None:
        self._updates = updates = Updates(program)
        self._readers = [_reader(program, leaf) for leaf in updates.sizes]
        self._by_sizes = lru_cache(maxsize=256)(updates.shared) if updates.sizes else None
        place = program.params.index
        self._pairs = list(combinations(map(place, updates.combined), 2))
        self._aliases = [(place(a), place(b)) for a, b in possible_aliases(program)]
        self._neighbours = [(place(a), place(b)) for a, b in updates.neighbours]
        self._merged: dict[tuple[int, int], Sharing] = {}
        # If not, no array is shared on any launch.
        self.varies = bool(self._readers or self._pairs or self._aliases or updates.atomic)
        self._written: list[tuple[Buffer, int, int]] = []  # pairs, after the first one's buffer
        if self.varies:
            written = {
                b: place(b) for b in program.buffers("store", "atomic") if b in program.params
            }
            self._written = [(a, written[a], written[b]) for a, b in permutations(written, 2)]

    def variant(self, grid: Grid, values: Sequence[Any]) -> SharedVariant:
        params: Sequence[Any] = self._updates.program.params
        for first, second in self._aliases:
            if _same_elements(values[first], values[second]):
                if (first, second) not in self._merged:
                    program = merged(self._updates.program, params[first], params[second])
                    self._merged[first, second] = Sharing(program)
                return self._merged[first, second].variant(grid, values)
        shared: frozenset[Buffer] = frozenset()
        if self._by_sizes:
            shared = self._by_sizes(tuple([read(grid, values) for read in self._readers]))
        for first, second in self._pairs:
            if _overlap(values[first], values[second]):
                shared |= {params[first], params[second]}
        aliased = bool(shared and self._written) and any(
            buffer in shared and _overlap(values[first], values[second])
            for buffer, first, second in self._written
        )
        apart = bool(shared or self._updates.atomic) and not any(
            _overlap(values[first], values[second]) for first, second in self._neighbours
        )
        return SharedVariant(self._updates, shared, aliased, apart)


def _reader(program: Program, leaf: Op) -> Callable[[Grid, Sequence[Any]], int]:
    if leaf.kind == "grid":
        axis = leaf.attr
        return lambda grid, values: grid[axis]
    if leaf.kind == "arg":
        place = program.params.index(leaf.attr)
        return lambda grid, values: int(values[place])
    place, axis = program.params.index(leaf.attr[0]), leaf.attr[1]
    return lambda grid, values: values[place].shape[axis]


def _overlap(a: Operand, b: Operand) -> bool:
    if isinstance(a, np.ndarray) and isinstance(b, np.ndarray) and a.base is None is b.base:
        return a is b
    return overlap(a, b)


def _same_elements(a: Operand, b: Operand) -> bool:
    alike = a.shape == b.shape and a.strides == b.strides and _overlap(a, b)
    return alike and address_of(layout_of(a)) == address_of(layout_of(b))
