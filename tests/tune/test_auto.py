"""The effort `auto` on ranked functions. A new Simulated stands for a new process."""

import os
import random
import signal
import subprocess
import sys
import threading

import numpy as np
import pytest

import rooftile as rt
from rooftile import TuneError, ops, settings
from rooftile.runtime import store
from rooftile.runtime.observe import counters
from rooftile.runtime.store import upkeep
from rooftile.tune.auto import account
from rooftile.tune.check import rehearsal, undo
from rooftile.tune.search.rules import without
from tests.tune.simulation import Clock, Simulated, fates, scripted, tunes

pytestmark = pytest.mark.usefixtures("empty_store")

ONE_ORDER = {"sum_order": lambda config: 0}


def ranked(costs, **options):
    return Simulated(costs, ranked=True, name="ranked", **options)


def use(simulated, calls, size=8):
    """The config that each call ran for good, and the seconds of those runs."""
    ran = [simulated.call(size, "auto")[-1] for _ in range(calls)]
    return ran, sum(simulated.costs[n] for n in ran)


def labels():
    return [entry.label for entry in upkeep.entries(["tuning"])]


def test_it_is_the_default_and_tunes_other_functions_as_balanced_does():
    simulated = Simulated([3, 2])
    simulated.function(np.zeros(8))
    assert simulated.runs[-1] == 1 and simulated.explain(effort="auto").effort == "balanced"
    assert rt.runtime.settings.current.tune_effort == "auto"


def test_a_cold_key_runs_its_first_config_once_and_copies_nothing(monkeypatch):
    for spied in (rehearsal.Rehearsal, undo.Undo):
        monkeypatch.setattr(spied, "_add" if spied is rehearsal.Rehearsal else "_save", None)
    runs = []

    @rt.autotune([{"n": 0}, {"n": 1}], ranked=True, reference=lambda x: runs.append("reference"))
    def double(x, *, n):
        runs.append(n)
        x *= 2

    assert not tunes(double, x := np.ones(5)) and not tunes(double, np.ones(7))
    assert runs == [0, 0] and (x == 2).all()
    a = np.random.default_rng(0).standard_normal((70, 50), np.float32)
    assert not tunes(ops.matmul, a, a.T)


def test_a_first_config_that_does_not_fit_gives_way():
    assert use(ranked([None, 2, 1]), 1)[0] == [1]


@pytest.mark.parametrize("seed", range(6))
def test_a_hot_key_reaches_the_winner_within_a_tenth_of_its_time(seed):
    chance = random.Random(seed)
    costs = [4, *(chance.uniform(2.5, 5) for _ in range(chance.randrange(1, 5))), 2]
    simulated, spent = ranked(costs, **ONE_ORDER), 0
    for _ in range(2500):
        (last,), seconds = use(simulated, 1)
        spent += seconds
        assert simulated.clock.now - spent <= 0.1 * spent
    assert last == len(costs) - 1
    assert labels() and not any("untuned" in label for label in labels())
    assert not tunes(ranked(costs).explain)  # which a measuring effort accepts


def test_a_slice_tries_one_candidate():
    simulated, seen = ranked([4, 3, 3.5, 2], **ONE_ORDER), {0}
    for _ in range(1500):
        runs = set(simulated.call(8, "auto"))
        assert len(runs - seen) <= 1
        seen |= runs
    assert seen == {0, 1, 2, 3}


def test_a_winner_that_sums_in_another_order_waits_for_the_next_process():
    costs, options = [4, 2, 3], {"sum_order": lambda config: config["n"] == 1}
    ran, _ = use(first := ranked(costs, **options), 1500)
    assert ran[0] == 0 and ran[-1] == 2 and 1 not in ran
    assert use(first, 1, size=7)[0] == [2]
    record = first.explain(effort="auto")
    assert record.winner == {"n": 2} and "n=1, may sum in another order" in record.note
    assert use(ranked(costs, **options), 1)[0] == [1]


def test_without_a_sum_order_no_config_takes_over():
    assert set(use(ranked([4, 2]), 1000)[0]) == {0}
    assert use(ranked([4, 2]), 1)[0] == [1]


def test_nor_does_one_if_some_shape_has_run_a_config_of_another_order():
    costs = [lambda size: 4 if size == 8 else None, 5, 2]
    simulated = ranked(costs, sum_order=lambda config: config["n"] == 1)
    assert simulated.call(7, "auto") == [1]
    assert {simulated.call(8, "auto")[-1] for _ in range(1500)} == {0}
    assert simulated.call(7, "auto") == [1]


