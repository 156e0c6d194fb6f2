"""The copies of its body that a launch under `over` gets, and how many lanes each has."""

from __future__ import annotations

from dataclasses import dataclass, replace

from rooftile.backends.cpu.codegen.costs import Costs, is_uneven
from rooftile.backends.cpu.codegen.facts import Facts, Irregular
from rooftile.backends.cpu.codegen.hoisting import hoist_loads
from rooftile.backends.cpu.codegen.interior import Interior, find_interior, leaves_outward
from rooftile.backends.cpu.codegen.merging import Merger
from rooftile.backends.cpu.codegen.own_loops import check_ends_first, vector_loops
from rooftile.backends.cpu.codegen.patterns import find_patterns
from rooftile.backends.cpu.machine import Machine
from rooftile.ir.analyses.polynomials import Polynomials
from rooftile.ir.nodes import Op, Program
from rooftile.ir.passes.dead_code import remove_dead_code
from rooftile.ir.passes.integers import lower_integers
from rooftile.ir.passes.simplify import simplify
from rooftile.ir.passes.unroll import unroll_loops
from rooftile.ir.passes.widths import narrow_ints
from rooftile.ir.rewriting import clone
from rooftile.ir.types import i64

# In ops.
_MAX_COPIED = 400
_MAX_UNROLLED = 300
_MAX_FINISHED_ALONE = 150

_MAX_BORDER_UNITS = 4  # that an edge mostly has to run at once, where planes may overlap


@dataclass(frozen=True)
class Forced:
    """Choices that are otherwise made by their costs. Tests make each in turn."""

    one_at_a_time: bool | None = None
    scalar_edges: bool | None = None
    merged: bool | None = None
    fewest_lanes: int | None = None


FORCED = Forced()


@dataclass(frozen=True)
class FastCopy:
    facts: Facts
    interior: Interior


@dataclass(frozen=True)
class Merged:
    """For planes that span rows."""

    copy: FastCopy  # which may be the one for single rows
    density: list[Op]
    corrected: bool  # whether it works out each lane's own row and column


@dataclass(frozen=True)
class BodyPlan:
    edge: Facts  # it assumes nothing, and runs any number of units
    rows: FastCopy | None = None  # for whole planes within a row
    merged: Merged | None = None
    repeatable: bool = False  # whether a unit may run twice, if outputs lie apart from inputs

    @property
    def main(self) -> Facts:
        return self.rows.facts if self.rows else self.edge


def plan_body(program: Program, lanes: int, machine: Machine, lanes_fixed: bool) -> BodyPlan:
    """`program` is lowered, but for its ints. It becomes the edge."""
    ops = list(program.body.walk())
    kinds = {op.kind for op in ops}
    if len(ops) > _MAX_COPIED:
        return BodyPlan(_edge(program, lanes))
    if "atomic" in kinds and unroll_loops(program, _MAX_UNROLLED, _updates_few):
        simplify(program)
    in_order = bool(kinds & {"atomic", "print"})
    planner = _Planner(program, lanes, machine, lanes_fixed or in_order)
    writes = {b for b in program.buffers("store") if b.space == "global"}
    repeatable = (
        program.over_rank > 1 and not in_order and writes.isdisjoint(program.buffers("load"))
    )
    rows = planner.rows()
    merged = None if in_order else planner.merged(rows)
    return BodyPlan(planner.edge(rows, repeatable), rows, merged, repeatable)


def _edge(program: Program, lanes: int) -> Facts:
    lower_integers(program)
    remove_dead_code(program)
    return general_copy(program, lanes)


def general_copy(program: Program, lanes: int) -> Facts:
    """Of a lowered program, which must assume nothing."""
    if lanes > 1:
        hoist_loads(program, lanes)
    facts = Facts(program, lanes)
    find_patterns(facts, None)
    return facts


def _updates_few(loop: Op, trips: int) -> bool:
    return trips <= 4 and any(op.kind == "atomic" for op in loop.blocks[0].walk())


def _decide(forced: bool | None, cheaper: bool) -> bool:
    return cheaper if forced is None else forced


