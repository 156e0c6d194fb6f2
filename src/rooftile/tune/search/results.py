"""Stored winners: what one holds, and which one answers a call."""

from __future__ import annotations

import math
import time
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from rooftile.runtime import store
from rooftile.runtime.device import Device
from rooftile.runtime.store.keys import Address, label, numbers_only
from rooftile.tune.check.coverage import Check
from rooftile.tune.check.problem import Key
from rooftile.tune.effort import Effort
from rooftile.tune.keys.configs import Config
from rooftile.tune.keys.definition import Definition
from rooftile.tune.record import Record
from rooftile.tune.usage import Usage

_FAVOURITES = 3
_NEIGHBOURS = 12  # keys on either side, by size, among which the nearest is sought
_NEAR_OCTAVES = 3.0  # in all of a key's sizes together: one of a matmul's three is in two arrays
_MOST_OUTDATED = 8
_UNTUNED = " untuned"
_LOADED_PAUSE_SECONDS = 30.0


@dataclass(frozen=True)
class Result:
    key: Key
    fingerprint: str  # the Definition's; "" once the winner's IR is known to have changed
    record: Record  # as it is stored, without the caller's text
    ranking: list[str]  # the names of the configs that passed their check, best first
    names: list[str] = field(default_factory=list)  # of the record's candidates
    barred: list[str] = field(default_factory=list)  # those that failed or were wrong
    # Another shape in the bucket may rightly have other configs and other IR. So those are judged
    # only on a call just like the one that was tuned.
    tuned_call: str = ""  # that call's `TuningProblem.exact`
    configs: str = ""
    kernels: list[str] = field(default_factory=list)  # IR fingerprints of the winner's launches
    checked: list[str] = field(default_factory=list)  # those of every launch that passed a check
    checks: dict[str, list[Check]] = field(default_factory=dict)  # by config
    written: list[str] | None = None  # the places of the arrays that candidates wrote, if known
    updated: list[str] = field(default_factory=list)  # those whose old contents mattered
    repeatable: bool = False  # whether no memory's did, so that a call can simply start again
    short: bool = False  # whether some candidate found no memory
    surprised: bool = False  # whether the winner clearly beat the first config
    usage: Usage | None = None  # only while the key is untuned
    reasons: dict[str, str] = field(default_factory=dict)  # in full, by config. Never stored

    @property
    def effort(self) -> Effort:
        return Effort("balanced" if self.record.effort == "auto" else self.record.effort)

    def in_order(self, configs: list[Config]) -> list[Config]:
        """Those that passed their check, best first, and then those that were never tried."""
        places = {name: place for place, name in enumerate(self.ranking)}
        allowed = [config for config in configs if config.name not in self.barred]
        return sorted(allowed, key=lambda config: places.get(config.name, len(places)))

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
    usage = result.usage and vars(result.usage)
    return data | {"sizes": result.key.sizes, "checks": checks, "record": record, "usage": usage}


def _decode(data: dict[str, Any] | None, key: Key) -> Result | None:
    if data is None:
        return None
    try:
        checks = {name: [Check(**c) for c in made] for name, made in data["checks"].items()}
        fields = {name: value for name, value in data.items() if name != "sizes"}
        record = Record._from_data(data["record"])
        usage = Usage(**data["usage"]) if data.get("usage") else None
        fields.update(key=key, checks=checks, record=record, usage=usage)
        return Result(**fields)
    except (KeyError, TypeError):
        return None


class _Neighbour(NamedTuple):
    other_kind: bool
    octaves: float
    ranking: list[str]
    surprised: bool


