"""One of our ops and one of torch's by turns, beside each alone. Both use every thread."""

from __future__ import annotations

import statistics
from collections.abc import Iterator
from typing import Any

from rooftile import ops
from rooftile.bench.calls.batches import Call, compare_batches
from rooftile.bench.suite import SPREAD, Column, Request, ResultTable

BATCH = 20  # the best single call would be one that nothing disturbed
ROWS = (64, 256, 2048)
WIDTH = 1024

_COLUMNS = (
    Column("ours, then torch's", "{case}"),
    Column("Rooftile", "{rooftile_us:.0f}"),
    Column("torch", "{torch_us:.0f}"),
    Column("by turns", "{turns_us:.0f}"),
    Column("ratio", "{ratio:.2f}"),
    SPREAD,
)


def _pairs(rows: int) -> dict[str, tuple[Call, Call]]:
    import torch

    x, weight = torch.randn(rows, WIDTH), torch.randn(WIDTH, WIDTH // 8)
    return {
        "softmax, softmax": (lambda: ops.softmax(x), lambda: torch.softmax(x, -1)),
        "rms_norm, matmul": (lambda: ops.rms_norm(x), lambda: x @ weight),
        "matmul, gelu": (lambda: ops.matmul(x, weight), lambda: torch.nn.functional.gelu(x)),
    }


def _measure(ours: Call, theirs: Call) -> dict[str, float]:
    def both() -> None:
        ours()
        theirs()

    ours()  # tunes
    timings = compare_batches({"rooftile": ours, "torch": theirs, "turns": both}, BATCH)
    ratios = [(a + b) / turns for a, b, turns in zip(*timings.rounds.values(), strict=True)]
    return {
        **{f"{name}_us": 1e6 * timings.seconds(name) for name in timings.rounds},
        "ratio": statistics.median(ratios),
        "least": min(ratios),
        "greatest": max(ratios),
    }


def _rows(request: Request) -> Iterator[dict[str, Any]]:
    for rows in ROWS:
        for pair, calls in _pairs(rows).items():
            case = f"{pair} {rows}x{WIDTH}"
            if request.wants(name := f"by turns: {case}"):
                request.progress(name)
                yield {"case": case, **_measure(*calls)}


def run(request: Request) -> list[ResultTable]:
    title = "By turns with torch: microseconds, and the speed by turns over the speed apart"
    return [ResultTable("turns", title, _COLUMNS, list(_rows(request)))]
