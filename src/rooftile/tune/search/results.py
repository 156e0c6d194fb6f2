"""Stored winners: what one holds, and which one answers a call."""

from __future__ import annotations

import math
import time
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

from rooftile.runtime import store
from rooftile.runtime.device import Device
from rooftile.runtime.store.keys import Address, label, numbers_only
from rooftile.tune.check.coverage import Check
from rooftile.tune.check.problem import Key, TuningProblem
from rooftile.tune.effort import Effort
from rooftile.tune.keys.definition import Definition
from rooftile.tune.record import Record
from rooftile.tune.search import load

_FAVOURITES = 3
_NEIGHBOURS = 12  # keys on either side, by size, among which the nearest is sought
_MOST_OUTDATED = 8
_LOADED_PAUSE_SECONDS = 30.0


@dataclass(frozen=True)
class Result:
    key: Key
    fingerprint: str  # the Definition's; "" once the winner's IR is known to have changed
    names: list[str]  # of the configs of the record's candidates
    ranking: list[str]  # those that passed their check, best first
    barred: list[str]  # those that failed or were wrong
    # Another shape in the bucket may rightly have other configs and other IR. So those are judged
    # only on a call just like the one that was tuned.
    tuned_call: str  # that call's `TuningProblem.exact`
    configs: str
    kernels: list[str]  # IR fingerprints of the winner's launches
    checked: list[str]  # those of every launch that has passed a check, at any shape
    checks: dict[str, list[Check]]  # by config
    written: list[str] | None  # the places of the arrays that candidates wrote, if that is known
    updated: list[str]  # those among them whose old contents mattered
    repeatable: bool  # whether no memory's old contents did, so that a call can simply start again
    short: bool  # whether some candidate found no memory
    record: Record  # as it is stored, without the caller's text
    reasons: dict[str, str] = field(default_factory=dict)  # in full, by config. Never stored

    @property
    def provisional(self) -> bool:
        return self.short or self.record.loaded


def _encode(result: Result) -> dict[str, Any]:
    data = {name: value for name, value in vars(result).items() if name not in ("key", "reasons")}
    record = result.record._data()
    record["winner"] = numbers_only(record["winner"])
    for candidate in record["candidates"]:
        candidate["config"] = numbers_only(candidate["config"])
    checks = {name: list(map(vars, made)) for name, made in result.checks.items()}
    return data | {"sizes": result.key.sizes, "checks": checks, "record": record}


def _decode(data: dict[str, Any] | None, key: Key) -> Result | None:
    if data is None:
        return None
    try:
        checks = {name: [Check(**c) for c in made] for name, made in data["checks"].items()}
        fields = {name: value for name, value in data.items() if name != "sizes"}
        record = Record._from_data(data["record"])
        fields.update(key=key, checks=checks, record=record)
        return Result(**fields)
    except (KeyError, TypeError):
        return None


@dataclass
class _Memory:
    """What this process knows of one function on one device, since the store may be read-only."""

    results: dict[Key, Result] = field(default_factory=dict)
    outdated: dict[Key, list[Result]] = field(default_factory=dict)
    latest: deque[Result] = field(default_factory=lambda: deque(maxlen=2 * _NEIGHBOURS))
    has_finer: dict[Key, bool] = field(default_factory=dict)  # whether the store has, of its kind
    retries: dict[Key, tuple[float, int]] = field(default_factory=dict)  # when next, and how many
    tuned_finely: bool = False  # whether this process has stored a result under a finer key


