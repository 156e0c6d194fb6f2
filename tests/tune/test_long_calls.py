"""A long call is timed on a part of its cubes, or with fewer samples. Here every call is long."""

from collections import Counter

import numpy as np
import pytest

import rooftile as rt
from rooftile.tune.search import trial
from tests.tune.simulation import fates

pytestmark = pytest.mark.usefixtures("empty_store")


@pytest.fixture(autouse=True)
def all_calls_are_long(monkeypatch):
    monkeypatch.setattr(trial, "_LONG_SECONDS", 0)
    monkeypatch.setattr(trial, "_PART_SECONDS", 0)


def test_a_users_function_gets_two_samples():
    runs = Counter()

    @rt.autotune([{"n": n} for n in range(4)])
    def fill(x, *, n):
        runs.update([n])
        x[:] = 1

    record = fill.explain(np.zeros(8))
    assert sorted(runs) == [0, 1, 2, 3]
    assert max(len(candidate.samples) for candidate in record.candidates) == 2


@rt.kernel
def spin(x, out, rounds, last_error):
    total = x[rt.cube_pos()]
    for _ in range(rounds):
        total = total * 0.5 + 1
    out[rt.cube_pos()] = total + (last_error if rt.cube_pos() == len(x) - 1 else 0)


@pytest.mark.parametrize(("error", "outcome"), [(0, "winner"), (1, "wrong")])
def test_an_ops_winner_on_a_part_is_checked_whole(monkeypatch, error, outcome):
    monkeypatch.setattr("rooftile.tune.keys.definition.in_library", lambda _: True)
    whole, run_whole = [], trial.Trial.warm_up
    monkeypatch.setattr(
        trial.Trial, "warm_up", lambda self, c: whole.append(c.rank) or run_whole(self, c)
    )
    configs = [{"rounds": n, "error": error * (n == 40)} for n in (8000, 16000, 40)]

    @rt.autotune(configs, writes=("out",))
    def settle(x, out, *, rounds, error):
        spin[len(x), 1](x, out, rounds, error)

    x, out = np.random.default_rng(0).random((2, 8192), np.float32)
    assert fates(settle.explain(x, out))[2] == outcome and whole == [0, 2]
    settle(x, out)
    np.testing.assert_allclose(out, 2, rtol=1e-6)
