"""Kernels written the plain way, beside the same kernels in each peer that is installed.

A module `with_<name>` has one function for each case, which takes the case's NumPy arguments and
writes to the last. A peer's module also has `start(threads)`, and imports nothing from Rooftile.
The folder `workloads` holds the irregular kernels, in modules of the same names.
"""

from __future__ import annotations

import importlib
import importlib.util
import statistics
import sys
from collections.abc import Callable, Iterable, Sequence
from contextlib import redirect_stdout
from functools import partial
from types import ModuleType
from typing import Any

from rooftile.bench.kernels import costs
from rooftile.bench.kernels.cases import CASES, KernelCase
from rooftile.bench.kernels.workloads import WORKLOADS, Workload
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
    Column("kernels", "{group} ({count})"),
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


def kernels_for(case: KernelCase | Workload, peers: Iterable[str]) -> dict[str, Callable[..., Any]]:
    """The case in Rooftile, and in each peer that can express it."""
    folder = __name__ if isinstance(case, KernelCase) else Workload.__module__
    names = [n for n in ("rooftile", *peers) if importlib.util.find_spec(f"{folder}.with_{n}")]
    modules = {name: importlib.import_module(f"{folder}.with_{name}") for name in names}
    return {name: getattr(m, case.name) for name, m in modules.items() if hasattr(m, case.name)}


def speed(case: KernelCase | Workload, peers: Iterable[str]) -> dict[str, Any]:
    kernels, args = kernels_for(case, peers), case.arguments()
    peers = [name for name in peers if name in kernels]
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
    if isinstance(case, KernelCase) and (moved := case.arrays_streamed * args[-1].nbytes):
        settle()
        least_seconds = moved / ceilings_for("cpu").bandwidth(moved)
        row["share_of_bandwidth"] = least_seconds / timings.seconds("rooftile")
    return row


def _summary(peer: str, group: str, rows: Sequence[dict[str, Any]]) -> dict[str, Any] | None:
    ratios = {row["case"]: row[f"over_{peer}"] for row in rows if f"over_{peer}" in row}
    if not ratios:
        return None
    mean, worst = statistics.geometric_mean(ratios.values()), min(ratios, key=ratios.__getitem__)
    counted = {"peer": peer, "group": group, "count": len(ratios)}
    return {**counted, "geometric_mean": mean, "least": ratios[worst], "at": worst}


def run(request: Request) -> list[ResultTable]:
    peers, groups = start_peers(), dict[str, list[dict[str, Any]]]()
    sets: dict[str, Sequence[KernelCase | Workload]] = {"regular": CASES, "workloads": WORKLOADS}
    for group, cases in sets.items():
        for case in cases:
            if request.wants(case.name) or request.only == group:
                request.progress(case.name)
                groups.setdefault(group, []).append(speed(case, peers))
    rows = [row for found in groups.values() for row in found]
    if len(groups) > 1:
        groups["all"] = rows
    times = [Column(name.title(), f"{{{name}_ms:.3g}}") for name in ("rooftile", *peers)]
    columns = (Column("kernel", "{case}"), *times, *_RATIO_COLUMNS)
    summaries = [s for peer in peers for g in groups.items() if (s := _summary(peer, *g))]
    solver = importlib.import_module(f"{__name__}.solver")  # which needs Numba
    title = "Microseconds for an iteration of conjugate gradients"
    return [
        ResultTable("cases", "Milliseconds, and Rooftile's speed over Numba's", columns, rows),
        ResultTable("summary", "Rooftile's speed over each peer's", _SUMMARY_COLUMNS, summaries),
        ResultTable("solver", title, solver.COLUMNS, list(solver.measure(request))),
        ResultTable("costs", "Costs", _COST_COLUMNS, list(costs.measure(request, peers["numba"]))),
    ]
