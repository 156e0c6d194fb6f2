"""The CPU back end: LLVM turns programs into machine code, and native threads run it.

| Module | Job |
|---|---|
| `machine` | the instruction sets that code is generated for |
| `host` | this computer's cores and caches |
| `codegen` | a program as LLVM IR |
| `openmp` | the thread count and the cores that OpenMP's variables ask for, and its threads |
| `binding` | LLVM itself |
| `jit` | LLVM IR as an object |
| `linker` | objects as addresses, for as long as they are used |
| `native` | the launch itself and the thread pool, in LLVM IR |
| `executable` | ties a kernel's code and its messages to that launch |
| `lists` | loads the interpreter of launch lists |
| `device` | the device and the target |
"""

from __future__ import annotations

import sys

from rooftile.backends.cpu.device import CpuDevice, CpuTarget
from rooftile.backends.cpu.machine import Machine
from rooftile.errors import DeviceError
from rooftile.runtime.device import Device, Target

_SYSTEMS = ("linux", "darwin")


def open_device(spec: str) -> Device:
    if spec not in ("", "0"):
        raise DeviceError(
            f"there is no device 'cpu:{spec}': use 'cpu', which is this machine's processor. "
            "For another's code, pass its name to a launch's .compile(..., target=)"
        )
    if not find_devices():
        raise DeviceError(
            f"the cpu device needs Linux or macOS, and this is {sys.platform}: on Windows, use WSL"
        )
    return CpuDevice()


def find_devices() -> list[str]:
    return ["cpu"] if sys.platform in _SYSTEMS else []


def open_target(spec: str) -> Target:
    return CpuTarget(None if spec in ("", "0") else Machine.named(spec))
