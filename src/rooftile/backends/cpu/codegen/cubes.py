"""A launch of cubes. A cube's planes take turns to run each phase: the code between barriers.

Control flow around a barrier is the same for the whole cube, so it stands outside the loops over
planes. What a later phase needs is computed again if that is cheap, and kept in scratch if not.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from functools import reduce
from itertools import groupby

from rooftile.backends.cpu.codegen import control
from rooftile.backends.cpu.codegen.facts import Stride
from rooftile.backends.cpu.codegen.frame import MemoryArea, TaskFrame
from rooftile.backends.cpu.codegen.plane import BreakTarget, Cell, Linear, Plane
from rooftile.backends.cpu.codegen.text import Reg, constant, element_of
from rooftile.ir.analyses.uniformity import Agreement, is_unit_pos
from rooftile.ir.nodes import Block, Label, Op, Slot
from rooftile.ir.ops import OPS, Effect
from rooftile.ir.types import Type

_MAX_RECOMPUTED = 10  # ops, for one value


def count_tasks(frame: TaskFrame) -> Reg:
    return reduce(lambda a, b: frame.code.binary("mul", a, b), map(frame.word, range(3)))


def run_tasks(frame: TaskFrame, begin: Reg, end: Reg) -> None:
    code, index = frame.code, element_of(frame.program.index)
    counts = [frame.word(axis) for axis in range(3)]
    addresses = [code.variable(place) for place in code.digits(begin, counts)]
    with code.count(begin, end):
        places = [code.load(address, "i64") for address in addresses]
        _Cube(frame, [code.resize(place, index) for place in places]).emit(frame.program.body)
        carry = constant(True, "i1")  # counting on is cheaper than dividing for each cube
        for address, place, count in zip(addresses, places, counts, strict=True):
            place = code.binary("add", place, code.resize(carry, "i64"))
            carry = code.compare("eq", place, count)
            code.store(code.select(carry, constant(0), place), address)


@dataclass(frozen=True, eq=False)
class _Phase:
    ops: list[Op]

    def walk(self) -> Iterator[Op]:
        for op in self.ops:
            yield op
            for block in op.blocks:
                yield from block.walk()


@dataclass
class _Scope:
    """An open scope that holds a barrier."""

    end: str
    taken: Reg
    gone: MemoryArea | None
    thinned: bool = False  # whether some units, but not all, may have left by now


class _Cube:
    def __init__(self, frame: TaskFrame, place: list[Reg]) -> None:
        self.frame, self.code, self.facts = frame, frame.code, frame.facts
        self.place = place
        self.steps: dict[Block, list[_Phase | Op]] = {}
        self.costs: dict[Op, int] = {}  # of the values that are computed again
        self.homes: dict[Op, _Phase] = {}  # where each of the others is computed
        self.shared_values: set[Op] = set()  # those of them that are used elsewhere
        self.slot_phases: Counter[Slot] = Counter()
        self.partly_left: set[Label] = set()
        self.kept: dict[Op | Slot, MemoryArea] = {}
        self.counters: dict[Op, Linear] = {}
        self.scopes: dict[Label, _Scope] = {}
        self._plan(frame.program.body, repeats=False)

    def _synchronises(self, op: Op) -> bool:
        nested = any("sync_cube" in self.facts.summaries[block].kinds for block in op.blocks)
        return self.frame.phased and (nested or op.kind == "sync_cube")

    def _plan(self, block: Block, repeats: bool) -> None:
        steps = self.steps[block] = []
        for synchronises, ops in groupby(block.ops, self._synchronises):
            if not synchronises:
                steps.append(self._plan_phase(list(ops), repeats))
                continue
            for op in ops:
                steps.append(op)
                self.shared_values.update(op.args)
                self.costs[op] = 0  # the counter of a `for`
                for inner in op.blocks:
                    self._plan(inner, repeats or op.kind in ("for", "loop"))

    def _plan_phase(self, ops: list[Op], repeats: bool) -> _Phase:
        phase = _Phase([])
        for op in ops:
            costs = (self.costs.get(arg, _MAX_RECOMPUTED) for arg in op.args if arg.block)
            cost = 1 + sum(costs)
            if OPS[op.kind].effect is Effect.PURE and cost <= _MAX_RECOMPUTED:
                self.costs[op] = cost
            else:
                phase.ops.append(op)
                self.homes[op] = phase
        slots = set()
        for op in phase.walk():
            self.shared_values.update(
                arg for arg in op.args if self.homes.get(arg, phase) is not phase
            )
            if op.kind in ("get", "set"):
                slots.add(op.attr)
            elif op.kind == "break" and self.facts.uniformity.partial[op] > Agreement.CUBE:
                self.partly_left.add(op.attr)
        self.slot_phases.update(dict.fromkeys(slots, 1 + repeats))
        return phase

    def emit(self, block: Block) -> None:
        for step in self.code.in_spans(self.steps[block]):
            if isinstance(step, Op):
                self._emit_control(step)
            elif step.ops:
                self._emit_phase(step)

    def _emit_control(self, op: Op) -> None:
        code, plane = self.code, self._plane(constant(0))
        for arg in op.args:
            self._fetch(plane, arg)
        args = [plane.first(arg) for arg in op.args]
        match op.kind:
            case "if":
                control.branch(code, args[0], op, self.emit)
            case "for":
                with control.counting(plane, op, *args) as counter:
                    self.counters[op] = Linear(counter)
                    self.emit(op.blocks[0])
            case "loop":
                with control.forever(plane):
                    self.emit(op.blocks[0])
            case "scope":
                gone = None
                if op.attr in self.partly_left:
                    gone = self.frame.reserve(4 * plane.lanes, per_plane=True)
                    code.clear(gone.address, constant(gone.plane_bytes * self.frame.program.planes))
                self.scopes[op.attr] = _Scope(
                    code.label(), code.variable(constant(False, "i1")), gone
                )
                self.emit(op.blocks[0])
                code.enter(self.scopes.pop(op.attr).end)

    def _emit_phase(self, phase: _Phase) -> None:
        code, program, ops = self.code, self.frame.program, list(phase.walk())
        with code.count(constant(0), constant(self._busy_planes(phase))) as index:
            plane, idle, end = self._plane(index), code.label(), code.label()
            plane.rejoins.append(end)
            for label, scope in self.scopes.items():
                gone = plane.own(scope.gone) if scope.gone else None
                plane.exits[label] = BreakTarget(end, gone, scope.taken)
            if program.units % plane.lanes:
                first = code.binary("mul", index, plane.lanes)
                plane.keep_first(code.binary("sub", constant(program.units), first))
            plane.drop([label for label, scope in self.scopes.items() if scope.thinned])
            plane.skip_if_empty(idle)
            if plane.lanes == 1:
                plane.mask = None
            self._emit_plane(plane, phase, ops)
            code.enter(idle)
        breaks = [op for op in ops if op.kind == "break" and op.attr in self.scopes]
        for label, level in dict.fromkeys(
            (op.attr, self.facts.uniformity.partial[op]) for op in breaks
        ):
            scope = self.scopes[label]
            if level is Agreement.CUBE:
                code.require(code.invert(code.load(scope.taken, "i1")), scope.end)
            else:
                scope.thinned = True

    def _emit_plane(self, plane: Plane, phase: _Phase, ops: list[Op]) -> None:
        facts = self.facts
        accesses = [op for op in ops if op.kind in ("get", "set") and self.slot_phases[op.attr] > 1]
        slots = {
            op.attr: self._cell(plane, op.attr, facts.slot_strides[op.attr]) for op in accesses
        }
        for slot, cell in slots.items():
            plane.write(plane.slot(slot), plane.read(cell))
        for op in self.code.in_spans(phase.ops):
            for user in _Phase([op]).walk():
                for arg in user.args:
                    self._fetch(plane, arg)
            control.emit(plane, [op])
            if op in self.shared_values:
                plane.write(self._cell(plane, op, facts.strides[op]), plane[op])
        self.code.enter(plane.rejoins.pop())
        for slot in dict.fromkeys(op.attr for op in accesses if op.kind == "set"):
            plane.write(slots[slot], plane.read(plane.slot(slot)))

    def _busy_planes(self, phase: _Phase) -> int:
        """How many planes have work. In a tree reduction, `if unit < half` leaves few."""
        program, op = self.frame.program, phase.ops[0]
        if len(phase.ops) == 1 and op.kind == "if" and not op.blocks[1].ops:
            test = op.args[0]
            if test.kind in ("lt", "le", "eq") and is_unit_pos(test.args[0], program.plane_dim):
                if (bound := test.args[1].constant) is not None:
                    last_unit: int = bound - (test.kind == "lt")
                    return min(program.planes, last_unit // program.plane_dim + 1)
        return program.planes

    def _plane(self, index: Reg) -> Plane:
        plane = Plane(
            self.frame, {("cube", axis): Linear(at) for axis, at in enumerate(self.place)}
        )
        plane.places["plane", None] = Linear(self.code.resize(index, self.place[0].element))
        plane.values.update(self.counters)
        return plane

    def _fetch(self, plane: Plane, op: Op) -> None:
        """Make a value from outside the current phase visible in it."""
        if op in plane.values:
            return
        if op in self.costs:
            for arg in op.args:
                self._fetch(plane, arg)
            control.emit(plane, [op])
        elif op in self.homes:
            plane.values[op] = plane.read(self._cell(plane, op, self.facts.strides[op]))

    def _cell(self, plane: Plane, owner: Op | Slot, stride: Stride) -> Cell:
        type: Type = owner.type
        if owner not in self.kept:
            element, width = plane.layout(type, stride)
            size = max(width, 1) * -(-Reg("", element).bits // 8)
            self.kept[owner] = self.frame.reserve(size, per_plane=True)
        region = self.kept[owner]
        return Cell(plane.own(region), type, stride, f", align 1{region.tag}")
