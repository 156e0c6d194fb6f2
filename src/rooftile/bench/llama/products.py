"""A few rows times weights that no cache holds."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import numpy as np

import rooftile as rt
from rooftile import ops
from rooftile.bench.suite import SPREAD, Column, Request, ResultTable
from rooftile.bench.timing import Contender, compare
from rooftile.errors import Error
from rooftile.tune import ceilings_for

INPUTS, DISTINCT, REPEATS = 4096, 512, 64  # the outputs are so many, repeated: 512 MiB of f32
ROWS = 1, 2, 3, 4, 5, 8, 12, 16
# The weights' type, and that of the activations if they are rounded too.
KINDS = "f32", "bf16", "f16", "int8", "int4", "fp8"
FORMATS = [*((kind, None) for kind in KINDS), ("int8", "int8"), ("int4", "int8")]

BANDWIDTH = Column("of bandwidth", "{share:.0%}")
_ONE_ROW = (
    Column("case", "{case}"),
    Column("GB/s", "{gb_per_s:.1f}"),
    BANDWIDTH,
    Column("over NumPy's f32", "{ratio:.2f}"),
    SPREAD,
)
_FEW_ROWS = Column("case", "{case}"), *(Column(str(m), f"{{ms_{m}:.1f}}") for m in ROWS)


def share_of_bandwidth(nbytes: float, seconds: float) -> dict[str, float]:
    peak = ceilings_for("cpu").bandwidth(2**30)
    return {"gb_per_s": nbytes / seconds / 1e9, "share": nbytes / seconds / peak}


def _weights(kind: str) -> tuple[Any, Any]:
    """As [outputs, inputs], and the first `DISTINCT` rows of what they stand for."""
    first = np.random.default_rng(0).standard_normal((DISTINCT, INPUTS), np.float32)
    if kind in ("f32", "bf16", "f16"):
        first = first.astype(getattr(rt, kind))
        return np.tile(first, (REPEATS, 1)), first.astype(np.float32)
    q = ops.quantize(first, kind)
    values, scales = (np.tile(part, (REPEATS, 1)) for part in (q.values, q.scales))
    return dataclasses.replace(q, values=values, scales=scales), ops.dequantize(q)


def _checked(x: Any, b: Any, exact: Any, activations: Any) -> Callable[[], Any]:
    run = partial(ops.matmul, x, b, activations=activations)
    given = ops.dequantize(ops.quantize(x, "int8")) if activations else x
    if not np.allclose(run(), np.tile(given @ exact.T, REPEATS), atol=1e-3):
        raise Error("a product with narrow weights disagrees with NumPy's")
    return run


def run(request: Request) -> list[ResultTable]:
    x = np.random.default_rng(1).standard_normal((max(ROWS), INPUTS), np.float32)
    plain = cache(lambda: _weights("f32")[0])
    one_row, few_rows = [], []
    for kind, activations in FORMATS:
        name = kind + " by int8" * bool(activations)
        cases = packed, stored, sweep = (
            f"one row: {name}, packed",
            f"one row: {name}",
            f"few rows: {name}, packed",
        )
        if not (wanted := list(filter(request.wants, cases))):
            continue
        request.progress(name)
        weights, exact = _weights(kind)
        given = {stored: weights.T, packed: ops.pack(weights.T)}
        ours = {c: Contender(_checked(x[:1], given[c], exact, activations)) for c in given}
        if ours := {case: ours[case] for case in wanted if case in ours}:
            timings = compare({**ours, "numpy": Contender(lambda: x[:1] @ plain().T)})
        for case in ours:
            ratio = timings.speedup(case, over="numpy")
            row = {"case": case, "ratio": ratio.median, "least": ratio.least}
            row |= share_of_bandwidth(given[packed].nbytes, timings.seconds(case))
            one_row.append(row | {"greatest": ratio.greatest})
        if sweep in wanted and (request.more or kind not in ("f16", "fp8")):
            runs = {f"ms_{m}": _checked(x[:m], given[packed], exact, activations) for m in ROWS}
            timings = compare({key: Contender(run) for key, run in runs.items()}, rounds=3)
            few_rows.append({"case": sweep} | {key: 1e3 * timings.seconds(key) for key in runs})
    shape = f"{DISTINCT * REPEATS}×{INPUTS} weights"
    return [
        ResultTable("one_row", f"One row times {shape}", _ONE_ROW, one_row),
        ResultTable("few_rows", f"So many rows times {shape}: milliseconds", _FEW_ROWS, few_rows),
    ]
