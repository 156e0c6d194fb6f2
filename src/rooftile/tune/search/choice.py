"""Chooses the config for a call that the dispatcher has not seen: stored, tuned, or first valid."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from dataclasses import replace
from functools import cached_property, partial
from typing import Any
from weakref import WeakValueDictionary

from rooftile.errors import TuneError
from rooftile.runtime import forking, store
from rooftile.runtime.lists.recorder import Recorder
from rooftile.runtime.settings import current, log
from rooftile.tune.check.copies import NoCopy
from rooftile.tune.check.coverage import Inputs, Watch
from rooftile.tune.check.problem import Key, TuningProblem
from rooftile.tune.effort import Effort
from rooftile.tune.failures import Interrupted, is_shortage
from rooftile.tune.keys.configs import Config, configs_digest
from rooftile.tune.keys.definition import Definition
from rooftile.tune.record import Record, plain_config, show_config
from rooftile.tune.search.attempt import Attempt, Choice, Outdated, Unchecked
from rooftile.tune.search.rejection import Rejected, no_winner
from rooftile.tune.search.results import Result, Results

_locks: WeakValueDictionary[tuple[str, str], threading.RLock] = WeakValueDictionary()
_locks_guard = forking.lock()


class _Tuning(threading.local):
    """The keys that this thread is in the middle of tuning or checking."""

    keys: tuple[tuple[str, object], ...] = ()


tuning = _Tuning()


class Chooser:
    """For one call. With no `running`, it only explains, and the arguments stay as they are."""

    def __init__(
        self,
        definition: Definition,
        results: Results,
        problem: TuningProblem,
        running: Callable[[], AbstractContextManager[Any]] | None,
        invoke: Callable[..., Any] | None = None,
        recorder: Recorder | None = None,
    ) -> None:
        """`invoke` stands in for the definition's in the run that `recorder` notes."""
        self._recorder = recorder
        self._invoke = invoke or definition.invoke
        self._definition, self._results, self._running = definition, results, running
        mode = current.tune_effort
        self._problem = problem
        self._device = device = self._problem.device
        self._configs = definition.configs(problem.values)
        self._capturing = bool(getattr(device, "_capturing", False))
        self._frozen = mode == "frozen" and not device.simulated
        measures = mode not in ("off", "frozen") and not device.simulated
        self._effort = Effort("balanced" if mode == "auto" else mode) if measures else None
        self._key = self._problem.key(self._effort or Effort.BALANCED)
        # A function that calls itself on the key that it is tuning has no winner to wait for.
        nested = (definition.group, self._key) in tuning.keys
        self.lasting = not self._capturing and not nested  # whether like calls may skip all this
        self.tuned = False
        self.displaced = False  # whether a winner that other shapes may be using has gone
        self.watch: Watch | None = None  # tells which of those calls may not skip it after all
        self._why_untuned = ""
        self._was_short = False  # whether that was only for want of memory
        self._holds_back = False  # whether the winner is kept from this process
        if not self.lasting:
            self._effort = None

    def choose(self) -> Choice:
        try:
            while True:
                with suppress(Outdated):
                    return self._choose()
        except Interrupted as interruption:
            error = interruption.error
        raise error

    def _choose(self) -> Choice:
        keys = self._problem.keys(self._effort or Effort.MINIMAL)
        result = self._stored(self._effort, keys)
        if self._effort and (result is None or self._results.is_due(self._device, result)):
            with self._lock():
                if (newer := self._stored(self._effort, keys)) is not result and newer:
                    result = newer
                elif fresh := self._tune(self._effort, result):
                    self.displaced, self.tuned = result is not None, True
                    return self._run_plainly(self._in_order(fresh)[0], fresh)
        if result is None and self._frozen:
            key = self._problem.key(Effort.BALANCED, shown=True).text
            raise TuneError(
                f"tune_effort is frozen, and {store.location()} has no winner for "
                f"{self._definition.name}({key}) on {self._device._identity}: make this call once "
                "with ROOFTILE_TUNE_EFFORT=balanced where the store can be written, or set "
                "ROOFTILE_TUNE_EFFORT=off to run the first valid config"
            )
        try:
            return self._use_stored(result)
        except Outdated:
            assert result is not None
            self._results.outdate(self._device, result)
            self.displaced = True
            raise

    def finest_effort(self, choice: Choice) -> Effort:
        """The effort whose key is as fine as any that could have led to another choice."""
        effort = self._effort or Effort.MINIMAL
        if choice.result and choice.result.key != self._key:
            return Effort.FULL
        return Effort.FULL if self._results.has_finer(self._device, self._key, effort) else effort

    def guard(self, recorder: Recorder) -> None:
        """Add what else must hold for a list to repeat this choice."""

    def _lock(self) -> threading.RLock:
        place = store.location(), self._results.row_key(self._device, self._key)
        with _locks_guard:
            return _locks.setdefault(place, forking.lock())

    def _stored(self, effort: Effort | None, keys: list[Key]) -> Result | None:
        """Where nothing may be measured, even one whose winner is gone answers for its key."""
        names, orphaned = {config.name for config in self._configs}, None
        for result in self._results.find(self._device, keys, effort) if keys else ():
            current = result.fingerprint == self._definition.fingerprint
            if current and result.tuned_call == self._problem.exact:
                current = result.configs == configs_digest(self._configs)
            if current or (effort is None and names.intersection(result.ranking[:1])):
                return result
            orphaned = orphaned or replace(result, fingerprint="", ranking=[], barred=[])
        return None if effort else orphaned

    def _on_copies(self, work: Callable[[], Result]) -> Result | None:
        """None if the arguments can't be copied, or not now."""
        before = tuning.keys
        tuning.keys = (*before, (self._definition.group, self._key))
        try:
            return work()
        except NoCopy as reason:
            self._why_untuned = f"candidates can't run on copies of the arguments: {reason}"
        except Exception as error:
            if not is_shortage(error) and getattr(error, "cause", None) is not MemoryError:
                raise
            self._why_untuned, self.lasting = "there was no memory for copies of the arrays", False
            self._was_short = True
        finally:
            tuning.keys = before
        log(f"{self._definition.name} runs its first config, since {self._why_untuned}")
        return None

    def _tune(self, effort: Effort, earlier: Result | None) -> Result | None:
        from rooftile.tune.search.search import Search

        def search() -> Result:
            quiet = bool(earlier and earlier.record.loaded and not earlier.short)
            favourites = self._results.favourites(self._device, self._key)
            call = self._definition, self._problem, self._configs, effort
            return Search(*call, began_quiet=quiet).run(favourites)

        if result := self._on_copies(search):
            self._results.put(self._device, result)
            if result.provisional:
                self._results.postpone(self._device, result)
        return result

    def _keep(self, result: Result) -> None:
        self._results.put(self._device, result)

    def _in_order(self, result: Result | None) -> list[Config]:
        return result.in_order(self._configs) if result else self._configs

    def _use_stored(self, result: Result | None) -> Choice:
        refusals: list[tuple[Config, str]] = []
        failed: list[Config] = []
        for config in self._in_order(result):
            try:
                return self._attempt(config, result)
            except Rejected as rejection:
                refusals.append((config, str(rejection)))
                self.lasting &= rejection.cause is not MemoryError
                if rejection.fate == "wrong" and result:
                    from rooftile.tune.search.checking import without

                    result, self.displaced = without(result, config, str(rejection)), True
                    self._keep(result)
                    if not self._in_order(result):  # so that the next call starts afresh
                        self._results.outdate(self._device, result)
                elif rejection.fate != "invalid":
                    failed.append(config)
            if len(failed) > 1 and self._definition.is_op:
                break  # an op's only fail for want of memory, and need much the same
        if failed and self._running:  # the call is at fault: end as a plain one would
            return self._run_plainly(failed[0], result)
        if result:
            reason = "it failed or was wrong when this key was tuned"
            said = [config for config, _ in refusals]
            barred = [c for c in self._configs if c.name in result.barred and c not in said]
            refusals += [(config, reason) for config in barred]
        raise TuneError(no_winner(self._definition.name, refusals))

    def _has_oracle(self, config: Config, result: Result) -> bool:
        """Whether there is anything to check `config` against. The library's all have tests."""
        if not self._effort or self._why_untuned or self._definition.is_op:
            return False
        earlier = (each.name not in result.barred for each in self._configs[: config.rank])
        return self._definition.reference is not None or any(earlier)

    @cached_property
    def _inputs(self) -> Inputs:
        return Inputs(self._problem.values, self._definition.constants)

    def _attempt(self, config: Config, result: Result | None) -> Choice:
        """Run `config` for good, or else raise Rejected or Outdated with its writes undone."""
        if result is None or not self._has_oracle(config, result):
            return self._run(config, result)
        if self._inputs.covered_by(result.checks.get(config.name, [])):
            with suppress(Unchecked):
                return self._run(config, result, allowed=result.checked)
        from rooftile.tune.search.checking import check_again

        check = (self._definition, self._problem, self._configs, config, result)
        if passed := self._on_copies(partial(check_again, *check)):
            self._keep(passed)
            return self._run(config, passed)
        return self._use_stored(replace(result, ranking=[], kernels=[]))

    def _run(
        self, config: Config, result: Result | None, allowed: list[str] | None = None
    ) -> Choice:
        required = self._required(config, result)
        attempt = Attempt(self._definition, self._problem, config, result, required, allowed)
        if self._running is None:
            return attempt.rehearse()
        self.arm(config, result)
        choice = attempt.run(self._invoker(), self._running(), saving=self._saves(config, result))
        if choice.suspect and result:  # too late for this call, but the next one is tuned
            self._results.outdate(self._device, result)
            self.lasting = False
        return choice

    def _required(self, config: Config, result: Result | None) -> list[str]:
        """The kernels that it must launch, or else the result is outdated."""
        if result and self._effort and [config.name] == result.ranking[:1] and result.kernels:
            return result.kernels if result.tuned_call == self._problem.exact else []
        return []

    def _saves(self, config: Config, result: Result | None) -> bool:
        """Whether to copy what it writes. While launches are only recorded, that can't be read."""
        has_rival = len(self._configs) > 1 or self._definition.reference is not None
        return has_rival and not self._capturing and not self._why_untuned

    def _invoker(self) -> Callable[..., Any]:
        return self._invoke

    def _retries(self, result: Result) -> bool:
        """Whether a later call is to tune this key again."""
        return result.provisional

    def _run_plainly(self, config: Config, result: Result | None) -> Choice:
        returned = None
        if self._running:
            self.arm(config, result)
            with self._running():
                returned = self._invoke(config.values, *self._problem.values)
        return Choice(config, result, returned, len(result.kernels) if result else 0)

    def arm(self, config: Config, result: Result | None) -> None:
        """Before the run, which may change the inputs."""
        self.watch = None
        if not (result and self._effort):
            return
        if self._has_oracle(config, result):
            self.watch = self._inputs.watch(result.checks.get(config.name, []))
        if self._retries(result):
            self.watch = partial(_until, self._results.retry_time(self._device, result), self.watch)

    def explain(self) -> Record:
        choice = self.choose()
        result, winner, name = choice.result, dict(choice.config.values), self._definition.name
        effort = result.effort if result else self._effort or Effort.BALANCED
        key = self._problem.key(effort, shown=True).text
        if result is None:
            mode = effort.value if self._why_untuned else "frozen" if self._frozen else "off"
            note = self._why_untuned
            return Record(name, self._device.name, key, mode, winner, "not tuned", note=note)
        known = {config.name: plain_config(config.values) for config in self._configs}
        candidates = tuple(
            replace(c, config=known.get(n, c.config), reason=result.reasons.get(n, c.reason))
            for n, c in zip(result.names, result.record.candidates, strict=True)
        )
        note = self._why_untuned
        if result.usage and result.fingerprint:
            note = note or f"this key was left alone: {result.usage.why_untuned()}"
        elif not result.ranking:
            note = note or "the stored winner is gone, so this is the first valid config"
        elif choice.config.name != result.ranking[0] and not self._holds_back:
            stored = known.get(result.ranking[0], result.record.winner)
            note = f"the stored winner, {show_config(stored)}, is invalid here"
        elif result.fingerprint != self._definition.fingerprint:
            note = "this result is outdated, and would be tuned again at an effort that measures"
        return replace(
            result.record, function=name, key=key, winner=winner, candidates=candidates, note=note
        )


def _until(deadline: float, watch: Watch | None, values: tuple[Any, ...]) -> bool:
    return time.monotonic() >= deadline or (watch is not None and watch(values))
