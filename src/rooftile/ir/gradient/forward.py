"""Runs again as much of a unit as some of its values need."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Sequence

from rooftile.ir.analyses.atomics import ACCESSES, buffer_of
from rooftile.ir.builder import Builder
from rooftile.ir.gradient.keeping import Keeper, trips
from rooftile.ir.gradient.nesting import LOOPS, is_pure, rebuilt
from rooftile.ir.gradient.source import SourceProgram, reached
from rooftile.ir.nodes import Block, Label, Op, Slot
from rooftile.ir.rewriting import rebuild

MARKS = ("sloped", "from_bits", "result")  # each has the value of its first operand


class Units:
    """The source's positions and grid, as values of the program that is being built."""

    def __init__(self, b: Builder, positions: Sequence[Op] = (), grid: Sequence[Op] = ()) -> None:
        axes = range(b.program.over_rank)
        self.b = b
        self.positions = positions or [b.leaf("position", axis) for axis in axes]
        self.grid = grid or [b.leaf("grid", axis) for axis in axes]

    def leaf(self, op: Op) -> Op:
        if op.kind in ("position", "grid"):
            found: Op = (self.positions if op.kind == "position" else self.grid)[op.attr]
            return found
        return self.b.leaf(op.kind, op.attr, op.dtype)

    def fixed(self, op: Op) -> Op:
        """A value that is the same for the whole launch."""
        return rebuilt(self.b, op, self.leaf)

    def flat_position(self) -> Op:
        b, flat = self.b, self.b.index(0)
        for position, extent in zip(self.positions, self.grid, strict=True):
            flat = b.apply("add", b.apply("mul", flat, extent), position)
        return flat


def operands(op: Op) -> tuple[Op, ...]:
    return op.args[:1] if op.kind in MARKS else op.args


def made_again(b: Builder, op: Op, args: Sequence[Op]) -> Op:
    """A copy of an op that has no blocks, on these `operands`."""
    if op.kind in MARKS:
        return args[0]
    twin = Op(op.kind, op.type, tuple(args), op.attr, site=op.site)
    return rebuild(b, twin) if is_pure(op) else b.append(twin)


def needed_by(source: SourceProgram, roots: Iterable[Op]) -> set[Op]:
    """The ops that must run for these to."""

    def needs(op: Op) -> Iterable[Op]:
        yield from operands(op)
        if op.block in source.nesting.owners:
            yield source.nesting.owners[op.block]
        if op.kind == "get":
            yield from source.sets[op.attr]
        elif op.kind == "scope":
            yield from source.breaks[op.attr]
        elif op.kind in ACCESSES:
            yield from source.guards(op)
            if op.kind == "atomic" or (op.kind == "load" and op.attr in source.reread):
                yield from source.writes[buffer_of(op)]

    return reached(roots, needs)


class Copier:
    """Builds copies of the `chosen` ops. `outside` gives the values that it has not made."""

    def __init__(self, b: Builder, chosen: Collection[Op], outside: Callable[[Op], Op]) -> None:
        self.b, self.chosen, self._outside = b, chosen, outside
        self.values: dict[Op, Op] = {}
        self._labels: dict[Label, Label] = {}

    def value(self, op: Op) -> Op:
        return self.values.get(op) or self._outside(op)

    def block(self, block: Block) -> None:
        for op in block.ops:
            self.op(op)

    def op(self, op: Op) -> None:
        if op not in self.chosen:
            return
        b, args = self.b, [self.value(arg) for arg in operands(op)]
        if op.kind == "break":
            b.effect("break", attr=self._labels[op.attr])
        elif not op.blocks:
            self.values[op] = made_again(b, op, args)
        else:
            attr = self._labels.setdefault(op.attr, Label()) if op.kind == "scope" else op.attr
            twin = self.values[op] = b.control(op.kind, *args, attr=attr)
            for original, block in zip(op.blocks, twin.blocks, strict=True):
                with b.inside(block):
                    self.block(original)


class Sweep(Copier):
    """The way forward, which writes all that the way back reads from the keeper."""

    def __init__(self, source: SourceProgram, units: Units, keeper: Keeper) -> None:
        self._nesting, self._keeper = source.nesting, keeper
        roots: list[Op] = []
        for key in keeper.keys:
            marked = key if isinstance(key, Op) else key[1]
            if isinstance(marked, Block):
                roots += (op for op in marked.ops if op in source.nesting.leaving)
            else:
                roots.append(marked)
        super().__init__(units.b, needed_by(source, roots), units.leaf)
        self._passes: dict[Op, Slot] = {}  # of each loop, since it was entered

    def block(self, block: Block) -> None:
        b, keeper, owner = self.b, self._keeper, self._nesting.owners.get(block)
        if owner and owner.kind in LOOPS:
            self._start_pass(owner)
        for number, stretch in enumerate(self._nesting.stretches[block]):
            keeper.write(b, ("reached", block), block, b.index(number))
            for op in stretch:
                self.op(op)

    def op(self, op: Op) -> None:
        b, keeper = self.b, self._keeper
        assert op.block
        if op.kind in LOOPS and op in self.chosen:
            b.set(self._passes.setdefault(op, Slot(b.program.index.scalar)), b.index(0))
            keeper.write(b, ("trips", op), op.block, b.index(0))
        super().op(op)
        if op in self.chosen and not op.blocks and op.kind != "break":
            keeper.write(b, op, op.block, self.values[op])

    def _start_pass(self, loop: Op) -> None:
        b, keeper, frames = self.b, self._keeper, self._keeper.of(loop)
        assert loop.block
        done = b.get(self._passes[loop])
        b.set(self._passes[loop], b.apply("add", done, b.index(1)))
        keeper.write(b, ("trips", loop), loop.block, b.apply("add", done, b.index(1)))
        if frames.nest is None:
            frame = b.get(frames.count)
            b.set(frames.count, b.apply("add", frame, b.index(1)))
        else:
            frame = nested_frame(b, keeper, loop, done, self.value)
        if keeper.may_overflow and frames.columns and not keeper.spilled:
            frame = b.apply("min", frame, b.index(frames.capacity - 1))
        keeper.current[loop] = frame


def nested_frame(b: Builder, keeper: Keeper, loop: Op, done: Op, value: Callable[[Op], Op]) -> Op:
    """The frame of a loop that the host can count, after `done` passes since it was entered."""
    nest = keeper.of(loop).nest
    if not nest or len(nest) == 1:
        return done
    each = trips(b, *map(value, loop.args))
    return b.apply("add", b.apply("mul", keeper.current[nest[1]], each), done)
