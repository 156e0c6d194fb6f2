"""The work of a launch that nobody has stated, counted from its program."""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import cached_property
from weakref import WeakKeyDictionary

from rooftile.ir.analyses.work import ArrayExtents, CountedWork, count_work
from rooftile.ir.nodes import Buffer, Program
from rooftile.ir.passes.pipeline import Lowering, lower
from rooftile.runtime.observe import Launch

_lowered: WeakKeyDictionary[Program, Program] = WeakKeyDictionary()


@dataclass(frozen=True)
class LaunchSizes:
    """All that a count depends on. It keeps no array alive, and counts only when asked."""

    program: Program = field(repr=False)
    grid: tuple[int, ...]
    arguments: tuple[ArrayExtents | float, ...]

    @staticmethod
    def of(launch: Launch) -> LaunchSizes:
        arguments = (
            ArrayExtents(value.shape, value.strides) if isinstance(param, Buffer) else value
            for param, value in zip(launch.program.params, launch.args, strict=True)
        )
        return LaunchSizes(launch.program, launch.grid, tuple(arguments))

    @cached_property
    def work(self) -> CountedWork | None:
        if self.program not in _lowered:  # a math function counts as the arithmetic that it takes
            _lowered[self.program] = lower(self.program, Lowering())
        return count_work(_lowered[self.program], self.grid, self.arguments)