@pytest.mark.parametrize("effort", ["balanced", "full"])
def test_a_winner_from_elsewhere_does_not_change_a_running_key(effort):
    use(running := ranked([4, 2]), 1)
    assert ranked([4, 2]).call(8, effort)[-1] == running.call(8, effort)[-1] == 1
    assert set(use(running, 600)[0]) | set(use(running, 1, size=7)[0]) == {0}
    assert use(ranked([4, 2]), 1)[0] == [1]


def test_a_key_that_is_near_the_bound_is_left_alone():
    use(simulated := ranked([1.1, 1.05]), 1500)
    simulated.runs.clear()
    assert "near the roofline" in ranked([1.1, 1.05]).explain(effort="frozen").note
    assert simulated.clock.now < 1510 * 1.1
    assert "left alone: it was already near" in simulated.explain(effort="auto").note


def test_the_nearer_the_bound_the_later_the_first_rival():
    def calls_before_a_rival(cost):
        simulated = Simulated([cost, cost], ranked=True, name=str(cost))
        return next(n for n in range(2000) if 1 in simulated.call(8, "auto"))

    assert calls_before_a_rival(1.3) > 1.5 * calls_before_a_rival(4)


def test_a_rare_key_is_not_tuned_until_explain_does_it_and_says_why():
    _, seconds = use(simulated := ranked([4, 2], **ONE_ORDER), 100)
    assert simulated.clock.now == seconds == 400
    record = simulated.explain(effort="auto")
    assert fates(record) == ["slower", "winner"] and record.winner == {"n": 1}
    assert "left alone: its 100 calls took about 400 s, too little" in record.note
    assert use(simulated, 1)[0] == [1]


def test_what_ran_serves_frozen_and_is_still_tuned_by_an_effort_that_measures():
    use(ranked([4, 2]), 1)
    assert ["untuned" in label for label in labels()] == [True]
    assert ranked([4, 2]).call(8, "frozen") == [0]
    assert ranked([4, 2], version=2).call(8, "frozen") == [0]
    assert ranked([4, 2]).explain(effort="frozen").stop_reason == "not tuned"
    with pytest.raises(TuneError, match="frozen"):
        ranked([4, 2]).call(64, "frozen")
    assert ranked([4, 2]).call(8, "minimal")[-1] == 1
    assert ["untuned" in label for label in labels()] == [False]


def test_a_wrong_candidate_never_takes_over():
    tune, spend = scripted([{"n": n} for n in range(3)], ranked=True, **ONE_ORDER)

    @tune
    def double(x, out, *, n):
        spend([4, 1, 2][n])
        out[:] = 2 * x + (n == 1)
        return n * 0

    x, out = np.random.default_rng(0).random(9), np.empty(9)
    for _ in range(1000):
        double(x, out)
        assert (out == 2 * x).all()
    assert fates(double.explain(x, out)) == ["slower", "wrong", "winner"]


def test_a_winner_of_slices_on_zeros_is_checked_again_on_other_data():
    tune, spend = scripted([{"n": 0}, {"n": 1}], ranked=True, **ONE_ORDER)

    @tune
    def double(x, out, *, n):
        spend([4, 1][n])
        out[:] = (2 + n) * x

    x, out = np.zeros(9), np.empty(9)
    for _ in range(1000):
        double(x, out)
    assert double.explain(x, out).winner == {"n": 1}
    x[:] = np.random.default_rng(0).random(9)
    double(x, out)
    assert (out == 2 * x).all()


def test_a_first_config_that_the_reference_shows_wrong_gives_way_at_once():
    def reference(x, out):
        out[:] = 2 * x

    tune, spend = scripted([{"n": 0}, {"n": 1}], ranked=True, reference=reference)

    @tune
    def double(x, out, *, n):
        spend(4)
        out[:] = (3 - n) * x

    x, out = np.random.default_rng(0).random(9), np.empty(9)
    for _ in range(400):
        double(x, out)
    assert (out == 2 * x).all()


def test_a_reference_that_refuses_some_data_fails_no_call():
    def reference(x, out):
        out[:] = 2 * np.asarray_chkfinite(x)

    tune, spend = scripted([{"n": 0}, {"n": 1}], ranked=True, reference=reference, **ONE_ORDER)

    @tune
    def double(x, out, *, n):
        spend(4 - 2 * n)
        out[:] = 2 * x

    x, out = np.array([1, np.inf, 3]), np.empty(3)
    for _ in range(600):
        double(x, out)
    assert (out == 2 * x).all()
    with pytest.raises(TuneError, match="the reference of"):
        double.explain(x, out)


