"""Whether two units under `over` can reach the same element of an array.

Each index is written as a sum of atoms: positions, loops' trip counts, and whatever else is not
linear. If two units reach one element, their indices agree on every axis. The array is owned where
those equations force the two to have the same position.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import combinations_with_replacement, product
from typing import NamedTuple

import numpy as np

from rooftile.ir.analyses.intervals import INTERVALS, Range
from rooftile.ir.analyses.linear import ZERO, AffineSum
from rooftile.ir.analyses.spans import leaf_bounds, within
from rooftile.ir.nodes import Block, Buffer, Op, Program
from rooftile.ir.ops import OPS, Effect

_MAX_DEPTH = 40
_MAX_ACCESSES = 64  # that differ. Each pair of them is compared
_OF_THE_LAUNCH = ("const", "arg", "extent", "grid")


class Structure:
    """What holds of a program's ops on every launch."""

    def __init__(self, program: Program) -> None:
        self.program = program
        self.first: dict[Op, Op] = {}  # for a pure op or a load, the first that computes the same
        self.fixed: set[Op] = set()  # the pure ops that are the same for a whole launch
        self.strided: set[object] = set()  # the values and slots that may hold a stride's multiple
        self.owners: dict[Block, Op] = {}
        seen: dict[tuple[object, ...], Op] = {}
        ops, written = list(program.body.walk()), program.buffers("store", "atomic")
        writes: dict[Buffer, Op] = {}  # the latest
        for op in ops:
            self.owners.update(dict.fromkeys(op.blocks, op))
            self.fixed.update(arg for arg in op.args if arg.kind in _OF_THE_LAUNCH)
            self.strided.update(arg for arg in op.args if arg.kind == "stride")
            if OPS[op.kind].effect is Effect.PURE:
                key = op.kind, op.type, op.attr, *map(self.same, op.args)
                self.first[op] = seen.setdefault(key, op)
                if self.fixed.issuperset(op.args):
                    self.fixed.add(op)
            elif op.kind in ("store", "atomic"):
                writes[op.attr[0] if op.kind == "atomic" else op.attr] = op
            elif op.kind == "load":  # as of the index in `bins[x[i]] = bins[x[i]] + 1`
                since = writes.get(op.attr), op.block if op.attr in written else None
                key = op.kind, op.type, (op.attr, since), *map(self.same, op.args)
                self.first[op] = seen.setdefault(key, op)
        count = 0
        while count != (count := len(self.strided)):
            for op in ops:
                inputs = [op.attr] if op.kind == "get" else op.args
                if op.kind not in ("load", "atomic") and not self.strided.isdisjoint(inputs):
                    self.strided.add(op.attr if op.kind == "set" else op)

    def same(self, op: Op) -> Op:
        return self.first.get(op, op)

    def equalities(self, op: Op) -> Iterator[tuple[Op, Op]]:
        """Each position that the branches around `op` equate with a fixed value, and the value."""
        while op.block in self.owners:
            block, op = op.block, self.owners[op.block]
            tests = [op.args[0]] if op.kind == "if" and block is op.blocks[0] else []
            for test in tests:
                tests += test.args if test.kind == "and" else []
                for x, y in (test.args, test.args[::-1]) if test.kind == "eq" else ():
                    if x.kind == "position" and y in self.fixed:
                        yield x, y


class _Access(NamedTuple):
    indices: dict[object, AffineSum]  # by the axis's stride, or by None for the dense one
    pinned: dict[Op, AffineSum]  # the positions that it is only made at


class _Equation(NamedTuple):
    """`first`, for one unit, equals `second` for another: exactly, or modulo `modulus`."""

    first: AffineSum
    second: AffineSum
    modulus: int = 0


