"""Index arithmetic in 32 bits, which a GPU does in half the instructions and registers.

A kernel's usual code assumes the bounds here. A launch that is past them gets a second copy.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from rooftile.ir.nodes import Buffer, Op, Program
from rooftile.ir.passes.narrow_index import narrow_index
from rooftile.ir.passes.proofs import apply_ranges
from rooftile.ir.passes.simplify import simplify
from rooftile.ir.rewriting import clone
from rooftile.ir.types import i32, i64
from rooftile.runtime.symbolic.arrays import Ints, span_of
from rooftile.runtime.symbolic.numbers import whole

MOST_SIZE = 2**29  # of an extent or an int argument, so that the sum of a few still fits
_MOST_CUBES = (2**20, 65535, 65535)  # so that a cube's first unit, or its tile's first row, fits
_MOST_OFFSET = i32.bounds[1]
_MOST_UNITS = 2**30  # under `over`


def narrowed(program: Program) -> Program:
    def greatest(leaf: Op) -> int | None:
        if leaf.kind in ("grid", "cube") and not program.over_rank:
            return _MOST_CUBES[int(leaf.attr)]
        return MOST_SIZE if leaf.kind in ("extent", "grid", "position") else None

    program = clone(program)
    simplify(program)
    if apply_ranges(program):  # proofs are easiest before narrowing
        simplify(program)
    narrow_index(program, greatest, MOST_SIZE)
    return program


def fits(program: Program, grid: Ints, values: Sequence[Any]) -> bool:
    """Whether the narrowed program is right for this launch. Of symbols, this makes guards."""
    if program.over_rank:
        if math.prod(grid) > _MOST_UNITS or any(extent > MOST_SIZE for extent in grid):
            return False
    elif any(count > most for count, most in zip(grid, _MOST_CUBES, strict=True)):
        return False
    for param, value in zip(program.params, values, strict=True):
        if isinstance(param, Buffer):
            if not _array_fits(value.shape, value.strides, param.step):
                return False
        elif param.dtype is i64 and not -MOST_SIZE <= whole(value) <= MOST_SIZE:
            return False
    return True


def _array_fits(shape: Ints, strides: Ints, step: int) -> bool:
    most = _MOST_OFFSET * step
    if any(extent > MOST_SIZE for extent in shape) or any(not -most <= s <= most for s in strides):
        return False
    low, high = span_of(shape, strides, 0)
    return bool(high - low <= most)
