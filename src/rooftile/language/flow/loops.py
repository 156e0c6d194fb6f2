"""Turns `for` and `while` into IR, or runs them at compile time."""

from __future__ import annotations

import gc
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from types import CodeType, GeneratorType
from typing import Any

from rooftile.errors import CompileError
from rooftile.ir.nodes import Block, Op
from rooftile.language.core.arithmetic import truth
from rooftile.language.core.trace import active, tracing
from rooftile.language.core.values import Value, known, plain_text, static_int, to_index
from rooftile.language.flow.control import Exit, Frame, Values, Variables, leave_if
from rooftile.language.flow.merging import (
    Form,
    Unset,
    after_a_pass,
    as_started,
    carried_on,
    load,
    refitted,
    store,
    store_at,
    unify,
)
from rooftile.language.watching.watch import Watch

MAX_TRACES = 32  # of one loop's body
MAX_UNROLL_BY = 256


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

    def __bool__(self) -> bool:
        raise CompileError("this range has run-time bounds, so no truth yet. Compare the bounds")

    def __reversed__(self) -> Any:
        bounds: list[Any] = [Value(op, True) for op in self.bounds()]
        start, stop, step = bounds
        last = stop - (stop - start) % step
        return Range(last - step * (last == stop), start - step, -step)

    def bounds(self) -> list[Op]:
        trace = active()
        b = trace.builder
        ops = [to_index(v, "a range's bound") for v in (self.start, self.stop, self.step)]
        trace.check(b.apply("ne", ops[2], b.index(0)), "the step of a range is 0")
        return ops


def unroll(iterable: Iterable[Any], *, by: int | None = None) -> Iterable[Any]:
    """Make a `for` run at compile time, with its body repeated for each item.

    With `by`, a loop over a `range` stays at run time, and does that many items in each pass.
    """
    if by is None or tracing.trace is None:
        return iter(iterable)
    times = static_int(by, "`by`")
    if not isinstance(iterable, range | Range) or not 1 <= times <= MAX_UNROLL_BY:
        raise CompileError(f"rt.unroll(..., by=n) takes a range, and n from 1 to {MAX_UNROLL_BY}")
    return Range(iterable.start, iterable.stop, iterable.step, times)


@dataclass(frozen=True)
class _Traced:
    """How the tracing of a run-time loop ended."""

    statement: CodeType
    forms: list[Form]
    end: Values
    inner: list[_Traced]


