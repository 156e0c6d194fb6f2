"""What balanced tuning saves beside full tuning, and what it loses in the winners' speed."""

from __future__ import annotations

import statistics
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import rooftile as rt
from rooftile import ops
from rooftile.bench.matmul_cases import CASES, MatmulCase, check
from rooftile.bench.suite import SPREAD, Column, Request, ResultTable, in_new_process, peak_growth
from rooftile.bench.timing import Contender, compare, settle
from rooftile.runtime.observe import counters
from rooftile.tune.record import show_config
from rooftile.tune.search.rules import without


class Strategy(NamedTuple):
    effort: str
    without: tuple[str, ...] = ()


STRATEGIES = {"full": Strategy("full"), "balanced": Strategy("balanced")}
ABLATIONS = {
    f"balanced without {rule}": Strategy("balanced", (rule,))
    for rule in ("bound", "patience", "neighbours")
}
# The first is the first key, which has no neighbour and nothing compiled.
PROBLEMS = (
    MatmulCase(512, 512, 512),
    *CASES,
    MatmulCase(128, 128, 128),
    MatmulCase(256, 1024, 256),
    MatmulCase(1024, 256, 64),
    MatmulCase(32, 2048, 512),
    MatmulCase(2048, 64, 256),
    MatmulCase(32, 32, 32, batch=512),
    MatmulCase(256, 256, 256, dtype="f64"),
)
MEMORY_CASE = MatmulCase(
    4096, 4096, 32
)  # large arrays, so that the compiler's own memory counts little
_CALLS = 200

_KEY_COLUMNS = (
    Column("M x N x K", "{case}"),
    Column("full", "{full_seconds:.2f} s"),
    Column("balanced", "{balanced_seconds:.2f} s"),
    Column("tried", "{balanced_tried}/{candidates}"),
    Column("stopped by", "{stop_reason}"),
    Column("winner", "{slowdown:.2f}"),
    SPREAD,
)
_STRATEGY_COLUMNS = (
    Column("strategy", "{strategy}"),
    Column("time", "{seconds:.1f} s"),
    Column("of full's", "{share_of_full:.2f}"),
    Column("first key", "{first_key_share:.2f}"),
    Column("compiled", "{compiled}"),
    Column("winners", "{slowdown:.2f}"),
    Column("within 20%", "{within_20_percent:.0%}"),
)
_COST_COLUMNS = (Column("measure", "{measure}"), Column("value", "{value:.2f} {unit}"))

Tuning = dict[str, Any]


def tune_all(cases: Sequence[Sequence[Any]], effort: str, off: Sequence[str]) -> list[Tuning]:
    """Tunes the cases in order. Each time includes the probes and the compiling."""
    tunings = []
    with rt.settings(tune_effort=effort), without(*off):
        for case in map(MatmulCase._make, cases):
            a, b = case.operands()
            start, compiled = time.perf_counter(), counters["compiled"]
            ops.matmul(a, b)
            seconds, compiled = time.perf_counter() - start, counters["compiled"] - compiled
            record = ops.matmul.explain(a, b)
            tunings.append(
                {
                    "seconds": seconds,
                    "compiled": compiled,
                    "stop_reason": record.stop_reason,
                    "winner": show_config(record.winner),
                    "best_seconds": {show_config(c.config): c.best for c in record.candidates},
                    "tried": sum(c.fate != "not tried" for c in record.candidates),
                }
            )
    return tunings


def _rematch(
    case: MatmulCase, stores: Mapping[str, str], winners: Mapping[str, str]
) -> dict[str, Any]:
    """Each strategy's winner's time over that of full's. A config is timed only once."""
    a, b = case.operands()
    contenders = {
        winners[name]: Contender(
            partial(ops.matmul, a, b), partial(rt.settings, cache_dir=store, tune_effort="frozen")
        )
        for name, store in stores.items()
    }
    for config, (run, within) in contenders.items():
        with within():
            check(a, b, {config: run()})
    if len(contenders) == 1:
        return dict.fromkeys(stores, (1.0, 1.0, 1.0))
    timings = compare(contenders)
    return {name: timings.speedup(winners["full"], over=winners[name]) for name in stores}


