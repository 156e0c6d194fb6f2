"""Ranks the configs of a device whose cores each run one unit on vectors.

The first comes from a model of the registers, the caches and the cores. Each rival changes one
of its choices, and most of them have its code and its order of summation.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from rooftile import cdiv, i8
from rooftile.ops._matmul.cpu_configs import (
    DEEPEST,
    FEW_ROWS,
    STREAMED_BYTES,
    TALLEST,
    WIDEST_BYTES,
    Blocked,
    ByStride,
    CpuConfig,
    Dotted,
    Streamed,
)
from rooftile.ops._matmul.plan import MatmulProblem, accumulation_type

_ROWS = 6  # of a register tile. With 2 or 4 vectors a row, that fills 16 or 32 registers
_WORTH_A_CORE = 2**17  # multiply-adds
_TINY = 64**3  # multiply-adds in a matrix that run-time sizes would slow down
_MANY = 8  # matrices or cubes for each core, which share out evenly enough by themselves
_SHORTEST_PART = 256  # terms
_SHORTEST_BLOCK = TALLEST // 4  # rows, which still repay the packing of `b`
_SHALLOW = 128  # terms, with which a block's sums cost more than its operands

# Cycles for each element.
_READ, _COPY, _TRANSPOSE, _GATHER = 0.1, 0.6, 0.9, 1.6
_SECOND_LAUNCH = 8000  # cycles
_WORTH_MORE_CODE = 1.06  # times the speed. A split sum compiles two kernels of its own

Leaf = tuple[int, int]
Sharing = tuple[int, int, int]  # among how many cores m, n and k are split


@dataclass(frozen=True)
class Ranking:
    """A problem as the model sees it."""

    problem: MatmulProblem
    itemsize: int  # of a sum
    lanes: int
    vectors: int  # in a row of the largest register tile
    cores: int  # that the problem can keep busy
    own_cache: int  # the bytes of a core's second cache

    @staticmethod
    def of(problem: MatmulProblem) -> Ranking:
        has, itemsize = problem.properties, accumulation_type(problem.dtype).itemsize
        work = problem.batches * max(problem.m, 8) * problem.n * problem.k
        return Ranking(
            problem,
            itemsize,
            lanes=has.vector_bytes // itemsize,
            vectors=2 if has.vector_registers < 32 else 4,
            cores=max(1, min(has.cores, work // _WORTH_A_CORE)),
            own_cache=min(has.cache_bytes[min(1, len(has.cache_bytes) - 1)], 1 << 20),
        )

    @property
    def as_is(self) -> bool:
        """Whether the operands have the type of the sums."""
        return self.problem.dtype is accumulation_type(self.problem.dtype)

    @property
    def b_bytes(self) -> int:
        return self.problem.n * self.problem.k * self.problem.dtype.itemsize

    @property
    def a_is_far(self) -> bool:
        """Whether it is tall, and competes for the last cache with `b`, the sums and other work."""
        problem = self.problem
        size = problem.m * problem.k * problem.dtype.itemsize
        return problem.m > _SHORTEST_BLOCK and size >= problem.properties.cache_bytes[-1] // 8

    def leaves(self, narrowest: int = 1) -> list[Leaf]:
        """Register tiles. The second has less padding on few rows, and needs fewer loads."""
        vectors = max(narrowest, min(self.vectors, self.problem.n // self.lanes))
        shapes = [(_ROWS if vectors > 1 else 8, vectors)]
        if vectors == self.vectors and 3 % narrowest == 0:
            shapes.append((4, 3) if vectors == 2 else (8, 3))
        return [(rows, count * self.lanes) for rows, count in shapes]

    def sharings(self, leaf: Leaf, width: int, reads: tuple[float, float]) -> list[Sharing]:
        """The ways to give each core a part of each matrix, quickest first.

        `reads` are the cycles that a cube spends on each element of `a` and of `b`.
        """
        problem, cores = self.problem, self.cores
        exact = problem.batches <= 2 and cores % problem.batches == 0  # larger counts are rounded
        ways = min(cores, cdiv(cores * (1 if exact else _MANY), problem.batches))

        def cycles(sharing: Sharing) -> float:
            # Sizes are rounded up, and a core's share is on average half a tile over its due.
            m, n = (
                max(0.75 * size / count + side / 2 * (count > 1), side)
                for size, count, side in zip((problem.m, problem.n), sharing, leaf, strict=False)
            )
            term = m * n / (2 * self.lanes)
            term += reads[0] * m * math.ceil(n / width) + reads[1] * n * math.ceil(m / TALLEST)
            parts = sharing[2]
            if parts == 1:
                return term * problem.k
            adding = _SECOND_LAUNCH / problem.batches + 2 * _COPY * m * n * parts
            return (term * problem.k / parts + adding) * _WORTH_MORE_CODE

        few = problem.batches <= 2 * cores  # or else they keep the cores busy as they are
        divisors = [d for d in range(1, ways + 1) if ways % d == 0]
        found = [
            (m, ways // parts // m, parts)
            for parts in divisors
            if parts == 1 or (few and problem.k >= max(_SHORTEST_PART * parts, 4 * problem.m))
            for m in divisors
            if ways // parts % m == 0
        ]
        return sorted(found, key=cycles)

    def blocked(self, packs: str, narrowest: int = 1, gathers: bool = False) -> list[CpuConfig]:
        """A block of `b` takes a part of a core's cache, and the rest is for what streams past.

        With `gathers`, packing `b` collects it from short runs.
        """
        problem, (leaf, *others) = self.problem, self.leaves(narrowest)
        terms = 2 if problem.dtype is i8 else 1  # in a word
        # Each block of `b` takes another pass over `a`. If that packs it or comes from afar, the
        # blocks are wide.
        room = 9 / 16 if "a" in packs or (self.a_is_far and not gathers) else 9 / 32
        tallest = TALLEST // 2 if "a" in packs else TALLEST
        # Few rows use each panel briefly, so it should stay near. But a copy needs long rows.
        if "a" not in packs and problem.m <= 4 * FEW_ROWS and (gathers or not problem.b_along_n):
            room /= 2
        fits = problem.n * DEEPEST * self.itemsize <= self.own_cache * room
        depth = DEEPEST if fits or "a" not in packs else DEEPEST // 2

        of_b = _GATHER if gathers else _COPY if problem.b_along_n else _TRANSPOSE
        shortest = _SHORTEST_BLOCK * (2 if gathers else 1)

        def config(leaf: Leaf, depth: int, room: float, rank: int = 0) -> Blocked:
            words = min(depth, cdiv(problem.k, terms))
            width = min(int(self.own_cache * room) // words, WIDEST_BYTES) // self.itemsize
            width = min(max(round(width / leaf[1]), 1), cdiv(problem.n, leaf[1])) * leaf[1]
            found = self.sharings(leaf, width, (_COPY if "a" in packs else _READ, of_b))
            m, n, parts = found[min(rank, len(found) - 1)]
            # A core that starts late or runs slowly must leave some cubes for the others to take.
            height, beside = tallest, problem.batches * max(cdiv(problem.n, width), n) * parts
            while height > shortest and (
                words <= _SHALLOW or beside * cdiv(problem.m, height) < _MANY * self.cores
            ):
                height //= 2
            block = min(height, problem.m), width, depth * terms
            return Blocked(leaf, block, (m, n), parts, packs)

        first = config(leaf, depth, room)
        if others and leaf[1] < others[0][1] < problem.n <= 2 * leaf[1]:
            first = replace(first, if_it_spans=others[0])
        found = [first, config(leaf, depth, room, 1), config(leaf, depth, 2 * room)]
        found.append(config(leaf, depth, room / 2))
        if problem.m > _SHORTEST_BLOCK:
            height = (
                min(tallest, problem.m) if first.block[0] < tallest // 2 else first.block[0] // 2
            )
            found.append(replace(first, block=(height, *first.block[1:])))
        if problem.k > DEEPEST // 2 * terms:
            found.append(config(leaf, DEEPEST * 3 // 2 - depth, room))
        return [*found, *(config(each, depth, room) for each in others)]

    def in_place(self) -> list[CpuConfig]:
        """With nothing packed: for a `b` that stays near a core, and too few rows to repay that."""
        leaves = self.leaves()
        flat = self.problem.m <= FEW_ROWS and self.problem.n >= 16 * self.lanes
        found: list[CpuConfig] = []
        for leaf in leaves[:: -1 if flat else 1]:
            width = WIDEST_BYTES // self.itemsize
            m, n, parts = self.sharings(leaf, width, (_READ, _READ))[0]
            found.append(Blocked(leaf, (_SHORTEST_BLOCK, width, DEEPEST // 3), (m, n), parts, ""))
        return found

    def exact(self, packs: str) -> list[CpuConfig]:
        """Many tiny matrices. Padding costs the most, so the register tiles differ in shape."""
        problem, (usual, *others) = self.problem, self.leaves()
        leaves = [usual, *others, (8, self.lanes)]
        if problem.m <= FEW_ROWS and usual[0] == _ROWS:
            leaves.insert(0, (4, usual[1]))
        if problem.n == 8 * self.lanes:  # just over four vectors would pad the others by half
            leaves.insert(1, (self.vectors, 5 * self.lanes))
        block = problem.m, problem.n, max(4, problem.k)
        return [
            Blocked((min(rows, problem.m), min(wide, problem.n)), block, packs=packs, exact=True)
            for rows, wide in leaves
        ]

    def streamed(self) -> list[CpuConfig]:
        """Long runs of a row stream best, so the cores would rather split the sum."""
        problem, rows = self.problem, min(self.problem.m, 4)
        vectors = max(1, min(4 if rows <= 2 else self.vectors, problem.n // self.lanes))
        leaf, width = (rows, vectors * self.lanes), STREAMED_BYTES // self.itemsize
        depth = 16 if rows > 2 else 8
        # Room for rows that are not there would leave the sums only some of a cache's sets.
        height = max(problem.m, FEW_ROWS // 2) if rows > 2 else rows
        block = height, width // max(1, problem.m // 4), depth
        ways = math.prod(self.sharings(leaf, width, (_READ, _READ))[0])
        parts = max(d for d in range(1, ways + 1) if ways % d == 0 and d * 64 <= max(problem.k, 64))
        found = [Streamed(leaf, block, (1, ways)), Streamed(leaf, block, (1, ways // parts), parts)]
        if rows <= 2 and problem.k >= _SHORTEST_PART * parts and self.b_bytes > 2 * self.own_cache:
            found.reverse()
        return [found[0], replace(found[0], block=(*block[:2], depth // 2)), found[1]]

    def dotted(self) -> list[CpuConfig]:
        problem, rows = self.problem, min(self.problem.m, 4)
        leaf = rows, min(4 if rows < 4 else self.vectors + 1, problem.n)
        block = FEW_ROWS if rows > 2 else rows, 16 * leaf[1], 1024 * (4 // rows)
        m, n, parts = self.sharings(leaf, leaf[1], (0, _READ))[0]
        first = Dotted(leaf, block, (m, n), parts)
        found: list[CpuConfig] = [first, replace(first, block=(block[0], 4 * block[1], block[2]))]
        return found + [replace(first, leaf=(1, 8))] * (leaf == (1, 4))


def plans(problem: MatmulProblem) -> Sequence[CpuConfig | ByStride]:
    ranking, (m, n, k) = Ranking.of(problem), (problem.m, problem.n, problem.k)
    packs = "b" if problem.a_along_k and ranking.as_is else "ab"
    packed = ranking.blocked(packs)
    near = problem.b_along_n and ranking.b_bytes <= ranking.own_cache
    if problem.batches >= _MANY and m * n * k <= _TINY and m > 2 and max(m, n, k) <= 256:
        plain = problem.b_along_n and (ranking.as_is or m * n * k <= _TINY // 8)
        return [*ranking.exact("" if plain else packs), *packed[:1]]
    if problem.b_along_k and (m <= FEW_ROWS or n < ranking.lanes):
        dotted = ranking.dotted()
        short = m > 4 and k <= 16 * ranking.lanes and n >= ranking.lanes
        return [*packed[:2], *dotted] if short else [*dotted, *packed[:1]]
    if not problem.b_along_n:
        return packed
    in_place = ranking.in_place() if ranking.as_is else []
    if m > FEW_ROWS:
        flatter = m <= 2 * FEW_ROWS and n >= 32 * ranking.lanes  # its padding is the lesser
        return [*packed[-1:] * flatter, *packed, *in_place[:near]]
    # `b` streams best from memory in long rows. From a cache, deeper steps spare the sums.
    (deep, shallow, *streamed), flat = ranking.streamed(), packed[-1]
    if m <= 2:
        return [deep, shallow, *streamed, *in_place[:1]]
    cached = ranking.b_bytes <= problem.properties.cache_bytes[-1] // 2
    if not ranking.as_is:
        return [flat, packed[0], deep] if m > 8 and cached else [shallow, deep, *streamed, flat]
    # In place, a tile goes down the columns of `b`, which is slow where its rows lie far apart.
    short_rows = n <= (64 if cached else 16) * ranking.lanes
    if short_rows or ranking.b_bytes <= 4 * ranking.own_cache:
        return [ByStride(in_place[0], shallow), *in_place[1:], flat, deep, shallow]
    return [ByStride(deep, shallow), shallow, *streamed, in_place[0], flat]
