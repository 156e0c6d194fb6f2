"""The tuning space of attention, likeliest first."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from rooftile.language.api import cdiv
from rooftile.runtime.properties import Properties
from rooftile.tile import Levels

_FEW_QUERIES = 4  # up to here, a strip of queries would be mostly padding
_FEW_STEPS = 64
_SMALL = 1 << 22  # multiply-adds; below this a second candidate cannot repay its compile


@dataclass(frozen=True)
class Blocks:
    """For the flash kernel."""

    width: int  # queries in a strip
    rows: int  # of a register tile, which is a strip wide
    keys: int  # in a step: a multiple of `rows`
    strips: int  # in a cube: one unit's, or else one each for this many units

    def is_long(self, keys: int) -> bool:
        """Whether adding up the steps of this many keys one by one would lose digits."""
        return keys > _FEW_STEPS * self.keys

    def levels(self, d: int, e: int, properties: Properties) -> Levels:
        levels = Levels.leaf(m=self.width, n=self.keys, d=d, e=e)
        if properties.serial_units:
            levels = levels.walk(m=self.strips)
        else:
            planes = cdiv(self.strips, properties.plane_dim)
            levels = levels.units(m=properties.plane_dim).planes(m=planes)
        # Under a causal mask late queries take longest, so they go first and the rest fill in.
        return levels.walk_every("n").cubes("m").batches("b").reversed("m")


@dataclass(frozen=True)
class Runs:
    """For the decoding kernel."""

    parts: int  # that each query's keys are split into


@dataclass(frozen=True)
class AttentionProblem:
    """The counts of heads, queries and keys are rounded up to powers of two, as tuning keys are."""

    heads: int
    queries: int
    keys: int
    d: int
    e: int
    itemsize: int  # of the arithmetic
    properties: Properties


def plans(problem: AttentionProblem) -> list[Blocks | Runs]:
    found: list[Blocks | Runs] = []
    if problem.queries > _FEW_QUERIES:
        family = _on_vectors if problem.properties.serial_units else _on_planes
        found += [plan for plan in family(problem) if _fits(plan, problem)]
    if not found or problem.queries <= 2 * _FEW_QUERIES:
        found += _runs(problem)
    work = problem.heads * problem.queries * problem.keys * (problem.d + problem.e)
    return list(dict.fromkeys(found))[: 1 if work < _SMALL and problem.queries > 1 else None]


def _runs(problem: AttentionProblem) -> list[Runs]:
    properties = problem.properties
    wanted = properties.cores * (1 if properties.serial_units else 32)
    shortest = 1024 if properties.serial_units else 64  # run of keys that repays the merge
    parts, most = cdiv(wanted, problem.heads * problem.queries), problem.keys // shortest
    return [Runs(max(1, min(count, most))) for count in (parts, 4 * parts, 1)]


def _fits(plan: Blocks, problem: AttentionProblem) -> bool:
    properties, sizes = problem.properties, problem.d + problem.e
    strips = plan.strips if properties.serial_units else 1
    padding = properties.vector_bytes  # more than rounding each array up to whole vectors adds
    kept = sizes + padding + (problem.e + padding) * plan.is_long(problem.keys)
    local = (strips * kept + 2 * plan.keys) * plan.width * problem.itemsize
    shared = plan.keys * sizes * problem.itemsize
    return local <= properties.local_bytes and shared <= properties.shared_bytes


def _on_vectors(problem: AttentionProblem) -> Iterator[Blocks]:
    """A strip's queries, scores and one stage should fit the nearest cache together."""
    properties = problem.properties
    lanes = properties.vector_bytes // problem.itemsize
    tiles = ((3, 4), (2, 6)) if properties.vector_registers < 32 else ((3, 8), (4, 6))
    for choice, keys, queries in (
        (0, 64, 192),
        (1, 96, 256),
        (0, 128, 384),
        (1, 48, 128),
        (0, 64, 96),
    ):
        vectors, rows = tiles[choice]
        if problem.queries < vectors * lanes:
            vectors, rows = (1, 8) if problem.queries <= lanes else (2, 4)
        width = vectors * lanes
        while queries > width and problem.heads * problem.queries < 4 * properties.cores * queries:
            queries //= 2
        yield Blocks(width, rows, keys, cdiv(queries, width))


def _on_planes(problem: AttentionProblem) -> Iterator[Blocks]:
    properties = problem.properties
    room = properties.shared_bytes // 2 // ((problem.d + problem.e) * problem.itemsize)
    for width, planes, keys in ((2, 2, 32), (4, 2, 32), (1, 4, 32), (2, 4, 16), (1, 1, 16)):
        units = min(planes * properties.plane_dim, properties.max_units)
        while width > 1 and width * units > problem.queries:
            width //= 2
        units = max(properties.plane_dim, min(units, problem.queries))
        yield Blocks(width, 8, max(8, min(keys, room // 8 * 8)), units)
