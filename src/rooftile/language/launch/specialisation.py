"""A kernel compiled for one signature on one device, and the checks that its launches need."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from rooftile.errors import LaunchError
from rooftile.ir.nodes import Program
from rooftile.ir.printer import fingerprint
from rooftile.ir.types import i32
from rooftile.language.launch.arguments import ArraySignature, Owners
from rooftile.language.launch.sharing import SharedVariant, Sharing
from rooftile.runtime import registry
from rooftile.runtime.device import Device, Executable
from rooftile.runtime.observe import Launch, observing, run_observed
from rooftile.runtime.operands import note_written, overlaps_itself

_MAX_UNITS = 2**62  # in one launch, so that flat positions cannot wrap


def launch_device(parameters: Sequence[tuple[Any, str]]) -> Device:
    """The one device of a launch's arrays."""
    found: dict[Device, str] = {}
    for layout, name in parameters:
        if isinstance(layout, ArraySignature):
            own = layout.device
            found.setdefault(own if own and own.name != "cpu" else registry.host_device(), name)
    if len(found) > 1:
        places = " and ".join(f"{name} is on {device}" for device, name in found.items())
        raise LaunchError(f"{places}. Move them to one device with rt.asarray(x, device=...)")
    return next(iter(found), None) or registry.device()


def fits_32_bits(grid: tuple[int, ...], units: int, values: Sequence[Any]) -> bool:
    """Whether every position, int argument, size and offset does."""
    sizes = [math.prod(grid) * units]
    for value in values:
        if type(value) is int:
            sizes.append(abs(value))
        elif getattr(value, "shape", ()):
            reach = sum(abs(s) * n for s, n in zip(value.strides, value.shape, strict=True))
            sizes += [math.prod(value.shape), reach, *value.shape]
    return i32.holds(max(sizes))


class Specialisation:
    """`parameters` are the signature and name of each run-time value."""

    def __init__(
        self,
        program: Program,
        device: Device,
        parameters: Sequence[tuple[Any, str]],
        fresh: Callable[[], bool],
    ) -> None:
        self.name = program.name
        self.device = device
        self.fresh = fresh
        self.fingerprint = fingerprint(program)
        self.narrow = program.index is i32
        self.units = program.units
        self.reads, self.writes = (
            tuple(
                program.params.index(b)
                for b in program.buffers(kind, "atomic")
                if b.space == "global"
            )
            for kind in ("load", "store")
        )
        for layout, name in (parameters[i] for i in self.writes):
            if not layout.writeable:
                raise LaunchError(f"{self.name} writes to {name}, which is read-only. Pass a copy")
        self.doubtful = [(i, parameters[i][1]) for i in self.writes if parameters[i][0].may_overlap]
        self.max_grid = () if program.over_rank else device.properties.max_cube_count
        self.sharing = Sharing(program)
        self.variants: dict[SharedVariant, Executable] = {}
        self.safe_size = min(self.max_grid or [_MAX_UNITS])
        # A launch whose grid has no more cubes than this can skip `launch` and call `run`.
        self.plain_size = (
            0 if self.narrow or self.doubtful or self.sharing.varies else self.safe_size
        )
        if not self.sharing.varies:
            self.run = device._load(program)

    def _executable(self, grid: tuple[int, ...], values: list[Any]) -> Executable:
        if not self.sharing.varies:
            return self.run
        variant = self.sharing.variant(grid, values)
        if variant not in self.variants:
            self.variants[variant] = self.device._load(variant.program())
        return self.variants[variant]

    def launch(self, grid: tuple[int, ...], values: list[Any], owners: Owners) -> None:
        for i, name in self.doubtful:
            if overlaps_itself(values[i]):
                raise LaunchError(
                    f"{self.name} writes to {name}, whose elements share memory, as a broadcast "
                    "array's do. Pass a copy"
                )
        size = math.prod(grid)
        if size > self.safe_size:
            too_many = any(n > limit for n, limit in zip(grid, self.max_grid, strict=False))
            if too_many or size * self.units > _MAX_UNITS:
                limit = f"{self.max_grid} cubes" if too_many else "2**62 units"
                raise LaunchError(f"a launch of {grid} is past the {limit} of {self.device}")
        if not size:
            return
        run = self._executable(grid, values)
        for i, owner in owners:
            if i in self.writes:
                note_written(owner)
        if not observing.observers:
            run(grid, *values)
            return
        launch = Launch(
            self.name, self.fingerprint, self.device, grid, tuple(values), self.reads, self.writes
        )
        run_observed(launch, partial(run, grid, *values))
