"""The op library beside torch, in f32 on the CPU. Both get the same tensors, and allocate."""

from __future__ import annotations

import statistics
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np

from rooftile import ops
from rooftile.bench import gpt2
from rooftile.bench.ops.cases import ATTENTION_SHAPE, OpCase, all_cases, attention_gradients
from rooftile.bench.suite import (
    SPREAD,
    Column,
    Request,
    ResultTable,
    find_peer,
    in_new_process,
    peak_growth,
)
from rooftile.bench.timing import Contender, compare, settle
from rooftile.errors import Error

MEMORY_TOKENS = 16384
_TOLERANCE = 1e-4  # of the greatest element

_SPEED_COLUMNS = (
    Column("case", "{case}"),
    Column("Rooftile", "{rooftile_ms:.3g}"),
    Column("torch", "{torch_ms:.3g}"),
    Column("ratio", "{ratio:.2f}"),
    SPREAD,
    Column("first call", "{first_call_seconds:.1f} s"),
)
_SUMMARY_COLUMNS = (
    Column("cases", "{cases}"),
    Column("count", "{count}"),
    Column("geometric mean", "{geometric_mean:.2f}"),
)
_COST_COLUMNS = (Column("measure", "{measure}"), Column("value", "{value:.3g} {unit}"))


def check(name: str, ours: Any, theirs: Any) -> None:
    allowed = _TOLERANCE * theirs.abs().max() if theirs.is_floating_point() else 0
    if ours.shape != theirs.shape or not ours.sub_(theirs).abs_().max() <= allowed:
        raise Error(f"{name}: Rooftile and torch disagree")


def speed(case: OpCase, torch: Any) -> dict[str, Any]:
    torch.manual_seed(0)
    ours, theirs = case.calls(torch)
    settle()
    start = time.perf_counter()
    ours()
    first_call = time.perf_counter() - start
    results = (x if isinstance(x, tuple) else (x,) for x in (ours(), theirs()))
    for pair in zip(*results, strict=True):
        check(case.name, *pair)
    timings = compare({"rooftile": Contender(ours), "torch": Contender(theirs)})
    ratio = timings.speedup("rooftile", over="torch")
    return {
        "case": case.name,
        "group": case.group,
        **{f"{name}_ms": 1e3 * timings.seconds(name) for name in timings.rounds},
        "ratio": ratio.median,
        "least": ratio.least,
        "greatest": ratio.greatest,
        "first_call_seconds": first_call,
    }


def attention_memory(tokens: int) -> int | None:
    """Beyond the operands and the output. A tiny call first loads LLVM and starts the pool."""
    heads, _, channels = ATTENTION_SHAPE
    q, k, v, out = np.random.default_rng(0).random((4, 1, heads, tokens, channels), np.float32)
    ops.attention(*(x[:, :, :8] for x in (q, k, v)))
    return peak_growth(lambda: ops.attention(q, k, v, out=out))


def training_memory(tokens: int) -> int | None:
    """Of a causal forward and backward pass, with the result and the three gradients."""
    import torch

    from rooftile.torch import attention

    heads, _, channels = ATTENTION_SHAPE

    def step(length: int) -> Callable[[], Any]:
        shape = 1, heads, length, channels
        *operands, grad = (torch.randn(shape, requires_grad=n < 3) for n in range(4))
        return partial(attention_gradients, partial(attention, causal=True), operands, grad, torch)

    step(8)()
    return peak_growth(step(tokens))


def _costs(request: Request) -> Iterator[dict[str, Any]]:
    training = "memory of attention's forward and backward passes"
    for what, measure, tokens in (
        ("extra memory of attention", attention_memory, MEMORY_TOKENS),
        (training, training_memory, MEMORY_TOKENS // 4),
        (training, training_memory, MEMORY_TOKENS // 2),
    ):
        if request.wants(name := f"{what} over {tokens} tokens"):
            request.progress(name)
            with tempfile.TemporaryDirectory() as store:
                in_new_process(measure, tokens, store=store)  # tunes
                if (extra := in_new_process(measure, tokens, store=store)) is not None:
                    yield {"measure": name, "value": extra / 1e6, "unit": "MB"}


def _summaries(rows: Sequence[dict[str, Any]]) -> Iterator[dict[str, Any]]:
    for group in dict.fromkeys(row["group"] for row in rows if row["group"]):
        ratios = [row["ratio"] for row in rows if row["group"] == group]
        mean = statistics.geometric_mean(ratios)
        yield {"cases": group, "count": len(ratios), "geometric_mean": mean}


def run(request: Request) -> list[ResultTable]:
    if (torch := find_peer("torch")) is None:
        raise Error("this suite is measured beside torch: pip install 'rooftile[bench]'")
    rows = []
    for case in all_cases():
        if request.wants(case.name):
            request.progress(case.name)
            rows.append(speed(case, torch))
    return [
        ResultTable(
            "cases", "Milliseconds, and Rooftile's speed over torch's", _SPEED_COLUMNS, rows
        ),
        ResultTable(
            "summary", "ResNet-18's convolutions", _SUMMARY_COLUMNS, list(_summaries(rows))
        ),
        ResultTable("costs", "Costs", _COST_COLUMNS, list(_costs(request))),
        *gpt2.run(request),
    ]
