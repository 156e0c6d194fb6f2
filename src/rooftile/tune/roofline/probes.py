"""Kernels that measure a device's ceilings, and the way that they are timed."""

import os
import statistics
import time
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import numpy as np

from rooftile.ir.types import DType, f32
from rooftile.language import api as rt
from rooftile.runtime import system
from rooftile.runtime.array import Array
from rooftile.runtime.device import Device
from rooftile.runtime.observe import counters, unobserved
from rooftile.runtime.operands import allocate
from rooftile.runtime.settings import settings
from rooftile.tune.failures import require_room

_SAMPLE_SECONDS = 1.5e-3  # long enough to hide a launch, short enough to fit between interruptions
_READING_SECONDS = 0.025
_MAX_ROUNDS = 1 << 24
_STREAMS = 8  # loads in flight per unit: enough to hide the latency of the adds that use them

Reading = tuple[float, bool]  # a rate, and whether the device was busy with something else


def multiply_add(
    seeds: rt.Tensor, out: rt.Tensor, rounds: Any, shape: rt.Const[tuple[int, int]]
) -> None:
    chains, width = shape
    factor, term = seeds.load(0, width), seeds.load(1, width)
    totals = tuple(seeds.load(2 + chain, width) for chain in range(chains))
    fused = seeds.dtype.is_float
    for _ in range(rounds):
        totals = tuple(rt.fma(t, factor, term) if fused else t * factor + term for t in totals)
    out.store((rt.cube_pos() * rt.cube_dim() + rt.unit_pos()) * width, sum(totals[1:], totals[0]))


def stream(data: rt.Tensor, rounds: Any, copying: Any, width: rt.Const[int]) -> None:
    """Each cube reads its own row of `data`, or copies the row's first half to its second."""
    row, size = data[rt.cube_pos()], data.shape[1]
    first, gap = rt.unit_pos() * width, rt.cube_dim() * width
    totals = tuple(row.load(first, width) for _ in range(_STREAMS))
    for _ in range(rounds):
        if copying != 0:
            for at in range(first, size // 2, _STREAMS * gap):
                for n in rt.unroll(range(_STREAMS)):
                    row.store(size // 2 + at + n * gap, row.load(at + n * gap, width))
        else:
            part = size // (_STREAMS // 2)  # a core gets more from memory at four places than one
            for at in range(first, part, 2 * gap):
                totals = tuple(
                    t + row.load(at + n // 2 * part + n % 2 * gap, width)
                    for n, t in enumerate(totals)
                )
    row.store(first, sum(totals[1:], totals[0]) * 0.0)


def idle(out: rt.Tensor) -> None:
    out[rt.unit_pos()] = 0


@cache
def _kernel(body: Callable[..., None], serial_units: bool) -> Any:
    return rt.kernel(plane_dim=1 if serial_units else None, checked=False)(body)


def _launcher(device: Device, body: Callable[..., None], cubes: int, units: int) -> Any:
    return _kernel(body, device.properties.serial_units)[cubes, units]


def _filled(device: Device, shape: tuple[int, ...], dtype: DType, value: float) -> Array:
    """Written, since pages that were never touched all read from one page of zeros."""
    operand = allocate(device, shape, dtype)
    device._write(operand, np.broadcast_to(np.array(value).astype(dtype.dtype), shape))
    return Array(operand, device)


def _geometry(device: Device) -> tuple[int, int]:
    """Cubes and units that just fill the device."""
    properties = device.properties
    if properties.serial_units:
        return properties.cores, 1
    return 4 * properties.cores, min(256, properties.max_units)


def _matrix_compute(device: Device, dtype: DType) -> Reading:
    from rooftile.tune.roofline.matrix_probes import UNITS, fastest

    properties = device.properties
    (body, flops), cubes = fastest(properties, dtype), 2 * properties.cores
    out = _filled(device, (cubes, UNITS), f32 if dtype.is_float else rt.i32, 0)
    launch, planes = _launcher(device, body, cubes, UNITS), cubes * UNITS // properties.plane_dim
    return _rate(device, lambda rounds: launch(out, rounds, dtype.name), planes * flops)


def _compute(device: Device, dtype: DType) -> Reading:
    properties = device.properties
    if f"mma.{dtype}" in properties.matrix_instructions:
        return _matrix_compute(device, dtype)
    width = properties.vector_bytes // dtype.itemsize
    chains = min(max(3 * properties.vector_registers // 4, 4), 24 if properties.serial_units else 8)
    cubes, units = _geometry(device)
    seeds = _filled(device, (width + chains + 2,), dtype, 0.5 if dtype.is_float else 3)
    out = _filled(device, (cubes * units * width,), dtype, 0)
    launch = _launcher(device, multiply_add, cubes, units)
    flops = 2 * cubes * units * chains * width
    return _rate(device, lambda rounds: launch(seeds, out, rounds, (chains, width)), flops)


def _bandwidth(device: Device, nbytes: int) -> Reading:
    cubes, units = _geometry(device)
    width = device.properties.vector_bytes // f32.itemsize
    step = 2 * _STREAMS * units * width
    row = max(nbytes // f32.itemsize // cubes // step, 1) * step
    require_room(nbytes if device.on_host else 0)
    data = _filled(device, (cubes, row), f32, 1)
    launch = _launcher(device, stream, cubes, units)

    def run(copying: int, rounds: int) -> None:
        launch(data, rounds, copying, width)

    return max(_rate(device, partial(run, copying), data.nbytes) for copying in (0, 1))


def _launches(device: Device) -> Reading:
    """Launches per second of a kernel with next to nothing to do."""
    out, run = _filled(device, (1,), f32, 0), _launcher(device, idle, 1, 1)

    def launch(rounds: int) -> None:
        for _ in range(rounds):
            run(out)

    return _rate(device, launch, 1, parallel=False)


def _rate(
    device: Device, run: Callable[[int], object], per_round: float, *, parallel: bool = True
) -> Reading:
    def sample(rounds: int) -> float:
        counters["measured"] += 1
        return max(device._time(lambda: run(rounds)), 1e-9)

    run(1)  # compiles
    rounds = 1
    while (seconds := min(sample(rounds), sample(rounds))) < _SAMPLE_SECONDS / 2:
        if rounds == _MAX_ROUNDS:
            break
        rounds = min(int(rounds * _SAMPLE_SECONDS / seconds), _MAX_ROUNDS)
    count = min(max(int(_READING_SECONDS / seconds), 2), 12)
    start, cpu_start = time.perf_counter(), time.process_time()
    samples = [sample(rounds) for _ in range(count)]
    used, elapsed = time.process_time() - cpu_start, time.perf_counter() - start
    best = min(seconds, *samples)
    threads = min(device.properties.cores, os.cpu_count() or 1) if parallel else 1
    # Other processes show as CPU time that we were not given. Our own other threads, and other
    # users of a GPU, show as scatter.
    starved = device.on_host and used < (0.75 * elapsed - system.TICK_SECONDS) * threads
    return per_round * rounds / best, starved or statistics.median(samples) > 1.5 * best


def read(device: Device, kind: str, setting: Any) -> Reading:
    with unobserved(), settings(device=device.name):
        if kind == "compute":
            return _compute(device, setting)
        return _bandwidth(device, setting) if kind == "bandwidth" else _launches(device)
