"""The copies of its body that a launch under `over` gets, and how many lanes each has."""

from __future__ import annotations

from dataclasses import replace
from typing import Literal, NamedTuple

from rooftile.backends.cpu.codegen.costs import Costs, is_uneven
from rooftile.backends.cpu.codegen.facts import Facts, Irregular
from rooftile.backends.cpu.codegen.hoisting import hoist_loads
from rooftile.backends.cpu.codegen.interior import Interior, find_interior, leaves_outward
from rooftile.backends.cpu.codegen.merging import Merger, fold_short_axis
from rooftile.backends.cpu.codegen.own_loops import check_ends_first, vector_loops
from rooftile.backends.cpu.codegen.patterns import find_patterns
from rooftile.backends.cpu.codegen.strips import in_strips
from rooftile.backends.cpu.machine import Machine
from rooftile.ir.analyses.polynomials import Polynomials
from rooftile.ir.nodes import Op, Program
from rooftile.ir.passes.dead_code import remove_dead_code
from rooftile.ir.passes.own_sums import sum_in_units
from rooftile.ir.passes.pipeline import lower_ints
from rooftile.ir.passes.repeats import drop_repeats
from rooftile.ir.passes.simplify import simplify
from rooftile.ir.passes.stores import join_stores
from rooftile.ir.passes.unroll import unroll_loops
from rooftile.ir.passes.widths import narrow_ints
from rooftile.ir.rewriting import clone
from rooftile.ir.types import i64

# In ops.
_MAX_COPIED = 400
_MAX_UNROLLED = 300
_MAX_FINISHED_ALONE = 150

_MAX_TOTALS_UNROLLED = 16
_ROW_CYCLES = 2  # to start on a row
_MAX_BORDER_UNITS = 4  # that an edge mostly has to run at once, where planes may overlap


class Forced(NamedTuple):
    """Choices that are otherwise made by their costs. Tests make each in turn."""

    one_at_a_time: bool | None = None
    scalar_edges: bool | None = None
    short_axis: Literal["folded", "narrow"] | None = None
    fewest_lanes: int | None = None


FORCED = Forced()


class FastCopy(NamedTuple):
    facts: Facts
    interior: Interior


class Merged(NamedTuple):
    """For planes that span rows."""

    copy: FastCopy  # which may be the one for single rows
    density: list[Op]


class BodyPlan(NamedTuple):
    edge: Facts  # it assumes nothing, and runs any number of units
    rows: FastCopy | None = None  # for whole planes within a row
    merged: Merged | None = None
    repeatable: bool = False  # whether a unit may run twice, if outputs lie apart from inputs

    @property
    def main(self) -> Facts:
        fast = self.merged.copy if self.merged else self.rows
        return fast.facts if fast else self.edge


def plan_body(program: Program, lanes: int, machine: Machine, lanes_fixed: bool) -> BodyPlan:
    """`program` is lowered, but for its ints. It becomes the edge."""
    if sum(1 for _ in program.body.walk()) > _MAX_COPIED:
        folds = program.short_axis and not lanes_fixed
        return BodyPlan(_edge(fold_short_axis(program) if folds else program, lanes))
    _unroll_updates(program)
    program = in_strips(program)
    planner = _Planner(program, lanes, machine, lanes_fixed)
    if program.short_axis and not lanes_fixed:
        return planner.for_short_axis()
    return planner.around(planner.rows())


def _edge(program: Program, lanes: int) -> Facts:
    lower_ints(program)
    remove_dead_code(program)
    return general_copy(program, lanes)


def general_copy(program: Program, lanes: int) -> Facts:
    """Of a lowered program, which must assume nothing."""
    if lanes > 1:
        hoist_loads(program, lanes)
    facts = Facts(program, lanes)
    find_patterns(facts, None)
    return facts


def _unroll_updates(program: Program) -> None:
    while unroll_loops(program, _MAX_UNROLLED, _updates_few):
        simplify(program)
        drop_repeats(program)


def _updates_few(loop: Op, trips: int) -> bool:
    """Its updates can then be rows, or totals where the counter alone picks the element."""
    offsets = [op.args[0] for op in loop.blocks[0].walk() if op.kind == "atomic"]
    atoms = (atom for offset in offsets for atom in Polynomials().of(offset).atoms)
    shared = all(atom is loop or atom.kind in ("stride", "arg") for atom in atoms)
    return bool(offsets) and trips <= (_MAX_TOTALS_UNROLLED if shared else 4)


def _decide(forced: bool | None, cheaper: bool) -> bool:
    return cheaper if forced is None else forced


