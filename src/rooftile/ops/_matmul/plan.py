"""A plan: the value that picks one member of the matmul family."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import Any

from rooftile.ir.types import DType, f32, f64, i32
from rooftile.runtime.properties import Properties
from rooftile.tile import Levels, LoadSpecialization, Reader
from rooftile.tile.kernel.products import SHORT_RUN

IN_PLACE = (Reader.IN_PLACE, Reader.IN_PLACE)

# How much of a sum is added up before it is carried into a total. See `tile/kernel/long_sums.py`.
_RUN = 512  # terms that are added one by one
_MATRIX_RUN = 4096  # terms that are added by 8 or 16 at a time
_STEPS_IN_A_RUN = 64  # where each step is summed apart
_NARROW_RUNS = 8  # times as long, where the result's own rounding hides the difference


@dataclass(frozen=True, repr=False)
class Plan:
    """The levels cut a space of `b`atches, `m`, `n` and `k`. The cubes walk `k`."""

    levels: Levels
    readers: tuple[Reader, Reader] = (Reader.CYCLIC, Reader.CYCLIC)
    depth: int = 1
    loads: LoadSpecialization = LoadSpecialization()  # noqa: RUF009 - it is immutable
    loaders_first: bool = False
    paired: bool = False  # i8 only: two neighbours along k are one element, and `k` counts pairs
    matrix: str | None = None  # the kind of matrix instruction that the leaves run

    @cached_property
    def _hash(self) -> int:
        return hash((self.levels, self.readers, self.depth, self.loads, self.paired))

    def __hash__(self) -> int:
        return self._hash

    def run_length(self, result: DType, one_unit: bool) -> int:
        """The terms in a run: a whole number of steps. A shorter sum needs no total."""
        step = self.levels._reach_of("k").tile
        terms = _MATRIX_RUN if self.matrix else _RUN
        if one_unit and self.readers != IN_PLACE and step > SHORT_RUN:
            terms = _STEPS_IN_A_RUN * step
        if result.is_narrow_float:
            terms *= _NARROW_RUNS
        return -(-terms // step) * step

    def __repr__(self) -> str:
        notes = ["/".join(reader.value for reader in self.readers)]
        notes += [f"depth {self.depth}"] * (self.depth > 1) + ["paired"] * self.paired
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


def accumulation_type(dtype: Any) -> DType:
    return i32 if not dtype.is_float else f64 if dtype is f64 else f32
