import json
import math
import sys
import threading
import weakref

import numpy as np
import pytest

import rooftile as rt
from rooftile.runtime import registry
from rooftile.runtime.observe import counters
from rooftile.runtime.settings import current
from rooftile.tune.profile import call
from rooftile.tune.roofline import ceilings
from rooftile.tune.roofline.ceilings import Ceilings

pytestmark = pytest.mark.usefixtures("empty_store")


@rt.kernel
def bump(x: rt.Tensor):
    x[rt.position()] += 1


@rt.kernel
def halve(x: rt.Tensor):
    x[rt.position()] /= 2


@pytest.fixture
def x():
    return np.ones(64, np.float32)


@pytest.fixture
def asked(monkeypatch):
    """Every launch takes 1 ms, under 100 GFLOP/s and 10 GB/s. Lists the thread counts asked for."""
    threads = []

    def one_millisecond(self, work):
        work()
        return 1e-3

    def ceilings_for(device):
        threads.append(current.threads)
        return Ceilings(flops=1e11, bandwidth=1e10)

    monkeypatch.setattr(type(registry.device("cpu")), "_time", one_millisecond)
    monkeypatch.setattr(ceilings, "ceilings_for", ceilings_for)
    return threads


@pytest.fixture
def recorded(asked, x):
    with rt.profile() as p:
        bump.over(64)(x)
        with call("dense", rt.Work(flops=1e8, bytes=1e6)):
            bump.over(64)(x)
            halve.over(64)(x)
        for _ in range(3):
            with call("<b>$\\stream$", rt.Work(flops=1e6, bytes=8e6)):
                bump.over(64)(x)
    return p


def test_each_launch_runs_once_and_is_held_to_its_whole_call(recorded, x):
    assert (x == 4.5).all()
    assert [(e.name, e.function, e.bound) for e in recorded.launches[:4]] == [
        ("bump", None, "memory"),
        ("bump", "dense", "compute"),
        ("halve", "dense", "compute"),
        ("bump", "<b>$\\stream$", "memory"),
    ]
    assert [e.share for e in recorded.launches] == pytest.approx([512e-7, 0.5, 0.5, 0.8, 0.8, 0.8])


def test_the_table_sums_like_calls(recorded):
    assert [" ".join(line.split()) for line in str(recorded).splitlines()[1:]] == [
        "<b>$\\stream$ cpu 3 3 ms 1 ms 1.0 8.0 80% memory",
        "dense cpu 1 2 ms 2 ms 50.0 0.5 50% compute",
        "bump cpu 1 1 ms 1 ms 0.0 0.0 0% memory",
    ]
    assert "<td>&lt;b&gt;" in recorded._repr_html_()


def test_the_trace_has_an_event_for_each_launch(recorded, tmp_path):
    recorded.save_trace(tmp_path / "trace.json")
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    spans = [event for event in events if event["ph"] == "X"]
    assert [span["dur"] for span in spans] == [1000] * 6
    assert [span["ts"] for span in spans] == sorted(span["ts"] for span in spans)
    assert spans[2]["args"] == {"function": "dense", "share": 0.5, "bound": "compute"}
    with pytest.raises(rt.Error, match="can't save"):
        recorded.save_trace(tmp_path / "absent" / "trace.json")


def test_the_plot_puts_each_call_at_its_intensity_and_rate(recorded, tmp_path):
    pytest.importorskip("matplotlib")
    from rooftile.tune.profile.plot import roofline_figure
    from rooftile.tune.profile.report import summarize

    (axes,) = roofline_figure(summarize(recorded.launches)).axes
    dots = [line.get_xydata()[0] for line in axes.lines if line.get_marker() == "o"]
    np.testing.assert_allclose(dots, [[0.125, 1], [100, 50], [0.125, 64e-6]])
    recorded.save_plot(tmp_path / "roofline.png")
    assert (tmp_path / "roofline.png").read_bytes().startswith(b"\x89PNG")


def test_work_far_past_the_ridge_has_both_roofs(x):
    with rt.profile() as p, call("dense", rt.Work(flops=1e9, bytes=1e5)):
        bump.over(64)(x)
    assert min(p.launches[0]._call.roof) > 0


