"""The CUDA back end: programs become C++, NVRTC builds cubins, and the driver runs them.

| Module | Job |
|---|---|
| `architectures`, `target` | what each generation of GPU has |
| `emitter` | a program as C++: its passes, its table of handlers and the kernel's frame |
| `writer` | what a handler works with |
| `expressions`, `accesses`, `control`, `cooperation`, `reporting`, `primitives` | the handlers |
| `carrying_on` | what follows a failed check, where a unit may not end |
| `widening`, `narrowing` | several elements for each unit under `over`, and 32-bit indices |
| `dialect`, `prelude` | the C++ that kernels call: NVIDIA's own, and the portable part |
| `toolkit` | NVRTC and the disassembler |
| `driver`, `streams`, `pool` | contexts and errors, the order of work, and memory |
| `launch`, `tensor_maps` | loading a kernel, and packing its arguments |
| `batches`, `native`, `graphs` | the same from a launch list, in native code and as CUDA graphs |
| `report_layout`, `reports` | faults and prints, on their way to the host |
| `exchange`, `copies` | other libraries' arrays, and strided copies |
| `device` | the device |
"""

from __future__ import annotations

from functools import cache
from typing import TYPE_CHECKING

from rooftile.backends.cuda.architectures import NOT_RUN, Architecture
from rooftile.errors import DeviceError
from rooftile.runtime.device import Device, Target

if TYPE_CHECKING:
    from rooftile.backends.cuda.driver import Driver

_note = NOT_RUN


@cache
def _driver() -> Driver:
    from rooftile.backends.cuda.driver import Driver

    return Driver()


@cache
def _device(index: int) -> Device:
    from rooftile.backends.cuda.device import CudaDevice

    return CudaDevice(_driver(), index)


def open_device(spec: str) -> Device:
    count = _driver().call("cuDeviceGetCount")
    if (spec or "0") not in map(str, range(count)):
        names = ", ".join(f"cuda:{index}" for index in range(count)) or "no NVIDIA GPU"
        raise DeviceError(f"there is no device 'cuda:{spec}': this machine has {names}")
    return _device(int(spec or 0))


def find_devices() -> list[str]:
    try:
        driver = _driver()
        indices = range(driver.call("cuDeviceGetCount"))
        return [f"cuda:{index}" for index in indices if _opens(index)]
    except DeviceError:
        return []


def _opens(index: int) -> bool:
    try:
        _device(index)
    except DeviceError:  # too old
        return False
    return True


def open_target(spec: str) -> Target:
    """An architecture such as `sm_90a`, or a device's own."""
    from rooftile.backends.cuda.target import CudaTarget

    if spec.isdecimal():
        return open_device(spec)._target
    architecture = Architecture.named(spec)
    return CudaTarget(architecture, architecture.properties())
