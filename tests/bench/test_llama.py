"""The suite at tiny sizes, without llama.cpp."""

import pytest

from rooftile.bench.llama import model, products
from rooftile.bench.suite import Request
from rooftile.tune import Ceilings


@pytest.fixture(autouse=True)
def known_bandwidth(monkeypatch):
    monkeypatch.setattr(products, "ceilings_for", lambda device: Ceilings(bandwidth=2e9))


def test_one_row_is_given_as_a_share_of_the_bandwidth(monkeypatch):
    for name, size in {"INPUTS": 64, "DISTINCT": 8, "REPEATS": 2}.items():
        monkeypatch.setattr(products, name, size)
    (row,) = products.run(Request("one row: int4 by int8, packed"))[0].rows
    assert row["share"] == pytest.approx(row["gb_per_s"] / 2)
    assert 0 < row["least"] <= row["ratio"] <= row["greatest"]


def test_a_models_speed_and_perplexity_are_found(monkeypatch, tmp_path):
    from tests.examples.test_llama import PROMPT, expected_logits, save, torch

    reference = save("tied", tmp_path)
    monkeypatch.setattr(model, "_text", lambda name: PROMPT)
    monkeypatch.setattr(model, "NEW_TOKENS", 2)
    decode, prefill = model._speed("tiny", str(tmp_path), "f32", [])
    assert decode["share"] > 0 and prefill["rooftile"] > 0 and "ratio" not in prefill
    logits = torch.from_numpy(expected_logits(reference, PROMPT))
    expected = torch.nn.functional.cross_entropy(logits[:-1], torch.tensor(PROMPT[1:])).exp()
    found = model._perplexity(model._model(str(tmp_path), "f32"), PROMPT)
    assert found == pytest.approx(expected.item(), rel=1e-4)
