"""`rooftile bench fourier`, on small batches."""

import json

import pytest

from rooftile import ops
from rooftile.bench import fourier, timing
from rooftile.bench.suite import Request
from rooftile.errors import Error


@pytest.fixture(autouse=True)
def brief(monkeypatch):
    monkeypatch.setattr(fourier, "_POINTS", 1 << 12)
    for name in ("_WARM_SECONDS", "_BURST_SECONDS", "_MOST_PAUSES"):
        monkeypatch.setattr(timing, name, 0)


def test_cases_are_checked_timed_and_summed_up():
    cases, summary = fourier.run(Request(only="rfft 64x64"))
    assert [row["case"] for row in cases.rows] == ["f32 real: rfft 64x64", "f32 real: irfft 64x64"]
    assert all(row["least"] <= row["ratio"] <= row["greatest"] for row in cases.rows)
    [row] = json.loads(json.dumps(summary.rows))
    assert row["count"] == 2 and 0 < row["error_ratio"] < 2


def test_a_wrong_result_is_not_timed(monkeypatch):
    monkeypatch.setattr(ops, "fft", ops.ifft)
    with pytest.raises(Error, match="disagree"):
        fourier.run(Request(only="f32 powers of two: fft 64x64"))
