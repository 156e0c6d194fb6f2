"""One problem to tune ahead of time, and tuning it."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

from rooftile.errors import DeviceError, Error
from rooftile.fleet.catalogue import OPS, ProblemArrays
from rooftile.ir.types import DType
from rooftile.runtime import registry
from rooftile.runtime.observe import counters
from rooftile.runtime.settings import settings
from rooftile.runtime.system import free_memory


@dataclass(frozen=True)
class Problem:
    op: str
    dtype: DType
    sizes: tuple[int, ...]  # in the order of the op's `sizes`
    batch: int | None = None
    flags: frozenset[str] = frozenset()
    options: tuple[tuple[str, int], ...] = ()
    line: int = field(default=0, compare=False)

    @property
    def nbytes(self) -> int:
        """Of the operands and the output."""
        elements = sum(map(math.prod, OPS[self.op].shapes(*self.sizes, **dict(self.options))))
        return elements * (self.batch or 1) * self.dtype.itemsize

    def __str__(self) -> str:
        batch = [f"batch {self.batch}"] if self.batch else []
        sizes = "x".join(map(str, self.sizes))
        options = (f"{name} {value}" for name, value in self.options)
        return " ".join([self.op, self.dtype.name, sizes, *batch, *options, *sorted(self.flags)])

    def run(self) -> None:
        keywords = dict.fromkeys(self.flags, True) | dict(self.options)
        OPS[self.op].run(ProblemArrays(self.dtype, self.batch), *self.sizes, **keywords)


@dataclass(frozen=True)
class Outcome:
    problem: Problem
    device: str  # its identity
    seconds: float
    samples: int  # 0: the store had the answer
    error: str | None = None


def _require_memory(problem: Problem) -> None:
    """The system would kill a process that outgrows its memory, with no word of why."""
    # The tuner keeps up to two copies, and operands are drawn as f32 before they are converted.
    needed = problem.nbytes * max(3, 1 + 4 // problem.dtype.itemsize)
    if needed > (free := free_memory()):
        raise DeviceError(
            f"tuning needs {needed / 2**30:.1f} GiB, and this process can take {free / 2**30:.1f} "
            "more. Raise its memory limit, or tune a smaller problem"
        )


def solve(problem: Problem, effort: str) -> Outcome:
    """Run the problem once on the current device, which leaves what it needs in the store."""
    device, error = registry.device(), None
    start, samples = time.perf_counter(), counters["measured"]
    try:
        _require_memory(problem)
        with settings(tune_effort=effort):
            problem.run()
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
