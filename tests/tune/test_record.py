import io
import json
import sys

import numpy as np
import pytest

from rooftile.tune import autotune
from rooftile.tune.search import progress
from tests.tune.simulation import Simulated

pytestmark = pytest.mark.usefixtures("empty_store")

COSTS = [2, None, 1.25, 1]


def test_the_text_gives_the_winner_the_bound_the_stop_and_every_fate():
    lines = [" ".join(line.split()) for line in str(Simulated(COSTS).explain()).splitlines()]
    assert lines[:6] == [
        "simulated on cpu",
        "key x: f64[8]",
        "winner n=2",
        "time 1.25 s, 80% of the roofline",
        "roofline 1 s, compute-bound; the limit was 1.25 s (80%, and a launch)",
        "stopped bound: two samples of the winner were under the limit",
    ]
    assert lines[-4:] == [
        "n=0 slower 2 s 50% 2 s",
        "n=1 invalid 1 does not fit 8",
        "n=2 winner 1.25 s 80% 1.25 s, 1.25 s",
        "n=3 not tried",
    ]


def test_the_record_comes_back_whole_from_the_store():
    record = Simulated(COSTS).explain()
    assert Simulated(COSTS).explain() == record
    data = json.loads(record.to_json())
    assert (data["winner"], data["stop_reason"], data["share"]) == ({"n": 2}, "bound", 0.8)
    assert data["candidates"][2]["samples"] == [1.25, 1.25]


def test_at_full_the_record_says_that_bounds_were_off():
    record = Simulated(COSTS).explain(effort="full")
    assert "bounds were off" in str(record) and json.loads(record.to_json())["bound"] == "off"


def test_any_config_value_can_be_shown_and_stays_text():
    config = {"name": "<script>", "fill": -np.inf, "dtype": np.float32}
    record = autotune([config])(lambda x, **config: None).explain(1)
    assert record.winner == config
    assert json.loads(record.to_json())["winner"] == config | {"fill": "-inf", "dtype": "float32"}
    assert "&lt;script&gt;" in record._repr_html_() and "<script>" not in record._repr_html_()


@pytest.mark.parametrize(
    ("terminal", "quiet_seconds", "shown"), [(True, 0, True), (False, 0, False), (True, 1e9, False)]
)
def test_progress_shows_only_on_a_terminal_after_a_while(
    monkeypatch, terminal, quiet_seconds, shown
):
    stderr = io.StringIO()
    stderr.isatty = lambda: terminal
    monkeypatch.setattr(sys, "stderr", stderr)
    monkeypatch.setattr(progress, "_QUIET_SECONDS", quiet_seconds)
    Simulated(COSTS).call()
    text = stderr.getvalue()
    assert ("3 of 4 candidates, best 1.25 s" in text and text.endswith("\r\x1b[K")) is shown
    assert bool(text) is shown


def test_a_listener_hears_of_each_sample_and_rejection():
    events = []
    with progress.listen(events.append):
        Simulated(COSTS).call()
    assert [(e.config, e.fate, e.share) for e in events[:3]] == [
        ("n=0", "measured", 0.5),
        ("n=1", "invalid", 0.5),
        ("n=2", "measured", 0.8),
    ]
