"""The host's time for a warm call. The first cases need only a driver, which may do nothing."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import rooftile as rt
from rooftile import ops
from rooftile.bench.gpu import measuring, with_rooftile
from rooftile.bench.gpu.measuring import Call, Cases, Row

LAUNCH_TARGET, OP_TARGET = 2, 4  # µs, with a driver that does nothing
GRAPH_LAUNCHES = 100
_FEW, _COUNT = 8, 1024


def _timed(calls: Mapping[str, Call]) -> Row:
    timings = measuring.compare(calls, measuring.host_seconds)
    return {f"{name}_us": timings.seconds(name) * 1e6 for name in calls} | measuring.ratios(timings)


def _beside_the_cpu(make: Callable[..., Call], *shapes: Any, target: int | None = None) -> Row:
    """The same call on the CPU shows how fast the host is: its kernels take next to no time."""
    devices = {"rooftile": measuring.DEVICE, "cpu": "cpu"}
    calls = {n: make(*(rt.zeros(s, device=on) for s in shapes)) for n, on in devices.items()}
    return _timed(calls) | ({"target_us": target} if target else {})


def _launch(kernel: Any) -> Row:
    def make(x: Any, y: Any, out: Any) -> Call:
        return lambda: kernel.over(_FEW)(x, y, out)

    return _beside_the_cpu(make, _FEW, _FEW, _FEW, target=LAUNCH_TARGET)


def _op(op: Any, operands: int) -> Row:
    return _beside_the_cpu(partial(partial, op), *[(_FEW, _FEW)] * operands, target=OP_TARGET)


def _graph() -> Row:
    def steps(x: Any, y: Any) -> None:
        for _ in range(GRAPH_LAUNCHES):
            with_rooftile.add.over(_FEW)(x, y, x)

    return _beside_the_cpu(partial(partial, rt.graph(steps)), _FEW, _FEW)


def _launch_on_tensors() -> Row:
    x, y, out = (measuring.normal(_COUNT, dtype="float32") for _ in range(3))
    calls: dict[str, Call] = {"rooftile": lambda: with_rooftile.add.over(_COUNT)(x, y, out)}
    if triton := measuring.triton_kernels():
        calls["triton"] = lambda: triton.add[(1,)](x, y, out, _COUNT, BLOCK=_COUNT)
    for name, call in calls.items():
        measuring.check(name, call, out, x + y)
    return _timed(calls)


def _op_on_tensors() -> Row:
    x = measuring.normal(32, 32, dtype="float32")
    measuring.require_close("rooftile", ops.softmax(x), x.double().softmax(-1), 16)
    return _timed({"rooftile": partial(ops.softmax, x), "torch": partial(x.softmax, -1)})


def cases() -> Cases:
    return {
        "host: launch, three arrays": partial(_launch, with_rooftile.add),
        "host: launch, checked=False": partial(_launch, with_rooftile.add_unchecked),
        "host: softmax": partial(_op, ops.softmax, 1),
        "host: matmul": partial(_op, ops.matmul, 2),
        f"host: graph of {GRAPH_LAUNCHES} launches": _graph,
        "tensors: launch": _launch_on_tensors,
        "tensors: softmax": _op_on_tensors,
    }
