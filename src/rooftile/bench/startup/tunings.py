"""What tuning costs a running program. Each function is for a new process."""

from __future__ import annotations

import json
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

import rooftile as rt
from rooftile import ops
from rooftile.bench.startup import programs
from rooftile.runtime.observe import counters
from rooftile.runtime.store import upkeep
from rooftile.tune.search.rules import without

_MOST_SECONDS = 60
_QUIET_CALLS = 3  # in a row with no slice, after which every key has settled


def _seconds(call: Callable[[], object]) -> float:
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def _stored_tunings() -> dict[str, Any]:
    results = [json.loads(entry.value) for entry in upkeep.entries(["tuning"])]
    return {
        "tuning_seconds": sum(result["record"]["seconds"] for result in results),
        "keys": len(results),
        "tuned": sum(not result["usage"] for result in results),
    }


def long_call(op: str, size: int) -> dict[str, Any]:
    """The first call at `balanced`, and a warm one."""
    count, shape = (2, (size, size)) if op == "matmul" else (3, (2, size, 64))
    operands = np.random.default_rng(0).standard_normal((count, *shape), np.float32)
    call = partial(getattr(ops, op), *operands)
    with rt.settings(tune_effort="balanced"):
        return {"first": _seconds(call), "warm": min(_seconds(call), _seconds(call))}


@rt.kernel
def _wave(x: rt.Tensor, out: rt.Tensor) -> None:
    at = rt.position()
    out[at] = rt.sin(x[at])


def hot_key(same_order: bool) -> dict[str, Any]:
    """Calls a function whose first config does its work twice, until it has a winner."""
    ran = [0]

    @rt.autotune(
        [{"times": times} for times in (2, 3, 1)],
        name="bench.hot_key",
        work=lambda x, out: rt.Work(flops=len(x), bytes=x.nbytes + out.nbytes),
        ranked=True,
        sum_order=(lambda config: 0) if same_order else None,
    )
    def waves(x: Any, out: Any, *, times: int) -> None:
        ran[0] = times
        for _ in range(times):
            _wave.over(len(x))(x, out)

    x = np.random.default_rng(0).random(1 << 20, np.float32)
    out, start, measured, found = np.empty_like(x), time.perf_counter(), 0, {"tuned": 0}
    waves(x, out)
    while ran[0] != 1 and not found["tuned"] and time.perf_counter() - start < _MOST_SECONDS:
        waves(x, out)
        if counters["measured"] > measured:
            measured, found = counters["measured"], _stored_tunings()
    return {"seconds": time.perf_counter() - start, "is_fast": ran[0] == 1, **_stored_tunings()}


def serving(off: list[str], seconds: float | None) -> dict[str, Any]:
    """Classifies images for so long, or with None until every key has settled."""
    model = programs.example("resnet", "ResNet", programs.Stopwatch())
    call = partial(model.network, model.pixels(programs.image()))
    times, quiet = list[float](), 0
    with without(*off):
        call()
        while sum(times) < seconds if seconds else quiet < _QUIET_CALLS:
            recorded = counters["recorded"]
            times.append(_seconds(call))
            quiet = quiet + 1 if counters["recorded"] == recorded else 0
    return {"seconds": sum(times), "longest": max(times), **_stored_tunings()}
