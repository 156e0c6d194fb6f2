"""Tuning never costs a call its memory, and no cost grows with the store."""

import gc
import tracemalloc
import weakref

import numpy as np
import pytest

import rooftile as rt
from rooftile import ops
from rooftile.runtime import store
from rooftile.runtime.store import upkeep as store_upkeep
from rooftile.tune import dispatch, failures
from rooftile.tune.search import results
from rooftile.tune.search.choice import Chooser
from tests.tune.op_calls import data
from tests.tune.simulation import fates, scripted, tunes

pytestmark = pytest.mark.usefixtures("empty_store")

TWO = [{"n": 0}, {"n": 1}]


def test_the_first_config_runs_while_there_is_no_room_for_copies(monkeypatch):
    tune, spend = scripted(TWO)

    @tune
    def bump(x, *, n):
        spend(2 - n)
        x += 1

    x = np.zeros(1 << 22)
    with monkeypatch.context() as patch:
        patch.setattr(failures, "free_memory", lambda: x.nbytes // 2)
        assert not tunes(bump, x) and (x == 1).all()
    assert not store_upkeep.entries(["tuning"])
    assert tunes(bump, x) and (x == 2).all()


@pytest.mark.parametrize("error", [MemoryError(), RuntimeError("CUDA out of memory")])
def test_a_candidate_that_found_no_memory_gets_another_turn(error):
    tune, spend = scripted(TWO)
    short = {error}

    def allocate():
        for each in short:
            raise each

    @tune
    def function(x, *, n):
        spend(2 - n)
        if n:
            allocate()

    assert fates(function.explain(data(8))) == ["winner", "not tried"]
    short.clear()
    assert fates(function.explain(data(8))) == ["slower", "winner"]


def test_copies_and_arguments_are_freed_without_the_collector():
    tune, spend = scripted([{"n": n} for n in range(4)])
    seen = []

    @tune
    def function(x, out, *, n):
        spend(4 - n)
        seen.extend(weakref.ref(a if a.base is None else a.base) for a in (x, out))
        if n == 2:
            raise ValueError("no")
        out[:] = x + (n == 3)

    gc.disable()
    try:
        for size in (1024, 1000, 1016):
            function(data(size), data(size))
        assert len(seen) > 20 and not any(each() is not None for each in seen)
    finally:
        gc.enable()


@pytest.mark.parametrize("effort", ["minimal", "frozen", "off"])
def test_an_op_copies_nothing_for_a_new_shape(effort):
    x, out = data(1024, 512), data(1024, 512)
    with rt.settings(tune_effort="off" if effort == "off" else "minimal"):
        ops.gelu(x, out=out)
    with rt.settings(tune_effort=effort):
        tracemalloc.start()
        ops.gelu(x[:1008], out=out[:1008])
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    assert peak < out.nbytes / 2


def test_a_few_shapes_more_than_the_lists_hold_cost_a_few_misses(monkeypatch):
    monkeypatch.setattr(dispatch, "_MOST_LISTS", 200)
    function, x, misses = rt.autotune([{"n": 0}])(lambda x, *, n: None), data(512), []
    choose = Chooser.choose
    monkeypatch.setattr(Chooser, "choose", lambda self: misses.append(1) or choose(self))
    for _ in range(3):
        misses.clear()
        for size in range(300, 510):
            function(x[:size])
    assert len(misses) < 40


def test_a_tuning_reads_only_its_neighbours(monkeypatch):
    monkeypatch.setattr(results, "_NEIGHBOURS", 2)
    tune, _ = scripted([{"n": 0}])
    function, x, rows = tune(lambda x, *, n: None), data(64), []
    select = store._select
    monkeypatch.setattr(store, "_select", lambda *a: rows.extend(found := select(*a)) or found)
    with rt.settings(tune_effort="full"):
        for size in range(1, 40):
            rows.clear()
            assert tunes(function, x[:size]) and len(rows) <= 4
