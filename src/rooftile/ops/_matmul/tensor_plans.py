"""Plans for a device with matrix instructions, likeliest first."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from rooftile import bf16, cdiv, f16, f32, i8
from rooftile.ops._arguments import Properties, dtype_of
from rooftile.ops._matmul import gpu_plans
from rooftile.ops._matmul.plan import RUN, MatmulProblem, Plan
from rooftile.tile import Levels, LoadSpecialization, Reader, Role

_KINDS = {f16: "f16", bf16: "bf16", f32: "tf32", i8: "i8"}
_GROUP = 4  # planes that run one instruction together
_ROW = 128  # bytes in a row of a swizzled stage
_RUN = 8 * RUN  # an instruction adds 8 or more terms with one rounding
_BARRIER_BYTES = 16  # for each stage
_BY_LOADERS = LoadSpecialization(Role.LOAD_ONLY, Role.LOAD_ONLY)
# A leaf's rows and columns, and how many leaves a cube has along each.
_FOR_GROUPS = [(64, 256, 2, 1), (64, 128, 2, 1), (64, 128, 1, 1), (64, 64, 1, 1)]
_FOR_LOADING_GROUPS = [*_FOR_GROUPS[:2], (64, 64, 2, 1), *_FOR_GROUPS[2:]]
_FOR_PLANES = [(64, 64, 2, 4), (64, 64, 2, 2), (64, 32, 2, 4), (32, 64, 2, 2), (32, 32, 2, 2)]
_FOR_PLANES += [(16, 32, 1, 4)]


@dataclass(frozen=True)
class Fit:
    """What a call's operands allow. It is part of the tuning key, so a winner suits its calls."""

    kind: str  # of matrix instruction
    readers: tuple[Reader, Reader]  # the most demanding one that each operand can take
    along_k: tuple[bool, bool]  # whether its stage is contiguous along k


def fit_of(a: Any, b: Any, properties: Properties, tf32: bool) -> Fit | None:
    """None where matrix instructions lack the type, or have too few rows to pay."""
    kind = _KINDS.get(dtype_of(a), "")
    if f"mma.{kind}" not in properties.matrix_instructions or (kind == "tf32" and not tf32):
        return None
    if a.shape[-2] <= gpu_plans.FEW_ROWS or not a.shape[-1] or a.dtype != b.dtype:
        return None
    from rooftile.tile.primitives import reader_for  # on demand, since a first call is timed

    size = a.dtype.itemsize
    along_k = a.strides[-1] == size or a.strides[-2] != size, b.strides[-1] != size
    return Fit(kind, (reader_for(a), reader_for(b)), along_k)


@dataclass(frozen=True)
class _Cut:
    """A cube's tile."""

    problem: MatmulProblem
    fit: Fit
    leaf: tuple[int, int]
    counts: tuple[int, int]

    @property
    def box(self) -> tuple[int, int]:
        return self.leaf[0] * self.counts[0], self.leaf[1] * self.counts[1]

    @property
    def tiles(self) -> int:
        problem, (m, n) = self.problem, self.box
        return int(problem.batches * cdiv(problem.m, m) * cdiv(problem.n, n))

    @property
    def room(self) -> int:
        """How many stages fit in shared memory: none, if a stage cannot be swizzled."""
        pairs = zip(self.box, self.fit.along_k, strict=True)
        if any(side * self.problem.dtype.itemsize % _ROW for side, k in pairs if not k):
            return 0
        return self.problem.properties.shared_bytes // (sum(self.box) * _ROW + _BARRIER_BYTES)

    @property
    def levels(self) -> Levels:
        return Levels.leaf(m=self.leaf[0], n=self.leaf[1], k=_ROW // self.problem.dtype.itemsize)

    def by_planes(self, depth: int, split: int = 1) -> Plan:
        left, right = (Reader.ASYNC if r is Reader.BULK else r for r in self.fit.readers)
        levels = self.levels.planes(m=self.counts[0], n=self.counts[1]).walk_every("k")
        levels = gpu_plans.over_cubes(levels, self.problem, self.box, split)
        return Plan(levels, (left, right), min(depth, self.room), matrix=self.fit.kind, run=_RUN)

    def by_loading_groups(self, split: int = 1) -> Plan:
        """For operands that cannot be copied in bulk."""
        levels = self.levels.plane_groups(_GROUP, m=self.counts[0]).walk_every("k")
        levels = gpu_plans.over_cubes(levels, self.problem, self.box, split)
        readers = Reader.ASYNC, Reader.ASYNC
        return Plan(levels, readers, min(self.room, 4), matrix=self.fit.kind, run=_RUN)

    def by_groups(self, split: int = 1) -> Plan:
        """One unit issues every copy, but registers change hands by whole plane groups."""
        main = _GROUP * self.counts[0]
        roles = _BY_LOADERS.plane_roles(main, _GROUP, _GROUP)
        levels = self.levels.plane_groups(_GROUP, m=self.counts[0])
        levels = levels.walk_every("k").filled_by(roles.load_only)
        cores = self.problem.properties.cores
        if split > 1:
            levels = gpu_plans.over_cubes(levels, self.problem, self.box, split)
        else:
            levels = levels.cubes("n", "m").batches("b").shared_by(cores).interleaved().swizzled(8)
        readers = Reader.BULK, Reader.BULK
        return Plan(levels, readers, min(self.room, 6), _BY_LOADERS, True, self.fit.kind, _RUN)


def _ranked(problem: MatmulProblem, fit: Fit, sizes: list[tuple[int, int, int, int]]) -> list[_Cut]:
    """First the largest tile that gives most cores work, and then its neighbours in size."""
    cuts = [_Cut(problem, fit, size[:2], size[2:]) for size in sizes]
    cuts = [cut for cut in cuts if cut.room > 2] or [cut for cut in cuts if cut.room == 2]
    snug = [cut for cut in cuts if cut.box[0] <= problem.m and cut.box[1] <= problem.n] or cuts[-1:]
    busy = (i for i, cut in enumerate(snug) if 4 * cut.tiles >= 3 * problem.properties.cores)
    best = next(busy, len(snug) - 1)
    return [snug[i] for i in sorted(range(len(snug)), key=lambda i: abs(i - best))[:3]]


def _splits(cut: _Cut) -> Iterator[int]:
    problem = cut.problem
    steps = problem.k * problem.dtype.itemsize // _ROW
    if (split := min(problem.properties.cores // cut.tiles, steps // 8, 32)) > 1:
        yield split
    yield 1


def plans(problem: MatmulProblem, fit: Fit) -> list[Plan]:
    found: list[Plan] = []
    turnable = problem.dtype.bits == 16 or all(fit.along_k)
    grouped = f"wgmma.{fit.kind}" in problem.properties.matrix_instructions and turnable
    if grouped and {*fit.readers} == {Reader.BULK}:
        for cut in _ranked(problem, fit, _FOR_GROUPS):
            found += [cut.by_groups(split) for split in _splits(cut)]
    elif grouped and Reader.SWIZZLED not in fit.readers:
        for cut in _ranked(problem, fit, _FOR_LOADING_GROUPS):
            found += [cut.by_loading_groups(split) for split in _splits(cut)]
    # Bytes that are gathered one by one leave no registers for the largest leaf.
    most = 64 * 64 if turnable or problem.dtype.bits > 8 else 64 * 32
    cuts = _ranked(problem, fit, [size for size in _FOR_PLANES if size[0] * size[1] <= most])
    for cut in cuts:
        found += [cut.by_planes(3, split) for split in _splits(cut)]
    found += [cut.by_planes(4) for cut in cuts[:1]]
    return list(dict.fromkeys(found))
