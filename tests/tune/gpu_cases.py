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
from rooftile.tune.check import compare, on_device, regions
from rooftile.tune.check.coverage import variety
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


@pytest.fixture
def all_on_device(monkeypatch):
    monkeypatch.setattr(regions, "_LEAST_DEVICE_BYTES", 64)


@pytest.fixture
def moved(device, monkeypatch):
    """The bytes of each copy between the host and the device."""
    sizes, kind = [], type(rt.device(device))
    read, write = kind._read, kind._write
    monkeypatch.setattr(kind, "_read", lambda on, x: sizes.append(x.nbytes) or read(on, x))
    monkeypatch.setattr(kind, "_write", lambda on, x, y: sizes.append(x.nbytes) or write(on, x, y))
    return sizes


@rt.kernel
def scaled(x, out, factor, missed):
    i, j = rt.position()
    if i * x.shape[1] + j != missed:
        out[i, j] = factor * x[i, j]


@rt.kernel
def bumped(x, missed):
    i, j = rt.position()
    if i * x.shape[1] + j != missed:
        x[i, j] += 1


def test_tuning_on_large_arrays_moves_only_samples_to_the_host(device, moved, empty_store):
    @rt.autotune(configs=[{"factor": 2.0}, {"factor": 2.000001}], writes=["out"])
    def double(x, out, *, factor):
        scaled.over(x.shape)(x, out, factor, -1)

    host = np.random.default_rng(0).standard_normal((1024, 1024), np.float32)
    x, out = rt.asarray(host, device), rt.empty(host.shape, device=device)
    moved.clear()
    record = double.explain(x, out)
    assert "wrong" not in [each.fate for each in record.candidates] and len(record.candidates) == 2
    assert max(moved) <= 32 << 10 and sum(moved) < host.nbytes / 16


def test_the_device_finds_every_kind_of_wrong_answer(device, all_on_device, empty_store):
    configs = [(2.0, -1), (2.000001, -1), (2.01, -1), (2.0, 77)]

    @rt.autotune(configs=[{"how": each} for each in configs])
    def both(x, out, *, how):
        scaled.over(x.shape)(x, out, *how)
        made = rt.empty(x.shape, x.dtype, x.device)
        scaled.over(x.shape)(x, made, 1.0, -1)
        return made

    @rt.autotune(configs=[{"missed": -1}, {"missed": 77}])
    def update(x, *, missed):
        bumped.over(x.shape)(x, missed)

    host = np.random.default_rng(0).standard_normal((12, 20), np.float32)
    x, out, large = (rt.asarray(each, device) for each in (host, 2 * host.T, host + 1e6))
    with rt.settings(tune_effort="full"):
        fates = [each.fate == "wrong" for each in both.explain(x, out.T).candidates]
        assert sorted(fates) == [False, False, True, True]
        assert [each.fate for each in update.explain(large).candidates] == ["winner", "wrong"]
    assert (large.numpy() == host + np.float32(1e6)).all()


MORE_TYPES = [rt.bool_, rt.f8e4m3, rt.f32, rt.i64, rt.f64] * bool(os.environ.get("ALL_KERNELS"))


@pytest.mark.parametrize("dtype", [rt.i8, rt.bf16, np.complex64, *MORE_TYPES], ids=str)
def test_what_the_device_says_of_arrays_is_what_the_host_says(device, all_on_device, dtype):
    random, dtype = np.random.default_rng(0), np.dtype(dtype)
    if (
        dtype.itemsize == 8
        and dtype.kind != "c"
        and rt.f64 not in rt.device(device).properties.dtypes
    ):
        pytest.skip("it has no 64-bit types")
    inexact = compare.is_inexact(dtype)
    for part in (np.s_[:, :], np.s_[::-1, 1::2]):
        whole = random.integers(-50, 50, (12, 24)).astype(dtype)
        whole[3, 1], whole[4, 1] = (np.nan, np.inf) if inexact else (0x55, 0)
        want, array = whole[part], rt.asarray(whole, device)
        view = array[part]._operand
        kept, total = regions.copy_of(view), regions.checksum(view)
        assert regions.are_equal(view, kept) and regions.surely_passes(view, kept, None)

        array[part][5, 7] = np.logical_not(want[5, 7]) if dtype.kind == "b" else want[5, 7] + 9
        assert not (regions.are_equal(view, kept) or regions.surely_passes(view, kept, None))
        assert regions.checksum(view) != total
        assert regions.surely_passes(view, kept, (0, 20)) == inexact

        on_device.spoil(view, kept)
        spoiled = array[part].numpy()
        assert not compare.identical(spoiled, want).any()
        assert compare.identical(spoiled, compare.poison_for(want)).all()
        regions.write(view, kept)
        assert array.numpy().tobytes() == whole.tobytes()

    sparse = np.arange(288).reshape(12, 24) % 9 == 0
    for values in (whole, np.zeros_like(whole), np.ones_like(whole), sparse.astype(dtype)):
        assert variety(rt.asarray(values, device)._operand) == variety(values)
