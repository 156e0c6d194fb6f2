"""The tile tutorials' kernels beside torch, in f32 on the CPU, and the time to compile them."""

from __future__ import annotations

import time
from collections.abc import Callable

from rooftile.bench.ops import check
from rooftile.bench.suite import SPREAD, Column, Request, ResultTable, find_peer
from rooftile.bench.timing import Contender, compare, settle
from rooftile.errors import Error

_COLUMNS = (
    Column("case", "{case}"),
    Column("Rooftile", "{rooftile_ms:.3g}"),
    Column("torch", "{torch_ms:.3g}"),
    Column("ratio", "{ratio:.2f}"),
    SPREAD,
    Column("compiling", "{compile_seconds:.2f} s"),
    Column("with a tile 10x as large", "{large_compile_seconds:.2f} s"),
)


def _compile_seconds(call: Callable[[], object]) -> float:
    """What a first call takes more than a second."""
    settle()
    times = [time.perf_counter()]
    for _ in range(2):
        call()
        times.append(time.perf_counter())
    return (times[1] - times[0]) - (times[2] - times[1])


def _measure(name: str) -> dict[str, object]:
    from rooftile.bench.tiles.cases import CASES  # which needs torch

    ours, out, theirs = CASES[name]()
    seconds = _compile_seconds(ours)
    check(name, out, theirs())
    timings = compare({"rooftile": Contender(ours), "torch": Contender(theirs)})
    ratio = timings.speedup("rooftile", over="torch")
    return {
        "case": name,
        **{f"{who}_ms": 1e3 * timings.seconds(who) for who in timings.rounds},
        "ratio": ratio.median,
        "least": ratio.least,
        "greatest": ratio.greatest,
        "compile_seconds": seconds,
        "large_compile_seconds": _compile_seconds(CASES[name](scale=10).ours),
    }


def run(request: Request) -> list[ResultTable]:
    if find_peer("torch") is None:
        raise Error("this suite is measured beside torch: pip install 'rooftile[bench]'")
    from rooftile.bench.tiles.cases import CASES

    rows = []
    for name in filter(request.wants, CASES):
        request.progress(name)
        rows.append(_measure(name))
    return [ResultTable("cases", "Milliseconds, and Rooftile's speed over torch's", _COLUMNS, rows)]
