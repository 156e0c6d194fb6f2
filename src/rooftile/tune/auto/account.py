"""One key in this process: its calls, and the order of configs that keeps its bits the same."""

from __future__ import annotations

import atexit
import os
from collections.abc import Hashable
from dataclasses import asdict
from typing import Any, NamedTuple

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


class AccountName(NamedTuple):
    """The same for a function that is made again, as by a factory or by `cloudpickle`."""

    folder: str
    row: str  # where the store has the key while it is untuned
    clock: int  # its id: the seconds of two clocks don't add up


class Account:
    def __init__(self, result: Result, clock: object, *, is_stored: bool, has_finer: bool) -> None:
        self.result = result  # the latest that is known
        self.is_stored = is_stored
        self.order = result.ranking  # the names of the configs that calls try first
        self.ran: dict[str, Hashable] = {}  # the sum orders of the configs that have, by name
        # The first answer for each finer key, if the store had any when this one was first used.
        self.finer: dict[Key, Result | None] | None = {} if has_finer else None
        self.obstacle = ""  # why no slice can run
        self.countdown = Countdown(self._note_list)
        self._clock = clock  # so that no other gets its id
        self._recording_seconds = 0.0  # of the longest list that has this key
        self._calls, self._seconds = 0, 0.0  # that `result` does not know of

    @property
    def is_open(self) -> bool:
        """Whether a slice may yet come."""
        usage = self.result.usage
        return usage is not None and usage.distance > 0 and not self.obstacle

    @property
    def usage(self) -> Usage:
        """As of the last `restart`."""
        return (self.result.usage or Usage()).after(self._calls, self._seconds)

    @property
    def overhead(self) -> float:
        """The seconds that a turn costs besides its slice. A takeover records once more."""
        return 2 * self._recording_seconds

    def take_usage(self) -> Usage:
        """The same, for a new `result` that will hold it."""
        usage, self._calls = self.usage, 0
        return usage

    def keeps_bits(self, sum_order: Hashable) -> bool:
        """Whether a config of this order could take over."""
        return all(each == sum_order for each in self.ran.copy().values())

    def calls_until_slice(self, usage: Usage) -> float:
        return 0 if "budget" in disabled.rules else usage.calls_until_slice(self.overhead)

    def note_call(self, seconds: float) -> None:
        """One that no list made. 0 if it was not timed."""
        self._calls += 1
        self._seconds = min(filter(None, (self._seconds, seconds)), default=0.0)
        if not self.countdown.has_run_out:
            self.restart()

    def restart(self, at_least: int = 1) -> None:
        """Count the replays so far, and have the lists expire when a slice is paid for."""
        self._calls += self.countdown.restart(NEVER)
        if self.is_open:
            usage = self.usage
            wanted = self.calls_until_slice(usage) if usage.seconds else _UNTIMED_CALLS
            self._calls += self.countdown.restart(int(min(max(wanted + 1, at_least), NEVER)))

    def _note_list(self, actions: int) -> None:
        if actions * _RECORDING_SECONDS > self._recording_seconds:
            self._recording_seconds = actions * _RECORDING_SECONDS
            self.restart()

    def hand_over(self, name: str) -> None:
        """Put this config first, in every list too."""
        self.order = [name, *(each for each in self.order if each != name)]
        old, self.countdown = self.countdown, Countdown(self._note_list)
        self._calls += old.end()
        self.restart()

    def _added_to(self, data: dict[str, Any]) -> dict[str, Any]:
        usage, self._calls = Usage(**data["usage"]).after(self._calls, self._seconds), 0
        return data | {"usage": asdict(usage)}

    def _forget_calls(self) -> None:
        self.restart()
        self._calls = 0
        self.restart()


accounts: dict[AccountName, Account] = {}


@atexit.register
def store_usage() -> None:
    """So that short processes add up."""
    by_store: dict[str, dict[str, store.Revision]] = {}
    for name, each in accounts.copy().items():
        each.restart()
        if each.is_open and each._calls * each.usage.seconds >= _WORTH_STORING_SECONDS:
            by_store.setdefault(name.folder, {})[name.row] = each._added_to
    for folder, revisions in by_store.items():
        with settings(cache_dir=folder):
            store.revise("tuning", revisions)


def _leave_calls_to_the_parent() -> None:
    for each in accounts.values():
        each._forget_calls()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_leave_calls_to_the_parent)
