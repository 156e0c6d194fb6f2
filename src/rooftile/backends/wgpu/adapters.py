"""Finds the machine's adapters, and learns what one can do by running a probe on it."""

from __future__ import annotations

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np

from rooftile.backends.wgpu.abilities import Abilities
from rooftile.errors import DeviceError
from rooftile.runtime import forking
from rooftile.runtime.pool import size_class

FEATURES = (
    *("shader-int64", "shader-f64", "shader-f16", "subgroup", "subgroup-barrier"),
    *("shader-int64-atomic-all-ops", "shader-float32-atomic", "timestamp-query"),
)
_APIS = ("Vulkan", "Metal", "D3D12")
_KINDS = ("DiscreteGPU", "IntegratedGPU", "Unknown", "CPU")  # the best first
_TRIPS = 70_000  # old software drivers end every loop after 65,535
# Ties in both directions, a denormal and an underflow. Then overflows, which SwiftShader makes NaN
# unless they are slight.
_HALVES = np.array(
    [1 + 2**-11, 1 + 3 * 2**-11, 3 * 2**-25, -(2**-26), 65520, 1e5, -3e38, np.inf], np.float32
)
_PROBE = """
@group(0) @binding(0) var<storage, read_write> data: array<u32>;

@compute @workgroup_size(128)
fn main(@builtin(local_invocation_index) unit: u32{plane_inputs}) {{
  if unit == 0u {{
    var state = 0u;
    var trips = 0u;
    for (; trips < data[0]; trips++) {{ state = state * 3u + trips; }}
    data[0] = trips;
    data[1] = state;
  }}
  if unit < 8u {{
    data[4u + unit] = pack2x16float(vec2<f32>(bitcast<f32>(data[4u + unit]), 0.0));
    data[12u + unit] = bitcast<u32>(unpack2x16float(data[12u + unit]).x);
  }}
  {plane_test}
}}
"""
_PLANE_INPUTS = ", @builtin(subgroup_size) lanes: u32, @builtin(subgroup_invocation_id) lane: u32"
_PLANE_TEST = """
  let first = unit - unit % lanes;
  data[2] = lanes;
  let total = subgroupAdd(unit - first);
  if lane != unit % lanes || total != lanes * (lanes - 1u) / 2u { data[3] = 1u; }
"""


class _Process:
    """A driver's threads and handles do not survive a fork."""

    started = False
    forked = False


def _after_fork() -> None:
    _Process.forked = _Process.started


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)


def forked() -> bool:
    return _Process.forked


def refuse_if_forked() -> None:
    if _Process.forked:
        raise DeviceError(
            "WebGPU cannot run in a process that was forked after its parent had used it. "
            "Start workers with spawn, as multiprocessing.get_context('spawn') does"
        )


@dataclass(frozen=True)
class Connection:
    """An adapter that is open, and has passed the probe."""

    gpu: Any  # wgpu's device
    abilities: Abilities
    model: str
    driver: str
    software: bool


_lock = forking.lock()


@contextmanager
def _quietly() -> Iterator[None]:
    """wgpu logs a warning for each graphics API that a machine lacks."""
    logger = logging.getLogger("wgpu")
    level = logger.level
    logger.setLevel(logging.CRITICAL)
    try:
        yield
    finally:
        logger.setLevel(level)


def adapters() -> list[Any]:
    refuse_if_forked()
    with _lock:
        return _enumerate()


@cache
def _enumerate() -> list[Any]:
    try:
        import wgpu
        from wgpu.backends.wgpu_native.extras import set_instance_extras
    except (ImportError, OSError, RuntimeError) as error:
        raise DeviceError(
            f"WebGPU needs the wgpu extra ({error}): pip install 'rooftile[wgpu]'"
        ) from None
    _Process.started = True
    with _quietly():
        with suppress(RuntimeError):  # the program has started wgpu for its own use
            set_instance_extras(backends=["Primary"])  # looking for OpenGL is slow, and prints
        found = [a for a in wgpu.gpu.enumerate_adapters_sync() if a.info["backend_type"] in _APIS]
    ranks = {kind: rank for rank, kind in enumerate(_KINDS)}
    return sorted(found, key=lambda a: ranks.get(a.info["adapter_type"], ranks["Unknown"]))


