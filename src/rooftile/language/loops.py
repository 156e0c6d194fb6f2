"""Turns `for` and `while` into IR, or runs them at compile time."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from types import GeneratorType
from typing import Any

from rooftile.errors import CompileError
from rooftile.ir.nodes import Block, Op
from rooftile.language.control import Branch, Exit, Frame, Values
from rooftile.language.merging import Form, Unset, load, store, store_at, unify
from rooftile.language.trace import active
from rooftile.language.values import Value, known, to_index
from rooftile.language.watch import Watch

MAX_TRACES = 32  # of one loop's body


@dataclass(frozen=True)
class Range:
    """A `range` whose bounds may be run-time values. `unroll` is a hint to the back end."""

    start: Any
    stop: Any
    step: Any = 1
    unroll: int | None = None

    def __iter__(self) -> Iterator[int]:
        bounds = [known(bound) for bound in (self.start, self.stop, self.step)]
        if None in bounds:
            raise CompileError(
                "this range has run-time bounds, so it cannot run at compile time. "
                "Loop over it directly with a `for` statement, or make its bounds rt.Const"
            )
        return iter(range(*bounds))

    def __reversed__(self) -> Any:
        start, stop, step = (Value(op, True) for op in self.bounds())
        last: Any = operator.sub(stop, operator.mod(operator.sub(stop, start), step))
        last = last - step * (last == stop)
        return Range(last, operator.sub(start, step), operator.neg(step))  # type: ignore[arg-type]

    def bounds(self) -> list[Op]:
        trace = active()
        b = trace.builder
        ops = [to_index(v, "a range's bound") for v in (self.start, self.stop, self.step)]
        trace.check(b.apply("ne", ops[2], b.index(0)), "the step of a range is 0")
        return ops


def unroll(iterable: Iterable[Any]) -> Iterator[Any]:
    """Make a `for` run at compile time, with its body repeated for each item."""
    return iter(iterable)


class Loop:
    """One loop statement. Iterating it gives the variables and the item for each run of the body.

    `iterable` is None for a `while`.
    """

    def __init__(self, frame: Frame, iterable: Any, values: Values, uses: Any) -> None:
        self.frame = frame
        self.trace = frame.trace
        self.iterable = iterable
        self.values = values
        self.uses = uses
        self.start_watch: Callable[[], Watch] = lambda: Watch(uses, values)
        self.broken = Exit(self.trace, self.start_watch)

    def __iter__(self) -> Iterator[tuple[Values, Any]]:
        if isinstance(self.iterable, range | Range):
            given = self.iterable
            counted = (
                given if isinstance(given, Range) else Range(given.start, given.stop, given.step)
            )
            return self._run_time(counted)
        return self._compile_time(iter(self.iterable))

    def forever(self) -> Iterator[tuple[Values, Any]]:
        self.finished = Exit(self.trace, lambda: None)
        yield from self._run_time(None)
        self._adopt(self.finished.close(self._state()))

    def _state(self, values: Values | None = None) -> Values:
        return self.frame.gather(self.values if values is None else values)

    def _adopt(self, state: Values) -> Values:
        self.values = self.frame.scatter(state, len(self.values))
        return self.values

    def _body(self, item: Any) -> tuple[Values, Any]:
        start = self.values
        self.continued = Exit(self.trace, lambda: Watch(self.uses, start))
        return start, item

    # What the rewritten body calls.

    def test(self, condition: Any, values: Values) -> bool:
        """Leave a `while` unless `condition` holds."""
        branch = Branch(None, condition, (), lambda: ())
        branch.switch(())
        if branch.otherwise:
            self.finished.take(self._state(values))
        branch.merge(())
        return self.trace.alive

    def break_(self, values: Values) -> None:
        self.broken.take(self._state(values))

    def continue_(self, values: Values) -> None:
        self.continued.take(self._state(values))

    def end_body(self, values: Values) -> None:
        self._adopt(self.continued.close(self._state(values)))

    def close(self, values: Values) -> Values:
        return self._adopt(self.broken.close(self._state(values)))

    def _compile_time(self, items: Iterator[Any]) -> Iterator[tuple[Values, Any]]:
        trace = self.trace
        flow = (trace.builder.block, len(trace.exits))
        if isinstance(items, GeneratorType):
            self.generator, trace.consumer = items, self
        for item in items:
            trace.consumer = None
            trace.count_iteration()
            # A generator may be running this body inside its own run-time loops and branches.
            hosted = hasattr(self, "generator") and flow != (trace.builder.block, len(trace.exits))
            watch = Watch(self.uses, self.values) if hosted and not self.broken.edges else None
            yield self._body(item)
            if watch:
                watch.verify()
            if not trace.alive and not hosted:
                break
        trace.consumer = None

    def _run_time(self, counted: Range | None) -> Iterator[tuple[Values, Any]]:
        """Trace the body until the forms of the carried variables settle."""
        trace, b = self.trace, self.trace.builder
        bounds = counted.bounds() if counted else []
        constants = [op.constant for op in bounds]
        static = bool(counted) and None not in constants and constants[2] != 0
        if static and not range(*constants):
            return
        start, home, exits = self._state(), b.block, len(trace.exits)
        first_op, watch = len(home.ops), self.start_watch()
        forms = [unify([value], eager=True) for value in start]
        for _ in range(MAX_TRACES):
            for form, value in zip(forms, start, strict=True):
                store(form, value)
            loop = b.control("for", *bounds, attr=counted.unroll) if counted else b.control("loop")
            body = loop.blocks[0]
            b.block, body.open = body, True
            self._adopt([load(form) for form in forms])
            yield self._body(Value(loop, True) if counted else None)
            b.block, body.open = home, False
            watch.verify()
            trace.limit_size()
            end = self._state() if trace.alive else None
            settled = forms if end is None else _next_forms(forms, start, end)
            if settled == forms:
                break
            forms, trace.alive = settled, True
            _discard(home, first_op)
            while len(trace.exits) > exits:
                trace.exits.pop().edges.pop()
        else:
            raise CompileError("this loop's variables keep changing type. Cast them to one type")
        if end is not None:
            if static:  # the body has surely run, so what it set last can be read after it
                forms = [
                    unify([last]) if isinstance(form, Unset) else form
                    for form, last in zip(forms, end, strict=True)
                ]
            store_at((body, end), forms)
        trace.alive = counted is not None and (end is not None or not static)
        if trace.alive:
            self._adopt([load(form) for form in forms])


def _next_forms(forms: list[Form], start: Values, end: Values) -> list[Form]:
    wanted = [
        form if isinstance(form, Unset) else unify([first, last], carried=True, eager=True)
        for form, first, last in zip(forms, start, end, strict=True)
    ]
    # A clash may come from another variable's unsettled type, so those are settled first.
    hopeful = [
        old if isinstance(new, Unset) else new for old, new in zip(forms, wanted, strict=True)
    ]
    return wanted if hopeful == forms else hopeful


def _discard(block: Block, first: int) -> None:
    closed = Block()
    for op in block.ops[first:]:
        op.block = closed
    del block.ops[first:]
