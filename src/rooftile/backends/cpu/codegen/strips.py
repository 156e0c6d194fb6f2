"""An outer axis that no update depends on, as `i` in `sums[j] += x[i, j]`, becomes a short loop.

A unit then does the work of a strip of positions on that axis. It combines their updates in
registers, and goes to memory once. Its positions lie as far apart as they can, so that the next
units go on with the same few runs of memory.
"""

from __future__ import annotations

from rooftile.ir.analyses.atomics import Postponement
from rooftile.ir.builder import Builder
from rooftile.ir.nodes import Block, Op, Program
from rooftile.ir.passes.own_sums import sum_in_units
from rooftile.ir.passes.simplify import simplify
from rooftile.ir.rewriting import clone
from rooftile.ir.types import i64

_LENGTH = 8  # each is a run of memory to follow. More may not fit one set of the nearest cache


def in_strips(original: Program) -> Program:
    """The program itself, if it has no such axis."""
    kinds = {op.kind for op in original.body.walk()}
    if "atomic" not in kinds or kinds & {"for", "loop", "print"} or original.index is not i64:
        return original
    analysis = Postponement(original)
    updates = [op for op in analysis.atomics if not analysis.is_total(op)]
    queues = any(buffer.space == "shared" for buffer in original.buffers("atomic"))
    outer = range(original.over_rank - 1 - bool(original.short_axis))  # lanes lie on the others
    free = set(outer) - _axes_in([op.args[0] for op in updates])
    if queues or not (free and updates and all(map(analysis.can_wait, updates))):
        return original
    program, loop = _looping(original, max(free))
    if not sum_in_units(program, never_empty=loop):
        return original
    simplify(program)
    return program


def _axes_in(pending: list[Op]) -> set[int]:
    seen = set[Op]()
    while pending:
        if (op := pending.pop()) not in seen:
            seen.add(op)
            pending += op.args
    return {op.attr for op in seen if op.kind == "position"}


def _looping(original: Program, axis: int) -> tuple[Program, Op]:
    body, program = clone(original).body, original.but(body=Block(), strips={axis: _LENGTH})
    b = Builder(program)
    first, end = b.leaf("position", axis), b.leaf("grid", axis)
    units = b.apply("floordiv", b.apply("add", end, b.index(_LENGTH - 1)), b.index(_LENGTH))
    loop = b.control("for", first, end, b.apply("max", units, b.index(1)))
    with b.inside(loop.blocks[0]):
        for op in body.walk():
            op.args = tuple(
                [loop if (x.kind, x.attr) == ("position", axis) else x for x in op.args]
            )
        for op in body.ops:
            b.append(op)
    return program, loop
