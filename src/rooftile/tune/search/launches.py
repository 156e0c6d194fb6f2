"""Times an op's config by its launches alone, as a launch list would make them."""

from __future__ import annotations

import math
from collections.abc import Callable

from rooftile.ir.types import find_dtype
from rooftile.runtime.observe import Launch, observe

_LEAST_CUBES = 4  # for each core


class Launches:
    def __init__(self, call: Callable[[], object]) -> None:
        """Compiles what `call` would launch, and runs none of it."""
        self._launches: list[Launch] = []
        with observe(lambda launch, _: self._launches.append(launch), alone=True):
            call()

    @property
    def fingerprints(self) -> list[str]:
        return [launch.fingerprint for launch in self._launches]

    @property
    def can_be_cut(self) -> bool:
        """Whether later launches can do with what a part of the cubes leaves unwritten."""
        dtypes = (find_dtype(e.args[n].dtype) for e in self._launches[:-1] for n in e.writes)
        return all(dtype is not None and dtype.is_float for dtype in dtypes)

    def runner(self) -> Callable[[], None]:
        runs = [e.device._prepared(e.executable, e.grid, e.args) for e in self._launches]

        def run_all() -> None:
            for run in runs:
                run()

        return run_all

    def estimate(self, share: float) -> float:
        """The seconds of them all, from a run of about this share of their cubes."""
        seconds = 0.0
        for launch in self._launches:
            grid = _part_of(launch, share)
            part = launch.device._time(
                launch.device._prepared(launch.executable, grid, launch.args)
            )
            seconds += part * math.prod(launch.grid) / math.prod(grid)
        return seconds


def _part_of(launch: Launch, share: float) -> tuple[int, ...]:
    """The whole grid, if its cubes may depend on each other or on their count."""
    program, cores = launch.program, launch.device.properties.cores
    if program.over_rank or any(op.kind in ("grid", "atomic") for op in program.body.walk()):
        return launch.grid
    wanted = max(math.ceil(share * math.prod(launch.grid) / cores), _LEAST_CUBES) * cores
    grid = []
    for count in launch.grid:
        grid.append(min(count, wanted))
        wanted = -(-wanted // grid[-1])
    return tuple(grid)
