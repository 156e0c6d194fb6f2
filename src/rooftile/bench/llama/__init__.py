"""Narrow weights: products beside NumPy, and the Llama example beside llama.cpp."""

from __future__ import annotations

from rooftile.bench.llama import model, products
from rooftile.bench.suite import Request, ResultTable


def run(request: Request) -> list[ResultTable]:
    return [*products.run(request), *model.run(request)]
