"""The CPU back end: LLVM turns programs into machine code, and native threads run it.

| Module | Job |
|---|---|
| `machine` | the instruction sets that code is generated for |
| `host` | this computer's cores and caches, and whether it is supported |
| `codegen` | a program as LLVM IR |
| `openmp` | the thread count and the cores that OpenMP's variables ask for, and its threads |
| `binding` | LLVM itself |
| `jit` | LLVM IR as an object |
| `linker` | objects as addresses, for as long as they are used |
| `jitlink`, `coff` | its two ways to do that: LLVM's, and ours for Windows |
| `native` | the launch itself and the thread pool, in LLVM IR |
| `executable` | ties a kernel's code and its messages to that launch |
| `lists` | loads the interpreter of launch lists |
| `device` | the device and the target |
"""

from __future__ import annotations

from rooftile.backends.cpu import host
from rooftile.backends.cpu.device import CpuDevice, CpuTarget
from rooftile.backends.cpu.machine import Machine
from rooftile.errors import DeviceError
from rooftile.runtime.device import Device, Target


def open_device(spec: str) -> Device:
    if spec not in ("", "0"):
        raise DeviceError(
            f"there is no device 'cpu:{spec}': use 'cpu', which is this machine's processor. "
            "For another's code, pass its name to a launch's .compile(..., target=)"
        )
    host.require_support()
    return CpuDevice()


def find_devices() -> list[str]:
    return ["cpu"] if host.is_supported() else []


def open_target(spec: str) -> Target:
    if spec in ("", "0"):
        host.require_support()
        return CpuTarget(None)
    return CpuTarget(Machine.named(spec))
