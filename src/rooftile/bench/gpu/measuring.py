"""How the GPU's cases are checked and timed."""

from __future__ import annotations

import importlib
import time
from collections.abc import Callable, Mapping
from functools import cache
from typing import Any

from rooftile.bench.suite import find_peer
from rooftile.bench.timing import ROUNDS, Timings
from rooftile.errors import Error
from rooftile.runtime import registry

DEVICE = "cuda:0"
STREAM_BYTES = 1 << 30  # of each array
LAUNCHES = 500  # in a row: too few to fill the driver's queue, which would make the host wait
BATCH = 20  # calls between two events, so that the host runs ahead of the device

Call = Callable[[], Any]
Row = dict[str, Any]
Cases = dict[str, Callable[[], Row]]


@cache
def torch_for_cuda() -> Any:
    torch = find_peer("torch")
    if torch is None or not torch.cuda.is_available():
        raise Error("this case needs a build of torch for CUDA: pip install torch triton")
    torch.manual_seed(0)
    return torch


def triton_kernels() -> Any:
    return find_peer("triton") and importlib.import_module("rooftile.bench.gpu.with_triton")


def normal(*shape: int, dtype: str = "bfloat16") -> Any:
    torch = torch_for_cuda()
    return torch.randn(shape, device=DEVICE, dtype=getattr(torch, dtype))


def device_seconds(call: Call) -> float:
    def batch() -> None:
        for _ in range(BATCH):
            call()

    return registry.device(DEVICE)._time(batch) / BATCH


def host_seconds(call: Call) -> float:
    registry.device(DEVICE).synchronize()
    call()  # a wait gives spare memory back to the driver
    start = time.perf_counter()
    for _ in range(LAUNCHES):
        call()
    return (time.perf_counter() - start) / LAUNCHES


def compare(calls: Mapping[str, Call], measure: Callable[[Call], float]) -> Timings:
    """Another goes first in each round, since a GPU slows down as it warms up."""
    names = list(calls)
    found: dict[str, list[float]] = {name: [] for name in names}
    for turn in range(ROUNDS):
        for name in names[turn % len(names) :] + names[: turn % len(names)]:
            found[name].append(min(measure(calls[name]) for _ in range(2)))
    return Timings(found)


def ratios(timings: Timings) -> Row:
    peers = (name for name in timings.rounds if name != "rooftile")
    return {f"over_{peer}": timings.speedup("rooftile", over=peer) for peer in peers}


def rates(calls: Mapping[str, Call], operations: float) -> Row:
    timings = compare(calls, device_seconds)
    found = {f"{name}_tflops": operations / timings.seconds(name) / 1e12 for name in calls}
    return found | ratios(timings)


def bandwidths(calls: Mapping[str, Call], moved: Mapping[str, int]) -> Row:
    rounds = compare(calls, device_seconds).rounds
    per_byte = Timings({name: [s / moved[name] for s in rounds[name]] for name in calls})
    return {f"{name}_gbs": 1e-9 / per_byte.seconds(name) for name in calls} | ratios(per_byte)


def require_close(name: str, got: Any, exact: Any, roundings: float = 4) -> None:
    """Refuse to time a wrong answer: one that is off by more than a few roundings, anywhere."""
    registry.device(DEVICE).synchronize()
    bound = roundings * torch_for_cuda().finfo(got.dtype).eps * (exact.abs() + exact.abs().mean())
    if not (error := (got - exact).abs()).le(bound).all():
        raise Error(
            f"{name}'s result of shape {tuple(got.shape)} is wrong at "
            f"{int((~error.le(bound)).sum()):,} elements, by up to {float(error.max()):.3g}"
        )


def check(name: str, call: Call, out: Any, exact: Any) -> None:
    out.fill_(float("nan"))
    call()
    require_close(name, out, exact)
