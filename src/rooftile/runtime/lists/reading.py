"""Gives a recording its stand-ins for the arguments, and the words that describe them."""

from __future__ import annotations

import operator
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import numpy as np

from rooftile.errors import Error
from rooftile.runtime import tensors
from rooftile.runtime.device import DeviceView
from rooftile.runtime.lists.description import (
    MOST_WORDS,
    ArgumentForm,
    Handling,
    Undescribable,
    array_words,
    handling_of,
)
from rooftile.runtime.operands import Pinned, is_writeable, pinned_device, to_operand
from rooftile.runtime.outputs import kind_of_array
from rooftile.runtime.symbolic.arrays import MemoryBlock, StandIn
from rooftile.runtime.symbolic.numbers import (
    ComplexNumber,
    Real,
    Size,
    TypedNumber,
    bits_of,
    signed,
)
from rooftile.runtime.symbolic.worksheet import GREATEST, LEAST, ObjectSlot, Step, Symbol, Worksheet

_DEEPEST = 24  # containers within containers, where one may hold itself
_MOST_PLACES = 1 << 14


class Match(NamedTuple):
    """Which objects may take the place of one that is no array, number or container."""

    fits: Callable[[Any], object]
    known: object = None  # one that surely does


class ListRules:
    """How one function's arguments are read, and what earlier recordings saw of them."""

    numbers_vary = False  # if not, a number is symbolic only once it has been seen to change
    as_graph = False  # whether a device should join the launches into one piece of work
    sizes_vary = True  # whether an extent or a stride ever is

    def __init__(self) -> None:
        self.handlings: dict[type, Handling] = {}
        self._seen: dict[Hashable, list[int | None]] = {}

    def handling_of(self, x: Any) -> Handling:
        return handling_of(x)

    def match(self, x: Any) -> Match | None:
        """None if any object of its type will do."""
        raise NotImplementedError

    def check_array(self, x: Any) -> None:
        to_operand(x, "an argument")

    def varied(self, place: Hashable, values: list[int]) -> list[int]:
        """Which of the values at this place are not the same in all recordings so far."""
        if (seen := self._seen.get(place)) is None:
            if len(self._seen) >= _MOST_PLACES:
                self._seen.clear()
            self._seen[place] = list(values)
            return []
        if seen == values:
            return []
        changed = [at for at, value in enumerate(values) if seen[at] != value]
        for at in changed:
            seen[at] = None
        return changed


