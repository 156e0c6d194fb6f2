"""A kernel on a device: its code, the values that a launch gives it, and a launch from Python."""

from __future__ import annotations

import math
from array import array
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any, NamedTuple, TypeAlias

from rooftile.backends.cuda import narrowing, streams, tensor_maps, toolkit
from rooftile.backends.cuda.architectures import Architecture
from rooftile.backends.cuda.emitter import EmittedKernel
from rooftile.backends.cuda.modules import Modules
from rooftile.backends.cuda.reports import region_of
from rooftile.backends.cuda.stored import emitted_for
from rooftile.backends.cuda.tensor_maps import MapFields
from rooftile.backends.cuda.writer import Parameter
from rooftile.errors import LaunchError
from rooftile.ir.nodes import Buffer, Program
from rooftile.runtime.device import DeviceView
from rooftile.runtime.faults import Footprint, caller
from rooftile.runtime.symbolic.arrays import Ints
from rooftile.runtime.symbolic.launches import ArrayStart, BlockView, word_for
from rooftile.runtime.symbolic.numbers import Size

_MOST_CUBES = (2**31 - 1, 65535)  # along the first two axes

Address: TypeAlias = "int | ArrayStart"


class MapArgument(NamedTuple):
    address: Address
    fields: MapFields


# A parameter's value is in the low bytes of its word.
KernelArgument: TypeAlias = "int | Size | ArrayStart | MapArgument"


class LoadedKernel:
    """Its methods take a launch's real values, or the symbols that a list has for them."""

    def __init__(
        self, emitted: EmittedKernel, architecture: Architecture, modules: Modules
    ) -> None:
        self.emitted, self._capability = emitted, architecture.capability
        code = toolkit.cubin(emitted.source, architecture)
        with modules.context, modules.context.beside_capture():
            module = modules.load(emitted, code)
        self.function, self.number = int(module.function), module.number
        self.keep_loaded = modules.drop_with(self, module)
        reports = modules.reports
        self._of_reports = {"report": reports.address, "launch": 0, "turn": reports.zero}

    def arguments(self, grid: Ints, values: Sequence[Any]) -> tuple[Ints, list[KernelArgument]]:
        """The cubes, and a value for each parameter. The launch's number is still 0."""
        if len(values) < len(self.emitted.program.params):
            grid, values = self._deal(grid, values)
        return grid, [self._argument(each, values) for each in self.emitted.parameters]

    def _deal(self, shape: Ints, values: Sequence[Any]) -> tuple[Ints, Sequence[Any]]:
        """The grid and the values that `widen_over` and `flatten_over` ask for."""
        (width, axis), extents = self.emitted.groups, [*shape]
        if width > 1:
            values = (*values, shape[axis])
            extents[axis] = (shape[axis] + (width - 1)) // width
        units = self.emitted.program.units
        cubes, rows = (math.prod(extents) + (units - 1)) // units, 1
        if cubes > _MOST_CUBES[0]:
            rows = -(-cubes // _MOST_CUBES[0])
            if rows > _MOST_CUBES[1]:
                raise LaunchError(f"a launch over {shape} is too large for a GPU. Split the work")
            cubes = -(-cubes // rows)
        return (cubes, rows, 1), (*values, *extents)

    def _argument(self, parameter: Parameter, values: Sequence[Any]) -> KernelArgument:
        if parameter.source in self._of_reports:
            return self._of_reports[parameter.source]
        param, x = self.emitted.program.params[parameter.argument], values[parameter.argument]
        if not isinstance(param, Buffer):
            return word_for(x, param.dtype)
        if parameter.source in ("extent", "stride"):
            axis = parameter.axis
            size: int = (
                x.shape[axis] if parameter.source == "extent" else x.strides[axis] // param.step
            )
            return size
        address: Address
        if type(x) is BlockView:
            address, start = ArrayStart(x.block, x.offset), x.block.misalignment + x.offset
        else:
            address = start = x.memory.address + x.offset
        if parameter.tiling is None:
            return address
        fields = parameter.tiling.fields(self._capability, start, x.shape, x.strides)
        return MapArgument(address, fields)


class Executable:
    def __init__(self, program: Program, architecture: Architecture, modules: Modules) -> None:
        self._program, self._architecture, self._modules = program, architecture, modules
        self.footprint = Footprint.of(program)
        self.dtypes = [param.dtype.dtype for param in program.params]
        emitted = emitted_for(program, architecture, narrow=True)
        self._narrow = LoadedKernel(emitted, architecture, modules)

    @cached_property
    def _wide(self) -> LoadedKernel:
        emitted = emitted_for(self._program, self._architecture, narrow=False)
        return LoadedKernel(emitted, self._architecture, self._modules)

    def kernel_for(self, grid: Ints, values: Sequence[Any]) -> LoadedKernel:
        return self._narrow if narrowing.fits(self._program, grid, values) else self._wide

    def __call__(self, grid: tuple[int, ...], *values: Any) -> None:
        self.prepared(grid, values)()

    def prepared(self, grid: tuple[int, ...], values: Sequence[Any]) -> Callable[[], None]:
        """Makes this launch, as often as it is called."""
        kernel, context = self.kernel_for(grid, values), self._modules.context
        reports, emitted = self._modules.reports, kernel.emitted
        cubes, arguments = kernel.arguments(grid, values)
        geometry = *cubes, emitted.program.units, 1, 1, emitted.shared_bytes
        packed = [self._packed(x) for x in arguments]
        pointers = array("Q", [each.buffer_info()[0] for each in packed])
        pairs = zip(emitted.parameters, packed, strict=True)
        number = next((word for p, word in pairs if p.source == "launch"), array("q", [0]))
        views: list[DeviceView] = [values[i] for i in self.footprint.arrays]
        memories, regions = [view.memory for view in views], [*map(region_of, views)]

        def launch(_kept: object = packed) -> None:
            with streams.using(context, memories) as stream, reports.lock:
                if streams.is_capturing(context, stream):
                    kernel.keep_loaded()  # nobody tells us when the graph is destroyed
                if kernel.number or reports.ledger.notes or reports.ledger.spoiled:
                    reports.make_room_for_a_note(stream)
                    number[0] = kernel.number | reports.next_launch()
                    reports.ledger.notes.append((number[0], caller.thread, self.footprint, regions))
                table = pointers.buffer_info()[0] if pointers else 0
                context.call("cuLaunchKernel", kernel.function, *geometry, stream, table, 0)

        return launch

    def _packed(self, x: Any) -> array[int]:
        if type(x) is MapArgument:
            assert isinstance(x.address, int)
            with (context := self._modules.context):
                return array("q", tensor_maps.encode(context.driver, x.address, x.fields))
        return array("q", [x])
