"""What a kernel costs apart from its run time: launching, compiling and memory."""

from __future__ import annotations

import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from types import ModuleType
from typing import Any

import numpy as np

import rooftile as rt
from rooftile.bench.kernels import with_rooftile
from rooftile.bench.suite import Request, in_new_process, peak_growth, run_python
from rooftile.bench.timing import Contender, compare, settle

FIRST_CALL_SIZE = 4 << 20
SHORT_STEPS = 10
MANY_LAUNCHES = 1_000_000
REPEATS = 3

_BATCH = 1000
# The module is run from its path, so that Numba's time holds no import of Rooftile.
_TIME_FIRST_GELU = """
import runpy, sys, time
start = time.perf_counter()
import numpy as np
x = np.ones(int(sys.argv[2]), np.float32)
runpy.run_path(sys.argv[1])["gelu"](x, np.empty_like(x))
print(time.perf_counter() - start)
"""


def _launch_tiny(module: ModuleType, count: int) -> None:
    saxpy, x, y = module.saxpy, np.zeros(16, np.float32), np.zeros(16, np.float32)
    for _ in range(count):
        saxpy(2.5, x, y)


def _warm_launch(modules: dict[str, ModuleType]) -> dict[str, Any]:
    batches = {name: Contender(partial(_launch_tiny, m, _BATCH)) for name, m in modules.items()}
    timings = compare(batches)
    return {"unit": "µs", **{name: timings.seconds(name) / _BATCH * 1e6 for name in modules}}


def _with_empty_stores(action: Callable[[str], float]) -> float:
    """The median of what `action` gives for a few new stores."""
    found = []
    for _ in range(REPEATS):
        settle()
        with tempfile.TemporaryDirectory() as store:
            found.append(action(store))
    return statistics.median(found)


def _first_call(modules: dict[str, ModuleType]) -> dict[str, Any]:
    def seconds(module: ModuleType, store: str) -> Any:
        args = str(module.__file__), str(FIRST_CALL_SIZE)
        return run_python(_TIME_FIRST_GELU, *args, env={"ROOFTILE_CACHE_DIR": store})

    times = {name: _with_empty_stores(partial(seconds, m)) for name, m in modules.items()}
    return {"unit": "s", **times}


@rt.kernel
def _chain(x: rt.Tensor, out: rt.Tensor, steps: rt.Const[int]) -> None:
    """Each step has a checked load, a math function and a branch."""
    i = rt.position()
    value = x[i]
    for step in rt.unroll(range(steps)):
        value = value * x[i + step] + rt.exp(-value)
        if value > step:
            value *= 0.5
    out[i] = value


def compile_ratio(steps: int) -> float:
    x, out = np.ones(10 * steps + 16, np.float32), np.zeros(16, np.float32)

    def seconds(length: int) -> float:
        start = time.perf_counter()
        _chain.over(len(out))(x, out, length)
        return time.perf_counter() - start

    seconds(1)  # loads LLVM
    short = seconds(steps)
    return seconds(10 * steps) / short


def _longer_kernel() -> dict[str, Any]:
    ratio = _with_empty_stores(lambda at: in_new_process(compile_ratio, SHORT_STEPS, store=at))
    return {"unit": "×", "rooftile": ratio}


def launch_growth(count: int) -> int | None:
    _launch_tiny(with_rooftile, _BATCH)
    return peak_growth(lambda: _launch_tiny(with_rooftile, count))


def _memory() -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as store:
        growth = in_new_process(launch_growth, MANY_LAUNCHES, store=store)
    return {} if growth is None else {"unit": "kB", "rooftile": growth / 1e3}


def measure(request: Request, with_numba: ModuleType) -> Iterator[dict[str, Any]]:
    modules = {"rooftile": with_rooftile, "numba": with_numba}
    measures: dict[str, Callable[[], dict[str, Any]]] = {
        "warm launch of a tiny kernel": partial(_warm_launch, modules),
        "first call of GELU, empty store, with imports": partial(_first_call, modules),
        "compile time of a kernel 10× as long": _longer_kernel,
        f"memory growth over {MANY_LAUNCHES:,} launches": _memory,
    }
    for name, action in measures.items():
        if request.wants(name):
            request.progress(name)
            yield {"measure": name, **action()}
