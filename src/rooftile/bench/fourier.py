"""The Fourier transforms beside `scipy.fft` on as many threads, and beside torch if it is there."""

from __future__ import annotations

import math
import statistics
import time
from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np

import rooftile as rt
from rooftile import ops
from rooftile.bench.suite import SPREAD, Column, Request, ResultTable, find_peer
from rooftile.bench.timing import Contender, compare
from rooftile.errors import Error

_POINTS = 1 << 21  # in a batch
_OTHER_LENGTHS = 100, 127, 360, 1000, 1009, 2310, 4099, 7429, 10**4, 3**10, 10**5, 100_003, 10**6
_CHECKED_LINES = 4

_COLUMNS = (
    Column("case", "{case}"),
    Column("Rooftile", "{rooftile_ms:.3g}"),
    Column("SciPy", "{scipy_ms:.3g}"),
    Column("ratio", "{ratio:.2f}"),
    SPREAD,
    Column("over torch", "{over_torch:.2f}"),
    Column("error over SciPy's", "{error_ratio:.2f}"),
    Column("first call", "{first_call_ms:.0f}"),
)
_SUMMARY_COLUMNS = (
    Column("cases", "{family}"),
    Column("count", "{count}"),
    Column("geometric mean", "{geometric_mean:.2f}"),
    Column("least", "{least:.2f}"),
    Column("over torch", "{over_torch:.2f}"),
    Column("greatest error over SciPy's", "{error_ratio:.2f}"),
)


class FourierCase(NamedTuple):
    family: str
    kind: str
    bits: int
    shape: tuple[int, ...]  # of the signal
    axis: int = -1

    @property
    def name(self) -> str:
        return f"f{self.bits} {self.family}: {self.kind} {'x'.join(map(str, self.shape))}"

    def input(self) -> np.ndarray[Any, Any]:
        random, shape, part = np.random.default_rng(0), list(self.shape), f"f{self.bits // 8}"
        if self.kind == "irfft":
            shape[self.axis] = shape[self.axis] // 2 + 1
        real, imag = random.standard_normal((2, *shape)).astype(part)
        signal: np.ndarray[Any, Any] = real if self.kind == "rfft" else real + 1j * imag
        return signal


def cases(more: bool) -> Iterator[FourierCase]:
    def batch(length: int) -> tuple[int, int]:
        return _POINTS // length, length

    for bits in (32, 64):
        for power in range(6, 21, 1 if more else 2):
            yield FourierCase("powers of two", "fft", bits, batch(1 << power))
        for length in _OTHER_LENGTHS:
            yield FourierCase("other lengths", "fft", bits, batch(length))
    for bits in (32, 64) if more else (32,):
        for kind in ("rfft", "irfft"):
            for length in (64, 400, 1001, 1024, 1 << 14, 44_100, 1 << 20):
                yield FourierCase("real", kind, bits, batch(length))
        for length in (64, 1000, 1009, 4096, 1 << 16, 1 << 22):
            yield FourierCase("one line", "fft", bits, (length,))
        for shape in ((256, 256), (1080, 1920), (2048, 2048), (1 << 15, 32)):
            yield FourierCase("first axis", "fft", bits, shape, 0)


def _error_ratio(case: FourierCase, x: Any, ours: Any, theirs: Any, transform: Any) -> float:
    """Of root mean squares on a few lines. NaN if NumPy has no type that is more precise."""
    length = case.shape[case.axis]
    x, ours, theirs = (
        np.atleast_2d(np.moveaxis(a, case.axis, -1))[:_CHECKED_LINES] for a in (x, ours, theirs)
    )
    exact = transform(x.astype(np.result_type(x, "f8" if case.bits == 32 else "g")), length)
    errors = [float(np.linalg.norm(found - exact)) for found in (ours, theirs)]
    if not errors[0] <= 10 * np.finfo(ours.dtype).eps * np.linalg.norm(exact):
        raise Error(f"{case.name}: Rooftile and SciPy disagree")
    return errors[0] / errors[1] if errors[1] else math.nan


def _measure(case: FourierCase, scipy_fft: Any) -> dict[str, Any]:
    x, given = case.input(), (case.shape[case.axis], case.axis)
    transform, threads = getattr(scipy_fft, case.kind), rt.device("cpu").properties.cores
    calls = {
        "rooftile": partial(getattr(ops, case.kind), x, *given),
        "scipy": partial(transform, x, *given, workers=threads),
    }
    if torch := find_peer("torch"):
        calls["torch"] = partial(getattr(torch.fft, case.kind), torch.from_numpy(x), *given)
    start = time.perf_counter()
    ours = calls["rooftile"]()
    first_call = time.perf_counter() - start
    error_ratio = _error_ratio(case, x, ours, calls["scipy"](), transform)
    timings = compare({name: Contender(call) for name, call in calls.items()})
    ratio = timings.speedup("rooftile", over="scipy")
    return {
        "case": case.name,
        "family": f"f{case.bits} {case.family}",
        **{f"{who}_ms": 1e3 * timings.seconds(who) for who in calls},
        "ratio": ratio.median,
        "least": ratio.least,
        "greatest": ratio.greatest,
        "over_torch": timings.speedup("rooftile", over="torch").median if torch else math.nan,
        "error_ratio": error_ratio,
        "first_call_ms": 1e3 * first_call,
    }


def _summaries(rows: list[dict[str, Any]]) -> Iterator[dict[str, Any]]:
    for family in dict.fromkeys(row["family"] for row in rows):
        own = [row for row in rows if row["family"] == family]
        yield {
            "family": family,
            "count": len(own),
            "geometric_mean": statistics.geometric_mean(row["ratio"] for row in own),
            "least": min(row["ratio"] for row in own),
            "over_torch": statistics.geometric_mean(row["over_torch"] for row in own),
            "error_ratio": max(row["error_ratio"] for row in own),
        }


def run(request: Request) -> list[ResultTable]:
    if (scipy_fft := find_peer("scipy.fft")) is None:
        raise Error("this suite is measured beside SciPy: pip install 'rooftile[bench]'")
    rows = []
    for case in cases(request.more):
        if request.wants(case.name):
            request.progress(case.name)
            rows.append(_measure(case, scipy_fft))
    return [
        ResultTable("cases", "Milliseconds, and Rooftile's speed over SciPy's", _COLUMNS, rows),
        ResultTable("summary", "Speed over SciPy's", _SUMMARY_COLUMNS, list(_summaries(rows))),
    ]
