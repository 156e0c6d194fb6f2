"""What a launch costs within a graph, and how often decoding has to be recorded."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np

import rooftile as rt
from rooftile import ops
from rooftile.bench.calls.batches import compare_batches
from rooftile.bench.suite import Column, Request, ResultTable
from rooftile.errors import Error
from rooftile.runtime.observe import counters

FEW, MANY = 8, 72
LENGTHS = 1000

_COLUMNS = (Column("case", "{case}"), Column("figure", "{figure:.3g}"))


@rt.kernel
def _next(x: rt.Tensor, out: rt.Tensor) -> None:
    out[rt.position()] = x[rt.position()] + 1


@rt.graph
def _chain(x: Any, count: int) -> Any:
    for _ in range(count):
        _next.over(x.shape)(x, x := rt.empty(x.shape))
    return x


def _launch_cost() -> Iterator[tuple[str, float]]:
    x = np.zeros(4, np.float32)
    if (_chain(x, MANY).numpy() != MANY).any():
        raise Error("a graph of launches is wrong")
    times = compare_batches({"few": lambda: _chain(x, FEW), "many": lambda: _chain(x, MANY)}, 200)
    each = (times.seconds("many") - times.seconds("few")) / (MANY - FEW)
    yield "microseconds for each launch, its kernel included", 1e6 * each
    yield "microseconds for the call around them", 1e6 * (times.seconds("few") - FEW * each)


def _recordings() -> Iterator[tuple[str, float]]:
    random = np.random.default_rng(0)
    cache = random.standard_normal((2, 4, LENGTHS, 32), np.float32)
    x, weight = cache[0, :, 0].reshape(1, -1), random.standard_normal((128, 128), np.float32)

    @rt.graph
    def step(x: Any, n: int) -> Any:
        q = ops.matmul(ops.rms_norm(x), weight).reshape(4, 1, 32)
        return ops.attention(q, cache[0, :, :n], cache[1, :, :n])

    before = counters["recorded"]
    for n in range(1, LENGTHS + 1):
        step(x, n)
    yield f"recordings over decoding lengths 1 to {LENGTHS:,}", counters["recorded"] - before


def _rows(request: Request) -> Iterator[dict[str, Any]]:
    for name, measure in {"graph launches": _launch_cost, "graph recordings": _recordings}.items():
        if request.wants(name):
            request.progress(name)
            yield from ({"case": case, "figure": figure} for case, figure in measure())


def run(request: Request) -> list[ResultTable]:
    return [ResultTable("graphs", "Graphs", _COLUMNS, list(_rows(request)))]