class Ownership:
    """`size` gives an int argument, extent or grid size of one launch, or None for any launch."""

    def __init__(self, structure: Structure, size: Callable[[Op], int | None]) -> None:
        self._structure = structure
        self._size = size
        self._sums: dict[Op, AffineSum] = {}
        self._bounds: dict[Op, Range] = {}
        self._divisions: dict[Op, tuple[AffineSum, int]] = {}
        program = structure.program
        leaves = {(x.kind, x.attr): x for op in program.body.walk() for x in op.args if not x.block}
        self._positions = [
            leaves.get(("position", axis)) or Op("position", program.index.scalar, attr=axis)
            for axis in range(program.over_rank)
        ]

    def owned(self, accesses: Sequence[Op]) -> bool:
        """Whether no two units make any of these accesses, all of one array, at one element."""
        distinct = self._distinct(accesses)
        return distinct is not None and self._by_one_unit(
            combinations_with_replacement(distinct, 2)
        )

    def separates(self, some: Sequence[Op], others: Sequence[Op]) -> bool:
        """Whether no unit makes one of `some` where another unit makes one of the `others`."""
        if not (some and others):
            return True
        first, second = self._distinct(some), self._distinct(others)
        return (
            first is not None and second is not None and self._by_one_unit(product(first, second))
        )

    def in_one_pass(
        self, first: Op, second: Op, loops: Sequence[Op], is_steady: Callable[[Op], bool]
    ) -> bool:
        """Whether one unit makes both at one element only in one pass of each of these loops.

        A value `is_steady` if it is the same in all of their passes.
        """
        x, y = self._access(first), self._access(second)
        if x is None or y is None:
            return False
        counters = [loop for loop in loops if loop.kind != "for" or self._sum(loop).terms]
        return self._forces(x, y, counters, set(filter(is_steady, self._atoms(x, y))))

    def may_meet(self, first: Op, second: Op) -> bool:
        """Whether one unit may make both at one element, in one pass of the loops around both."""
        x, y = self._access(first), self._access(second)
        return x is None or y is None or not self._forces(x, y, [first], self._atoms(x, y))

    def _atoms(self, *accesses: _Access) -> set[Op]:
        """Those that are values of the program."""
        sums = (index for access in accesses for index in access.indices.values())
        return {x for index in sums for x in index.terms if x.args or x.kind != "mul"}

    def _access(self, op: Op) -> _Access | None:
        indices = self._indices(op.args[0], _MAX_DEPTH)
        if indices is None:
            return None
        pinned = {x: self._sum(y) for x, y in self._structure.equalities(op)}
        return _Access({axis: _at(index, pinned) for axis, index in indices.items()}, pinned)

    def _distinct(self, accesses: Sequence[Op]) -> list[_Access] | None:
        distinct: list[_Access] = []
        for op in accesses:
            if (access := self._access(op)) not in distinct:
                if access is None or len(distinct) > _MAX_ACCESSES:
                    return None
                distinct.append(access)
        return distinct

    def _by_one_unit(self, pairs: Iterable[tuple[_Access, _Access]]) -> bool:
        unknown = [x for x in self._positions if self._sum(x).terms]
        for first, second in pairs:
            equal = {x for x, value in first.pinned.items() if second.pinned.get(x) == value}
            if not self._forces(first, second, unknown, equal):
                return False
        return True

    # Indices as sums.

    def _indices(self, offset: Op, depth: int) -> dict[object, AffineSum] | None:
        if offset not in self._structure.strided:
            return {None: self._sum(offset)}
        if offset.kind == "stride":
            return {offset.attr: ZERO.shifted(1)}
        if offset.kind not in ("add", "sub", "mul") or not depth:
            return None
        x, y = (self._indices(arg, depth - 1) for arg in offset.args)
        if x is None or y is None:
            return None
        if offset.kind != "mul":
            sign = 1 if offset.kind == "add" else -1
            return {axis: x.get(axis, ZERO).plus(y.get(axis, ZERO), sign) for axis in x | y}
        strides, factor = (y, x) if x.keys() == {None} else (x, y)
        if factor.keys() != {None}:
            return None
        return {axis: self._product(index, factor[None]) for axis, index in strides.items()}

    def _product(self, x: AffineSum, y: AffineSum) -> AffineSum:
        if not (x.terms and y.terms):
            return x.times(y.constant) if x.terms else y.times(x.constant)
        index = self._structure.program.index
        return self._atom(Op("mul", index.scalar), INTERVALS["mul"](self._span(x), self._span(y)))

    def _atom(self, op: Op, bounds: Range | None) -> AffineSum:
        low, high = bounds if bounds and within(bounds, op.dtype.bounds) else op.dtype.bounds
        self._bounds[op] = low, high
        return AffineSum({op: 1}) if low < high else ZERO.shifted(low)

    def _span(self, total: AffineSum) -> Range:
        return total.span(self._bounds)

    def _sum(self, op: Op, depth: int = _MAX_DEPTH) -> AffineSum:
        op = self._structure.same(op)
        if op not in self._sums:
            self._sums[op] = self._leaf(op) if op.block is None else self._compound(op, depth)
        return self._sums[op]

    def _leaf(self, op: Op) -> AffineSum:
        low, high = leaf_bounds(self._structure.program, op)
        if op.kind == "position":
            high = (self._size(Op("grid", op.type, attr=op.attr)) or high + 1) - 1
        elif op.kind != "const" and op in self._structure.fixed:
            low, high = (low, high) if (size := self._size(op)) is None else (size, size)
        return self._atom(op, (low, high))

    def _compound(self, op: Op, depth: int) -> AffineSum:
        on_ints = all(arg.dtype.is_int and not arg.type.width for arg in op.args)
        if not (depth and on_ints and (op.kind in INTERVALS or op.kind == "for")):
            return self._atom(op, None)
        operands = [self._sum(arg, depth - 1) for arg in op.args]
        x, y = operands[0], operands[-1]
        if op.kind == "for":
            return self._counter(op, x, y, depth)
        evaluate = OPS[op.kind].evaluate
        if evaluate and not any(operand.terms for operand in operands):
            with np.errstate(all="ignore"):
                numbers = (np.array(n.constant).astype(op.dtype) for n in operands)
                return ZERO.shifted(int(evaluate(*numbers)))
        total = None
        if op.kind in ("add", "sub"):
            total = x.plus(y, 1 if op.kind == "add" else -1)
        elif op.kind in ("neg", "cast"):
            total = x.times(-1 if op.kind == "neg" else 1)
        elif op.kind == "mul" and not (x.terms and y.terms):
            total = self._product(x, y)
        elif op.kind in ("floordiv", "mod", "shl") and not y.terms and y.constant > 0:
            self._divisions[op] = x, y.constant
            total = x.times(1 << min(y.constant, 64)) if op.kind == "shl" else None
        # An index that wrapped around in its own type has failed a check, or is out of range.
        exact = op.dtype is self._structure.program.index
        if total and (exact or within(self._span(total), op.dtype.bounds)):
            return total
        return self._atom(op, INTERVALS[op.kind](*map(self._span, operands)))

    def _counter(self, loop: Op, start: AffineSum, step: AffineSum, depth: int) -> AffineSum:
        if step.terms or not step.constant:
            return self._atom(loop, None)
        stop, sign = loop.args[1], 1 if step.constant > 0 else -1
        limits = stop.args if stop.kind == ("min" if sign > 0 else "max") else [stop]
        lengths = (self._sum(limit, depth - 1).plus(start, -1).times(sign) for limit in limits)
        last_trip = max(0, min(self._span(length)[1] for length in lengths) - 1) // abs(
            step.constant
        )
        trips = min(last_trip, loop.dtype.bounds[1])
        return start.plus(self._atom(loop, (0, trips)), step.constant)

    # Solving.

    def _forces(
        self, first: _Access, second: _Access, unknown: Sequence[Op], equal: set[Op]
    ) -> bool:
        """Whether they meet only where the `unknown` atoms agree, if the `equal` ones do."""
        equations = [
            _Equation(first.indices.get(axis, ZERO), second.indices.get(axis, ZERO))
            for axis in first.indices | second.indices
        ]
        while not equal.issuperset(unknown):
            found: list[Op] = []
            for equation in equations:
                if (forced := self._forced(equation, equal)) is None:
                    return True
                found += forced
            if not found:
                return False
            equal.update(found)
            quotients = [
                self._divisions[x] for x in equal if x.kind == "floordiv" and x in self._divisions
            ]
            for x in equal:
                if x.kind == "mod" and (division := self._divisions.get(x)):
                    whole, divisor = division
                    equations.append(_Equation(whole, whole, divisor * (division not in quotients)))
        return True

    def _forced(self, equation: _Equation, equal: set[Op]) -> list[Op] | None:
        """The atoms that must be equal in the two units too. None if the equation cannot hold."""
        first, second, modulus = equation
        terms: list[tuple[Op | None, int, Range]] = []  # of the difference of the two sides
        for atom in first.terms | second.terms:
            x, y = first.terms.get(atom, 0), second.terms.get(atom, 0)
            low, high = self._bounds[atom]
            if atom in equal or atom in self._structure.fixed:
                terms += [(None, x - y, (low, high))] * (x != y)
            elif x == y:
                terms.append((atom, abs(x), (low - high, high - low)))
            else:
                terms += [(None, factor, (low, high)) for factor in (x, -y) if factor]

        def can_cancel(low: int, high: int, under: float, leaving: Op | None = None) -> bool:
            """Terms with factors `under` this count by their ranges, the others as multiples."""
            unit = modulus
            for atom, factor, bounds in terms:
                if leaving is not None and atom is leaving:
                    continue
                if abs(factor) < under:
                    least, greatest = INTERVALS["mul"]((factor, factor), bounds) or bounds
                    low, high = low + least, high + greatest
                else:
                    unit = math.gcd(unit, factor)
            return high // unit * unit >= low if unit else low <= 0 <= high

        gap = first.constant - second.constant
        if not (can_cancel(gap, gap, math.inf) and can_cancel(gap, gap, 0)):
            return None
        return [
            atom
            for atom, step, (_, most) in terms
            if atom is not None
            and not can_cancel(gap + step, gap + step * most, step, atom)
            and not can_cancel(gap - step * most, gap - step, step, atom)
        ]


def _at(index: AffineSum, pinned: dict[Op, AffineSum]) -> AffineSum:
    for position, value in pinned.items():
        factor = index.terms.get(position, 0)
        index = index.plus(AffineSum({position: 1}), -factor).plus(value, factor)
    return index
