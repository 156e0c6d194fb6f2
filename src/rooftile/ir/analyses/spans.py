"""Quick bounds on an int, from the ops that made it. `ranges.py` knows more, and costs more."""

from __future__ import annotations

from rooftile.ir.analyses.intervals import INTERVALS, Range, hull
from rooftile.ir.nodes import Op, Program

SIZE_LIMIT = (1 << 48) - 1  # no extent, stride or grid size is greater: no address space is
_MAX_DEPTH = 24


def leaf_bounds(program: Program, op: Op) -> Range:
    if op.kind == "const":
        return int(op.attr), int(op.attr)
    limit = min(SIZE_LIMIT, op.dtype.bounds[1])
    return {
        "extent": (0, limit),
        "stride": (-limit - 1, limit),
        "grid": (1, limit),
        "position": (0, limit - 1),
        "cube": (0, limit - 1),
        "plane": (0, limit if program.over_rank else program.planes - 1),
        "lane": (0, limit if program.over_rank else program.plane_dim - 1),
    }.get(op.kind, op.dtype.bounds)


def within(bounds: Range, outer: Range) -> bool:
    return outer[0] <= bounds[0] and bounds[1] <= outer[1]


class Spans:
    """With `most`, the bounds hold only where no leaf in `assumed` is greater in magnitude."""

    def __init__(self, program: Program, most: int | None = None) -> None:
        self.assumed: dict[Op, None] = {}
        self._program = program
        self._most = most
        self._known: dict[Op, Range] = {}

    def of(self, op: Op, depth: int = _MAX_DEPTH) -> Range:
        if (bounds := self._known.get(op)) is None:
            bounds = self._known[op] = self._find(op, depth)
        return bounds

    def _find(self, op: Op, depth: int) -> Range:
        if op.block is None:
            return self._leaf(op)
        found = None
        if depth and op.kind == "for":
            found = hull(*(self.of(bound, depth - 1) for bound in op.args[:2]))
        elif depth and op.kind in INTERVALS and op.dtype.is_int and not op.args[0].dtype.is_float:
            found = INTERVALS[op.kind](*(self.of(arg, depth - 1) for arg in op.args))
        return found if found and within(found, op.dtype.bounds) else op.dtype.bounds

    def _leaf(self, op: Op) -> Range:
        low, high = leaf_bounds(self._program, op)
        most = self._most
        if most is None or op.kind == "const" or within((low, high), (-most, most)):
            return low, high
        self.assumed[op] = None
        return max(low, -most), min(high, most)
