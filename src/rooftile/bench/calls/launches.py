"""A tiny launch with each kind of argument, beside the same loop in parallel Numba."""

from __future__ import annotations

import importlib
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

import rooftile as rt
from rooftile.bench.calls.batches import Call, compare_batches, speed_row
from rooftile.bench.suite import SPREAD, Column, Request, ResultTable
from rooftile.errors import Error

BATCH = 1000
LENGTH = 16

_COLUMNS = (
    Column("arguments", "{arguments}"),
    Column("Rooftile", "{rooftile_us:.2f}"),
    Column("Numba", "{peer_us:.2f}"),
    Column("ratio", "{ratio:.2f}"),
    SPREAD,
)


@rt.kernel
def _axpy(a: float, x: rt.Tensor, y: rt.Tensor) -> None:
    i = rt.position()
    y[i] += a * x[i]


@rt.kernel
def _typed_axpy(a: rt.f32, x: rt.Tensor, y: rt.Tensor, step: rt.i32) -> None:  # type: ignore[valid-type]
    i = rt.position()
    y[i] += a * x[i * step]


@rt.kernel
def _axpy_in_cube(a: float, x: rt.Tensor, y: rt.Tensor) -> None:
    i = rt.unit_pos()
    y[i] += a * x[i]


@rt.struct
class _AxpyTerm:
    a: float
    x: rt.Tensor


@rt.kernel
def _add_term(term: _AxpyTerm, y: rt.Tensor) -> None:
    i = rt.position()
    y[i] += term.a * term.x[i]


def _our_calls(x: Any, y: Any) -> dict[str, Call]:
    """Each adds 2.5 x to the memory of y."""
    import torch

    tensor_x, tensor_y = torch.from_numpy(x), torch.from_numpy(y)
    array_x, array_y = rt.asarray(x), rt.asarray(y)
    term, n = _AxpyTerm(2.5, x), len(x)
    return {
        "NumPy arrays": lambda: _axpy.over(n)(2.5, x, y),
        "torch tensors": lambda: _axpy.over(n)(2.5, tensor_x, tensor_y),
        "rt.Arrays": lambda: _axpy.over(n)(2.5, array_x, array_y),
        "annotated scalars": lambda: _typed_axpy.over(n)(2.5, x, y, 1),
        "a struct": lambda: _add_term.over(n)(term, y),
        "NumPy arrays, in a cube": lambda: _axpy_in_cube[1, n](2.5, x, y),
    }


def _numba_call(saxpy: Callable[[float, Any, Any], None], x: Any, y: Any) -> Call:
    return lambda: saxpy(2.5, x, y)


def _rows(request: Request) -> Iterator[dict[str, Any]]:
    x, y = np.ones(LENGTH, np.float32), np.zeros(LENGTH, np.float32)
    for kind, call in _our_calls(x, y).items():
        if request.wants(name := f"tiny launch with {kind}"):
            numba = importlib.import_module("rooftile.bench.kernels.with_numba")
            numba.start(rt.device("cpu").properties.cores)
            request.progress(name)
            calls = {"rooftile": call, "numba": _numba_call(numba.saxpy, x, y)}
            for who, each in calls.items():
                y[:] = 1
                each()
                if (y != 3.5).any():
                    raise Error(f"{name}: {who} is wrong")
            yield {"arguments": kind} | speed_row(
                compare_batches(calls, BATCH), "rooftile", "numba"
            )


def run(request: Request) -> list[ResultTable]:
    title = "A tiny launch: microseconds, and Rooftile's speed over parallel Numba's"
    return [ResultTable("launches", title, _COLUMNS, list(_rows(request)))]
