"""Stores that pass the caches by, for an output too large to stay in them.

An ordinary store first reads its cache line from memory. One that fills whole, aligned lines need
not, which saves a third of a copy's traffic.
"""

from __future__ import annotations

from typing import NamedTuple

from rooftile.backends.cpu.codegen import control
from rooftile.backends.cpu.codegen.facts import Facts
from rooftile.backends.cpu.codegen.memory import address
from rooftile.backends.cpu.codegen.plane import Plane
from rooftile.backends.cpu.codegen.text import Code, Reg, constant
from rooftile.backends.cpu.machine import Machine
from rooftile.ir.nodes import Op
from rooftile.ir.ops import OPS, Effect

LEAST_BYTES = 48 << 20
_LEAST_RUN_BYTES = 2048  # so that few lines are shared with the ordinary stores at a run's ends
_CACHE_LINE = 64


class Stream(NamedTuple):
    store: Op
    addressing: list[Op]  # what its offset is computed by

    def is_worth(self, code: Code, units: Reg, run: Reg) -> Reg:
        size = self.store.attr.dtype.itemsize
        large = code.compare("uge", units, LEAST_BYTES // size)
        return code.binary("and", large, code.compare("sge", run, _LEAST_RUN_BYTES // size))

    def head(self, plane: Plane, units: Reg, run: Reg) -> tuple[Reg, Reg]:
        """Whether to stream this run of the launch's units, and how many precede its first line."""
        code, buffer = plane.code, self.store.attr
        size = buffer.dtype.itemsize
        control.emit(plane, self.addressing)
        start = address(plane, buffer, plane.lane_of(plane[self.store.args[0]], 0))
        start = code.convert("ptrtoint", start, "i64")
        gap = code.binary("and", code.binary("sub", constant(0), start), _CACHE_LINE - 1)
        aligned = code.compare("eq", code.binary("urem", gap, size), 0)
        on = code.binary("and", self.is_worth(code, units, run), aligned)
        return on, code.select(on, code.binary("udiv", gap, size), constant(0))


def find(facts: Facts, machine: Machine) -> Stream | None:
    """The one store of a kernel in which each unit writes the element after its neighbour's."""
    program = facts.program
    stores = [op for op in program.body.walk() if op.kind in ("store", "atomic")]
    if not machine.is_x86 or len(stores) != 1 or stores[0].kind != "store":
        return None
    store, buffer = stores[0], stores[0].attr
    offset, size = store.args[0], buffer.dtype.itemsize
    plain = store.block is program.body and len(store.args) == 3 and not store.args[2].type.width
    if not plain or buffer.space != "global" or buffer in program.buffers("load"):
        return None
    whole = facts.lanes * size >= 16 and not facts.summaries[program.body].escapes
    if not whole or facts.strides[offset] != size // buffer.step:
        return None
    needed = {offset}
    for op in reversed(program.body.ops):
        if op in needed:
            if OPS[op.kind].effect is not Effect.PURE or op.kind.endswith("_trunc"):
                return None
            needed.update(op.args)
    return Stream(store, [op for op in program.body.ops if op in needed])
