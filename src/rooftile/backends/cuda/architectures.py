"""NVIDIA's architectures, and the properties that follow from each."""

from __future__ import annotations

import re
from dataclasses import dataclass

from rooftile.errors import DeviceError
from rooftile.ir.matrix import offered
from rooftile.runtime.properties import Properties

NOT_RUN = "CUDA is compiled and simulated, but has not been run on hardware"
OLDEST = 75  # that CUDA 13 compiles for

# By compute capability: KiB of shared memory that a cube may opt in to, KiB of L1 cache, and then
# the multiprocessors and MiB of L2 cache of a typical card, which a named target assumes.
_FACTS = {
    75: (64, 96, 40, 4),
    80: (163, 192, 108, 40),
    86: (99, 128, 84, 6),
    87: (163, 192, 16, 4),
    89: (99, 128, 128, 72),
    90: (227, 256, 132, 50),
    100: (227, 256, 148, 126),
    103: (227, 256, 148, 126),
    110: (227, 256, 20, 32),
    120: (99, 128, 170, 96),
    121: (99, 128, 48, 24),
}
_UNLISTED = (48, 128, 64, 32)  # every architecture has 48 KiB


@dataclass(frozen=True)
class Architecture:
    capability: int  # 90 for 9.0
    specific: bool  # whether its code may use what only this very capability has, as in sm_90a
    shared_bytes: int

    @property
    def name(self) -> str:
        return f"sm_{self.capability}{'a' * self.specific}"

    @staticmethod
    def named(name: str) -> Architecture:
        match = re.fullmatch(r"sm_([0-9]{2,3})(a?)", name)
        if not match or int(match[1]) < OLDEST:
            raise DeviceError(
                f"unknown target 'cuda:{name}': name an architecture from sm_{OLDEST} on, such as "
                "cuda:sm_80, cuda:sm_90a or cuda:sm_120"
            )
        capability = int(match[1])
        return Architecture(capability, bool(match[2]), _FACTS.get(capability, _UNLISTED)[0] << 10)

    def properties(self, model: str = "", cores: int = 0, l2_bytes: int = 0) -> Properties:
        """Those of a typical card, unless a real one's are given."""
        _, l1, typical_cores, l2 = _FACTS.get(self.capability, _UNLISTED)
        return Properties(
            model=model or f"NVIDIA {self.name}",
            cores=cores or typical_cores,
            plane_dim=32,
            plane_dims=(32,),
            vector_bytes=16,
            vector_registers=63,
            shared_bytes=self.shared_bytes,
            local_bytes=511 << 10,  # the compiler needs a little of the 512 KiB
            max_units=1024,
            max_cube_count=(2**31 - 1, 65535, 65535),
            cache_bytes=(l1 << 10, l2_bytes or l2 << 20),
            **offered(self.capability, self.specific),
        )
