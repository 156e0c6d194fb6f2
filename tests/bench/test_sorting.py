"""`rooftile bench sorting` at tiny sizes: its figures mean nothing, but must fit together."""

import json

import pytest

from rooftile.bench import sorting, timing
from rooftile.cli import bench

for peer in ("torch", "threadpoolctl"):
    pytest.importorskip(peer)


def test_every_spread_is_checked_and_timed(monkeypatch, capsys):
    cases = [case._replace(dtype="int32", shape=(20,)) for case in sorting.CASES]
    monkeypatch.setattr(sorting, "CASES", cases)
    monkeypatch.setattr(sorting, "TOPK_CASES", [(cases[0], 10)])
    monkeypatch.setattr(sorting, "MILLION", 2)
    monkeypatch.setattr(sorting, "in_new_process", lambda function, *args, store: function(*args))
    for name in ("_WARM_SECONDS", "_BURST_SECONDS", "_MOST_PAUSES"):
        monkeypatch.setattr(timing, name, 0)
    bench._show("sorting", "", more=False, as_json=True)
    found = json.loads(capsys.readouterr().out)
    assert len(found["speed"]) == 2 * len(cases) + 1 and len(found["first_calls"]) == 2
    assert all(row["least"] <= row["ratio"] <= row["greatest"] for row in found["speed"])
    assert {row["peer"] for row in found["speed"] if "argsort" in row["case"]} == {"NumPy"}
