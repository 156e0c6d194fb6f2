"""Each op is tuned as its arrays' device's own. A module that imports these gives `device`.

Compiling every op for a GPU takes minutes, so most tests replace the candidates by writes from the
host. ALL_KERNELS=1 also tunes every op's real candidates.
"""

import json
import os
from functools import partial

import numpy as np
import pytest

import rooftile as rt
from rooftile.runtime.lists.table import LaunchLists
from rooftile.runtime.settings import current
from rooftile.runtime.store import upkeep as store_upkeep
from rooftile.tune.check import regions
from rooftile.tune.keys.arguments import leaves, operand_of
from rooftile.tune.keys.configs import name_configs
from rooftile.tune.search.choice import Chooser
from tests.tune.op_calls import op_calls

OPS = list(op_calls(np.asarray, 8))


def call_of(op, device, rows):
    return op_calls(partial(rt.asarray, device=device), rows)[op]


def records():
    return [(e.device, json.loads(e.value)["record"]) for e in store_upkeep.entries(["tuning"])]


@pytest.fixture
def played_candidates(monkeypatch, empty_store):
    """Each op gets one that fills its outputs, and one that misses the last element."""
    begin = Chooser.__init__

    def fill(definition, config, *values):
        values = current.recorder.launch_arguments(values) if current.recorder else values
        named = zip(definition.parameters.arguments, values, strict=True)
        outputs = [value for parameter, value in named if parameter.name in definition.writes]
        for _, leaf, _ in leaves(outputs, ""):
            if hasattr(leaf, "strides"):
                operand = operand_of(leaf, "out")
                filled = regions.read(operand).copy()
                filled.flat[: filled.size - config["missed"]] = 3
                regions.write(operand, filled)

    def begin_with_them(chooser, definition, *rest, **options):
        configs = name_configs([[{"missed": 0}, {"missed": 1}]], repr)
        monkeypatch.setattr(definition, "configs", lambda values: configs)
        monkeypatch.setattr(definition, "invoke", partial(fill, definition))
        begin(chooser, definition, *rest, **options)

    monkeypatch.setattr(Chooser, "__init__", begin_with_them)
    monkeypatch.setattr(LaunchLists, "_add", lambda *_: None)
    with rt.settings(tune_effort="full"):
        yield


@pytest.mark.parametrize("op", OPS)
def test_the_device_sizes_clock_and_checks_are_the_arrays_own(
    op, device, played_candidates, monkeypatch
):
    gpu = rt.device(device)
    monkeypatch.setattr(type(gpu), "_time", lambda self, run: run() or 0.125)
    call_of(op, device, 32)()
    first = len(records())
    call_of(op, device, 64)()
    assert len(records()) == 2 * first > 0
    for identity, record in records():
        assert (identity, record["device"], record["best"]) == (gpu._identity, device, 0.125)
        assert [each["fate"] for each in record["candidates"]] == ["winner", "wrong"]


@pytest.mark.parametrize("op", OPS if os.environ.get("ALL_KERNELS") else ["gelu"])
def test_the_real_candidates_agree_with_each_other_and_with_the_cpu(op, device, empty_store):
    with rt.settings(tune_effort="off"):
        expected = call_of(op, "cpu", 32)()
    with rt.settings(tune_effort="full" if op == "gelu" else "minimal"):
        found = call_of(op, device, 32)()
    for got, want in zip(*(x if op == "topk" else [x] for x in (found, expected)), strict=True):
        np.testing.assert_allclose(got.numpy(), want.numpy(), rtol=1e-4, atol=1e-4)
    assert {identity for identity, _ in records()} == {rt.device(device)._identity}
    assert not {"wrong", "failed"} & {c["fate"] for _, r in records() for c in r["candidates"]}
