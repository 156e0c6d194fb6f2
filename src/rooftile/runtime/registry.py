"""Finds devices and targets by name, and loads a back end only when it is first asked for."""

from __future__ import annotations

import copyreg
import importlib
from types import ModuleType

import numpy as np

from rooftile.errors import DeviceError
from rooftile.ir.nodes import Program
from rooftile.ir.types import DType
from rooftile.runtime import forking
from rooftile.runtime.device import Device, DeviceView, Executable, Operand, Target
from rooftile.runtime.settings import current

BACKENDS = ("cpu", "cuda", "sim", "wgpu")

_opened: dict[str, Device] = {}
_lock = forking.lock()


def _backend(name: object) -> tuple[ModuleType, str]:
    backend, _, spec = name.partition(":") if isinstance(name, str) else ("", "", "")
    if backend not in BACKENDS:
        raise DeviceError(f"unknown device {name!r}: a name starts with {', '.join(BACKENDS)}")
    return importlib.import_module(f"rooftile.backends.{backend}"), spec


def device(name: str | Device | None = None) -> Device:
    """The device of this name. With none, the one that the `device` setting names."""
    name = current.device if name is None else name
    if isinstance(name, str) and (known := _opened.get(name)):
        return known
    if isinstance(name, Device):  # an abstract class, and so slow to ask about
        return name
    backend, spec = _backend(name)
    with _lock:
        if name not in _opened:
            opened: Device = backend.open_device(spec)
            copyreg.pickle(type(opened), lambda held: (device, (held.name,)))
            _opened[name] = _opened.setdefault(opened.name, opened)  # `cuda` is `cuda:0`
        return _opened[name]


def devices() -> list[Device]:
    """Every device that this machine can run kernels on, simulators included."""
    return [device(name) for backend in BACKENDS for name in _backend(backend)[0].find_devices()]


def synchronize() -> None:
    """Wait for every launch on every device, and raise the first fault among them."""
    for opened in set(_opened.copy().values()):
        opened.synchronize()


def host_device() -> Device:
    """Where host arrays run: the CPU, unless the `device` setting names a simulator."""
    name = current.device
    return device(name if name[:4] in ("sim", "sim:") else "cpu")


class _IdleDevice(Device):
    simulated = True

    def __init__(self, name: str, hardware: Target) -> None:
        self.name, self._target = name, hardware
        self.on_host = hardware.properties.serial_units

    @property
    def _identity(self) -> str:
        return self.name

    def _load(self, program: Program) -> Executable:
        return lambda *_: None

    def _allocate(self, shape: tuple[int, ...], dtype: DType) -> Operand:
        """For a GPU, as aligned as its own arrays are, since its code depends on that."""
        like = np.empty(shape, dtype.dtype)
        return like if self.on_host else DeviceView(self, like, 0, shape, like.strides, like.dtype)


def idle_device(target_name: str) -> Device:
    """One with a target's properties, whose launches do nothing. Host arrays may be on it."""
    name = f"sim:{target_name}, only to compile for"
    return _opened.setdefault(name, _IdleDevice(name, target(target_name)))


def target(name: str) -> Target:
    backend, spec = _backend(name)
    found: Target = backend.open_target(spec)
    return found