def test_a_faulty_work_shows_at_the_first_call():
    with pytest.raises(TuneError, match="`work` of simulated gave 100"):
        use(ranked([4, 2], work=lambda x: 100), 1)


def test_slices_that_are_interrupted_come_ever_more_rarely():
    def too_slow_to_compile(size):
        raise KeyboardInterrupt

    simulated, interrupted = ranked([4, too_slow_to_compile]), []
    for call in range(5000):
        try:
            simulated.call(8, "auto")
        except KeyboardInterrupt:
            interrupted.append(call)
    gaps = np.diff([0, *interrupted[:20]])
    assert 2 <= len(gaps) <= 5 and (np.diff(gaps) > 0).all()


SCALE = [1.0]


@rt.kernel
def scale_kernel(x: rt.Tensor, out: rt.Tensor):
    out[rt.unit_pos()] = SCALE[0] * x[rt.unit_pos()]


@pytest.mark.filterwarnings("ignore:Rooftile's store")
@pytest.mark.parametrize("mode", [0o644, 0o444])
def test_a_half_tuned_key_starts_again_once_its_kernel_has_changed(monkeypatch, empty_store, mode):
    def process(calls):
        tune, spend = scripted([{"n": n} for n in range(5)], ranked=True, name="scale")

        @tune
        def scale(x, out, *, n):
            ran.append(n)
            if len(ran) > calls + 100:
                pytest.fail("it is going round in circles")
            spend(2 if n == 1 else 4)
            scale_kernel[1, 8](x, out)

        ran.clear()
        for _ in range(calls):
            scale(x, out)
        return ran[-1]

    x, out, ran = np.random.default_rng(0).random(8), np.empty(8), []
    assert (process(300), process(1)) == (0, 1)
    (empty_store / "store.sqlite").chmod(mode)
    monkeypatch.setitem(globals(), "SCALE", [2.0])
    assert process(1) == 0 and (out == 2 * x).all()


def test_a_function_that_is_made_again_keeps_its_bits_and_its_count():
    def made():
        @rt.autotune([{"n": 0}, {"n": 1}], ranked=True, name="made", clock=clock)
        def function(x, *, n):
            ran.append(n)
            clock.now += 4 - 2 * n

        return function

    clock, ran, answers = Clock(), [], set()
    for _ in range(40):
        function = made()
        for _ in range(15):
            function(np.zeros(8))
            answers.add(ran[-1])
    assert answers == {0} and 1 in ran


def test_a_winner_of_a_lower_effort_is_where_it_starts():
    assert ranked([4, 2, 3]).call(8, "minimal")[-1] == 1
    simulated = ranked([4, 2, 1], **ONE_ORDER)
    assert simulated.call(8, "auto") == [1] and use(simulated, 1500)[0][-1] == 2


@pytest.mark.filterwarnings("ignore:Rooftile's store")
@pytest.mark.parametrize("read_only", [False, True])
def test_what_earlier_processes_earned_is_spent_only_once(empty_store, read_only):
    use(ranked([4] * 6), 240)
    account.store_usage()
    (empty_store / "store.sqlite").chmod(0o444 if read_only else 0o644)
    workers = [ranked([4] * 6) for _ in range(8)]
    seconds = sum(use(worker, calls)[1] for calls in (1, 20) for worker in workers)
    earned = 0 if read_only else 240 * 4
    assert sum(worker.clock.now for worker in workers) - seconds <= 0.1 * (earned + seconds)


def test_slices_leave_no_trace_in_the_arguments_even_with_threads():
    tune, spend = scripted([{"n": 0}, {"n": 1}], ranked=True, **ONE_ORDER)

    @tune
    def count(total, *, n):
        spend(4 - 2 * n)
        total += 1

    def work(total):
        with settings(cache_dir=folder):
            for _ in range(600):
                count(total)

    folder, totals = store.location(), np.zeros((3, 4))
    threads = [threading.Thread(target=work, args=[total]) for total in totals]
    measured = counters["measured"]
    _ = [thread.start() for thread in threads], [thread.join() for thread in threads]
    assert (totals == 600).all() and counters["measured"] > measured


