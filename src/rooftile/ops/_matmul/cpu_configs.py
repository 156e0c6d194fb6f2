"""A CPU's configs. Each compiles only its register tile, and passes its block sizes at run time.

So the plan of a config has room for the largest block, and its levels are `evened`. A launch says
how many blocks there are, from the real sizes.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Hashable
from dataclasses import dataclass, replace

from rooftile import cdiv
from rooftile.ops._matmul.plan import IN_PLACE, RUN, Plan
from rooftile.tile import Levels, Reader

DEEPEST = 576  # words in a step, which are summed in a row. Nine taps of 64 channels fill it
TALLEST = 1032  # rows of a block
WIDEST_BYTES = 1024  # of a row of a block's sums
FEW_ROWS = 16
STREAMED_BYTES = 16384  # of a row of sums, while `b` streams past
_HALF_A_WAY = 2048  # bytes. A way of the nearest cache is a page long
_LONG_SUM = 32 * DEEPEST  # terms, beyond which the steps' totals must be carried


@dataclass(frozen=True)
class CallTraits:
    """What a config's code depends on, besides itself."""

    vector_bytes: int
    itemsize: int  # of a sum
    terms: int  # in a word of a stage: bytes are packed in pairs


@dataclass(frozen=True, repr=False)
class CpuConfig(ABC):
    leaf: tuple[int, int]  # the rows and columns of sums that stay in registers
    block: tuple[int, int, int]  # the most that a cube has of m and n, and a step of k
    shares: tuple[int, int] = (1, 1)  # what the counts of cubes along m and n are multiples of
    parts: int = 1  # cubes that split each sum

    @abstractmethod
    def plan(self, call: CallTraits, k: int) -> Plan: ...

    @abstractmethod
    def _method(self) -> str: ...

    @property
    @abstractmethod
    def sum_order(self) -> Hashable:
        """Configs for which it is equal give the same bits."""

    def for_width(self, n: int) -> CpuConfig:
        """What runs on a result with this many columns."""
        return self

    def counts(self, m: int, n: int, k: int) -> dict[str, int]:
        """Of the evened tiles."""
        sizes = zip("mn", (m, n), self.block, self.shares, strict=False)
        return {axis: cdiv(size, most * share) * share for axis, size, most, share in sizes}

    def _cubes(self, levels: Levels, *, even: bool = True) -> Levels:
        levels = levels.cubes("m", "n")
        levels = (levels.evened() if even else levels).batches("b")
        return levels.across(k=self.parts) if self.parts > 1 else levels

    def __repr__(self) -> str:
        def sizes(*numbers: int) -> str:
            return "x".join(map(str, numbers))

        words = [self._method(), f"{sizes(*self.block)} blocks", f"{sizes(*self.leaf)} tiles"]
        words += [f"{sizes(*self.shares)} shares"] * (self.shares != (1, 1))
        return ", ".join(words + [f"sum in {self.parts} parts"] * (self.parts > 1))


