"""Keys, stored results, `off` and `frozen`, threads. A new Simulated stands for a new process."""

import os
import subprocess
import sys
import threading
from dataclasses import dataclass

import numpy as np
import pytest

import rooftile as rt
from rooftile import Error, InvalidConfig, TuneError, ops, settings
from rooftile.runtime.observe import counters
from rooftile.tune import autotune
from rooftile.tune.search.progress import listen
from tests.tune.simulation import Simulated, scripted, tunes

pytestmark = pytest.mark.usefixtures("empty_store")

TWO = [{"n": 0}, {"n": 1}]
COSTS = [3, 2]


def idle(**options):
    @scripted(TWO, **options)[0]
    def function(a, b=None, *, n):
        pass

    return function


def test_lengths_up_to_4096_take_13_tunings():
    function, x = idle(), np.zeros(4096)
    assert sum(tunes(function, x[:length]) for length in range(1, 4097)) == 13


@pytest.mark.parametrize(("effort", "tunings"), [("balanced", 1), ("extensive", 4), ("full", 16)])
def test_keys_are_finer_at_higher_efforts(effort, tunings):
    function = idle()
    with settings(tune_effort=effort):
        assert sum(tunes(function, np.zeros(n)) for n in range(17, 33)) == tunings


def test_position_and_keyword_order_make_no_difference():
    function, x, y = idle(), np.zeros(4), np.zeros(9)
    assert tunes(function, x, y)
    assert not tunes(function, a=x, b=y) and not tunes(function, b=y, a=x)


@dataclass(frozen=True)
class Options:
    tile: int


SQUARE = np.zeros((8, 8))


@pytest.mark.parametrize(
    ("first", "second", "differ"),
    [
        (SQUARE, SQUARE.astype(np.float32), True),
        (SQUARE, SQUARE.T, True),
        (SQUARE, np.zeros((8, 16))[:, ::2], True),
        (np.zeros((8, 16))[:, :8], np.zeros((8, 99))[:, :7], False),
        (SQUARE, np.broadcast_to(np.zeros(8), (8, 8)), True),
        (1, 2, False),
        (1, 1.0, True),
        (np.float32(1), np.float32(2), False),
        ((1, SQUARE), (2, SQUARE), False),
        (True, False, True),
        ("relu", "gelu", True),
        (np.exp, np.log, True),
        (lambda v: v, lambda v: -v, True),
        (np.float32, np.float64, True),
        (Options(1), Options(2), True),
        (Options(1), Options(1), False),
        (object(), object(), False),
    ],
)
def test_what_the_key_holds(first, second, differ):
    function = idle()
    function(first)
    assert tunes(function, second) is differ


def test_a_key_function_replaces_the_sizes_only():
    function = idle(key=lambda b: [b > 10])
    calls = [(np.zeros(4), 1), (np.zeros(999), 2), (np.zeros(4), 11), (np.zeros(4, "i4"), 1)]
    assert [tunes(function, *call) for call in calls] == [True, False, True, True]


def test_a_higher_effort_answers_a_lower_one_and_not_the_reverse():
    race = Simulated([1.2, 1])
    assert race.call(256)[-1] == 0
    assert len(race.call(256, "full")) > 1
    assert race.call(256) == race.call(250, "minimal") == race.call(250, "extensive") == [1]
    assert len(race.call(250, "full")) > 1
    assert len(race.call(100, "full")) > 1
    assert race.call(100) == [1] and len(race.call(101)) > 1


def test_the_environment_is_read_at_each_call(monkeypatch, tmp_path):
    function = idle()
    function(SQUARE)
    monkeypatch.setenv("ROOFTILE_TUNE_EFFORT", "full")
    assert tunes(function, SQUARE)
    monkeypatch.setenv("ROOFTILE_CACHE_DIR", str(tmp_path / "other"))
    assert tunes(function, SQUARE)
    monkeypatch.setenv("ROOFTILE_TUNE_EFFORT", "utmost")
    with pytest.raises(Error, match=r"utmost.*balanced"):
        function(SQUARE)


def test_a_winner_that_is_invalid_for_the_real_shape_falls_back_with_its_writes_undone():
    tune, spend = scripted([{"width": w} for w in (1, 2, 8)])

    @tune
    def bump(x, *, width):
        spend(1 / width)
        x += 1
        if len(x) % width:
            raise InvalidConfig(f"{len(x)} is no multiple of {width}")
        widths.append(width)

    widths = []
    bump(np.zeros(256))
    for length, width in [(255, 1), (250, 2), (129, 1), (248, 8), (255, 1)]:
        x, measured = np.zeros(length), counters["measured"]
        bump(x)
        assert widths[-1] == width and (x == 1).all() and counters["measured"] == measured
    assert "width=8, is invalid here" in str(bump.explain(np.zeros(255)))


