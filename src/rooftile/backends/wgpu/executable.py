"""Turns a program into a function that launches it."""

from __future__ import annotations

import array
import ctypes
import itertools
import math
import struct
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import wgpu

from rooftile.backends.text import bits_of
from rooftile.backends.wgpu.abilities import Abilities
from rooftile.backends.wgpu.adapters import refuse_if_forked
from rooftile.backends.wgpu.queue import Queue
from rooftile.backends.wgpu.shader import (
    OVER_UNITS,
    SMALL_INT,
    Argument,
    Shader,
    Variant,
    array_positions,
)
from rooftile.errors import CompileError, LaunchError
from rooftile.ir.nodes import Program, Scalar
from rooftile.ir.printer import fingerprint
from rooftile.ir.types import f32, i64
from rooftile.runtime import store
from rooftile.runtime.device import DeviceView
from rooftile.runtime.faults import Footprint, Region

_FORMATS = {"i32": "i", "u32": "I", "f32": "f", "i64": "q", "u64": "Q", "f64": "d"}
_MAX_BIND_GROUPS = 4096
_MAX_OVER = 2**31 - 1
_NO_ORIGIN = (0, 0, 0)


def region_of(view: DeviceView) -> Region:
    return view.memory.life, view.offset, view.shape, view.strides, view.dtype


@dataclass(frozen=True)
class _Pipeline:
    shader: Shader
    handle: Any
    layout: Any  # of its bind group
    tables: list[Any]  # their buffer, if it has any
    uniform_bytes: int
    pack: Callable[..., bytes]  # (grid, cubes, origin, launch, args): the uniform block


