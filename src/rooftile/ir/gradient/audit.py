"""Finds, before a launch, the elements that one unit would write and another read or write.

What such a launch gives is a matter of the units' order, so it has no gradient.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence

from rooftile.ir.analyses.atomics import ACCESSES, buffer_of
from rooftile.ir.analyses.ownership import Ownership
from rooftile.ir.builder import Builder
from rooftile.ir.gradient.activity import Activity, refuse
from rooftile.ir.gradient.forward import Copier, Units, needed_by
from rooftile.ir.gradient.parameters import Generated, NewParameters
from rooftile.ir.gradient.source import SourceProgram
from rooftile.ir.gradient.stencils import Stencils
from rooftile.ir.messages import Message, Site
from rooftile.ir.nodes import Buffer, Op
from rooftile.ir.types import i32

# How an element is touched. Units may share one that is touched in only one way, but for _WRITES.
_READS, _COMBINES, _FILLS, _WRITES, _SHARED = 1, 2, 4, 8, 16
_RACE = (
    "one unit writes an element of {} that another reads or writes, so the result depends on their "
    "order. Write to another array, or add with +="
)


def _way(access: Op, activity: Activity) -> int:
    if access.kind != "store":
        return _READS if access.kind == "load" else _COMBINES
    return _WRITES if access.args[2] in activity else _FILLS


def is_orderly(buffer: Buffer, activity: Activity, ownership: Ownership) -> bool:
    """Whether it is sure that the units' order does not matter to it."""
    ways: dict[int, list[Op]] = {way: [] for way in (_READS, _COMBINES, _FILLS, _WRITES)}
    for op in (*activity.source.loads[buffer], *activity.source.writes[buffer]):
        ways[_way(op, activity)].append(op)
    pairs = ((x, y) for x in ways for y in ways if x < y or x == y == _WRITES)
    return all(ownership.separates(ways[x], ways[y]) for x, y in pairs)


def refuse_sure_races(
    buffer: Buffer, activity: Activity, stencils: Stencils, grid: Sequence[int]
) -> None:
    """Those among the accesses that every unit makes."""
    source = activity.source
    every = [
        op
        for op in (*source.loads[buffer], *source.writes[buffer])
        if op.block is source.program.body
    ]
    for store in (op for op in every if op.kind == "store"):
        for other in every:
            if _way(other, activity) == _way(store, activity) == _FILLS:
                continue
            if stencils.surely_shared(store, other, grid):
                refuse(source, _RACE.format(buffer.name), other.site)


class _Marker(Copier):
    def __init__(
        self, activity: Activity, units: Units, parameters: NewParameters, marked: Collection[Op]
    ) -> None:
        source, b = activity.source, units.b
        checks = (
            op for op in source.nesting.ops if op.kind == "check" and op not in source.in_hand
        )
        super().__init__(b, needed_by(source, [*checks, *_places(source, marked)]), units.leaf)
        self._activity, self._parameters, self._marked = activity, parameters, marked
        self._unit = b.cast(b.apply("add", units.flat_position(), b.index(1)), i32)

    def op(self, op: Op) -> None:
        if op in self._marked:
            self._mark(op)
        super().op(op)

    def _mark(self, access: Op) -> None:
        b, buffer, at = self.b, buffer_of(access), self.value(access.args[0])

        def update(which: int, how: str, value: Op) -> Op:
            marks = self._parameters.marks(buffer, which)
            return b.effect("atomic", at, value, type=i32.scalar, attr=(marks, how))

        def number(n: int) -> Op:
            return b.const(n, i32)

        last, way = update(0, "exchange", self._unit), _way(access, self._activity)
        alone = b.apply("or", b.apply("eq", last, number(0)), b.apply("eq", last, self._unit))
        own = b.select(alone, number(way), number(way | _SHARED))
        ways = b.apply("or", update(1, "or", own), own)
        fine = b.apply("lt", ways, number(_SHARED))
        if way != _WRITES:
            fine = b.apply("or", fine, b.apply("eq", ways, number(way | _SHARED)))
        name = self._activity.source.program.name
        text = f"kernel {name} has no gradient: {_RACE.format(buffer.name)}"
        b.effect("check", fine, attr=len(b.program.messages))
        b.program.messages.append(Message((text,), access.site or Site(())))


def _places(source: SourceProgram, accesses: Iterable[Op]) -> Iterable[Op]:
    """What it takes to get to each, and to know its element."""
    for op in accesses:
        yield op.args[0]
        yield from source.nesting.around(op)


def audit(activity: Activity, buffers: Collection[Buffer]) -> Generated:
    """A program that fails at such an element of these arrays, and writes no argument."""
    source = activity.source
    parameters = NewParameters(source, apart=True)
    accesses = (op for op in source.nesting.ops if op.kind in ACCESSES and op not in source.in_hand)
    marked = {op for op in accesses if buffer_of(op) in buffers}
    units = Units(Builder(parameters.program))
    _Marker(activity, units, parameters, marked).block(source.program.body)
    return parameters.finish()
