"""The WebGPU back end: programs become WGSL, which `wgpu` runs on Vulkan, Metal or DX12.

| Module | Job |
|---|---|
| `adapters`, `abilities` | finding and probing an adapter; what code may assume of it |
| `lowering` | the order of the passes, among them `cells`, `expansions` and `strict_floats` |
| `nesting` | refusing control flow that is deeper than a driver can follow |
| `uniform_flow` | what WGSL's rules about barriers need beyond our own |
| `emitter` | a `shader`, written with `declarations`, `control` and `expressions` |
| `executable`, `queue`, `reports` | a launch, its batch, and its faults and printed lines |
| `device`, `target` | the device with its memory, and the target |
"""

from __future__ import annotations

from contextlib import suppress
from functools import cache

from rooftile.backends.wgpu import adapters
from rooftile.backends.wgpu.abilities import BASELINE, Abilities
from rooftile.backends.wgpu.target import WgpuTarget
from rooftile.errors import DeviceError
from rooftile.runtime.device import Device, Target


def open_device(spec: str) -> Device:
    found = adapters.adapters()
    if not found:
        raise DeviceError(
            "WebGPU found no adapter. Install a Vulkan, Metal or DX12 driver for the GPU, "
            "or Mesa's lavapipe to run without one"
        )
    numbers = [str(index) for index in range(len(found))]
    if (spec or "0") not in numbers:
        names = ", ".join(f"wgpu:{number}" for number in numbers)
        raise DeviceError(f"there is no device 'wgpu:{spec}': this machine has {names}")
    return _open(int(spec or "0"))


@cache
def _open(index: int) -> Device:
    from rooftile.backends.wgpu.device import WgpuDevice

    return WgpuDevice(f"wgpu:{index}", adapters.connect(adapters.adapters()[index]))


def find_devices() -> list[str]:
    names = []
    with suppress(DeviceError):
        for index in range(len(adapters.adapters())):
            with suppress(DeviceError):
                names.append(_open(index).name)
    return names


def open_target(spec: str) -> Target:
    if spec == "baseline":
        return WgpuTarget(BASELINE, "WebGPU with no optional feature")
    if spec in ("", "0"):
        return WgpuTarget(Abilities(), "a typical WebGPU adapter")
    raise DeviceError(f"unknown target 'wgpu:{spec}': there are wgpu and wgpu:baseline")
