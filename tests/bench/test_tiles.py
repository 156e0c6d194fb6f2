"""`rooftile bench tiles` measures the kernels that the tutorials show."""

import ast
import inspect
import json
from functools import partial

import pytest

from rooftile.bench import timing
from rooftile.bench.tiles import kernels
from rooftile.cli import bench
from tests.docs.test_pages import ROOT, script_of

PAGES = {
    "softmax": "softmax",
    "attention": "attention",
    "paged_attention": "attention",
    "grouped_matmul": "grouped-matmul",
}


def body_of(name, source):
    [function] = (x for x in ast.parse(source).body if getattr(x, "name", "") == name)
    return [ast.unparse(statement) for statement in function.body]


@pytest.mark.parametrize("name", PAGES)
def test_a_tutorial_shows_the_kernel_that_is_measured(name):
    page = script_of((ROOT / f"docs/tutorials/{PAGES[name]}.md").read_text())
    assert body_of(name, page) == body_of(name, inspect.getsource(kernels))


def test_a_case_is_checked_against_torch_and_timed(monkeypatch, capsys):
    pytest.importorskip("torch")
    pytest.importorskip("threadpoolctl")
    from rooftile.bench.tiles import cases

    monkeypatch.setattr(cases, "CASES", {"tiny": partial(cases.grouped_matmul, (3, 0, 5), 8, 8)})
    for name in ("_WARM_SECONDS", "_BURST_SECONDS", "_MOST_PAUSES"):
        monkeypatch.setattr(timing, name, 0)
    bench._show("tiles", "", more=False, as_json=True)
    [row] = json.loads(capsys.readouterr().out)["cases"]
    assert row["least"] <= row["ratio"] <= row["greatest"]
    assert row["compile_seconds"] > 0 and row["large_compile_seconds"] > 0
