"""One step of a tuning that is spread over many calls: a probe, or one rival for the leader."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import replace
from typing import cast

from rooftile.errors import TuneError
from rooftile.runtime.settings import log
from rooftile.tune.auto.account import Account
from rooftile.tune.check.problem import TuningProblem
from rooftile.tune.check.rehearsal import Disturbed, Rehearsal, rehearsing
from rooftile.tune.effort import Effort
from rooftile.tune.keys.configs import Config
from rooftile.tune.keys.definition import Definition
from rooftile.tune.record import Candidate, plain_config
from rooftile.tune.roofline.bound import Bound
from rooftile.tune.roofline.ceilings import ceilings_for
from rooftile.tune.search.race import Entrant, patience
from rooftile.tune.search.rejection import Rejected
from rooftile.tune.search.results import Result, Results
from rooftile.tune.search.rules import disabled
from rooftile.tune.search.search import result_of
from rooftile.tune.search.trial import Distrusted, Trial

_THRESHOLD = cast(float, Effort.BALANCED.threshold)
_PAIRS = 5  # of samples, of which the rival may lose one
_MARGIN = 0.97
_MUCH_THE_SAME = 0.9


class _Abandoned(Exception):
    """This call shows nothing about the candidates."""


class Slice:
    """Timings of different slices are never compared: the machine and the shapes may differ."""

    def __init__(
        self,
        definition: Definition,
        problem: TuningProblem,
        configs: list[Config],
        account: Account,
    ) -> None:
        self._definition, self._problem, self._configs = definition, problem, configs
        self._account, self._before = account, account.result
        self._usage = account.usage
        self._entrants: list[Entrant] = []
        self._bound: Bound | None = None

    def take(self, results: Results) -> Result:
        """The key's result afterwards. Once the tuning is over, it has no `usage`."""
        definition, problem = self._definition, self._problem
        work = None if "bound" in disabled.rules else definition.work(problem.values)
        ceilings = definition.ceilings or ceilings_for(problem.device)
        missing = ceilings._missing(work) if work else []
        if work and not missing:
            self._bound = Bound(work, ceilings, _THRESHOLD)
        result = self._before
        if not (missing and result.names):  # even a probe waits until the leader has been timed
            with suppress(_Abandoned, Disturbed, Distrusted):
                with rehearsing(definition, problem) as sandbox:
                    found = self._contest(sandbox, results, has_rival=not missing)
                result = found
        if missing and self._is_paid_for():
            missing[0]()
        return replace(result, usage=result.usage and self._usage)

    def _is_paid_for(self) -> bool:
        """Still, now that the leader has been timed. Its first call ran with all caches cold."""
        much_as_thought = 0 < _MUCH_THE_SAME * self._account.usage.earnings <= self._usage.earnings
        return much_as_thought or self._account.calls_until_slice(self._usage) <= 0

    def _contest(self, sandbox: Rehearsal, results: Results, *, has_rival: bool) -> Result:
        try:
            trial = Trial(self._definition, self._problem.device, sandbox)
        except TuneError as error:  # the reference refuses data that the function may well take
            log(f"a slice of tuning was given up, since {error}")
            raise _Abandoned from None
        leader = winner = self._leader(trial)
        self._sample(trial, leader)
        self._sample(trial, leader)
        self._usage, ending = self._usage.timed(leader.best), ""
        if self._is_near_the_bound(leader):
            ending = "bound"
        elif has_rival:
            rivals = self._rivals(leader, results)
            if rivals and self._is_paid_for():
                self._entrants.append(rival := Entrant(rivals[0]))
                winner = rival if self._wins(trial, rival, leader) else leader
            elif not rivals:
                tried = {*self._before.names, *(each.config.name for each in self._entrants)}
                ending = "converged" if tried >= {c.name for c in self._configs} else "patience"
        winner.fate = "winner"
        call = self._definition, self._problem, self._configs, Effort.BALANCED
        result = result_of(*call, self._entrants, ending or "not tuned", trial, sandbox)
        return self._merged(result, leader, ending)

    def _leader(self, trial: Trial) -> Entrant:
        """The best config so far that can run this call."""
        allowed = self._before.in_order(self._configs)
        if not (self._definition.is_op or self._definition.reference):
            self._first_to_pass(trial, sorted(allowed, key=lambda c: c.rank))  # the trusted one
        self._entrants.append(leader := Entrant(self._first_to_pass(trial, allowed), fate="slower"))
        return leader

    def _first_to_pass(self, trial: Trial, configs: list[Config]) -> Config:
        for config in configs:
            try:
                if config is not trial.trusted:
                    trial.warm_up(config)
                return config
            except Rejected as rejection:
                if rejection.fate == "wrong":
                    self._entrants.append(wrong := Entrant(config))
                    wrong.reject(rejection)
                elif rejection.fate != "invalid":  # the call itself may be at fault
                    break
        raise _Abandoned

    def _sample(self, trial: Trial, entrant: Entrant) -> float:
        try:
            entrant.samples.push(seconds := trial.sample(entrant.config))
        except Rejected:
            raise _Abandoned from None
        if self._bound:
            self._bound.note(seconds)
        return seconds

    def _is_near_the_bound(self, leader: Entrant) -> bool:
        if (bound := self._bound) is None or bound.roofline() is None:
            return False
        near = bound.is_reached(lambda limit: leader.samples.confirmed_under(limit, 2))
        distance = 0.0 if near else max(bound.distance(leader.best), 1 - _THRESHOLD)
        self._usage = replace(self._usage, distance=distance)
        return near

    def _rivals(self, leader: Entrant, results: Results) -> list[Config]:
        """Those that could take over in this process come first, and have their own patience."""
        before, sum_order = self._before, self._definition.sum_order
        fates = {n: c.fate for n, c in zip(before.names, before.record.candidates, strict=True)}
        fates |= {each.config.name: each.fate for each in self._entrants}
        names = list(fates)
        beaten = {n for n in names[names.index(leader.config.name) + 1 :] if fates[n] == "slower"}
        most = patience(self._bound, leader.best, Effort.BALANCED)
        asks = "neighbours" not in disabled.rules
        favourites = results.favourites(self._problem.device, before.key) if asks else []
        group = [config for config in self._configs if config.group == leader.config.group]
        group = [config for config in group if config.name not in before.barred]
        group.sort(key=lambda config: config.name not in favourites)
        rivals = []
        for alike in (True, False):
            kin = [c for c in group if self._account.keeps_bits(sum_order(c)) == alike]
            if sum(config.name in beaten for config in kin) < most:
                rivals += [config for config in kin if config.name not in fates]
        return rivals

    def _wins(self, trial: Trial, rival: Entrant, leader: Entrant) -> bool:
        try:
            trial.warm_up(rival.config)
        except Rejected as rejection:
            if rejection.cause is MemoryError:
                raise _Abandoned from None
            rival.reject(rejection)
            return False
        rival.fate, losses = "slower", 0
        for _ in range(_PAIRS):
            losses += self._sample(trial, rival) >= _MARGIN * self._sample(trial, leader)
            if losses > 1:
                break
        loser, winner = (rival, leader) if losses > 1 else (leader, rival)
        if winner.best:
            loser.reason = f"{loser.best / winner.best:.2f}× the leader's time, side by side"
            loser.stored_reason = loser.reason
        return winner is rival

    def _merged(self, now: Result, leader: Entrant, ending: str) -> Result:
        """This slice's result, with those of the earlier ones."""
        before, name = self._before, leader.config.name
        barred = list(dict.fromkeys([*before.barred, *now.barred]))
        ranking = [n for n in dict.fromkeys([*before.ranking, name]) if n not in barred]
        if (winner := now.ranking[0]) != name:
            ranking.insert(ranking.index(name), winner)
        ranking = list(dict.fromkeys([*ranking, *now.ranking]))
        candidates = dict(zip(before.names, before.record.candidates, strict=True))
        candidates |= zip(now.names, now.record.candidates, strict=True)
        left_alone = ending == "bound" and len(candidates) == 1
        is_over = bool(ending) and not left_alone
        for config in self._configs if is_over else ():
            untried = Candidate(plain_config(config.values), "not tried", "", (), None)
            candidates.setdefault(config.name, untried)
        for each, candidate in candidates.items():
            if candidate.fate in ("winner", "slower"):
                fate = "winner" if each == ranking[0] else "slower"
                candidates[each] = replace(candidate, fate=fate)
        record = replace(
            now.record,
            effort="auto",
            stop_reason=ending if is_over else "not tuned",
            candidates=tuple(candidates.values()),
            winner=candidates[ranking[0] if ranking[0] in candidates else winner].config,
            bound=self._bound.roofline() if self._bound else None,
        )
        checks = dict(before.checks)
        for each, made in now.checks.items():
            checks[each] = [
                *checks.get(each, []),
                *(c for c in made if c not in checks.get(each, [])),
            ]
        return replace(
            now,
            names=list(candidates),
            ranking=ranking,
            barred=barred,
            kernels=now.kernels if winner == ranking[0] else [],
            checked=sorted({*before.checked, *now.checked}),
            checks=checks,
            record=record,
            surprised=before.surprised or now.surprised,
            reasons=before.reasons | now.reasons,
            usage=None if is_over else self._usage,
        )
