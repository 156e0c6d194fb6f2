"""Plans for a device whose cores each run one unit on vectors, likeliest first."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace

from rooftile import cdiv, i8
from rooftile.ops._matmul.plan import IN_PLACE, RUN, MatmulProblem, Plan, accumulation_type
from rooftile.tile import Levels, Reader

_ROWS = 6  # of a register tile. With 2 or 4 vectors a row, that fills 16 or 32 registers
_FEW_ROWS = 16  # up to here, packing `b` costs more than it saves
_TINY = 32**3  # multiply-adds in a matrix whose operands simply stay in the nearest cache
_WORTH_A_CORE = 2**17  # multiply-adds
_BOTH_PACKED = Reader.CYCLIC, Reader.CYCLIC
# A cube's m and n, and a step's k.
_BLOCKS = (
    (512, 128, 512),
    (512, 256, 256),
    (256, 128, 256),
    (512, 64, 512),
    (256, 256, 256),
    (512, 128, 256),
    (256, 128, 512),
    (512, 64, 1024),
    (128, 256, 256),
    (128, 128, 512),
    (256, 256, 128),
    (256, 64, 256),
)


@dataclass(frozen=True)
class _Machine:
    lanes: int
    vectors: int  # in a row of the largest register tile
    cores: int  # that the problem can keep busy
    panel: int  # elements of `b` that stay in a core's own cache beside what streams past
    itemsize: int


def plans(problem: MatmulProblem) -> list[Plan]:
    properties, itemsize = problem.properties, accumulation_type(problem.dtype).itemsize
    work = problem.batches * max(problem.m, 8) * problem.n * problem.k
    own_cache = properties.cache_bytes[min(1, len(properties.cache_bytes) - 1)]
    machine = _Machine(
        lanes=properties.vector_bytes // itemsize,
        vectors=2 if properties.vector_registers < 32 else 4,
        cores=max(1, min(properties.cores, work // _WORTH_A_CORE)),
        panel=min(own_cache // 2, 1 << 19) // itemsize,
        itemsize=itemsize,
    )
    packed = list(_packed(problem, machine))
    if problem.m * problem.n * problem.k <= _TINY and problem.m > 2 and problem.b_along_n:
        return [*_one_tile_a_cube(problem, machine), *packed[:1]]
    if problem.b_along_k and (problem.m <= _FEW_ROWS or problem.n < machine.lanes):
        return [*_dot_products(problem, machine), *packed[:2]]
    if problem.m <= _FEW_ROWS and problem.b_along_n:
        return [*_streaming(problem, machine), *packed[:2]]
    return packed


def run_of(step: int) -> int:
    """`mma` sums a step of over 32 terms apart, so that only its total is rounded into the rest."""
    return 64 * step if step > 32 else RUN


def _cubes(levels: Levels, parts: int = 1) -> Levels:
    levels = levels.walk_every("k").cubes("m", "n").batches("b")
    return levels.across(k=parts) if parts > 1 else levels


def _spare_cores(problem: MatmulProblem, machine: _Machine, m: int, n: int) -> int:
    """How many cubes should split k, when tiles of this size are too few for the cores."""
    tiles = problem.batches * cdiv(problem.m, m) * cdiv(problem.n, n)
    return max(1, min(machine.cores // tiles, problem.k // 256))


def _packed(problem: MatmulProblem, machine: _Machine) -> Iterator[Plan]:
    """A block of `b` is packed once, and every register tile of the cube's rows runs over it."""
    vectors = max(1, min(machine.vectors, problem.n // machine.lanes))
    usual = _ROWS if vectors > 1 else 8, vectors
    paired = problem.dtype is i8  # two terms take the room of one
    as_is = problem.a_along_k and problem.dtype is accumulation_type(problem.dtype)
    readers = Reader.IN_PLACE if as_is else Reader.CYCLIC, Reader.CYCLIC
    tallest = (1 << 19) // machine.itemsize // 256  # so that the accumulator fits local memory

    def plan(m: int, n: int, depth: int, leaf: tuple[int, int], split: bool = False) -> Plan:
        rows, wide = min(problem.m, leaf[0]), leaf[1] * machine.lanes
        m, n = min(m, problem.m, tallest), max(wide, min(n, problem.n))
        while (
            not split
            and problem.batches * (problem.m // m) * cdiv(problem.n, n) < 2 * machine.cores
        ):
            if n > max(wide, m // 4):
                n //= 2
            elif m > 2 * rows:
                m //= 2
            else:
                break
        # In whole vectors, or one that is packed along k would straddle two quantised blocks.
        room = machine.panel // n // machine.lanes * machine.lanes
        depth = max(4, min(depth, problem.k >> paired, room))
        levels = Levels.leaf(m=rows, n=wide, k=4).walk(k=(depth << paired) // 4)
        levels = levels.walk(n=max(1, n // wide)).walk(m=cdiv(m, rows))
        parts = _spare_cores(problem, machine, m, n) if split else 1
        return Plan(_cubes(levels, parts), readers, run=run_of(depth))

    if problem.k >= 8 * max(problem.m, problem.n) and _spare_cores(problem, machine, 256, 256) > 1:
        yield plan(256, 256, 256, usual, split=True)
    # Few rows use each panel briefly, so a shallow one is more often still in the nearest cache.
    blocks = sorted(_BLOCKS[:3], key=lambda block: block[2]) if problem.m <= 128 else _BLOCKS[:3]
    if not as_is:  # `a` is packed again for each cube along n
        blocks = sorted(_BLOCKS[:3], key=lambda block: -block[1])
    yield from (plan(*block, usual) for block in blocks)
    if problem.b_along_n and as_is and problem.n * problem.k <= machine.panel:
        yield replace(plan(128, 64, 128, usual), readers=IN_PLACE)
    yield from (plan(*block, usual) for block in _BLOCKS[3:])
    if vectors == machine.vectors:  # these two suit cores with fewer load ports or cache ways
        other = (4, 3) if vectors == 2 else (8, 3)
        yield from (plan(*block, other) for block in _BLOCKS)
    yield from (replace(plan(*block, usual), readers=_BOTH_PACKED) for block in _BLOCKS)


def _streaming(problem: MatmulProblem, machine: _Machine) -> Iterator[Plan]:
    """Few rows: `b` streams past once, a few of its rows at a time, and the sums stay in cache."""
    rows = min(problem.m, 4)
    most = {1: 8, 2: 4, 4: machine.vectors + 1}[rows]
    vectors = max(1, min(most, problem.n // machine.lanes))
    wide = vectors * machine.lanes
    # Long runs of a row stream best. `problem.n` is rounded up, so try a core's share of 3/4 too.
    for quarters, depth, split in ((3, 4, False), (4, 4, False), (4, 8, True), (1, 8, False)):
        n = problem.n * quarters // (4 if split else 4 * machine.cores)
        n = max(wide, min(n, 4096 // problem.m if problem.m > 2 else 4096))
        levels = (
            Levels.leaf(m=rows, n=wide, k=depth).walk(m=problem.m // rows).walk(n=cdiv(n, wide))
        )
        parts = _spare_cores(problem, machine, problem.m, n) if split else 1
        yield Plan(_cubes(levels, parts), IN_PLACE)


def _dot_products(problem: MatmulProblem, machine: _Machine) -> Iterator[Plan]:
    """`b` is contiguous along k, so vectors run along k."""
    rows = min(problem.m, 4)
    leaves = {1: ((4, 4), (8, 4), (2, 8)), 2: ((4, 2),), 4: ((machine.vectors + 1, 2), (2, 2))}
    run = RUN * problem.properties.vector_bytes // 8  # a vector's elements share the terms
    for columns, vectors in leaves[rows]:
        n, depth = min(columns, problem.n), vectors * problem.properties.vector_bytes // 4
        levels = Levels.leaf(m=rows, n=n, k=depth)
        if problem.m > rows:
            levels = levels.walk(k=min(cdiv(problem.k, depth), 64)).walk(
                m=min(problem.m, 16) // rows
            )
        yield Plan(_cubes(levels, _spare_cores(problem, machine, 16, n)), IN_PLACE, run=run)


def _one_tile_a_cube(problem: MatmulProblem, machine: _Machine) -> Iterator[Plan]:
    vectors = max(1, min(machine.vectors, problem.n // machine.lanes))
    wide = min(vectors * machine.lanes, problem.n)
    for rows in (4, _ROWS) if vectors > 1 else (8, 4):
        yield Plan(_cubes(Levels.leaf(m=min(rows, problem.m), n=wide, k=4)), IN_PLACE)
