"""Checks a stored winner again, on a call that its earlier checks do not cover."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import replace

from rooftile.tune.check.coverage import Inputs
from rooftile.tune.check.problem import TuningProblem
from rooftile.tune.check.rehearsal import Disturbed, rehearsing
from rooftile.tune.keys.configs import Config
from rooftile.tune.keys.definition import Definition
from rooftile.tune.search.rejection import Rejected
from rooftile.tune.search.results import Result
from rooftile.tune.search.trial import WRONG, Trial


def check_again(
    definition: Definition,
    problem: TuningProblem,
    configs: list[Config],
    config: Config,
    result: Result,
) -> Result:
    """Hold `config` to the reference, or else to the first config that can run this call.

    Gives the result with this check noted, or raises Rejected.
    """

    def check(detached: bool) -> Result:
        with rehearsing(definition, problem, detached=detached) as sandbox:
            trial = Trial(definition, problem.device, sandbox)
            for earlier in () if definition.reference else configs[: config.rank]:
                if earlier.name not in result.barred:
                    try:
                        trial.warm_up(earlier)
                        break
                    except Rejected as rejection:
                        if rejection.cause is MemoryError:
                            raise MemoryError from None
            trial.warm_up(config)
            made = trial.check_of(Inputs(problem.values, definition.constants))
        checks = result.checks.get(config.name, [])
        return replace(
            result,
            checked=sorted({*result.checked, *trial.fingerprints[config]}),
            checks=result.checks | {config.name: checks if made in checks else [*checks, made]},
        )

    with suppress(Disturbed):
        return check(detached=False)
    return check(detached=True)


def without(result: Result, config: Config, reason: str) -> Result:
    """The result, now that `config` has turned out to be wrong."""
    ranking = [name for name in result.ranking if name != config.name]
    candidates = []
    for name, candidate in zip(result.names, result.record.candidates, strict=True):
        if name == config.name:
            candidate = replace(candidate, fate="wrong", reason=WRONG)
        elif [name] == ranking[:1]:
            candidate = replace(candidate, fate="winner", reason="")
        candidates.append(candidate)
    winner = next((each.config for each in candidates if each.fate == "winner"), {})
    return replace(
        result,
        ranking=ranking,
        barred=[*result.barred, config.name],
        kernels=result.kernels if ranking[:1] == result.ranking[:1] else [],
        record=replace(result.record, winner=winner, candidates=tuple(candidates)),
        reasons=result.reasons | {config.name: reason},
    )
