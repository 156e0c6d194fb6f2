"""WebGPU as a target, which needs neither an adapter nor the extra."""

from __future__ import annotations

from rooftile.backends.wgpu.abilities import Abilities
from rooftile.backends.wgpu.shader import Variant
from rooftile.ir.nodes import Program
from rooftile.runtime.device import Listing, Target

TYPICAL_CORES = 32  # WebGPU does not tell how many multiprocessors a GPU has


class WgpuTarget(Target):
    def __init__(self, abilities: Abilities, model: str, cores: int = TYPICAL_CORES) -> None:
        self.properties = abilities.properties(model, cores)
        self._abilities = abilities

    def listing(self, program: Program) -> Listing:
        from rooftile.backends.wgpu.emitter import emit

        source = emit(program, self._abilities, Variant.usual(program)).source
        return Listing(source, source)  # a driver does not show its machine code