class _Planner:
    def __init__(self, program: Program, lanes: int, machine: Machine, lanes_fixed: bool) -> None:
        self.program, self.lanes, self.machine = program, lanes, machine
        kinds = {op.kind for op in program.body.walk()}
        queues = any(buffer.space == "shared" for buffer in program.buffers("atomic"))
        self.in_order = "print" in kinds or queues
        self.lanes_fixed = lanes_fixed or self.in_order
        self.along = program.over_rank - 1
        writes = {buffer for buffer in program.buffers("store") if buffer.space == "global"}
        reads_back = not writes.isdisjoint(program.buffers("load"))
        once = reads_back or bool(kinds & {"atomic", "print"})
        self.repeatable = (self.along > 0 or bool(kinds & {"for", "loop"})) and not once

    def around(self, rows: FastCopy) -> BodyPlan:
        merged = None if rows.interior.bordered else self._merged(rows)
        return BodyPlan(self._edge(rows), rows, merged, self.repeatable)

    def for_short_axis(self) -> BodyPlan:
        length, forced = self.program.short_axis, FORCED.short_axis
        if forced is None and not self.in_order:
            interior = self._interior(self.along - 1)
            if Merger(interior.program).can_merge():
                if merged := self._merged(self._side_by_side(interior)):
                    return BodyPlan(_edge(self.program, 1), None, merged, self.repeatable)
        program = fold_short_axis(self.program)
        if summed := sum_in_units(program):  # which planes along a row would have to do sideways
            simplify(program)
        _unroll_updates(program)
        folded = _Planner(program, self.lanes, self.machine, False)
        rows = folded.rows()
        if length >= 4 and forced != "folded" and not self.in_order and (forced or not summed):
            lanes = min(1 << length.bit_length() - 1, self.lanes)
            narrow = _Planner(self.program, lanes, self.machine, True)
            own = narrow.rows()
            planes, rest = divmod(length, lanes)
            left = bool(rest) * lanes if self.repeatable else rest * lanes / 2
            cost = narrow._per_unit(own.facts) * (planes * lanes + left) + _ROW_CYCLES
            # A row that fills a register also gains where the axis before it is short too.
            fills = lanes >= self.machine.vector_bytes // 4 and _moves_whole_vectors(own.facts)
            cheaper = fills or cost < folded._per_unit(rows.facts)
            if forced == "narrow" or (cheaper and not own.interior.bordered):
                return BodyPlan(_edge(self.program, 1), own, None, self.repeatable)
        return folded.around(rows)

    def rows(self) -> FastCopy:
        interior = self._interior(self.along)
        if self.lanes == 1:
            return self._one_at_a_time(interior)
        spare = replace(interior, program=clone(interior.program), separations={})
        planes = self._side_by_side(interior)
        doubtful = not _moves_whole_vectors(planes.facts)
        if self.lanes_fixed or not _decide(FORCED.one_at_a_time, doubtful):
            return self._with_stragglers(planes)
        units = self._one_at_a_time(spare)
        cheaper = self._per_unit(units.facts) < self._per_unit(planes.facts)
        return units if _decide(FORCED.one_at_a_time, cheaper) else self._with_stragglers(planes)

    def _merged(self, copy: FastCopy) -> Merged | None:
        if (
            self.in_order
            or not self.along
            or copy.facts.lanes == 1
            or self.program.index is not i64
        ):
            return None
        merger = Merger(copy.facts.program)
        return Merged(copy, merger.density(copy.interior)) if merger.can_merge() else None

    def _edge(self, rows: FastCopy) -> Facts:
        if rows.facts.lanes == 1 or self.lanes_fixed:
            return _edge(self.program, rows.facts.lanes)
        facts, interior = rows.facts, rows.interior
        if interior.bordered:  # its clamps and wraps then make gathers
            facts = Facts(self.program, self.lanes)
            facts.runs = set()
        units = _MAX_BORDER_UNITS if self.repeatable else self.lanes // 2
        alone = Costs(facts, self.machine, alone=True).of(facts.program.body)
        plane = Costs(facts, self.machine).of(facts.program.body, masked=True)
        # A mask keeps runs of elements whole, so one axis with no border may as well have it.
        accesses = _accesses_of(facts)
        runs_only = all(facts.way(op) in ("scalar", "vector") for op in accesses)
        often = self.along > 0 or interior.bordered or not runs_only
        scatters = any(op.kind == "atomic" and facts.way(op) == "scatter" for op in accesses)
        brief = facts.summaries[facts.program.body].kinds.isdisjoint(["for", "loop", "atomic"])
        one_tail = not self.along and (scatters or brief)
        seldom = (self.repeatable or one_tail) and not interior.bordered  # and it compiles sooner
        scalar = seldom or (interior.thin and often and units * alone <= plane)
        scalar = _decide(FORCED.scalar_edges, self._avoids_short_periods(rows) or scalar)
        return _edge(self.program, 1 if scalar else self.lanes)

    def _avoids_short_periods(self, rows: FastCopy) -> bool:
        """`x[i // n]` is a gather for a small n. If that loses, leave such launches to the edge."""
        interior, b = rows.interior, rows.interior.b
        if not interior.periods:
            return False
        facts = Facts(rows.facts.program, rows.facts.lanes)
        facts.runs = set()
        if 1.5 * self._per_unit(facts) < Costs(facts, self.machine, alone=True).of(
            facts.program.body
        ):
            return False
        least = b.index(facts.lanes)
        interior.needs |= {b.apply("le", least, period): None for period in interior.periods}
        return True

    def _per_unit(self, facts: Facts) -> float:
        return (Costs(facts, self.machine).of(facts.program.body) + 0.5) / facts.lanes

    def _interior(self, axis: int) -> Interior:
        interior = find_interior(self.program, axis, self._gains_from_unrolling)
        drop_repeats(interior.program)
        if join_stores(interior.program):
            simplify(interior.program)
        return interior

    def _gains_from_unrolling(self, loop: Op, trips: int) -> bool:
        """A sum of bytes then has a range, and a short row's columns are constants."""
        polynomials = Polynomials()
        position = polynomials.atom(Op("position", self.program.index.scalar, attr=self.along))
        rows = False
        for op in filter(_accesses, loop.blocks[0].walk()):
            offset = polynomials.of(op.args[0])
            if offset.factor(loop).constant == 1 and offset.factor(position).constant != 1:
                rows |= trips <= 4 and any(
                    x is position or x.block for x in offset.atoms if x is not loop
                )
            if trips <= 9 and op.dtype.is_int and op.dtype.bits <= 16:
                return True
        return rows

    def _lowered(self, interior: Interior) -> int:
        """Lowers the program for planes, and gives their lanes."""
        program = interior.program
        hoist_loads(program, self.lanes, interior.separations)
        narrows = any(op.kind == "cast" and op.args[0].dtype.is_int for op in program.body.walk())
        if narrows:
            strides = Facts(program, self.lanes).strides
            narrow_ints(program, lambda op: strides.get(op) is Irregular.VARYING)
        lower_ints(program)
        remove_dead_code(program)
        small = any(op.kind == "load" and op.dtype.bits <= 16 for op in program.body.walk())
        if small and not self.lanes_fixed and _has_small_lanes(Facts(program, self.lanes)):
            return self.machine.vector_bytes
        return self.lanes

    def _side_by_side(self, interior: Interior) -> FastCopy:
        lanes = self._lowered(interior)
        facts = Facts(interior.program, lanes)
        find_patterns(facts, interior.separations, by_columns=self.along > 0)
        return FastCopy(facts, interior)

    def _one_at_a_time(self, interior: Interior) -> FastCopy:
        program = interior.program
        hoist_loads(program, 1, interior.separations)
        lower_ints(program)
        check_ends_first(program)
        remove_dead_code(program)
        facts = Facts(program, 1)
        facts.vector_loops = vector_loops(program)
        return FastCopy(facts, interior)

    def _with_stragglers(self, copy: FastCopy) -> FastCopy:
        facts = copy.facts
        for loop in facts.program.body.walk():
            if loop.kind in ("for", "loop") and _can_finish_alone(facts, loop):
                plane = Costs(facts, self.machine).of_pass(loop, masked=True)
                fewest = int(plane / Costs(facts, self.machine, alone=True).of_pass(loop))
                if (fewest := FORCED.fewest_lanes or fewest) > 2:
                    facts.fewest_lanes[loop] = fewest
        if facts.fewest_lanes:
            facts.alone = Facts(facts.program, 1)
        return copy