class _Planner:
    def __init__(self, program: Program, lanes: int, machine: Machine, lanes_fixed: bool) -> None:
        self.program, self.lanes, self.machine = program, lanes, machine
        self.lanes_fixed = lanes_fixed
        self.along = program.over_rank - 1

    def rows(self) -> FastCopy:
        interior = self._interior(self.along)
        if self.lanes == 1:
            return self._one_at_a_time(interior)
        spare = replace(interior, program=clone(interior.program), separations={})
        planes = self._side_by_side(interior)
        ways = {planes.facts.way(op) for op in interior.program.body.walk() if _accesses(op)}
        doubtful = not ways <= {"scalar", "vector", "shuffled"}
        if self.lanes_fixed or not _decide(FORCED.one_at_a_time, doubtful):
            return self._with_stragglers(planes)
        units = self._one_at_a_time(spare)
        cheaper = self._per_unit(units.facts) < self._per_unit(planes.facts)
        return units if _decide(FORCED.one_at_a_time, cheaper) else self._with_stragglers(planes)

    def merged(self, rows: FastCopy) -> Merged | None:
        usable = self.along and rows.facts.lanes > 1 and self.program.index is i64
        if not usable or FORCED.merged is False:
            return None
        merger = Merger(rows.facts.program)
        if merger.pitches and not rows.interior.bordered and not merger.uses_positions():
            return Merged(rows, merger.density(rows.interior), False)
        if not FORCED.merged and Merger(self.program).suggests_long_rows():
            return None
        interior = self._interior(self.along - 1)
        merger = Merger(interior.program)
        reads = any(op.kind == "load" for op in merger.pitches)
        if not _decide(FORCED.merged, reads):
            return None
        lanes = self._lowered(interior)
        merger = Merger(interior.program)
        density, corrected = merger.density(interior), merger.uses_positions()
        if corrected:
            merger.correct()
            lanes = self.lanes
        facts = Facts(interior.program, lanes)
        facts.indices, facts.runs = set(), set()  # no corrected position lies on a line
        alone = Costs(rows.facts, self.machine, alone=True).of(rows.facts.program.body) + 1
        if _decide(FORCED.merged, self._per_unit(facts) < alone):
            return Merged(FastCopy(facts, interior), density, corrected)
        return None

    def edge(self, rows: FastCopy, repeatable: bool) -> Facts:
        if rows.facts.lanes == 1 or self.lanes_fixed:
            return _edge(self.program, rows.facts.lanes)
        facts = rows.facts
        if rows.interior.bordered:  # its clamps and wraps then make gathers
            facts = Facts(self.program, self.lanes)
            facts.runs = set()
        units = _MAX_BORDER_UNITS if repeatable else self.lanes // 2
        alone = Costs(facts, self.machine, alone=True).of(facts.program.body)
        plane = Costs(facts, self.machine).of(facts.program.body, masked=True)
        often = rows.interior.thin and (self.along > 0 or rows.interior.bordered)
        scalar = _decide(FORCED.scalar_edges, often and units * alone <= plane)
        return _edge(self.program, 1 if scalar else self.lanes)

    def _per_unit(self, facts: Facts) -> float:
        return (Costs(facts, self.machine).of(facts.program.body) + 0.5) / facts.lanes

    def _interior(self, axis: int) -> Interior:
        interior = find_interior(self.program, axis)
        if unroll_loops(interior.program, _MAX_UNROLLED, self._gains_from_unrolling):
            simplify(interior.program)
        return interior

    def _gains_from_unrolling(self, loop: Op, trips: int) -> bool:
        """A sum of bytes then has a range, and a short row's columns are constants."""
        polynomials = Polynomials()
        position = polynomials.atom(Op("position", self.program.index.scalar, attr=self.along))
        for op in filter(_accesses, loop.blocks[0].walk()):
            offset = polynomials.of(op.args[0])
            spread = offset.factor(position).constant not in (0, 1)
            if trips <= 4 and spread and offset.factor(loop).constant == 1:
                return True
            if trips <= 9 and op.dtype.is_int and op.dtype.bits <= 16:
                return True
        return False

    def _lowered(self, interior: Interior) -> int:
        """Lowers the program for planes, and gives their lanes."""
        program = interior.program
        hoist_loads(program, self.lanes, interior.separations)
        narrows = any(op.kind == "cast" and op.args[0].dtype.is_int for op in program.body.walk())
        if narrows:
            strides = Facts(program, self.lanes).strides
            narrow_ints(program, lambda op: strides.get(op) is Irregular.VARYING)
        lower_integers(program)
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
        lower_integers(program)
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
    if summary.size > _MAX_FINISHED_ALONE or summary.kinds & {"atomic", "print"}:
        return False
    if any(_accesses(op) and op.attr.space != "global" for op in body.walk()):
        return False
    ragged = is_uneven(facts, loop) if loop.kind == "loop" else any(map(facts.varies, loop.args))
    return ragged and set(leaves_outward(loop)) <= set(facts.escapes(loop))
