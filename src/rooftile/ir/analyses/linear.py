"""Sums of values with constant coefficients, in exact arithmetic that never wraps."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import NamedTuple

from rooftile.ir.analyses.intervals import Range
from rooftile.ir.nodes import Op

_MAX_DEPTH = 12  # of an offset that is written as a sum


class AffineSum(NamedTuple):
    terms: dict[Op, int]  # never changed, and no coefficient is 0
    constant: int = 0

    def plus(self, other: AffineSum, times: int = 1) -> AffineSum:
        """`self + times * other`."""
        terms = dict(self.terms)
        for atom, coefficient in other.terms.items():
            if total := terms.get(atom, 0) + times * coefficient:
                terms[atom] = total
            else:
                terms.pop(atom, None)
        return AffineSum(terms, self.constant + times * other.constant)

    def times(self, factor: int) -> AffineSum:
        return self if factor == 1 else ZERO.plus(self, factor)

    def shifted(self, amount: int) -> AffineSum:
        return AffineSum(self.terms, self.constant + amount)

    def span(self, bounds: Mapping[Op, Range]) -> Range:
        """Its least and greatest value, given those of its atoms."""
        low = high = self.constant
        for atom, coefficient in self.terms.items():
            ends = bounds[atom]
            low += coefficient * ends[coefficient < 0]
            high += coefficient * ends[coefficient > 0]
        return low, high

    def reduced(self) -> AffineSum:
        """The sum with the least coefficients that is negative just where this one is."""
        common = math.gcd(*self.terms.values())
        if common <= 1:
            return self
        return AffineSum({a: c // common for a, c in self.terms.items()}, self.constant // common)


ZERO = AffineSum({})


def as_sum(offset: Op, depth: int = _MAX_DEPTH) -> AffineSum:
    """An offset as a sum of the ops that are not linear."""
    if offset.constant is not None:
        return ZERO.shifted(offset.constant)
    if depth and offset.kind in ("add", "sub"):
        first, second = (as_sum(arg, depth - 1) for arg in offset.args)
        return first.plus(second, 1 if offset.kind == "add" else -1)
    if depth and offset.kind == "mul" and offset.args[1].constant is not None:
        return as_sum(offset.args[0], depth - 1).times(offset.args[1].constant)
    return AffineSum({offset: 1})
