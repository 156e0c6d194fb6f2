"""`rooftile bench gradients` at tiny sizes, where its check against the adjoints by hand counts."""

import json
from functools import partial

import pytest

from rooftile.bench import gradients, timing
from rooftile.bench.gradients import cases
from rooftile.cli import bench

pytest.importorskip("torch")
pytest.importorskip("threadpoolctl")


def test_a_case_is_checked_and_timed(monkeypatch, capsys):
    monkeypatch.setattr(cases, "CASES", {"tiny": partial(cases.wave, 12, 4)})
    monkeypatch.setattr(gradients, "PEERS", ())
    for name in ("_WARM_SECONDS", "_BURST_SECONDS", "_MOST_PAUSES"):
        monkeypatch.setattr(timing, name, 0)
    bench._show("gradients", "speed", more=False, as_json=True)
    rows = json.loads(capsys.readouterr().out)["speed"]
    assert [row["through"] for row in rows] == ["rt.Tape", "torch"]
    assert all(row["over_hand"] > 0 for row in rows)

    monkeypatch.setattr(gradients.by_hand, "wave", lambda speed, *_: [speed])
    with pytest.raises(gradients.rt.Error, match="and the adjoint by hand disagree"):
        gradients.speeds("tiny", ["tape"], ["hand"])
