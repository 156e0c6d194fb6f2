"""Plans for a device whose units cooperate through shared memory, likeliest first."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

from rooftile import cdiv
from rooftile.ops._matmul.plan import IN_PLACE, MatmulProblem, Plan
from rooftile.tile import CubeResource, Levels, LoadSpecialization, Reader, Role

FEW_ROWS = 4
_VECTOR = 4  # elements that a unit loads at once
SPECIALISATIONS = [LoadSpecialization(*pair) for pair in itertools.product(Role, repeat=2)]


@dataclass(frozen=True)
class CubeTiling:
    """A cube's tile, as a register tile per unit and a grid of planes, and how it is loaded."""

    leaf: tuple[int, int, int]
    planes: tuple[int, int]
    depth: int = 1
    readers: tuple[Reader, Reader] = (Reader.CYCLIC, Reader.CYCLIC)
    loads: LoadSpecialization = LoadSpecialization()  # noqa: RUF009 - it is immutable
    loaders_first: bool = False
    split: int = 1  # cubes along k
    streamed: int = 0  # cubes that share all the steps of all the tiles

    def units(self, plane_dim: int) -> tuple[int, int]:
        rows = 1 << (plane_dim.bit_length() - 1) // 2
        return rows, plane_dim // rows

    def box(self, plane_dim: int) -> tuple[int, int]:
        m, n = (
            e * u * p
            for e, u, p in zip(self.leaf, self.units(plane_dim), self.planes, strict=False)
        )
        return m, n

    def resource(self, plane_dim: int) -> CubeResource:
        """The main planes, and as many load-only ones as suit the stages that they fill."""
        tasks = [cdiv(side * self.leaf[2], _VECTOR * plane_dim) for side in self.box(plane_dim)]
        return CubeResource.specialized(self.loads.plane_roles(math.prod(self.planes), *tasks))

    def plan(self, problem: MatmulProblem) -> Plan:
        plane_dim, (m, n, k) = problem.properties.plane_dim, self.leaf
        units, box = self.units(plane_dim), self.box(plane_dim)
        roles = self.resource(plane_dim).roles(plane_dim)
        levels = Levels.leaf(m=m, n=n, k=k).units(m=units[0], n=units[1])
        levels = levels.planes(m=self.planes[0], n=self.planes[1])
        levels = levels.walk_every("k").filled_by(roles.load_only)
        levels = over_cubes(levels, problem, box, self.split, self.streamed)
        return Plan(levels, self.readers, self.depth, self.loads, self.loaders_first)


def over_cubes(
    levels: Levels, problem: MatmulProblem, box: tuple[int, int], split: int, streamed: int = 0
) -> Levels:
    levels = levels.cubes("n", "m").batches("b")
    grid = cdiv(problem.n, box[1]), cdiv(problem.m, box[0]), problem.batches * split
    if streamed:
        return levels.shared_by(streamed)
    if any(n > most for n, most in zip(grid, problem.properties.max_cube_count, strict=True)):
        return levels.shared_by(64 * problem.properties.cores).interleaved()
    if split > 1:
        return levels.across(k=split)
    return levels.swizzled(8) if min(grid[:2]) > 8 else levels


def _splits(problem: MatmulProblem, tiles: int) -> int:
    """How many cubes should split k, when the tiles are too few for the cores."""
    return max(1, min(problem.properties.cores // tiles, problem.k // 128, 32))


def plans(problem: MatmulProblem) -> list[Plan]:
    plane_dim, most = problem.properties.plane_dim, problem.properties.max_units
    fitting = [
        tiling.plan(problem)
        for tiling in _tilings(problem)
        if math.prod(tiling.resource(plane_dim).cube_dim(plane_dim)) <= most
    ]
    return [*_few_rows(problem), *fitting[:2]] if problem.m <= FEW_ROWS else fitting


def _tilings(problem: MatmulProblem) -> Iterator[CubeTiling]:
    properties = problem.properties
    plane_dim = properties.plane_dim
    grid = (4, 2) if plane_dim <= 32 else (2, 2)
    sizes = [
        CubeTiling((8, 8, 8), grid),
        CubeTiling((4, 4, 16), grid),
        CubeTiling((4, 4, 16), (2, 1)),
        CubeTiling((2, 2, 8), (2, 1)),
    ]

    def tiles(tiling: CubeTiling) -> int:
        m, n = tiling.box(plane_dim)
        return int(problem.batches * cdiv(problem.m, m) * cdiv(problem.n, n))

    def fits(tiling: CubeTiling) -> bool:
        stage = sum(tiling.box(plane_dim)) * tiling.leaf[2] * problem.dtype.itemsize
        return 2 * stage <= properties.shared_bytes

    def wasted(tiling: CubeTiling) -> bool:
        m, n = tiling.box(plane_dim)
        return m > problem.m or n > problem.n

    sizes = [tiling for tiling in sizes if fits(tiling) and not wasted(tiling)] or sizes[-1:]
    # The largest tile that still gives every core work reuses the most data.
    best = next((tiling for tiling in sizes if tiles(tiling) >= properties.cores), sizes[-1])
    double = replace(best, depth=2)
    if (split := _splits(problem, tiles(best))) > 1:
        yield replace(double, split=split)
    yield double
    yield best
    yield from (replace(tiling, depth=2) for tiling in sizes if tiling != best)
    if tiles(best) % properties.cores and tiles(best) < 4 * properties.cores and problem.k >= 256:
        yield replace(double, streamed=properties.cores)
    for loads in reversed(SPECIALISATIONS[1:]):
        yield replace(double, loads=loads)
    yield replace(double, loads=SPECIALISATIONS[-1], loaders_first=True)
    yield replace(double, readers=(Reader.BY_TILE, Reader.BY_TILE))
    yield replace(double, readers=(Reader.STRIDED, Reader.CYCLIC))


def _few_rows(problem: MatmulProblem) -> Iterator[Plan]:
    """Nothing is reused, so nothing is staged: a plane's units read neighbours in `b`."""
    plane_dim = problem.properties.plane_dim
    for planes in (4, 8):
        if problem.b_along_k:
            levels = Levels.leaf(m=problem.m, n=1, k=_VECTOR).units(k=plane_dim).planes(n=planes)
            n = planes
        else:
            levels = Levels.leaf(m=problem.m, n=_VECTOR, k=4).units(n=plane_dim).planes(k=planes)
            n = _VECTOR * plane_dim
        split = _splits(problem, problem.batches * cdiv(problem.n, n))
        for parts in dict.fromkeys((split, 1)):
            yield Plan(over_cubes(levels.walk_every("k"), problem, (problem.m, n), parts), IN_PLACE)
