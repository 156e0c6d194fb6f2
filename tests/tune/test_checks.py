"""A check that could show little is made again, and a right config is never called wrong."""

import signal

import numpy as np
import pytest

import rooftile as rt
from rooftile.runtime.store import upkeep as store_upkeep
from rooftile.tune.search import load, results
from tests.devices import DEVICES
from tests.systems import SPARE_SIGNAL
from tests.tune.simulation import fates, scripted, tunes

pytestmark = pytest.mark.usefixtures("empty_store")

TWO = [{"n": 0}, {"n": 1}]


def real(*shape):
    return np.random.default_rng(0).standard_normal(shape, np.float32)


def right_or_quick(right, quick, **options):
    tune, spend = scripted(TWO, **options)

    @tune
    def function(x, y, *, n):
        spend(2 - n)
        return (quick if n else right)(x, y)

    return function


@pytest.mark.parametrize("size", [64, 20_000])
@pytest.mark.parametrize("fill", [0, 1, np.nan, np.inf])
def test_a_warm_up_on_plain_data_lets_no_wrong_config_serve_real_data(fill, size):
    function = right_or_quick(lambda x, y: x * y, lambda x, y: x[::-1] * y)
    x, y = np.full(size, fill, np.float32), real(size)
    for _ in range(40):
        function(x, y)
    assert function.explain(x, y).winner == {"n": 1}
    x[:] = y + 1
    assert (function(x, y) == x * y).all()
    assert fates(function.explain(x, y)) == ["winner", "wrong"]


def test_a_factor_of_zero_hides_nothing_for_good():
    function = right_or_quick(lambda x, y: x * y, lambda x, y: -x * y)
    x = real(8)
    function(x, 0.0)
    assert (function(x, 3.0) == 3 * x).all()


