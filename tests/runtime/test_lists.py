"""A call that a launch list serves does what the same call does with no list."""

import random
from contextlib import nullcontext

import numpy as np
import pytest
import torch

import rooftile as rt
from rooftile import ops
from rooftile.runtime import torch_access
from rooftile.runtime.observe import counters, observe

SHIFT = 1


@rt.struct
class Term:
    x: rt.Tensor
    scale: rt.f32


@rt.kernel
def update(term: Term, out, n, flip=False):
    i, j = rt.position()
    out[i, j] += (-1 if flip else 1) * term.scale * term.x[i, j] + SHIFT + n


def launch(x, out, number):
    update.over(out.shape)(Term(x, number), out, x.shape[0], flip=number > 2)


def steps(x, out, number):
    launch(x, out, number)
    return ops.sum(out[1:], axis=0)


CALLS = {
    "launch": launch,
    "op": lambda x, out, number: ops.layer_norm(x, eps=number),
    "op with out": lambda x, out, number: ops.cumsum(x, -1, out=out),
    "matmul": lambda x, out, number: ops.matmul(x, out.T),
    "graph": rt.graph(steps),
}
CHOICES = {
    "rows": [0, 1, 2, 3, 5, 8, 9],
    "columns": [1, 4, 6, 7],
    "layout": ["dense", "dense", "padded", "transposed"],
    "dtype": [np.float32, np.float32, np.float32, np.float64],
    "kind": [np.asarray, torch.from_numpy, rt.asarray],
    "out": ["apart", "apart", "before", "same", "shifted", "read-only", "broadcast", "short"],
    "number": [0.5, 2.0, 3.0, 3, np.float32(4), -1.0, float("nan")],
    "grad": [False, False, True],
    "mode": [nullcontext, torch.no_grad, torch.inference_mode],
    "shift": [1, 2],
    "settings": [{}, {}, {"threads": 1}, {"device": "sim"}],
}


def outcome(call, state):
    """All that a caller can see of a call."""
    shape = rows, columns = state["rows"], state["columns"]
    memory = np.arange(600, dtype=state["dtype"]) % 7
    steps = {"dense": (columns, 1), "padded": (11, 1), "transposed": (1, rows)}[state["layout"]]

    def array(start, steps=steps, shape=shape):
        strides = [step * memory.itemsize for step in steps]
        return np.lib.stride_tricks.as_strided(memory[start:], shape, strides)

    x, where = array(200), state["out"]
    out = array({"before": 0, "same": 200, "shifted": 201}.get(where, 400))
    out = array(400, (0, 1)) if where == "broadcast" else out[1:] if where == "short" else out
    if where == "read-only" and state["kind"] is not torch.from_numpy:
        out.flags.writeable = False
    x, out = state["kind"](x), state["kind"](out)
    if state["grad"] and isinstance(x, torch.Tensor):
        x.requires_grad_()
    try:
        with state["mode"](), rt.settings(tune_effort="off", **state["settings"]):
            result = call(x, out, state["number"])
    except rt.Error as error:
        return type(error), str(error).splitlines()[0], getattr(out, "_version", 0) > 0
    values = None if result is None else np.asarray(result)
    shown = values is not None and (values.shape, values.dtype, values.tobytes())
    return type(result), result is out, shown, memory.tobytes(), getattr(out, "_version", 0) > 0


@pytest.mark.parametrize("name", CALLS)
def test_a_hit_does_what_a_call_with_no_list_does(name, monkeypatch):
    chance, hits = random.Random(name), 0
    state = {key: choices[0] for key, choices in CHOICES.items()}
    for _ in range(250):
        key = chance.choice([*CHOICES, "rows", "out"])
        state[key] = chance.choice(CHOICES[key])
        if name in ("launch", "graph") and state["out"] == "shifted":
            continue  # a race
        monkeypatch.setitem(globals(), "SHIFT", state["shift"])
        before = counters["recorded"]
        got = outcome(CALLS[name], state)
        hits += counters["recorded"] == before and len(got) > 3
        with observe(lambda launch, run: run()):
            assert got == outcome(CALLS[name], state), state
    assert hits > 20


def test_decoding_records_seldom():
    keys, before = np.ones((2, 1000, 16), np.float32), counters["recorded"]
    with rt.settings(tune_effort="off"):
        for n in range(1, 1001):
            assert np.allclose(ops.attention(keys[:, :1], keys[:, :n], keys[:, :n]), 1)
    assert counters["recorded"] - before <= 20


def test_the_lists_of_a_kernel_are_bounded(monkeypatch):
    @rt.kernel
    def put(out, value):
        out[0] = value

    monkeypatch.setattr(put._lists, "_most_lists", 4)
    out = np.zeros(20, np.float32)
    for n in [*range(1, 9)] * 3:
        with rt.settings(threads=n):
            put.over(1)(out, n)
        assert out[0] == n and len(put._lists) <= 4


def test_each_shape_and_each_key_of_a_tuned_function_is_recorded_once():
    @rt.autotune(configs=[{"block": 8}], key=lambda x, name: name)
    def blocks(x, name, block):
        return len(x) // block, name

    whole, before = np.ones(300), counters["recorded"]
    calls = [(whole[:n], "a") for n in range(300)] + [(whole, f"k{n}") for n in range(100)]
    with rt.settings(tune_effort="off"):
        for x, name in calls + random.Random(0).sample(calls, len(calls)):
            assert blocks(x, name) == (len(x) // 8, name)
    assert counters["recorded"] - before == len(calls)


def test_a_full_table_finds_the_list_that_has_just_displaced_another(monkeypatch):
    @rt.kernel
    def count(out, values):
        out[0] = len(values)

    monkeypatch.setattr(count._lists, "_most_lists", 3)
    out, chance = np.zeros(1, np.float32), random.Random(0)
    for _ in range(60):
        n, threads = chance.randrange(3), chance.randrange(1, 4)
        with rt.settings(threads=threads):
            count.over(1)(out, (1.0,) * n)
            before, out[0] = counters["recorded"], -1
            count.over(1)(out, (1.0,) * n)
        assert out[0] == n and counters["recorded"] == before


@pytest.mark.skipif(
    not hasattr(torch.Tensor, "__dlpack_c_exchange_api__"), reason="this torch is read in Python"
)
def test_torchs_tensors_are_read_and_made_natively():
    x = torch.ones(3, 4)
    with rt.settings(tune_effort="off"):
        ops.gelu(x), ops.gelu(x)
        with torch.inference_mode():
            assert ops.gelu(x).is_inference()
        result = ops.gelu(x)
    assert torch_access.found[id(torch)] is not None
    assert not result.is_inference() and result.resize_(100).shape == (100,)


@pytest.mark.parametrize(
    ("spoil", "text"),
    [
        (lambda x: x.untyped_storage().resize_(4) and x, "freed or is too short"),
        (torch._neg_view, "lazily negated"),
        (lambda x: x.to("meta"), "meta"),
        (lambda x: torch._efficientzerotensor(x.shape), "no memory"),
    ],
)
def test_a_tensor_whose_memory_is_not_its_values_is_refused_on_a_warm_call(spoil, text):
    with rt.settings(tune_effort="off"):
        ops.gelu(torch.ones(8)), ops.gelu(torch.ones(8))
        with pytest.raises(rt.LaunchError, match=text):
            ops.gelu(spoil(torch.ones(8)))
