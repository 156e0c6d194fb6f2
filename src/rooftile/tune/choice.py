"""Chooses the config for a call that the dispatcher has not seen: stored, tuned, or first valid."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from rooftile.errors import CompileError, InvalidConfig, TuneError
from rooftile.runtime import store
from rooftile.runtime.operands import overlap
from rooftile.runtime.settings import current
from rooftile.tune.configs import Config, configs_digest
from rooftile.tune.definition import Definition
from rooftile.tune.effort import Effort
from rooftile.tune.problem import Problem
from rooftile.tune.race import Rejected
from rooftile.tune.record import Record, show_config
from rooftile.tune.results import Result, Results
from rooftile.tune.sandbox import Sandbox, is_fatal
from rooftile.tune.search import Search, full_sandbox, no_winner
from rooftile.tune.trial import Trial

_locks: dict[tuple[int, str, str], threading.Lock] = {}  # by process: a child inherits held ones


class _Tuning(threading.local):
    """The keys that this thread is in the middle of tuning."""

    addresses: tuple[str, ...] = ()


_tuning = _Tuning()


@dataclass(frozen=True)
class Choice:
    config: Config
    returned: Any
    launches: int  # how many a call makes
    repeatable: bool  # whether it only overwrites its outputs
    tuned: bool  # whether this call did the tuning
    lasting: bool  # whether later calls like this one may skip the choosing
    record: Record


class _Outdated(Exception):
    """The stored winner no longer launches the kernels that were timed and checked."""


class _Unchecked(Exception):
    """For this call a config launches code that no check has seen: an edge mask, or an edit."""


class Chooser:
    """For one call. With no `running`, it only explains: the arrays end as they began."""

    def __init__(
        self,
        definition: Definition,
        results: Results,
        values: tuple[Any, ...],
        running: Callable[[], AbstractContextManager[Any]] | None,
    ) -> None:
        self._definition, self._results, self._values = definition, results, values
        self._running = running
        mode = current.tune_effort
        names = (parameter.name for parameter in definition.parameters.arguments)
        own_key = (definition.key(*values),) if definition.key else None
        self._problem = Problem(zip(names, values, definition.constants, strict=True), own_key)
        self._device = device = self._problem.device
        self._configs = definition.configs(values)
        self._capturing = bool(getattr(device, "_capturing", False))
        self._frozen = mode == "frozen" and not device.simulated
        self._effort = None if mode in ("off", "frozen") or device.simulated else Effort(mode)
        self._key = self._problem.key(self._effort or Effort.BALANCED)
        self._address = results.address(device, self._key)
        # A function that calls itself on the key that it is tuning has no winner to wait for.
        self._lasting = not self._capturing and self._address not in _tuning.addresses
        if not self._lasting:
            self._effort = None

    def choose(self) -> Choice:
        while True:
            result = self._stored()
            if result is None and self._effort:
                key = (os.getpid(), store.location(), self._address)
                with _locks.setdefault(key, threading.Lock()):
                    result = self._stored()
                    tuned = None if result else self._tune(self._effort)
                if tuned:
                    return self._use_fresh(tuned)
            if result is None and self._frozen:
                raise TuneError(
                    f"tune_effort is frozen, and {store.location()} has no usable winner for "
                    f"{self._definition.name}({self._key.text}) on {self._device._identity}: "
                    "tune it at another effort, or point cache_dir at a store that has it"
                )
            try:
                return self._use_stored(result)
            except _Outdated:
                assert result is not None
                self._results.outdate(self._device, result)

    def _stored(self) -> Result | None:
        names = {config.name for config in self._configs}
        for result in self._results.find(self._problem, self._effort):
            current = result.fingerprint == self._definition.fingerprint
            if current and self._is_witness(result):
                current = result.configs == configs_digest(self._configs)
            if current or (self._effort is None and result.ranking[0] in names):
                return result
        return None

    def _is_witness(self, result: Result) -> bool:
        return result.witness == self._problem.exact()

    def _tune(self, effort: Effort) -> Result:
        before = _tuning.addresses
        _tuning.addresses = (*before, self._address)
        try:
            search = Search(self._definition, self._problem, self._values, self._configs, effort)
            result = search.run(self._results.favourites(self._device, self._key))
        finally:
            _tuning.addresses = before
        self._results.put(self._device, result)
        return result

    def _use_fresh(self, result: Result) -> Choice:
        winner, returned = self._in_order(result)[0], None
        if self._running:
            with self._running():
                returned = self._definition.invoke(winner.values, *self._values)
        return replace(self._choice(winner, returned, len(result.kernels), result), tuned=True)

    def _in_order(self, result: Result | None) -> list[Config]:
        """Those that passed their check, best first, and then those that were never tried."""
        if result is None:
            return self._configs
        places = {name: place for place, name in enumerate(result.ranking)}
        allowed = [config for config in self._configs if config.name not in result.barred]
        return sorted(allowed, key=lambda config: places.get(config.name, len(places)))

    def _sandbox(self, result: Result | None) -> Sandbox:
        """Saves as little as will undo a config that turns out invalid or outdated."""
        arrays = self._problem.arrays + self._problem.held
        declared = self._definition.writes is not None
        if self._capturing:  # launches are only recorded, and memory cannot be read
            return Sandbox(self._device, [], others=False)
        if result is None or self._running is None:
            return full_sandbox(self._definition, self._problem)
        saved = [array for array in arrays if array.path in result.written]
        if declared:  # the next config overwrites a plain output anyway
            saved = [
                array
                for array in saved
                if array.path in result.updated
                or any(
                    other is not array and overlap(other.operand, array.operand) for other in arrays
                )
            ]
        return Sandbox(self._device, saved, others=not declared)

    def _use_stored(self, result: Result | None) -> Choice:
        refusals: list[tuple[Config, str]] = []
        failed: list[Config] = []
        for config in self._in_order(result):
            try:
                return self._attempt(config, result)
            except Rejected as rejection:
                refusals.append((config, str(rejection)))
                failed += [config] if rejection.fate == "failed" else []
        if failed:  # every config fails, so the call is at fault: end as a plain one would
            return self._attempt(failed[0], result, last=True)
        if result:
            reason = "it failed or was wrong when this key was tuned"
            refusals += [(c, reason) for c in self._configs if c.name in result.barred]
        raise TuneError(no_winner(self._definition.name, refusals))

    def _attempt(self, config: Config, result: Result | None, *, last: bool = False) -> Choice:
        """Run `config` for good, or else raise Rejected or _Outdated with its writes undone."""
        if result and self._effort and not last:
            if config.name in result.ranking:
                with suppress(_Unchecked):
                    return self._run(config, result, checked=False)
            if config.name in result.ranking or self._definition.reference:
                result = self._check(config, result)
        return self._run(config, result, last=last)

    def _check(self, config: Config, result: Result) -> Result:
        """Hold `config` to the reference, or else to the first config that can run this call."""
        with full_sandbox(self._definition, self._problem) as sandbox:
            trial = Trial(self._definition, self._values, self._device, sandbox)
            for earlier in () if self._definition.reference else self._configs[: config.rank]:
                if earlier.name not in result.barred:
                    with suppress(Rejected):
                        trial.warm_up(earlier)
                        break
            trial.warm_up(config)
        if passed := set(trial.fingerprints[config]) - set(result.checked):
            result = replace(result, checked=sorted({*result.checked, *passed}))
            self._results.put(self._device, result)
        return result

    def _run(
        self, config: Config, result: Result | None, *, checked: bool = True, last: bool = False
    ) -> Choice:
        call = partial(self._definition.invoke, config.values, *self._values)
        judged = result and self._effort and config.name == result.ranking[0]
        kernels = result.kernels if result and judged and self._is_witness(result) else []
        # The library's configs all have tests, and a failure of one is never the shape's doing.
        tested = self._definition.writes is not None
        with self._sandbox(result) as sandbox:
            try:
                with self._running() if self._running else nullcontext():
                    returned = sandbox.run(call, hidden=self._running is None)
            except Exception as error:
                if is_fatal(error):
                    raise
                invalid = isinstance(error, InvalidConfig)
                outdated = kernels and isinstance(error, CompileError) and not invalid
                if last or ((tested or self._capturing) and not invalid and not outdated):
                    self._finish(sandbox, call)
                    raise
                sandbox.settle(call)
                if outdated:
                    raise _Outdated from None
                raise Rejected("invalid" if invalid else "failed", str(error)) from None
            launched = sandbox.last.fingerprints
            if not set(kernels) <= set(launched):
                sandbox.settle(call)
                raise _Outdated
            if result and not (checked or tested or set(launched) <= set(result.checked)):
                sandbox.settle(call)
                raise _Unchecked
            self._finish(sandbox, call)
        return self._choice(config, returned, len(launched), result)

    def _finish(self, sandbox: Sandbox, call: Callable[[], Any]) -> None:
        if self._running:
            sandbox.keep()
        else:
            sandbox.settle(call)

    def _choice(
        self, config: Config, returned: Any, launches: int, result: Result | None
    ) -> Choice:
        winner = dict(config.values)
        if result is None:
            mode = "frozen" if self._frozen else "off"
            name, device = self._definition.name, self._device.name
            record = Record(name, device, self._key.text, mode, winner, "not tuned")
        else:
            note = ""
            if config.name != result.ranking[0]:
                note = f"the stored winner, {show_config(result.record.winner)}, is invalid here"
            elif result.fingerprint != self._definition.fingerprint:
                note = (
                    "this result is outdated, and would be tuned again at an effort that measures"
                )
            record = replace(result.record, winner=winner, note=note)
        repeatable = bool(result and result.repeatable)
        return Choice(config, returned, launches, repeatable, False, self._lasting, record)
