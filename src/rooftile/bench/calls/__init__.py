"""What a call costs apart from its kernels, and what it costs torch's ops beside it."""

from __future__ import annotations

from rooftile.bench.calls import graphs, launches, sizes, tiny_ops, turns
from rooftile.bench.suite import Request, ResultTable, find_peer
from rooftile.errors import Error


def run(request: Request) -> list[ResultTable]:
    if find_peer("torch") is None or find_peer("numba") is None:
        raise Error("this suite is measured beside torch and Numba: pip install 'rooftile[bench]'")
    parts = tiny_ops, launches, graphs, turns, sizes
    return [table for part in parts for table in part.run(request)]
