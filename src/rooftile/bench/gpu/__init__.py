"""An NVIDIA GPU: matmul beside cuBLAS and Triton, streams beside a copy, and a launch's cost."""

from __future__ import annotations

import importlib
import time
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

from rooftile import ops
from rooftile.bench.gpu import with_rooftile
from rooftile.bench.suite import Column, Request, ResultTable, find_peer
from rooftile.bench.timing import ROUNDS, Timings
from rooftile.errors import Error
from rooftile.runtime import registry

DEVICE = "cuda:0"
MATMUL_SIZES = (4096, 8192)
STREAM_BYTES = 1 << 30  # of each array
LAUNCHES = 500  # in a row: too few to fill the driver's queue, which would make the host wait
_BATCH = 20  # calls between two events, so that the host runs ahead of the device
_ROW = 4096

Call = Callable[[], object]
Row = dict[str, Any]


def _device_seconds(call: Call) -> float:
    def batch() -> None:
        for _ in range(_BATCH):
            call()

    return registry.device(DEVICE)._time(batch) / _BATCH


def _host_seconds(call: Call) -> float:
    registry.device(DEVICE).synchronize()
    start = time.perf_counter()
    for _ in range(LAUNCHES):
        call()
    return (time.perf_counter() - start) / LAUNCHES


def _compare(calls: Mapping[str, Call], measure: Callable[[Call], float]) -> Timings:
    """Another goes first in each round, since a GPU slows down as it warms up."""
    names = list(calls)
    found: dict[str, list[float]] = {name: [] for name in names}
    for turn in range(ROUNDS):
        for name in names[turn % len(names) :] + names[: turn % len(names)]:
            found[name].append(min(measure(calls[name]) for _ in range(2)))
    return Timings(found)


def _ratios(timings: Timings) -> Row:
    peers = (name for name in timings.rounds if name != "rooftile")
    return {f"over_{peer}": timings.speedup("rooftile", over=peer) for peer in peers}


def _ratio_column(peer: str, label: str) -> Column:
    key = f"over_{peer}"
    return Column(f"× {label}", f"{{{key}[0]:.2f}} ({{{key}[1]:.2f}}-{{{key}[2]:.2f}})")


def _check(name: str, call: Call, out: Any, exact: Any) -> None:
    """Refuse to time a wrong answer: one that is off by more than a few roundings, anywhere."""
    out.fill_(float("nan"))
    call()
    registry.device(DEVICE).synchronize()
    eps = importlib.import_module("torch").finfo(out.dtype).eps
    bound = 4 * eps * (exact.abs() + exact.abs().mean())
    if not ((out - exact).abs() <= bound).all():
        raise Error(f"{name}'s result of shape {tuple(out.shape)} is wrong")


def _matmul(torch: Any, triton: Any, size: int) -> Row:
    a, b, out = (torch.randn(size, size, device=DEVICE).bfloat16() for _ in range(3))
    exact = a.double() @ b.double()
    calls: dict[str, Call] = {
        "rooftile": partial(ops.matmul, a, b, out=out),
        "cublas": partial(torch.matmul, a, b, out=out),
    }
    start = time.perf_counter()
    calls["rooftile"]()
    row: Row = {"first_call_seconds": time.perf_counter() - start}
    if triton:
        configs = triton.matmuls(a, b, out)
        row["triton_config"] = min(configs, key=lambda name: _device_seconds(configs[name]))
        calls["triton"] = configs[row["triton_config"]]
    for name, call in calls.items():
        _check(name, call, out, exact)
    timings = _compare(calls, _device_seconds)
    rates = {f"{name}_tflops": 2 * size**3 / timings.seconds(name) / 1e12 for name in calls}
    return row | rates | _ratios(timings)


