"""The guarantees again, for candidates that launch kernels."""

import numpy as np
import pytest

from rooftile.errors import InvalidConfig
from rooftile.language import api as rt
from rooftile.runtime.array import asarray
from rooftile.runtime.observe import counters, observe
from rooftile.runtime.settings import settings
from rooftile.tune import Work, autotune
from tests.tune.simulation import fates, scripted, tunes

pytestmark = pytest.mark.usefixtures("empty_store")

TWO = [{"n": 0}, {"n": 1}]
CHANGING = {"step": 1}


@rt.kernel
def bump(x: rt.Tensor):
    x[rt.position()] += 1


@rt.kernel
def count(total: rt.Tensor):
    rt.atomic_add(total, 0, 1)


@rt.kernel
def copy(x: rt.Tensor, y: rt.Tensor):
    y[rt.position()] = x[rt.position()]


@rt.kernel
def add_step(x: rt.Tensor):
    x[rt.position()] += CHANGING["step"]


@rt.kernel
def add_chunks(x: rt.Tensor, width: rt.Const, masked: rt.Const):
    for n in rt.unroll(range(width)):
        at = rt.position() * width + n
        if not masked or at < len(x):
            x[at] += 1


@pytest.mark.parametrize("wrap", [np.asarray, asarray])
def test_a_cold_call_updates_once(wrap):
    @autotune(TWO, work=lambda x: Work(len(x), 2 * x.nbytes, x.dtype))
    def both(x, total, *, n):
        bump.over(len(x))(x)
        count.over(1000)(total)

    x, total = wrap(np.full(64, 5, np.float32)), wrap(np.array([10], np.int32))
    both(x, total)
    assert (np.asarray(x) == 6).all() and np.asarray(total)[0] == 1010