class Reading:
    def __init__(
        self, rules: ListRules, sheet: Worksheet, allocate: Callable[..., StandIn]
    ) -> None:
        self._rules, self._sheet, self._allocate = rules, sheet, allocate
        self.held: list[object] = []  # whose addresses are among the words
        self.others: list[tuple[ObjectSlot, Any]] = []
        self.rebuilt: dict[int, tuple[ObjectSlot, Any, Any]] = {}  # with the caller's own object
        self.has_symbols = False  # whether anything but addresses varies
        self._matched = 0

    def read(self, x: Any, place: tuple[Hashable, ...]) -> Any:
        """`x`, with stand-ins in it. `place` is the same for what another call has in its place."""
        cls, sheet, rules = type(x), self._sheet, self._rules
        if (handling := rules.handlings.get(cls)) is None:
            handling = rules.handlings[cls] = rules.handling_of(x)
        form = handling.form
        self.held.append(cls)
        if form >= ArgumentForm.NDARRAY:
            return self._array(x, place)
        if len(place) > _DEEPEST or sheet.word(id(cls), varies=False) > MOST_WORDS:
            raise Undescribable("its containers are nested too deeply, or hold too much")
        if form == ArgumentForm.TUPLE:
            sheet.word(len(x), varies=False)
            items = [self.read(item, (*place, at)) for at, item in enumerate(x)]
            assert handling.rebuild is not None
            return x if all(map(operator.is_, items, x)) else handling.rebuild(x, items)
        if form in (ArgumentForm.INT, ArgumentForm.FLOAT):
            return self._number(x, place, form == ArgumentForm.INT)
        if form == ArgumentForm.DICT:
            sheet.word(len(x), varies=False)
            return {
                self._key(key): self.read(item, (*place, key if type(key) is str else at))
                for at, (key, item) in enumerate(x.items())
            }
        if form == ArgumentForm.PARTS:
            slot = sheet.slot()
            parts = self.read(whole := handling.helper(x), (*place, None))
            if handling.rebuild is None:
                return x if parts is whole else ComplexNumber(sheet, parts[0], parts[1], x)
            made = handling.rebuild(x, parts)
            self.rebuilt[id(made)] = slot, x, made
            return made
        if form == ArgumentForm.FLAG:
            sheet.word(int(x), varies=False)
        elif form == ArgumentForm.OTHER:
            self.others.append((sheet.slot(), x))
        return x

    def _key(self, key: Any) -> Any:
        first = len(self._sheet.words)
        self.read(key, ("a key",))
        self._sheet.least[first:] = self._sheet.greatest[first:] = self._sheet.words[first:]
        return key

    def add_matches(self) -> None:
        """The steps for the objects that have been read. No word may come between theirs."""
        sheet = self._sheet
        for slot, x in self.others[self._matched :]:
            if isinstance(x, Symbol):
                raise Undescribable("it holds a number from the recording of another call")
            if match := self._rules.match(x):
                known, fits = sheet.constant(match.known), sheet.constant(match.fits)
                sheet.add(Step.MATCH, slot.number, known, fits)
        self._matched = len(self.others)

    def _number(self, x: Any, place: tuple[Hashable, ...], is_int: bool) -> Any:
        sheet, value = self._sheet, int(x) if is_int else float(x)
        if is_int:
            if not LEAST <= value < 1 << 64:
                raise Undescribable("it holds an int that does not fit 64 bits")
            sheet.word(value > GREATEST, varies=False)
        bits = signed(int(value)) if is_int else bits_of(value)
        varies = self._rules.numbers_vary or bool(self._rules.varied(place, [bits]))
        word = sheet.word(bits, varies=varies)
        if not varies:
            return x
        self.has_symbols = True
        number = Size(sheet, word, 1, int(value) - bits) if is_int else Real(sheet, word, value)
        return TypedNumber(number, x) if isinstance(x, np.generic) else number

    def _array(self, x: Any, place: tuple[Hashable, ...]) -> StandIn:
        sheet, rules = self._sheet, self._rules
        try:
            if isinstance(x, np.ndarray):
                rules.check_array(x)
            operand, *words = array_words(x)
        except Error as error:
            raise Undescribable(str(error)) from error
        rank = len(operand.shape)
        first = sheet.fixed_words([id(type(x)), *words]) + 1 + len(words) - 2 * rank
        sizes = [*operand.shape, *operand.strides]
        for at in rules.varied((place, rank), sizes) if rules.sizes_vary else ():
            sizes[at] = self._free(first + at, 0 if at < rank else LEAST)
            self.has_symbols = True
        block = MemoryBlock(
            kind_of_array(x, operand),
            pinned_device(x) or pinned_device(operand),
            self._allocate,
            first - 1,
            self._free(first - 1, LEAST),
            given=True,
            counts_writes=bool(x._lender if isinstance(x, Pinned) else tensors.torch_of(x)),
            array=sheet.slot(),
            operand=sheet.slot(),
        )
        self.held += (operand.dtype.type, block.device)
        if isinstance(operand, DeviceView):
            writeable, block.misalignment = operand.writeable, operand.offset % 16
            if not hasattr(operand.memory, "address"):
                block.identity = self._free(first - 2, LEAST)
        else:
            writeable, block.aligned = is_writeable(operand), operand.flags.aligned
        if type(x) in tensors.PLAIN:  # the interpreter reads it with no view of ours
            block.operand = None
        return StandIn(block, x, operand, tuple(sizes[:rank]), tuple(sizes[rank:]), writeable)

    def _free(self, word: int, least: int) -> Size:
        self._sheet.least[word], self._sheet.greatest[word] = least, GREATEST
        return Size(self._sheet, word)
