import itertools
import math
import random
import statistics

import numpy as np
import pytest

from rooftile import TuneError, settings
from rooftile.tune import Ceilings, Effort, Work
from rooftile.tune.search.rules import without
from tests.tune.simulation import Simulated, fates

pytestmark = pytest.mark.usefixtures("empty_store")


def counts(record):
    return [len(candidate.samples) for candidate in record.candidates]


def test_two_samples_under_the_limit_end_the_search_and_the_rest_are_never_compiled():
    race = Simulated([2, 1.25, 1, 1])
    record = race.explain()
    assert (record.winner, record.stop_reason) == ({"n": 1}, "bound")
    assert race.compiled == [0, 1]
    assert counts(record) == [1, 2, 0, 0]


@pytest.mark.parametrize(
    ("effort", "winner"), [("minimal", 1), ("balanced", 2), (Effort.EXTENSIVE, 3), ("full", 4)]
)
def test_more_effort_goes_closer_to_the_roofline(effort, winner):
    assert Simulated([2, 1.6, 1.2, 1.04, 1]).explain(effort=effort).winner == {"n": winner}


def test_the_limit_is_the_slower_term_over_the_threshold_plus_a_launch():
    ceilings = Ceilings(flops=100, bandwidth=10, launch_overhead=0.5)
    record = Simulated([9, 3, 2], work=lambda x: Work(100, 20), ceilings=ceilings).explain()
    assert (record.bound.limit, record.bound.bound_by) == (2 / 0.8 + 0.5, "memory")
    assert (record.winner, record.share) == ({"n": 1}, 2 / 3)


@pytest.mark.parametrize("peak", [0, math.nan, math.inf])
def test_a_term_with_no_usable_peak_is_dropped(peak):
    def explain(size, **peaks):
        ceilings = Ceilings(**peaks, launch_overhead=5)
        return Simulated([2, 1], work=lambda x: Work(100, 20), ceilings=ceilings).explain(size)

    assert explain(8, flops=100, bandwidth=peak).bound.limit == 6.25
    unbounded = explain(64, flops=peak, bandwidth=peak)
    assert (unbounded.bound, unbounded.winner) == (None, {"n": 1})


def test_one_lucky_sample_does_not_end_the_search():
    times = itertools.chain([3, 1], itertools.repeat(3))
    record = Simulated([lambda size: next(times), 2]).explain()
    assert (record.winner, record.stop_reason) == ({"n": 1}, "converged")


def test_the_limit_is_checked_after_each_round():
    times = itertools.chain([3, 3], itertools.repeat(1.1))
    record = Simulated([2, lambda size: next(times)]).explain()
    assert (record.winner, record.stop_reason, counts(record)) == ({"n": 1}, "bound", [3, 3])


@pytest.mark.parametrize(
    ("cost", "effort", "tried"),
    [(1.5, "balanced", 7), (3, "balanced", 13), (1.5, "extensive", 13), (3, "extensive", 25)],
)
def test_patience_is_longer_far_from_the_roofline_and_at_extensive(cost, effort, tried):
    race = Simulated([cost] + [0.99 * cost] * 39)
    assert race.explain(effort=effort).stop_reason == "patience"
    assert len(race.compiled) == tried


def test_a_new_leader_renews_patience_and_invalid_configs_do_not_use_it_up():
    race = Simulated([1.9] * 6 + [1.5] + [None] * 9 + [1.5] * 9)
    race.explain()
    assert race.compiled == [*range(7), *range(16, 22)]


@pytest.mark.parametrize(("options", "effort"), [({"work": None}, "balanced"), ({}, "full")])
def test_every_candidate_is_tried_with_no_work_or_at_full(options, effort):
    race = Simulated([1.1] * 30 + [1], **options)
    assert race.explain(effort=effort).winner == {"n": 30}


def test_slow_candidates_are_dropped_at_three_samples_but_two_are_kept():
    record = Simulated([4, 2, 3.5, 5], work=None).explain()
    assert fates(record) == ["dropped", "winner", "slower", "dropped"]
    assert counts(record) == [3, 5, 5, 3]