def test_arguments_that_cannot_be_copied_are_left_alone():
    tune, spend = scripted([{"n": 0}, {"n": 1}], ranked=True)
    runs = []

    @tune
    def locked(lock, *, n):
        spend(4)
        runs.append(n)

    lock = threading.Lock()
    for _ in range(1000):
        locked(lock)
    assert runs == [0] * 1000


@pytest.mark.filterwarnings("ignore:Rooftile's store")
@pytest.mark.parametrize("harm", ["read-only", "damaged", "deleted"])
def test_a_store_in_trouble_fails_no_call(empty_store, harm):
    use(simulated := ranked([4, 3, 2], **ONE_ORDER), 1)
    file = empty_store / "store.sqlite"
    {
        "read-only": lambda: file.chmod(0o444),
        "damaged": lambda: file.write_bytes(file.read_bytes()[:100] + bytes(9000)),
        "deleted": file.unlink,
    }[harm]()
    assert use(simulated, 1200)[0][-1] == 2


_SHORT_PROCESS = """
import os, signal, sys
from tests.tune.simulation import Simulated
def cost(size):
    if sys.argv[1] == "kill":
        os.kill(os.getpid(), signal.SIGKILL)
    return 2
simulated = Simulated([4, 3, cost], ranked=True, name="short")
ran = [simulated.call(8, "auto") for _ in range(200)]
print(ran[0][-1], max(map(max, ran)))
"""


@pytest.mark.skipif(os.name != "posix", reason="sends SIGKILL")
def test_short_processes_add_up_and_a_kill_loses_one_slice():
    def process(how="live"):
        command = [sys.executable, "-c", _SHORT_PROCESS, how]
        done = subprocess.run(command, capture_output=True, text=True)
        return done.returncode or done.stdout.split() + done.stderr.split()

    assert [process(), process()] == [["0", "0"], ["0", "1"]]
    assert process("kill") == -signal.SIGKILL
    assert [process(), process()] == [["1", "2"], ["2", "2"]]


_FORKING_PROCESS = """
import os, sys
from tests.tune.simulation import Simulated
simulated = Simulated([4, 2], ranked=True, name="ranked")
_ = [simulated.call(8, "auto") for _ in range(100)]
if child := os.fork():
    os.waitpid(child, 0)
else:
    _ = [simulated.call(8, "auto") for _ in range(30)]
"""


@pytest.mark.skipif(not hasattr(os, "fork"), reason="forks")
def test_a_forked_child_adds_its_own_calls_and_not_its_parents():
    subprocess.run([sys.executable, "-c", _FORKING_PROCESS], check=True)
    assert "its 130 calls" in ranked([4, 2]).explain(effort="frozen").note


def test_an_op_is_tuned_in_slices_inside_a_graph_and_keeps_its_bits():
    a, b = np.random.default_rng(0).standard_normal((2, 90, 90), np.float32)

    @rt.graph
    def layer(a, b):
        return ops.softmax(ops.matmul(ops.matmul(a, b), b))

    first, measured = layer(a, b), counters["measured"]
    for _ in range(20):
        layer(a, b)
    assert counters["measured"] == measured
    with settings(cache_dir=os.path.join(store.location(), "eager")), without("budget", "bound"):
        first = layer(a, b)
        for _ in range(200):
            np.testing.assert_array_equal(layer(a, b), first)
            if not any("untuned" in label and "matmul" in label for label in labels()):
                break
        else:
            raise AssertionError(labels())
        _, recorded = layer(a, b), counters["recorded"]
        np.testing.assert_array_equal(layer(a, b), first)
        assert counters["recorded"] == recorded and ops.matmul.explain(a, b).effort == "auto"


@pytest.mark.parametrize("option", [{"ranked": "yes"}, {"sum_order": 1}])
def test_bad_options_are_refused(option):
    with pytest.raises(TuneError, match=next(iter(option))):
        Simulated([1], **option)


_SCRIPT = """
import numpy as np, rooftile as rt
@rt.function
def half(v):
    return v / 2
def main(effort):
    a = np.ones((8, 8), np.float32)
    with rt.settings(tune_effort=effort):
        assert (rt.ops.matmul(a, a, epilogue=half) == 4).all()
if __name__ == "__main__":
    main("auto")
"""


def test_a_script_that_was_run_serves_frozen_when_it_is_imported(tmp_path):
    (tmp_path / "script.py").write_text(_SCRIPT)
    subprocess.run([sys.executable, "script.py"], cwd=tmp_path, check=True)
    imported = "import script; script.main('frozen')"
    subprocess.run([sys.executable, "-c", imported], cwd=tmp_path, check=True)