@dataclass(frozen=True, repr=False)
class Blocked(CpuConfig):
    """A block of `b` stays in a core's cache, and each register tile of the rows runs over it."""

    packs: str = "b"  # the operands that are copied to a stage
    exact: bool = False  # whether the block is compiled in, for matrices that take little time each
    if_it_spans: tuple[int, int] | None = None  # a wider leaf, for an n that is no wider than it

    def for_width(self, n: int) -> CpuConfig:
        wider = self.if_it_spans
        return replace(self, leaf=wider) if wider and n <= wider[1] else self

    def plan(self, call: CallTraits, k: int) -> Plan:
        (rows, columns), (m, n, depth) = self.leaf, self.block
        whole = self.parts == 1 and 0 < k <= _LONG_SUM
        levels = Levels.leaf(m=rows, n=columns, k=4)
        if self.exact:
            levels = levels.walk(k=cdiv(depth, 4))
        else:
            # A step starts at a whole vector, or one that is packed along k would straddle two
            # quantised blocks. A long sum has its totals beside its sums, so half the rows.
            unit = call.vector_bytes // 2
            levels = levels.walk(k=unit // 4).walk(k=DEEPEST * call.terms // unit)
            m, n = TALLEST // (1 if whole else 2), WIDEST_BYTES // call.itemsize
        levels = levels.walk(n=cdiv(n, columns)).walk(m=cdiv(m, rows)).walk_every("k")
        levels = self._cubes(levels if self.exact else levels.evened(), even=not self.exact)
        a, b = (Reader.CYCLIC if side in self.packs else Reader.IN_PLACE for side in "ab")
        run = RUN if self.exact and depth <= 32 else 32 * levels[1].tile["k"]
        return Plan(levels, (a, b), run=run, leafwise=whole and k <= run)

    def counts(self, m: int, n: int, k: int) -> dict[str, int]:
        if self.exact:
            return {}
        return super().counts(m, n, k) | {"k": cdiv(k, self.block[2])}

    @property
    def sum_order(self) -> Hashable:
        return "steps", self.block[2], self.parts, self.exact

    def _method(self) -> str:
        packed = f"{' and '.join(self.packs)} packed" if self.packs else "in place"
        return packed + ", exact" * self.exact + ", widened to fit" * bool(self.if_it_spans)


@dataclass(frozen=True, repr=False)
class Streamed(CpuConfig):
    """Few rows: `b` streams past once, a few of its rows at a time, and the sums stay in cache."""

    def plan(self, call: CallTraits, k: int) -> Plan:
        rows, columns = self.leaf
        levels = Levels.leaf(m=rows, n=columns, k=self.block[2])
        levels = levels.walk(m=cdiv(self.block[0], rows))
        levels = levels.walk(n=cdiv(STREAMED_BYTES // call.itemsize, columns))
        # In a stage, the rows of `a` are at fixed distances, and need no registers.
        readers = (Reader.CYCLIC, Reader.IN_PLACE) if rows > 2 and call.terms == 1 else IN_PLACE
        return Plan(self._cubes(levels.walk_every("k")), readers, always_runs=True)

    @property
    def sum_order(self) -> Hashable:
        return "term by term", self.parts, self.block[2] if self.parts > 1 else None

    def _method(self) -> str:
        return "b streamed"


@dataclass(frozen=True, repr=False)
class Dotted(CpuConfig):
    """`b` is contiguous along k, so vectors run along k, and each sum is a dot product."""

    def plan(self, call: CallTraits, k: int) -> Plan:
        (rows, columns), depth = self.leaf, call.vector_bytes // 2
        levels = Levels.leaf(m=rows, n=columns, k=depth)
        across = cdiv(WIDEST_BYTES // call.itemsize, columns)
        if rows > 2:  # in steps, so that a part of `b` stays near for all the tiles of the rows
            levels = levels.walk(k=cdiv(self.block[2], depth)).walk(m=cdiv(FEW_ROWS, rows))
            levels = levels.walk(n=across).walk_every("k").evened()
        else:
            levels = levels.walk_every("k").walk(n=across)
        levels = self._cubes(levels)
        # A vector's elements share the terms.
        return Plan(levels, IN_PLACE, run=RUN * call.vector_bytes // 4, always_runs=True)

    @property
    def sum_order(self) -> Hashable:
        """Fewer than three sums of a tile are each taken in several sets."""
        rows, columns = self.leaf
        return "by lanes", rows > 2 and self.block[2], self.parts, columns < 3 and self.leaf

    def _method(self) -> str:
        return "dot products"


@dataclass(frozen=True, repr=False)
class ByStride:
    """The rows of `b` may all fall on one or two sets of the nearest cache, which then holds few.

    A key does not say so, and so each call chooses.
    """

    usual: CpuConfig
    if_rows_collide: CpuConfig

    def chosen(self, row_bytes: int) -> CpuConfig:
        return self.usual if row_bytes % _HALF_A_WAY else self.if_rows_collide

    @property
    def sum_order(self) -> Hashable:
        orders = self.usual.sum_order, self.if_rows_collide.sum_order
        return orders[0] if orders[0] == orders[1] else orders

    def __repr__(self) -> str:
        return f"{self.usual}; if rows collide, {self.if_rows_collide}"
