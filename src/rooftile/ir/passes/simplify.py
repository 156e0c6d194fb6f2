"""Forwards slots, folds what that exposes, and removes control flow that does nothing."""

from __future__ import annotations

from collections import Counter
from collections.abc import Generator
from typing import TypeAlias

from rooftile.ir.builder import Builder
from rooftile.ir.nodes import Block, Label, Op, Program, Slot
from rooftile.ir.ops import FITS, OPS, Effect
from rooftile.ir.passes.dead_code import remove_dead_code
from rooftile.ir.passes.slots import Contents, SlotValues, is_visible
from rooftile.ir.rewriting import rebuild

# Ops that cost less than a branch does, and are harmless on any operands.
_CHEAP = frozenset(
    {"add", "sub", "mul", "fma", "neg", "abs", "min", "max", "copysign", "and", "or", "xor", "not"}
    | {"shl", "shr", "eq", "ne", "lt", "le", "in_range", "select", "cast", "bitcast", "get", "set"}
    | FITS.keys()
)
_MAX_SPECULATED = 20
_MAX_NESTED_EXITS = 4  # each break that becomes an `else` nests the rest of its scope once more

# Gives whether control never reaches the end of what was visited. It yields the visits that it
# would otherwise call, so that deep nesting does not exhaust Python's stack.
Visit: TypeAlias = Generator["Visit", bool, bool]
Tail: TypeAlias = frozenset[Label]  # the scopes that end where the visited ops do


def simplify(program: Program) -> None:
    stack, result = [_Simplifier(program).block(program.body, frozenset())], None
    while stack:
        try:
            stack.append(next(stack[-1]) if result is None else stack[-1].send(result))
            result = None
        except StopIteration as stop:
            stack.pop()
            result = stop.value
    remove_dead_code(program)


class _Simplifier:
    def __init__(self, program: Program) -> None:
        self.b = Builder(program)
        self.slots = SlotValues(program)
        self.values: dict[Op, Op] = {}
        self.exits = Counter(op.attr for op in program.body.walk() if op.kind == "break")
        self.left: set[Label] = set()  # the scopes that a remaining break leaves

    def current(self, arg: Op) -> Op:
        value = self.values.get(arg)
        if value is None:
            leaf = arg.block is None
            value = self.values[arg] = self.b.leaf(arg.kind, arg.attr, arg.dtype) if leaf else arg
        return value

    def block(self, block: Block, tail: Tail) -> Visit:
        ops, block.ops = block.ops, []
        with self.b.inside(block):
            return (yield self.sequence(ops, tail))

    def sequence(self, ops: list[Op], tail: Tail) -> Visit:
        for position, op in enumerate(ops, 1):
            op.args = tuple(map(self.current, op.args))
            if op.kind == "break":
                if op.attr not in tail:
                    self.left.add(self.b.append(op).attr)
                return op.attr not in tail
            if not op.blocks:
                self.plain(op)
                continue
            last = position == len(ops)
            if not last and (other := self.side_that_stays(op, tail)):
                other.ops += ops[position:]
                last = True
            if (yield self.control(op, tail if last else frozenset())):
                return True
            if last:
                break
        return False

    def side_that_stays(self, op: Op, tail: Tail) -> Block | None:
        """For an `if` of which one side only skips the rest of this block: the other side."""
        if op.kind != "if" or op.blocks[0].breaks == op.blocks[1].breaks:
            return None
        leaves, stays = op.blocks if op.blocks[0].breaks else op.blocks[::-1]
        label = leaves.ops[-1].attr
        return stays if label in tail and self.exits[label] <= _MAX_NESTED_EXITS else None

    def plain(self, op: Op) -> None:
        if OPS[op.kind].effect is Effect.PURE:
            self.values[op] = rebuild(self.b, op)
        elif op.kind == "get":
            self.values[op] = self.get(op.attr)
        elif op.kind == "set":
            self.set(op.attr, op.args[0])
        elif op.kind != "check" or op.args[0].constant is not True:
            self.values[op] = self.b.append(op)

    def get(self, slot: Slot) -> Op:
        value = self.slots.value(slot)
        if value is None:
            only = self.slots.only.get(slot)
            value = None if only is None else self.values.get(only)
            if value is None or not is_visible(value):
                value = self.b.get(slot)
            self.slots.put(slot, value)
        return value

    def set(self, slot: Slot, value: Op) -> None:
        if self.slots.value(slot) is not value:
            self.b.set(slot, value)
            self.slots.put(slot, value)

    def control(self, op: Op, tail: Tail) -> Visit:
        if op.kind == "if":
            return self.branch(op, tail)
        return self.scope(op, tail) if op.kind == "scope" else self.loop(op)

    def branch(self, op: Op, tail: Tail) -> Visit:
        condition = op.args[0]
        if condition.constant is not None:
            return (yield self.sequence(op.blocks[not condition.constant].ops, tail))
        mark = self.slots.mark()
        paths: list[Contents] = []
        for side in op.blocks:
            leaves = yield self.block(side, tail)
            changes = self.slots.rewind(mark)
            if not leaves:
                paths.append(changes)
        if self.can_speculate(op):
            self.speculate(op)
        else:
            self.b.append(op)
            self.slots.merge(paths)
        return not paths

    def can_speculate(self, op: Op) -> bool:
        yes, no = (side.ops for side in op.blocks)
        if len(yes) + len(no) > _MAX_SPECULATED:
            return False
        if not all(inner.kind in _CHEAP and not inner.type.width for inner in yes + no):
            return False
        sets = [{inner.attr for inner in side if inner.kind == "set"} for side in (yes, no)]
        read = {inner.attr for inner in yes + no if inner.kind == "get"} | (sets[0] ^ sets[1])
        scalar = not any(slot.type.width for slot in sets[0] | sets[1])
        return scalar and all(map(self.slots.is_set, read))

    def speculate(self, op: Op) -> None:
        """Compute both sides of an `if`, and select what each slot is set to."""
        sides: list[dict[Slot, Op]] = [{}, {}]
        for block, sets in zip(op.blocks, sides, strict=True):
            for inner in block.ops:
                inner.args = tuple(map(self.current, inner.args))
                if inner.kind == "set":
                    sets[inner.attr] = inner.args[0]
                else:
                    self.plain(inner)
        for slot in sides[0] | sides[1]:
            yes, no = (sets.get(slot) or self.get(slot) for sets in sides)
            self.set(slot, self.b.select(op.args[0], yes, no))

    def scope(self, op: Op, tail: Tail) -> Visit:
        body, mark = op.blocks[0], self.slots.mark()
        leaves = yield self.block(body, tail | {op.attr})
        if op.attr not in self.left:
            self.inline(body)
            return leaves
        self.b.append(op)
        self.slots.rewind(mark)
        self.slots.blur(body)
        return False

    def loop(self, op: Op) -> Visit:
        if op.kind == "for" and op.args[0] is op.args[1]:
            return False
        body, op.block = op.blocks[0], self.b.block  # a counter must be visible in the body
        self.slots.blur(body)
        mark = self.slots.mark()
        leaves = yield self.block(body, frozenset())
        self.slots.rewind(mark)
        if leaves and op.kind == "loop":
            self.inline(body)
        else:
            self.b.append(op)
        return op.kind == "loop"  # only a break, to a scope around it, ends a `loop`

    def inline(self, block: Block) -> None:
        for op in block.ops:
            self.b.append(op)
