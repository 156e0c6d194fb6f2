"""An NVIDIA GPU: products beside cuBLAS, cuDNN and Triton, streams beside a copy, and the host.

Ops run their first config, as a user's do until they are hot. With `more` they are tuned.
"""

from __future__ import annotations

import statistics

from rooftile.bench.gpu import host, measuring, products, streams
from rooftile.bench.gpu.measuring import Cases, Row
from rooftile.bench.suite import Column, Request, ResultTable
from rooftile.errors import Error
from rooftile.runtime import registry
from rooftile.runtime.settings import settings

_FAILURE = Column("", "FAILED: {failure}")


def _columns(unit: str, digits: int, **peers: str) -> tuple[Column, ...]:
    def ratio(key: str) -> str:
        return f"{{{key}[0]:.2f}} ({{{key}[1]:.2f}}-{{{key}[2]:.2f}})"

    names = {"rooftile": "Rooftile", **peers}
    return (
        Column("case", "{case}"),
        *(Column(label, f"{{{name}_{unit}:.{digits}f}}") for name, label in names.items()),
        *(Column(f"× {label}", ratio(f"over_{name}")) for name, label in peers.items()),
    )


def _rows(cases: Cases, request: Request, model: str) -> list[Row]:
    """A case that fails has its reason for a result, and loses no other."""
    found = []
    for name in filter(request.wants, cases):
        request.progress(name)
        try:
            with settings(tune_effort="balanced" if request.more else "off"):
                row = cases[name]()
        except (Error, RuntimeError) as error:
            row = {"failure": str(error)}
        found.append({"case": name, "gpu": model, **row})
    return found


def _with_mean_of_convolutions(rows: list[Row]) -> list[Row]:
    layers = [row for row in rows if row["case"].startswith("conv")]
    if len(layers) < 2 or any("failure" in row for row in layers):
        return rows
    ratios = zip(*(row["over_torch"] for row in layers), strict=True)
    mean = [statistics.geometric_mean(each) for each in ratios]
    return [*rows, {"case": "conv: geometric mean", "gpu": layers[0]["gpu"], "over_torch": mean}]


def run(request: Request) -> list[ResultTable]:
    model = registry.device(measuring.DEVICE).properties.model
    calls, moves, sums = (
        _rows(cases, request, model)
        for cases in (host.cases(), streams.cases(), products.cases(request.more))
    )
    target, peer = (
        Column("target with an idle driver", "{target_us}"),
        Column("torch ran", "{peer}"),
    )
    both = {"torch": "torch", "triton": "Triton"}
    return [
        ResultTable(
            "host",
            f"Host time in µs, with {model}",
            (*_columns("us", 2, cpu="on the CPU", **both), target, _FAILURE),
            calls,
        ),
        ResultTable(
            "streams",
            f"GB/s on {model}",
            (*_columns("gbs", 0, copy="copy", torch="torch"), _FAILURE),
            moves,
        ),
        ResultTable(
            "products",
            f"TFLOP/s on {model}",
            (*_columns("tflops", 0, **both), peer, _FAILURE),
            _with_mean_of_convolutions(sums),
        ),
    ]
