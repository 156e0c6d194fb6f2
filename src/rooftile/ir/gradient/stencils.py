"""Finds the accesses that lie a constant distance from a unit's position.

Such a load's gradient can be gathered by the unit at the element, instead of being scattered with
atomics. An index that is clamped or wrapped has that form between some bounds on the position.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import reduce
from typing import NamedTuple

from rooftile.ir.analyses.atomics import buffer_of
from rooftile.ir.analyses.polynomials import Polynomial, Polynomials, Product
from rooftile.ir.gradient.nesting import Size, evaluate
from rooftile.ir.gradient.source import SourceProgram
from rooftile.ir.nodes import Block, Buffer, Op

_FARTHEST = 8
_MAX_DEPTH = 8
Walks = Sequence[tuple[int, int]]  # each a step, and how many times it is taken
ZERO, ONE = Polynomial({}), Polynomial({(): 1})


class Limit(NamedTuple):
    """The least or the greatest position on an axis."""

    axis: int
    is_least: bool
    value: Polynomial


class Neighbour(NamedTuple):
    """Within the `limits`, an offset is `rest` plus each `(position + shift) * step`."""

    shifts: tuple[int, ...]
    steps: tuple[Polynomial, ...]
    rest: Polynomial
    limits: tuple[Limit, ...]


class _Irregular(Exception):
    pass


def value_of(polynomial: Polynomial, size: Size) -> int:
    terms = polynomial.terms.items()
    return sum(n * math.prod(evaluate(atom, size) for atom in atoms) for atoms, n in terms)


class Stencils:
    def __init__(self, source: SourceProgram) -> None:
        self._source, self._polynomials = source, Polynomials()
        self.is_fixed = source.nesting.is_fixed
        index, axes = source.program.index.scalar, range(source.program.over_rank)
        self._positions = [self._polynomials.atom(Op("position", index, attr=a)) for a in axes]
        self._found: dict[Op, Neighbour | None] = {}

    def neighbour(self, access: Op) -> Neighbour | None:
        if access not in self._found:
            try:
                self._found[access] = self._neighbour(access)
            except _Irregular:
                self._found[access] = None
        return self._found[access]

    def _neighbour(self, access: Op) -> Neighbour:
        limits: list[Limit] = []
        rest = self._inside(access.args[0], limits, _MAX_DEPTH)
        strided, buffer = self._source.structure.strided, buffer_of(access)
        if any(atom.block and atom in strided for atom in rest.atoms):
            raise _Irregular
        shifts, steps, axes = [], [], set[Product]()
        for position in self._positions:
            step = rest.factor(position)
            if len(step.terms) != 1:
                raise _Irregular
            [(axis, scale)] = step.terms.items()
            if axis in axes or scale < 0 or axis != _strides_in(axis, buffer)[:1]:
                raise _Irregular
            axes.add(axis)
            shifts.append(rest.terms.get(axis, 0) // scale)
            steps.append(step)
            rest = rest.split({position}.__contains__)[1].plus(step, -shifts[-1])
        mixed = any(term not in axes and _strides_in(term, buffer) in axes for term in rest.terms)
        if mixed or max(map(abs, shifts)) > _FARTHEST:
            raise _Irregular
        return Neighbour(tuple(shifts), tuple(steps), rest, tuple(limits))

    def _inside(self, op: Op, limits: list[Limit], depth: int) -> Polynomial:
        """Its value where clamps and wraps do nothing. `limits` gains where that is."""
        total = ZERO
        for atoms, scale in self._polynomials.of(op).terms.items():
            factors = (self._plain(atom, limits, depth) for atom in atoms)
            total = total.plus(reduce(self._polynomials.product, factors, ONE), scale)
        return total

    def _plain(self, op: Op, limits: list[Limit], depth: int) -> Polynomial:
        if depth and not self.is_fixed(op):
            own: list[Limit] = []
            try:
                found = self._unclamped(op, own, depth - 1)
            except _Irregular:
                found = None
            if found is not None and any(atom in self._positions for atom in found.atoms):
                limits += own
                return found
        return Polynomial({(op,): 1})

    def _unclamped(self, op: Op, limits: list[Limit], depth: int) -> Polynomial | None:
        if op.kind == "select":
            return self._inside(op.args[2 - self._truth(op.args[0], limits, depth)], limits, depth)
        if op.kind not in ("min", "max", "mod", "abs"):
            return None
        x, y = (self._inside(arg, limits, depth) for arg in (op.args[0], op.args[-1]))
        if op.kind == "abs":
            return x if self._is_positive(x, limits, 0, 0) else ZERO.plus(x, -1)
        if op.kind != "mod":
            return x if self._is_positive(x.plus(y, -1), limits, 0, 0) == (op.kind == "max") else y
        if any(term and term in y.terms for term in x.terms):  # as in `(i + n - 1) % n`
            x = x.plus(y, -1)
        limits += self._at_least(x, 0), self._at_least(y.plus(x, -1), 1)
        return x

    def _truth(self, test: Op, limits: list[Limit], depth: int) -> bool:
        if test.kind == "not":
            return not self._truth(test.args[0], limits, depth)
        if test.kind in ("and", "or") and depth:
            truths = [self._truth(arg, limits, depth - 1) for arg in test.args]
            return all(truths) if test.kind == "and" else any(truths)
        if (
            test.kind not in ("lt", "le", "eq", "ne")
            or test.args[0].type != self._positions[0].type
        ):
            raise _Irregular
        x, y = (self._inside(arg, limits, depth) for arg in test.args)
        greater = self._is_positive(y.plus(x, -1), limits, test.kind != "le", test.kind != "lt")
        return greater if test.kind in ("lt", "le") else test.kind == "ne"

    def _is_positive(self, x: Polynomial, limits: list[Limit], above: int, below: int) -> bool:
        """For positions that are past any constant and short of any size; and by how much."""
        moving, fixed = x.split(self._positions.__contains__)
        signs = {n > 0 for term, n in fixed.terms.items() if term}
        signs = signs or {n > 0 for n in moving.terms.values()}
        if len(signs) != 1:
            raise _Irregular
        positive = signs.pop()
        limits.append(
            self._at_least(x, above) if positive else self._at_least(ZERO.plus(x, -1), below)
        )
        return positive

    def _at_least(self, x: Polynomial, least: int) -> Limit:
        moving, fixed = x.plus(ONE, -least).split(self._positions.__contains__)
        if len(moving.terms) != 1 or not all(map(self.is_fixed, fixed.atoms)):
            raise _Irregular
        [(atoms, sign)] = moving.terms.items()
        if len(atoms) != 1 or abs(sign) != 1:
            raise _Irregular
        return Limit(atoms[0].attr, sign > 0, ZERO.plus(fixed, -sign))

    def surely_shared(self, store: Op, other: Op, grid: Sequence[int]) -> bool:
        """Whether two units meet at an element, if every unit makes both accesses."""
        offset = self._polynomials.of(store.args[0])
        free = [x for x, n in zip(self._positions, grid, strict=True) if n > 1]
        plain = all(self.is_fixed(x) or x in self._positions for x in offset.atoms)
        if plain and offset == self._polynomials.of(other.args[0]):
            return any(x not in offset.atoms for x in free)
        x, y = self.neighbour(store), self.neighbour(other)
        if not (x and y and plain) or x.limits or y.limits or x[1:3] != y[1:3]:
            return False
        gaps = [abs(a - b) for a, b in zip(x.shifts, y.shifts, strict=True)]
        return any(gaps) and all(gap < n for gap, n in zip(gaps, grid, strict=True))

    def fills(self, buffer: Buffer, grid: Sequence[int], size: Size) -> bool:
        """Whether a launch stores every element, whichever paths its units take."""
        counts = dict(zip(self._positions, grid, strict=True))
        stored = self._surely_stored(self._source.program.body, buffer, size, counts)
        return any(
            tiles(buffer, walks, {first for other, first in stored if other == walks}, size)
            for walks in {walks for walks, _ in stored}
        )

    def _surely_stored(
        self, block: Block, buffer: Buffer, size: Size, counts: dict[Op, int]
    ) -> set[tuple[Walks, int]]:
        """For each store, how its offset goes along the positions and loops, and from where."""
        nesting, found = self._source.nesting, set[tuple[Walks, int]]()
        for op in nesting.stretches[block][0]:
            if op.kind == "store" and op.attr is buffer:
                offset = self._polynomials.of(op.args[0])
                parts = [*map(offset.factor, counts), offset.split(counts.__contains__)[1]]
                if all(self.is_fixed(atom) for part in parts for atom in part.atoms):
                    *steps, first = (value_of(part, size) for part in parts)
                    found.add((tuple(zip(steps, counts.values(), strict=True)), first))
            elif op.kind in ("if", "scope"):
                arms = [self._surely_stored(arm, buffer, size, counts) for arm in op.blocks]
                found |= arms[0] & arms[-1]
            elif nesting.is_counted(op) and all(map(self.is_fixed, op.args)):
                start, stop, step = (evaluate(bound, size) for bound in op.args)
                if start == 0 < stop and step == 1:
                    found |= self._surely_stored(op.blocks[0], buffer, size, counts | {op: stop})
        return found


def _strides_in(atoms: Product, buffer: Buffer) -> Product:
    return tuple(atom for atom in atoms if atom.kind == "stride" and atom.attr[0] is buffer)


def layout_of(buffer: Buffer, size: Size) -> Walks:
    """The stride and the extent of each axis."""
    leaves = (
        [Op(kind, attr=(buffer, a)) for kind in ("stride", "extent")] for a in range(buffer.ndim)
    )
    return [(size(stride), size(extent)) for stride, extent in leaves]


def tiles(buffer: Buffer, walks: Walks, firsts: set[int], size: Size) -> bool:
    """Whether the walks, from each of `firsts`, meet every element and nothing else."""
    gap = min(firsts - {0}, default=1)
    if firsts != set(range(0, gap * len(firsts), gap)):
        return False
    return _joined([*walks, (gap, len(firsts))]) == _joined(layout_of(buffer, size))


def _joined(walks: Walks) -> Walks:
    joined: list[tuple[int, int]] = []
    for step, count in sorted(walk for walk in walks if walk[1] != 1):
        if joined and joined[-1][0] * joined[-1][1] == step:
            joined[-1] = joined[-1][0], joined[-1][1] * count
        else:
            joined.append((step, count))
    return joined
