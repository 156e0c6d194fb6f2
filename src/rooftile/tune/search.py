"""One tuning, from a call that has no winner to the result that is stored."""

from __future__ import annotations

import math
import time
from collections.abc import Iterable
from itertools import groupby
from textwrap import indent
from typing import Any

from rooftile.errors import LaunchError, TuneError
from rooftile.runtime.operands import overlap
from rooftile.runtime.settings import log
from rooftile.tune import progress, race
from rooftile.tune.bound import Bound
from rooftile.tune.ceilings import ceilings_for
from rooftile.tune.configs import Config, configs_digest
from rooftile.tune.definition import Definition
from rooftile.tune.effort import Effort
from rooftile.tune.problem import Problem
from rooftile.tune.race import Entrant, Race
from rooftile.tune.record import Candidate, Record, plain_config, show_config
from rooftile.tune.results import Result
from rooftile.tune.sandbox import Region, Sandbox
from rooftile.tune.trial import Distrusted, Trial

_REJECTED = ("invalid", "failed", "wrong")


class _BadArgumentError(TuneError, LaunchError):
    """Every candidate refused the arguments. A tuned call would have raised the LaunchError."""


def no_winner(function: str, reasons: Iterable[tuple[Config, str]]) -> str:
    by_reason: dict[str, list[str]] = {}
    for config, reason in reasons:
        by_reason.setdefault(reason, []).append(show_config(config.values))
    lines = [f"no candidate of {function} can run this call:"]
    for reason, configs in by_reason.items():
        lines += [indent(reason, "  "), f"    with {'; '.join(configs)}"]
    return "\n".join(lines)


def full_sandbox(definition: Definition, problem: Problem) -> Sandbox:
    writes = definition.writes
    arrays = [array for array in problem.arrays if writes is None or array.parameter in writes]
    held = problem.held if writes is None else []
    return Sandbox(problem.device, arrays, others=writes is None, held=held)


class Search:
    def __init__(
        self,
        definition: Definition,
        problem: Problem,
        values: tuple[Any, ...],
        configs: list[Config],
        effort: Effort,
    ) -> None:
        self._definition, self._problem, self._values = definition, problem, values
        self._configs, self._effort = configs, effort
        self._start = time.perf_counter()
        self._entrants: list[Entrant] = []
        self._bound: Bound | None = None
        if effort.threshold and (work := definition.work(values)):
            ceilings = definition.ceilings or ceilings_for(problem.device)
            self._bound = Bound(work, ceilings, effort.threshold)
        # The library's configs for a CPU are in an order that was measured.
        self._ordered = definition.writes is not None and problem.device.properties.serial_units

    def run(self, favourites: list[str]) -> Result:
        """The arrays end as they began, whatever happens."""
        if self._effort is Effort.FULL or "neighbours" in race.disabled.rules:
            favourites = []
        with progress.reporting() as listener:
            try:
                return self._attempt(favourites, listener)
            except Distrusted:
                pass
            return self._attempt([], listener)

    def _attempt(self, favourites: list[str], listener: progress.Listener) -> Result:
        def turn(config: Config) -> tuple[int, float]:
            early = config.name in favourites
            return config.group, favourites.index(config.name) if early else math.inf

        self._entrants = [Entrant(config) for config in sorted(self._configs, key=turn)]
        with full_sandbox(self._definition, self._problem) as sandbox:
            trial = Trial(self._definition, self._values, self._problem.device, sandbox)
            for _, group in groupby(self._entrants, key=lambda entrant: entrant.config.group):
                heat = Race(trial, self._bound, self._effort, lambda e: listener(self._event(e)))
                if outcome := heat.run(list(group), ordered=self._ordered):
                    if self._definition.writes is None:  # the library's configs all have tests
                        rejected = [e.config for e in self._entrants if e.fate in _REJECTED]
                        trial.vouch([c for c in self._configs if c not in rejected])
                    return self._result(*outcome, trial, sandbox)
        refused = all(issubclass(entrant.cause, LaunchError) for entrant in self._entrants)
        message = no_winner(self._definition.name, ((e.config, e.reason) for e in self._entrants))
        raise (_BadArgumentError if refused else TuneError)(message)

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

    def _result(self, winner: Entrant, reason: str, trial: Trial, sandbox: Sandbox) -> Result:
        problem, entrants = self._problem, self._entrants
        key = problem.key(self._effort)
        record = Record(
            function=self._definition.name,
            device=problem.device.name,
            key=key.text,
            effort=self._effort.value,
            winner=plain_config(winner.config.values),
            stop_reason=reason,
            candidates=tuple(map(_candidate, entrants)),
            bound=self._bound.roofline() if self._bound else None,
            seconds=time.perf_counter() - self._start,
        )
        log(f"tuned {record.function}({key.text}): {show_config(record.winner)}, {reason}")
        passed = [e for e in entrants if e.fate in ("slower", "dropped")]
        passed.sort(key=lambda entrant: entrant.best)

        def paths(regions: list[Region]) -> list[str]:
            arrays = problem.arrays + problem.held
            return [a.path for a in arrays if any(overlap(a.operand, r.operand) for r in regions)]

        return Result(
            key=key,
            fingerprint=self._definition.fingerprint,
            ranking=[entrant.config.name for entrant in (winner, *passed)],
            barred=[e.config.name for e in entrants if e.fate in ("wrong", "failed")],
            witness=problem.exact(),
            configs=configs_digest(self._configs),
            kernels=trial.fingerprints[winner.config],
            checked=sorted({ir for e in (winner, *passed) for ir in trial.fingerprints[e.config]}),
            written=paths([region for region in sandbox.regions if region.written]),
            updated=paths(trial.updated()),
            repeatable=not trial.updated(),
            record=record,
        )


def _candidate(entrant: Entrant) -> Candidate:
    samples = entrant.samples
    config = plain_config(entrant.config.values)
    return Candidate(config, entrant.fate, entrant.reason, tuple(samples._samples), samples.best)
