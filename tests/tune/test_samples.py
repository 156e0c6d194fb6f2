import pytest

from rooftile import TuneError
from rooftile.tune import Effort, SampleSet, Work


def samples(*times):
    result = SampleSet()
    for seconds in times:
        result.push(seconds)
    return result


def test_an_empty_set_has_no_best():
    assert (len(samples()), samples().best, samples().converged) == (0, None, False)
    with pytest.raises(TuneError, match="no samples"):
        samples().stats()


def test_the_first_sample_is_dropped_from_the_third_on():
    assert (samples(5, 20).reliable, samples(5, 20).best) == ([5, 20], 5)
    assert (samples(5, 20, 21).reliable, samples(5, 20, 21).best) == ([20, 21], 20)


@pytest.mark.parametrize(
    ("times", "converged"),
    [
        ((10, 10, 10), False),
        ((5, 20, 21, 20), False),
        ((5, 20, 21, 20, 20), True),
        ((5, 20, 21, 19.7, 19.5), True),
        ((5, 20, 21, 20, 19), False),
        ((5, 20, 21, 20, 20, 10), False),
    ],
)
def test_a_set_converges_after_two_pushes_without_progress(times, converged):
    assert samples(*times).converged is converged


def test_samples_under_a_limit_include_the_first():
    assert samples(5, 50).any_under(5) and not samples(5, 50).any_under(4.9)
    assert not samples(5, 50).confirmed_under(10, 2)
    assert samples(5, 50, 6).confirmed_under(10, 2)


def test_stats_describe_the_reliable_samples():
    stats = samples(100, 1, 2, 6).stats()
    assert (stats.min, stats.median, stats.mean, stats.max) == (1, 2, 3, 6)
    assert stats.variance == pytest.approx(14 / 3)
    assert samples(7).stats().variance == 0


def test_each_effort_has_its_threshold():
    assert [effort.threshold for effort in Effort] == [0.6, 0.8, 0.95, None]


@pytest.mark.parametrize(
    "bad", [{"flops": -1}, {"bytes": float("nan")}, {"flops": "many"}, {"dtype": "text"}]
)
def test_work_that_makes_no_sense_is_refused(bad):
    with pytest.raises(TuneError, match=next(iter(bad))):
        Work(**bad)
