"""One tuning, from a call that has no winner to the result that is stored."""

from __future__ import annotations

import math
import time
from dataclasses import replace
from itertools import groupby

from rooftile.errors import LaunchError, TuneError
from rooftile.runtime.overlap import overlap
from rooftile.runtime.settings import log
from rooftile.tune.check.copies import NoCopy
from rooftile.tune.check.coverage import Inputs
from rooftile.tune.check.problem import ArrayArgument, TuningProblem
from rooftile.tune.check.regions import ArraySpan
from rooftile.tune.check.rehearsal import Disturbed, Rehearsal, rehearsing
from rooftile.tune.effort import Effort
from rooftile.tune.keys.configs import Config, configs_digest
from rooftile.tune.keys.definition import Definition
from rooftile.tune.record import Candidate, Record, plain_config, show_config
from rooftile.tune.roofline.bound import Bound
from rooftile.tune.roofline.ceilings import ceilings_for
from rooftile.tune.search import progress
from rooftile.tune.search.load import LoadMeter
from rooftile.tune.search.race import Entrant, Race
from rooftile.tune.search.rejection import Rejected, no_winner
from rooftile.tune.search.results import Result
from rooftile.tune.search.rules import disabled
from rooftile.tune.search.trial import Distrusted, Trial, TrialInParts

_REJECTED = ("invalid", "failed", "wrong")
_CLEARLY = 0.9


class _BadArgumentError(TuneError, LaunchError):
    """Every candidate refused the arguments. A tuned call would have raised the LaunchError."""


class Search:
    def __init__(
        self,
        definition: Definition,
        problem: TuningProblem,
        configs: list[Config],
        effort: Effort,
        *,
        began_quiet: bool,
    ) -> None:
        self._began_quiet = began_quiet
        self._definition, self._problem = definition, problem
        self._configs, self._effort = configs, effort
        self._start = time.perf_counter()
        self._entrants: list[Entrant] = []
        self._bound: Bound | None = None
        if effort.threshold and (work := definition.work(problem.values)):
            ceilings = definition.ceilings or ceilings_for(problem.device)
            self._bound = Bound(work, ceilings, effort.threshold)
        # The library's configs for a CPU are in an order that was measured.
        self._ordered = definition.is_op and problem.device.properties.serial_units

    def run(self, favourites: list[str]) -> Result:
        """The arguments stay as they are. Raises NoCopy or a shortage if nothing can be tried."""
        if self._effort is Effort.FULL or "neighbours" in disabled.rules:
            favourites = []
        detached = False
        with progress.reporting() as listener:
            while True:
                try:
                    return self._attempt(favourites, detached, listener)
                except Distrusted:
                    favourites = []
                except Disturbed:
                    detached = True

    def _attempt(
        self, favourites: list[str], detached: bool, listener: progress.Listener
    ) -> Result:
        def turn(config: Config) -> tuple[int, float]:
            early = config.name in favourites
            return config.group, favourites.index(config.name) if early else math.inf

        self._entrants = [Entrant(config) for config in sorted(self._configs, key=turn)]
        with rehearsing(self._definition, self._problem, detached=detached) as sandbox:
            self._load = LoadMeter(began_quiet=self._began_quiet)
            in_parts = self._definition.is_op and self._effort is not Effort.FULL
            trial = (TrialInParts if in_parts else Trial)(
                self._definition, self._problem.device, sandbox
            )
            for _, group in groupby(self._entrants, key=lambda entrant: entrant.config.group):
                heat = Race(trial, self._bound, self._effort, lambda e: listener(self._event(e)))
                if outcome := heat.run(list(group), ordered=self._ordered):
                    if not self._definition.is_op:  # the library's configs all have tests
                        rejected = [e.config for e in self._entrants if e.fate in _REJECTED]
                        trial.confirm_trusted([c for c in self._configs if c not in rejected])
                    self._confirm(outcome[0], trial)
                    return self._result(outcome[1], trial, sandbox)
            # Inside the block, since a disturbed run may have made every candidate look wrong.
            raise self._no_winner(sandbox)

    def _no_winner(self, sandbox: Rehearsal) -> Exception:
        if any(entrant.cause is MemoryError for entrant in self._entrants):
            return MemoryError()
        refused = all(issubclass(entrant.cause, LaunchError) for entrant in self._entrants)
        message = no_winner(self._definition.name, ((e.config, e.reason) for e in self._entrants))
        fates = {entrant.fate for entrant in self._entrants}
        if sandbox.has_objects and not refused and "failed" in fates and "wrong" not in fates:
            return NoCopy(message)  # the function may know its objects by their identity
        return (_BadArgumentError if refused else TuneError)(message)

    def _event(self, entrant: Entrant) -> progress.Event:
        lead = min((e.best for e in self._entrants if e.fate == "slower"), default=None)
        roofline = self._bound.roofline() if self._bound else None
        return progress.Event(
            function=self._definition.name,
            config=show_config(entrant.config.values),
            fate="measured" if entrant.fate == "slower" else entrant.fate,
            seconds=entrant.samples.best,
            lead=lead,
            share=roofline.seconds / lead if roofline and lead else None,
            tried=sum(e.fate != "not tried" for e in self._entrants),
            total=len(self._entrants),
        )

    def _result(self, reason: str, trial: Trial, sandbox: Rehearsal) -> Result:
        call = self._definition, self._problem, self._configs, self._effort
        result = result_of(*call, self._entrants, reason, trial, sandbox)
        record = replace(
            result.record,
            bound=self._bound.roofline() if self._bound else None,
            seconds=time.perf_counter() - self._start,
            loaded=self._definition.clock is None and self._load.was_loaded(),
        )
        shown = self._problem.key(self._effort, shown=True).text
        log(f"tuned {record.function}({shown}): {show_config(record.winner)}, {reason}")
        return replace(result, record=record)

    def _confirm(self, winner: Entrant, trial: Trial) -> None:
        """A winner that was timed on a part of its cubes must pass whole, and be faster whole."""
        if not (isinstance(trial, TrialInParts) and winner.config in trial.unchecked):
            return
        trusted = next(each for each in self._entrants if each.config is trial.trusted)
        try:
            if trial.is_faster_whole(winner.config):
                return
            winner.fate = "dropped"
            winner.reason = winner.stored_reason = "only a part of its cubes was faster"
        except Rejected as rejection:
            winner.reject(rejection)
        trusted.fate, trusted.reason, trusted.stored_reason = "winner", "", ""


