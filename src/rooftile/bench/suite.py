"""What a suite is asked for, what it gives, and the conditions that it runs under."""

from __future__ import annotations

import importlib
import importlib.metadata
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from types import ModuleType
from typing import Any, NamedTuple

from rooftile.errors import Error
from rooftile.runtime import registry
from rooftile.runtime.settings import settings

_KEEP_FREED_MEMORY = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**40)}


@dataclass(frozen=True)
class Request:
    only: str = ""
    more: bool = False
    progress: Callable[[str], None] = lambda doing: None

    def wants(self, name: str) -> bool:
        return self.only.lower() in name.lower()


class Column(NamedTuple):
    heading: str
    form: str  # a format string over a row's keys


SPREAD = Column("spread", "{least:.2f}-{greatest:.2f}")  # of a ratio, over the rounds


@dataclass(frozen=True)
class ResultTable:
    name: str  # its key in JSON
    title: str
    columns: tuple[Column, ...]
    rows: list[dict[str, Any]]


def fair_environment() -> dict[str, str]:
    """The environment that a benchmark's process must start with.

    Page faults on fresh outputs swamp large ops, so glibc keeps what is freed. OpenBLAS picks its
    own kernel, and Rooftile tunes at its default effort.
    """
    dropped = ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE", "ROOFTILE_TUNE_EFFORT", "ROOFTILE_DEVICE")
    kept = {name: value for name, value in os.environ.items() if name not in dropped}
    return kept | _KEEP_FREED_MEMORY


def find_peer(name: str) -> ModuleType | None:
    try:
        return importlib.import_module(name)
    except ImportError:
        return None


@contextmanager
def fair_conditions() -> Iterator[dict[str, Any]]:
    """Give the peers Rooftile's thread count, and Rooftile an empty store. Gives the facts."""
    if (threadpoolctl := find_peer("threadpoolctl")) is None:
        raise Error("benchmarks need their peers: pip install 'rooftile[bench]'")
    properties = registry.device("cpu").properties
    if torch := find_peer("torch"):
        torch.set_num_threads(properties.cores)
    with (
        threadpoolctl.threadpool_limits(properties.cores),
        tempfile.TemporaryDirectory() as store,
        settings(cache_dir=store),
    ):
        blas = [
            f"{pool['internal_api']} {pool['version']}, kernel {pool.get('architecture', '?')}"
            for pool in threadpoolctl.threadpool_info()
            if pool["user_api"] == "blas"
        ]
        yield {
            "cpu": properties.model,
            "threads": properties.cores,
            "blas": "; ".join(blas) or "unknown",
            "numpy": importlib.metadata.version("numpy"),
            "torch": str(torch.__version__) if torch else "not installed",
        }


def run_suite(name: str, request: Request) -> tuple[dict[str, Any], list[ResultTable]]:
    with fair_conditions() as machine:
        tables = importlib.import_module(f"rooftile.bench.{name}").run(request)
    if not (tables := [table for table in tables if table.rows]):
        raise Error(f"no case of the suite {name} has {request.only!r} in its name")
    return machine, tables


def run_python(code: str, *args: str, env: Mapping[str, str] = {}) -> Any:
    """What `code` prints last, as JSON, in a process of its own."""
    command = [sys.executable, "-c", code, *args]
    # With malloc as users have it: memory that it kept would hide what is allocated next.
    usual = {name: value for name, value in os.environ.items() if name not in _KEEP_FREED_MEMORY}
    done = subprocess.run(command, capture_output=True, text=True, env={**usual, **env})
    if done.returncode:
        raise Error(f"a benchmark's process failed:\n{done.stderr.strip()}")
    return json.loads(done.stdout.splitlines()[-1])


def in_new_process(function: Callable[..., Any], *args: Any, store: str, **env: str) -> Any:
    """`function(*args)` where nothing is compiled or tuned yet, but for what `store` holds."""
    code = (
        f"import json, sys; from {function.__module__} import {function.__name__} as function; "
        "print(json.dumps(function(*json.loads(sys.argv[1]))))"
    )
    return run_python(code, json.dumps(args), env={"ROOFTILE_CACHE_DIR": store, **env})


def peak_growth(action: Callable[[], object]) -> int | None:
    """How many bytes the process's peak memory rises by during `action`. None off Linux."""

    def resident(field: str) -> int:
        with open("/proc/self/status", encoding="utf-8") as status:
            return next(int(line.split()[1]) * 1024 for line in status if line.startswith(field))

    if sys.platform != "linux":
        return None
    with suppress(OSError), open("/proc/self/clear_refs", "w", encoding="utf-8") as peak:
        peak.write("5")  # forgets earlier peaks; without it the figure can only be too high
    before = resident("VmRSS")
    action()
    return resident("VmHWM") - before
