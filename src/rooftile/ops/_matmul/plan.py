"""A plan: the value that picks one member of the matmul family."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, cast

import rooftile as rt
from rooftile import tile
from rooftile.ops._arguments import DType, Properties, computed_in
from rooftile.tile import Levels, LoadSpecialization, Partitioning, PlaneRoles, Reader, Region, View

IN_PLACE = Reader.IN_PLACE, Reader.IN_PLACE
RUN = 512  # roundings in a row, after which a sum is carried into a total

Steps = Iterable[tuple[Region, tuple[View, ...]]]


@dataclass(frozen=True, repr=False)
class Plan:
    """The levels cut a space of `b`atches, `m`, `n` and `k`. The cubes walk `k`."""

    levels: Levels
    readers: tuple[Reader, Reader] = (Reader.CYCLIC, Reader.CYCLIC)
    depth: int = 1
    loads: LoadSpecialization = LoadSpecialization()  # noqa: RUF009 - it is immutable
    loaders_first: bool = False
    matrix: str | None = None  # the kind of matrix instruction that the leaves run
    run: int = RUN  # the terms that it takes to make that many roundings
    always_runs: bool = False  # whether a short sum takes the code of a long one, to have only one
    leafwise: bool = False  # whether a leaf's last step goes from its registers to the result

    def partitioning(self, shape: tuple[int, ...], k: int) -> Partitioning:
        space = tile.Space(b=math.prod(shape[:-2]), m=shape[-2], n=shape[-1], k=k)
        return Partitioning(space, self.levels)

    def cubes(self, p: Any) -> Iterable[Region]:
        """In a kernel: this cube's tiles, with the planes in their roles."""
        main = p.planes_per_cube() - p.fillers()
        root: Any = p.with_roles(PlaneRoles(main, p.fillers(), self.loaders_first))
        if Reader.BULK not in self.readers:
            return cast(Region, root)
        from rooftile.tile.primitives import by_role  # on demand, since a first call is timed

        return by_role(root)

    def steps(self, region: Region, lhs: View, rhs: View) -> Steps:
        """In a kernel: `staged`, but with no stage to fill, the region is one step."""
        return [(region, (lhs, rhs))] if self.readers == IN_PLACE else self.staged(region, lhs, rhs)

    def staged(self, region: Region, lhs: View, rhs: View) -> Steps:
        how: dict[str, Any] = {"depth": self.depth, "readers": self.readers, "loads": self.loads}
        if rt.cube_dim() == 1:  # a CPU converts as it packs, and reads `lhs` in any order
            dtype = rt.i16 if lhs.dtype is rt.i8 else computed_in(lhs.dtype)
            how |= {"dtype": dtype, "dense": (lhs.vectors_along, None)}
        return tile.staged(region, lhs, rhs, **how)

    def __repr__(self) -> str:
        notes = ["/".join(reader.value for reader in self.readers)]
        notes += [f"depth {self.depth}"] * (self.depth > 1)
        notes += [f"{self.matrix} matrix instructions"] * bool(self.matrix)
        if self.loads.is_specialized:
            sides = " and ".join(s for s in ("lhs", "rhs") if getattr(self.loads, s).name != "MAIN")
            notes.append(
                f"{sides} loaded by the {'first' if self.loaders_first else 'last'} planes"
            )
        return f"{self.levels!r}; {', '.join(notes)}"


@dataclass(frozen=True)
class MatmulProblem:
    """What plans are chosen from. Sizes are rounded up to powers of two, as tuning keys are."""

    batches: int
    m: int
    n: int
    k: int
    dtype: DType
    a_along_k: bool  # whether `a` is contiguous along k
    b_along_n: bool
    b_along_k: bool
    properties: Properties


def rounded_sizes(shape: tuple[int, ...], k: int) -> tuple[int, int, int, int]:
    sizes = math.prod(shape[:-2]), *shape[-2:], k
    batches, m, n, k = (1 << max(size - 1, 0).bit_length() for size in sizes)
    return batches, m, n, k


def accumulation_type(dtype: DType) -> DType:
    return computed_in(dtype) if dtype.is_float else rt.i32
