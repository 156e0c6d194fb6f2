import ml_dtypes
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import rooftile as rt
from rooftile import ops
from rooftile.runtime.observe import counters
from tests.devices import DEVICES
from tests.ops.matmul_cases import assert_product, random


@pytest.fixture(autouse=True)
def first_plan():
    with rt.settings(tune_effort="off"):
        yield


def on(device, *arrays):
    return [rt.asarray(x, device=device) for x in arrays]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("left", "right"),
    [
        ((37, 50), (50, 41)),
        ((50,), (50, 41)),
        ((37, 50), (50,)),
        ((50,), (50,)),
        ((3, 1, 9, 7), (2, 7, 10)),
        ((4, 9, 7), (7, 10)),
        ((7,), (3, 7, 10)),
        ((3, 9, 7), (7,)),
        ((2, 0), (0, 3)),
        ((0, 4), (4, 3)),
        ((0, 2, 4), (4, 3)),
    ],
)
def test_shapes_follow_numpy(device, left, right):
    a, b = random(left, "f4"), random(right, "f4", seed=1)
    assert_product(ops.matmul(*on(device, a, b)).numpy(), a, b)


@st.composite
def strided(draw, shape):
    steps = [draw(st.sampled_from([1, 1, 1, 2, -1])) for _ in shape]
    base = random([n * abs(step) for n, step in zip(shape, steps, strict=True)], "f4")
    base = np.asfortranarray(base) if draw(st.booleans()) else base
    return base[tuple(slice(None, None, step) for step in steps)]


@settings(max_examples=25)
@given(st.data(), *[st.sampled_from([1, 3, 13, 70])] * 3, st.sampled_from([(), (), (2,)]))
def test_any_strides_give_numpys_product(data, m, n, k, batch):
    a, b = data.draw(strided((*batch, m, k))), data.draw(strided((k, n)))
    out = data.draw(strided((*batch, m, n)))
    assert ops.matmul(a, b, out=out) is out
    assert_product(out, a, b)


def test_broadcast_and_misaligned_operands_are_read_in_place():
    a = np.broadcast_to(random((1, 40), "f4"), (33, 40))
    b = np.zeros((40, 35), [("pad", "u1"), ("value", "f4")])["value"]
    b[...] = random((40, 35), "f4")
    assert_product(ops.matmul(a, b), a, b)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", ["f8", "f2", ml_dtypes.bfloat16, "i1"])
@pytest.mark.parametrize(("m", "turned"), [(45, False), (45, True), (1, False)])
def test_each_type_sums_in_a_wide_one(device, dtype, m, turned):
    a, b = random((m, 301), dtype), random((301, 38), dtype, seed=1)
    if dtype == "f8" and rt.f64 not in rt.device(device).properties.dtypes:
        pytest.skip("the device has no f64")
    x, y = (v.T for v in on(device, a.T, b.T)) if turned else on(device, a, b)
    result = ops.matmul(x, y).numpy()
    assert result.dtype == (np.int32 if dtype == "i1" else a.dtype)
    assert_product(result, a, b)


def test_a_narrow_sum_is_rounded_once():
    ones = np.ones((8, 5000), np.float16)
    assert (ops.matmul(ones, ones.T) == 5000).all()
    assert (ops.matmul(ones * 100, ones.T, out_dtype=rt.f32) == 500_000).all()


def test_f32_keeps_every_bit():
    a = np.full((64, 64), 1 + 2**-12, np.float32)
    assert (ops.matmul(a, np.eye(64, dtype=np.float32)) == a).all()


@rt.function
def leaky(v):
    if v < 0:
        return v / 4
    return min(v, 3)


@rt.function
def halved_until_small(v):
    while abs(v) > 1:
        v /= 2
    return v


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("epilogue", [leaky, halved_until_small])
@pytest.mark.parametrize(("m", "n", "k"), [(19, 21, 9), (21, 2, 9), (8, 8, 2100)])
def test_bias_and_epilogue_are_applied_once_to_the_whole_sum(device, epilogue, m, n, k):
    a, b, bias = (random(s, "i1").astype("f4") // 32 for s in [(m, k), (k, n), (n,)])
    x, y, z = on(device, a, b, bias)
    expected = np.vectorize(epilogue, otypes=["f4"])(a @ b + bias)
    assert (ops.matmul(x, y, bias=z, epilogue=epilogue).numpy() == expected).all()


@pytest.mark.parametrize("device", [name for name in DEVICES if not name.startswith("sim")])
def test_seventy_thousand_batches(device):
    a, b = random((70_000, 2, 3), "f4"), random((70_000, 3, 5), "f4", seed=1)
    assert_product(ops.matmul(*on(device, a, b)).numpy(), a, b)


def test_the_result_is_the_kind_of_array_that_came_in():
    a = torch.arange(12.0).reshape(3, 4)
    assert torch.equal(ops.matmul(a, a.T), a @ a.T)
    assert ops.matmul(np.ones(3), np.ones(3)) == 3.0


def test_a_winner_serves_its_whole_bucket(empty_store):
    with rt.settings(tune_effort="minimal"):
        for k in (256, 255, 250, 129):
            a, b = random((40, k), "f4"), random((k, 50), "f4")
            assert_product(ops.matmul(a, b), a, b)
            if k == 256:
                measured = counters["measured"]
    assert counters["measured"] == measured


A, B = np.ones((4, 4), np.float32), np.ones((4, 6), np.float32)


@pytest.mark.parametrize(
    ("a", "b", "options", "message"),
    [
        (B, B, {}, r"last axis of a.*\(4, 6\)"),
        (np.ones((2, 4, 4)), np.ones((3, 4, 4)), {}, "batch axes"),
        (np.ones((), "f4"), B, {}, "a has no axes"),
        (A.astype("i4"), B, {}, "a is i32"),
        (A, B.astype("f8"), {}, "b is f64"),
        (A, B.tolist(), {}, "'b'.*list"),
        (A, A, {"out": A}, "out overlaps a"),
        (A, B, {"out": np.broadcast_to(np.float32(0), (4, 6))}, "out is read-only"),
        (A, B, {"out": np.ones((4, 5), "f4")}, r"out is f32 of shape \(4, 5\)"),
        (A, B, {"bias": A}, "bias does not broadcast"),
        (A, B, {"out_dtype": "c8"}, "out_dtype"),
        (A, B, {"epilogue": "gelu"}, "epilogue"),
    ],
)
def test_bad_input_is_named_and_nothing_is_written(a, b, options, message):
    with pytest.raises(rt.LaunchError, match=message):
        ops.matmul(a, b, **options)
    assert (A == 1).all() and (B == 1).all()


@pytest.mark.parametrize(
    ("left", "right"), [((7, 5), (5, 6)), ((9, 5), (5,)), ((5,), (5,)), ((3, 4, 5), (5, 2))]
)
def test_a_repeated_call_reads_its_own_operands(left, right):
    for seed, flip in ((0, 1), (1, 1), (2, -1), (3, -1)):
        a, b = random(left, "f4", seed=seed)[::flip], random(right, "f4", seed=seed + 9)
        assert_product(np.asarray(ops.matmul(a, b)), a, b)
