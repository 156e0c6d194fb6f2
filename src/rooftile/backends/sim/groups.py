"""Groups of planes that run in lockstep, and the scheduler that takes turns among them.

A batch starts as one group. Units that a branch sends ahead are parked at its target, and rejoin
when the rest arrive. A group is split only when it has to wait: the planes that the wait merely
holds up then go on alone.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import reduce
from typing import Any, TypeAlias

import numpy as np

from rooftile.backends.sim.batch import LANE, PLANE, Batch
from rooftile.backends.sim.memory import Memory
from rooftile.errors import KernelError
from rooftile.ir.nodes import Buffer, Op
from rooftile.ir.numerics import Values


@dataclass(frozen=True)
class Wait:
    """What a step returns when it cannot end yet. It is then run again, until it returns None."""

    units: Values  # the active units that cannot go on
    reason: str  # follows their name in the report of a deadlock


Step: TypeAlias = Callable[["Group"], Wait | None]


@dataclass
class Steps:
    """A program as a flat list of steps."""

    steps: list[Step] = field(default_factory=list)
    ops: list[Op | None] = field(default_factory=list)  # what each step runs or branches for
    jumps: dict[int, int] = field(default_factory=dict)  # the steps that always jump, and where


@dataclass(eq=False)
class Group:
    batch: Batch
    memories: dict[Buffer, Memory]
    code: Steps
    units: Values  # those active, and those parked
    active: Values
    values: dict[object, Any]  # of ops, slots and loops. Entries are replaced, never changed
    parked: dict[int, Values] = field(default_factory=dict)  # by the step where they rejoin
    next: int = 0

    def park(self, units: Values, target: int) -> None:
        self.parked[target] = self.parked[target] | units if target in self.parked else units

    def jump(self, target: int) -> None:
        """Send every active unit ahead."""
        self.park(self.active, target)
        self._resume()

    def keep(self, condition: Values, target: int) -> None:
        """Send ahead the active units whose condition is false."""
        if condition.size == 1:
            if not condition.item():
                self.jump(target)
        elif not (staying := self.active & condition).any():
            self.jump(target)
        elif (leaving := self.active ^ staying).any():
            self.park(leaving, target)
            self.active = staying

    def join(self, target: int) -> None:
        if (parked := self.parked.pop(target, None)) is not None:
            self.active = self.active | parked if self.parked else self.units

    def _resume(self) -> None:
        """Go on with the units parked nearest. In structured code, no others can catch up."""
        self.next = min(self.parked)
        parked = self.parked.pop(self.next)
        self.active = parked if self.parked else self.units

    def only(self, planes: Values) -> Group:
        """A group of some of this one's planes, which goes on from where they are."""
        parked = {at: part for at, units in self.parked.items() if (part := units & planes).any()}
        units, active = self.units & planes, self.active & planes
        group = replace(self, units=units, active=active, values=dict(self.values), parked=parked)
        if not active.any():
            group._resume()
        return group

    def run(self) -> tuple[bool, Wait | None]:
        """Run to the end, or to a wait. Gives whether any step ended, and the wait."""
        steps, moved = self.code.steps, False
        while (at := self.next) < len(steps):
            self.next = at + 1
            if (wait := steps[at](self)) is not None:
                self.next = at
                return moved, wait
            moved = True
        return moved, None


def schedule(group: Group) -> None:
    """Run every unit of the group to its end."""
    batch, groups = group.batch, [group]
    while groups:
        signals = batch.signals
        turns = {group: group.run() for group in groups}
        waits = {group: wait for group, (_, wait) in turns.items() if wait is not None}
        groups = list(waits)
        if groups and signals == batch.signals and not any(moved for moved, _ in turns.values()):
            groups = _split(waits)
            if len(groups) == len(waits):
                raise _deadlock(batch, waits)


def _split(waits: dict[Group, Wait]) -> list[Group]:
    """Free the planes that could end a wait: those of its own cube, as none may wait for others."""
    waiting = reduce(np.logical_or, [wait.units for wait in waits.values()])
    cubes = waiting.any(axis=(PLANE, LANE), keepdims=True)
    groups = []
    for group, wait in waits.items():
        free = np.asarray(cubes & ~wait.units.any(axis=LANE, keepdims=True))
        groups += [group.only(~free), group.only(free)] if (group.units & free).any() else [group]
    return groups


def _deadlock(batch: Batch, waits: dict[Group, Wait]) -> KernelError:
    cube = min(batch.first_cube(wait.units) for wait in waits.values())
    lines = [f"deadlock in {batch.name_cube(cube)}: nothing can go on."]
    for wait in waits.values():
        if batch.first_cube(wait.units) == cube:
            who = "It" if batch.program.over_rank else batch.name_units(wait.units, cube)
            lines.append(f"{who.capitalize()}: {wait.reason}")
    lines.append("A unit may wait only for another plane of its own cube.")
    return KernelError("\n".join(lines))
