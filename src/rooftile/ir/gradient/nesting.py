"""Where a program's ops stand, and which of its values are the same for a whole launch."""

from __future__ import annotations

from collections.abc import Callable, Iterator

from rooftile.ir.analyses.atomics import OF_THE_LAUNCH
from rooftile.ir.builder import Builder
from rooftile.ir.nodes import Block, Op, Program
from rooftile.ir.ops import OPS, Effect
from rooftile.ir.rewriting import rebuild

LOOPS = ("for", "loop")
Size = Callable[[Op], int]  # one launch's value of an extent, a stride, a grid size or an int


def is_pure(op: Op) -> bool:
    return OPS[op.kind].effect is Effect.PURE


class Nesting:
    def __init__(self, program: Program) -> None:
        self.ops = list(program.body.walk())
        self.order = {op: place for place, op in enumerate(self.ops)}
        self.owners: dict[Block | None, Op] = {x: op for op in self.ops for x in op.blocks}
        self.leaving: set[Op] = set()  # the ops after which their block may not go on
        self._fixed: set[Op] = set()
        for op in self.ops:
            if op.kind == "break":
                for outer in (op, *self.around(op)):
                    if outer.kind == "scope" and outer.attr is op.attr:
                        break
                    self.leaving.add(outer)
            elif is_pure(op) and not op.dtype.is_float and op.kind != "lookup":
                if all(map(self.is_fixed, op.args)):
                    self._fixed.add(op)
        # A block is cut after each op that may leave it. Units run a first few of its stretches.
        self.stretches: dict[Block, list[list[Op]]] = {}
        self.stretch: dict[Op, int] = {}
        for block in (program.body, *(x for op in self.ops for x in op.blocks)):
            cut = self.stretches[block] = [[]]
            for op in block.ops:
                if cut[-1] and cut[-1][-1] in self.leaving and op.kind != "break":
                    cut.append([])
                cut[-1].append(op)
                self.stretch[op] = len(cut) - 1

    def is_fixed(self, op: Op) -> bool:
        """Whether it is an int or a bool that the host can work out for a launch."""
        return op in self._fixed or (op.kind in OF_THE_LAUNCH and not op.dtype.is_float)

    def around(self, op: Op) -> Iterator[Op]:
        """The control ops that hold it, innermost first."""
        while op.block in self.owners:
            op = self.owners[op.block]
            yield op

    def loops(self, op: Op) -> list[Op]:
        return [outer for outer in self.around(op) if outer.kind in LOOPS]

    def loop_of(self, block: Block) -> Op | None:
        """The innermost loop that repeats it."""
        if (owner := self.owners.get(block)) is None:
            return None
        return next((x for x in (owner, *self.around(owner)) if x.kind in LOOPS), None)

    def is_counted(self, loop: Op) -> bool:
        """Whether its bounds tell how often it runs."""
        return loop.kind == "for" and loop not in self.leaving

    def exclusive(self, first: Op, second: Op) -> bool:
        """Whether they stand in the two arms of one `if`."""
        arms = {self.owners.get(op.block): op.block for op in (first, *self.around(first))}
        others = (second, *self.around(second))
        return any(arms.get(self.owners.get(op.block), op.block) is not op.block for op in others)

    def dominates(self, first: Op, second: Op) -> bool:
        """Whether a unit that gets to `second` has run `first`."""
        inside = any(op.block is first.block for op in (second, *self.around(second)))
        return inside and self.order[first] < self.order[second]


def rebuilt(b: Builder, root: Op, leaf: Callable[[Op], Op]) -> Op:
    """A value that is made of pure ops alone, on other leaves."""
    made: dict[Op, Op] = {}
    pending = [root]
    while pending:
        op = pending[-1]
        if missing := [arg for arg in op.args if arg not in made]:
            pending += missing
            continue
        twin = Op(op.kind, op.type, tuple(made[arg] for arg in op.args), op.attr)
        made[pending.pop()] = rebuild(b, twin) if op.args else leaf(op)
    return made[root]


def evaluate(fixed: Op, size: Size) -> int:
    """Its value on one launch."""
    b = Builder(Program("sizes"))
    folded = rebuilt(b, fixed, lambda x: x if x.kind == "const" else b.const(size(x), x.dtype))
    return int(folded.constant)
