"""On a GPU, has a cube make one atomic for an element that all units update, as in `total[0] += v`.

Each unit keeps its own part in a slot. When all have ended, the parts meet in shared memory. That
needs no plane operations, which a WebGPU adapter may lack.
"""

from __future__ import annotations

import math
from collections.abc import Hashable

from rooftile.ir.analyses.atomics import Postponement, form_of, identity
from rooftile.ir.builder import Builder
from rooftile.ir.nodes import Block, Buffer, Op, Program, Slot
from rooftile.ir.passes.over import flatten_over
from rooftile.ir.passes.own_sums import UnitPart
from rooftile.ir.rewriting import rewrite
from rooftile.ir.types import DType, bf16, f16, f32

_SHARED_BYTES = 15 << 10  # every GPU has this much. Totals that do not fit stay as they are


class _Parts:
    """A number in each unit, and the shared array in which those meet."""

    def __init__(self, name: str, dtype: DType, how: str, units: int) -> None:
        self.how, self.slot = how, Slot(dtype.scalar)
        self.shared = Buffer(name, "shared", dtype, (units,))

    def combined(self, b: Builder, places: list[Op]) -> Op:
        """In pairs, which rounds least."""
        values = [b.load(self.shared, place) for place in places]
        while len(values) > 1:
            values = [*values[2:], b.apply(self.how, *values[:2])]
        return values[0]


class _CubeTotal(UnitPart):
    def __init__(self, atomic: Op, dtype: DType, units: int) -> None:
        name, offset = atomic.attr[0].name, atomic.args[0]
        self.values = _Parts(name, dtype, atomic.attr[1], units)
        super().__init__(atomic, self.values.slot)
        # An index that was loaded again might differ from the one that passed its check.
        self.offsets = _Parts(name, offset.dtype, "max", units) if _is_loaded(offset) else None
        self.parts = [self.values, *filter(None, [self.offsets])]


def _is_loaded(offset: Op) -> bool:
    pending, seen = [offset], {offset}
    while pending:
        pending += (new := {*pending.pop().args} - seen)
        seen |= new
    return any(op.kind == "load" for op in seen)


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
        if total.offsets:
            b.set(total.offsets.slot, op.args[0])
        return None

    rewrite(program, keep_part)
    totals = list(dict.fromkeys(kept.values()))
    every = [parts for total in totals for parts in total.parts]
    body, program.body = program.body, Block()
    b, hidden = Builder(program), set(body.walk())
    unit = b.apply(
        "add", b.apply("mul", b.leaf("plane"), b.index(program.plane_dim)), b.leaf("lane")
    )
    for parts in every:
        nothing = b.const(identity(parts.how, parts.shared.dtype), parts.slot.type)
        b.set(parts.slot, nothing)
        b.store(parts.shared, unit, nothing)  # a unit that fails a check stores no more
    for op in body.ops:
        b.append(op)
    for parts in every:
        b.store(parts.shared, unit, b.get(parts.slot))
    b.effect("sync_cube")
    columns = math.isqrt(units)
    assert columns * columns == units
    with b.inside(b.control("if", b.apply("lt", unit, b.index(columns))).blocks[0]):
        column = [b.apply("add", unit, b.index(row)) for row in range(0, units, columns)]
        for parts in every:
            b.store(parts.shared, unit, parts.combined(b, column))
    b.effect("sync_cube")
    with b.inside(b.control("if", b.apply("eq", unit, b.index(0))).blocks[0]):
        row = [*map(b.index, range(columns))]
        for total in totals:
            value = total.values.combined(b, row)
            with total.if_changes(b, value):
                offset = (
                    total.offsets.combined(b, row) if total.offsets else total.offset(b, hidden)
                )
                total.hand_in(b, offset, value)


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
        key = op.attr, dtype, form_of(op.args[0])
        if key not in totals and not dtype.is_narrow_float:
            total = _CubeTotal(op, dtype, units)
            size = units * sum(max(4, parts.shared.dtype.itemsize) for parts in total.parts)
            if size <= room:
                totals[key], room = total, room - size
        if key in totals:
            kept[op] = totals[key]
    return kept