def connect(adapter: Any, features: tuple[str, ...] = FEATURES) -> Connection:
    """Open an adapter with those of `features` that it has."""
    import wgpu

    info, wanted = adapter.info, [name for name in features if name in adapter.features]
    model, driver = info["device"], f"{info['backend_type']}, {info['description']}"
    try:
        with _quietly():
            gpu = adapter.request_device_sync(required_features=wanted)
            results = _probe(gpu, "subgroup" in wanted)
    except (wgpu.GPUError, RuntimeError) as error:
        raise DeviceError(f"{model} ({driver}) cannot run kernels: {error}") from None
    if results[0] != _TRIPS:
        raise DeviceError(
            f"the driver of {model} ({driver}) ended a loop after {results[0]:,} of {_TRIPS:,} "
            "iterations, so it would give wrong answers in silence. Install a newer Mesa"
        )
    halves = _halves()
    limits = gpu.limits
    abilities = Abilities(
        int64="shader-int64" in wanted,
        float64="shader-f64" in wanted,
        half_storage="shader-f16" in wanted,
        half_casts=np.array_equal(results[4:12], halves.view(np.uint16))
        and np.array_equal(results[12:].view(np.float32), halves),
        int64_atomics="shader-int64-atomic-all-ops" in wanted,
        float_atomics="shader-float32-atomic" in wanted,
        subgroup_size=0 if results[3] or not 1 < results[2] <= 64 else int(results[2]),
        subgroup_barrier="subgroup-barrier" in wanted,
        planes_in_one_thread=model.startswith("llvmpipe"),
        shared_bytes=limits["max-compute-workgroup-storage-size"],
        max_units=min(
            limits["max-compute-invocations-per-workgroup"], limits["max-compute-workgroup-size-x"]
        ),
        max_dispatch=min(65535, limits["max-compute-workgroups-per-dimension"]),
        max_bindings=limits["max-storage-buffers-per-shader-stage"],
        max_array_bytes=_whole_size_class(
            min(limits["max-storage-buffer-binding-size"], limits["max-buffer-size"], 2**31 - 1)
        ),
    )
    return Connection(gpu, abilities, model, driver, info["adapter_type"] == "CPU")


def _halves() -> np.ndarray[Any, Any]:
    with np.errstate(all="ignore"):
        return _HALVES.astype(np.float16)


def _whole_size_class(limit: int) -> int:
    """The most bytes that the pool does not round up past `limit`."""
    size = 1 << (limit.bit_length() - 1)
    while size_class(size + 1) <= limit:
        size = size_class(size + 1)
    return size


def _probe(gpu: Any, planes: bool) -> np.ndarray[Any, Any]:
    """The loop's trips and state, the plane size, whether planes are amiss, and casts of f16."""
    code = _PROBE.format(plane_inputs=_PLANE_INPUTS * planes, plane_test=_PLANE_TEST * planes)
    given = [_TRIPS, 0, 0, 0, *_HALVES.view(np.uint32), *_halves().view(np.uint16)]
    data = gpu.create_buffer_with_data(data=np.array(given, np.uint32), usage="STORAGE|COPY_SRC")
    pipeline = gpu.create_compute_pipeline(
        layout="auto", compute={"module": gpu.create_shader_module(code=code)}
    )
    group = gpu.create_bind_group(
        layout=pipeline.get_bind_group_layout(0),
        entries=[{"binding": 0, "resource": {"buffer": data}}],
    )
    encoder = gpu.create_command_encoder()
    commands = encoder.begin_compute_pass()
    commands.set_pipeline(pipeline)
    commands.set_bind_group(0, group)
    commands.dispatch_workgroups(1)
    commands.end()
    gpu.queue.submit([encoder.finish()])
    return np.frombuffer(gpu.queue.read_buffer(data), np.uint32)
