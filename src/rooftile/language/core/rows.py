"""Views such as `x[i, :3]`, whose shape is known at compile time if the array is large enough.

NumPy cuts a slice short at the array's end, and so does a view. Only where it is used as a value
must it have the whole length, and the launch then checks that before any unit does anything.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from rooftile.errors import KernelIndexError, LaunchError
from rooftile.ir.builder import Builder
from rooftile.ir.nodes import Op, Program
from rooftile.ir.ops import OPS, Effect

MAX_ELEMENTS = 16  # in an array that is a value


class WrongRowLength(KernelIndexError, LaunchError):
    """An argument whose rows do not have the length that the kernel computes on."""


class Length:
    """That an extent is at least `count`, or just that. It compares by value."""

    __slots__ = ("count", "exact", "extent")

    def __init__(self, extent: Op, count: int, exact: bool = False) -> None:
        self.extent, self.count, self.exact = extent, count, exact

    def __hash__(self) -> int:
        return hash((self.extent, self.count, self.exact))

    def __eq__(self, other: object) -> bool:
        mine = self.extent, self.count, self.exact
        return type(other) is Length and mine == (other.extent, other.count, other.exact)

    def holds(self, b: Builder) -> Op:
        return b.apply("eq" if self.exact else "le", b.index(self.count), self.extent)


@dataclass(frozen=True, eq=False)
class Uncut:
    """A view as it is where no slice was cut short, which is so if each of `needs` holds."""

    offset: Any
    lengths: tuple[int | None, ...]  # None: only known at run time
    needs: tuple[Length, ...] = ()
    origin: Op | None = None  # marks where it was made, if its elements may be loaded there

    @property
    def is_small(self) -> bool:
        return 0 < math.prod(length or 0 for length in self.lengths) <= MAX_ELEMENTS


def uncut_slice(item: slice) -> tuple[range, int] | None:
    """The indices of a slice with constant bounds, and the least extent that has them all.

    Negative ones count from the end. None if how many there are depends on the extent.
    """
    step = item.step or 1
    first = (0 if step > 0 else -1) if item.start is None else item.start
    from_end, stop = first < 0, item.stop
    if stop is None and from_end == (step > 0):
        stop = 0 if from_end else -1
    elif stop is None or (stop < 0) != from_end:
        return None
    if not (indices := range(first, stop, step)):
        return None
    ends = indices[0], indices[-1]
    return indices, -min(ends) if from_end else max(ends) + 1


def agreed(views: Sequence[Uncut | None]) -> Sequence[Uncut | None]:
    """The `Uncut`s of the paths that merge, so changed that only their offsets differ."""
    given = [view for view in views if view]
    needs = tuple(dict.fromkeys(need for view in given for need in view.needs))
    visible = all(need.extent.block is None or need.extent.block.open for need in needs)
    if len(given) < len(views) or len({view.lengths for view in given}) > 1 or not visible:
        return [None]
    origins = {view.origin for view in given}
    origin = origins.pop() if len(origins) == 1 else None
    same = all(view.needs == needs and view.origin is origin for view in given)
    return given if same else [replace(view, needs=needs, origin=origin) for view in given]


def check_at_launch(program: Program, checks: dict[Op, Length]) -> set[Op]:
    """Move these checks to the program's start, and give those that were moved.

    One stays where it is if the kernel branches or loops on that extent, and so may avoid it.
    """
    tested: set[Op] = set()
    pending = [arg for op in program.body.walk() if op.blocks for arg in op.args]
    while pending:
        if (op := pending.pop()) not in tested:
            tested.add(op)
            pending += op.args if OPS[op.kind].effect is Effect.PURE else ()
    moved = {
        op: need
        for op, need in checks.items()
        if need.extent.kind == "extent" and (need.extent not in tested or op.block is program.body)
    }
    b, rest = Builder(program), program.body.ops
    program.body.ops = []
    for need, op in {need: op for op, need in reversed(moved.items())}.items():
        b.effect("check", need.holds(b), *op.args[1:], attr=op.attr)
        program.messages[op.attr] = replace(program.messages[op.attr], error=WrongRowLength)
    program.body.ops += rest
    return set(moved)
