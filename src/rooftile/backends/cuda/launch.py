"""Launches a kernel, with as little work on the host as Python allows."""

from __future__ import annotations

import ctypes
import math
import struct
from functools import lru_cache, partial
from typing import Any

import numpy as np

from rooftile.backends.cuda import driver, streams, toolkit
from rooftile.backends.cuda.architectures import Architecture
from rooftile.backends.cuda.emitter import EmittedKernel
from rooftile.backends.cuda.modules import Modules
from rooftile.backends.cuda.primitives import require_aligned
from rooftile.backends.cuda.report_layout import KERNEL_SHIFT, MAX_LAUNCHES
from rooftile.backends.cuda.reports import Reports, region_of
from rooftile.backends.cuda.writer import Parameter
from rooftile.errors import LaunchError
from rooftile.ir.nodes import Buffer, Program
from rooftile.ir.types import DType
from rooftile.runtime.faults import Footprint, caller

_MOST_CUBES = (2**31 - 1, 65535)  # along the first two axes
_LOW_BITS = (1 << KERNEL_SHIFT) - 1
_DERIVED_KEPT = 64  # views for which each derived parameter is remembered


class Executable:
    """`kernel` was emitted from `program`."""

    def __init__(
        self,
        kernel: EmittedKernel,
        program: Program,
        architecture: Architecture,
        context: driver.Context,
        reports: Reports,
        modules: Modules,
    ) -> None:
        self._context = context
        self._units, self._shared_bytes = kernel.program.units, kernel.shared_bytes
        self._over_rank, self._groups = program.over_rank, kernel.groups
        self._reports, self._footprint = reports, Footprint.of(program)
        self._arrays = [i for i, p in enumerate(kernel.program.params) if isinstance(p, Buffer)]
        require_aligned(kernel.program)
        code = toolkit.cubin(kernel.source, architecture)
        with context, context.beside_capture():
            module = modules.load(kernel, code)
        self._function, self._number = module.function, module.number
        self._keep_loaded = modules.drop_with(self, module)
        self._packer = _Packer(kernel, context, reports)

    def __call__(self, grid: tuple[int, ...], *args: Any) -> None:
        if self._over_rank:
            grid, args = self._deal(grid, args)
        context = self._context
        if stream := streams.current(context.index):
            self._keep_loaded()  # a graph may record this, and asking would slow every launch
        for i in self._arrays:
            if args[i].memory.stream != stream:
                with streams.using(context, [args[i].memory for i in self._arrays]):
                    return self._submit(stream, grid, args)
        if context.is_current():  # as it is wherever torch or CuPy works on this device
            return self._submit(stream, grid, args)
        with context:
            return self._submit(stream, grid, args)

    def _submit(self, stream: int, grid: tuple[int, ...], args: tuple[Any, ...]) -> None:
        (x, y, z), packer, reports = grid, self._packer, self._reports
        with reports.lock:  # which also guards the packer's memory while the driver reads it
            launch, ledger = self._number, reports.ledger
            if launch or ledger.notes or ledger.spoiled:
                if len(ledger.notes) >= MAX_LAUNCHES:
                    reports.shorten_notes(stream)
                launch |= next(reports.launches) & _LOW_BITS
                regions = [region_of(args[i]) for i in self._footprint.arrays]
                ledger.notes.append((launch, caller.thread, self._footprint, regions))
            packer.pack(launch, *args)
            (status,) = self._context.api.cuLaunchKernel(
                self._function, x, y, z, self._units, 1, 1, self._shared_bytes, stream,
                packer.pointers, 0,
            )  # fmt: skip
        if status:
            raise self._context.driver.refusal("cuLaunchKernel", status)

    def _deal(self, shape: tuple[int, ...], args: tuple[Any, ...]) -> tuple[Any, Any]:
        """The grid and the arguments that `widen_over` and `flatten_over` ask for."""
        (width, axis), extents = self._groups, [*shape]
        if width > 1:
            args += (shape[axis],)
            extents[axis] = -(-shape[axis] // width)
        cubes = -(-math.prod(extents) // self._units)
        rows = -(-cubes // _MOST_CUBES[0])
        if rows > _MOST_CUBES[1]:
            raise LaunchError(f"a launch over {shape} is too large for a GPU. Split the work")
        return (-(-cubes // rows), rows, 1), (*args, *extents)


class _Packer:
    """`pack(launch, *arguments)` is generated, and fills the values that `pointers` leads to."""

    def __init__(self, kernel: EmittedKernel, context: driver.Context, reports: Reports) -> None:
        self._kernel, self._context, self._reports = kernel, context, reports
        self._names: dict[str, Any] = {}
        fields = [self._field(parameter) for parameter in kernel.parameters]
        codes = [code for code, _ in fields]
        layout = struct.Struct("".join(codes))
        ends = [struct.calcsize("".join(codes[: i + 1])) for i in range(len(codes))]

        self._values = ctypes.create_string_buffer(layout.size)
        base = ctypes.addressof(self._values)
        starts = [base + end - struct.calcsize(c) for end, c in zip(ends, codes, strict=True)]
        self._table = (ctypes.c_void_p * len(starts))(*starts)
        self.pointers = ctypes.addressof(self._table) if starts else 0

        arguments = ", ".join(f"a{i}" for i in range(len(kernel.program.params)))
        values = "".join(f", {value}" for _, value in fields)
        call = f"{self._name(layout.pack_into)}({self._name(self._values)}, 0{values})"
        self.pack = eval(f"lambda launch, {arguments}: {call}", self._names)

    def _name(self, value: object) -> str:
        name = f"given{len(self._names)}"
        self._names[name] = value
        return name

    def _field(self, parameter: Parameter) -> tuple[str, str]:
        """A parameter's code for `struct`, and the Python expression for its value."""
        program, a = self._kernel.program, f"a{parameter.argument}"
        if parameter.source == "launch":
            return "Q", "launch"
        if parameter.source == "report":
            return "Q", f"{self._name(self._reports)}.address"
        param, address = program.params[parameter.argument], f"{a}.memory.address + {a}.offset"
        if not isinstance(param, Buffer):
            if param.dtype.is_narrow_float:
                return f"{param.dtype.itemsize}s", f"{self._name(partial(_bits, param.dtype))}({a})"
            return param.dtype.dtype.char, a
        if parameter.build:
            build = lru_cache(_DERIVED_KEPT)(partial(parameter.build, self._context.call))
            return f"{parameter.size}s", f"{self._name(build)}({address}, {a}.shape, {a}.strides)"
        index = program.index.dtype.char
        return {
            "address": ("Q", address),
            "extent": (index, f"{a}.shape[{parameter.axis}]"),
            "stride": (index, f"{a}.strides[{parameter.axis}] // {param.step}"),
        }[parameter.source]


def _bits(dtype: DType, value: Any) -> bytes:
    return np.array(value, dtype.dtype).tobytes()
