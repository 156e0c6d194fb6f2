"""Asks early for the memory that the next planes of a large launch will touch.

The processor's own prefetchers keep up with runs of elements, but fall behind at short strides.
"""

from __future__ import annotations

from rooftile.backends.cpu.codegen import memory
from rooftile.backends.cpu.codegen.facts import MAX_SHUFFLED, Facts
from rooftile.backends.cpu.codegen.plane import Plane
from rooftile.backends.cpu.codegen.text import Reg
from rooftile.ir.analyses.polynomials import Polynomials
from rooftile.ir.nodes import Buffer, Op

_LEAST_BYTES = 12 << 20  # on fewer, it was seen to cost more than it gains
_AHEAD = 2048  # bytes
_CACHE_LINE = 64
_MAX_ARRAYS = 8


def _leading_accesses(facts: Facts, streamed: Op | None) -> dict[Op, int]:
    """For each array that the launch goes through once, the access that is the most rows on, with
    the bytes from one unit to the next."""
    program, polynomials = facts.program, Polynomials()
    found: dict[Buffer, list[tuple[int, Op, int]]] = {}
    for op in program.body.ops:
        if op.kind not in ("load", "store") or op.attr.space != "global" or op is streamed:
            continue
        offset, stride = polynomials.of(op.args[0]), facts.strides[op.args[0]]
        axes = {atom.attr for atom in offset.atoms if atom.kind == "position"}
        if (
            len(axes) == program.over_rank
            and isinstance(stride, int)
            and 0 < stride <= MAX_SHUFFLED
        ):
            rows_on = sum(c for product, c in offset.terms.items() if product)
            found.setdefault(op.attr, []).append((rows_on, op, stride * op.attr.step))
    leading = [max(accesses, key=lambda access: access[0]) for accesses in found.values()]
    return {op: unit_bytes for _, op, unit_bytes in leading[:_MAX_ARRAYS]}


def fetch_ahead(plane: Plane, streamed: Op | None, units: Reg) -> None:
    """Call when a plane of a launch of `units` has run. A `streamed` store needs no cache line."""
    code, accesses = plane.code, _leading_accesses(plane.facts, streamed)
    if all(unit_bytes == op.attr.step for op, unit_bytes in accesses.items()):
        return

    def fetch() -> None:
        for op, unit_bytes in accesses.items():
            start = memory.address(plane, op.attr, plane.first(op.args[0]))
            for skipped in range(0, unit_bytes * plane.lanes, _CACHE_LINE):
                memory.fetch(code, code.offset(start, _AHEAD + skipped))

    small = code.compare("ult", units, _LEAST_BYTES // sum(accesses.values()))
    code.choose(small, lambda: None, fetch)  # a large launch waits for memory, so it may jump
