"""What `store.sqlite` here holds. Calling `make()` on commit 19a0458 made it."""

import os
import sqlite3
import time
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from unittest import mock

import numpy as np

import rooftile as rt
from tests.tune.op_calls import data, halve, op_calls, variants

FOLDER = Path(__file__).parent
SECRET = "made-up-" + "secret"


@contextmanager
def on_the_samples_processor():
    """Fakes the identity, and the properties that the ops choose their configs by."""
    cpu = rt.device("cpu")
    fixed = {"cores": 2, "plane_dim": 8, "vector_bytes": 32, "vector_registers": 16}
    properties = replace(cpu.properties, cache_bytes=(1 << 15, 1 << 19, 1 << 25), **fixed)
    with mock.patch.multiple(type(cpu), _identity="Sample, 2 threads", properties=properties):
        yield


def gradient(name):
    import torch

    import rooftile.torch

    x = torch.from_numpy(data(256, 256)).requires_grad_()
    getattr(rooftile.torch, name)(x).backward(torch.from_numpy(data(256, 256)))


def library_calls():
    gradients = {f"{n} gradient": lambda n=n: gradient(n) for n in ("softmax", "layer_norm")}
    return op_calls(np.asarray, 256) | variants() | gradients


@dataclass(frozen=True)
class Options:
    tile: int
    owner: str


def own_functions(password=SECRET, helper=halve):
    """A user's tuned functions, each with its arguments. The config "quick" wins."""

    @rt.autotune(lambda token: [{"way": way} for way in ("slow", token, "quick")])
    def score(x, token, report, table, *, way):
        if way == token:
            raise ValueError(f"{token} and {password} are refused")
        time.sleep(0.003 * (way == "slow"))
        table[token][...] = helper(x)

    @rt.autotune([{"way": "slow"}, {"way": "quick"}], key=lambda options: (options.owner, 3))
    def total(x, options, scale=2.0, *, way):
        time.sleep(0.003 * (way == "slow"))
        return scale * x.sum()

    def report():
        return password

    return [
        (score, (data(64), SECRET, report, {SECRET: data(64)})),
        (total, (data(8, 8).T, Options(4, f"x, y={SECRET}"))),
    ]


def make():
    with rt.settings(cache_dir=FOLDER), on_the_samples_processor():
        for name, call in library_calls().items():
            with rt.settings(tune_effort="full" if name in ("matmul", "conv") else "balanced"):
                call()
        for function, arguments in own_functions():
            function(*arguments)
    with closing(sqlite3.connect(FOLDER / "store.sqlite", isolation_level=None)) as db:
        smallest = "SELECT min(length(value)) FROM entries WHERE kind = 'code'"
        db.execute(f"DELETE FROM entries WHERE kind = 'code' AND length(value) > ({smallest})")
        db.execute("VACUUM")
    os.chmod(FOLDER / "store.sqlite", 0o644)
