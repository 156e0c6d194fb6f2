"""Turns a rewritten function's calls, branches and exits into IR. `rewrite.py` shows the calls.

Python runs straight through the function. After an exit `trace.alive` is False, and rewritten code
skips statements until the path merges again. Each statement passes the variables that it assigns,
and takes back their merged values.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from types import CellType, FunctionType
from typing import Any, Protocol

from rooftile.errors import CompileError
from rooftile.ir.nodes import Block, Label, Op
from rooftile.language.core.arithmetic import truth
from rooftile.language.core.trace import MAX_CALL_DEPTH, Trace, active
from rooftile.language.core.values import op_of
from rooftile.language.flow.merging import UNSET, Edge, Unset, join
from rooftile.language.watching.watch import Watch

Values = Sequence[Any]


class Consumer(Protocol):
    """A loop over a generator, with the variables that it assigns."""

    def state(self) -> Values: ...
    def adopt(self, state: Values) -> None: ...


class Variables:
    """Some variables of a running function, given as a lambda that lists them.

    Closures and generators may use them between two of the function's statements, so they are read
    and written in place.
    """

    def __init__(self, listing: Any) -> None:
        stand_ins = tuple(map(CellType, listing.__closure__ or ()))
        self.cells = FunctionType(listing.__code__, {}, closure=stand_ins)()

    def get(self) -> Values:
        return [cell.cell_contents for cell in self.cells]

    def set(self, values: Values) -> None:
        for cell, value in zip(self.cells, values, strict=True):
            cell.cell_contents = value


class Exit:
    """The point that a `return`, `break` or `continue` goes to.

    Ops are wrapped in a scope only once some exit turns out to depend on run-time values.
    """

    def __init__(self, trace: Trace, watch: Callable[[], Watch | None]) -> None:
        self.trace = trace
        self.home = trace.builder.block
        self.label = Label()
        self.edges: list[Edge] = []
        self.start = 0  # the first op in `home` that holds a break
        self.start_watch = watch
        self.watches: list[Watch | None] = []

    def take(self, values: Values) -> None:
        b = self.trace.builder
        b.effect("break", attr=self.label)
        if not self.edges:
            self.start, self.watches = len(self.home.ops) - 1, []
        # What follows a run-time exit is under run-time control flow too. Nothing follows one that
        # is taken on every path.
        if b.block is not self.home:
            self.watches += [None if self.edges else self.start_watch(), Watch(values=values)]
        self.edges.append((b.block, values))
        self.trace.exits.append(self)
        self.trace.alive = False

    def close(self, values: Values) -> Values:
        """Merge the exits with the path that arrives in order, whose variables are `values`."""
        trace, home = self.trace, self.home
        if not self.edges:
            return values
        trace.exits[:] = [other for other in trace.exits if other is not self]
        if not trace.alive and self.edges[-1][0] is home:  # that break would only fall through
            home.ops.pop()
            values = self.edges.pop()[1]
            trace.alive = True
        if not self.edges:
            return values
        for watch in filter(None, self.watches):
            watch.verify()
        body = Block()
        body.ops, home.ops[self.start :] = home.ops[self.start :], []
        for op in body.ops:
            op.block = body
        for other in dict.fromkeys(trace.exits):
            if other.home is home:
                other.start = min(other.start, self.start)
            other.edges[:] = [(body if block is home else block, v) for block, v in other.edges]
        trace.builder.append(Op("scope", attr=self.label, blocks=(body,)))
        edges = [*self.edges, *([(body, values)] if trace.alive else [])]
        trace.alive = True
        return join(edges)


class Frame:
    """One call of a rewritten function.

    A generator that a `for` consumes runs that loop's body at each `yield`, inside its own control
    flow. So the variables of the consumer ride along with its own through every merge.
    """

    def __init__(self, uses: Any, arguments: Values, nonlocals: Any, generator: bool) -> None:
        trace = self.trace = active("an @rt.function's own inner function")
        self.consumer: Consumer | None = None
        self.nonlocals = Variables(nonlocals)
        self.generator = generator
        if generator:
            if trace.consumer and trace.consumer.iterable.gi_frame is sys._getframe(1):
                trace.consumer.hosted = True
                self.consumer, trace.consumer = trace.consumer, None
        else:
            trace.depth += 1
        if trace.depth > MAX_CALL_DEPTH:
            raise CompileError(
                f"calls are nested more than {MAX_CALL_DEPTH} deep. Calls are inlined, so "
                "recursion must end at compile time: use a loop"
            )
        trace.count_iteration()
        self.outermost = trace.depth == 1 and not generator  # nothing runs after a kernel's return
        self.exit = Exit(trace, lambda: None if self.outermost else Watch(uses, arguments))
        self.resumed(None)

    @property
    def alive(self) -> bool:
        return self.trace.alive

    def gather(self, own: Values) -> Values:
        consumer = self.consumer
        return [*own, *consumer.state()] if consumer else own

    def scatter(self, values: Values, count: int) -> Values:
        """Hand the consumers their part of `values`, and give this frame's own `count`."""
        if consumer := self.consumer:
            consumer.adopt(values[count:])
        return values[:count]

    def return_(self, value: Any) -> None:
        if self.outermost and value is not None:
            raise CompileError("a kernel cannot return a value. Store it in a tensor")
        self.exit.take(self.gather([value, *self.nonlocals.get()]))

    def close(self) -> Any:
        self.trace.depth -= not self.generator
        if not self.generator:
            self._require_block(self.exit.home)
        own = [None, *self.nonlocals.get()]
        result, *nonlocals = self.scatter(self.exit.close(self.gather(own)), len(own))
        self.nonlocals.set(nonlocals)
        if isinstance(result, Unset):
            raise result.error("the return value")
        return result

    def _require_block(self, block: Block) -> None:
        if self.trace.builder.block is not block:
            raise CompileError(
                "an exception left run-time control flow and was caught, which would happen for "
                "every unit. Test the condition with `if`"
            )

    def yielding(self, value: Any) -> Any:
        if not self.consumer and self.flow != (self.trace.builder.block, len(self.trace.exits)):
            raise CompileError(
                "a generator that yields under run-time control flow can only be consumed "
                "directly by a `for` statement. Do that, or loop with rt.unroll in the generator"
            )
        return value

    def resumed(self, sent: Any) -> Any:
        self.flow = (self.trace.builder.block, len(self.trace.exits))
        return sent

    def mark(self) -> tuple[int, int, Block]:
        return self.trace.builder.count, len(self.trace.exits), self.trace.builder.block

    def leave_block(self, keyword: str, mark: tuple[int, int, Block]) -> None:
        """After a `try` or `with`, whose clean-up and handlers run at compile time only."""
        self._require_block(mark[2])
        exits = self.trace.exits[mark[1] :]
        runtime_exit = any(block is not e.home for e in exits for block, _ in e.edges)
        emitted = self.trace.builder.count - mark[0] > len(exits)
        if runtime_exit or (keyword == "try" and emitted):
            raise CompileError(
                f"`{keyword}` only works around compile-time code. "
                "Move the run-time work out of it, and test conditions with `if`"
            )


