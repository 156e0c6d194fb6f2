"""Which of the arrays that a kernel updates are shared among the units of one launch."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import lru_cache
from itertools import combinations
from typing import Any

import numpy as np

from rooftile.ir.nodes import Buffer, Op, Program
from rooftile.ir.passes.updates import Updates
from rooftile.runtime.device import Operand
from rooftile.runtime.operands import overlap

Grid = tuple[int, ...]


class Sharing:
    def __init__(self, program: Program) -> None:
        self.updates = updates = Updates(program)
        self._readers = [_reader(program, leaf) for leaf in updates.sizes]
        self._by_sizes = lru_cache(maxsize=256)(updates.shared) if updates.sizes else None
        places = map(program.params.index, updates.combined)
        self._pairs = list(combinations(places, 2))
        self.varies = bool(self._readers or self._pairs)  # or else none is shared, on any launch

    def arrays(self, grid: Grid, values: Sequence[Any]) -> frozenset[Buffer]:
        shared: frozenset[Buffer] = frozenset()
        if self._by_sizes:
            shared = self._by_sizes(tuple([read(grid, values) for read in self._readers]))
        for first, second in self._pairs:
            if _overlap(values[first], values[second]):
                params = self.updates.program.params
                shared = shared.union(
                    p for p in (params[first], params[second]) if isinstance(p, Buffer)
                )
        return shared

    def program(self, grid: Grid, values: Sequence[Any]) -> Program:
        return self.updates.sharing(self.arrays(grid, values))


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