def test_a_fallback_is_never_a_candidate_that_was_wrong():
    @scripted([{"n": n} for n in range(2)])[0]
    def function(x, *, n):
        if n == 0 and len(x) % 2:
            raise InvalidConfig("odd")
        return n

    function(np.zeros(8))
    with pytest.raises(TuneError, match=r"(?s)odd.*was wrong"):
        function(np.zeros(7))


def test_a_winner_that_is_invalid_for_a_number_falls_back():
    tune, spend = scripted(TWO)

    @tune
    def function(size, *, n):
        spend(2 - n)
        if n and size > 10:
            raise InvalidConfig("too large")

    function(1)
    assert not tunes(function, 11)


def test_a_configs_function_is_called_once_per_shape_and_its_list_is_obeyed():
    asked = []

    def configs(x):
        asked.append(len(x))
        return [{"n": 0}] if len(x) % 2 else TWO

    race = Simulated(COSTS, configs=configs)
    assert race.call(8)[-1] == 1
    assert (race.call(8), race.call(7), race.call(7), race.call(6)) == ([1], [0], [0], [1])
    race.function(np.zeros(99), n=1)
    assert asked == [8, 7, 6]


@pytest.mark.parametrize(
    "change",
    [
        {"version": 2},
        {"reference": lambda x: None},
        {"tolerance": 0.1},
        {"configs": [{"n": 1}, {"n": 0}]},
    ],
)
def test_an_outdated_winner_is_tuned_again_except_when_off_or_frozen(change):
    Simulated(COSTS).call()
    assert Simulated(COSTS).call() == [1]
    changed = Simulated(COSTS, **change)
    assert changed.call(effort="off") == changed.call(effort="frozen") == [1]
    assert len(changed.call()) > 1
    assert Simulated(COSTS, **change).call() == [1]


def test_off_takes_the_first_valid_config_and_frozen_refuses():
    race = Simulated([None, 3, 2])
    assert race.call(effort="off") == [1]
    assert race.explain(effort="off").stop_reason == "not tuned"
    with pytest.raises(TuneError, match=r"frozen.*simulated\(x: f64\[8\]\)"):
        race.call(effort="frozen")
    race.call()
    assert race.call(effort="off") == race.call(7, "frozen") == [2]


def test_a_winner_whose_config_is_gone_gives_way_to_the_first_valid_one():
    Simulated([None, 4, 3, 2]).call()
    fewer = Simulated([None, 4, 3], configs=[{"n": n} for n in range(3)])
    assert fewer.call(effort="frozen") == fewer.call(effort="off") == [1]
    assert "gone" in fewer.explain(effort="frozen").note
    with pytest.raises(TuneError, match="frozen"):
        fewer.call(99, "frozen")


def test_frozen_tries_the_exact_key_before_a_coarser_one():
    race = Simulated([lambda size: 2 if size == 7 else 4, 3])
    race.call(8), race.call(7, "full")
    assert (race.call(7, "frozen"), race.call(6, "frozen")) == ([0], [1])


def test_two_closures_from_one_factory_are_different_functions():
    def make(fastest):
        tune, spend = scripted(TWO)

        @tune
        def function(x, *, n):
            spend(1 + (n != fastest))

        return function

    assert [make(n).explain(SQUARE).winner["n"] for n in (0, 1)] == [0, 1]
    assert not tunes(make(0), SQUARE)


def test_a_closure_that_keeps_a_log_is_still_the_same_function():
    log, counts = [], {0: 0, 1: 0}

    def make():
        @scripted(TWO)[0]
        def function(x, *, n):
            log.append(n)
            counts[n] += 1

        return function

    assert tunes(make(), SQUARE) and not tunes(make(), SQUARE)


SCRIPT = """
import dataclasses, enum, numpy as np
from rooftile.runtime.observe import counters
from rooftile.tune import autotune

Mode = enum.Enum("Mode", "A B")
Tile = dataclasses.make_dataclass("Tile", ["names"], frozen=True)
def helper(x): return x + {step}

values = [Mode.A, Tile(frozenset("abcdef")), np.float32, helper, lambda v: v, object(), object()]
@autotune([{{"value": value}} for value in values], clock=float)
def function(x, *, value):
    return helper(x)

function(np.zeros({size}))
print(counters["measured"] > 0)
"""


