"""NVIDIA's architectures, and the properties that follow from each."""

from __future__ import annotations

import re
from dataclasses import dataclass
from typing import NamedTuple

from rooftile.errors import DeviceError
from rooftile.ir.matrix import offered
from rooftile.runtime.properties import Properties

NOT_RUN = "CUDA is compiled and simulated, but has not been run on hardware"
OLDEST = 75  # that CUDA 13 compiles for
_MOST_LOCAL_BYTES = 256 << 10
_LOCAL_SHARE = 4  # local arrays may take one part in this many of a card's memory


class Card(NamedTuple):
    cores: int
    l2_bytes: int
    memory_bytes: int
    resident_units: int  # that it can hold at once

    @property
    def local_bytes(self) -> int:
        """The driver reserves a kernel's local memory for every unit that could be resident."""
        share = self.memory_bytes // _LOCAL_SHARE // self.resident_units
        return min(1 << share.bit_length() - 1, _MOST_LOCAL_BYTES)


# By compute capability: KiB of shared memory that a cube may opt in to, KiB of L1 cache, and the
# units that a multiprocessor holds. Then the multiprocessors, MiB of L2 cache and GiB of memory of
# a typical card, which a named target assumes.
_FACTS = {
    75: (64, 96, 1024, 40, 4, 15),
    80: (163, 192, 2048, 108, 40, 39),
    86: (99, 128, 1536, 84, 6, 23),
    87: (163, 192, 1536, 16, 4, 30),
    89: (99, 128, 1536, 128, 72, 23),
    90: (227, 256, 2048, 132, 50, 79),
    100: (227, 256, 2048, 148, 126, 178),
    103: (227, 256, 2048, 148, 126, 268),
    110: (227, 256, 1536, 20, 32, 120),
    120: (99, 128, 1536, 170, 96, 31),
    121: (99, 128, 1536, 48, 24, 119),
}
_UNLISTED = (48, 128, 2048, 64, 32, 16)  # every architecture has 48 KiB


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

    def properties(self, model: str = "", card: Card | None = None) -> Properties:
        """Those of a typical card, unless a real one is given."""
        _, l1, units, cores, l2, memory = _FACTS.get(self.capability, _UNLISTED)
        card = card or Card(cores, l2 << 20, memory << 30, cores * units)
        return Properties(
            model=model or f"NVIDIA {self.name}",
            cores=card.cores,
            plane_dim=32,
            plane_dims=(32,),
            vector_bytes=16,
            vector_registers=63,
            shared_bytes=self.shared_bytes,
            local_bytes=card.local_bytes,
            max_units=1024,
            max_cube_count=(2**31 - 1, 65535, 65535),
            cache_bytes=(l1 << 10, card.l2_bytes),
            **offered(self.capability, self.specific),
        )
