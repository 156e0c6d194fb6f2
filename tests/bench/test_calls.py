"""`rooftile bench calls` with few calls: its figures mean nothing, but must fit together."""

import json
import statistics

import pytest

import rooftile as rt
from rooftile.bench import timing
from rooftile.bench.calls import graphs, launches, sizes, tiny_ops, turns
from rooftile.cli import bench

for peer in ("torch", "numba", "threadpoolctl"):
    pytest.importorskip(peer)


@pytest.fixture(autouse=True)
def few_calls(monkeypatch):
    for module in (launches, tiny_ops, turns):
        monkeypatch.setattr(module, "BATCH", 1)
    monkeypatch.setattr(turns, "ROWS", [2])
    monkeypatch.setattr(graphs, "LENGTHS", 4)
    monkeypatch.setattr(sizes, "LENGTHS", range(13, 16))
    monkeypatch.setattr(sizes, "MANY_SHAPES", (4, 8))
    monkeypatch.setattr(sizes, "MANY_CALLS", 40)
    monkeypatch.setattr(sizes, "MOST_SIZES", (1, 2))
    monkeypatch.setattr(sizes, "in_new_process", lambda function, *args, store: function(*args))
    for name in ("_WARM_SECONDS", "_BURST_SECONDS", "_MOST_PAUSES"):
        monkeypatch.setattr(timing, name, 0)
    with rt.settings(tune_effort="off"):
        yield


def results(capsys, only):
    bench._show("calls", only, more=False, as_json=True)
    return json.loads(capsys.readouterr().out)


def test_every_op_has_a_row_for_each_kind_of_array(capsys):
    found = results(capsys, "tiny op")
    for summary in found["tiny_ops_summary"]:
        ratios = {
            r["op"]: r["ratio"] for r in found["tiny_ops"] if r["arrays"] == summary["arrays"]
        }
        ops = {name for name in rt.ops.__all__ if name.islower()}
        assert ratios.keys() == ops - {"pack"}  # which is called once, and has no peer in torch
        assert summary["geometric_mean"] == pytest.approx(
            statistics.geometric_mean(ratios.values())
        )
        assert summary["least"] == ratios[summary["slowest"]] == min(ratios.values())
    assert [summary["arrays"] for summary in found["tiny_ops_summary"]] == ["NumPy", "torch"]


@pytest.mark.parametrize(
    ("only", "table", "rows"),
    [
        ("tiny launch", "launches", 6),
        ("graph launches", "graphs", 2),
        ("graph recordings", "graphs", 1),
        ("turns: softmax", "turns", 1),
        ("lengths: sum", "lengths", 1),
        ("many shapes", "shapes", 2),
        ("memory", "memory", 1),
    ],
)
def test_a_part_can_be_asked_for_alone(capsys, only, table, rows):
    found = results(capsys, only)
    assert found.keys() == {"suite", "machine", table} and len(found[table]) == rows


def test_a_wrong_result_is_not_timed():
    with pytest.raises(rt.Error, match="sum: Rooftile and torch disagree"):
        tiny_ops.check("sum", [1.0, 2.001], [1.0, 2.0])
