"""A kernel compiled for one signature on one device, and the checks that its launches need."""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

from rooftile import _collector
from rooftile.errors import LaunchError
from rooftile.ir.types import i32
from rooftile.language.launch.arguments import ArraySignature, Owners
from rooftile.language.launch.request import Traced
from rooftile.runtime import registry
from rooftile.runtime.device import Device, Executable
from rooftile.runtime.observe import Launch, run_observed
from rooftile.runtime.operands import note_written
from rooftile.runtime.overlap import overlap, overlaps_itself
from rooftile.runtime.settings import current, recorded_by
from rooftile.runtime.symbolic.numbers import Size
from rooftile.runtime.symbolic.worksheet import Symbol

if TYPE_CHECKING:
    from rooftile.language.launch.derivative import Derivative
    from rooftile.language.launch.sharing import SharedVariant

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
        if type(value) in (int, Size):
            sizes.append(abs(value))
        elif not isinstance(value, Symbol) and len(getattr(value, "shape", ())):
            reach = sum(abs(s) * n for s, n in zip(value.strides, value.shape, strict=True))
            sizes += [math.prod(value.shape), reach, *value.shape]
    return all(size < 2**31 for size in sizes)


class Specialisation:
    """`parameters` are the signature and name of each run-time value."""

    def __init__(
        self, traced: Traced, device: Device, parameters: Sequence[tuple[Any, str]]
    ) -> None:
        program, self.fresh, self.reads_arrays = traced[:3]
        self.name = program.name
        self.device = device
        self.fingerprint = program.outline.fingerprint
        self.narrow = program.index is i32
        self.units = program.units
        self.reads = program.places("load", "atomic")
        self.writes = program.places("store", "atomic")
        for layout, name in (parameters[i] for i in self.writes):
            if not layout.writeable:
                raise LaunchError(f"{self.name} writes to {name}, which is read-only. Pass a copy")
        place = program.params.index
        self._unordered = {(place(a), place(b)): at for (a, b), at in program.unordered.items()}
        self.names = [name for _, name in parameters]
        self._max_grid = () if program.over_rank else device.properties.max_cube_count
        self._program = program
        self.derivative: Derivative | None = None  # made when a launch first needs gradients
        self._variants: dict[SharedVariant, Executable] = {}
        self._run = None if traced.varies else device._load(program)
        if traced.varies:
            from rooftile.language.launch.sharing import Sharing

            self._sharing = Sharing(program)

    def executable(self, grid: tuple[int, ...], values: list[Any]) -> Executable:
        if self._run is not None:
            return self._run
        variant = self._sharing.variant(grid, values)
        if variant not in self._variants:
            with _collector.paused():
                self._variants[variant] = self.device._load(variant.program())
        return self._variants[variant]

    def check(self, grid: tuple[int, ...], values: list[Any]) -> None:
        for i in self.writes:
            if overlaps_itself(values[i]):
                raise LaunchError(
                    f"{self.name} writes to {self.names[i]}, whose elements share memory, as a "
                    "broadcast array's do. Pass a copy"
                )
        for (i, j), site in self._unordered.items():
            if overlap(values[i], values[j]):
                raise LaunchError(
                    f"{self.names[i]} and {self.names[j]} share memory, so in {self.name} this "
                    "must wait for the other units. But only some of the cube's units come here, "
                    "and the rest may be waiting for them. Pass a copy, or move it after the "
                    f"branch or the loop in which they part\n{site}"
                )
        too_many = any(map(operator.gt, grid, self._max_grid))
        if too_many or math.prod(grid) * (self.units if self._max_grid else 1) > _MAX_UNITS:
            limit = f"{self._max_grid} cubes" if too_many else "2**62 units"
            raise LaunchError(f"a launch of {grid} is past the {limit} of {self.device}")

    def launch(self, grid: tuple[int, ...], values: list[Any], owners: Owners) -> None:
        self.check(grid, values)
        if 0 not in grid:
            self.run(grid, values, owners)

    def run(self, grid: tuple[int, ...], values: list[Any], owners: Owners) -> None:
        """A launch that has passed `check`, and is not empty."""
        run = self.executable(grid, values)
        if recorder := current.recorder:
            grid, values = recorder.launch(self.device, run, grid, values, self.writes)
        for i, owner in owners:
            if i in self.writes:
                note_written(owner)
        if not current.observed:
            run(grid, *values)
            return
        arguments = tuple(values), self.reads, self.writes, self._program, run
        launch = Launch(self.name, self.fingerprint, self.device, grid, *arguments)
        with recorded_by(None):
            run_observed(launch, partial(run, grid, *values))