def test_rounds_are_interleaved():
    race = Simulated([2, 2.1, 2.2], work=None)
    race.explain()
    assert race.runs == [0, 0, 1, 1, 2, 2] + [0, 1, 2] * 4


def test_a_candidate_many_times_slower_gets_one_sample():
    assert counts(Simulated([2, 50, 2.5], work=None).explain()) == [5, 1, 5]


def test_the_race_ends_at_ten_samples():
    falling = (3 * 0.95**n for n in itertools.count())
    record = Simulated([lambda size: next(falling), 3], work=None).explain()
    assert (record.stop_reason, counts(record)) == ("sample limit", [10, 10])


def test_a_steady_candidate_beats_an_erratic_one_with_a_better_minimum():
    erratic = itertools.cycle([2, 4])
    assert Simulated([lambda size: next(erratic), 2.2], work=None).explain().winner == {"n": 1}


def test_a_candidate_that_beats_the_ceiling_raises_it_and_does_not_end_the_search():
    ceilings = Ceilings(flops=100)
    record = Simulated([0.75, 0.75, 0.25], ceilings=ceilings).explain()
    assert record.winner == {"n": 2} and record.stop_reason != "bound"
    assert ceilings.peak_flops("f32") == 400
    assert "beat the ceiling" in str(record)


def test_a_fallback_group_runs_only_when_the_one_before_has_no_valid_candidate():
    def small_only(size):
        return 3 if size < 100 else None

    race = Simulated([small_only, small_only, 2], configs=[[{"n": 0}, {"n": 1}], [{"n": 2}]])
    assert 2 not in race.call(8)
    assert set(race.call(1000)) == {2}


def test_the_best_three_of_the_nearest_key_go_first():
    near, far = [3, 3, 2.2, 2.1, 2, 3], [2, 2.1, 2.2, 3, 3, 3]
    race = Simulated([lambda size, n=n: (near if size < 999 else far)[n] for n in range(6)])
    race.call(8), race.call(4096), race.call(32)
    assert race.compiled == [4, 3, 2, 0, 1, 5]


def test_each_rule_can_be_switched_off_alone():
    race = Simulated([1.5, 1.1] + [1.5] * 20)
    with without("bound"):
        assert len(set(race.call(8))) == 8
    with without("bound", "patience"):
        assert len(set(race.call(16))) == 22
    with without("neighbours"):
        assert set(race.call(32)) == {0, 1}
    assert race.call(64) == [1, 1, 1, 0, 1]  # 0 runs only to establish_answer for the answer


def test_with_noise_balanced_compiles_a_fraction_and_loses_little(tmp_path):
    compiled, losses = [], []
    for seed in range(20):
        draw = random.Random(seed)
        best = 1 / draw.uniform(0.4, 1)
        costs = [best * (1 + 0.04 * n + draw.uniform(0, 0.3)) for n in range(40)]
        race = Simulated(costs, noise=0.15, seed=seed)
        with settings(cache_dir=tmp_path / str(seed)):
            losses.append(costs[race.explain().winner["n"]] / min(costs))
        compiled.append(len(race.compiled) / 40)
    assert statistics.mean(compiled) < 1 / 3
    assert statistics.geometric_mean(losses) < 1.03


def test_a_candidate_that_fails_late_does_not_win():
    times = itertools.chain([1.5] * 3, itertools.repeat(None))
    record = Simulated([lambda size: next(times), 2]).explain()
    assert fates(record) == ["invalid", "winner"]


def test_with_no_candidate_left_the_error_lists_each_reason():
    with pytest.raises(TuneError, match=r"0 does not fit 8\s+with n=0\s+1 does not fit 8"):
        Simulated([None, None]).function(np.zeros(8))


def test_the_librarys_ordered_configs_get_half_the_patience(monkeypatch):
    monkeypatch.setattr("rooftile.tune.keys.definition.in_library", lambda _: True)
    race = Simulated([1.5] * 20, writes=("x",))
    assert race.explain().stop_reason == "patience" and len(race.compiled) == 4


def test_a_machine_that_speeds_up_does_not_renew_patience():
    race = Simulated([lambda size: 1.9 * 0.97 ** len(race.compiled[:9])] * 20)
    race.explain()
    assert len(race.compiled) == 7
