"""The race: which candidates to run, how often, and when to stop. A Track does the running."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Protocol

from rooftile.tune.effort import Effort
from rooftile.tune.keys.configs import Config
from rooftile.tune.roofline.bound import Bound
from rooftile.tune.samples import PROGRESS, SampleSet
from rooftile.tune.search.rejection import Rejected
from rooftile.tune.search.rules import disabled

_PATIENCE = 6
_MAX_SAMPLES = 10
_SLOW_SAMPLES = 2
_DROP_FACTOR = 1.5
_SLOW_DROP_FACTOR = 1.1
# One sample is enough to give up on a candidate that is this many times slower than the leader,
# and also by more seconds than an interruption would explain.
_HOPELESS_FACTOR = 6
_HOPELESS_SECONDS = 0.02


@dataclass(eq=False)
class Entrant:
    config: Config
    samples: SampleSet = field(default_factory=SampleSet)
    fate: str = "not tried"
    reason: str = ""
    stored_reason: str = ""
    cause: type = object  # of the error that it raised

    def reject(self, rejection: Rejected) -> None:
        self.fate, self.reason = rejection.fate, str(rejection)
        self.cause, self.stored_reason = rejection.cause, rejection.stored

    @property
    def best(self) -> float:
        best = self.samples.best
        return math.inf if best is None else best

    @property
    def score(self) -> float:
        stats = self.samples.stats()
        scatter = math.sqrt(stats.variance) / stats.mean if stats.mean else 0.0
        return (0.8 * stats.min + 0.2 * stats.median) * (1 + scatter)


def patience(bound: Bound | None, lead: float, effort: Effort) -> float:
    """How many candidates in a row may fail to beat the leader."""
    if bound is None or "patience" in disabled.rules:
        return math.inf
    return _PATIENCE << (bound.is_far(lead) + (effort is Effort.EXTENSIVE))


class Track(Protocol):
    """Runs candidates. Either method may raise Rejected."""

    is_slow: bool  # whether a sample takes so long that two must do

    def warm_up(self, config: Config) -> None: ...

    def sample(self, config: Config) -> float: ...


class Race:
    def __init__(
        self, track: Track, bound: Bound | None, effort: Effort, report: Callable[[Entrant], None]
    ) -> None:
        self._track, self._bound, self._effort, self._report = track, bound, effort, report
        self._live: list[Entrant] = []

    def run(self, entrants: Sequence[Entrant], ordered: bool = False) -> tuple[Entrant, str] | None:
        """The winner and why the race stopped, or None if no entrant can run.

        Entrants that are known to be `ordered`, best first, get half the patience.
        """
        reason = self._first_pass(entrants, ordered)
        if reason != "bound":
            if len(self._live) == 1:
                reason = "only candidate"
            else:
                ending = self._rounds()
                reason = ending if ending == "bound" else reason or ending
        if not self._live:
            return None
        finalists = self._under_limit() if reason == "bound" else self._live
        winner = min(finalists, key=lambda entrant: entrant.score)
        winner.fate = "winner"
        return winner, reason

    def _first_pass(self, entrants: Sequence[Entrant], ordered: bool) -> str:
        stalled = 0
        for entrant in entrants:
            leader = min(self._live, key=lambda live: live.best, default=entrant)
            lead = leader.best
            if stalled >= patience(self._bound, lead, self._effort) / (1 + ordered):
                return "patience"
            try:
                self._track.warm_up(entrant.config)
            except Rejected as rejection:
                self._reject(entrant, rejection)
                continue
            entrant.fate = "slower"
            self._live.append(entrant)
            self._sample(entrant)
            limit = self._limit()
            if entrant in self._live and limit is not None and entrant.samples.any_under(limit):
                self._sample(entrant)
            if entrant not in self._live:
                continue
            if self._reached_bound():
                return "bound"
            if self._bound and entrant.best < PROGRESS * lead < math.inf and leader in self._live:
                # The machine may only have sped up, and a sample costs less than more compiles.
                self._sample(leader)
                lead = min(lead, leader.best)
            stalled = 0 if entrant.best < PROGRESS * lead else stalled + 1
            self._give_up_on_hopeless()
        return ""

    def _rounds(self) -> str:
        if self._track.is_slow:  # one long sample is hardly disturbed
            self._drop(_SLOW_DROP_FACTOR * self._lead(), min_samples=1)
        while self._live:
            for entrant in list(self._live):
                self._sample(entrant)
            if self._reached_bound():
                return "bound"
            self._drop_slow()
            if all(entrant.samples.converged for entrant in self._live):
                break
            most = _SLOW_SAMPLES if self._track.is_slow else _MAX_SAMPLES
            if any(len(entrant.samples) >= most for entrant in self._live):
                return "sample limit"
        return "converged"

    def _sample(self, entrant: Entrant) -> None:
        try:
            seconds = self._track.sample(entrant.config)
        except Rejected as rejection:
            self._live.remove(entrant)
            self._reject(entrant, rejection)
            return
        entrant.samples.push(seconds)
        if self._bound:
            self._bound.note(seconds)
        self._report(entrant)

    def _reject(self, entrant: Entrant, rejection: Rejected) -> None:
        entrant.reject(rejection)
        self._report(entrant)

    def _lead(self) -> float:
        return min((entrant.best for entrant in self._live), default=math.inf)

    def _limit(self) -> float | None:
        return None if self._bound is None or "bound" in disabled.rules else self._bound.limit

    def _under_limit(self) -> list[Entrant]:
        limit = self._limit()
        if limit is None:
            return []
        return [entrant for entrant in self._live if entrant.samples.confirmed_under(limit, 2)]

    def _reached_bound(self) -> bool:
        return self._bound is not None and self._bound.is_reached(
            lambda _: bool(self._under_limit())
        )

    def _give_up_on_hopeless(self) -> None:
        lead = self._lead()
        self._drop(max(_HOPELESS_FACTOR * lead, lead + _HOPELESS_SECONDS), min_samples=1)

    def _drop_slow(self) -> None:
        self._drop(_DROP_FACTOR * self._lead(), min_samples=3)

    def _drop(self, over: float, min_samples: int) -> None:
        lead = self._lead()
        for entrant in sorted(self._live, key=lambda entrant: -entrant.best)[:-2]:
            if entrant.best > over and len(entrant.samples) >= min_samples:
                self._live.remove(entrant)
                entrant.fate = "dropped"
                if lead:
                    entrant.reason = f"{entrant.best / lead:.1f}× the leader's time"
                    entrant.stored_reason = entrant.reason
