"""The memory that a launch list works in, and the steps that fill and check it.

A replay has an array of 8-byte words, and one of slots for Python objects. The description of the
call's arguments fills the first of each. Every word has bounds, and those are the list's guards.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from enum import IntEnum
from typing import Any, NamedTuple

LEAST, GREATEST = -(1 << 63), (1 << 63) - 1


class Step(IntEnum):
    """In a list, a step is its code, its length in words, and then the fields that are named here.

    Until COMMIT, a step that fails only means that the list does not apply.
    """

    # Three words: target, left, right. It fails on an overflow, or if the target leaves its bounds.
    ADD = 0
    MULTIPLY = 1
    DIVIDE = 2  # rounds down. The divisor is positive
    MODULO = 3
    MAXIMUM = 4
    FLOAT_ADD = 5
    FLOAT_SUBTRACT = 6
    FLOAT_MULTIPLY = 7
    FLOAT_DIVIDE = 8
    FLOAT_LESS = 9
    FLOAT_EQUAL = 10
    TO_FLOAT = 11
    ROUND_TO_F32 = 12
    BITS_OF_F32 = 13
    APART = 14  # the start and the end of one span, and those of another: they do not meet
    MATCH = 15  # slot, two constants: the slot holds the first, or the second says that it fits
    TEST = 16  # slot, function, arguments: as CALL, and the result is true
    ASK = 17  # word, whether it is a float, function, arguments: the result, within its bounds
    CALL = 18  # slot, function, arguments
    TUPLE = 19  # slot, items
    DESCRIBE = 20  # a tuple's slot, an index, the first word and its end, the same of slots
    ADDRESS = 21  # word, slot: where a NumPy array or a DeviceView starts
    DROP = 22  # slot
    COMMIT = 23
    LAUNCH = 24  # a back end's `i1 (ptr step, ptr words, ptr slots)`, and then what that reads
    RETURN = 25  # argument
    NEW_TENSOR = 26  # slot, word for its address, torch's table, type, device, extents' words
    COUNT = 27  # the address of a countdown, and what to take off. It fails if nothing is left


# An argument of a step is an index times four, plus one of these.
SLOT, CONSTANT, INT, FLOAT = range(4)


class ObjectSlot(NamedTuple):
    number: int


class Worksheet:
    def __init__(self) -> None:
        self.words: list[int] = []  # as they are in this call
        self.least: list[int] = []
        self.greatest: list[int] = []
        self.slots = 0
        self.constants: list[object] = [None]  # the list's own code takes the first place
        self.guards: list[int] = []  # the steps that may fail, which come before all others
        self.steps = self.guards  # where other steps go, for now
        self._known: dict[Any, int] = {}  # the words that hold constants, and results of steps

    def word(self, value: int, *, varies: bool) -> int:
        self.words.append(value)
        self.least.append(LEAST if varies else value)
        self.greatest.append(GREATEST if varies else value)
        return len(self.words) - 1

    def fixed_words(self, values: Sequence[int]) -> int:
        """The first of a run of words that never vary."""
        self.words += values
        self.least += values
        self.greatest += values
        return len(self.words) - len(values)

    def word_with(self, value: int) -> int:
        if (word := self._known.get(value)) is None:
            word = self._known[value] = self.word(value, varies=False)
        return word

    def slot(self) -> ObjectSlot:
        self.slots += 1
        return ObjectSlot(self.slots - 1)

    def constant(self, value: object) -> int:
        self.constants.append(value)
        return len(self.constants) - 1

    def add(self, step: Step, *fields: int) -> None:
        self.steps += (step, len(fields) + 2, *fields)

    @contextmanager
    def adding_to(self, steps: list[int]) -> Iterator[None]:
        before, self.steps = self.steps, steps
        try:
            yield
        finally:
            self.steps = before

    def compute(self, step: Step, left: int, right: int, value: int) -> int:
        """The word that holds the result, which in this call is `value`."""
        if (word := self._known.get(key := (step, left, right))) is None:
            word = self._known[key] = self.word(value, varies=True)
            self.guards += (step, 5, word, left, right)
        return word

    def require_apart(self, *ends: int) -> None:
        if ends not in self._known:
            self._known[ends] = 0
            self.guards += (Step.APART, 6, *ends)

    def argument(self, x: object) -> int:
        if type(x) is ObjectSlot:
            return 4 * x.number + SLOT
        return x._as_argument() if isinstance(x, Symbol) else 4 * self.constant(x) + CONSTANT

    def call(self, function: object, *arguments: object, step: Step = Step.CALL) -> ObjectSlot:
        fields = [self.argument(x) for x in (function, *arguments)]
        self.add(step, (slot := self.slot()).number, *fields)
        return slot

    def tuple_of(self, items: Sequence[object]) -> object:
        """As an argument of a step."""
        if not any(type(x) is ObjectSlot or isinstance(x, Symbol) for x in items):
            return tuple(items)
        fields = [self.argument(x) for x in items]
        self.add(Step.TUPLE, (slot := self.slot()).number, *fields)
        return slot

    def ask(
        self, function: Callable[..., Any], arguments: Sequence[object], word: int, is_float: bool
    ) -> None:
        fields = [self.argument(x) for x in (function, *arguments)]
        self.guards += (Step.ASK, len(fields) + 4, word, is_float, *fields)


class Symbol:
    """A number that may differ in another call of the same list. `value` is this call's."""

    __slots__ = ("sheet", "value")

    sheet: Worksheet
    value: Any

    def pin(self) -> Any:
        """The value, which the list then requires."""
        raise NotImplementedError

    def _as_argument(self) -> int:
        raise NotImplementedError
