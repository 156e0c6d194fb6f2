"""Plans for a device whose cores each run one unit on vectors, likeliest first."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace

from rooftile import cdiv, i8
from rooftile.ops._matmul.plan import IN_PLACE, RUN, MatmulProblem, Plan, accumulation_type
from rooftile.tile import Levels, Reader

ROWS = 6  # of a register tile. With 2 or 4 vectors a row, that fills 16 or 32 registers
_FEW_ROWS = 16  # up to here, packing `b` costs more than it saves
_TINY = 32**3  # multiply-adds in a matrix whose operands simply stay in the nearest cache
_SMALL = 128**2  # elements of `b` that are worth reading in place
WORTH_A_CORE = 2**17  # multiply-adds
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
        cores=max(1, min(properties.cores, work // WORTH_A_CORE)),
        panel=min(own_cache // 2, 1 << 19) // itemsize,
        itemsize=itemsize,
    )
    packed = list(_packed(problem, machine))
    small = problem.n * problem.k <= _SMALL and problem.m > 2
    if small and problem.b_along_n:
        return _small(problem, machine, packed)
    if problem.b_along_k and (problem.m <= _FEW_ROWS or problem.n < machine.lanes):
        return [*_dot_products(problem, machine), *packed[:2]]
    if problem.m <= _FEW_ROWS and problem.b_along_n:
        return [*_streaming(problem, machine), *packed[:2]]
    return packed


def blocked(
    leaf: tuple[int, int], box: tuple[int, int, int], readers: tuple[Reader, Reader], parts: int = 1
) -> Plan:
    """A cube of at least `box` takes its leaves row by row, in each step of the sum."""
    (rows, wide), (m, n, depth) = leaf, box
    levels = Levels.leaf(m=rows, n=wide, k=4).walk(k=depth // 4).walk(n=cdiv(n, wide))
    levels = _cubes(levels.walk(m=cdiv(m, rows)), parts)
    # `mma` sums a step of over 32 terms apart, so that only its total is rounded into the rest.
    return Plan(levels, readers, run=64 * depth if depth > 32 else RUN, short=depth * (parts == 1))


def _cubes(levels: Levels, parts: int = 1) -> Levels:
    levels = levels.walk_every("k").cubes("m", "n").batches("b")
    return levels.across(k=parts) if parts > 1 else levels


def _spare_cores(problem: MatmulProblem, machine: _Machine, m: int, n: int) -> int:
    """How many cubes should split k, when tiles of this size are too few for the cores."""
    tiles = problem.batches * cdiv(problem.m, m) * cdiv(problem.n, n)
    return max(1, min(machine.cores // tiles, problem.k // 256))


def _leaves(problem: MatmulProblem, machine: _Machine) -> list[tuple[int, int]]:
    """Register tiles. The second suits other sizes, and cores with fewer load ports."""
    vectors = max(1, min(machine.vectors, problem.n // machine.lanes))
    shapes = [(ROWS if vectors > 1 else 8, vectors)]
    shapes += [(4, 3) if vectors == 2 else (8, 3)] * (vectors == machine.vectors)
    return [(min(rows, problem.m), count * machine.lanes) for rows, count in shapes]


def _packed(problem: MatmulProblem, machine: _Machine) -> Iterator[Plan]:
    """A block of `b` is packed once, and every register tile of the cube's rows runs over it."""
    usual, *others = _leaves(problem, machine)
    paired = problem.dtype is i8  # two terms take the room of one
    as_is = problem.a_along_k and problem.dtype is accumulation_type(problem.dtype)
    readers = Reader.IN_PLACE if as_is else Reader.CYCLIC, Reader.CYCLIC

    def plan(m: int, n: int, depth: int, leaf: tuple[int, int], cubes: int = 2) -> Plan:
        """With this many cubes for each core, or for 0 by splitting the sum."""
        rows, wide = leaf
        tallest = (1 << 18) * max(cubes, 2) // machine.itemsize // 256  # for its sums to fit
        m, n = min(m, problem.m, tallest), max(wide, min(n, problem.n))
        while problem.batches * (problem.m // m) * cdiv(problem.n, n) < cubes * machine.cores:
            if n > max(wide, m // 4) or (cubes > 2 and n > 4 * wide):
                n //= 2
            elif m > 2 * rows:
                m //= 2
            else:
                break
        # In whole vectors, or one that is packed along k would straddle two quantised blocks.
        room = machine.panel // n // machine.lanes * machine.lanes
        depth = max(4, min(depth, problem.k >> paired, room)) << paired
        parts = 1 if cubes else _spare_cores(problem, machine, m, n)
        return blocked(leaf, (m, max(wide, n // wide * wide), depth), readers, parts)

    if problem.k >= 8 * max(problem.m, problem.n) and _spare_cores(problem, machine, 256, 256) > 1:
        yield plan(256, 256, 256, usual, cubes=0)
    # Few rows use each panel briefly, so a shallow one is more often still in the nearest cache.
    blocks = sorted(_BLOCKS[:3], key=lambda block: block[2]) if problem.m <= 128 else _BLOCKS[:3]
    if not as_is:  # `a` is packed again for each cube along n
        blocks = sorted(_BLOCKS[:3], key=lambda block: -block[1])
    if problem.m <= max(32, min(128, problem.n // 8)):  # a flatter leaf then has less padding
        yield from (plan(128, 4 * leaf[1], 256, leaf) for leaf in others)
    if as_is and (width := min(machine.panel // problem.k, 256)) >= 4 * usual[1]:
        yield plan(1024, width, problem.k, usual, cubes=4)  # the whole sum in one step
    yield from (plan(*block, usual) for block in blocks)
    if problem.b_along_n and as_is and problem.n * problem.k <= machine.panel:
        yield replace(plan(128, 64, 128, usual), readers=IN_PLACE)
    yield from (plan(*block, usual) for block in _BLOCKS[3:])
    yield from (plan(*block, leaf) for leaf in others for block in _BLOCKS)
    yield from (replace(plan(*block, usual), readers=_BOTH_PACKED) for block in _BLOCKS)


def _small(problem: MatmulProblem, machine: _Machine, packed: list[Plan]) -> list[Plan]:
    """All of `b` stays near a core. Padding costs the most, so the leaves differ in shape."""
    usual, *others = _leaves(problem, machine)
    leaves = [usual, *others, (min(8, problem.m), machine.lanes)]
    if problem.m <= _FEW_ROWS and usual[0] == ROWS:
        leaves.insert(0, (4, usual[1]))
    tall = cdiv(problem.m, cdiv(4 * machine.cores, problem.batches))
    box = min(tall, 256), min(problem.n, 256), max(4, problem.k)
    found = [blocked((rows, min(wide, problem.n)), box, IN_PLACE) for rows, wide in leaves]
    if problem.n == 8 * machine.lanes:  # just over four vectors would pad the others by half
        found.insert(1, blocked((machine.vectors, 5 * machine.lanes), box, packed[0].readers))
    as_is = problem.dtype is accumulation_type(problem.dtype)
    if problem.m * problem.n * problem.k <= _TINY or (as_is and problem.m <= 32):
        return [*found, *packed[:1]]
    return [packed[0], *found, *packed[1:]] if as_is else packed


def _streaming(problem: MatmulProblem, machine: _Machine) -> Iterator[Plan]:
    """Few rows: `b` streams past once, a few of its rows at a time, and the sums stay in cache."""
    rows = min(problem.m, 4)
    most = {1: 8, 2: 4, 4: machine.vectors + 1}[rows]
    leaf = rows, max(1, min(most, problem.n // machine.lanes)) * machine.lanes

    def plan(leaf: tuple[int, int], quarters: int, depth: int, split: bool = False) -> Plan:
        n = problem.n * quarters // (4 if split else 4 * machine.cores)
        n = max(leaf[1], min(n, 4096 // problem.m if problem.m > 2 else 4096))
        levels = Levels.leaf(m=leaf[0], n=leaf[1], k=depth).walk(m=problem.m // leaf[0])
        parts = _spare_cores(problem, machine, problem.m, n) if split else 1
        return Plan(_cubes(levels.walk(n=cdiv(n, leaf[1])), parts), IN_PLACE)

    # Long runs of a row stream best. `problem.n` is rounded up, so try a core's share of 3/4 too.
    yield plan((8, machine.lanes), 4, 8) if problem.m >= 8 else plan(leaf, 4, 4, split=True)
    yield from (plan(leaf, *how) for how in ((4, 8, True), (3, 4), (4, 4), (1, 8)))


def _dot_products(problem: MatmulProblem, machine: _Machine) -> Iterator[Plan]:
    """`b` is contiguous along k, so vectors run along k."""
    rows = min(problem.m, 4)
    leaves = {1: ((4, 4), (8, 4), (2, 8)), 2: ((4, 2),), 4: ((machine.vectors + 1, 2), (2, 2))}
    run = RUN * problem.properties.vector_bytes // 8  # a vector's elements share the terms
    for columns, vectors in leaves[rows]:
        n, depth = min(columns, problem.n), vectors * problem.properties.vector_bytes // 4
        levels = Levels.leaf(m=rows, n=n, k=depth)
        if problem.m > rows:
            levels = levels.walk(k=min(cdiv(problem.k, depth), 64))
            levels = levels.walk(m=min(problem.m, 16) // rows)
        yield Plan(_cubes(levels, _spare_cores(problem, machine, 16, n)), IN_PLACE, run=run)
