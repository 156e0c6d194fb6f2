"""The simulated GPUs."""

from __future__ import annotations

from dataclasses import replace

from rooftile.backends.sim.launch import Simulation
from rooftile.errors import DeviceError
from rooftile.ir.matrix import offered
from rooftile.ir.nodes import Program
from rooftile.ir.passes.serial import without_replacements
from rooftile.ir.printer import to_text
from rooftile.runtime.device import Device, Executable, Listing, Target
from rooftile.runtime.properties import Properties

_PLAIN = Properties(
    model="simulated GPU",
    cores=16,
    plane_dim=32,
    plane_dims=(4, 8, 16, 32, 64),
    vector_bytes=16,
    vector_registers=63,
    shared_bytes=48 << 10,
    local_bytes=512 << 10,
    max_units=1024,
    max_cube_count=(2**31 - 1,) * 3,
    features=frozenset({"plane_ops"}),
)
_H100 = replace(
    _PLAIN,
    model="simulated NVIDIA H100",
    cores=132,
    plane_dims=(32,),
    shared_bytes=227 << 10,
    local_bytes=64 << 10,
    max_cube_count=(2**31 - 1, 65535, 65535),
    cache_bytes=(256 << 10, 50 << 20),
    **offered(90, specific=True),
)
_MODELS = {"sim": _PLAIN, "sim:h100": _H100}


class SimTarget(Target):
    def __init__(self, name: str) -> None:
        if name not in _MODELS:
            raise DeviceError(f"unknown simulator {name!r}: there are {' and '.join(_MODELS)}")
        self.properties = _MODELS[name]

    def listing(self, program: Program) -> Listing:
        text = to_text(program)
        return Listing(text, text)


class SimDevice(Device):
    simulated = True

    def __init__(self, name: str) -> None:
        self.name = name
        self._target = SimTarget(name)

    @property
    def _identity(self) -> str:
        return self.properties.model

    def _load(self, program: Program) -> Executable:
        return Simulation(without_replacements(program))


def _name(spec: str) -> str:
    return f"sim:{spec}" if spec else "sim"


def open_device(spec: str) -> Device:
    return SimDevice(_name(spec))


def open_target(spec: str) -> Target:
    return SimTarget(_name(spec))


def find_devices() -> list[str]:
    return list(_MODELS)
