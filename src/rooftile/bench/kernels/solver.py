"""Conjugate gradients on a Poisson grid: plain kernels in a graph, beside one Numba function.

The arrays have a border of zeros. Numba's time is the better of its serial and parallel versions.
"""
# mypy: ignore-errors

from collections.abc import Iterator
from functools import partial

import numba
import numpy as np
from numba import float32, prange

import rooftile as rt
from rooftile.bench.suite import SPREAD, Column, Request
from rooftile.bench.timing import Contender, compare
from rooftile.errors import Error

SIDES = (32, 128, 512)
ITERATIONS = 50
COLUMNS = (
    Column("grid", "{side} × {side}"),
    Column("Rooftile", "{rooftile_us:.3g}"),
    Column("Numba", "{numba_us:.3g}, {numba}"),
    Column("over Numba", "{over_numba:.2f}"),
    SPREAD,
)


@rt.kernel
def _apply(p: rt.Tensor, q: rt.Tensor, curvature: rt.Tensor):
    i, j = rt.position()
    i, j = i + 1, j + 1
    v = 4 * p[i, j] - p[i - 1, j] - p[i + 1, j] - p[i, j - 1] - p[i, j + 1]
    q[i, j] = v
    curvature[0] += p[i, j] * v


@rt.kernel
def _descend(p, q, x, r, before, curvature, after):
    i, j = rt.position()
    i, j = i + 1, j + 1
    alpha = before[0] / curvature[0]
    x[i, j] += alpha * p[i, j]
    r[i, j] -= alpha * q[i, j]
    after[0] += r[i, j] * r[i, j]


@rt.kernel
def _turn(p: rt.Tensor, r: rt.Tensor, before: rt.Tensor, after: rt.Tensor):
    i, j = rt.position()
    i, j = i + 1, j + 1
    p[i, j] = r[i, j] + after[0] / before[0] * p[i, j]


@rt.kernel
def _shift(before: rt.Tensor, curvature: rt.Tensor, after: rt.Tensor):
    before[0], curvature[0], after[0] = after[0], 0, 0


@rt.graph
def _iterate(p, q, x, r, before, curvature, after):
    inner = p.shape[0] - 2, p.shape[1] - 2
    _apply.over(inner)(p, q, curvature)
    _descend.over(inner)(p, q, x, r, before, curvature, after)
    _turn.over(inner)(p, r, before, after)
    _shift.over(1)(before, curvature, after)


def with_rooftile(p, q, x, r, squares, iterations):
    before, curvature, after = (np.float32([start]) for start in (squares, 0, 0))
    for _ in range(iterations):
        _iterate(p, q, x, r, before, curvature, after)


def _loops(p, q, x, r, before, iterations):
    rows, columns = p.shape
    for _ in range(iterations):
        curvature = after = float32(0)
        for i in prange(1, rows - 1):
            for j in range(1, columns - 1):
                v = float32(4) * p[i, j] - p[i - 1, j] - p[i + 1, j] - p[i, j - 1] - p[i, j + 1]
                q[i, j] = v
                curvature += p[i, j] * v
        alpha = before / curvature
        for i in prange(1, rows - 1):
            for j in range(1, columns - 1):
                x[i, j] += alpha * p[i, j]
                r[i, j] -= alpha * q[i, j]
                after += r[i, j] * r[i, j]
        beta = after / before
        for i in prange(1, rows - 1):
            for j in range(1, columns - 1):
                p[i, j] = r[i, j] + beta * p[i, j]
        before = after


WITH_NUMBA = {"serial": numba.njit(_loops), "parallel": numba.njit(_loops, parallel=True)}


def solve(method, b, work):
    """The `x` for which the Laplacian is `-b`, after `ITERATIONS` steps from zero."""
    p, q, x, r = work
    p[...], x[...], r[...] = b, 0, b
    method(p, q, x, r, np.einsum("ij,ij", b, b), ITERATIONS)
    return x


def problem(side):
    """A right-hand side, and the four arrays that a solver works in."""
    b = np.pad(np.random.default_rng(0).standard_normal((side, side), np.float32), 1)
    return b, [np.zeros_like(b) for _ in range(4)]


def measure(request: Request) -> Iterator[dict[str, object]]:
    for side in SIDES if request.wants("conjugate gradients") else ():
        request.progress(f"conjugate gradients, {side} × {side}")
        methods = {"rooftile": with_rooftile, **WITH_NUMBA}
        runs = {name: partial(solve, method, *problem(side)) for name, method in methods.items()}
        ours, *theirs = (run() for run in runs.values())
        if not all(np.linalg.norm(ours - x) <= 1e-2 * np.linalg.norm(x) for x in theirs):
            raise Error("Rooftile and Numba disagree on conjugate gradients")
        timings = compare({name: Contender(run) for name, run in runs.items()})
        peer = min(WITH_NUMBA, key=timings.seconds)
        ratio = timings.speedup("rooftile", over=peer)
        yield {
            "side": side,
            "rooftile_us": 1e6 * timings.seconds("rooftile") / ITERATIONS,
            "numba_us": 1e6 * timings.seconds(peer) / ITERATIONS,
            "numba": peer,
            "over_numba": ratio.median,
            "least": ratio.least,
            "greatest": ratio.greatest,
        }