def test_another_process_finds_the_result_until_a_helper_changes(tmp_path):
    def measures(run, step, size):
        (tmp_path / run).mkdir()
        (script := tmp_path / run / "main.py").write_text(SCRIPT.format(step=step, size=size))
        environment = os.environ | {"PYTHONHASHSEED": run}
        return subprocess.check_output([sys.executable, script], env=environment).strip() == b"True"

    assert [measures("1", 1, 8), measures("2", 1, 8), measures("3", 2, 7)] == [True, False, True]


def test_threads_that_hit_one_cold_key_tune_it_once():
    @autotune(TWO)
    def bump(x, *, n):
        x += 1

    arrays, tuners, start = np.zeros((8, 50_000)), set(), threading.Barrier(8)

    def work(x):
        start.wait()
        with listen(lambda event: tuners.add(threading.current_thread())):
            bump(x)

    threads = [threading.Thread(target=work, args=(x,)) for x in arrays]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert len(tuners) == 1 and (arrays == 1).all()


def test_a_function_may_call_itself_on_the_key_that_it_is_tuning():
    @autotune(TWO)
    def bump(x, times, *, n):
        x += 1
        if times > 1:
            bump(x, times - 1)

    bump(x := np.zeros(4), 3)
    assert (x == 3).all()


def test_nothing_tunes_during_capture_or_on_a_simulator(monkeypatch):
    race = Simulated(COSTS)
    with settings(device="sim"):
        assert race.call() == race.call(effort="frozen") == [0]
    with monkeypatch.context() as patch:
        patch.setattr(rt.device("cpu"), "_capturing", True, raising=False)
        assert race.call() == [0]
    assert race.call()[-1] == 1


def test_a_store_that_cannot_be_written_costs_one_tuning(tmp_path, recwarn):
    (tmp_path / "file").touch()
    race = Simulated(COSTS)
    with settings(cache_dir=tmp_path / "file" / "store"):
        race.call(8)
        assert race.call(7) == [1]


def test_two_tunings_of_one_function_keep_a_result_each():
    def both():
        return Simulated(COSTS), Simulated(COSTS, configs=TWO[:1])

    assert all(len(race.call()) > 1 for race in both())
    assert [race.call() for race in both()] == [[1], [0]]
    assert [race.call(effort="frozen") for race in both()] == [[1], [0]]


def test_a_candidate_that_raises_is_skipped_when_off_too():
    @autotune(TWO)
    def function(x, *, n):
        x += 1
        return 1 / n

    with settings(tune_effort="off"):
        assert function(x := np.zeros(3)) == 1 and (x == 1).all()


def test_a_replaced_environment_is_read_too(monkeypatch):
    monkeypatch.setattr(os, "environ", dict(os.environ))
    function = idle()
    function(SQUARE)
    os.environ["ROOFTILE_TUNE_EFFORT"] = "full"
    assert tunes(function, SQUARE)


def defined_in(module, source, file="app.py"):
    namespace = {"__name__": module, "__file__": file}
    exec(source, namespace)
    return namespace


def test_a_spawned_process_finds_what_the_main_script_tuned():
    def function(module):
        return autotune(TWO)(defined_in(module, "def function(x, *, n): pass")["function"])

    assert tunes(function("__main__"), SQUARE) and not tunes(function("__mp_main__"), SQUARE)


def test_a_helper_counts_when_the_program_is_an_installed_package():
    def function(step, folder):
        source = f"def helper(x): return x + {step}\ndef function(x, *, n): return helper(x)"
        return autotune(TWO)(defined_in("app.core", source, f"{folder}/app/core.py")["function"])

    versions = [(1, "checkout"), (1, "site-packages"), (2, "site-packages")]
    assert [tunes(function(*version), SQUARE) for version in versions] == [True, False, True]


def test_a_list_of_numbers_counts_by_its_rounded_length():
    function = idle()
    assert sum(tunes(function, list(range(length))) for length in range(1, 33)) == 6


def test_a_function_is_the_same_before_and_after_an_op_that_it_names_is_loaded(monkeypatch):
    def function():
        source = "from rooftile import ops\ndef function(x, *, n): return ops.gelu and None"
        return autotune(TWO)(defined_in("app", source)["function"])

    monkeypatch.delitem(vars(ops), "gelu", raising=False)
    assert tunes(function(), SQUARE) and not tunes(function(), SQUARE)
