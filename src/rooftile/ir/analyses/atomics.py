"""Which atomics may be put off, and combined with other units' before they reach memory.

Atomics are relaxed, and no cube may wait for another. So an update whose result is unused can wait
until the launch ends, unless its own unit or cube goes on to touch the element.
"""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterator

from rooftile.ir.analyses.linear import as_sum
from rooftile.ir.nodes import Block, Buffer, Op, Program
from rooftile.ir.ops import OPS, Effect
from rooftile.ir.types import DType

ACCESSES = ("load", "store", "atomic")
OF_THE_LAUNCH = ("const", "arg", "extent", "stride", "grid")


def buffer_of(access: Op) -> Buffer:
    buffer: Buffer = access.attr[0] if isinstance(access.attr, tuple) else access.attr
    return buffer


def identity(how: str, dtype: DType) -> float:
    """The operand with which an update changes nothing."""
    least, greatest = (-math.inf, math.inf) if dtype.is_float else dtype.bounds
    every_bit = -1 if dtype.kind == "i" else greatest
    zero = -0.0 if dtype.is_float else 0
    return {"mul": 1, "min": greatest, "max": least, "and": every_bit}.get(how, zero)


def regroups(atomic: Op) -> bool:
    """Whether its operands may be combined with one another first.

    A part of a product of floats can overflow where the whole does not, so that may not.
    """
    how, held, given = atomic.attr[1], atomic.dtype, atomic.args[-1].dtype
    if held.is_float:
        return how in ("add", "min", "max") and given.is_float and given.bits >= held.bits
    arithmetic = ("add", "mul", "min", "max") if held.is_int else ()
    return given is held and how in (*arithmetic, "and", "or", "xor")


def form_of(op: Op, known: dict[Op, Hashable] | None = None) -> Hashable:
    """Equal for ops that compute the same, in whichever copy of a program."""
    known = {} if known is None else known
    if op not in known:
        known[op] = op.kind, op.type, op.attr, *(form_of(arg, known) for arg in op.args)
    return known[op]


class Postponement:
    def __init__(self, program: Program) -> None:
        self.program = program
        ops = list(program.body.walk())
        self.used = {arg for op in ops for arg in op.args}
        self.owners: dict[Block, Op] = {block: op for op in ops for block in op.blocks}
        self.accesses = [op for op in ops if _touches_arguments(op)]
        self.atomics = [op for op in self.accesses if op.kind == "atomic"]
        self.written = set(program.buffers("store", "atomic"))
        self._order = {op: place for place, op in enumerate(ops)}
        self.fixed: set[Op] = set()  # the values that are the same for a whole launch
        for op in ops:
            self.fixed.update(leaf for leaf in op.args if leaf.kind in OF_THE_LAUNCH)
            if self.is_constant(op) and self.fixed.issuperset(op.args):
                self.fixed.add(op)
        self.waits = any(map(self.may_wait, self.atomics))  # if so, no update is put off

    def is_constant(self, op: Op) -> bool:
        """Whether it depends on its operands alone, as a load of what no unit writes does."""
        if op.kind == "load" and op.attr.space == "global":
            return self.program.updates_apart and op.attr not in self.written
        return OPS[op.kind].effect is Effect.PURE

    def is_blind(self, atomic: Op) -> bool:
        """Whether its result is unused, and it can be combined with its like."""
        return atomic not in self.used and regroups(atomic)

    def is_total(self, atomic: Op) -> bool:
        """Whether all units update one element with it, and that can wait for the launch's end."""
        shared = buffer_of(atomic).space == "global" and atomic.args[0] in self.fixed
        return shared and self.can_wait(atomic)

    def can_wait(self, atomic: Op) -> bool:
        """Whether no unit could tell if it were put off."""
        return self.is_blind(atomic) and not self.waits and not any(self.rivals(atomic))

    def private_update(self, buffer: Buffer) -> str | None:
        """The one kind of atomic on an array, if private copies of it can take them all."""
        own = [op for op in self.atomics if buffer_of(op) is buffer]
        alone = self.program.updates_apart or len(own) == len(self.atomics)
        kinds: set[str] = {op.attr[1] for op in own}
        if self.waits or not (alone and len(kinds) == 1 and all(map(self.is_blind, own))):
            return None
        others = [op for op in self.accesses if op.kind != "atomic" and self.meet(op, own[0])]
        seen = any(self.may_follow(other, op) for other in others for op in own)
        return None if seen else kinds.pop()

    def rivals(self, atomic: Op) -> Iterator[Op]:
        """The accesses that may follow it to its element, and that could tell if it had not run."""
        for other in self.accesses:
            if not self.meet(other, atomic) or self._elsewhere(other, atomic):
                continue
            alike = other.kind == "atomic" and other.attr[1] == atomic.attr[1]
            if alike and other.dtype is atomic.dtype and all(map(self.is_blind, (other, atomic))):
                continue
            if self.may_follow(other, atomic):
                yield other

    def may_wait(self, access: Op) -> bool:
        """Whether it is an atomic that a `while` may repeat until another unit's update comes."""
        looks = access.kind == "atomic" and access in self.used
        return looks and any(outer.kind == "loop" for outer in self.enclosing(access))

    def meet(self, first: Op, second: Op) -> bool:
        """Whether two accesses, of which one writes, may be to the same memory."""
        return not self.program.updates_apart or buffer_of(first) is buffer_of(second)

    def _elsewhere(self, first: Op, second: Op) -> bool:
        """Whether they name two elements of one array, by constant indices or a fixed distance."""
        if buffer_of(first) is not buffer_of(second) or first.kind not in ACCESSES:
            return False
        if (first.args[2] if first.kind == "store" else first).type.width:
            return False
        sums = [as_sum(op.args[0]) for op in (first, second)]
        if sums[0].terms == sums[1].terms and self.fixed.issuperset(sums[0].terms):
            return sums[0].constant != sums[1].constant
        if any(term.kind != "stride" for total in sums for term in total.terms):
            return False
        indices = [({x.attr: n for x, n in total.terms.items()}, total.constant) for total in sums]
        return indices[0] != indices[1]

    def enclosing(self, op: Op) -> dict[Op, Block]:
        """The control ops around `op`, innermost first, each with the block that it is in."""
        around = {}
        while op.block in self.owners:
            around[self.owners[op.block]] = op.block
            op = self.owners[op.block]
        return around

    def in_loop(self, op: Op) -> bool:
        return any(outer.kind in ("for", "loop") for outer in self.enclosing(op))

    def may_follow(self, later: Op, earlier: Op) -> bool:
        """Whether a unit, or across a barrier its cube, may run `later` after `earlier`."""
        first, second = self.enclosing(earlier), self.enclosing(later)
        common = [op for op in first if op in second]
        if any(op.kind in ("for", "loop") for op in common):
            return True
        exclusive = any(first[op] is not second[op] for op in common)
        return not exclusive and self._order[later] > self._order[earlier]


def _touches_arguments(op: Op) -> bool:
    if op.kind in ("async_copy", "bulk_copy"):
        return True
    return op.kind in ACCESSES and buffer_of(op).space == "global"
