"""Which of the arrays that a kernel updates are shared among the units of one launch."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from itertools import combinations, permutations
from typing import Any, NamedTuple

from rooftile.ir.nodes import Buffer, Op, Program
from rooftile.ir.passes.aliases import merged, possible_aliases
from rooftile.ir.passes.updates import Updates
from rooftile.runtime.overlap import overlap, same_elements
from rooftile.runtime.symbolic.numbers import computed, value_of, whole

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

    def _shares(self, shared: frozenset[Buffer], *sizes: int) -> bool:
        return self._by_sizes is not None and self._by_sizes(sizes) == shared

    def variant(self, grid: Grid, values: Sequence[Any]) -> SharedVariant:
        params: Sequence[Any] = self._updates.program.params
        for first, second in self._aliases:
            if same_elements(values[first], values[second]):
                if (first, second) not in self._merged:
                    program = merged(self._updates.program, params[first], params[second])
                    self._merged[first, second] = Sharing(program)
                return self._merged[first, second].variant(grid, values)
        shared: frozenset[Buffer] = frozenset()
        if self._by_sizes:
            sizes = [read(grid, values) for read in self._readers]
            shared = self._by_sizes(tuple(map(value_of, sizes)))
            computed(partial(self._shares, shared), *sizes)
        for first, second in self._pairs:
            if overlap(values[first], values[second]):
                shared |= {params[first], params[second]}
        aliased = bool(shared and self._written) and any(
            buffer in shared and overlap(values[first], values[second])
            for buffer, first, second in self._written
        )
        apart = bool(shared or self._updates.atomic) and not any(
            overlap(values[first], values[second]) for first, second in self._neighbours
        )
        return SharedVariant(self._updates, shared, aliased, apart)


def _reader(program: Program, leaf: Op) -> Callable[[Grid, Sequence[Any]], int]:
    if leaf.kind == "grid":
        axis = leaf.attr
        return lambda grid, values: grid[axis]
    if leaf.kind == "arg":
        place = program.params.index(leaf.attr)
        return lambda grid, values: whole(values[place])
    place, axis = program.params.index(leaf.attr[0]), leaf.attr[1]
    return lambda grid, values: values[place].shape[axis]