@dataclass
class _Memory:
    """What this process knows of one function on one device, since the store may be read-only."""

    results: dict[Key, Result] = field(default_factory=dict)
    outdated: dict[Key, list[Result]] = field(default_factory=dict)
    latest: deque[Result] = field(default_factory=lambda: deque(maxlen=2 * _NEIGHBOURS))
    has_finer: dict[str, bool] = field(default_factory=dict)  # whether the store has, by kind
    retries: dict[Key, tuple[float, int]] = field(default_factory=dict)  # when next, and how many
    untuned: dict[Key, Result] = field(default_factory=dict)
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

    def row_key(self, device: Device, key: Key, *, untuned: bool = False) -> str:
        """With the fingerprint, so that two tunings of one function don't displace each other.

        Nor can a process that has not tuned a key displace the winner of one that has.
        """
        return self._address(device, key).row_key(self._definition.fingerprint + _UNTUNED * untuned)

    def glance(self, device: Device, key: Key) -> tuple[bool, Result | None]:
        """Whether the key may have been tuned, and its stored result from while it was not."""
        row = self.row_key(device, key)
        rows = store.starting_with("tuning", row, 2, touch=True)
        tuned = row in rows or key in self._memory(device).results
        return tuned, _decode(rows.get(row + _UNTUNED), key)

    def _answers(self, result: Result | None, effort: Effort | None) -> bool:
        if result is None or effort is None:
            return result is not None
        current = result.fingerprint == self._definition.fingerprint
        return current and result.effort._covers(effort)

    def _has_finer(self, device: Device, key: Key) -> bool:
        """Asked once, so that a new shape of a known key need not open the store."""
        known = self._memory(device).has_finer
        if key.kind not in known:
            prefix = " ".join((*self._address(device, key)[:2], "fine"))
            known[key.kind] = bool(store.starting_with("tuning", prefix, 1))
        return known[key.kind]

    def has_finer(self, device: Device, key: Key, effort: Effort) -> bool:
        """Whether a result of an effort above this one may answer some of the calls on this key."""
        if effort is Effort.FULL:
            return False
        return self._memory(device).tuned_finely or self._has_finer(device, key)

    def find(self, device: Device, keys: list[Key], effort: Effort | None) -> Iterator[Result]:
        """Those that answer at `effort`, the finest first. None: then untuned and outdated ones."""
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
            yield from filter(None, [memory.untuned.get(coarsest)])
            for key in keys if fine else [coarsest]:
                yield from self._outdated(device, key, keep=key is coarsest)

    def _outdated(self, device: Device, key: Key, *, keep: bool) -> list[Result]:
        """Under any fingerprint, newest first."""
        known = self._memory(device).outdated
        if found := known.get(key):
            return found
        prefix = self._address(device, key).row_key("")
        stored = store.starting_with("tuning", prefix, _MOST_OUTDATED, touch=True).values()
        found = [result for data in stored if (result := _decode(data, key))]
        if found or keep:
            known[key] = found
        return found

    def put(self, device: Device, result: Result) -> None:
        memory, definition = self._memory(device), self._definition
        shown = label(definition.id or definition.name, result.key.text)
        if untuned := bool(result.usage):
            memory.untuned[result.key] = result
        else:
            memory.results[result.key] = result
            memory.latest.append(result)
            memory.tuned_finely |= result.effort._covers(Effort.EXTENSIVE)
        store.put(
            "tuning",
            self.row_key(device, result.key, untuned=untuned),
            _encode(replace(result, record=replace(result.record, key=shown))),
            device=device._identity,
            group=definition.group,
            label=shown + _UNTUNED * untuned,
        )
        if definition.ranked and not untuned:
            memory.untuned.pop(result.key, None)
            store.revise("tuning", {self.row_key(device, result.key, untuned=True): lambda _: None})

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
        from rooftile.tune.search import load

        if result.short or load.is_quiet():
            return True
        self.postpone(device, result)
        return False

    def favourites(self, device: Device, key: Key) -> list[str]:
        """The best configs of the nearest key that has been tuned."""
        nearest = min(self._neighbours(device, key), default=None)
        return nearest.ranking[:_FAVOURITES] if nearest else []

    def near_winner(self, device: Device, key: Key) -> str | None:
        """That of a key next to this one, if it clearly beat the first config there."""
        nearest = min(self._neighbours(device, key), default=None)
        if nearest and not nearest.other_kind and nearest.octaves <= _NEAR_OCTAVES:
            return nearest.ranking[0] if nearest.surprised else None
        return None

    def _neighbours(self, device: Device, key: Key) -> Iterator[_Neighbour]:
        address, fingerprint = self._address(device, key), self._definition.fingerprint
        others = [
            (result.key.kind == key.kind, result.key.sizes, result.ranking, result.surprised)
            for result in self._memory(device).latest.copy()
            if result.fingerprint == fingerprint and result.key != key
        ]
        near = store.around("tuning", address.row_key(""), _NEIGHBOURS, ending=fingerprint)
        for row_key, data in near.items():
            ours = row_key.startswith(address.function) and data["fingerprint"] == fingerprint
            if ours and not row_key.startswith(address.row_key("")):
                alike = address.kind in row_key
                others.append((alike, data["sizes"], data["ranking"], data.get("surprised", False)))
        for alike, sizes, ranking, surprised in others:
            if len(sizes) == len(key.sizes) and ranking:
                pairs = zip(sizes, key.sizes, strict=True)
                octaves = sum(abs(math.log2(abs(a) + 1) - math.log2(abs(b) + 1)) for a, b in pairs)
                yield _Neighbour(not alike, octaves, ranking, surprised)
