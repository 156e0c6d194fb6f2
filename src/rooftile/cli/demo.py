"""`rooftile demo`: a short kernel, and then a matmul tuned from nothing, each beside NumPy."""

from __future__ import annotations

import inspect
import tempfile
import time
from functools import partial
from typing import Annotated, Any

import numpy as np
import typer
from rich.syntax import Syntax

import rooftile as rt
from rooftile.bench.matmul_cases import MatmulCase, check
from rooftile.bench.timing import Contender, compare
from rooftile.cli.output import console, print_table
from rooftile.errors import Error
from rooftile.runtime import registry
from rooftile.runtime.settings import settings
from rooftile.tune.record import show_seconds
from rooftile.tune.search.progress import Event, listen


@rt.kernel
def swiglu(gate: rt.Tensor, up: rt.Tensor, out: rt.Tensor) -> None:
    row, col = rt.position()
    g = gate[row, col]
    out[row, col] = g / (1 + rt.exp(-g)) * up[row, col]


def _show_a_kernel(gate: np.ndarray[Any, Any], up: np.ndarray[Any, Any]) -> None:
    console.print("A kernel says what to do for one element", style="bold")
    launch = "swiglu.over(out.shape)(gate, up, out)  # on all SIMD lanes of all cores"
    source = f"{inspect.getsource(inspect.unwrap(swiglu))}\n{launch}"
    console.print(Syntax(source, "python", theme="ansi_dark", padding=(1, 2)))
    out = np.empty_like(gate)
    runs = {
        "Rooftile": Contender(partial(swiglu.over(out.shape), gate, up, out)),
        "NumPy": Contender(lambda: gate / (1 + np.exp(-gate)) * up),
    }
    runs["Rooftile"].run()
    if not np.allclose(out, np.asarray(runs["NumPy"].run()), rtol=1e-5, atol=1e-6):
        raise Error("the kernel and NumPy disagree")
    timings = compare(runs)
    ours, theirs = (show_seconds(timings.seconds(name)) for name in runs)
    console.print(f"On {out.size:,} elements it takes {ours}, and NumPy takes {theirs}.\n")


class _Progress:
    """A line for each candidate as it is first tried. An animation would disturb the timing."""

    def __init__(self, flops: int) -> None:
        self._flops, self._seen = flops, set[str]()

    def __call__(self, event: Event) -> None:
        if event.config in self._seen:
            return
        self._seen.add(event.config)
        speed = f"{self._flops / event.seconds / 1e9:.1f} GFLOP/s" if event.seconds else event.fate
        line = f"  {event.tried:2} of {event.total}  {speed:>14}  {event.config}"
        console.print(line, style="green" if event.seconds == event.lead else "dim")


def demo(
    size: Annotated[int, typer.Option(min=1, max=8192, help="The matrices' side.")] = 1024,
) -> None:
    """Run a short kernel, tune a matmul written in Rooftile, and compare both with NumPy."""
    from rooftile import ops
    from rooftile.ops._matmul import cpu_configs

    case = MatmulCase(size, size, size)
    a, b = case.operands()
    properties = registry.device("cpu").properties
    # A store of its own, so that every run shows a tuning.
    with (
        tempfile.TemporaryDirectory() as store,
        settings(cache_dir=store, device="cpu", tune_effort="balanced"),
    ):
        _show_a_kernel(a, b)
        console.print(
            f"Tuning an {case.name} matmul on {properties.cores} cores of {properties.model}",
            style="bold",
        )
        start = time.perf_counter()
        with listen(_Progress(case.flops)):
            product = ops.matmul(a, b)
        seconds = time.perf_counter() - start
        check(a, b, {"Rooftile": product})

        console.print("\nThe winning partitioning", style="bold")
        record = ops.matmul.explain(a, b)
        assert record.winner
        config = record.winner["plan"]
        plan = config.plan(
            cpu_configs.CallTraits(properties.vector_bytes, product.itemsize, 1), size
        )
        blocks = config.counts(size, size, size)
        console.print(str(plan.partitioning(product.shape, size).with_counts(**blocks).table()))
        console.print("An evened level shows the most that it has room for.", style="dim")
        facts = dict(record._facts())
        console.print("\nThe tuning", style="bold")
        for name in ("time", "roofline", "stopped", "tried", "load"):
            if name in facts:
                console.print(f"  {name:9} {facts[name]}")
        console.print(f"  {'in all':9} {show_seconds(seconds)}, with the probes and the compiling")

        console.print("\nBeside NumPy, on the same inputs", style="bold")
        runs = {"Rooftile": partial(ops.matmul, a, b), "NumPy": partial(np.matmul, a, b)}
        timings = compare({name: Contender(run) for name, run in runs.items()})
    times = {name: timings.seconds(name) for name in runs}
    rows = [(name, show_seconds(t), f"{case.flops / t / 1e9:.1f}") for name, t in times.items()]
    print_table(("", "time", "GFLOP/s"), rows)
    ratio = timings.speedup("Rooftile", over="NumPy")
    console.print(
        f"Rooftile runs at {ratio.median:.2f}x NumPy's speed "
        f"({ratio.least:.2f} to {ratio.greatest:.2f} over the rounds), and the results agree."
    )
