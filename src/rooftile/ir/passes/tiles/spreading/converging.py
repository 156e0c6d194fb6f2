"""Leads all units of a cube to barriers that lie in branches and loops which only some take.

Every unit then goes through both arms, and through a loop for as long as any unit needs it. The ops
between the barriers run under a flag that says whether the unit would have come there.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping
from functools import cached_property
from itertools import groupby

from rooftile.ir.analyses.uniformity import Agreement
from rooftile.ir.builder import Builder
from rooftile.ir.nodes import VOID, Block, Buffer, Label, Op, Program, Slot
from rooftile.ir.ops import OPS, Effect
from rooftile.ir.types import bool_, i32


def parting_op(around: Iterable[Op], control: Mapping[Op, Agreement]) -> Op:
    """Of some control ops, from the outermost in, the last that all units come to."""
    return [op for op in around if control[op] is Agreement.CUBE][-1]


def may_wait(op: Op) -> bool:
    """Whether a unit may wait in there for another, which a new barrier could hold up for ever."""
    ops = _within(op)
    looked_at = {x for loop in ops if loop.kind == "loop" for y in _within(loop) for x in y.args}
    return any(x.kind == "barrier_wait" or (x.kind == "atomic" and x in looked_at) for x in ops)


def converge(program: Program, barriers: Mapping[Op, Op]) -> None:
    """Each barrier is given with its `parting_op`."""
    partings = set(barriers.values())

    def visit(block: Block) -> None:
        ops, block.ops = block.ops, []
        with b.inside(block):
            for op in ops:
                if op in partings:
                    _Convergence(b, barriers).emit_whole(op)
                else:
                    for inner in b.append(op).blocks:
                        visit(inner)

    b = Builder(program)
    visit(program.body)


def _within(op: Op) -> list[Op]:
    return [op, *(x for block in op.blocks for x in block.walk())]


def _exits(ops: Iterable[Op]) -> list[Label]:
    """The labels outside that they may break to."""
    inner = [x for op in ops for x in _within(op)]
    own = {x.attr for x in inner if x.kind == "scope"}
    return list(dict.fromkeys(x.attr for x in inner if x.kind == "break" and x.attr not in own))


class _Convergence:
    def __init__(self, b: Builder, barriers: Collection[Op]) -> None:
        self._b, self._barriers = b, barriers
        self._left: dict[Label, Slot] = {}  # whether the unit has broken out to each
        self._values: dict[Op, Op] = {}  # what stands for those that are no longer visible

    def emit_whole(self, op: Op) -> None:
        b, exits = self._b, _exits([op])
        for label in exits:
            self._open(label)
        self._control(op, b.const(True, bool_))
        for label in exits:
            with b.inside(b.control("if", b.get(self._left[label])).blocks[0]):
                b.effect("break", attr=label)

    def _open(self, label: Label) -> None:
        self._left[label] = Slot(bool_.scalar)
        self._b.set(self._left[label], self._b.const(False, bool_))

    def _still(self, active: Op, exits: Iterable[Label]) -> Op:
        for label in exits:
            staying = self._b.apply("not", self._b.get(self._left[label]))
            active = self._b.apply("and", active, staying)
        return active

    def _renew(self, op: Op) -> None:
        op.args = tuple([self._values.get(arg, arg) for arg in op.args])

    def _has_barrier(self, op: Op) -> bool:
        return any(x in self._barriers for x in _within(op))

    def _block(self, block: Block, active: Op) -> None:
        runs = [(meets, list(ops)) for meets, ops in groupby(block.ops, self._has_barrier)]
        for at, (meets, run) in enumerate(runs):
            later = [x for _, ops in runs[at + 1 :] for op in ops for x in _within(op)]
            for ops in [[op] for op in run] if meets else [run]:
                exits = _exits(ops)
                if meets:
                    self._control(ops[0], active)
                else:
                    self._guarded(ops, active, exits, {arg for op in later for arg in op.args})
                active = self._still(active, exits)

    def _guarded(self, ops: list[Op], active: Op, exits: list[Label], needed: set[Op]) -> None:
        b, guarded = self._b, dict[Op, None]()
        for op in ops:
            for inner in _within(op):
                self._renew(inner)
            if OPS[op.kind].effect is Effect.PURE and guarded.keys().isdisjoint(op.args):
                b.append(op)
            else:
                guarded[op] = None
        slots = {op: Slot(op.type) for op in guarded if op in needed and op.type is not VOID}
        for slot in slots.values():
            b.set(slot, b.const(0, slot.type))
        end = Label()
        with b.inside(b.control("if", active).blocks[0]):
            body = b.control("scope", attr=end).blocks[0]
        with b.inside(body):
            for op in guarded:
                b.append(op)
                if op in slots:
                    b.set(slots[op], op)
        for leaving in [x for x in body.walk() if x.kind == "break" and x.attr in exits]:
            assert leaving.block is not None
            with b.inside(leaving.block):
                b.set(self._left[leaving.attr], b.const(True, bool_))
            leaving.attr = end
        self._values |= {op: b.get(slot) for op, slot in slots.items()}

    def _control(self, op: Op, active: Op) -> None:
        b = self._b
        self._renew(op)
        if op.kind == "if":
            for arm, taken in zip(op.blocks, (op.args[0], b.apply("not", op.args[0])), strict=True):
                self._block(arm, b.apply("and", active, taken))
        elif op.kind == "scope":
            self._open(op.attr)
            self._block(op.blocks[0], active)
        elif op.blocks:
            self._loop(op, active)
        else:
            b.append(op)

    def _loop(self, op: Op, active: Op) -> None:
        b, end, passes = self._b, Label(), Slot(op.type)
        if counted := op.kind == "for":
            b.set(passes, op.args[0])
        with b.inside(b.control("scope", attr=end).blocks[0]):
            body = b.control("loop").blocks[0]
            with b.inside(body):
                active = self._still(active, _exits([op]))
                if counted:
                    active = b.apply("and", active, self._count(op, passes))
                with b.inside(b.control("if", self._in_any_unit(active)).blocks[1]):
                    b.effect("break", attr=end)
                self._block(op.blocks[0], active)

    def _count(self, loop: Op, next_pass: Slot) -> Op:
        """Whether the counter is within its range. It goes on only while it is."""
        b, (_, stop, step) = self._b, loop.args
        counter = self._values[loop] = b.get(next_pass)
        rising = b.apply("lt", b.const(0, step.type), step)
        inside = b.select(rising, b.apply("lt", counter, stop), b.apply("lt", stop, counter))
        b.set(next_pass, b.select(inside, b.apply("add", counter, step), counter))
        return inside

    @cached_property
    def _votes(self) -> Buffer:
        return Buffer("the units that go on with a loop", "shared", i32, (1,))

    def _in_any_unit(self, flag: Op) -> Op:
        b, votes = self._b, self._votes
        first, none = b.index(0), b.const(0, i32)
        b.effect("sync_cube")
        with b.inside(
            b.control(
                "if", b.apply("eq", b.apply("or", b.leaf("plane"), b.leaf("lane")), first)
            ).blocks[0]
        ):
            b.store(votes, first, none)
        b.effect("sync_cube")
        with b.inside(b.control("if", flag).blocks[0]):
            b.effect("atomic", first, b.const(1, i32), type=i32.scalar, attr=(votes, "max"))
        b.effect("sync_cube")
        return b.apply("ne", b.load(votes, first), none)