def test_a_plot_without_matplotlib_names_the_extra(recorded, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib.figure", None)
    with pytest.raises(rt.Error, match=r"rooftile\[plot\]"):
        recorded.save_plot(tmp_path / "roofline.png")


def test_ceilings_wait_for_a_report_and_suit_the_threads_of_the_call(asked, x):
    with rt.profile() as p, rt.settings(threads=1), call("f", rt.Work(flops=1e7)):
        bump.over(64)(x)
    assert asked == []
    assert p.launches[0].share == pytest.approx(0.1)
    assert asked == [1]


def test_nested_profiles_and_calls_count_a_launch_once(asked, x):
    with rt.profile() as outer, call("whole", rt.Work(flops=1e8)):
        bump.over(64)(x)
        with rt.profile() as inner, call("part", rt.Work(flops=2e7)):
            bump.over(64)(x)
    assert [e.share for e in outer.launches] == pytest.approx([0.5, 0.2])
    assert [e.share for e in inner.launches] == pytest.approx([0.2])


def test_another_thread_is_not_recorded(x):
    with rt.profile() as p:
        other = threading.Thread(target=bump.over(64), args=(x,))
        other.start()
        other.join()
    assert (x == 2).all()
    assert str(p) == "no launches"


def test_a_simulator_has_no_roofline(x):
    before = counters["measured"]
    with rt.settings(device="sim"), rt.profile() as p, call("f", rt.Work(flops=1, bytes=1)):
        bump.over(64)(x)
    assert (p.launches[0].share, p.launches[0].bound) == (None, None)
    assert counters["measured"] == before


def test_a_tuned_function_is_recorded_once_without_its_tuning(x):
    @rt.autotune(configs=[{"parts": 1}, {"parts": 2}], work=lambda x: rt.Work(len(x), 2 * x.nbytes))
    def increment(x, *, parts):
        for part in np.split(x, parts):
            bump.over(len(part))(part)

    with rt.profile() as p:
        increment(x)
        assert "increment" in str(p)  # a report within the block measures ceilings, unrecorded
    assert (x == 2).all()
    assert len(p.launches) == increment.explain(x).winner["parts"]
    assert all(e.function.endswith("increment") and e.share > 0 for e in p.launches)


# The work of plain kernels, counted from their code.


def counted(launcher, *args):
    with rt.profile() as p:
        launcher(*args)
    (launch,) = p.launches
    return launch.work.flops, launch.work.bytes, launch.estimated


def ones(*shape):
    return np.ones(shape, np.float32)


def test_an_element_counts_once_and_so_does_what_all_units_share():
    @rt.kernel
    def saxpy(a: rt.f32, x, y):
        i = rt.position()
        y[i] += (a * a / x[0]) * x[i]

    assert counted(saxpy.over(1000), 2, ones(1000), ones(1000)) == (2000, 12000, False)
    # It does not know that `x[0]` is one of the ten `x[i]`, and says so.
    assert counted(saxpy.over(10), 2, ones(1000), ones(1000)) == (20, 124, True)


def test_loops_run_as_often_as_the_sizes_say():
    @rt.kernel
    def product(a, b, out):
        i, j = rt.position()
        total = 0.0
        for k in range(0, a.shape[1] - 1, 2):
            total += a[i, k] * b[k, j]
        out[i, j] = total

    work = counted(product.over((30, 20)), ones(30, 15), ones(15, 20), ones(30, 20))
    assert work == (2 * 30 * 20 * 7, 4 * (30 * 7 + 7 * 20 + 30 * 20), False)


def test_branches_and_loops_on_the_position_are_counted_for_each_unit():
    @rt.kernel
    def triangle(x, out):
        i = rt.cube_pos() * rt.cube_dim() + rt.unit_pos()
        if i >= len(out):
            return
        total = 0.0
        for j in range(i):
            total += x[j]
        out[i] = total

    assert counted(triangle[4, 32], ones(100), ones(100)) == (4950, 800, False)


def test_what_only_the_data_decides_is_an_estimate(asked, x, tmp_path):
    @rt.kernel
    def roots(x):
        if x[i := rt.position()] > 0:
            x[i] = math.sqrt(x[i])

    with rt.profile() as p:
        roots.over(64)(x)
        bump.over(64)(x)
    assert [launch.estimated for launch in p.launches] == [True, False]
    assert 0 < p.launches[0].work.flops <= 64
    _, rooted, bumped, note = str(p).splitlines()
    assert "~" in rooted and "~" not in bumped and "estimate" in note
    assert "estimate" in p._repr_html_()


def test_a_kernel_has_one_row_for_all_of_its_sizes_and_keeps_no_array(asked):
    with rt.profile() as p:
        for n in (500_000, 1_500_000):
            bump.over(n)(x := np.ones(n))
    gone = weakref.ref(x)
    del x
    assert gone() is None and p.launches[0].work.dtype is rt.f64
    assert " ".join(str(p).splitlines()[1].split()) == "bump cpu 2 2 ms 1 ms 1.0 16.0 160% memory"


def test_a_tuned_function_that_states_no_work_has_that_of_its_launches(asked, x):
    with rt.profile() as p, call("both", None):
        bump.over(64)(x)
        halve.over(32)(x)
    assert p.launches[0].work == rt.Work(96, 2 * 4 * 96)
