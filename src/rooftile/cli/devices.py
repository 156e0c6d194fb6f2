"""`rooftile devices`: what each device can do, and how fast it was measured to go."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator

from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from rooftile.cli.output import console, errors, size
from rooftile.errors import DeviceError
from rooftile.ir.types import DTYPES, f32, f64
from rooftile.runtime import registry
from rooftile.runtime.device import Device
from rooftile.runtime.properties import Properties
from rooftile.tune.record import show_seconds
from rooftile.tune.roofline.ceilings import ceilings_for

_WORKING_SETS = (2**15, 2**19, 2**23, 2**28)

Facts = Iterator[tuple[str, str]]


def _properties(p: Properties) -> Facts:
    yield "cores", str(p.cores)
    yield "planes", f"{p.plane_dim} units by default, of {', '.join(map(str, p.plane_dims))}"
    yield "vectors", f"{p.vector_bytes} bytes, {p.vector_registers} in registers"
    yield "cubes", f"up to {p.max_units} units, {size(p.shared_bytes)} of shared memory"
    yield "caches", ", ".join(map(size, p.cache_bytes))
    yield "dtypes", " ".join(dtype.name for dtype in DTYPES if dtype in p.dtypes)
    yield "matrix", ", ".join(p.matrix_instructions)
    yield "features", " ".join(sorted(p.features))


def _ceilings(device: Device) -> Facts:
    if device.simulated:
        yield "ceilings", "none: it is a simulator"
        return
    ceilings = ceilings_for(device)
    peaks = {dtype: ceilings.peak_flops(dtype) / 1e9 for dtype in (f32, f64)}
    compute = [f"{t} {peak:.0f} GFLOP/s" for t, peak in peaks.items() if math.isfinite(peak)]
    yield "compute", ", ".join(compute)
    curve = [f"{ceilings.bandwidth(n) / 1e9:.0f} GB/s over {size(n)}" for n in _WORKING_SETS]
    yield "bandwidth", "\n".join(curve)
    yield "launch", show_seconds(ceilings.launch_overhead())
    if ceilings._loaded:
        yield "load", "the machine was loaded, so these figures are too low, and are not kept"


def _show(heading: str, facts: Iterable[tuple[str, str]]) -> None:
    console.print(heading, style="bold")
    grid = Table.grid(padding=(0, 2))
    for name, text in facts:
        if text:
            grid.add_row(name, Text(text))
    console.print(Padding.indent(grid, 2), soft_wrap=False)


def devices() -> None:
    """Show each device's properties and its measured ceilings, and why any kind is missing."""
    for index, device in enumerate(registry.devices()):
        with errors.status("measuring ceilings"):
            note = ("note", getattr(device, "_note", ""))
            facts = [note, *_properties(device.properties), *_ceilings(device)]
        _show("\n" * bool(index) + f"{device.name}: {device.properties.model}", facts)
    for backend in registry.BACKENDS:
        try:
            registry.device(backend)
        except DeviceError as reason:
            note = ("note", getattr(registry._backend(backend)[0], "_note", ""))
            _show(f"\n{backend}: not available", [note, ("reason", str(reason))])
