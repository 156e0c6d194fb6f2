"""Forward and backward passes of three simulations, beside adjoints by hand, Warp and JAX.

A peer's module `with_<name>` imports nothing from Rooftile. Its `prepare(name, sources, others)`
gives a function that runs both passes and returns the gradients.
"""

from __future__ import annotations

import importlib
import importlib.util
import sys
from collections.abc import Callable, Sequence
from contextlib import redirect_stdout
from functools import partial
from typing import Any

import numpy as np

import rooftile as rt
from rooftile.bench.gradients import by_hand, cases, with_rooftile
from rooftile.bench.gradients.cases import GradientCase
from rooftile.bench.suite import Column, Request, ResultTable, in_new_process, peak_growth
from rooftile.bench.timing import Contender, compare
from rooftile.runtime.settings import current

Run = Callable[[], Sequence[Any]]

PEERS = ("warp", "jax")
_TITLES = {"hand": "by hand", "warp": "Warp", "jax": "JAX", "tape": "rt.Tape", "torch": "torch"}
_TOLERANCE = 2e-3  # of a gradient's norm, since each contender sums in f32 in an order of its own
# With this, glibc gives each freed array back, so that the first run hides nothing of the second.
_NO_REUSE = {"MALLOC_MMAP_THRESHOLD_": "65536"}


def _on_a_tape(case: GradientCase) -> Run:
    def run() -> Sequence[Any]:
        with rt.Tape() as tape:
            loss = getattr(with_rooftile, case.name)(np, *case.sources, *case.others)
        return tape.gradient(loss, list(case.sources))

    return run


def _in_torch(case: GradientCase) -> Run:
    import torch

    sources = [torch.tensor(x, requires_grad=True) for x in case.sources]
    others = [x if isinstance(x, int) else torch.tensor(x) for x in case.others]
    simulate = getattr(with_rooftile, case.name)
    return lambda: torch.autograd.grad(simulate(torch, *sources, *others), sources)


def prepare(contender: str, case: GradientCase) -> Run:
    if contender == "hand":
        return partial(getattr(by_hand, case.name), *case.sources, *case.others)
    if contender in PEERS:
        peer = importlib.import_module(f"{__name__}.with_{contender}")
        run: Run = peer.prepare(case.name, case.sources, case.others)
        return run
    return {"tape": _on_a_tape, "torch": _in_torch}[contender](case)


def _check(label: str, runs: dict[str, Run]) -> None:
    expected = runs["hand"]()
    for name, run in runs.items():
        for got, wanted in zip(run(), expected, strict=True):
            if not np.linalg.norm(np.asarray(got) - wanted) <= _TOLERANCE * np.linalg.norm(wanted):
                raise rt.Error(f"{label}: {_TITLES[name]} and the adjoint by hand disagree")


def speeds(label: str, ours: Sequence[str], others: Sequence[str]) -> list[dict[str, Any]]:
    case = cases.CASES[label]()
    with redirect_stdout(sys.stderr):  # the peers' greetings would spoil the JSON
        runs = {name: prepare(name, case) for name in (*ours, *others)}
        _check(label, runs)
    timings = compare({name: Contender(run) for name, run in runs.items()})
    return [
        {
            "case": label,
            "through": _TITLES[way],
            "ms": timings.seconds(way) * 1e3,
            **{f"{name}_ms": timings.seconds(name) * 1e3 for name in others},
            **{f"over_{name}": timings.speedup(way, over=name).median for name in others},
        }
        for way in ours
    ]


def memory_of(label: str, way: str) -> dict[str, Any]:
    """The growth of the peak in a run, after one that has compiled all."""
    case = cases.CASES[label]()
    (run := prepare(way, case))()
    growth = peak_growth(run)
    needed = case.needed_bytes + sum(source.nbytes for source in case.sources)
    sizes = {"megabytes": growth / 1e6, "ratio": growth / needed} if growth is not None else {}
    return {"case": label, "through": _TITLES[way], "needed": needed / 1e6, **sizes}


def run(request: Request) -> list[ResultTable]:
    ours = ["tape", *filter(importlib.util.find_spec, ["torch"])]
    others = ["hand", *filter(importlib.util.find_spec, PEERS)]
    times, memory = [], []
    for label in cases.CASES:
        if request.wants(f"speed: {label}"):
            request.progress(label)
            times += speeds(label, ours, others)
        if request.wants(f"memory: {label}"):
            request.progress(f"memory of {label}")
            store = str(current.cache_dir)
            memory += [
                in_new_process(memory_of, label, way, store=store, **_NO_REUSE) for way in ours
            ]
    named = Column("case", "{case}"), Column("through", "{through}")
    ratios = [Column(f"over {_TITLES[name]}", f"{{over_{name}:.2f}}") for name in others]
    sizes = (
        Column("MB", "{megabytes:.0f}"),
        Column("needed values and gradients", "{needed:.0f}"),
        Column("ratio", "{ratio:.2f}"),
    )
    speed_columns = (*named, Column("ms", "{ms:.3g}"), *ratios)
    return [
        ResultTable("speed", "Forward and backward, and its speed", speed_columns, times),
        ResultTable("memory", "Growth of the peak memory in a run", (*named, *sizes), memory),
    ]
