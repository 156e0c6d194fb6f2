"""Stored winners: what one holds, and which one answers a call."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from rooftile.runtime import store
from rooftile.runtime.device import Device
from rooftile.tune.definition import Definition
from rooftile.tune.effort import Effort
from rooftile.tune.naming import digest
from rooftile.tune.problem import Key, Problem
from rooftile.tune.record import Record

_FORMAT = "2"  # part of every key, so that another layout of a result is a miss
_NEIGHBOURS = 3


@dataclass(frozen=True)
class Result:
    key: Key
    fingerprint: str  # the Definition's; "" once the winner's IR is known to have changed
    ranking: list[str]  # names of the configs that passed their check, best first
    barred: list[str]  # those that failed or were wrong
    # Another shape in the bucket may rightly have other configs and other IR. So those are judged
    # only on a call just like the one that was tuned.
    witness: str  # that call's `Problem.exact()`
    configs: str
    kernels: list[str]  # IR fingerprints of the winner's launches
    checked: list[str]  # those of every launch that has passed a check, at any shape
    written: list[str]  # the arrays that candidates wrote
    updated: list[str]  # those among them whose old contents mattered
    repeatable: bool  # whether no memory's old contents did, so that a call can simply start again
    record: Record


def _encode(result: Result) -> dict[str, Any]:
    return vars(result) | {"key": vars(result.key), "record": result.record._data()}


def _decode(data: dict[str, Any] | None) -> Result | None:
    if data is None:
        return None
    try:
        key = Key(**data["key"] | {"sizes": tuple(data["key"]["sizes"])})
        return replace(Result(**data), key=key, record=Record._from_data(data["record"]))
    except (KeyError, TypeError):  # another version's, found by a scan
        return None


class Results:
    """One function's. They are also kept in memory, since the store may be read-only."""

    def __init__(self, definition: Definition) -> None:
        self._definition = definition
        self._known: dict[tuple[str, str], dict[str, Result]] = {}
        self._earlier: dict[tuple[str, str], list[Result]] = {}

    def _memory(self, device: Device) -> dict[str, Result]:
        return self._known.setdefault((store.location(), device._identity), {})

    def address(self, device: Device, key: Key) -> str:
        """With the fingerprint, so that two tunings of one function don't displace each other."""
        definition = self._definition
        return digest(_FORMAT, device._identity, definition.group, definition.fingerprint, key.text)

    def _scan(self, device: Device) -> list[Result]:
        """Under any fingerprint, oldest first."""
        stored = store.scan("tuning", device=device._identity, group=self._definition.group)
        return list(filter(None, map(_decode, stored)))

    def _outdated(self, device: Device, keys: list[Key]) -> list[Result]:
        place = store.location(), device._identity
        if place not in self._earlier:  # once: every new shape of an untuned function asks
            self._earlier[place] = self._scan(device)[::-1]
        return [result for key in keys for result in self._earlier[place] if result.key == key]

    def _answers(self, result: Result | None, effort: Effort | None) -> bool:
        if result is None or effort is None:
            return result is not None
        current = result.fingerprint == self._definition.fingerprint
        return current and Effort(result.record.effort)._covers(effort)

    def find(self, problem: Problem, effort: Effort | None) -> Iterator[Result]:
        """The results that answer at `effort`, the exact key's first. None: then outdated ones."""
        memory, keys = self._memory(problem.device), problem.keys(effort or Effort.MINIMAL)
        for key in keys:
            result = memory.get(key.text)
            if not self._answers(result, effort):
                stored = _decode(store.get("tuning", self.address(problem.device, key)))
                # A store that could not be told may still hold a winner that we know is outdated.
                if stored and not (result and stored.record == result.record):
                    result = memory[key.text] = stored
            if result and self._answers(result, effort):
                yield result
        if effort is None:
            yield from self._outdated(problem.device, keys)

    def put(self, device: Device, result: Result) -> None:
        self._memory(device)[result.key.text] = result
        store.put(
            "tuning",
            self.address(device, result.key),
            _encode(result),
            device=device._identity,
            group=self._definition.group,
            label=f"{self._definition.name}({result.key.text})",
        )

    def outdate(self, device: Device, result: Result) -> None:
        """It stays in the store, for `off` and `frozen`."""
        if self._memory(device).get(result.key.text) is result:
            self.put(device, replace(result, fingerprint=""))

    def favourites(self, device: Device, key: Key) -> list[str]:
        """The best configs of the nearest key that has been tuned."""
        others = [
            result
            for result in (*self._memory(device).values(), *self._scan(device))
            if result.fingerprint == self._definition.fingerprint
            and len(result.key.sizes) == len(key.sizes)
        ]

        def distance(result: Result) -> tuple[bool, float]:
            pairs = zip(result.key.sizes, key.sizes, strict=True)
            octaves = sum(abs(math.log2(abs(a) + 1) - math.log2(abs(b) + 1)) for a, b in pairs)
            return result.key.kind != key.kind, octaves

        return min(others, key=distance).ranking[:_NEIGHBOURS] if others else []
