"""Flattens structured control flow into steps, so that a group can stop or split at any of them."""

from __future__ import annotations

from dataclasses import dataclass, field

import numpy as np

from rooftile.backends.sim.groups import Group, Step, Steps, Wait
from rooftile.backends.sim.handlers import HANDLERS
from rooftile.backends.sim.spinning import SpinWatch
from rooftile.backends.sim.tracing import traced
from rooftile.ir.nodes import Block, Label, Op, Program
from rooftile.ir.numerics import Values


@dataclass(eq=False)
class _Target:
    """A place ahead, which is known only once the steps before it are."""

    at: int = -1
    jumps: list[int] = field(default_factory=list)


class _Flattener:
    def __init__(self) -> None:
        self.code = Steps()
        self.exits: dict[Label, _Target] = {}

    def add(self, step: Step, op: Op | None = None) -> None:
        self.code.steps.append(step)
        self.code.ops.append(op)

    def jump(self, target: _Target) -> None:
        target.jumps.append(len(self.code.steps))
        self.add(lambda group: group.jump(target.at))

    def place(self, target: _Target) -> None:
        at = target.at = len(self.code.steps)
        self.code.jumps.update(dict.fromkeys(target.jumps, at))
        self.add(lambda group: group.join(at))

    def block(self, block: Block) -> None:
        for op in block.ops:
            match op.kind:
                case "if":
                    self.branch(op)
                case "for":
                    self.count(op)
                case "loop":
                    self.repeat(op)
                case "scope":
                    end = self.exits[op.attr] = _Target()
                    self.block(op.blocks[0])
                    self.place(end)
                case "break":
                    self.jump(self.exits[op.attr])
                case _:
                    self.add(traced(op, HANDLERS[op.kind](op)), op)

    def branch(self, op: Op) -> None:
        (condition,), otherwise, end = op.args, _Target(), _Target()
        self.add(lambda group: group.keep(group.values[condition], otherwise.at), op)
        self.block(op.blocks[0])
        if op.blocks[1].ops:
            self.jump(end)
        self.place(otherwise)
        if op.blocks[1].ops:
            self.block(op.blocks[1])
            self.place(end)

    def count(self, op: Op) -> None:
        (start, stop, step), (body,), end = op.args, op.blocks, _Target()
        top = len(self.code.steps) + 1

        def enter(group: Group) -> None:
            values = group.values
            trips = _trips(values[start], values[stop], values[step])
            values[op], values[body] = values[start], (0, trips)
            group.keep(trips > 0, end.at)

        def again(group: Group) -> None:
            values = group.values
            done, trips = values[body]
            values[op], values[body] = values[op] + values[step], (done + 1, trips)
            group.next = top
            group.keep(trips > done + 1, end.at)

        self.add(enter, op)
        self.block(body)
        self.add(again, op)
        self.place(end)

    def repeat(self, op: Op) -> None:
        watch = SpinWatch(op)
        top = len(self.code.steps) + 1

        def again(group: Group) -> Wait | None:
            group.next = top
            return watch.check(group)

        self.add(watch.start)
        self.block(op.blocks[0])
        self.add(again, op)


def _trips(start: Values, stop: Values, step: Values) -> Values:
    """The length of each range. Testing the counter instead would go wrong where it overflows."""
    low, high = np.where(step > 0, start, stop), np.where(step > 0, stop, start)
    distance = high.astype(np.uint64) - low.astype(np.uint64)
    pace = np.abs(step.astype(np.int64)).astype(np.uint64)
    return np.where(low < high, (distance - 1) // pace + 1, 0)


def flatten(program: Program) -> Steps:
    flattener = _Flattener()
    flattener.block(program.body)
    return flattener.code
