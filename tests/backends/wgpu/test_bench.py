"""The suite at a tiny size: its figures mean nothing, but it checks every contender's result."""

import pytest

import rooftile as rt
from rooftile.bench import webgpu
from rooftile.bench.suite import Request


@pytest.fixture(autouse=True)
def tiny(monkeypatch):
    compare = webgpu.compare
    monkeypatch.setattr(webgpu, "SIZE", 20)
    monkeypatch.setattr(webgpu, "LAUNCHES", 4)
    monkeypatch.setattr(webgpu, "compare", lambda contenders: compare(contenders, rounds=1))
    with rt.settings(tune_effort="off"):
        yield


def test_the_figures_fit_together_and_name_their_adapter(gpu):
    (adapter,), (matmul,), (launch,) = (table.rows for table in webgpu.run(Request()))
    assert adapter["model"] == gpu.properties.model
    assert ("software driver" in adapter["kind"]) == gpu._connection.software
    assert matmul["ratio"] == pytest.approx(matmul["rooftile_gflops"] / matmul["naive_gflops"])
    assert launch["ratio"] == pytest.approx(launch["rooftile_us"] / launch["raw_us"])


def test_a_wrong_result_is_not_timed(monkeypatch):
    monkeypatch.setattr(webgpu, "_ADD", webgpu._ADD.replace("+", "-"))
    with pytest.raises(rt.Error, match="wrong"):
        webgpu.run(Request(only="launch"))