@pytest.mark.parametrize(
    "shapes",
    [[(4, 1024), (4, 1000)], [(4, 1024), (4, 768), (4, 992), (4, 1008)], [(64, 64), (48, 64)]],
)
def test_a_winner_is_checked_at_each_size_that_is_less_divisible(shapes):
    def whole_blocks(x, y):
        out = np.zeros_like(x)
        part = tuple(slice(n // 32 * 32 or n) for n in x.shape)
        out[part] = x[part] * y
        return out

    function = right_or_quick(lambda x, y: x * y, whole_blocks)
    for shape in shapes:
        assert (function(x := real(*shape), 2.0) == 2 * x).all()


def test_a_size_that_is_passed_as_an_int_is_checked_too():
    function = right_or_quick(lambda x, n: x[:n].sum(), lambda x, n: x[: n // 8 * 8].sum())
    x = real(64)
    assert [function(x, n) for n in (64, 32, 30)] == [x[:n].sum() for n in (64, 32, 30)]


def test_a_size_that_earlier_checks_cover_runs_once():
    runs = []
    function = right_or_quick(lambda x, y: x + y, lambda x, y: runs.append(1) or x + y)
    function(real(1001), 2.0)
    function(real(1000), 2.0)
    runs.clear()
    function(real(999), 2.0)
    assert runs == [1]


def test_an_output_whose_order_varies_is_compared_as_a_multiset():
    tune, spend = scripted([{"n": n} for n in range(3)])

    @tune
    def scatter(x, out, *, n):
        spend(3 - n)
        out[:] = np.random.default_rng().permutation(x)
        out[0] += n == 2

    assert fates(scatter.explain(real(100), real(100))) == ["slower", "winner", "wrong"]


def test_an_order_that_never_varies_must_be_kept():
    function = right_or_quick(lambda x, y: np.sort(x), lambda x, y: x.copy())
    assert fates(function.explain(real(100), None)) == ["winner", "wrong"]


@pytest.mark.parametrize("size", [100, 1000, 100_000])
@pytest.mark.parametrize("dtype", ["f4", "i8"])
def test_what_the_trusted_config_leaves_unwritten_is_not_compared(size, dtype):
    tune, spend = scripted([{"n": n} for n in range(3)])

    @tune
    def padded(x, *, n):
        spend(3 - n)
        out, count = np.empty_like(x), len(x) // 2 - (n == 2)
        out[:count] = x[:count]
        return out

    x = np.arange(1, size + 1, dtype=dtype)
    assert fates(padded.explain(x)) == ["slower", "winner", "wrong"]


@pytest.mark.parametrize("where", ["candidate", "wait", "reference"])
@pytest.mark.parametrize("error", [TimeoutError, ValueError, MemoryError])
def test_a_signal_handlers_exception_ends_tuning_and_stores_nothing(where, error, monkeypatch):
    def handler(*_):
        raise error("deadline")

    def pass_by(place):
        if place == where and alarms:
            signal.raise_signal(alarms.pop())

    alarms, before = [SPARE_SIGNAL], signal.signal(SPARE_SIGNAL, handler)
    monkeypatch.setattr(type(rt.device("cpu")), "synchronize", lambda _: pass_by("wait"))
    function = right_or_quick(
        lambda x, y: x + y,
        lambda x, y: pass_by("candidate") or x + y,
        reference=lambda x, y: pass_by("reference") or x + y,
    )
    try:
        with pytest.raises(error, match="deadline"):
            function(real(8), 2.0)
    finally:
        signal.signal(SPARE_SIGNAL, before)
    assert not store_upkeep.entries(["tuning"])
    assert function.explain(real(8), 2.0).winner == {"n": 1}


@pytest.fixture
def machine(monkeypatch):
    """Plays the scheduler's figures, and the probe."""

    class Machine:
        loaded, ran, waited = True, 0.0, 0.0

        def scheduled(self):
            self.ran, self.waited = self.ran + 1, self.waited + self.loaded
            return {"thread": (self.ran, self.waited)}

    played = Machine()
    monkeypatch.setattr(load, "scheduled", played.scheduled)
    monkeypatch.setattr(load, "is_quiet", lambda: not played.loaded)
    return played


def adding():
    return rt.autotune(TWO)(lambda x, *, n: x + 1)


def test_a_result_from_a_loaded_machine_is_tuned_again_once_it_is_quiet(machine):
    x = real(8)
    assert "loaded" in str(adding().explain(x))
    assert not tunes(adding(), x)
    machine.loaded = False
    with rt.settings(tune_effort="frozen"):
        assert not tunes(adding(), x)
    assert tunes(adding(), x)
    assert not tunes(adding(), x) and not adding().explain(x).loaded


def test_a_process_that_stays_up_tunes_it_again_too(machine, monkeypatch):
    monkeypatch.setattr(results, "_LOADED_PAUSE_SECONDS", 0)
    function, x = adding(), real(8)
    assert [tunes(function, x) for _ in range(3)] == [True, False, False]
    machine.loaded = False
    assert [tunes(function, x) for _ in range(3)] == [True, False, False]


def test_threads_that_wait_for_each_other_cost_one_more_tuning(machine, monkeypatch):
    monkeypatch.setattr(load, "is_quiet", lambda: True)
    assert [tunes(adding(), real(8)) for _ in range(3)] == [True, True, False]


@rt.kernel
def weigh(x, w, out, mirrored: rt.Const):
    i = rt.position()
    out[i] = x[i] * w[len(w) - 1 - i if mirrored else i]


@pytest.mark.skipif("wgpu:0" not in DEVICES, reason="needs WebGPU")
def test_plain_data_on_a_gpu_is_watched_but_seldom_waited_for_beside_real_data(monkeypatch):
    tune, spend = scripted(TWO)

    @tune
    def function(x, w, out, *, n):
        spend(2 - n)
        weigh.over(8)(x, w, out, bool(n))

    x, ones, out = (rt.asarray(a, "wgpu:0") for a in (real(8), np.ones(8, "f4"), real(8)))
    for _ in range(20):
        function(x, ones, out)
    with monkeypatch.context() as patch:
        patch.setattr(type(x.device), "_read", None)
        function(x, ones, out)
    zeros, w = rt.zeros(8, device="wgpu:0"), rt.asarray(real(16), "wgpu:0")[::2]
    for _ in range(20):
        function(zeros, w, out)
    function(x, w, out)
    assert (out.numpy() == real(8) * real(16)[::2]).all()


@pytest.mark.parametrize("fill", [0, 1])
def test_one_changed_element_of_a_large_plain_array_is_seen_at_once(fill):
    function = right_or_quick(lambda x, y: x * y, lambda x, y: x[::-1] * y)
    x, y = np.full(50_000, fill, np.float32), real(50_000)
    for _ in range(40):
        function(x, y)
    x[12_345] = 7
    assert np.array_equal(function(x, y), x * y)


@pytest.mark.parametrize("size", [8, 200])
def test_a_check_on_data_that_is_mostly_zeros_is_made_again(size):
    function = right_or_quick(lambda x, y: x * y, lambda x, y: x.T * y)
    x, y = np.eye(size, dtype=np.float32), real(size, size)
    for _ in range(20):
        function(x, y)
    assert np.array_equal(function(y, y), y * y)


def test_an_input_is_watched_after_any_number_of_plain_arrays():
    function = right_or_quick(lambda _, y: y + 1, lambda _, y: y[::-1] + 1)
    biases, y = [np.zeros(4, np.float32) for _ in range(20)], real(64)
    function(biases, np.zeros_like(y))
    assert np.array_equal(function(biases, y), y + 1)


@pytest.mark.parametrize("device", DEVICES)
def test_one_changed_element_is_seen_on_any_device(device):
    function = right_or_quick(lambda x, _: x.numpy() + 0, lambda x, _: x.numpy()[::-1] + 0)
    values = np.zeros(50_000, np.float32)
    for _ in range(20):
        function(rt.asarray(values, device=device), None)
    values[12_345] = 7
    assert np.array_equal(function(rt.asarray(values, device=device), None), values)
