"""One key in this process: its calls, and the order of configs that keeps its bits the same."""

from __future__ import annotations

import atexit
import os
from collections.abc import Callable, Hashable
from dataclasses import asdict
from functools import cache
from typing import Any

from rooftile.runtime import store
from rooftile.runtime.lists.countdown import NEVER, Countdown
from rooftile.runtime.settings import settings
from rooftile.tune.check.problem import Key
from rooftile.tune.search.results import Result
from rooftile.tune.search.rules import disabled
from rooftile.tune.usage import Usage

_RECORDING_SECONDS = 1e-3  # for each launch of a list
_WORTH_STORING_SECONDS = 1e-3
_UNTIMED_CALLS = 64


class _Turns(Countdown):
    def __init__(self, on_list: Callable[[int], None]) -> None:
        super().__init__()
        self._on_list = on_list

    def note_list(self, actions: int) -> None:
        self._on_list(actions)


class Account:
    def __init__(self, result: Result, row: str, *, is_stored: bool, has_finer: bool) -> None:
        """`row` is where the store has the key while it is untuned."""
        self.result = result  # the latest that is known
        self.is_stored = is_stored
        self.order = result.ranking  # the names of the configs that calls try first
        self.sum_orders: set[Hashable] = set()  # of the configs that have run
        # The first answer for each finer key, if the store had any when this one was first used.
        self.finer: dict[Key, Result | None] | None = {} if has_finer else None
        self.obstacle = ""  # why no slice can run
        self.countdown = _Turns(self._note_list)
        self.recording_seconds = 0.0  # of the longest list that has this key
        self._calls, self._seconds = 0, 0.0  # that `result` does not know of
        self._place, self._row, self._process = store.location(), row, os.getpid()

    @property
    def is_open(self) -> bool:
        """Whether a slice may yet come."""
        usage = self.result.usage
        return usage is not None and usage.distance > 0 and not self.obstacle

    @property
    def usage(self) -> Usage:
        """As of the last `restart`."""
        return (self.result.usage or Usage()).after(self._calls, self._seconds)

    def take_usage(self) -> Usage:
        """The same, for a new `result` that will hold it."""
        usage, self._calls = self.usage, 0
        return usage

    def calls_until_slice(self, usage: Usage) -> float:
        if "budget" in disabled.rules:
            return 0
        return usage.calls_until_slice(2 * self.recording_seconds)  # a takeover records again

    def note_call(self, seconds: float) -> None:
        """One that no list made. 0 if it was not timed."""
        self._calls += 1
        self._seconds = min(filter(None, (self._seconds, seconds)), default=0.0)
        if not self.countdown.has_run_out:
            self.restart()
        _store_at_exit().add(self)

    def restart(self, at_least: int = 1) -> None:
        """Count the replays so far, and have the lists expire when a slice is paid for."""
        self._calls += self.countdown.restart(NEVER)
        if self.is_open:
            usage = self.usage
            wanted = self.calls_until_slice(usage) if usage.seconds else _UNTIMED_CALLS
            self._calls += self.countdown.restart(int(min(max(wanted + 1, at_least), NEVER)))

    def _note_list(self, actions: int) -> None:
        if actions * _RECORDING_SECONDS > self.recording_seconds:
            self.recording_seconds = actions * _RECORDING_SECONDS
            self.restart()

    def hand_over(self, name: str) -> None:
        """Put this config first, in every list too."""
        self.order = [name, *(each for each in self.order if each != name)]
        old, self.countdown = self.countdown, _Turns(self._note_list)
        self._calls += old.end()
        self.restart()

    def _added_to(self, data: dict[str, Any]) -> dict[str, Any]:
        return data | {"usage": asdict(Usage(**data["usage"]).after(self._calls, self._seconds))}


@cache
def _store_at_exit() -> set[Account]:
    accounts: set[Account] = set()
    atexit.register(_store_usage, accounts)
    return accounts


def _store_usage(accounts: set[Account]) -> None:
    """So that short processes add up."""
    by_store: dict[str, dict[str, store.Revision]] = {}
    for each in accounts.copy():
        each.restart()
        worth = each._calls * each.usage.seconds >= _WORTH_STORING_SECONDS
        if worth and each.is_open and each._process == os.getpid():
            by_store.setdefault(each._place, {})[each._row] = each._added_to
    for place, revisions in by_store.items():
        with settings(cache_dir=place):
            store.revise("tuning", revisions)
