"""Takes a unit's ops in reverse, and passes gradients from results to operands."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import reduce
from typing import NamedTuple, Protocol

from rooftile.ir.analyses.atomics import ACCESSES, buffer_of
from rooftile.ir.builder import Builder
from rooftile.ir.gradient.activity import Activity
from rooftile.ir.gradient.forward import Copier, Units, made_again, nested_frame, operands
from rooftile.ir.gradient.keeping import Keeper, trips
from rooftile.ir.gradient.nesting import LOOPS
from rooftile.ir.gradient.parameters import NewParameters, gradient_type
from rooftile.ir.gradient.slopes import SLOPES, Primals, Slope
from rooftile.ir.gradient.source import Node
from rooftile.ir.messages import Site
from rooftile.ir.nodes import VOID, Block, Buffer, Label, Op, Scalar, Slot
from rooftile.ir.passes.math.formula import Term
from rooftile.ir.passes.slots import is_visible
from rooftile.ir.types import DType, bool_


class Adjoint(NamedTuple):
    """A gradient. Where it is `dead` it counts as 0, even if an infinite slope has made it NaN."""

    value: Op
    dead: Op | None = None  # None: it is a true 0 there
    faded: bool = False  # whether a slope other than a product's has met it since `dead` was found


class Sink(Protocol):
    def add(self, load: Op, gradient: Op, offset: Callable[[], Op]) -> None:
        """Add to the gradient of the element that `load` read."""


def add_in_place(b: Builder, array: Buffer, offset: Op, value: Op, site: Site | None) -> None:
    b.store(array, offset, b.apply("add", b.load(array, offset, site=site), value), site=site)


class Reverser:
    def __init__(
        self,
        activity: Activity,
        units: Units,
        parameters: NewParameters,
        keeper: Keeper,
        sink: Sink,
    ) -> None:
        self.activity, self.source, self.nesting = (
            activity,
            activity.source,
            activity.source.nesting,
        )
        self.b, self.units, self.parameters = units.b, units, parameters
        self.keeper, self.sink = keeper, sink
        self._open: list[Block] = []  # those being built, outermost first
        self._places: dict[tuple[Block | None, int], Block] = {}  # by a block and its stretch
        self._values: dict[Op, Op] = {}
        self._checked: dict[Op, Op] = {}
        self._adjoints: dict[Op, Adjoint] = {}
        # The gradients of slots and numbers, and those of values that come from other blocks.
        self._sums: dict[Node | tuple[Label, int], Slot] = {}
        self._waiting: defaultdict[Op, list[tuple[Op, Slot, Slot]]] = defaultdict(list)

    def build(self) -> Block:
        """The way back, as a block for the caller to place."""
        b = self.b
        with self._building(made := Block()):
            for array in self.activity.local_arrays:
                gradient = self.parameters.gradient(array)
                every = b.control("for", b.index(0), b.index(math.prod(array.shape)), b.index(1))
                with b.inside(every.blocks[0]):
                    b.store(gradient, every, b.const(0, gradient.dtype))
            self._block(self.source.program.body)
            for number, slot in self._sums.items():
                if isinstance(number, Scalar):
                    total = self.parameters.gradient(number)
                    args = b.index(0), b.get(slot)
                    b.effect("atomic", *args, type=slot.type, attr=(total, "add"))
        return made

    # Blocks. A control op is appended once it is whole, so that what it needs can go before it.

    @contextmanager
    def _building(self, block: Block) -> Iterator[None]:
        self._open.append(block)
        with self.b.inside(block):
            yield
        self._open.pop()

    @contextmanager
    def _at_end_of(self, block: Block) -> Iterator[None]:
        hidden = [x for x in self._open[self._open.index(block) + 1 :] if x.open]
        for inner in hidden:
            inner.open = False
        with self.b.inside(block):
            yield
        for inner in hidden:
            inner.open = True

    @contextmanager
    def _only_if(self, condition: Op) -> Iterator[None]:
        branch = Op("if", VOID, (condition,), blocks=(Block(), Block()))
        with self._building(branch.blocks[0]):
            yield
        self.b.append(branch)

    def _block(self, block: Block) -> None:
        self._places[block, 0] = self.b.block
        stretches = self.nesting.stretches[block]
        for number in range(len(stretches) - 1, 0, -1):
            if not self.activity.ops.isdisjoint(stretches[number]):
                with self._only_if(self._reached(block, number)):
                    self._places[block, number] = self.b.block
                    self._stretch(stretches[number])
                    del self._places[block, number]
        self._stretch(stretches[0])
        del self._places[block, 0]

    def _reached(self, block: Block, number: int) -> Op:
        b, way_out = self.b, self.nesting.stretches[block][0][-1]
        if number == 1 and way_out.kind == "if":
            yes, no = (not self.nesting.leaving.isdisjoint(arm.ops) for arm in way_out.blocks)
            if yes != no and way_out.blocks[no].breaks:
                condition = self.primal(way_out.args[0])
                return b.apply("not", condition) if yes else condition
        last = self.keeper.read(b, ("reached", block), block, b.program.index)
        return b.apply("le", b.index(number), last)

    def _stretch(self, ops: list[Op]) -> None:
        for op in reversed(ops):
            if op not in self.activity.ops:
                continue
            if op.kind == "if":
                branch = Op("if", VOID, (self.primal(op.args[0]),), op.attr, (Block(), Block()))
                for original, arm in zip(op.blocks, branch.blocks, strict=True):
                    with self._building(arm):
                        self._block(original)
                self.b.append(branch)
            elif op.kind == "scope":
                self._block(op.blocks[0])
            elif op.kind in LOOPS:
                self._loop(op)
            elif op.kind == "by_hand":
                self._by_hand(op)
            elif op.kind == "set":
                self.add(op.args[0], Adjoint(self._emptied(op.attr, op.attr.type.dtype)))
            elif op.kind in ("store", "atomic"):
                self._write(op)
            elif adjoint := self._take(op):
                self._value(op, adjoint)

    def _loop(self, loop: Op) -> None:
        b, keeper, frames = self.b, self.keeper, self.keeper.of(loop)
        assert loop.block
        bounds = [self.primal(bound) for bound in loop.args]
        if self.nesting.is_counted(loop):
            count = trips(b, *bounds)
        else:
            count = keeper.read(b, ("trips", loop), loop.block, b.program.index)
        down = b.apply("sub", count, b.index(1)), b.index(-1), b.index(-1)
        done = Op("for", count.type, down, blocks=(Block(),))
        done.block = b.block
        with self._building(done.blocks[0]):
            if bounds:
                moved = b.apply("mul", b.cast(done, loop.dtype), bounds[2])
                self._values[loop] = b.apply("add", bounds[0], moved)
            if frames.nest is None:
                keeper.current[loop] = b.apply("sub", b.get(frames.count), b.index(1))
            else:
                keeper.current[loop] = nested_frame(b, keeper, loop, done, self.primal)
            self._block(loop.blocks[0])
            if frames.nest is None and frames.columns:
                b.set(frames.count, keeper.current[loop])
        waiting = self._waiting.pop(loop, [])
        for _, total, ran in waiting:
            b.set(total, b.const(-0.0, total.type))
            b.set(ran, b.const(False, bool_))
        b.append(done)
        for load, total, ran in waiting:
            with self._only_if(b.get(ran)):
                self._hand_in(load, b.get(total))

    # The values of the way forward.

    def primal(self, wanted: Op) -> Op:
        """Computed again where it can be, in the reverse of its own block."""
        pending = [wanted]
        while pending:
            op = pending[-1]
            if op.block is None:
                self._values[op] = self.units.leaf(op)
            elif not self._has(op):
                home = self._places.get((op.block, self.nesting.stretch[op]))
                if home and self.source.is_repeatable(op):
                    if missing := [arg for arg in operands(op) if not self._has(arg)]:
                        pending += missing
                        continue
                    args = [self._values[arg] for arg in operands(op)]
                    with self._at_end_of(home):
                        self._guard(op)
                        self._values[op] = made_again(self.b, op, args)
                else:
                    *_, running = (x for (of, _), x in self._places.items() if of is op.block)
                    with self._at_end_of(home or running):
                        self._values[op] = self.keeper.read(self.b, op, op.block, op.dtype)
            pending.pop()
        return self._values[wanted]

    def _has(self, op: Op) -> bool:
        return op in self._values and (op.kind == "for" or is_visible(self._values[op]))

    def _guard(self, access: Op) -> None:
        for check in self.source.guards(access) if access.kind in ACCESSES else ():
            if check in self._checked and is_visible(self._checked[check]):
                continue
            if all(arg.block is None or (arg.block, 0) in self._places for arg in check.args):
                args = [self.primal(arg) for arg in check.args]
                self._checked[check] = made_again(self.b, check, args)

    def _offset(self, access: Op) -> Op:
        offset = self.primal(access.args[0])
        self._guard(access)
        return offset

    # Gradients.

    def _sum(self, key: Node | tuple[Label, int], dtype: DType) -> Slot:
        if key not in self._sums:
            slot = self._sums[key] = Slot(gradient_type(dtype).scalar)
            home = self._places[key.block, 0] if isinstance(key, Op) else self._open[0]
            start = Op("set", VOID, (self.b.const(-0.0, slot.type),), slot)
            start.block = home
            home.ops.insert(0, start)
        return self._sums[key]

    def _add_to(self, key: Node | tuple[Label, int], adjoint: Adjoint) -> None:
        b, slot = self.b, self._sum(key, adjoint.value.dtype)
        b.set(slot, b.apply("add", b.get(slot), self._settled(adjoint)))

    def _emptied(self, key: Node | tuple[Label, int], dtype: DType) -> Op:
        slot = self._sum(key, dtype)
        value = self.b.get(slot)
        self.b.set(slot, self.b.const(-0.0, slot.type))
        return value

    def _settled(self, adjoint: Adjoint) -> Op:
        value, dead, _ = adjoint
        return self.b.select(dead, self.b.const(0, value.type), value) if dead else value

    def _plus(self, x: Adjoint | None, y: Adjoint) -> Adjoint:
        if x is None:
            return y
        if x.dead is y.dead:
            return Adjoint(self.b.apply("add", x.value, y.value), x.dead, x.faded or y.faded)
        return Adjoint(self.b.apply("add", self._settled(x), self._settled(y)))

    def add(self, value: Op, adjoint: Adjoint) -> None:
        if value not in self.activity:
            return
        adjoint = adjoint._replace(value=self.b.cast(adjoint.value, gradient_type(value.dtype)))
        if value.kind == "arg":
            self._add_to(value.attr, adjoint)
        elif self._places.get((value.block, self.nesting.stretch[value])) is self.b.block:
            self._adjoints[value] = self._plus(self._adjoints.get(value), adjoint)
        else:
            self._add_to(value, adjoint)

    def _take(self, value: Op) -> Adjoint | None:
        adjoint = self._adjoints.pop(value, None)
        slot = self._sums.pop(value, None)
        return self._plus(adjoint, Adjoint(self.b.get(slot))) if slot else adjoint

    def _unless(self, condition: Op, adjoint: Adjoint) -> Adjoint:
        if adjoint.dead:
            return adjoint._replace(dead=self.b.apply("or", adjoint.dead, condition))
        return Adjoint(self._settled(Adjoint(adjoint.value, condition)))

    def _through(
        self, adjoint: Adjoint, slope: Slope, values: tuple[Op, ...], is_product: bool = False
    ) -> Adjoint:
        """A run of products is tested for 0 only once: 0 * inf there is NaN on the way forward."""
        b, asked = self.b, list[Op]()

        def operand(place: int) -> Term:
            asked.append(self.primal(values[place]))
            return Term(b, b.cast(asked[-1], gradient_type(asked[-1].dtype)))

        gradient = Term(b, adjoint.value)
        scaled = slope(gradient, Primals(operand)).op
        finite = all(x.constant is not None and 0 < abs(x.constant) < math.inf for x in asked)
        if finite or (is_product and adjoint.dead and not adjoint.faded):
            return adjoint._replace(value=scaled)
        zero = gradient.eq(0).op
        dead = b.apply("or", adjoint.dead, zero) if adjoint.dead else zero
        return Adjoint(scaled, dead, not is_product)

    def _value(self, op: Op, adjoint: Adjoint) -> None:
        b, args = self.b, op.args
        if op.kind in ("get", "result"):
            self._add_to(op.attr, adjoint)
        elif op.kind == "load":
            self._load(op, self._settled(adjoint))
        elif op.kind in ("cast", "from_bits"):
            self.add(args[0], adjoint)
        elif op.kind == "select":
            condition = self.primal(args[0])
            self.add(args[1], self._unless(b.apply("not", condition), adjoint))
            self.add(args[2], self._unless(condition, adjoint))
        elif op.kind == "sloped":
            for value, slope in zip(args[1::2], args[2::2], strict=True):
                if value in self.activity:
                    self.add(value, self._through(adjoint, lambda g, v: g * v.a, (slope,)))
        else:
            for place, rule in enumerate(SLOPES[op.kind]):
                if args[place] not in self.activity:
                    continue
                own = adjoint
                if op.kind in ("min", "max"):
                    pair = [self.primal(args[k]) for k in (place, 1 - place)]
                    own = self._unless(b.apply("lt", *pair[:: 1 if op.kind == "max" else -1]), own)
                is_product = op.kind in ("mul", "fma")
                self.add(args[place], self._through(own, rule, (*args, op), is_product))

    def _load(self, load: Op, gradient: Op) -> None:
        b, offset = self.b, load.args[0]
        changing = {offset, *self.nesting.around(offset)}
        steady = [loop for loop in self.nesting.loops(load) if loop not in changing]
        if not steady or self.source.writes[load.attr]:
            self._hand_in(load, gradient)
            return
        total, ran = Slot(gradient.type), Slot(bool_.scalar)
        self._waiting[steady[-1]].append((load, total, ran))
        b.set(total, b.apply("add", b.get(total), gradient))
        b.set(ran, b.const(True, bool_))

    def _hand_in(self, load: Op, gradient: Op) -> None:
        if load.attr.space == "global":
            self.sink.add(load, gradient, lambda: self._offset(load))
        else:
            add_in_place(
                self.b, self.parameters.gradient(load.attr), self._offset(load), gradient, load.site
            )

    def _write(self, write: Op) -> None:
        b, buffer = self.b, buffer_of(write)
        gradients, offset = self.parameters.gradient(buffer), self._offset(write)
        if buffer in self.activity.active and write.args[-1] in self.activity:
            self.add(write.args[-1], Adjoint(b.load(gradients, offset, site=write.site)))
        if write.kind == "store" and buffer in self.activity.cleared:
            b.store(gradients, offset, b.const(0, gradients.dtype), site=write.site)

    def _by_hand(self, op: Op) -> None:
        b, block = self.b, op.blocks[0]
        keys = [key for key in self._sums if isinstance(key, tuple) and key[0] is op.attr]
        seeds = {key: self._emptied(key, self._sums[key].type.dtype) for key in keys}
        tests = (b.apply("ne", seed, b.const(0, seed.type)) for seed in seeds.values())
        if not seeds:
            return
        own = set(block.walk())
        passed = [x for x in block.ops if x.kind == "pass_back"]
        outer = {x: self.primal(x) for inner in block.walk() for x in _read(inner) if x not in own}
        with self._only_if(reduce(lambda x, y: b.apply("or", x, y), tests)):
            made = {x for x in own if x.kind not in ("seed", "pass_back")}
            copier = Copier(b, made, outer.__getitem__)
            for seed in (x for x in block.ops if x.kind == "seed"):
                copier.values[seed] = b.cast(
                    seeds.get(seed.attr) or b.const(0, seed.type), seed.dtype
                )
            copier.block(block)
            for each in passed:
                self.add(each.args[0], Adjoint(copier.value(each.args[1])))


def _read(op: Op) -> tuple[Op, ...]:
    return op.args[1:] if op.kind == "pass_back" else op.args
