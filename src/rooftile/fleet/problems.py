"""The ops that can be tuned ahead of time, and tuning one problem of them."""

from __future__ import annotations

import math
import os
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from rooftile.errors import DeviceError, Error
from rooftile.ir.types import DType, f32, f64
from rooftile.runtime import registry
from rooftile.runtime.array import asarray
from rooftile.runtime.observe import counters
from rooftile.runtime.settings import settings

Shape = tuple[int, ...]


@dataclass(frozen=True)
class Problem:
    op: str
    dtype: DType
    sizes: tuple[int, ...]  # in the order of the op's `sizes`
    batch: int | None = None
    flags: frozenset[str] = frozenset()
    line: int = field(default=0, compare=False)

    @property
    def nbytes(self) -> int:
        """Of the operands and the output."""
        elements = sum(math.prod(shape) for shape in OPS[self.op].shapes(*self.sizes))
        return elements * (self.batch or 1) * self.dtype.itemsize

    def __str__(self) -> str:
        batch = [f"batch {self.batch}"] if self.batch else []
        sizes = "x".join(map(str, self.sizes))
        return " ".join([self.op, self.dtype.name, sizes, *batch, *sorted(self.flags)])


@dataclass(frozen=True)
class Op:
    dtypes: tuple[DType, ...]
    sizes: tuple[str, ...]  # columns of whole numbers
    flags: tuple[str, ...]  # optional yes-or-no columns
    shapes: Callable[..., Sequence[Shape]]  # of one batch's operands and output, given the sizes
    run: Callable[[Problem], object]


def _operand(problem: Problem, shape: Shape, *, transposed: bool) -> Any:
    """Random, so that a wrong candidate shows, and laid out as the user's will be."""
    stored = (*([problem.batch] if problem.batch else []), *(shape[::-1] if transposed else shape))
    values = np.random.default_rng(stored).standard_normal(stored, np.float32)
    array: Any = values.astype(problem.dtype.dtype, copy=False)
    if not registry.device().on_host:
        array = asarray(array)
    *outer, rows, columns = range(len(stored))
    return array.transpose(*outer, columns, rows) if transposed else array


def _matmul(problem: Problem) -> object:
    from rooftile import ops

    m, n, k = problem.sizes
    a = _operand(problem, (m, k), transposed="transpose_a" in problem.flags)
    b = _operand(problem, (k, n), transposed="transpose_b" in problem.flags)
    return ops.matmul(a, b)


OPS: Mapping[str, Op] = {
    "matmul": Op(
        dtypes=(f32, f64),
        sizes=("m", "n", "k"),
        flags=("transpose_a", "transpose_b"),
        shapes=lambda m, n, k: [(m, k), (k, n), (m, n)],
        run=_matmul,
    ),
}


@dataclass(frozen=True)
class Outcome:
    problem: Problem
    device: str  # its identity
    seconds: float
    samples: int  # 0: the store had the answer
    error: str | None = None


def _require_memory(problem: Problem) -> None:
    """The system would kill a process that outgrows its memory, with no word of why."""
    if hasattr(os, "sysconf"):
        memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
        if (needed := 3 * problem.nbytes) > memory:  # the tuner keeps up to two copies
            raise DeviceError(
                f"tuning needs {needed / 2**30:.1f} GiB, and the machine has {memory / 2**30:.1f}"
            )


def solve(problem: Problem, effort: str) -> Outcome:
    """Run the problem once on the current device, which leaves what it needs in the store."""
    device, error = registry.device(), None
    start, samples = time.perf_counter(), counters["measured"]
    try:
        _require_memory(problem)
        with settings(tune_effort=effort):
            OPS[problem.op].run(problem)
        device.synchronize()
    except (Error, MemoryError) as failure:
        error = str(failure) or "out of memory"
    seconds = time.perf_counter() - start
    return Outcome(problem, device._identity, seconds, counters["measured"] - samples, error)


Solver = Callable[[Sequence[Problem], str], Iterator[Outcome]]


def solve_here(problems: Sequence[Problem], effort: str) -> Iterator[Outcome]:
    return (solve(problem, effort) for problem in problems)


def fill_store(problems: Sequence[Problem], effort: str, solver: Solver) -> Iterator[Outcome]:
    """Tune every problem, then see to it that a frozen run of each finds its code too.

    The winner that a frozen run takes need not be the one that a problem was tuned with: another
    problem of the same size bucket, or an earlier run at a higher effort, may have supplied it.
    """
    failed = set()
    for outcome in solver(problems, effort):
        if outcome.error:
            failed.add(outcome.problem)
        yield outcome
    for outcome in solver([problem for problem in problems if problem not in failed], "frozen"):
        if outcome.error:
            yield outcome