class Loop:
    """One loop statement. Iterating it gives the item for each run of the body.

    `iterable` is None for a `while`. `variables` lists those that the statement assigns.
    """

    def __init__(self, frame: Frame, iterable: Any, variables: Any, uses: Any) -> None:
        self.frame = frame
        self.trace = frame.trace
        self.iterable = iterable
        self.variables = Variables(variables)
        self.uses = uses
        self.hosted = False  # whether a rewritten generator runs the body, at its `yield`s
        self.inner: list[_Traced] = []  # the run-time loops in its body, as far as it is traced
        self.inner_before: list[_Traced] = []  # and those of the last trace of it
        start = self.variables.get()
        self.start_watch: Callable[[], Watch] = lambda: Watch(uses, start)
        self.broken = Exit(self.trace, self.start_watch)

    def __iter__(self) -> Iterator[Any]:
        given = self.iterable
        if isinstance(given, range):
            given = Range(given.start, given.stop, given.step)
        if isinstance(given, Range):
            return self._run_time(given)
        self.iterable = iter(plain_text(given))
        return self._compile_time()

    def forever(self) -> Iterator[Any]:
        self.finished = Exit(self.trace, lambda: None)
        yield from self._run_time(None)
        self.adopt(self.finished.close(self.state()))

    def state(self) -> Values:
        return self.frame.gather(self.variables.get())

    def adopt(self, state: Values) -> None:
        self.variables.set(self.frame.scatter(state, len(self.variables.cells)))

    def _start_body(self) -> None:
        start = self.variables.get()
        self.continued = Exit(self.trace, lambda: Watch(self.uses, start))

    # What the rewritten body calls.

    def test(self, condition: Any) -> bool:
        """Leave a `while` unless `condition` holds."""
        leave_if(truth(condition) ^ True, self.finished, self.state())
        return self.trace.alive

    def break_(self) -> None:
        self.broken.take(self.state())

    def continue_(self) -> None:
        self.continued.take(self.state())

    def end_body(self) -> None:
        self.adopt(self.continued.close(self.state()))

    def close(self) -> None:
        self.adopt(self.broken.close(self.state()))

    def _compile_time(self) -> Iterator[Any]:
        trace, items = self.trace, self.iterable
        flow = (trace.builder.block, len(trace.exits))
        trace.consumer = self if isinstance(items, GeneratorType) else None
        for item in items:
            trace.consumer = None
            trace.count_iteration()
            # A generator may be running this body inside its own run-time loops and branches.
            inside = self.hosted and flow != (trace.builder.block, len(trace.exits))
            unwatched = inside and not self.broken.edges
            watch = Watch(self.uses, self.variables.get()) if unwatched else None
            self._start_body()
            yield item
            if watch:
                watch.verify()
            if not trace.alive and not inside:
                break
        trace.consumer = None
        if any(block is not self.broken.home for block, _ in self.broken.edges):
            trace.overrun.update({id(source): source for source in _sources(items)})

    def _first_forms(self, start: Values, outer: Loop | None) -> list[Form]:
        """Where the loop around is being traced again, this one starts from what it settled on.

        Otherwise each level of a nest would double the traces of the innermost.
        """
        earlier = outer.inner_before[len(outer.inner) : len(outer.inner) + 1] if outer else []
        for traced in earlier:
            if traced.statement is self.uses.__code__ and len(traced.forms) == len(start):
                self.inner_before = traced.inner
                return list(map(refitted, traced.forms, start, traced.end))
        return [unify([value], eager=True) for value in start]

    def _run_time(self, counted: Range | None) -> Iterator[Any]:
        """Trace the body until the forms of the carried variables settle."""
        trace, b = self.trace, self.trace.builder
        bounds = [] if counted is None else counted.bounds()
        hint = None if counted is None else counted.unroll
        constants = [op.constant for op in bounds]
        static = bool(bounds) and None not in constants and constants[2] != 0
        if static and not range(*constants):
            return
        start, home, exits = self.state(), b.block, len(trace.exits)
        first_op, watch = len(home.ops), self.start_watch()
        outer, sizes = trace.loop, (b.count, trace.unrolled)
        forms = self._first_forms(start, outer)
        for _ in range(MAX_TRACES):
            for form, value in zip(forms, start, strict=True):
                store(form, value)
            loop = b.control("for" if bounds else "loop", *bounds, attr=hint)
            body = loop.blocks[0]
            b.block, body.open = body, True
            self.adopt(entering := [load(form) for form in forms])
            self._start_body()
            trace.loop, self.inner = self, []
            yield Value(loop, True) if bounds else None
            end = list(map(carried_on, entering, self.state())) if trace.alive else None
            trace.loop, self.inner_before = outer, self.inner
            b.block, body.open = home, False
            watch.verify()
            trace.limit_size()
            last = end and list(map(as_started, start, entering, end))
            settled = _next_forms(forms, start, last) if last else forms
            if settled == forms:
                break
            b.count, trace.unrolled = sizes
            forms, trace.alive = settled, True
            _discard(home, first_op)
            while len(trace.exits) > exits:
                trace.exits.pop().edges.pop()
        else:
            raise CompileError("this loop's variables keep changing type. Cast them to one type")
        if outer:
            outer.inner.append(_Traced(self.uses.__code__, forms, end or start, self.inner))
        if end is not None:
            after = list(map(after_a_pass, forms, end)) if static else forms
            pairs = zip(forms, after, strict=True)
            store_at((body, end), [new if isinstance(old, Unset) else old for old, new in pairs])
            forms = after
        trace.alive = counted is not None and (end is not None or not static)
        if trace.alive:
            self.adopt([load(form) for form in forms])


def _sources(items: Iterator[Any]) -> list[Any]:
    """An iterator, and those that it draws on, as a `zip` or an `enumerate` does."""
    parts = [p for r in gc.get_referents(items) for p in (r if isinstance(r, tuple) else [r])]
    inner = [] if isinstance(items, GeneratorType) else parts
    return [items, *(s for part in inner if isinstance(part, Iterator) for s in _sources(part))]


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
