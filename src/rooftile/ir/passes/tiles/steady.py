"""Takes out of a loop the numbers that say where the padding of its carried tiles is.

Along an axis that a walk does not cut, they change in its first step and then never again. What is
made from them is mostly the same before and after that step, and so need not be carried at all.
"""

from __future__ import annotations

from collections import Counter

from rooftile.ir.builder import Builder
from rooftile.ir.nodes import Block, Op, Program, Slot
from rooftile.ir.ops import OPS, Effect
from rooftile.ir.rewriting import rebuild
from rooftile.ir.tiles import is_tile

State = dict[Slot, Op]


def settle_carried_numbers(program: Program) -> bool:
    """Gives whether anything changed."""
    loops = [op for op in program.body.walk() if op.kind in ("for", "loop")]
    return sum(_settle(program, loop) for loop in loops) > 0


def _starts(loop: Op, sets: list[Op]) -> State:
    """What the ints and bools are at first, which each pass sets once, as its own op."""
    counts = Counter(op.attr for op in sets)
    wanted = {
        op.attr
        for op in sets
        if op.block is loop.blocks[0] and counts[op.attr] == 1 and _is_followed(op.args[0])
    }
    assert loop.block is not None
    found: State = {}
    for op in loop.block.ops[: loop.block.ops.index(loop)]:
        for inner in (x for block in op.blocks for x in block.walk() if x.kind == "set"):
            found.pop(inner.attr, None)
        if op.kind == "set" and op.attr in wanted:
            found[op.attr] = op.args[0]
    return found


def _is_followed(op: Op) -> bool:
    return not (op.type.width or op.dtype.is_float)


def _settle(program: Program, loop: Op) -> bool:
    ops, outer = list(loop.blocks[0].walk()), loop.block
    sets = [op for op in ops if op.kind == "set"]
    if not any(is_tile(op.args[0]) for op in sets) or not (first := _starts(loop, sets)):
        return False
    ends = {op.attr: op.args[0] for op in sets}
    passes = _Passes(program, loop, ops)
    while True:
        before = passes.run(first)
        later = {slot: before.get(ends[slot], ends[slot]) for slot in first}
        after = passes.run(later)
        steady = {
            slot: first[slot]
            for slot, value in later.items()
            if value not in passes.varying and after.get(ends[slot], ends[slot]) is value
        }
        if len(steady) == len(first):
            break
        first = steady
    fixed = {op: x for op, x in before.items() if x is after[op] and x not in passes.varying}
    if not first or not fixed:
        return False
    for op in ops:
        op.args = tuple([fixed.get(arg, arg) for arg in op.args])
    assert outer is not None
    made, at = [op for op in passes.block.ops if op not in passes.varying], outer.ops.index(loop)
    outer.ops[at:at] = made
    for op in made:
        op.block = outer
    return True


class _Passes:
    """Computes a pass of a loop's body apart from the program, so that equal values are one op."""

    def __init__(self, program: Program, loop: Op, ops: list[Op]) -> None:
        self.b, self.block, self.ops = Builder(program), Block(), ops
        self.varying = {loop, *ops}  # from pass to pass

    def run(self, state: State) -> dict[Op, Op]:
        """The value of each of the body's numbers, in a pass that starts with this state."""
        values: dict[Op, Op] = {}
        state = dict(state)
        with self.b.inside(self.block):
            for op in self.ops:
                if op.kind == "set":
                    state.pop(op.attr, None)
                elif op.kind == "get" and op.attr in state:
                    values[op] = self._known(state[op.attr])
                elif OPS[op.kind].effect is Effect.PURE and all(map(_is_followed, (op, *op.args))):
                    args = tuple([values.get(arg) or self._known(arg) for arg in op.args])
                    values[op] = self._folded(Op(op.kind, op.type, args, op.attr))
        for op in self.block.ops:
            if not self.varying.isdisjoint(op.args):
                self.varying.add(op)
        return values

    def _known(self, op: Op) -> Op:
        return op if op.block else self.b.leaf(op.kind, op.attr, op.dtype)

    def _folded(self, op: Op) -> Op:
        if len(op.args) == 2 and op.args[0] is op.args[1]:
            if op.kind in ("min", "max"):
                return op.args[0]
            if op.kind in ("eq", "ne", "lt", "le"):
                return self.b.const(op.kind in ("eq", "le"), op.type)
        return rebuild(self.b, op)