class Branch:
    """One `if`. Where the condition is known, only one arm runs, and nothing is emitted."""

    def __init__(self, frame: Frame | None, test: Any, values: Values, uses: Any = None) -> None:
        condition = truth(test)
        self.op: Op | None = None
        self.then = condition is not False
        self.otherwise = condition is not True
        if self.then and self.otherwise:
            trace = self.trace = active()
            self.frame = frame
            self.before = frame.gather(values) if frame else values
            self.watch = Watch(uses, values)
            self.edges: list[Edge] = []
            self.outer = trace.builder.block
            self.op = trace.builder.control("if", op_of(condition))
            self._open(self.op.blocks[0])

    def _open(self, block: Block) -> None:
        self.trace.builder.block, block.open = block, True

    def _end_arm(self, values: Values) -> None:
        trace = self.trace
        self.watch.verify()
        if trace.alive:
            self.edges.append((trace.builder.block, self._all(values)))
        trace.builder.block.open = False
        trace.builder.block, trace.alive = self.outer, True

    def _all(self, own: Values) -> Values:
        return self.frame.gather(own) if self.frame else own

    def _own(self, values: Values, count: int) -> Values:
        return self.frame.scatter(values, count) if self.frame else values

    def switch(self, values: Values) -> Values:
        """End the first arm, and give the variables that the second starts with."""
        if self.op is None:
            return values
        self._end_arm(values)
        self._open(self.op.blocks[1])
        return self._own(self.before, len(values))

    def merge(self, values: Values) -> Values:
        if self.op is None:
            return values
        self._end_arm(values)
        self.trace.alive = bool(self.edges)
        return self._own(join(self.edges), len(values)) if self.edges else values


def leave_if(test: Any, way_out: Exit, values: Values) -> None:
    branch = Branch(None, test, ())
    if branch.then:
        way_out.take(values)
    branch.switch(())
    branch.merge(())


def choose(test: Any, yes: Callable[[], Any], no: Callable[[], Any]) -> Any:
    """`yes() if test else no()`."""
    branch = Branch(None, test, [UNSET], lambda: (yes, no))
    if not (branch.then and branch.otherwise):
        return yes() if branch.then else no()
    branch.switch([yes()])
    [result] = branch.merge([no()])
    if isinstance(result, Unset):
        raise result.error("this expression")
    return result