def _streams(torch: Any) -> Iterator[tuple[str, Callable[[], Row]]]:
    def measure(kernel: Any, exact: Callable[..., Any], dtype: Any, shape: Any, skip: int) -> Row:
        count = STREAM_BYTES // dtype.itemsize
        whole = [torch.randn(count + skip, device=DEVICE, dtype=dtype) for _ in range(3)]
        x, y, out = (array[skip:].view(shape) for array in whole)
        calls: dict[str, Call] = {
            "rooftile": partial(kernel.over(tuple(x.shape)), x, y, out),
            "copy": partial(whole[2][:count].copy_, whole[0][:count]),
        }
        _check("rooftile", calls["rooftile"], out, exact(x.float(), y.float()))
        moved = {"rooftile": 3 * STREAM_BYTES, "copy": 2 * STREAM_BYTES}
        rounds = _compare(calls, _device_seconds).rounds
        per_byte = Timings({name: [s / moved[name] for s in rounds[name]] for name in calls})
        return {f"{name}_gbs": 1e-9 / per_byte.seconds(name) for name in calls} | _ratios(per_byte)

    add = partial(measure, with_rooftile.add, torch.add)
    swiglu = partial(measure, with_rooftile.swiglu, lambda x, y: x * x.sigmoid() * y)
    for dtype, label in ((torch.float32, "f32"), (torch.bfloat16, "bf16")):
        yield f"add, {label}", partial(add, dtype, (-1,), 0)
        yield f"add, {label} rows", partial(add, dtype, (-1, _ROW), 0)
        yield f"add, {label} misaligned", partial(add, dtype, (-1,), 1)
        yield f"swiglu, {label}", partial(swiglu, dtype, (-1,), 0)


def _launch(torch: Any, triton: Any) -> Row:
    x, y, out = (torch.randn(1024, device=DEVICE) for _ in range(3))
    calls: dict[str, Call] = {"rooftile": lambda: with_rooftile.add.over(1024)(x, y, out)}
    if triton:
        calls["triton"] = lambda: triton.add[(1,)](x, y, out, 1024, BLOCK=1024)
    for name, call in calls.items():
        _check(name, call, out, x + y)
    timings = _compare(calls, _host_seconds)
    return {f"{name}_us": timings.seconds(name) * 1e6 for name in calls} | _ratios(timings)


def _peers() -> tuple[Any, Any]:
    torch = find_peer("torch")
    if torch is None or not torch.cuda.is_available():
        raise Error("the GPU benchmarks need a build of torch for CUDA: pip install torch triton")
    torch.manual_seed(0)
    return torch, find_peer("triton") and importlib.import_module(f"{__name__}.with_triton")


def run(request: Request) -> list[ResultTable]:
    model = registry.device(DEVICE).properties.model
    torch, triton = _peers()

    def rows(cases: Mapping[str, Callable[[], Row]]) -> list[Row]:
        found = []
        for name in filter(request.wants, cases):
            request.progress(name)
            found.append({"case": name, "gpu": model, **cases[name]()})
        return found

    def columns(unit: str, digits: int, **peers: str) -> tuple[Column, ...]:
        names = {"rooftile": "Rooftile", **peers}
        return (
            Column("case", "{case}"),
            *(Column(label, f"{{{name}_{unit}:.{digits}f}}") for name, label in names.items()),
            *(_ratio_column(name, label) for name, label in peers.items()),
        )

    launches = {"warm launch, three tensors": partial(_launch, torch, triton)}
    streams = {f"element-wise {name}": case for name, case in _streams(torch)}
    matmuls = {f"matmul, bf16 {n}^3": partial(_matmul, torch, triton, n) for n in MATMUL_SIZES}
    matmul_columns = columns("tflops", 0, cublas="cuBLAS", triton="Triton")
    matmul_columns += (Column("first call", "{first_call_seconds:.1f} s"),)
    return [
        ResultTable("launch", "Host time in µs", columns("us", 1, triton="Triton"), rows(launches)),
        ResultTable("streams", f"GB/s on {model}", columns("gbs", 0, copy="copy"), rows(streams)),
        ResultTable("matmul", f"TFLOP/s on {model}", matmul_columns, rows(matmuls)),
    ]
