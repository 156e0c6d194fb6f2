"""The CUDA back end."""

from __future__ import annotations

from rooftile.backends.cuda.architectures import Architecture
from rooftile.errors import DeviceError
from rooftile.runtime.device import Device, Target


def open_device(spec: str) -> Device:
    raise DeviceError("there is no CUDA device")


def find_devices() -> list[str]:
    return []


def open_target(spec: str) -> Target:
    from rooftile.backends.cuda.target import CudaTarget

    architecture = Architecture.named(spec)
    return CudaTarget(architecture, architecture.properties())
