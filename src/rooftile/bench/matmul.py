"""`ops.matmul` beside NumPy and torch, and the memory that it takes."""

from __future__ import annotations

import statistics
import tempfile
import time
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np

from rooftile import ops
from rooftile.bench import matmul_variants
from rooftile.bench.matmul_cases import CASES, MORE_CASES, MatmulCase, check
from rooftile.bench.suite import (
    SPREAD,
    Column,
    Request,
    ResultTable,
    find_peer,
    in_new_process,
    peak_growth,
    run_python,
)
from rooftile.bench.timing import Contender, compare, settle

MEMORY_SIZE = 4096

_SPEED_COLUMNS = (
    Column("M x N x K", "{case}"),
    Column("Rooftile", "{rooftile_gflops:.1f}"),
    Column("NumPy", "{numpy_gflops:.1f}"),
    Column("torch", "{torch_gflops:.1f}"),
    Column("ratio", "{ratio:.2f}"),
    SPREAD,
    Column("first call", "{first_call_seconds:.1f} s"),
)
_COST_COLUMNS = (
    Column("measure", "{measure}"),
    Column("value", "{value:.3g} {unit}"),
)
_SUMMARY_COLUMNS = (Column("cases", "{cases}"), Column("geometric mean", "{geometric_mean:.2f}"))
_TIME_IMPORT = (
    "import time, numpy; start = time.perf_counter(); import rooftile; "
    "print(time.perf_counter() - start)"
)


def speed(case: MatmulCase) -> dict[str, Any]:
    a, b = case.operands()
    contenders = {
        "rooftile": Contender(partial(ops.matmul, a, b)),
        "numpy": Contender(partial(np.matmul, a, b)),
    }
    if torch := find_peer("torch"):
        contenders["torch"] = Contender(partial(torch.matmul, *map(torch.from_numpy, (a, b))))
    settle()
    start = time.perf_counter()
    ops.matmul(a, b)
    first_call = time.perf_counter() - start
    check(a, b, {name: contender.run() for name, contender in contenders.items()})
    timings = compare(contenders)
    peer = min(contenders.keys() - {"rooftile"}, key=timings.seconds)
    ratio = timings.speedup("rooftile", over=peer)
    return {
        "case": case.name,
        **{f"{name}_gflops": case.flops / timings.seconds(name) / 1e9 for name in contenders},
        "peer": peer,
        "ratio": ratio.median,
        "least": ratio.least,
        "greatest": ratio.greatest,
        "first_call_seconds": first_call,
    }


def extra_memory(size: int) -> int | None:
    """Beyond the operands and the output. A tiny product first loads LLVM and starts the pool."""
    ops.matmul(*MatmulCase(8, 8, 8).operands())
    a, b = MatmulCase(size, size, size).operands()
    out = np.ones_like(a)
    return peak_growth(lambda: ops.matmul(a, b, out=out))


def _costs(request: Request) -> Iterator[dict[str, Any]]:
    if request.wants(name := f"extra memory of a {MEMORY_SIZE}^3"):
        request.progress(name)
        with tempfile.TemporaryDirectory() as store:
            in_new_process(extra_memory, MEMORY_SIZE, store=store)  # compiles
            if (extra := in_new_process(extra_memory, MEMORY_SIZE, store=store)) is not None:
                yield {"measure": name, "value": extra / 1e6, "unit": "MB"}
    if request.wants(name := "import rooftile, after NumPy"):
        seconds = min(run_python(_TIME_IMPORT) for _ in range(3))
        yield {"measure": name, "value": seconds * 1e3, "unit": "ms"}


def _summary(label: str, rows: Sequence[dict[str, Any]]) -> dict[str, Any]:
    worst = min(rows, key=lambda row: row["ratio"])
    mean = statistics.geometric_mean(row["ratio"] for row in rows)
    return {"cases": label, "geometric_mean": mean, "least": worst["ratio"], "at": worst["case"]}


def run(request: Request) -> list[ResultTable]:
    rows, summaries = [], []
    for label, cases in (("standard", CASES), ("more", MORE_CASES if request.more else ())):
        group = []
        for case in cases:
            if request.wants(case.name):
                request.progress(case.name)
                group.append(speed(case))
        rows += group
        summaries += [_summary(f"{len(group)} {label}", group)] if group else []
    summary_columns = (*_SUMMARY_COLUMNS, Column("least", "{least:.2f}, at {at}"))
    return [
        ResultTable(
            "cases", "GFLOP/s, and Rooftile's ratio to the faster peer", _SPEED_COLUMNS, rows
        ),
        ResultTable("summary", "Ratios", summary_columns, summaries),
        matmul_variants.table(request),
        ResultTable("costs", "Costs", _COST_COLUMNS, list(_costs(request))),
    ]
