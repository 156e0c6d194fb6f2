"""The wait for a first answer, and what tuning costs afterwards."""

from __future__ import annotations

import json
import tempfile
from collections.abc import Iterator
from importlib.util import find_spec
from typing import Any

import numpy as np

from rooftile.bench.startup import first_configs, programs, tunings
from rooftile.bench.suite import Column, Request, ResultTable, in_new_process, run_python
from rooftile.bench.timing import best_of_burst, settle

MATMUL_SIZE = 1024
LONG_CALLS = {"matmul": 4096, "attention": 16384}
SERVING_SECONDS = 60
_NOMINAL_SECONDS = 0.013  # of NumPy's f32 1024³, on the machine that the targets are for
_RUN = (
    "import json, runpy, sys; "
    "print(json.dumps(runpy.run_path(sys.argv[1])[sys.argv[2]](*json.loads(sys.argv[3]))))"
)

_WAIT_COLUMNS = (
    Column("wait", "{case}"),
    Column("time", "{seconds:.2f} s"),
    Column("in NumPy's 1024^3", "{matmuls:.0f}"),
    Column("if that took 13 ms", "{nominal_seconds:.2f} s"),
    Column("traced", "{traced}"),
    Column("compiled", "{compiled}"),
    Column("", "{remark}"),
)
_LONG_COLUMNS = (
    Column("call", "{case}"),
    Column("first", "{first:.1f} s"),
    Column("warm", "{warm:.2f} s"),
    Column("ratio", "{ratio:.1f}"),
)
_RUN_COLUMNS = (
    Column("program", "{case}"),
    Column("ran", "{seconds:.1f} s"),
    Column("tuning", "{tuning_seconds:.1f} s"),
    Column("keys tuned", "{tuned}/{keys}"),
    Column("longest call", "{longest:.2f} s"),
    Column("at the winner's speed", "{is_fast}"),
)

Row = dict[str, Any]


def _has_examples(request: Request) -> bool:
    packages = (reader.partition(".")[0] for reader in programs.READERS)
    if not (found := programs.EXAMPLES.exists() and all(map(find_spec, packages))):
        request.progress("skipping the models, which need a checkout and its `examples` extra")
    return found


def _wait(request: Request, case: str, store: str, program: str, *arguments: Any) -> Row:
    request.progress(case)
    square = np.ones((1024, 1024), np.float32)
    unit = best_of_burst(lambda: square @ square, 0.2)
    settle()
    command = programs.__file__, program, json.dumps(arguments)
    row: Row = run_python(_RUN, *command, env={"ROOFTILE_CACHE_DIR": store})
    matmuls = row["seconds"] / unit
    return {"case": case, "matmuls": matmuls, "nominal_seconds": matmuls * _NOMINAL_SECONDS, **row}


def _waits(request: Request, has_examples: bool) -> Iterator[Row]:
    firsts: dict[str, tuple[Any, ...]] = {
        f"first {MATMUL_SIZE}^3 matmul": ("first_matmul", MATMUL_SIZE)
    }
    if has_examples:
        firsts["first token of GPT-2"] = ("first_token",)
        firsts["first image of ResNet-50"] = ("first_image",)
    for name in filter(request.wants, firsts):
        with tempfile.TemporaryDirectory() as store:
            for state in ("empty store", "second process"):
                yield _wait(request, f"{name}, {state}", store, *firsts[name])
    if has_examples and request.wants(name := "worst extra wait at a new prompt length"):
        with tempfile.TemporaryDirectory() as store:
            yield _wait(request, name, store, "new_lengths")


def _long_calls(request: Request) -> Iterator[Row]:
    for op, size in LONG_CALLS.items():
        if request.wants(name := f"long {op} of {size}"):
            request.progress(name)
            with tempfile.TemporaryDirectory() as store:
                row = in_new_process(tunings.long_call, op, size, store=store)
            yield {"case": name, "ratio": row["first"] / row["warm"], **row}


def _runs(request: Request, has_examples: bool) -> Iterator[Row]:
    for same_order, name in ((True, "one order of summation"), (False, "another order")):
        if request.wants(name := f"hot key that starts 2x too slow, {name}"):
            request.progress(name)
            with tempfile.TemporaryDirectory() as store:
                for case in (name, f"{name}, next process")[: 2 - same_order]:
                    yield {"case": case, **in_new_process(tunings.hot_key, same_order, store=store)}
    served = {
        f"serving ResNet-50 for {SERVING_SECONDS} s": ([], SERVING_SECONDS),
        f"serving ResNet-50 for {SERVING_SECONDS} s, with no bound": (["bound"], SERVING_SECONDS),
        "serving ResNet-50 until settled, with no budget": (["budget"], None),
        "serving ResNet-50 until settled, with no budget and no bound": (["budget", "bound"], None),
    }
    for name in filter(request.wants, served if has_examples and request.more else ()):
        request.progress(name)
        with tempfile.TemporaryDirectory() as store:
            yield {"case": name, **in_new_process(tunings.serving, *served[name], store=store)}


def run(request: Request) -> list[ResultTable]:
    has_examples = _has_examples(request)
    waits, long_calls = list(_waits(request, has_examples)), list(_long_calls(request))
    return [
        ResultTable("waits", "With imports, but not reading the weights", _WAIT_COLUMNS, waits),
        ResultTable("long_calls", "A first call at the effort balanced", _LONG_COLUMNS, long_calls),
        ResultTable("runs", "Tuning in slices", _RUN_COLUMNS, list(_runs(request, has_examples))),
        *(first_configs.tables(request) if request.more else ()),
    ]
