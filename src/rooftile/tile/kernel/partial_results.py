"""Refuses a reduction that would cover only a part of its axis without saying so.

A partial result may be a plain number, and go through any arithmetic, loop or branch. So it is
followed through the finished program.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, cast

from rooftile.errors import CompileError
from rooftile.ir.messages import Site
from rooftile.ir.nodes import VOID, Block, Buffer, Label, Op, Slot
from rooftile.language.core.trace import Trace, active
from rooftile.language.core.values import Value, known, to_op
from rooftile.tile.partition.boxes import Int
from rooftile.tile.partition.level import Level


@dataclass(frozen=True)
class _Reduction:
    axis: str
    split: Op  # as `Edge.split`
    results: list[Op]
    site: Site


@dataclass(eq=False)
class Audit:
    """One kernel's reductions. Calling it checks them."""

    trace: Trace
    levels: list[Level] = field(default_factory=list)  # by their bit
    reductions: list[_Reduction] = field(default_factory=list)
    # The ops of stores with `combine=`, each with the axes that its target keeps.
    combining: dict[Op, Sequence[str]] = field(default_factory=dict)
    in_through: bool = False

    @staticmethod
    def current() -> Audit:
        trace = active()
        if Audit not in trace.audits:
            trace.audits[Audit] = Audit(trace)
        return cast(Audit, trace.audits[Audit])

    def bit_of(self, level: Level) -> int:
        if level not in self.levels:
            self.levels.append(level)
        return 1 << self.levels.index(level)

    def reduced(self, axis: str, split: Int, values: Sequence[Any], partial: bool) -> list[Any]:
        """Note the result of a reduction, and give the values to use for it."""
        if self.in_through:
            raise CompileError(
                f"through= sees pieces whose size depends on the device, so it cannot reduce "
                f"{axis!r}. Load the tile, reduce it, and store the result without through="
            )
        if partial or known(split) == 0:
            return list(values)
        b, results = self.trace.builder, []
        for value in values:  # an op of its own, since equal pure ones are shared
            b.set(slot := Slot(value.op.type), to_op(value))
            results.append(b.get(slot))
        self.reductions.append(_Reduction(axis, to_op(split), results, self.trace.site()))
        return [Value(op, value.weak) for op, value in zip(results, values, strict=True)]

    def through(self, function: Callable[..., Any]) -> Callable[..., Any]:
        def guarded(*args: Any) -> Any:
            outer, self.in_through = self.in_through, True
            try:
                return function(*args)
            finally:
                self.in_through = outer

        return guarded

    @contextmanager
    def storing(self, axes: Sequence[str], combines: bool) -> Iterator[None]:
        block, made = self.trace.builder.block, Block()
        first = len(block.ops)
        yield
        if combines:
            made.ops = block.ops[first:]
            self.combining.update(dict.fromkeys(made.walk(), axes))

    def _combines(self, op: Op, axis: str) -> bool:
        return op in self.combining and axis not in self.combining[op]

    def __call__(self) -> None:
        if not self.reductions:
            return
        flow = _Flow(self.trace.program.body)
        for reduction in self.reductions:
            bits = flow.constants_in(reduction.split)
            levels = [level for i, level in enumerate(self.levels) if bits >> i & 1]
            effects = flow.effects(reduction.results) if levels else []
            if not all(self._combines(op, reduction.axis) for op in effects):
                error = CompileError(
                    f"{levels[0]} splits {reduction.axis!r}, so this reduces only one instance's "
                    f"part of it. Keep {reduction.axis!r} in the leaf, or walk it. To work on "
                    'the parts, store a sum with combine="add", or pass partial=True'
                )
                self.trace.refusal = error, reduction.site
                raise error


class _Flow:
    """What depends on what: through operands, slots, local memory and control."""

    def __init__(self, body: Block) -> None:
        self.users: dict[Any, list[Any]] = {}
        self.assigned: dict[Slot, list[Op]] = {}
        scopes: dict[Label, Op] = {}
        for op in body.walk():
            for arg in op.args:
                self._link(arg, op)
            for inner in (inner for block in op.blocks for inner in block.ops):
                self._link(op, inner)
            if op.kind == "scope":
                scopes[op.attr] = op
            elif op.kind == "break":
                self._link(op, scopes[op.attr])
            elif place := _private_place(op):
                self._link(*((op, place) if op.type is VOID else (place, op)))
            if op.kind == "set":
                self.assigned.setdefault(op.attr, []).append(op.args[0])

    def _link(self, source: Any, user: Any) -> None:
        self.users.setdefault(source, []).append(user)

    def constants_in(self, op: Op) -> int:
        """All the bits that a value may have, which only `|`, choices and slots have made."""

        def sources(op: Op) -> Sequence[Op]:
            if op.kind == "get":
                return self.assigned.get(op.attr, ())
            return op.args[1:] if op.kind == "select" else op.args

        bits = 0
        for source in _reached([op], sources):
            bits |= source.attr if source.kind == "const" else 0
        return bits

    def effects(self, results: list[Op]) -> list[Op]:
        """The ops through which these values can be seen from outside the unit."""
        return [
            op
            for op in _reached(results, lambda node: self.users.get(node, ()))
            if isinstance(op, Op) and _is_seen(op) and not _private_place(op)
        ]


def _is_seen(op: Op) -> bool:
    writes = op.kind in ("store", "tile_store", "atomic", "print")
    return writes or (op.kind == "tile_apply" and op.attr.body.has_effects)


def _private_place(op: Op) -> Slot | Buffer | None:
    """The slot or the local memory that an op reads or writes."""
    place: Slot | Buffer = op.attr.buffer if op.kind in ("tile_load", "tile_store") else op.attr
    moves = op.kind.removeprefix("tile_") in ("get", "set", "load", "store")
    return place if moves and (isinstance(place, Slot) or place.space == "local") else None


def _reached(starts: Sequence[Any], following: Callable[[Any], Sequence[Any]]) -> set[Any]:
    seen, pending = set(starts), list(starts)
    while pending:
        fresh = set(following(pending.pop())) - seen
        seen |= fresh
        pending += fresh
    return seen
