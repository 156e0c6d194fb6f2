"""What a trace does with small arrays and rows, and what follows from it once the trace is whole.

Ops that mark the events stand in the program until then, so they move as control flow is built.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import NoReturn

from rooftile.errors import CompileError, KernelIndexError
from rooftile.ir.messages import Site
from rooftile.ir.nodes import Buffer, Op, Slot
from rooftile.ir.types import bool_
from rooftile.language.core.aliasing import Aliasing, ArrayEvent
from rooftile.language.core.row_loads import load_at_origins
from rooftile.language.core.rows import Length, check_at_launch
from rooftile.language.core.trace import Trace, active


class ArrayLog:
    def __init__(self, trace: Trace) -> None:
        self.trace = trace
        self.events: dict[Op, ArrayEvent] = {}
        self.slots: set[Slot] = set()  # of the arrays
        self.reloads: dict[Op, Op] = {}  # each `if` that reloads a merged view, with its read
        self.loads: dict[Op, tuple[Op, list[Op]]] = {}  # each with its view's origin and checks
        self.merged: dict[Op, list[Op]] = {}  # the loads and checks for each copy of a view
        self.constants: dict[object, Callable[[bool], None]] = {}  # told whether one is written
        self._checks: dict[Op, Length] = {}
        self._mark = Slot(bool_.scalar)

    @staticmethod
    def current() -> ArrayLog:
        trace = active("an array")
        log = trace.audits.get(ArrayLog) or trace.audits.setdefault(ArrayLog, ArrayLog(trace))
        assert isinstance(log, ArrayLog)
        return log

    def note(self, event: ArrayEvent) -> Op:
        b = self.trace.builder
        for verify in self.constants.values() if event.kind == "read" else ():
            verify(False)  # a change may be undone before the trace ends
        self.events[op := b.get(self._mark)] = event
        b.count -= 1
        return op

    def origin(self, buffer: Buffer) -> Op:
        """Mark where a view is made."""
        op = self.note(ArrayEvent("new", None))
        self.events[op] = ArrayEvent("copy", op, buffer)
        return op

    def require(self, need: Length, name: str) -> Op:
        """Check the length of a row of the tensor `name`."""
        trace, extent = self.trace, need.extent
        axis = (
            f"axis {extent.attr[1]} of {name}" if extent.kind == "extent" else f"a view of {name}"
        )
        wanted = f"{'just' if need.exact else 'at least'} {need.count}"
        parts = f"the kernel needs {wanted} elements along {axis}, which has ", extent
        trace.report("check", [need.holds(trace.builder)], parts, KernelIndexError)
        self._checks[check := trace.builder.block.ops[-1]] = need
        return check

    def __call__(self) -> None:
        """The audit, which refuses what would differ from NumPy and drops what is not needed."""
        program = self.trace.program
        ops = list(program.body.walk())
        events = {op: self.events[op] for op in ops if op in self.events}
        dropped = {op for op in ops if op.kind == "get" and op.attr is self._mark}
        copies = [event for event in events.values() if event.kind == "copy"]
        linked = {x for event in copies for x in (event.array, event.source)}
        found = Aliasing(program.body, events, linked)
        for read, write in found.stale.items():
            self._refuse(events[read].site, write)
        written = {other for others in found.shared.values() for other in others}
        for constant, verify in self.constants.items():
            verify(constant in written)
        dropped.update(op for op, read in self.reloads.items() if read not in found.outdated)
        dropped.update(self._unused(events))
        kept = {op: self._checks[op] for op in ops if op in self._checks and op not in dropped}
        moved = check_at_launch(program, kept)
        early: defaultdict[Op, list[Op]] = defaultdict(list)
        for op in ops:
            if op in self.loads and op.kind == "load" and op not in found.outdated:
                origin, checks = self.loads[op]
                if origin in events and moved.issuperset(checks):
                    early[origin].append(op)
        load_at_origins(program, early, self.trace.checked)
        self._drop(dropped | moved)
        unread = self.slots - {op.attr for op in program.body.walk() if op.kind == "get"}
        self._drop({op for op in ops if op.kind == "set" and op.attr in unread})

    def _unused(self, events: dict[Op, ArrayEvent]) -> Iterable[Op]:
        """Load nothing for a merged view that is never read. Give the checks of any not used."""
        b, sources = self.trace.builder, defaultdict(list)
        for event in events.values():
            sources[event.array].append(event.source)

        def behind(*kinds: str) -> set[object]:
            found = {event.array for event in events.values() if event.kind in kinds}
            pending = list(found)
            while pending:
                pending += (fresh := set(sources[pending.pop()]) - found)
                found |= fresh
            return found

        read, used = behind("read"), behind("read", "write")
        for copy, made in self.merged.items():
            for op in made if copy in events else ():
                if op.kind == "check" and events[copy].array not in used:
                    yield op
                elif op.kind == "load" and events[copy].array not in read:
                    zero = b.const(0, op.type)
                    op.kind, op.args = "select", (b.const(True, bool_), zero, zero)
                    op.attr = op.site = None

    def _drop(self, ops: set[Op]) -> None:
        for block in {op.block for op in ops}:
            assert block is not None
            block.ops = [op for op in block.ops if op not in ops]

    def _refuse(self, read: Site | None, write: object) -> NoReturn:
        assert isinstance(write, Site)
        error = CompileError(
            "a run-time choice or a reshape decides whether this array is also the one that is "
            f"changed in place at {write.brief}. Part them with .copy(), or write `v = v + w` for "
            "`v += w`"
        )
        self.trace.refusal = error, read or write
        raise error
