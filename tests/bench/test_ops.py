"""`rooftile bench ops` at tiny sizes: its figures mean nothing, but must fit together."""

import json
import statistics

import pytest

import rooftile as rt
from rooftile.bench import ops as suite
from rooftile.bench import timing
from rooftile.bench.ops.cases import Layer
from rooftile.cli import bench

torch = pytest.importorskip("torch")
pytest.importorskip("threadpoolctl")


@pytest.fixture(autouse=True)
def tiny(monkeypatch):
    sizes = {
        "ROW_SHAPES": [(8, 32)],
        "ATTENTION_SHAPE": (2, 16, 16),
        "RESNET_18": [Layer(4, 6, 8, 3, 1), Layer(4, 7, 8, 3, 1)],
    }
    for name, value in sizes.items():
        monkeypatch.setattr(f"rooftile.bench.ops.cases.{name}", value)
    monkeypatch.setattr(suite, "MEMORY_TOKENS", 8)
    monkeypatch.setattr(suite, "in_new_process", lambda function, *args, store: function(*args))
    monkeypatch.setattr(suite.gpt2, "run", lambda request: [])
    for name in ("_WARM_SECONDS", "_BURST_SECONDS", "_MOST_PAUSES"):
        monkeypatch.setattr(timing, name, 0)
    with rt.settings(tune_effort="off"):
        yield


def results(capsys, only):
    bench._show("ops", only, more=False, as_json=True)
    return json.loads(capsys.readouterr().out)


@pytest.mark.long
def test_every_case_has_a_row_and_each_set_of_convolutions_a_mean(capsys):
    found = results(capsys, "")
    assert len(found["cases"]) == 5 + 5 + 2 * 2
    for summary, rows in zip(
        found["summary"], (found["cases"][10:12], found["cases"][12:]), strict=True
    ):
        mean = statistics.geometric_mean(row["ratio"] for row in rows)
        assert (summary["count"], summary["geometric_mean"]) == (2, pytest.approx(mean))
    assert [row["case"] for row in results(capsys, "softmax")["cases"]] == ["softmax 8x32"]


@pytest.mark.parametrize("wrong", [[1.0, 2.001], [1.0, float("nan")], [[1.0, 2.0]]])
def test_a_wrong_result_is_not_timed(wrong):
    with pytest.raises(rt.Error, match="sum: Rooftile and torch disagree"):
        suite.check("sum", torch.tensor(wrong), torch.tensor([1.0, 2.0]))
