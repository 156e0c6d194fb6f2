"""What a kernel's code has put off, which the code around it must hand in."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import NamedTuple

from rooftile.backends.cpu.codegen.facts import Facts
from rooftile.backends.cpu.codegen.text import Reg
from rooftile.ir.analyses.atomics import Postponement
from rooftile.ir.nodes import Buffer, Op, Program, Scalar
from rooftile.ir.types import DType


class Update(NamedTuple):
    how: str
    dtype: DType
    given: DType  # the type of its operand

    @staticmethod
    def of(atomic: Op) -> Update:
        return Update(atomic.attr[1], atomic.dtype, atomic.args[1].dtype)


@dataclass(frozen=True)
class Total:
    """The variables in which a thread combines the updates of one element, lane by lane."""

    buffer: Buffer
    update: Update
    lanes: int
    offset: Reg
    near: list[Reg]  # used in turn, to hide the latency of a float's add
    near_type: DType
    # For a sum: where `near` goes before its rounding errors grow, or its narrow ints overflow.
    far: list[Reg]
    countdown: Reg | None  # until then


class Destination(NamedTuple):
    """Where a thread's updates of an array go."""

    place: int  # among the kernel's destinations
    how: str | None  # if the array may have private copies: what combines them
    base: Reg  # a variable: the address of element 0, in the array or in a copy. Null: lock
    tag: str
    owned: bool  # whether no two units update one element, so that all threads may update it


@dataclass(frozen=True)
class SlotQueue:
    """Units that have asked a counter for a slot, with what they need in order to use it."""

    counter: Op  # the atomic that they would have run
    length: Buffer  # an atomic on this adds a unit,
    target: Buffer  # this holds the counter's offset,
    columns: list[Buffer]  # and each of these holds one value of each unit
    rest: Program  # what they do with their slots. Its last position is the place in the queue
    first_slot: Scalar  # which `rest` takes as an argument


@dataclass
class UpdateLedger:
    updated: list[Buffer] = field(default_factory=list)  # the arguments that atomics update
    queues: list[SlotQueue] = field(default_factory=list)
    served: list[Facts] = field(default_factory=list)  # each queue's `rest`, once lowered
    totals: dict[Hashable, Total] = field(default_factory=dict)
    destinations: dict[Buffer, Destination] = field(default_factory=dict)
    # A kernel's code may hold several copies of its program.
    _analyses: dict[Program, Postponement] = field(default_factory=dict)
    rows: dict[Program, dict[Op, list[Op]]] = field(default_factory=dict)

    def analysis(self, program: Program) -> Postponement:
        if program not in self._analyses:
            self._analyses[program] = Postponement(program)
        return self._analyses[program]