def result_of(
    definition: Definition,
    problem: TuningProblem,
    configs: list[Config],
    effort: Effort,
    entrants: list[Entrant],
    reason: str,
    trial: Trial,
    sandbox: Rehearsal,
) -> Result:
    """Of these entrants, one of which has won."""
    winner = next(entrant for entrant in entrants if entrant.fate == "winner")
    record = Record(
        function=definition.name,
        device=problem.device.name,
        key="",
        effort=effort.value,
        winner=plain_config(winner.config.values),
        stop_reason=reason,
        candidates=tuple(map(_candidate, entrants)),
    )
    passed = sorted((e for e in entrants if e.fate in ("slower", "dropped")), key=lambda e: e.best)
    ranked, arrays = [winner, *passed], problem.arrays + problem.held
    checks, updated = [], arrays
    if definition.is_op:  # an input that is also the output is no update
        updated = [array for array in arrays if not problem.is_aliased(array)]
    else:
        checks = [trial.check_of(Inputs(problem.values, definition.constants))]

    def places(among: list[ArrayArgument], regions: list[ArraySpan]) -> list[str]:
        memory = [region.original for region in regions if region.original is not None]
        return [a.place for a in among if any(overlap(a.operand, each) for each in memory)]

    return Result(
        key=problem.key(effort),
        fingerprint=definition.fingerprint,
        record=record,
        ranking=[entrant.config.name for entrant in ranked],
        names=[entrant.config.name for entrant in entrants],
        barred=[e.config.name for e in entrants if e.fate in ("wrong", "failed")],
        tuned_call=problem.exact,
        configs=configs_digest(configs),
        kernels=trial.fingerprints[winner.config],
        checked=sorted({ir for e in ranked for ir in trial.fingerprints[e.config]}),
        checks={entrant.config.name: checks for entrant in ranked if checks},
        written=places(arrays, [region for region in sandbox.regions if region.written]),
        updated=places(updated, trial.updated()),
        repeatable=not trial.updated(),
        short=any(entrant.cause is MemoryError for entrant in entrants),
        surprised=any(e.config.rank == 0 and winner.best < _CLEARLY * e.best for e in passed),
        reasons={entrant.config.name: entrant.reason for entrant in entrants},
    )


def _candidate(entrant: Entrant) -> Candidate:
    samples = entrant.samples
    config = plain_config(entrant.config.values)
    return Candidate(
        config, entrant.fate, entrant.stored_reason, tuple(samples._samples), samples.best
    )
