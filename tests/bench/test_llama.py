"""The suite at tiny sizes, without llama.cpp."""

import pytest

from rooftile.bench.llama import products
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
