"""On a GPU, has a cube make one atomic for an element that all units update, as in `total[0] += v`.

Each unit keeps its own part in a slot. When all have ended, the parts meet in shared memory. That
needs no plane operations, which a WebGPU adapter may lack.
"""

from __future__ import annotations

import math
from collections.abc import Hashable

from rooftile.ir.analyses.atomics import Postponement, form_of
from rooftile.ir.builder import Builder
from rooftile.ir.nodes import Block, Buffer, Op, Program, Slot
from rooftile.ir.passes.over import flatten_over
from rooftile.ir.passes.own_sums import UnitPart
from rooftile.ir.rewriting import rewrite
from rooftile.ir.types import DType, bf16, f16, f32

_SHARED_BYTES = 15 << 10  # every GPU has this much. Totals that do not fit stay as they are


class _CubeTotal(UnitPart):
    def __init__(self, atomic: Op, dtype: DType, units: int) -> None:
        super().__init__(atomic, Slot(dtype.scalar))
        self.parts = Buffer(atomic.attr[0].name, "shared", dtype, (units,))


def flatten_with_totals(program: Program, units: int) -> None:
    """As `flatten_over`, with one atomic in each cube for each total."""
    kept = find_totals(program, units)
    flatten_over(program, units)
    if not kept:
        return

    def keep_part(b: Builder, op: Op) -> Op | None:
        if (total := kept.get(op)) is None:
            return op
        total.take(b, op.args[1])
        return None

    rewrite(program, keep_part)
    totals = list(dict.fromkeys(kept.values()))
    body, program.body = program.body, Block()
    b, hidden = Builder(program), set(body.walk())
    unit = b.apply(
        "add", b.apply("mul", b.leaf("plane"), b.index(program.plane_dim)), b.leaf("lane")
    )
    for total in totals:
        b.set(total.slot, total.nothing(b))
        b.store(total.parts, unit, total.nothing(b))  # a unit that fails a check stores no more
    for op in body.ops:
        b.append(op)
    for total in totals:
        b.store(total.parts, unit, b.get(total.slot))
    b.effect("sync_cube")
    columns = math.isqrt(units)
    assert columns * columns == units
    with b.inside(b.control("if", b.apply("lt", unit, b.index(columns))).blocks[0]):
        column = [b.apply("add", unit, b.index(row)) for row in range(0, units, columns)]
        for total in totals:
            b.store(total.parts, unit, _combined(b, total, column))
    b.effect("sync_cube")
    with b.inside(b.control("if", b.apply("eq", unit, b.index(0))).blocks[0]):
        for total in totals:
            value = _combined(b, total, [*map(b.index, range(columns))])
            with total.if_changes(b, value):
                total.hand_in(b, value, hidden)


def _part_type(atomic: Op) -> DType:
    given = atomic.args[1].dtype
    return f32 if given in (f16, bf16) else given


def find_totals(program: Program, units: int) -> dict[Op, _CubeTotal]:
    if not any(op.kind == "atomic" for op in program.body.walk()):
        return {}
    analysis, room = Postponement(program), _SHARED_BYTES
    totals: dict[Hashable, _CubeTotal] = {}
    kept: dict[Op, _CubeTotal] = {}
    for op in filter(analysis.is_total, analysis.atomics):
        dtype = _part_type(op)
        key, size = (op.attr, dtype, form_of(op.args[0])), units * max(4, dtype.itemsize)
        if key not in totals and size <= room and not dtype.is_narrow_float:
            totals[key], room = _CubeTotal(op, dtype, units), room - size
        if key in totals:
            kept[op] = totals[key]
    return kept


def _combined(b: Builder, total: _CubeTotal, places: list[Op]) -> Op:
    """In pairs, which rounds least."""
    values = [b.load(total.parts, place) for place in places]
    while len(values) > 1:
        values = [*values[2:], b.apply(total.how, *values[:2])]
    return values[0]
