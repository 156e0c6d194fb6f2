"""What a device can do, as data. Library code asks these, and never a back end's name."""

from __future__ import annotations

from dataclasses import dataclass

from rooftile.ir.types import DTYPES, DType


@dataclass(frozen=True)
class Properties:
    model: str  # the hardware's own name
    cores: int  # CPU cores in use, or a GPU's multiprocessors
    plane_dim: int  # the default
    plane_dims: tuple[int, ...]  # those that `@kernel(plane_dim=)` may ask for
    vector_bytes: int  # the widest vector that one unit loads or computes on at once
    vector_registers: int  # how many such vectors a unit can keep in registers
    shared_bytes: int  # per cube
    local_bytes: int  # per unit
    max_units: int  # per cube
    max_cube_count: tuple[int, int, int]
    cache_bytes: tuple[int, ...] = ()  # data caches, nearest first; the last is shared by all cores
    dtypes: frozenset[DType] = frozenset(DTYPES)
    matrix_instructions: tuple[str, ...] = ()
    features: frozenset[str] = frozenset()
    max_array_bytes: int | None = None  # of one array, where that is less than the device's memory
    fma: bool = True  # whether a fused multiply-add is one instruction

    @property
    def serial_units(self) -> bool:
        """Whether a core runs a cube's planes in turn, so that one unit on vectors can fill it."""
        return 1 in self.plane_dims
