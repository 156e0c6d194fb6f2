"""An NVIDIA architecture as something to generate code for."""

from __future__ import annotations

from rooftile.backends.cuda import toolkit
from rooftile.backends.cuda.architectures import Architecture
from rooftile.backends.cuda.emitter import emit
from rooftile.ir.nodes import Program
from rooftile.runtime.device import Listing, Target
from rooftile.runtime.properties import Properties


class CudaTarget(Target):
    def __init__(self, architecture: Architecture, properties: Properties) -> None:
        self.architecture = architecture
        self.properties = properties

    def listing(self, program: Program) -> Listing:
        source = emit(program, self.architecture).source
        return Listing(source, toolkit.assembly(source, self.architecture))
