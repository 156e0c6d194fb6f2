"""The tuning space of attention, likeliest first."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import rooftile as rt
from rooftile.ops._arguments import computed_in, device_for, find_dtype
from rooftile.ops._attention.scores import Staging
from rooftile.tile import Levels, LoadSpecialization, Reader, Role

NARROW_RUN = 1 << 15  # keys, whose sum errs less than its rounding to 16 bits does
_FEW_QUERIES = 4  # up to here, a block of queries would be mostly padding
_SMALL = 1 << 22  # multiply-adds
_MATRIX_SIDE = 16
_STAGED_SIDE = 64  # elements in a row of a swizzled stage
_SPARE_BYTES = 6 << 10  # of shared memory, for barriers and reductions
_BY_LOADERS = LoadSpecialization(Role.LOAD_ONLY, Role.LOAD_ONLY)
_GROUP = 4  # planes that multiply matrices together
_MOST_PARTS = 16
_KEYS_IN_A_STEP = 96  # on a CPU: whole register tiles, whose scores stay in the nearest cache
_MOST_QUERIES = 128  # in a block on a CPU
_WORTH_A_MERGE = 512  # keys
_WIDEST_VALUES = 256  # features of a value in one cube


@dataclass(frozen=True)
class Blocks:
    """A cube takes a block of queries and one of keys at each step."""

    queries: int
    keys: int
    planes: int = 1
    grouped: bool = False  # whether the planes work in groups
    parts: int = 1  # that the keys are split into, each for a cube of its own

    def levels(self, held: str, **leaf: int) -> Levels:
        """Below a cube. Its planes share out the axis whose block it holds."""
        if self.grouped:
            groups = self.planes // _GROUP
            levels = Levels.leaf(**leaf | {held: leaf[held] // groups})
            return levels.plane_groups(_GROUP, **{held: groups})
        levels = Levels.leaf(**leaf | {held: leaf[held] // self.planes})
        return levels.planes(**{held: self.planes}) if self.planes > 1 else levels


@dataclass(frozen=True)
class StagedBlocks(Blocks):
    """For matrix instructions, which read the walk's blocks from a ring in shared memory.

    `loads` is for the keys and the values, or for the queries and the result's gradient. Arrays
    that load-only planes cannot copy in bulk are left to the main ones.
    """

    depth: int = 2
    loads: LoadSpecialization = LoadSpecialization()  # noqa: RUF009 - it is immutable

    def staging(self, *arrays: Any) -> Staging | None:
        from rooftile.tile.primitives import reader_for  # on demand, since a first call is timed

        readers = {reader_for(x) for x in arrays}
        dense = all(
            x.dtype == arrays[0].dtype and x.strides[-1] == x.dtype.itemsize for x in arrays
        )
        if Reader.SWIZZLED in readers or not dense:
            return None
        in_bulk = self.loads.is_specialized and readers == {Reader.BULK}
        return Staging(Reader.BULK if in_bulk else Reader.ASYNC, self.depth)

    def walk(self, held: str, staging: Staging | None, **leaf: int) -> Levels:
        """Below a cube. One unit issues bulk copies, but registers change hands by whole groups."""
        levels = self.levels(held, **leaf).walk_every("j" if held == "i" else "i")
        return levels.filled_by(_GROUP) if staging and staging.reader is Reader.BULK else levels


@dataclass(frozen=True)
class Runs:
    """For a few queries, which stream past the keys."""

    parts: int  # that each query's keys are split into


@dataclass(frozen=True, repr=False)
class VectorBlocks(Blocks):
    """For a CPU. Its blocks are evened, so that one kernel serves any count of queries."""

    def levels(self, held: str, **leaf: int) -> Levels:
        return Levels.leaf(**leaf).walk(**{held: 1})

    def __repr__(self) -> str:
        parts = f", keys in {self.parts} parts" * (self.parts > 1)
        return f"{self.queries} queries by {self.keys} keys{parts}"


class AttentionProblem(NamedTuple):
    """Plans go by the counts as tuning keys round them, which is up to a power of two."""

    heads: int
    queries: int
    keys: int
    d: int
    e: int
    dtype: Any
    properties: Any
    masked: bool = False
    banded: bool = False  # whether it is causal, or has a window

    @staticmethod
    def of(k: Any, out: Any, mask: Any = None) -> AttentionProblem:
        *batches, queries, e = out.shape
        sizes = math.prod(batches), queries, k.shape[-2], int(k.shape[-1]), int(e)
        properties = device_for(out).properties
        return AttentionProblem(*sizes, find_dtype(out.dtype), properties, mask is not None)

    def rounded(self) -> AttentionProblem:
        heads, queries, keys = map(_rounded, self[:3])
        return self._replace(heads=heads, queries=queries, keys=keys)

    @property
    def is_small(self) -> bool:
        return self.heads * self.queries * self.keys * (self.d + self.e) < _SMALL

    def has(self, instruction: str) -> bool:
        return f"{instruction}.{self.dtype}" in self.properties.matrix_instructions

    def features(self, narrow: bool, staged: bool = False) -> list[int]:
        """The sizes of tiles along `d` and `e`."""
        side = _STAGED_SIDE if staged else _MATRIX_SIDE if narrow else 1
        return [rt.cdiv(n or 1, side) * side for n in (self.d, self.e)]


def _rounded(size: int) -> int:
    return 1 << (size - 1).bit_length() if size > 1 else 1


def value_features(e: int) -> int:
    return min(e, _WIDEST_VALUES)


def blocks_of(plan: Blocks | Runs, problem: AttentionProblem) -> Blocks:
    if isinstance(plan, Blocks):
        return plan
    queries = _FEW_QUERIES if problem.queries > 2 else int(problem.queries)
    return Blocks(queries, 32 if problem.properties.serial_units else 16, parts=plan.parts)


def candidates(problem: AttentionProblem) -> list[Blocks | Runs]:
    found: list[Blocks | Runs] = []
    if problem.queries > _FEW_QUERIES or _is_brief(problem):
        family = _on_vectors if problem.properties.serial_units else _on_planes
        found += family(problem.rounded())
    if problem.queries <= 2 * _FEW_QUERIES:
        found += _runs(problem)
    return found


def _runs(problem: AttentionProblem) -> list[Runs]:
    properties = problem.properties
    shortest = 1024 if properties.serial_units else 64  # run of keys that repays the merge
    if problem.keys <= shortest:
        return [Runs(1)]
    problem = problem.rounded()
    wanted = properties.cores * (1 if properties.serial_units else 32)
    parts = rt.cdiv(wanted, problem.heads * rt.cdiv(problem.queries, _FEW_QUERIES))
    return [Runs(min(count, problem.keys // shortest)) for count in (parts, 4 * parts, 1)]


def _lanes(problem: AttentionProblem) -> int:
    return int(problem.properties.vector_bytes // computed_in(problem.dtype).itemsize)


def _on_vectors(problem: AttentionProblem) -> list[Blocks]:
    """Vectors run along the queries: four of them, unless most would be padding.

    Where the blocks are too few to share out evenly, the cores split long keys, or take smaller
    blocks. Long queries that see every key take larger ones, which share each step's packing.
    """
    lanes, cores = _lanes(problem), problem.properties.cores
    queries = 4 * lanes if _is_brief(problem) else min(max(problem.queries, lanes), 4 * lanes)
    usual = VectorBlocks(queries, _KEYS_IN_A_STEP)
    half, wider = (replace(usual, queries=max(n, lanes)) for n in (queries // 2, queries * 3 // 2))
    found: list[Blocks] = [usual, half, *[wider] * (problem.queries > 2 * queries)]
    cubes = problem.heads * rt.cdiv(problem.queries, queries)
    tall = min(4 * queries, _MOST_QUERIES)
    plenty = problem.queries >= 4 * tall and problem.heads * problem.queries >= 8 * cores * tall
    if plenty and not (problem.masked or problem.banded or problem.is_small):
        return [replace(usual, queries=tall), *found]
    if cubes > 4 * cores or cores == 1 or problem.is_small:
        return found
    if (parts := min(cores, _MOST_PARTS, problem.keys // _WORTH_A_MERGE)) > 1:
        return [replace(usual, parts=parts), *found]
    return [half, *found] if problem.queries > queries or cubes < cores else found


def _is_brief(problem: AttentionProblem) -> bool:
    """As for a short prompt: a few microseconds, which cannot repay a kernel of their own."""
    few = problem.properties.serial_units and problem.keys <= 4 * _lanes(problem)
    return bool(few and problem.queries > 1 and problem.rounded().is_small)


def _planes(problem: AttentionProblem, units: int, rows: int) -> int:
    """That have about so many units, and can share out so many rows."""
    properties = problem.properties
    return max(1, min(rows, min(units, properties.max_units) // properties.plane_dim))


def _fitting(
    problem: AttentionProblem, shapes: list[tuple[int, int]], beside: Callable[[int, int], int]
) -> list[StagedBlocks]:
    """From the rows that a cube holds and those of a step, as `queries` and `keys`.

    `beside` gives the elements that such a cube has in shared memory besides its ring.
    """
    d, e = problem.features(True, staged=True)
    grouped, found = problem.has("wgmma"), []
    for held, step in shapes if 0 < min(problem.d, problem.e) and d <= _WIDEST_VALUES else ():
        room = problem.properties.shared_bytes - _SPARE_BYTES - 3 * beside(held, step)
        if (depth := min(room // (2 * step * (d + value_features(e))), 3)) > 1:
            plan = StagedBlocks(held, step, held // _MATRIX_SIDE, grouped, depth=depth)
            found += [replace(plan, loads=_BY_LOADERS)] * grouped + [plan]
    return found


def _staged(problem: AttentionProblem) -> list[StagedBlocks]:
    """A plane has 16 queries. Their sums, and a step's scores and weights, stay in registers."""
    d, e = problem.features(True, staged=True)
    e = value_features(e)
    crowded = problem.masked or problem.keys > NARROW_RUN or e > 128
    if problem.has("wgmma"):
        steps = [64] if crowded else [128, 64]
    else:
        steps = [64, 32] if d + e <= 256 and problem.keys <= NARROW_RUN else [32]
    steps = [n for n in steps if n <= problem.keys] or steps[-1:]
    enough = 2 * problem.heads * problem.queries >= 128 * problem.properties.cores
    shapes = [(held, n) for n in steps for held in (128, 64)[:: 1 if enough else -1]]
    found = _fitting(problem, shapes, lambda held, step: held * d + step * e * problem.masked)
    if found and not found[0].grouped and d + e <= 256:  # with 32 each, planes load half as much
        roomy = d + e <= 128 and not crowded
        found.insert(0 if roomy else 1, replace(found[0], planes=found[0].planes // 2))
    return found


def _staged_gradients(problem: AttentionProblem) -> list[StagedBlocks]:
    """A plane has 16 keys, and sums both their gradients. In the other launch it has 16 queries."""
    features = sum(problem.features(True, staged=True))
    step = 64 if features <= 128 or (problem.has("wgmma") and not problem.masked) else 32
    shapes = [(128, step), (64, step)] if features <= 256 else []
    found = _fitting(problem, shapes, lambda held, step: (held + step // 2) * features)
    found = [plan for plan in found if plan.queries <= max(problem.keys, 64)]
    return [replace(plan, queries=plan.keys, keys=plan.queries) for plan in found]


def _on_planes(problem: AttentionProblem) -> list[Blocks]:
    """A unit's share of the queries and of their sums should stay in registers."""
    features = problem.d + value_features(problem.e)
    if problem.has("mma"):
        keys = 64 if features <= 256 else 32
        found = [*_staged(problem), Blocks(64, keys, 4), Blocks(16, 32)]
    else:
        shapes = (32, 32, 128), (64, 32, 256), (32, 16, 128), (16, 16, 128), (8, 16, 128)
        found = [
            Blocks(queries, keys, _planes(problem, units, queries))
            for queries, keys, units in shapes
            if queries * features <= 64 * units or queries == 8
        ]
    return [*(plan for plan in found if plan.queries <= problem.queries), found[-1]]


def gradient_candidates(problem: AttentionProblem) -> list[Blocks]:
    """Each part costs a copy of the queries' gradient, so there are few of them."""
    problem, properties = problem.rounded(), problem.properties
    features = problem.d + problem.e
    if properties.serial_units:
        lanes = _lanes(problem)
        shapes = [(64, 96), (96, 64), (48, 48), (128, 192)] if problem.keys > 256 else []
        found = [Blocks(*shape) for shape in shapes if features <= 1024]
        found += [Blocks(48, min(4 * lanes, max(lanes, problem.keys))), Blocks(4, 2)]
    elif problem.has("mma"):
        found = [Blocks(64 if features <= 128 else 32, 64, 4), Blocks(16, 32, 2), Blocks(16, 16)]
    else:
        sides = [n for n in (32, 16, 8) if n * features <= 32 * 128 or n == 8]
        found = [Blocks(n, n, _planes(problem, 128, n)) for n in (*sides, 2)]
    wanted = rt.cdiv(properties.cores * (1 if properties.serial_units else 2), problem.heads)
    tries = [(plan, wanted) for plan in found]
    tries.insert(1, (found[0], 2 * wanted))  # for heads that do not share out evenly
    in_one_launch = [
        replace(plan, parts=min(parts, _MOST_PARTS, rt.cdiv(problem.keys, plan.keys)))
        for plan, parts in tries
    ]
    return [*(_staged_gradients(problem) if problem.has("mma") else ()), *in_one_launch]
