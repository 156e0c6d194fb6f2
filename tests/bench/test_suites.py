"""The suites at tiny sizes: their figures mean nothing, but must be there and fit together."""

import json

import pytest

from rooftile.bench import suite
from rooftile.bench.matmul_cases import MatmulCase
from rooftile.cli import bench
from tests.cli.commands import rooftile

pytest.importorskip("threadpoolctl")


def results(capsys, name, only):
    bench._show(name, only, more=False, as_json=True)
    return json.loads(capsys.readouterr().out)


def test_matmul_is_held_to_the_faster_peer(monkeypatch, capsys):
    monkeypatch.setattr("rooftile.bench.matmul.CASES", [MatmulCase(8, 16, 8), MatmulCase(9, 9, 9)])
    found = results(capsys, "matmul", "8x16")
    (case,) = found["cases"]
    peers = [case[key] for key in ("numpy_gflops", "torch_gflops") if key in case]
    assert case[f"{case['peer']}_gflops"] == max(peers)
    assert case["least"] <= case["ratio"] <= case["greatest"]
    assert found["summary"][0]["geometric_mean"] == pytest.approx(case["ratio"])
    assert found["machine"]["blas"]


def test_a_second_process_traces_and_compiles_nothing(monkeypatch, capsys):
    monkeypatch.setattr("rooftile.bench.startup.MATMUL_SIZE", 16)
    cold, warm = results(capsys, "startup", "first 16^3")["waits"]
    assert cold["compiled"] > 0 and cold["measured"] == 0
    assert (warm["traced"], warm["compiled"], warm["measured"]) == (0, 0, 0)


def test_tuning_compares_balanced_with_full(monkeypatch, capsys):
    monkeypatch.setattr("rooftile.bench.tuning.PROBLEMS", [MatmulCase(1, 32, 16)])
    found = results(capsys, "tuning", "1x32x16")
    (key,), (full, balanced) = found["keys"], found["strategies"]
    assert key["balanced_tried"] <= key["candidates"]
    assert (full["share_of_full"], full["slowdown"]) == (1, 1)
    assert balanced["share_of_full"] == key["balanced_seconds"] / key["full_seconds"]


def test_the_tuning_problems_fall_in_twenty_buckets_or_more():
    from rooftile.bench.tuning import PROBLEMS

    assert len({(*((n - 1).bit_length() for n in case[:4]), *case[4:]) for case in PROBLEMS}) >= 20


def test_peak_growth_sees_memory_that_was_freed_again():
    code = (
        "from rooftile.bench.suite import peak_growth; import json; "
        "print(json.dumps(peak_growth(lambda: b'x' * 50_000_000 and None)))"
    )
    assert suite.run_python(code) in (None, pytest.approx(50e6, rel=0.1))


def test_a_filter_that_matches_nothing_is_an_error():
    done = rooftile("bench", "matmul", "--only", "-nothing-")
    assert done.returncode == 1
    assert done.stderr == "error: no case of the suite matmul has '-nothing-' in its name\n"


def test_models_are_really_compiled_and_checked(monkeypatch, capsys):
    transformers = pytest.importorskip("transformers")
    import torch

    from rooftile.bench.models import cases

    config = transformers.ResNetConfig(depths=[1], hidden_sizes=[8], embedding_size=8)
    module = cases._Named(transformers.ResNetModel(config), "pixel_values").eval()
    call = cases.ModelCall(module, (torch.randn(1, 3, 8, 8),))
    monkeypatch.setitem(cases._MAKERS, "ResNet-50", lambda: call)
    (row,) = results(capsys, "models", "speed: ResNet")["speed"]
    assert row["fallback_share"] == 0 and row["over_eager"] > 0 and row["frozen_over_eager"] > 0
