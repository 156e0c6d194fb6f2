"""The Python path of a launch: from its arguments to the code for their signatures."""

from __future__ import annotations

from collections.abc import Hashable
from typing import TYPE_CHECKING, Any

from rooftile import _collector
from rooftile.errors import CompileError, LaunchError
from rooftile.ir.types import i64
from rooftile.language.core.trace import tracing
from rooftile.language.frontend.annotations import Annotations
from rooftile.language.launch.arguments import Constant, as_it_is_now, leaves
from rooftile.language.launch.parameters import KernelParameters
from rooftile.language.launch.places import Place, geometry_of, read_place, with_short_rows
from rooftile.language.launch.request import Options, Traced, TraceRequest
from rooftile.language.launch.specialisation import Specialisation, fits_32_bits, launch_device
from rooftile.language.launch.stored import recalled
from rooftile.language.rewriting.origins import in_library
from rooftile.language.rewriting.twins import PythonSource
from rooftile.runtime import forking
from rooftile.runtime.device import Device
from rooftile.runtime.lists.recorder import passes
from rooftile.runtime.properties import Properties
from rooftile.runtime.settings import current, recorded_by

if TYPE_CHECKING:
    from rooftile.language.launch.backward import Backward

MAX_SPECIALISATIONS = 1024  # kept per kernel; the oldest is dropped first

_changing = forking.lock()


def _trace(request: TraceRequest) -> Traced:
    from rooftile.language.launch.tracer import trace_kernel  # which a second process does without

    return trace_kernel(request)


class KernelDefinition:
    """One version of a kernel's function, and the code that has been compiled from it."""

    def __init__(self, source: PythonSource, options: Options, annotations: Annotations) -> None:
        self.source, self.options = source, options
        self.parameters = KernelParameters(source.function, annotations)
        self.specialisations: dict[Hashable, Specialisation] = {}
        self.unchanged = self.parameters.unchanged
        self.is_users = not in_library(source.function.__globals__.get("__name__"))


class BoundLaunch:
    def __init__(
        self, kernel: KernelDefinition, place: Place, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> None:
        self._kernel = kernel
        self._shape, self.grid, self._plan = read_place(place)
        args = args if self._plan is None else (self._plan, *args)
        self._signatures, self.values, self.owners = kernel.parameters.describe(args, kwargs)
        self._shape = with_short_rows(self._shape, self.grid, self.values)

    def _leaves(self) -> list[tuple[Any, str]]:
        pairs = zip(self._signatures, self._kernel.parameters.names, strict=True)
        return [leaf for signature, name in pairs for leaf in leaves(signature, name)]

    def device(self) -> Device:
        return launch_device(self._leaves())

    def trace(self, properties: Properties, small: bool, *, stored: bool) -> Traced:
        """`stored`: whether the store may give the trace, and keep it."""
        request = self._request(properties, small)
        return recalled(request, _trace) if stored else _trace(request)

    def _request(self, properties: Properties, small: bool) -> TraceRequest:
        if tracing.trace is not None:
            raise CompileError("a kernel cannot launch another. Make that one an @rt.function")
        source, options = self._kernel.source, self._kernel.options
        name, asked = source.function.__name__, options.plane_dim
        geometry = geometry_of(self._shape, self._plan, name, asked, properties)
        return TraceRequest(source, options, geometry, self._signatures, properties, small)

    def run(self) -> None:
        if (recorder := current.recorder) and self._kernel.is_users:
            recorder.require(self._kernel.unchanged)
        found = self.specialisation()
        if recorder and found.fresh:
            recorder.require_trace(found.fresh, reads_arrays=found.reads_arrays)
        found.launch(self.grid, self.values, self.owners)

    def backward(self, active: frozenset[int]) -> Backward:
        """The way back to the values at these places. Ask for it before the launch is run."""
        from rooftile.language.launch.derivative import Derivative

        found = self.specialisation()
        if found.derivative is None or not found.derivative.is_fresh():
            request = self._request(found.device.properties, found.narrow)
            with recorded_by(None), _collector.paused():
                found.derivative = Derivative(request, found.device)
        return found.derivative.backward(active, self.grid, self.values)

    def specialisation(self) -> Specialisation:
        found = self._specialisation(small=True)
        if found.narrow and not fits_32_bits(self.grid, found.units, self.values):
            if i64 not in found.device.properties.dtypes:
                raise LaunchError(
                    f"{found.device} has no 64-bit ints, so sizes, offsets and int arguments must "
                    "be under 2**31. Split the work"
                )
            found = self._specialisation(small=False)
        return found

    def _specialisation(self, small: bool) -> Specialisation:
        table, key = (
            self._kernel.specialisations,
            (self._shape, current.device, small, *self._signatures),
        )
        if (found := table.get(key)) and (found.fresh is None or passes(found.fresh)):
            return found
        if current.recorder:
            current.recorder.may_start_again = False
        parameters = [pair for pair in self._leaves() if not isinstance(pair[0], Constant)]
        device = launch_device(parameters)
        with recorded_by(None), _collector.paused():
            traced = self.trace(device.properties, small, stored=not device.simulated)
            made = Specialisation(traced, device, parameters)
        with _changing:
            table[key] = table[as_it_is_now(key)] = made
            while len(table) > MAX_SPECIALISATIONS:
                del table[next(iter(table))]
        return made
