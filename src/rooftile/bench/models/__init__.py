"""Whole models under `torch.compile`, beside eager torch, Inductor and ONNX Runtime.

Inductor takes minutes to compile them all, so only `--more` includes it.
"""

from __future__ import annotations

import math
import statistics
import tempfile
from functools import partial
from typing import Any

from rooftile.bench.suite import Column, Request, ResultTable, find_peer, in_new_process
from rooftile.bench.timing import Contender, compare
from rooftile.errors import Error

_RATIOS = {  # each key's contender, and what it is held against
    "over_eager": ("rooftile", "eager"),
    "frozen_over_eager": ("frozen", "eager"),
    "over_inductor": ("rooftile", "inductor"),
    "frozen_over_inductor": ("frozen", "frozen inductor"),
    "frozen_over_onnx": ("frozen", "onnx"),
}
_SPEED_COLUMNS = (
    Column("model", "{case}"),
    Column("eager", "{eager_ms:.1f} ms"),
    Column("over eager", "{over_eager:.2f}"),
    Column("frozen", "{frozen_over_eager:.2f}"),
    Column("over Inductor", "{over_inductor:.2f}"),
    Column("both frozen", "{frozen_over_inductor:.2f}"),
    Column("frozen over ONNX Runtime", "{frozen_over_onnx:.2f}"),
    Column("in fallbacks", "{fallback_share:.1%}"),
)
_START_COLUMNS = (
    Column("model", "{case}"),
    Column("cold", "{rooftile_cold:.1f} s"),
    Column("Inductor", "{inductor_cold:.1f} s"),
    Column("second process", "{rooftile_second:.1f} s"),
    Column("Inductor", "{inductor_second:.1f} s"),
    Column("a call's memory", "{rooftile_mib:.0f} MiB"),
    Column("eager", "{eager_mib:.0f} MiB"),
)
_SHORT_STARTS = ("MiniLM 16x64",)

Row = dict[str, Any]


def _speed(request: Request, name: str) -> Row:
    import torch

    from rooftile.bench.models import cases, contenders
    from rooftile.torch import explain

    request.progress(name)
    torch.compiler.reset()
    call = cases.model_call(name)
    ways = {
        "eager": ("eager", False),
        "rooftile": ("rooftile", False),
        "frozen": ("rooftile", True),
    }
    if request.more:
        ways |= {"inductor": ("inductor", False), "frozen inductor": ("inductor", True)}
    runs: dict[str, contenders.Run] = {
        way: partial(call.run, contenders.compiled_by(compiler, call, frozen))
        for way, (compiler, frozen) in ways.items()
        if not (frozen and call.trains)
    }
    if exported := contenders.onnx_runtime(call):
        runs["onnx"] = exported
    expected = runs["eager"]().clone()
    for way, run in runs.items():
        if not (run() - expected).abs().max() <= 1e-4 * expected.abs().max():
            raise Error(f"{name}: {way} disagrees with eager torch")
    timings = compare({way: Contender(run) for way, run in runs.items()})
    ratios = {
        key: timings.speedup(ours, over=theirs).median
        for key, (ours, theirs) in _RATIOS.items()
        if ours in runs and theirs in runs
    }
    share = explain(runs["rooftile"]).fallback_share
    return {
        "case": name,
        "eager_ms": 1e3 * timings.seconds("eager"),
        "fallback_share": share,
    } | ratios


def _means(rows: list[Row]) -> list[Row]:
    columns = {key: [row[key] for row in rows if key in row] for key in _RATIOS}
    means = {key: statistics.geometric_mean(found) for key, found in columns.items() if found}
    return [{"case": "geometric mean", **means}] * (len(rows) > 1)


def _start(request: Request, name: str) -> Row:
    from rooftile.bench.models.contenders import first_call

    request.progress(f"first call: {name}")
    row: Row = {"case": name}
    with tempfile.TemporaryDirectory() as folder:
        for compiler in ("eager", "rooftile", *["inductor"] * request.more):
            for turn in ("cold", "second")[: 1 + (compiler != "eager")]:
                found = in_new_process(first_call, name, compiler, folder, store=folder)
                row[f"{compiler}_{turn}"] = found["seconds"]
            row[f"{compiler}_mib"] = (
                math.nan if found["growth"] is None else found["growth"] / 2**20
            )
    return row


def run(request: Request) -> list[ResultTable]:
    if not (find_peer("torch") and find_peer("transformers")):
        raise Error("this suite needs its models: pip install torch transformers")
    from rooftile.bench.models.cases import NAMES

    speeds = [_speed(request, name) for name in NAMES if request.wants(f"speed: {name}")]
    started = NAMES if request.more or request.only else _SHORT_STARTS
    starts = [_start(request, name) for name in started if request.wants(f"first call: {name}")]
    return [
        ResultTable(
            "speed", "speed: times as fast, in f32", _SPEED_COLUMNS, speeds + _means(speeds)
        ),
        ResultTable("first_call", "first call: in a new process", _START_COLUMNS, starts),
    ]
