"""What generated code may assume of an adapter."""

from __future__ import annotations

from dataclasses import dataclass

from rooftile.ir.types import DTYPES, DType, f64
from rooftile.runtime.properties import Properties

# Kept back from a cube's shared memory, for the flag that stops the cube after a fault.
RESERVED_SHARED_BYTES = 16
LOCAL_BYTES = 8 << 10  # all that WGSL promises a shader, and no adapter tells of more
_PLANE_DIM_WITHOUT_SUBGROUPS = 32


@dataclass(frozen=True)
class Abilities:
    """The defaults are those of a typical desktop GPU."""

    int64: bool = True
    float64: bool = True
    half_storage: bool = True  # `array<f16>`
    half_casts: bool = False  # whether its own casts to and from f16 give IEEE results
    int64_atomics: bool = True
    float_atomics: bool = False
    subgroup_size: int = 32  # 0: it has no subgroups
    subgroup_barrier: bool = True
    # Lavapipe runs a plane as the lanes of one thread, and takes its barrier for the cube's: once
    # another plane has ended, the units that wait there never go on.
    planes_in_one_thread: bool = False
    shared_bytes: int = 32 << 10
    max_units: int = 1024
    max_dispatch: int = 65535  # cubes along one axis of one dispatch
    max_bindings: int = 16
    max_array_bytes: int = 1 << 30

    def has(self, dtype: DType) -> bool:
        if dtype.bits < 64:
            return True
        return self.int64 and (self.float64 or dtype is not f64)  # f64 math works on u64 bits

    def max_extent(self, dtype: DType) -> int:
        return self.max_array_bytes // dtype.itemsize

    def properties(self, model: str, cores: int) -> Properties:
        plane_dim = self.subgroup_size or _PLANE_DIM_WITHOUT_SUBGROUPS
        return Properties(
            model=model,
            cores=cores,
            plane_dim=plane_dim,
            plane_dims=(plane_dim,),
            vector_bytes=16,
            vector_registers=32,
            shared_bytes=self.shared_bytes - RESERVED_SHARED_BYTES,
            local_bytes=LOCAL_BYTES,
            max_units=self.max_units,
            max_cube_count=(2**31 - 1, 2**31 - 1, 2**31 - 1),
            dtypes=frozenset(filter(self.has, DTYPES)),
            features=frozenset({"plane_ops"} if self.subgroup_size else ()),
            max_array_bytes=self.max_array_bytes,
        )


# What the WebGPU standard promises of every adapter.
BASELINE = Abilities(
    int64=False,
    float64=False,
    half_storage=False,
    int64_atomics=False,
    subgroup_size=0,
    subgroup_barrier=False,
    shared_bytes=16 << 10,
    max_units=256,
    max_bindings=8,
    max_array_bytes=128 << 20,
)
