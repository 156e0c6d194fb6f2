"""A store that commit 19a0458 made still serves every op, and its user's own functions."""

import json
import shutil
import sqlite3
import warnings
from contextlib import closing, contextmanager
from importlib.util import find_spec
from unittest import mock

import pytest

import rooftile as rt
from rooftile.ops._matmul.cpu_configs import ByStride, CpuConfig
from rooftile.ops._matmul.tuned import InRegisters
from rooftile.runtime.observe import counters
from rooftile.tune.record import plain_config
from rooftile.tune.search.attempt import Attempt, Choice
from tests.tune.format_1 import sample

pytestmark = pytest.mark.filterwarnings("error:Rooftile's store")


def query(folder, sql):
    with closing(sqlite3.connect(f"file:{folder}/store.sqlite?immutable=1", uri=True)) as db:
        return db.execute(sql).fetchall()


def old_records():
    rows = query(sample.FOLDER, "SELECT value FROM entries WHERE kind = 'tuning' ORDER BY rowid")
    return [json.loads(value)["record"] for (value,) in rows]


@pytest.fixture(params=["writable", "read-only"])
def folder(request, empty_store):
    empty_store.mkdir()
    file = shutil.copy(sample.FOLDER / "store.sqlite", empty_store)
    before = (empty_store / "store.sqlite").read_bytes()
    if request.param == "read-only":
        (empty_store / "store.sqlite").chmod(0o444)
    with sample.on_the_samples_processor():
        yield empty_store
    with open(file, "rb") as opened:
        after = opened.read()
    assert sample.SECRET.encode() in before
    if request.param == "read-only":
        assert after == before
    else:
        assert sample.SECRET.encode() not in after
        assert query(empty_store, "PRAGMA user_version") == [(2,)]
    assert [path.name for path in empty_store.iterdir()] == ["store.sqlite"]


@contextmanager
def configs_chosen():
    """Nothing is launched: compiling every op would take most of a minute."""
    chosen = []

    def note(attempt, invoke, running, saving):
        chosen.append((attempt.result.record.seconds, attempt.config.values))
        return Choice(attempt.config, attempt.result, suspect=True)

    with mock.patch.object(Attempt, "run", note):
        yield chosen


@pytest.mark.skipif(not find_spec("torch"), reason="needs torch")
@pytest.mark.filterwarnings("ignore:.*read-only", "ignore:.*torch")
def test_every_op_finds_the_very_winner_that_was_stored(folder):
    with rt.settings(tune_effort="frozen"), configs_chosen() as chosen:
        for call in sample.library_calls().values():
            call()
    stored = {r["seconds"]: r for r in old_records() if r["function"] not in ("score", "total")}
    assert {seconds for seconds, _ in chosen} == stored.keys()
    for seconds, config in chosen:
        old = stored[seconds]["winner"]
        if "spread" in old:  # no tile has that meaning, so the first config serves until a tuning
            assert config.keys() >= {"m", "n", "planes"}
            continue
        if str(old.get("plan")).startswith("Blocks(width="):  # nor have attention's strips
            assert config["plan"].queries > 0
            continue
        if str(old.get("plan")).startswith("Levels"):  # nor have a CPU's products of fixed blocks
            assert isinstance(config["plan"], CpuConfig | ByStride | InRegisters)
            continue
        for name, value in plain_config(config).items():
            assert str(value).startswith(str(old[name]).removesuffix(")"))  # fields may be added


def test_a_frozen_matmul_runs_from_it(folder):
    warnings.filterwarnings("ignore", ".*read-only")  # a mark would lose to the module's
    x = sample.data(256, 256)
    with rt.settings(tune_effort="frozen"):
        assert abs(rt.ops.matmul(x, x) - x.astype(float) @ x).max() < 1e-3


def test_a_users_own_results_survive(folder):
    measured = counters["measured"]
    with rt.settings(tune_effort="frozen"):
        for function, arguments in sample.own_functions():
            record = function.explain(*arguments)
            assert record.winner == {"way": "quick"} and record.best > 0
            assert record.candidates[0].config == {"way": "slow"}
    assert counters["measured"] == measured
