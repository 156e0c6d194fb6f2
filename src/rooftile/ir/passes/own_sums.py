"""Has a unit whose loop keeps updating one element, as in `force[i] += f`, make one atomic.

Its updates meet in a slot, which goes to memory after the loop.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterator
from contextlib import contextmanager, nullcontext

from rooftile.ir.analyses.atomics import Postponement, form_of, identity
from rooftile.ir.builder import Builder
from rooftile.ir.nodes import Block, Op, Program, Slot
from rooftile.ir.rewriting import rewrite
from rooftile.ir.types import UNSIGNED

_MAX_SUMS = 32  # more would not stay in registers
_MAX_OFFSET_OPS = 64


class UnitPart:
    """A slot in which a unit combines the operands of atomics that are like this one."""

    def __init__(self, atomic: Op, slot: Slot) -> None:
        self.atomic, self.slot = atomic, slot
        self.how: str = atomic.attr[1]
        # The loads in its offset. One that was made again might differ from what was checked.
        self.keys: dict[Op, Slot] = {}

    def nothing(self, b: Builder) -> Op:
        return b.const(identity(self.how, self.slot.type.dtype), self.slot.type)

    def take(self, b: Builder, operand: Op) -> None:
        b.set(self.slot, b.apply(self.how, b.get(self.slot), b.cast(operand, self.slot.type.dtype)))

    @contextmanager
    def if_changes(self, b: Builder, value: Op) -> Iterator[None]:
        """If it does, some atomic was reached, and so its offset has passed its checks."""
        sides = [value, self.nothing(b)]
        if value.dtype.is_float:
            sides = [b.bitcast(side, UNSIGNED[value.dtype.bits]) for side in sides]
        with b.inside(b.control("if", b.apply("ne", *sides)).blocks[0]):
            yield

    def offset(self, b: Builder, hidden: set[Op]) -> Op:
        """Of the atomic. Those of its ops that are `hidden` from here are made again."""
        copies = {load: b.get(slot) for load, slot in self.keys.items()}

        def again(op: Op) -> Op:
            if op in hidden and op not in copies:
                twin = Op(op.kind, op.type, tuple(map(again, op.args)), op.attr, site=op.site)
                copies[op] = b.append(twin)
            return copies.get(op, op)

        return again(self.atomic.args[0])

    def hand_in(self, b: Builder, offset: Op, value: Op) -> None:
        like = self.atomic
        b.effect("atomic", offset, value, type=like.type, attr=like.attr, site=like.site)


def sum_in_units(program: Program, never_empty: Op | None = None) -> bool:
    """Says whether it changed the program. Totals are left to the back end, which rounds less.

    `never_empty` is a loop that makes a pass in every unit, and that no `break` leaves.
    """
    loops = (op for op in program.body.walk() if op.kind in ("for", "loop"))
    if not program.over_rank or not any(x.kind == "atomic" for op in loops for x in _within(op)):
        return False
    analysis = Postponement(program)
    parts: dict[Op, dict[Hashable, UnitPart]] = {}  # by the op after which they are handed in
    taken: dict[Op, UnitPart] = {}
    keys: dict[tuple[Op, Block | None], Slot] = {}
    certain: set[UnitPart] = set()  # every unit that gets past the loop has reached their atomic
    for op in analysis.atomics:
        given = op.args[-1].dtype
        if given.is_narrow_float or analysis.is_total(op) or not analysis.can_wait(op):
            continue
        if len(set(taken.values())) < _MAX_SUMS and (outer := _widest(analysis, op)):
            inside = set(_within(outer))
            before: dict[Op, Hashable] = {x: x for y in inside for x in y.args if x not in inside}
            part = UnitPart(op, Slot(given.scalar))
            for load in (x for x in _offset_ops(op, inside) if x.kind == "load"):
                before[load] = part.keys[load] = keys.setdefault((load, op.block), Slot(load.type))
            form = op.attr, given, form_of(op.args[0], before)
            taken[op] = parts.setdefault(outer, {}).setdefault(form, part)
            if op.block is outer.blocks[0] and (outer is never_empty or _always_runs(outer)):
                certain.add(taken[op])
    if not taken:
        return False

    def take(b: Builder, op: Op) -> Op | None:
        for part in parts.get(op, {}).values():
            b.set(part.slot, part.nothing(b))
            for slot in part.keys.values():
                b.set(slot, b.const(0, slot.type))
        if op not in taken:
            return op
        taken[op].take(b, op.args[1])
        for load, slot in taken[op].keys.items():
            b.set(slot, load)
        return None

    rewrite(program, take)
    for outer, own in parts.items():
        block, b, hidden = outer.block, Builder(program), set(_within(outer))
        assert block
        after = block.ops.index(outer) + 1
        block.ops, rest = block.ops[:after], block.ops[after:]
        with b.inside(block):
            for part in own.values():
                value = b.get(part.slot)
                with nullcontext() if part in certain else part.if_changes(b, value):
                    part.hand_in(b, part.offset(b, hidden), value)
        block.ops += rest
    return True


def _within(op: Op) -> Iterator[Op]:
    return (inner for block in op.blocks for inner in block.walk())


def _always_runs(loop: Op) -> bool:
    bounds = [arg.constant for arg in loop.args]
    counted = loop.kind == "for" and None not in bounds and bool(range(*bounds))
    return counted and not any(op.kind == "break" for op in _within(loop))


def _offset_ops(atomic: Op, among: set[Op]) -> list[Op]:
    pending, found = [atomic.args[0]], dict[Op, None]()
    while pending:
        if (op := pending.pop()) in among and op not in found:
            found[op] = None
            pending += op.args
    return list(found)


def _widest(analysis: Postponement, atomic: Op) -> Op | None:
    """The outermost loop, or scope of one, that no `break` jumps past and that keeps the offset."""
    found, repeats = None, False
    for outer in analysis.enclosing(atomic):
        inside = {outer, *_within(outer)}
        needed = _offset_ops(atomic, inside)
        if len(needed) > _MAX_OFFSET_OPS or not all(map(analysis.is_constant, needed)):
            break
        labels = {op.attr for op in inside if op.kind == "scope"}
        ends = all(op.attr in labels for op in inside if op.kind == "break")
        repeats |= outer.kind in ("for", "loop")
        if repeats and ends:
            found, repeats = outer, False
    return found
