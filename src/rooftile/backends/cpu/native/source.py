"""The whole of the native code, as LLVM IR. It is imported only when the store lacks its object."""

from __future__ import annotations

from string import Template

from rooftile.backends.cpu import host
from rooftile.backends.cpu.machine import Machine
from rooftile.backends.cpu.native import (
    batches,
    call,
    dealing,
    guests,
    layouts,
    notation,
    pool,
    scratch,
    stints,
    system,
    workspace,
)


def text(machine: Machine) -> str:
    constants = {
        **dealing.CONSTANTS,
        **guests.CONSTANTS,
        **pool.CONSTANTS,
        **scratch.CONSTANTS,
        **stints.CONSTANTS,
        **system.constants(machine),
        **{name: getattr(layouts, name) for name in ("BOOL", "INT", "F32", "F64", "NARROW_FLOAT")},
        "AFFINITY_BYTES": layouts.AFFINITY_BYTES,
        "JOB_BYTES": layouts.JOB["size"],
        "STINT_BYTES": layouts.STINT["size"],
        "SCRATCH_BYTES": layouts.SCRATCH["size"],
        "WORKSPACE_ARRAYS": layouts.WORKSPACE["arrays"],
        "SEAT_BYTES": layouts.SEAT["size"],
        "OPENMP_BYTES": layouts.OPENMP["size"],
        "HISTORY_SHIFT": 65 - layouts.HISTORY.bit_length(),
        "MAX_THREADS": host.MAX_THREADS,
    }
    modules = call, batches, dealing, guests, pool, scratch, stints, workspace
    parts = *(module.TEXT for module in modules), system.text(machine)
    return notation.expand(Template("".join(parts)).substitute(constants))