def test_memory_that_is_no_argument_is_restored_and_checked():
    totals = np.array([10, 20], np.int32)
    tune, spend = scripted([{"n": n} for n in range(3)])

    @tune
    def function(*, n):
        spend(3 - n)
        count.over(1000 - n // 2)(totals[1:])
        bump.over(2)(totals)

    function()
    assert totals.tolist() == [11, 1021]
    assert fates(function.explain()) == ["slower", "winner", "wrong"]
    assert totals.tolist() == [11, 1021]


def test_a_table_that_is_filled_once_and_kept_survives_tuning():
    tables = {}

    @autotune(TWO)
    def function(x, y, *, n):
        if n not in tables:
            tables[n] = np.zeros_like(x)
            copy.over(len(x))(x, tables[n])
        copy.over(len(x))(tables[n], y)

    function(x := np.arange(8, dtype=np.float32), y := np.zeros_like(x))
    assert (y == x).all() and all((table == x).all() for table in tables.values())


def test_a_workspace_may_differ_between_candidates():
    workspace = np.zeros(16, np.float32)

    @scripted(TWO)[0]
    def function(x, y, *, n):
        copy.over(8)(x, workspace[n:])
        copy.over(8)(workspace[n:], y)

    x = np.arange(8, dtype=np.float32)
    assert "wrong" not in fates(function.explain(x, np.zeros_like(x)))
    assert not workspace.any()


@pytest.mark.parametrize("options", [{}, {"writes": ("y",)}])
def test_a_faster_kernel_that_skips_the_last_element_is_rejected(options):
    tune, spend = scripted([{"n": n} for n in range(3)], **options)

    @tune
    def function(x, y, *, n):
        spend(3 - n)
        copy.over(len(x) + (0, -1, 1)[n])(x, y)

    x = np.arange(9, dtype=np.float32)
    record = function.explain(x, x.copy())
    assert fates(record) == ["winner", "wrong", "failed"]
    assert "y[8] is nan, not 8.0" in record.candidates[1].reason


def test_an_interrupt_restores_what_launches_wrote():
    x, total = np.full(4, 5, np.float32), np.array([10], np.int32)

    @autotune(TWO)
    def function(x, *, n):
        bump.over(4)(x)
        count.over(3)(total)
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        function(x)
    assert (x == 5).all() and total[0] == 10


def test_tuned_functions_nest_and_an_observer_sees_one_plain_call():
    total = np.array([10], np.int32)

    @autotune(TWO)
    def inner(x, *, n):
        bump.over(len(x))(x)
        count.over(1)(total)

    @autotune(TWO)
    def outer(x, *, n):
        inner(x[: 1 + n])
        bump.over(3 - n)(x[1 + n :])

    seen, x = [], np.full(4, 5, np.float32)
    with observe(lambda launch, run: (seen.append(launch.name), run())):
        outer(x)
    assert (x == 6).all() and total[0] == 11
    assert seen == ["bump", "count", "bump"]


def stepping():
    @scripted(TWO)[0]
    def function(x, *, n):
        add_step.over(len(x))(x)

    return function


def test_a_winner_whose_ir_has_changed_is_tuned_again_unless_frozen(monkeypatch):
    x = np.zeros(8, np.float32)
    assert tunes(stepping(), x) and not tunes(stepping(), x)
    monkeypatch.setitem(CHANGING, "step", 10)
    with settings(tune_effort="frozen"):
        assert not tunes(stepping(), x)
    assert tunes(stepping(), x) and not tunes(stepping(), x)
    assert (x == 32).all()


def chunked():
    tune, spend = scripted([{"width": 1}, {"width": 4}])

    @tune
    def function(x, *, width):
        spend(1 / width)
        add_chunks.over(-(-len(x) // width))(x, width, len(x) % width != 0)

    return function


def test_edge_masks_within_a_bucket_cause_no_more_tuning_or_compiling():
    x = np.zeros(256, np.float32)
    assert tunes(chunked(), x) and not tunes(chunked(), x[:255])
    compiled = counters["compiled"]
    assert not any(tunes(chunked(), x[:length]) for length in (250, 256, 129, 255))
    assert counters["compiled"] == compiled
    assert x[[0, 129, 250, 255]].tolist() == [6, 5, 4, 2]


@pytest.mark.parametrize("is_op", [False, True])
def test_a_fallback_undoes_the_launches_of_the_invalid_winner(is_op, monkeypatch):
    monkeypatch.setattr("rooftile.tune.keys.definition.in_library", lambda _: is_op)
    tune, spend = scripted(TWO, writes=("x",))

    @tune
    def function(x, *, n):
        spend(2 - n)
        bump.over(len(x))(x)
        if n and len(x) % 2:
            raise InvalidConfig("odd")

    x = np.zeros(8, np.float32)
    function(x), function(x[:7])
    assert x.tolist() == [2] * 7 + [1]


@pytest.mark.parametrize(("first", "second"), [(1, 2), (1, 1.0), (0.0, -0.0), ((1,), (True,))])
def test_a_const_counts_by_its_value(first, second):
    @scripted(TWO)[0]
    def function(size: rt.Const, *, n):
        pass

    assert [tunes(function, value) for value in (first, second, first)] == [True, True, False]


def test_a_struct_counts_by_its_constants_and_its_tensors_are_restored():
    @rt.struct
    class Scale:
        factor: float
        tile: rt.Const

    @rt.struct
    class Job:
        x: rt.Tensor
        scale: Scale

    @scripted(TWO)[0]
    def function(job, *, n):
        bump.over(4)(job.x)

    x = np.zeros(4, np.float32)
    scales = (Scale(1.0, 8), Scale(2.0, 8), Scale(2.0, 16))
    assert [tunes(function, Job(x, scale)) for scale in scales] == [True, False, True]
    assert (x == 3).all()


@pytest.mark.parametrize("effort", ["balanced", "frozen"])
def test_a_winner_that_faults_at_another_length_falls_back_with_its_writes_undone(effort):
    tune, spend = scripted([{"width": 1}, {"width": 2}, {"width": 4}])

    @tune
    def function(x, *, width):
        spend(1 / width)
        add_chunks.over(-(-len(x) // width))(x, width, False)

    assert function.explain(np.zeros(256, np.float32)).winner == {"width": 4}
    with settings(tune_effort=effort):
        for length in (255, 250, 129, 255):
            x = np.zeros(length, np.float32)
            assert not tunes(function, x) and (x == 1).all()


def test_a_call_that_no_config_survives_raises_what_a_plain_call_would():
    @scripted(TWO)[0]
    def function(x, y, *, n):
        copy.over(len(x))(x, y)

    function(np.ones(8), np.ones(8))
    with pytest.raises(IndexError):
        function(np.ones(8), np.ones(7))


def with_edges(runs):
    """The faster config's code for ragged lengths is wrong."""
    tune, spend = scripted(TWO)

    @tune
    def function(x, *, n):
        spend(2 - n)
        runs.append(n)
        add_chunks.over(len(x) // (1 + n))(x, 1 + n, len(x) % 2 == 1)

    return function


def test_code_that_the_tuned_shape_did_not_launch_is_checked_before_it_is_used():
    function = with_edges([])
    assert function.explain(np.zeros(8, np.float32)).winner == {"n": 1}
    for fresh in (function, with_edges([])):
        x = np.zeros(7, np.float32)
        assert not tunes(fresh, x) and (x == 1).all()
    with_edges(runs := [])(np.zeros(6, np.float32))
    assert runs == [0]  # wrong once, it is out for the whole key


def test_a_kernel_that_turned_wrong_is_caught_at_any_length_of_the_bucket(monkeypatch):
    def make():
        tune, spend = scripted(TWO)

        @tune
        def function(x, *, n):
            spend(2 - n)
            (add_step if n else bump).over(len(x))(x)

        return function

    assert make().explain(np.zeros(8, np.float32)).winner == {"n": 1}
    monkeypatch.setitem(CHANGING, "step", 10)
    make()(x := np.zeros(7, np.float32))
    assert (x == 1).all()


def test_new_code_that_passes_its_check_is_not_checked_by_the_next_process():
    runs = []

    def make():
        tune, spend = scripted([{"width": 1}, {"width": 4}])

        @tune
        def function(x, *, width):
            spend(1 / width)
            runs.append(width)
            add_chunks.over(-(-len(x) // width))(x, width, len(x) % width != 0)

        return function

    x = np.zeros(16, np.float32)
    make()(x), make()(x[:15]), runs.clear(), make()(x[:13])
    assert runs == [4] and x[[0, 13, 15]].tolist() == [3, 2, 1]


def test_a_warm_call_of_several_launches_falls_back_unless_it_may_have_spoilt_an_input():
    tune, spend = scripted(TWO)

    @tune
    def function(x, y, limit, *, n):
        spend(2 - n)
        copy.over(4)(x, y)
        bump.over(4)(y)
        if n and limit > 10:
            raise InvalidConfig("too large")

    x, y = np.ones(4, np.float32), np.zeros(4, np.float32)
    function(x, y, 1), function(x, y, 11)
    assert (y == 2).all()
    with pytest.raises(InvalidConfig):
        function(x, x, 11)
