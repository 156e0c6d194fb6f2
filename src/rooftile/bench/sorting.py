"""Sorts on the CPU beside NumPy's and torch's, and the wait for the first one."""

from __future__ import annotations

import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from rooftile import ops
from rooftile.bench.suite import (
    SPREAD,
    Column,
    Request,
    ResultTable,
    find_peer,
    in_new_process,
    peak_growth,
)
from rooftile.bench.timing import ROUNDS, Contender, compare
from rooftile.errors import Error

MILLION = 1_000_000

_SPREADS: dict[str, Callable[[np.random.Generator, int], NDArray[Any]]] = {
    "normal": lambda random, n: random.standard_normal(n),
    "uniform": lambda random, n: random.integers(-(2**63), 2**63, n),
    "log-normal": lambda random, n: random.lognormal(0, 3, n),
    "Zipf": lambda random, n: random.zipf(1.3, n),
    "16 distinct": lambda random, n: random.choice(random.integers(0, 2**31, 16), n),
    "cells": lambda random, n: random.integers(0, n // 8 + 1, n),
    "sorted": lambda random, n: np.sort(random.standard_normal(n)),
    "reversed": lambda random, n: -np.sort(random.standard_normal(n)),
}


class SortCase(NamedTuple):
    spread: str
    dtype: str
    shape: tuple[int, ...]

    def name(self, op: str) -> str:
        return f"{op} {'x'.join(map(str, self.shape))} {self.dtype} {self.spread}"

    def keys(self) -> NDArray[Any]:
        drawn = _SPREADS[self.spread](np.random.default_rng(0), int(np.prod(self.shape)))
        return drawn.astype(self.dtype).reshape(self.shape)


_PLAIN = ("normal", "float32"), ("uniform", "int32")
_OTHERS = (
    *(("normal", "float64"), ("uniform", "int64"), ("log-normal", "float32"), ("Zipf", "int32")),
    *(("16 distinct", "int32"), ("cells", "int32"), ("sorted", "float32"), ("reversed", "float32")),
)
CASES = [
    *(SortCase(*keys, (MILLION,)) for keys in (*_PLAIN, *_OTHERS)),
    *(SortCase(*_PLAIN[0], (MILLION // n, n)) for n in (10, 32, 100, 1000)),
]
LARGE_CASES = [SortCase(*keys, (50 * MILLION,)) for keys in _PLAIN]
TOPK_CASES = [(SortCase(*_PLAIN[0], (4 * MILLION,)), k) for k in (2 * MILLION, 10_000)]

_SPEED = (
    Column("case", "{case}"),
    Column("Rooftile", "{rooftile_ms:.3g}"),
    Column("peer", "{peer}"),
    Column("its time", "{peer_ms:.3g}"),
    Column("ratio", "{ratio:.2f}"),
    SPREAD,
)
_FIRST = (
    Column("case", "{case}"),
    Column("empty store", "{cold_seconds:.2f} s"),
    Column("filled store", "{warm_seconds:.2f} s"),
    Column("peak memory, over the keys'", "{memory:.1f}x"),
)

Calls = dict[str, Callable[[], Any]]  # the first peer gives the right answer


def _calls(op: str, case: SortCase, k: int) -> Calls:
    x, torch = case.keys(), find_peer("torch")
    if op == "argsort":
        return {"rooftile": partial(ops.argsort, x), "NumPy": partial(np.argsort, x, kind="stable")}
    if op == "sort":
        calls: Calls = {"rooftile": partial(ops.sort, x), "NumPy": partial(np.sort, x)}
        return calls | ({"torch": partial(torch.sort, torch.from_numpy(x))} if torch else {})
    assert torch is not None
    tensor = torch.from_numpy(x)
    return {"rooftile": lambda: ops.topk(x, k)[0], "torch": lambda: torch.topk(tensor, k)[0]}


def _measure(name: str, calls: Calls, rounds: int) -> dict[str, object]:
    peers = [*calls][1:]
    if not np.array_equal(calls["rooftile"](), calls[peers[0]]()):
        raise Error(f"{name}: Rooftile and {peers[0]} disagree")
    timings = compare({who: Contender(call) for who, call in calls.items()}, rounds)
    peer = min(peers, key=timings.seconds)
    ratio = timings.speedup("rooftile", over=peer)
    return {
        "case": name,
        "rooftile_ms": 1e3 * timings.seconds("rooftile"),
        "peer": peer,
        "peer_ms": 1e3 * timings.seconds(peer),
        "ratio": ratio.median,
        "least": ratio.least,
        "greatest": ratio.greatest,
    }


def _speed_rows(request: Request) -> Iterator[dict[str, object]]:
    cases = CASES + LARGE_CASES * request.more
    listed = [(op, case, 0) for op in ("sort", "argsort") for case in cases]
    if find_peer("torch"):
        listed += [(f"topk {k} of", case, k) for case, k in TOPK_CASES]
    for op, case, k in listed:
        if request.wants(name := case.name(op)):
            request.progress(name)
            yield _measure(name, _calls(op, case, k), 3 if case in LARGE_CASES else ROUNDS)


def first_call(op: str, length: int) -> tuple[float, float]:
    """The seconds of a process's first sort, and a longer one's peak memory over its keys'."""
    x = np.random.default_rng(0).random(16 * length, np.float32)
    start = time.perf_counter()
    getattr(ops, op)(x[:length])
    seconds = time.perf_counter() - start
    return seconds, (peak_growth(lambda: getattr(ops, op)(x)) or np.nan) / x.nbytes


def _first_rows(request: Request) -> Iterator[dict[str, object]]:
    for op in ("sort", "argsort"):
        if request.wants(name := f"first call of {op}"):
            request.progress(name)
            with tempfile.TemporaryDirectory() as store:
                cold, warm = (in_new_process(first_call, op, MILLION, store=store) for _ in "12")
            yield {
                "case": name,
                "cold_seconds": cold[0],
                "warm_seconds": warm[0],
                "memory": warm[1],
            }


def run(request: Request) -> list[ResultTable]:
    title = "Milliseconds, and Rooftile's speed over the faster peer's"
    return [
        ResultTable("speed", title, _SPEED, [*_speed_rows(request)]),
        ResultTable("first_calls", "In a new process", _FIRST, [*_first_rows(request)]),
    ]
