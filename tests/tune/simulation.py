"""A tuned function whose candidates only move a clock, so that tests time nothing."""

import random

import numpy as np

from rooftile import InvalidConfig, settings
from rooftile.runtime.observe import counters
from rooftile.tune import Ceilings, Work, autotune


class Clock:
    now = 0.0

    def __call__(self):
        return self.now


class Simulated:
    """Candidate `n` takes `costs[n]` seconds. The roofline is 1 s, so the usual limit is 1.25 s."""

    def __init__(self, costs, *, noise=0.0, seed=0, configs=None, **options):
        self.costs, self.clock = list(costs), Clock()
        self.runs = []
        self._random = random.Random(seed)
        self._noise = noise
        options = {"work": lambda x: Work(flops=100), "ceilings": Ceilings(flops=100)} | options

        @autotune(configs or [{"n": n} for n in range(len(costs))], clock=self.clock, **options)
        def simulated(x, *, n):
            self._run(n, len(x))

        self.function = simulated

    def _run(self, n, size):
        cost = self.costs[n]
        cost = cost(size) if callable(cost) else cost
        if cost is None:
            raise InvalidConfig(f"{n} does not fit {size}")
        self.runs.append(n)
        self.clock.now += cost * (1 + self._noise * self._random.random())

    @property
    def compiled(self):
        """The candidates that have run, in the order of their first runs."""
        return list(dict.fromkeys(self.runs))

    def explain(self, size=8, effort="balanced"):
        with settings(tune_effort=effort):
            return self.function.explain(np.zeros(size))

    def call(self, size=8, effort="balanced"):
        """The candidates that one call ran."""
        self.runs.clear()
        with settings(tune_effort=effort):
            self.function(np.zeros(size))
        return list(self.runs)


def tunes(function, *args, **kwargs):
    before = counters["measured"]
    function(*args, **kwargs)
    return counters["measured"] > before


def fates(record):
    return [candidate.fate for candidate in record.candidates]


def scripted(configs, **options):
    """`autotune` on a clock that the candidates move: `spend(seconds)`."""
    clock = Clock()

    def spend(seconds):
        clock.now += seconds

    return autotune(configs, clock=clock, **options), spend