def _searches(request: Request, cases: Sequence[MatmulCase]) -> list[ResultTable]:
    strategies = STRATEGIES | (ABLATIONS if request.more else {})
    tunings: dict[str, list[Tuning]] = {}
    with tempfile.TemporaryDirectory() as folder:
        stores = {name: str(Path(folder, name)) for name in strategies}
        for name, strategy in strategies.items():
            request.progress(f"tuning {len(cases)} problems: {name}")
            settle()
            tunings[name] = in_new_process(tune_all, cases, *strategy, store=stores[name])
        request.progress("timing the winners side by side")
        slowdowns = [
            _rematch(
                case, stores, {name: found[index]["winner"] for name, found in tunings.items()}
            )
            for index, case in enumerate(cases)
        ]

    full, balanced = tunings["full"], tunings["balanced"]
    keys = [
        {
            "case": case.name,
            "candidates": len(thorough["best_seconds"]),
            "stop_reason": quick["stop_reason"],
            **dict(zip(("slowdown", "least", "greatest"), slowdown["balanced"], strict=True)),
            **{f"full_{field}": thorough[field] for field in ("seconds", "winner", "best_seconds")},
            **{f"balanced_{field}": quick[field] for field in ("seconds", "winner", "tried")},
        }
        for case, thorough, quick, slowdown in zip(cases, full, balanced, slowdowns, strict=True)
    ]
    totals = {name: sum(each["seconds"] for each in found) for name, found in tunings.items()}
    summaries = [
        {
            "strategy": name,
            "seconds": totals[name],
            "share_of_full": totals[name] / totals["full"],
            "first_key_share": found[0]["seconds"] / full[0]["seconds"],
            "compiled": sum(each["compiled"] for each in found),
            "slowdown": statistics.geometric_mean(each[name][0] for each in slowdowns),
            "within_20_percent": statistics.fmean(each[name][0] <= 1.2 for each in slowdowns),
        }
        for name, found in tunings.items()
    ]
    summary = "Over all keys" + ("" if request.more else " (--more adds what each rule saves)")
    return [
        ResultTable(
            "keys", "Tuning time, and the winner's time over full's winner's", _KEY_COLUMNS, keys
        ),
        ResultTable("strategies", summary, _STRATEGY_COLUMNS, summaries),
    ]


@rt.kernel
def _double(x: rt.Tensor, out: rt.Tensor) -> None:
    unit = rt.unit_pos()
    for index in range(unit, len(x), rt.cube_dim()):
        out[index] = 2 * x[index]


def _dispatch_seconds() -> float:
    """What finding the winner adds to a call of a tuned function that does next to nothing."""

    @rt.autotune(configs=[{"units": 8}, {"units": 16}])
    def double(x: Any, out: Any, *, units: int) -> None:
        _double[1, units](x, out)

    x, out = np.ones(16, np.float32), np.empty(16, np.float32)
    double(x, out)
    units = double.explain(x, out).winner["units"]

    def tuned() -> None:
        for _ in range(_CALLS):
            double(x, out)

    def pinned() -> None:
        for _ in range(_CALLS):
            double(x, out, units=units)

    rounds = compare({"tuned": Contender(tuned), "pinned": Contender(pinned)}).rounds
    pairs = zip(rounds["tuned"], rounds["pinned"], strict=True)
    return statistics.median(a - b for a, b in pairs) / _CALLS


def tuning_memory(case: Sequence[Any]) -> float | None:
    """In copies of the arguments. A small product first loads LLVM and starts the pool."""
    ops.matmul(*MatmulCase(64, 64, 64).operands())
    a, b = MatmulCase(*case).operands()
    out = np.ones((len(a), b.shape[1]), a.dtype)
    with rt.settings(tune_effort="balanced"):
        extra = peak_growth(lambda: ops.matmul(a, b, out=out))
    return None if extra is None else extra / (a.nbytes + b.nbytes + out.nbytes)


def _costs(request: Request) -> Iterator[dict[str, Any]]:
    if request.wants(name := "dispatch of a tuned call, over the pinned call"):
        yield {"measure": name, "value": _dispatch_seconds() * 1e6, "unit": "µs"}
    if request.wants(name := f"extra memory while tuning {MEMORY_CASE.name}"):
        request.progress(name)
        with tempfile.TemporaryDirectory() as store:
            if (copies := in_new_process(tuning_memory, MEMORY_CASE, store=store)) is not None:
                yield {"measure": name, "value": copies, "unit": "x the arguments"}


def run(request: Request) -> list[ResultTable]:
    cases = [case for case in PROBLEMS if request.wants(case.name)]
    tables = _searches(request, cases) if cases else []
    return [*tables, ResultTable("costs", "Costs", _COST_COLUMNS, list(_costs(request)))]
