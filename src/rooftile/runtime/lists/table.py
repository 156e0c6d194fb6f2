"""The launch lists that one function keeps, and the way into them.

result = lists.replay(current.stamp, current.thread_limit, *arguments)
if result is MISS:
    result = lists.run(function, *arguments)
"""

from __future__ import annotations

from collections.abc import Callable
from enum import Enum
from functools import cache
from typing import Any

import numpy as np

from rooftile.errors import DeviceError, LaunchError
from rooftile.runtime import forking, registry
from rooftile.runtime.lists.assembly import LaunchList, assemble
from rooftile.runtime.lists.description import Undescribable, array_words
from rooftile.runtime.lists.index import ListIndex
from rooftile.runtime.lists.planning import SpareMemory
from rooftile.runtime.lists.reading import ListRules
from rooftile.runtime.lists.recorder import Recorder, Test, passes
from rooftile.runtime.observe import counters
from rooftile.runtime.settings import current, recorded_by

_MOST_TYPES = 256
_HINTS_PER_LIST = 32  # so that few calls share one, and have to ask the index
_MOST_HINT_BITS = 17


class _Outcome(Enum):
    MISS = "no list applies"


MISS = _Outcome.MISS
_changing = forking.lock()


@cache
def _interpreter() -> Callable[[tuple[object, ...]], Callable[..., Any]] | None:
    """What makes a table's native entry. None where the CPU's back end does not run."""
    try:
        return registry.device("cpu")._list_interpreter()  # type: ignore[attr-defined,no-any-return]
    except DeviceError:
        return None


def _hint_bits(lists: int) -> int:
    return min(max(8, (lists * _HINTS_PER_LIST).bit_length()), _MOST_HINT_BITS)


def _new_record(words: int, slots: int, lists: int) -> np.ndarray[Any, Any]:
    """The interpreter's `layouts.TABLE`. Its hints remember a call's list by the call's hash."""
    record = np.zeros(3 + (1 << _hint_bits(lists)), np.int64)
    record[:3] = words, slots, 64 - _hint_bits(lists)
    return record


class LaunchLists:
    def __init__(
        self, rules: ListRules, most_lists: int = 1024, spares: SpareMemory | None = None
    ) -> None:
        self.rules, self._most_lists = rules, most_lists
        self._spares = spares or SpareMemory(1 << 20)
        self._index = ListIndex()
        self._tests: set[Test] = set()
        self._record = _new_record(0, 0, 0)
        self.replay: Callable[..., Any] = self._enter

    def __len__(self) -> int:
        return len(self._index.lists)

    def _enter(self, *roots: Any) -> Any:
        """The first call after a change. One that is never repeated so loads no interpreter."""
        if not self._index.lists or (entry := _interpreter()) is None:
            return MISS
        with _changing:
            index, handling_of = self._index, self.rules.handlings.get
            shelf = self._record, index.lists, index.families(), handling_of, array_words, MISS
            replay = self.replay = entry(shelf)
        return replay(*roots)

    def run(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """Call a function of the library's, and record it if nothing else is."""
        if current.recorder is None and not current.observed and current.tape is None:
            recorder = Recorder(self.rules)
            try:
                stand_ins = self.read(recorder, arguments)
                with recorded_by(recorder):
                    result = function(*stand_ins)
                return self.keep(recorder, result)
            except (Undescribable, LaunchError, TypeError):
                # With the caller's own objects, an odd argument works, or the error describes it.
                if recorder.actions or not recorder.may_start_again:
                    raise
        return function(*arguments)

    def read(self, recorder: Recorder, arguments: tuple[Any, ...]) -> list[Any]:
        if len(self.rules.handlings) > _MOST_TYPES:  # they may be classes that nothing else needs
            self.rules.handlings.clear()
            self.clear()
        stamps = current.stamp, current.thread_limit
        stand_ins = recorder.read_arguments((*stamps, *arguments))
        for stamp in stand_ins[:2]:
            hash(stamp)  # which pins it
        return stand_ins[2:]

    def keep(self, recorder: Recorder, result: Any) -> Any:
        """Keep the list of a finished recording, and give this call's result."""
        built, now = recorder.built(result)
        recorder.finish()
        counters["recorded"] += 1
        if recorder.lasts:
            self._add(assemble(recorder, built, self._spares))
        return now

    def _add(self, new: LaunchList) -> None:
        stale = {test for test in self._tests.copy() if not passes(test)}
        with _changing:
            if stale:
                lists = [each for each in self._index.lists if stale.isdisjoint(each.tests)]
                self._index, self.replay = ListIndex(lists), self._enter
            if stale or len(self._tests) > self._most_lists:
                self._tests = {test for each in self._index.lists for test in each.tests}
            index = self._index
            if index.add(new) if len(self) < self._most_lists else index.displace(new):
                self.replay = self._enter
            self._tests |= new.tests
            words, slots, shift = self._record[:3].tolist()
            if new.words > words or new.slots > slots or _hint_bits(len(self)) > 64 - shift:
                # A replay under way has its memory already, so it keeps the old record.
                self._record = _new_record(max(words, new.words), max(slots, new.slots), len(self))
                self.replay = self._enter

    def clear(self) -> None:
        with _changing:
            self._index, self._tests, self.replay = ListIndex(), set(), self._enter