class Results:
    """One function's."""

    def __init__(self, definition: Definition) -> None:
        self._definition = definition
        self._known: dict[tuple[str, str], _Memory] = {}

    def _memory(self, device: Device) -> _Memory:
        place = store.location(), device._identity
        return self._known.get(place) or self._known.setdefault(place, _Memory())

    def _address(self, device: Device, key: Key) -> Address:
        return Address.of(device._identity, self._definition.group, key.text, key.kind, key.sizes)

    def row_key(self, device: Device, key: Key) -> str:
        """With the fingerprint, so that two tunings of one function don't displace each other."""
        return self._address(device, key).row_key(self._definition.fingerprint)

    def _answers(self, result: Result | None, effort: Effort | None) -> bool:
        if result is None or effort is None:
            return result is not None
        current = result.fingerprint == self._definition.fingerprint
        return current and Effort(result.record.effort)._covers(effort)

    def _has_finer(self, device: Device, key: Key) -> bool:
        """Asked once, so that a new shape of a known key need not open the store."""
        known = self._memory(device).has_finer
        if key not in known:
            prefix = " ".join((*self._address(device, key)[:2], "fine"))
            known[key] = bool(store.starting_with("tuning", prefix, 1))
        return known[key]

    def has_finer(self, device: Device, key: Key, effort: Effort) -> bool:
        """Whether a result of an effort above this one may answer some of the calls on this key."""
        if effort is Effort.FULL:
            return False
        return self._memory(device).tuned_finely or self._has_finer(device, key)

    def find(self, problem: TuningProblem, effort: Effort | None) -> Iterator[Result]:
        """The results that answer at `effort`, the exact key's first. None: then outdated ones."""
        device, keys = problem.device, problem.keys(effort or Effort.MINIMAL)
        memory, coarsest = self._memory(device), keys[-1]
        settled = self._answers(memory.results.get(coarsest), effort) or (
            effort is None and coarsest in memory.outdated
        )
        fine = not settled or self._has_finer(device, coarsest)
        for key in keys:
            result = memory.results.get(key)
            if not self._answers(result, effort) and (fine or key is coarsest):
                stored = _decode(store.get("tuning", self.row_key(device, key)), key)
                # A store that could not be told may still hold a winner that we know is outdated.
                if stored and not (result and stored.record.seconds == result.record.seconds):
                    result = memory.results[key] = stored
            if result and self._answers(result, effort):
                yield result
        if effort is None:
            for key in keys if fine else [coarsest]:
                yield from self._outdated(device, key, keep=key is coarsest)

    def _outdated(self, device: Device, key: Key, *, keep: bool) -> list[Result]:
        """Under any fingerprint, newest first."""
        known = self._memory(device).outdated
        if found := known.get(key):
            return found
        prefix = self._address(device, key).row_key("")
        stored = store.starting_with("tuning", prefix, _MOST_OUTDATED).values()
        found = [result for data in stored if (result := _decode(data, key))]
        if found or keep:
            known[key] = found
        return found

    def put(self, device: Device, result: Result) -> None:
        memory, definition = self._memory(device), self._definition
        memory.results[result.key] = result
        memory.latest.append(result)
        memory.tuned_finely |= Effort(result.record.effort)._covers(Effort.EXTENSIVE)
        shown = label(definition.id or definition.name, result.key.text)
        store.put(
            "tuning",
            self.row_key(device, result.key),
            _encode(replace(result, record=replace(result.record, key=shown))),
            device=device._identity,
            group=definition.group,
            label=shown,
        )

    def outdate(self, device: Device, result: Result) -> None:
        """It stays in the store, for `off` and `frozen`."""
        known = self._memory(device).results.get(result.key)
        if known and known.record.seconds == result.record.seconds:
            self.put(device, replace(known, fingerprint=""))

    def retry_time(self, device: Device, result: Result) -> float:
        """When a provisional result is next worth tuning again, by `time.monotonic`."""
        return self._memory(device).retries.get(result.key, (0.0, 0))[0]

    def postpone(self, device: Device, result: Result) -> None:
        """The pauses double, so a lasting load or shortage costs few tunings."""
        retries = self._memory(device).retries
        count = retries.get(result.key, (0.0, 0))[1]
        pause = 10 * result.record.seconds * bool(count) if result.short else _LOADED_PAUSE_SECONDS
        retries[result.key] = time.monotonic() + pause * 2 ** min(count, 20), count + 1

    def is_due(self, device: Device, result: Result) -> bool:
        if not result.provisional or time.monotonic() < self.retry_time(device, result):
            return False
        if result.short or load.is_quiet():
            return True
        self.postpone(device, result)
        return False

    def favourites(self, device: Device, key: Key) -> list[str]:
        """The best configs of the nearest key that has been tuned."""
        address, fingerprint = self._address(device, key), self._definition.fingerprint
        others = [
            (result.key.kind == key.kind, result.key.sizes, result.ranking)
            for result in self._memory(device).latest.copy()
            if result.fingerprint == fingerprint and result.key != key
        ]
        near = store.around("tuning", address.row_key(""), _NEIGHBOURS)
        for row_key, data in near.items():
            ours = row_key.startswith(address.function) and data["fingerprint"] == fingerprint
            if ours and not row_key.startswith(address.row_key("")):
                others.append((address.kind in row_key, data["sizes"], data["ranking"]))

        def distance(other: tuple[bool, tuple[int, ...], list[str]]) -> tuple[bool, float]:
            pairs = zip(other[1], key.sizes, strict=True)
            octaves = sum(abs(math.log2(abs(a) + 1) - math.log2(abs(b) + 1)) for a, b in pairs)
            return not other[0], octaves

        alike = [other for other in others if len(other[1]) == len(key.sizes)]
        return min(alike, key=distance)[2][:_FAVOURITES] if alike else []
