"""Gives a call of a ranked function its config at once, and the tuner a turn when one is due."""

from __future__ import annotations

import time
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

from rooftile.runtime import store
from rooftile.runtime.lists.recorder import Recorder
from rooftile.runtime.observe import Launch, observe
from rooftile.runtime.settings import current
from rooftile.tune.auto.account import Account, AccountName, accounts
from rooftile.tune.check.problem import TuningProblem
from rooftile.tune.effort import Effort
from rooftile.tune.keys.configs import Config
from rooftile.tune.keys.definition import Definition
from rooftile.tune.record import Record, plain_config, show_config
from rooftile.tune.search.attempt import Choice, Outdated
from rooftile.tune.search.choice import Chooser, tuning
from rooftile.tune.search.results import Result, Results
from rooftile.tune.search.rules import disabled
from rooftile.tune.usage import Usage

_LEAST_POSTPONEMENT = 16  # calls


def chooser_for(
    definition: Definition, results: Results, values: tuple[Any, ...], *more: Any, **options: Any
) -> Chooser:
    problem = TuningProblem(definition, values)
    is_auto = definition.ranked and current.tune_effort == "auto" and not problem.device.simulated
    return (AutoChooser if is_auto else Chooser)(definition, results, problem, *more, **options)


class AutoChooser(Chooser):
    _account: Account | None = None  # while its order is the one that counts
    _seconds = 0.0  # that the call's own run took, if it was timed
    _remarks: tuple[str, ...] = ()  # for `explain`

    @cached_property
    def _name(self) -> AccountName:
        row = self._results.row_key(self._device, self._key, untuned=True)
        return AccountName(store.location(), row, id(self._definition.clock))

    def _choose(self) -> Choice:
        if self._running is None:
            return self._tune_to_explain()
        if (account := accounts.get(self._name)) is None:
            account = accounts.setdefault(self._name, self._open(self._latest()))
        if finer := self._finer(account):
            return self._use_stored(finer)
        self._account = account
        if account.countdown.has_run_out:
            self._take_turn(account)
        try:
            choice = self._use_stored(account.result)
        except Outdated:  # before any call has had its bits
            self._results.outdate(self._device, account.result)
            accounts[self._name] = self._open(None)
            raise
        if not account.is_stored:
            account.is_stored = True
            record = replace(account.result.record, winner=plain_config(choice.config.values))
            self._keep(replace(account.result, record=record))
        account.ran[choice.config.name] = self._definition.sum_order(choice.config)
        if self._may_slice(account):
            account.note_call(self._seconds)
        return choice

    def _may_slice(self, account: Account) -> bool:
        return account.is_open and len(self._configs) > 1

    def _latest(self) -> Result | None:
        """What the store has for the key, tuned or not."""
        tuned, untuned = self._results.glance(self._device, self._key)
        if untuned and untuned.usage and store.is_read_only():  # or every process would spend it
            untuned = replace(untuned, usage=untuned.usage.spent())
        return (self._stored(Effort.BALANCED, [self._key]) if tuned else None) or untuned

    def _open(self, stored: Result | None) -> Account:
        definition = self._definition
        if not definition.is_op:  # a fault in it should not wait for the first slice
            definition.work(self._problem.values)
        has_finer = self._results.has_finer(self._device, self._key, Effort.BALANCED)
        result = stored or self._first_guess()
        return Account(result, definition.clock, is_stored=bool(stored), has_finer=has_finer)

    def _first_guess(self) -> Result:
        """From a tuning at a lower effort, or else from a neighbour, or else the first config."""
        definition, device, key = self._definition, self._device, self._key
        record = Record(definition.name, device.name, "", "auto", {}, "not tuned")
        if rough := self._stored(Effort.MINIMAL, [key]):
            return replace(rough, record=record, names=[], kernels=[], short=False, usage=Usage())
        asks = definition.is_op and "neighbours" not in disabled.rules and len(self._configs) > 1
        near = self._results.near_winner(device, key) if asks else None
        ranking = [config.name for config in self._configs if config.name == near]
        return Result(key, definition.fingerprint, record, ranking, usage=Usage())

    def _finer(self, account: Account) -> Result | None:
        if account.finer is None:
            return None
        keys = self._problem.keys(Effort.BALANCED)
        if keys[0] not in account.finer:
            account.finer.setdefault(keys[0], self._stored(Effort.BALANCED, keys[:-1]))
        return account.finer[keys[0]]

    def finest_effort(self, choice: Choice) -> Effort:
        return Effort.BALANCED if self._account and self._account.finer is None else Effort.FULL

    def guard(self, recorder: Recorder) -> None:
        if self._account and self._account.result.usage and len(self._configs) > 1:
            recorder.countdowns[self._account.countdown] += 1

    # How the account's order is run.

    def _in_order(self, result: Result | None) -> list[Config]:
        if result and self._account and not self._why_untuned:
            result = replace(result, ranking=self._account.order)
        return super()._in_order(result)

    def _keep(self, result: Result) -> None:
        super()._keep(result)
        if self._account:
            self._account.result = result
        elif (account := accounts.get(self._name)) and account.finer and self._running:
            account.finer[self._problem.key(Effort.FULL)] = result

    def _has_oracle(self, config: Config, result: Result) -> bool:
        """Only a config that tuning has moved up is checked again."""
        listed = self._account.order if self._account else result.ranking
        return config.rank > 0 and config.name in listed and super()._has_oracle(config, result)

    def _saves(self, config: Config, result: Result | None) -> bool:
        unsure = self._definition.is_op or (result and self._has_oracle(config, result))
        return bool(unsure) and super()._saves(config, result)

    def _required(self, config: Config, result: Result | None) -> list[str]:
        may_change = self._running is None or (self._account and not self._account.ran)
        return super()._required(config, result) if may_change else []

    def _retries(self, result: Result) -> bool:
        return False

    def _invoker(self) -> Callable[..., Any]:
        account = self._account
        if not (account and self._effort and self._may_slice(account)):
            return self._invoke
        # Timing waits for a GPU, so there it is done only until there is a figure.
        return self._timed if self._device.on_host or not account.usage.seconds else self._invoke

    def _timed(self, *arguments: Any) -> Any:
        """Launches leave compiling out. A function that makes none is timed whole."""
        launches: list[float] = []

        def time_launch(launch: Launch, run: Callable[[], None]) -> None:
            launches.append(launch.device._time(run))

        start = self._now()
        with observe(time_launch):
            returned = self._invoke(*arguments)
        whole = self._now() - start
        self._seconds = sum(launches) if launches and not self._definition.clock else whole
        return returned

    def _now(self) -> float:
        return (self._definition.clock or time.perf_counter)()

    # Turns.

    def _take_turn(self, account: Account) -> None:
        """The lists that expired serve again afterwards, so this call keeps none of its own."""
        if self._recorder and self._recorder.had_a_turn:
            self.lasting = False  # the next call will be this key's
            return
        account.restart(at_least=max(_LEAST_POSTPONEMENT, account.usage.calls // 8))
        # A profile, a capture or an outer tuning must see the call alone.
        if current.observed or tuning.keys or not self._effort:
            return
        self.lasting, lock = False, self._lock()
        if not lock.acquire(blocking=False):
            return
        try:
            if self._recorder:
                self._recorder.had_a_turn = True
            self._catch_up(account)
            usage = account.usage  # of which another process may have spent what was in hand
            is_due = not usage.seconds or account.calls_until_slice(usage) <= 0
            if is_due and self._may_slice(account):
                self._slice(account)
            self._hand_over(account)
        finally:
            account.restart()
            lock.release()

    def _catch_up(self, account: Account) -> None:
        """With what other processes, and other efforts in this one, have found meanwhile."""
        if found := self._latest():
            if found.usage is None or found.usage.tuning >= account.usage.tuning:
                account.result = found

    def _slice(self, account: Account) -> None:
        from rooftile.tune.auto.slices import Slice

        start = self._now()
        step = Slice(self._definition, self._problem, self._configs, account)
        try:
            result = self._on_copies(partial(step.take, self._results)) or account.result
        except BaseException:  # a time limit, say, that the next slice would run into as well
            price = max(self._now() - start, account.usage.price(account.overhead))
            self._charge(account, account.result, 2 * price)
            raise
        if not self._was_short:
            account.obstacle = self._why_untuned
        self._why_untuned = ""  # which says nothing of the run that follows
        self._charge(account, result, self._now() - start + account.overhead)

    def _charge(self, account: Account, result: Result, seconds: float) -> None:
        usage = account.take_usage().charged(seconds)
        if result.usage:
            usage = replace(usage.timed(result.usage.seconds), distance=result.usage.distance)
        record = replace(result.record, seconds=usage.tuning)
        self._keep(replace(result, record=record, usage=result.usage and usage))

    def _hand_over(self, account: Account) -> None:
        """To the best config that gives the same bits as all that have run, and are not wrong."""
        configs = {config.name: config for config in self._configs}
        wrong = [name for name in account.result.barred if name in account.ran]
        for name in wrong:
            account.ran.pop(name, None)
        for name in account.result.ranking:
            if [name] == account.order[:1] and not wrong:
                return
            if name in configs and account.keeps_bits(self._definition.sum_order(configs[name])):
                if wrong or account.order or configs[name].rank:
                    account.hand_over(name)
                return
        if wrong and (left := self._in_order(account.result)):
            account.hand_over(left[0].name)

    # `explain`.

    def _tune_to_explain(self) -> Choice:
        if account := accounts.get(self._name):
            account.restart()
        earlier = account.result if account else self._latest()
        choice = super()._choose()
        if earlier and earlier.usage and self.tuned:
            why = (account.obstacle or account.usage.why_untuned()) if account else ""
            self._remarks += (
                f"this key had been left alone: {why or earlier.usage.why_untuned()}",
            )
        if not (account and account.ran and choice.result):
            return choice
        if choice.result.key == self._key:
            account.result = choice.result
            self._hand_over(account)
            account.restart()
        finer = self._finer(account)
        self._account = None if finer else account
        if self._in_order(finer or account.result)[:1] == [choice.config]:
            return choice
        if (held := self._use_stored(finer or account.result).config) is not choice.config:
            self._remarks += (
                f"the fastest, {show_config(choice.config.values)}, may sum in another order than "
                "calls have so far, and waits for the next process",
            )
            self._holds_back = True
        return replace(choice, config=held)

    def explain(self) -> Record:
        record = super().explain()
        return replace(record, note="; ".join(filter(None, (record.note, *self._remarks))))
