"""Every op on tiny arrays, NumPy's and torch's, beside torch's eager op. Both allocate."""

from __future__ import annotations

import statistics
from collections.abc import Iterator
from typing import Any

import numpy as np

import rooftile as rt
from rooftile import ops
from rooftile.bench.calls.batches import Call, compare_batches, speed_row
from rooftile.bench.suite import SPREAD, Column, Request, ResultTable
from rooftile.errors import Error

BATCH = 200

_COLUMNS = (
    Column("op", "{op}"),
    Column("arrays", "{arrays}"),
    Column("Rooftile", "{rooftile_us:.2f}"),
    Column("torch", "{peer_us:.2f}"),
    Column("ratio", "{ratio:.2f}"),
    SPREAD,
)
_SUMMARY_COLUMNS = (
    Column("arrays", "{arrays}"),
    Column("ops", "{count}"),
    Column("geometric mean", "{geometric_mean:.2f}"),
    Column("least", "{least:.2f} ({slowest})"),
)
_SHAPES = [(4, 32), (32,), (32, 8), (1, 2, 4, 16), (1, 2, 6, 6), (4, 2, 3, 3)]
_RANDOM = ("uniform", "normal")  # whose results cannot be compared


@rt.function
def _larger(a: Any, b: Any) -> Any:
    return a if a > b else b


def our_calls(x: Any, w: Any, b: Any, q: Any, image: Any, filters: Any) -> dict[str, Call]:
    packed = ops.quantize(x, "int8")
    return {
        "argmax": lambda: ops.argmax(x, -1),
        "argmin": lambda: ops.argmin(x, -1),
        "argsort": lambda: ops.argsort(x),
        "attention": lambda: ops.attention(q, q, q),
        "conv": lambda: ops.conv(image, filters),
        "cumsum": lambda: ops.cumsum(x, -1),
        "dequantize": lambda: ops.dequantize(packed),
        "fft": lambda: ops.fft(x),
        "gelu": lambda: ops.gelu(x),
        "ifft": lambda: ops.ifft(x),
        "irfft": lambda: ops.irfft(x),
        "layer_norm": lambda: ops.layer_norm(x, w, w),
        "log_softmax": lambda: ops.log_softmax(x, -1),
        "logsumexp": lambda: ops.logsumexp(x, -1),
        "matmul": lambda: ops.matmul(x, b),
        "max": lambda: ops.max(x, -1),
        "mean": lambda: ops.mean(x, -1),
        "min": lambda: ops.min(x, -1),
        "normal": lambda: ops.normal((4, 32), seed=1),
        "prod": lambda: ops.prod(x, -1),
        "quantize": lambda: ops.quantize(x, "int8").values,
        "reduce": lambda: ops.reduce(x, _larger, -np.inf, -1),
        "rfft": lambda: ops.rfft(x),
        "rms_norm": lambda: ops.rms_norm(x, w),
        "softmax": lambda: ops.softmax(x, -1),
        "sort": lambda: ops.sort(x),
        "sum": lambda: ops.sum(x, -1),
        "topk": lambda: ops.topk(x, 3)[0],
        "uniform": lambda: ops.uniform((4, 32), seed=1),
        "var": lambda: ops.var(x, -1),
    }


def _torch_calls(x: Any, w: Any, b: Any, q: Any, image: Any, filters: Any) -> dict[str, Call]:
    """torch has no op that quantises in blocks, so it takes several."""
    import torch
    from torch.nn import functional

    def quantize() -> tuple[Any, Any]:
        scales = x.abs().amax(-1, keepdim=True) / 127
        return (x / scales).round().to(torch.int8), scales

    values, scales = quantize()
    return {
        "argmax": lambda: torch.argmax(x, -1),
        "argmin": lambda: torch.argmin(x, -1),
        "argsort": lambda: torch.argsort(x, stable=True),
        "attention": lambda: functional.scaled_dot_product_attention(q, q, q),
        "conv": lambda: torch.conv2d(image, filters),
        "cumsum": lambda: torch.cumsum(x, -1),
        "dequantize": lambda: values * scales,
        "fft": lambda: torch.fft.fft(x),
        "gelu": lambda: functional.gelu(x),
        "ifft": lambda: torch.fft.ifft(x).resolve_conj(),
        "irfft": lambda: torch.fft.irfft(x),
        "layer_norm": lambda: functional.layer_norm(x, (32,), w, w),
        "log_softmax": lambda: torch.log_softmax(x, -1),
        "logsumexp": lambda: torch.logsumexp(x, -1),
        "matmul": lambda: torch.matmul(x, b),
        "max": lambda: torch.amax(x, -1),
        "mean": lambda: torch.mean(x, -1),
        "min": lambda: torch.amin(x, -1),
        "normal": lambda: torch.randn(4, 32),
        "prod": lambda: torch.prod(x, -1),
        "quantize": lambda: quantize()[0],
        "reduce": lambda: torch.amax(x, -1),
        "rfft": lambda: torch.fft.rfft(x),
        "rms_norm": lambda: functional.rms_norm(x, (32,), w, 1e-6),
        "softmax": lambda: torch.softmax(x, -1),
        "sort": lambda: torch.sort(x)[0],
        "sum": lambda: torch.sum(x, -1),
        "topk": lambda: torch.topk(x, 3)[0],
        "uniform": lambda: torch.rand(4, 32),
        "var": lambda: torch.var(x, -1, correction=0),
    }


def check(name: str, ours: Any, theirs: Any) -> None:
    ours, theirs = np.asarray(ours), np.asarray(theirs)
    if ours.shape != theirs.shape or not (name in _RANDOM or np.allclose(ours, theirs, 1e-4, 1e-5)):
        raise Error(f"{name}: Rooftile and torch disagree")


def _rows(request: Request) -> Iterator[dict[str, Any]]:
    import torch

    random = np.random.default_rng(0)
    arrays = [random.standard_normal(shape, np.float32) for shape in _SHAPES]
    tensors = [torch.tensor(array) for array in arrays]
    peers = {
        name: call for name, call in _torch_calls(*tensors).items() if request.wants(_case(name))
    }
    if not peers:
        return
    ours = {"NumPy": our_calls(*arrays), "torch": our_calls(*tensors)}
    for name, peer in peers.items():
        request.progress(_case(name))
        calls = {kind: ours[kind][name] for kind in ours}
        for call in calls.values():
            check(name, call(), peer())
        timings = compare_batches({**calls, "peer": peer}, BATCH)
        yield from (
            {"op": name, "arrays": kind} | speed_row(timings, kind, "peer") for kind in ours
        )


def _case(op: str) -> str:
    return f"tiny op {op}"


def _summaries(rows: list[dict[str, Any]]) -> Iterator[dict[str, Any]]:
    for kind in dict.fromkeys(row["arrays"] for row in rows):
        ratios = {row["op"]: row["ratio"] for row in rows if row["arrays"] == kind}
        yield {
            "arrays": kind,
            "count": len(ratios),
            "geometric_mean": statistics.geometric_mean(ratios.values()),
            "least": min(ratios.values()),
            "slowest": min(ratios, key=ratios.__getitem__),
        }


def run(request: Request) -> list[ResultTable]:
    rows = list(_rows(request))
    title = "Tiny ops: microseconds, and Rooftile's speed over torch's"
    return [
        ResultTable("tiny_ops", title, _COLUMNS, rows),
        ResultTable("tiny_ops_summary", "All tiny ops", _SUMMARY_COLUMNS, list(_summaries(rows))),
    ]
