"""Calls whose sizes keep changing: the time at a new size, and the memory that they leave."""

from __future__ import annotations

import itertools
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

import rooftile as rt
from rooftile import ops
from rooftile.bench.suite import Column, Request, ResultTable, in_new_process, peak_growth
from rooftile.runtime.settings import current

MANY_CALLS = 1_000_000
MOST_SIZES = (32, 1024)  # the rows and columns that those calls draw from
LENGTHS = range(129, 256)  # they share a tuning key
MANY_SHAPES = (1_000, 8_000, 32_000)

_stamps = itertools.count(1)

_TIME_COLUMNS = (
    Column("op", "{op}"),
    Column("a repeated length", "{repeated_us:.1f}"),
    Column("a new one", "{new_us:.1f}"),
    Column("the slowest tenth of new ones", "{slow_us:.1f}"),
    Column("one that must be recorded", "{miss_us:.0f}"),
)
_SHAPE_COLUMNS = (
    Column("shapes seen", "{shapes:,}"),
    Column("a new one", "{new_us:.0f}"),
    Column("each in turn", "{repeated_us:.1f}"),
)
_MEMORY_COLUMNS = (
    Column("calls", "{calls:,}"),
    Column("in the first fifth", "{first_kb:.0f}"),
    Column("in the rest", "{later_kb:.0f}"),
)


@rt.kernel
def _halve(x: rt.Tensor, out: rt.Tensor) -> None:
    out[rt.position()] = x[rt.position()] / 2


def _calls_by_length() -> dict[str, Callable[[int], object]]:
    x = np.random.default_rng(0).standard_normal((2, LENGTHS.stop, 16), np.float32)
    rows, query, weight = x[0], x[:, :1], x[1, :16]
    return {
        "softmax": lambda n: ops.softmax(rows[:n]),
        "sum": lambda n: ops.sum(rows[:n], 0),
        "matmul": lambda n: ops.matmul(rows[:n], weight),
        "attention": lambda n: ops.attention(query, x[:, :n], x[:, :n]),
    }


def _unseen(time_it: Callable[..., float], call: Callable[[int], object]) -> float:
    """No list applies under a stamp that no call has had."""
    stamp, current.stamp = current.stamp, -next(_stamps)
    try:
        return time_it(call, LENGTHS.start)
    finally:
        current.stamp = stamp


def _times(request: Request) -> Iterator[dict[str, Any]]:
    def microseconds(call: Callable[[int], object], length: int) -> float:
        start = time.perf_counter()
        call(length)
        return 1e6 * (time.perf_counter() - start)

    for op, call in _calls_by_length().items():
        if request.wants(name := f"new lengths: {op}"):
            request.progress(name)
            call(LENGTHS.stop)  # tunes and compiles
            new = [microseconds(call, length) for length in LENGTHS]
            repeated = [microseconds(call, LENGTHS.start) for _ in LENGTHS]
            yield {
                "op": op,
                "miss_us": statistics.median(_unseen(microseconds, call) for _ in range(20)),
                "repeated_us": statistics.median(repeated),
                "new_us": statistics.median(new),
                "slow_us": statistics.quantiles(new, n=10)[-1],
            }


def _many_shapes(request: Request) -> Iterator[dict[str, Any]]:
    @rt.autotune(configs=[{"block": 8}, {"block": 16}])
    def blocks(x: Any, block: int) -> int:
        return len(x) // block

    def microseconds(arrays: list[Any]) -> float:
        with rt.settings(tune_effort="off"):
            start = time.perf_counter()
            for x in arrays:
                blocks(x)
            return 1e6 * (time.perf_counter() - start) / len(arrays)

    if request.wants(name := "a tuned function among many shapes"):
        request.progress(name)
        whole = np.ones(MANY_SHAPES[-1], np.float32)
        arrays = [whole[:n] for n in range(len(whole))]
        for seen, count in itertools.pairwise((0, *MANY_SHAPES)):
            last = count - max(1, count // 16)
            microseconds(arrays[seen:last])
            new, repeated = microseconds(arrays[last:count]), microseconds(arrays[:count])
            yield {"shapes": count, "new_us": new, "repeated_us": repeated}


def growth(calls: int, most_rows: int, most_columns: int) -> tuple[int | None, int | None]:
    """In bytes: while every key is tuned and what is kept fills up, and after that."""
    random = np.random.default_rng(0)
    x, out = np.ones((2, most_rows, most_columns), np.float32)

    def call(count: int) -> None:
        for _ in range(count // 4):
            rows, columns = random.integers(1, (most_rows, most_columns), endpoint=True).tolist()
            part = x[:rows, :columns]
            ops.softmax(part)
            ops.sum(part, 0)
            ops.gelu(part)
            _halve.over((rows, columns))(part, out)

    with rt.settings(tune_effort="minimal"):
        return peak_growth(lambda: call(calls // 5)), peak_growth(lambda: call(calls - calls // 5))


def _memory(request: Request) -> Iterator[dict[str, Any]]:
    if request.wants(name := "memory with changing sizes"):
        request.progress(name)
        with tempfile.TemporaryDirectory() as store:
            first, later = in_new_process(growth, MANY_CALLS, *MOST_SIZES, store=store)
        if first is not None:
            yield {"calls": MANY_CALLS, "first_kb": first / 1e3, "later_kb": later / 1e3}


def run(request: Request) -> list[ResultTable]:
    memory = "Growth of memory over calls with changing sizes, in kB"
    shapes = "Microseconds for a call of a tuned function, by how many shapes it has seen"
    return [
        ResultTable("lengths", "Microseconds at each length", _TIME_COLUMNS, list(_times(request))),
        ResultTable("shapes", shapes, _SHAPE_COLUMNS, list(_many_shapes(request))),
        ResultTable("memory", memory, _MEMORY_COLUMNS, list(_memory(request))),
    ]
