"""Kernels written the plain way, beside the same kernels in each peer that is installed.

A module `with_<name>` has one function for each case, which takes the case's NumPy arguments and
writes to the last. A peer's module also has `start(threads)`, and imports nothing from Rooftile.
"""

from __future__ import annotations

import importlib
import importlib.util
import statistics
import sys
from collections.abc import Mapping, Sequence
from contextlib import redirect_stdout
from functools import partial
from types import ModuleType
from typing import Any

from rooftile.bench.kernels import costs, with_rooftile
from rooftile.bench.kernels.cases import CASES, KernelCase
from rooftile.bench.suite import SPREAD, Column, Request, ResultTable
from rooftile.bench.timing import Contender, compare, settle
from rooftile.errors import Error
from rooftile.runtime import registry
from rooftile.tune import ceilings_for

PEERS = ("numba", "taichi", "warp", "halide")

_RATIO_COLUMNS = (
    Column("over Numba", "{over_numba:.2f}"),
    SPREAD,
    Column("bandwidth", "{share_of_bandwidth:.0%}"),
)
_SUMMARY_COLUMNS = (
    Column("peer", "{peer}"),
    Column("geometric mean", "{geometric_mean:.2f}"),
    Column("least", "{least:.2f}, at {at}"),
)
_COST_COLUMNS = (
    Column("measure", "{measure}"),
    Column("Rooftile", "{rooftile:.3g} {unit}"),
    Column("Numba", "{numba:.3g} {unit}"),
)


def start_peers() -> dict[str, ModuleType]:
    peers = {}
    with redirect_stdout(sys.stderr):  # their greetings would spoil the JSON
        for name in filter(importlib.util.find_spec, PEERS):
            peers[name] = importlib.import_module(f"{__name__}.with_{name}")
            peers[name].start(registry.device("cpu").properties.cores)
    if "numba" not in peers:
        raise Error("this benchmark needs Numba: pip install 'rooftile[bench]'")
    return peers


def speed(case: KernelCase, peers: Mapping[str, ModuleType]) -> dict[str, Any]:
    modules = {"rooftile": with_rooftile, **peers}
    kernels = {name: getattr(module, case.name) for name, module in modules.items()}
    args = case.arguments()
    case.check(kernels, args)
    timings = compare({name: Contender(partial(k, *args)) for name, k in kernels.items()})
    spread = timings.speedup("rooftile", over="numba")
    row = {
        "case": case.name,
        **{f"{name}_ms": timings.seconds(name) * 1e3 for name in kernels},
        **{f"over_{name}": timings.speedup("rooftile", over=name).median for name in peers},
        "least": spread.least,
        "greatest": spread.greatest,
    }
    if moved := case.arrays_streamed * args[-1].nbytes:
        settle()
        least_seconds = moved / ceilings_for("cpu").bandwidth(moved)
        row["share_of_bandwidth"] = least_seconds / timings.seconds("rooftile")
    return row


def _summary(peer: str, rows: Sequence[dict[str, Any]]) -> dict[str, Any]:
    ratios = {row["case"]: row[f"over_{peer}"] for row in rows}
    mean, worst = statistics.geometric_mean(ratios.values()), min(ratios, key=ratios.__getitem__)
    return {"peer": peer, "geometric_mean": mean, "least": ratios[worst], "at": worst}


def run(request: Request) -> list[ResultTable]:
    peers, rows = start_peers(), []
    for case in CASES:
        if request.wants(case.name):
            request.progress(case.name)
            rows.append(speed(case, peers))
    times = [Column(name.title(), f"{{{name}_ms:.3g}}") for name in ("rooftile", *peers)]
    columns = (Column("kernel", "{case}"), *times, *_RATIO_COLUMNS)
    summaries = [_summary(peer, rows) for peer in peers if rows]
    return [
        ResultTable("cases", "Milliseconds, and Rooftile's speed over Numba's", columns, rows),
        ResultTable("summary", "Rooftile's speed over each peer's", _SUMMARY_COLUMNS, summaries),
        ResultTable("costs", "Costs", _COST_COLUMNS, list(costs.measure(request, peers["numba"]))),
    ]