class ShaderLauncher:
    """A kernel on one device. Each `Variant` is compiled when a launch first needs it."""

    def __init__(self, program: Program, abilities: Abilities, queue: Queue) -> None:
        self._program = program
        self._abilities = abilities
        self._queue = queue
        self.bind_groups: dict[tuple[Any, ...], tuple[_Pipeline, Any]] = {}
        self._footprint = Footprint.of(program)
        self._key = f"wgsl {fingerprint(program)} {abilities}"
        self._arrays = array_positions(program)
        self._ints = [
            i for i, p in enumerate(program.params) if isinstance(p, Scalar) and p.dtype is i64
        ]
        self._pipelines: dict[Variant, _Pipeline] = {}
        usual = Variant.usual(program)
        self._shaders = {usual: self._shader(usual)}  # what cannot run is refused now

    def __call__(self, grid: tuple[int, ...], *args: Any) -> None:
        refuse_if_forked()
        queue, cubes = self._queue, grid
        if self._program.over_rank:
            if (units := math.prod(grid)) > _MAX_OVER:
                raise LaunchError(
                    f"over({grid}) is past the 2**31 - 1 units that it can launch on WebGPU. "
                    "Give each unit a loop"
                )
            cubes = (-(-units // OVER_UNITS), 1, 1)
        most = self._abilities.max_dispatch
        large = max(cubes) > most
        for i in self._ints:
            if not -SMALL_INT <= args[i] <= SMALL_INT:
                large = True
        key = (large, *[args[i].memory.buffer for i in self._arrays])
        with queue.lock:
            pipeline, group = self.bind_groups.get(key) or self._bind(key, large, args)
            launch = 0
            if pipeline.shader.reports or queue.ledger.notes or queue.ledger.spoiled:
                regions = [  # `region_of`, without a call for each
                    ((v := args[i]).memory.life, v.offset, v.shape, v.strides, v.dtype)
                    for i in self._arrays
                ]
                launch = queue.note(self._footprint, regions)
            if not large:
                arguments = pipeline.pack(grid, cubes, _NO_ORIGIN, launch, args)
                queue.dispatch(pipeline.handle, group, arguments, cubes)
                return
            for origin in itertools.product(*(range(0, count, most) for count in cubes)):
                part = [min(most, n - first) for n, first in zip(cubes, origin, strict=True)]
                arguments = pipeline.pack(grid, cubes, origin, launch, args)
                queue.dispatch(pipeline.handle, group, arguments, part)

    def _shader(self, variant: Variant) -> Shader:
        def build() -> bytes:
            from rooftile.backends.wgpu.emitter import emit

            return emit(self._program, self._abilities, variant).to_bytes()

        return Shader.from_bytes(store.cached_code(f"{self._key} {variant}", build))

    def _bind(self, key: tuple[Any, ...], large: bool, args: tuple[Any, ...]) -> tuple[Any, Any]:
        queue, first = self._queue, dict[Any, int]()
        homes = tuple((i, first.setdefault(args[i].memory.buffer, i)) for i in self._arrays)
        variant = Variant(homes, large)
        if variant not in self._pipelines:
            shader = self._shaders.pop(variant, None) or self._shader(variant)
            self._pipelines[variant] = self._compile(shader)
        pipeline = self._pipelines[variant]
        resources = [
            {"buffer": queue.uniforms, "offset": 0, "size": pipeline.uniform_bytes},
            *({"buffer": args[home].memory.buffer} for home, _ in pipeline.shader.arrays),
            *({"buffer": buffer} for buffer in pipeline.tables),
            *[{"buffer": queue.report}] * pipeline.shader.reports,
        ]
        entries = [{"binding": i, "resource": resource} for i, resource in enumerate(resources)]
        group = queue.gpu.create_bind_group(layout=pipeline.layout, entries=entries)
        if len(self.bind_groups) >= _MAX_BIND_GROUPS:
            self.bind_groups.clear()
        self.bind_groups[key] = pipeline, group
        queue.launchers.add(self)
        return pipeline, group

    def _compile(self, shader: Shader) -> _Pipeline:
        gpu, words = self._queue.gpu, [array.array("I", shader.tables)] * bool(shader.tables)
        most = self._abilities.max_bindings - len(words) - shader.reports
        if len(shader.arrays) > most:
            raise LaunchError(
                f"kernel {self._program.name} uses {len(shader.arrays)} separate arrays, but this "
                f"adapter can bind {most} for it. Pass views of fewer arrays, or split the kernel"
            )
        written = [writable for _, writable in shader.arrays]
        written += [False] * len(words) + [True] * shader.reports
        kinds = [
            {"type": "uniform", "has_dynamic_offset": True},
            *({"type": "storage" if writable else "read-only-storage"} for writable in written),
        ]
        entries = [
            {"binding": i, "visibility": wgpu.ShaderStage.COMPUTE, "buffer": kind}
            for i, kind in enumerate(kinds)
        ]
        try:
            layout = gpu.create_bind_group_layout(entries=entries)
            handle = gpu.create_compute_pipeline(
                layout=gpu.create_pipeline_layout(bind_group_layouts=[layout]),
                compute={"module": gpu.create_shader_module(code=shader.source)},
            )
        except wgpu.GPUError as error:
            raise CompileError(f"the driver refused kernel {self._program.name}: {error}") from None
        members = "<" + "".join(_FORMATS[argument.type] for argument in shader.arguments)
        block = struct.Struct(members + "x" * (-struct.calcsize(members) % 16))
        tables = [gpu.create_buffer_with_data(data=data, usage="STORAGE") for data in words]
        return _Pipeline(shader, handle, layout, tables, block.size, self._packer(shader, block))

    def _packer(self, shader: Shader, block: struct.Struct) -> Callable[..., bytes]:
        """Generated, since a launch has no time for a loop over its members."""
        names = {
            "pack": block.pack,
            "params": self._program.params,
            "bits_of": bits_of,
            "c_float": ctypes.c_float,
            "refuse": partial(_refuse_extent, self._program),
        }
        members = ", ".join(map(self._member, shader.arguments))
        packer: Callable[..., bytes] = eval(
            f"lambda grid, cubes, origin, launch, a: pack({members})", names
        )
        return packer

    def _member(self, argument: Argument) -> str:
        what, i, axis = argument.what, int(argument.position), int(argument.axis)
        of_launch = {"over": f"grid[{axis}]", "cubes": f"cubes[{axis}]", "zero": "0"}
        of_launch |= {"origin": f"origin[{axis}]", "launch": "launch"}
        if what in of_launch:
            return of_launch[what]
        dtype = self._program.params[i].dtype
        if what == "extent":
            extent, most = f"a[{i}].shape[{axis}]", self._abilities.max_extent(dtype)
            return f"{extent} if {extent} <= {most} else refuse({i}, {extent}, {most})"
        if what == "stride":  # only an axis of 0 or 1 elements can have one that does not fit
            return f"(a[{i}].strides[{axis}] // {dtype.itemsize} + 2**31) % 2**32 - 2**31"
        if what == "start":
            return f"a[{i}].offset // {dtype.itemsize}"
        if dtype.is_narrow_float:
            return f"bits_of(a[{i}], params[{i}].dtype)"
        if dtype is f32:  # `pack` would refuse what rounds to infinity
            return f"c_float(a[{i}]).value"
        return f"a[{i}]" if dtype.is_float else f"int(a[{i}])"


def _refuse_extent(program: Program, position: int, extent: int, most: int) -> None:
    raise LaunchError(
        f"argument '{program.params[position].name}' has an extent of {extent:,}, past "
        f"the {most:,} elements that this adapter can bind. Pass it in parts"
    )