def _accesses(op: Op) -> bool:
    return op.kind in ("load", "store")


def _accesses_of(facts: Facts) -> list[Op]:
    return [op for op in facts.program.body.walk() if _accesses(op) or op.kind == "atomic"]


def _moves_whole_vectors(facts: Facts) -> bool:
    return all(facts.way(op) in ("scalar", "vector", "shuffled") for op in _accesses_of(facts))


def _has_small_lanes(facts: Facts) -> bool:
    """Whether no lane holds over 16 bits, and none is ever off."""
    for op in facts.program.body.walk():
        if op.blocks and any(map(facts.varies, op.args)):
            return False
        if _accesses(op) and op.attr.space != "global":
            return False
        if facts.strides.get(op) is Irregular.VARYING and op.dtype.bits > 16:
            return False
    return True


def _can_finish_alone(facts: Facts, loop: Op) -> bool:
    body = loop.blocks[0]
    summary = facts.summaries[body]
    if summary.size > _MAX_FINISHED_ALONE or "print" in summary.kinds:
        return False
    if any(op.kind == "atomic" and op.attr[0].space == "shared" for op in body.walk()):
        return False  # a queue takes whole planes
    ragged = is_uneven(facts, loop) if loop.kind == "loop" else any(map(facts.varies, loop.args))
    return ragged and set(leaves_outward(loop)) <= set(facts.escapes(loop))
