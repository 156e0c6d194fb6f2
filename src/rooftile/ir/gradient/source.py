"""What holds of a program that is being differentiated, whichever arguments need gradients."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from itertools import product
from typing import TypeAlias, TypeVar

from rooftile.ir.analyses.atomics import ACCESSES, buffer_of
from rooftile.ir.analyses.ownership import Ownership, Structure
from rooftile.ir.gradient.nesting import Nesting, is_pure
from rooftile.ir.nodes import Buffer, Label, Op, Program, Scalar, Slot

Node: TypeAlias = Op | Slot | Buffer | Scalar  # whatever holds numbers
_Held = TypeVar("_Held", bound=Node)
_MOST_PAIRS = 5000  # of one array's accesses, past which any two are taken to meet


def node_of(value: Op) -> Node:
    found: Node = value.attr if value.kind == "arg" else value
    return found


def reached(starts: Iterable[_Held], edges: Callable[[_Held], Iterable[_Held]]) -> set[_Held]:
    found = set(pending := list(starts))
    while pending:
        for node in edges(pending.pop()):
            if node not in found:
                found.add(node)
                pending.append(node)
    return found


class SourceProgram:
    def __init__(self, program: Program) -> None:
        self.program = program
        self.nesting = nesting = Nesting(program)
        self.structure = Structure(program)
        self.ownership = Ownership(self.structure, lambda leaf: None)
        self.loads: defaultdict[Buffer, list[Op]] = defaultdict(list)
        self.writes: defaultdict[Buffer, list[Op]] = defaultdict(list)
        self.sets: defaultdict[Slot, list[Op]] = defaultdict(list)
        self.breaks: defaultdict[Label, list[Op]] = defaultdict(list)
        self.by_hand: dict[Op, Op] = {}  # for each `result`, the op that gives its derivative
        self.in_hand: set[Op] = set()  # the ops of such derivatives
        self._checks: defaultdict[Op, list[Op]] = defaultdict(list)  # by the index
        latest: dict[Label, Op] = {}
        for op in nesting.ops:
            if op.kind in ACCESSES:
                (self.loads if op.kind == "load" else self.writes)[buffer_of(op)].append(op)
            elif op.kind == "set":
                self.sets[op.attr].append(op)
            elif op.kind == "break":
                self.breaks[op.attr].append(op)
            elif op.kind == "check" and op.args[0].kind == "in_range":
                self._checks[op.args[0].args[0]].append(op)
            elif op.kind == "by_hand":
                latest[op.attr] = op
                self.in_hand.update(op.blocks[0].walk())
            elif op.kind == "result" and op.attr[0] in latest:
                self.by_hand[op] = latest[op.attr[0]]
        written = [buffer for buffer, ops in self.writes.items() if ops]
        self.written = [buffer for buffer in written if buffer.space == "global"]
        # The arrays of which a unit may load, or store over, what it has written.
        self.reread = {x for x in written if x.space == "local" or self._meet(x, self.loads[x])}
        self.rewritten = {
            x
            for x in written
            if x in self.reread
            or self._meet(x, [op for op in self.writes[x] if op.kind == "store"])
        }
        self.inputs: defaultdict[Node, list[Node]] = defaultdict(list)  # floats only
        self.users: defaultdict[Node, list[Node]] = defaultdict(list)
        for op in nesting.ops:
            for value, node in self._flows(op) if op not in self.in_hand else ():
                self.inputs[node].append(value)
                self.users[value].append(node)

    def _flows(self, op: Op) -> Iterator[tuple[Node, Node]]:
        """Pairs of a float and of one that it is a term of."""
        given, target = op.args, node_of(op)
        if op.kind == "set":
            target = op.attr
        elif op.kind in ("store", "atomic"):
            given, target = op.args[-1:], buffer_of(op)
            if op.kind == "atomic" and op.dtype.is_float:
                yield target, op
            if not buffer_of(op).dtype.is_float:
                return
        elif not op.dtype.is_float:
            return
        elif op.kind == "get" or (op.kind == "load" and op.attr in self.reread):
            yield op.attr, op
        elif op.kind == "sloped":
            given = op.args[1::2]
        elif op.kind == "result":
            given = self.arguments(self.by_hand[op]) if op in self.by_hand else ()
        elif op.kind == "copysign":
            given = op.args[:1]
        yield from ((node_of(arg), target) for arg in given if arg.dtype.is_float)

    @staticmethod
    def arguments(by_hand: Op) -> tuple[Op, ...]:
        return tuple(op.args[0] for op in by_hand.blocks[0].ops if op.kind == "pass_back")

    def _meet(self, buffer: Buffer, later: list[Op]) -> bool:
        writes = self.writes[buffer]
        if len(writes) * len(later) > _MOST_PAIRS:
            return True
        return any(self._may_follow(*pair) for pair in product(writes, later))

    def _may_follow(self, first: Op, second: Op) -> bool:
        """Whether one unit may make both accesses, in this order, at one element."""
        nesting = self.nesting
        loops = [loop for loop in nesting.loops(first) if loop in nesting.loops(second)]
        if loops:

            def is_steady(value: Op) -> bool:
                terms = reached([value], lambda op: op.args if is_pure(op) else ())
                return all(is_pure(x) or loops[-1] not in (x, *nesting.around(x)) for x in terms)

            if not self.ownership.in_one_pass(first, second, loops, is_steady):
                return True
        if nesting.order[first] >= nesting.order[second] or nesting.exclusive(first, second):
            return False
        return self.ownership.may_meet(first, second)

    def is_repeatable(self, op: Op) -> bool:
        """Whether it gives the same again, from its operands."""
        return (
            is_pure(op) or op.kind == "result" or (op.kind == "load" and op.attr not in self.reread)
        )

    def guards(self, access: Op) -> list[Op]:
        """The bounds checks of those of its indices that are data."""
        tree = reached(access.args[:1], lambda op: op.args if is_pure(op) else ())
        if not any(op.kind in ("load", "get", "atomic") for op in tree):
            return []
        found = [
            check
            for index in tree
            for check in (self._checks.get(index, ()) if index.block else ())
            if self.nesting.dominates(check, access)
            and _may_bound(check.args[0].args[1], buffer_of(access))
        ]
        return sorted(found, key=self.nesting.order.__getitem__)


def _may_bound(extent: Op, buffer: Buffer) -> bool:
    return extent.kind != "extent" or extent.attr[0].name == buffer.name
