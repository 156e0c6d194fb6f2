import dataclasses

import ml_dtypes
import numpy as np
import pytest
import torch

import rooftile as rt
from rooftile import ops
from rooftile.ops._matmul import tuned
from tests.devices import DEVICES
from tests.ops.matmul_cases import assert_product, random

GREATEST = {"int8": 127, "int4": 7, "fp8": 448}


@pytest.fixture(autouse=True)
def first_plan():
    with rt.settings(tune_effort="off"):
        yield


def round_trip(x, scheme, block):
    result = np.empty(x.shape, np.float32)
    for start in range(0, x.shape[-1], block):
        part = x[..., start : start + block].astype(np.float32)
        scale = np.abs(part).max(-1, keepdims=True) / np.float32(GREATEST[scheme])
        ratio = part / scale
        levels = ratio.astype(ml_dtypes.float8_e4m3fn) if scheme == "fp8" else np.rint(ratio)
        result[..., start : start + block] = levels.astype(np.float32) * scale
    return result.astype(x.dtype)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("scheme", GREATEST)
@pytest.mark.parametrize(("shape", "block", "dtype"), [((5, 3, 77), 32, "f4"), ((9,), 6, "f2")])
def test_a_round_trip_rounds_each_block_to_its_own_scale(device, scheme, shape, block, dtype):
    x = random(shape, dtype)
    q = ops.quantize(rt.asarray(x, device=device), scheme, block)
    assert (q.shape, q.T.shape) == (shape, shape[::-1])
    assert (ops.dequantize(q).numpy() == round_trip(x, scheme, block)).all()
    assert (ops.dequantize(q.T).numpy() == round_trip(x, scheme, block).T).all()


@pytest.mark.parametrize("scheme", GREATEST)
def test_zeros_stay_zeros_and_nan_stays_in_its_block(scheme):
    x = np.array([[0, 0, 0, 0, 1, np.nan, 2, 3, 1, 1, 1, 1]], np.float32)
    back = ops.dequantize(ops.quantize(x, scheme, 4))[0]
    assert (back[:4] == 0).all() and np.isnan(back[4:8]).all() and np.allclose(back[8:], 1)


def test_int4_packs_the_even_value_in_the_low_half():
    q = ops.quantize(np.array([7, -7, -1], np.float32), "int4", 4)
    assert q.values.tolist() == [0x97, 0x0F] and q.scales.tolist() == [1]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("scheme", "block", "rows"), [("int8", 32, 1), ("int4", 32, 30), ("fp8", 16, 3), ("int4", 6, 2)]
)
def test_matmul_unpacks_weights_on_either_side_and_either_way_round(device, scheme, block, rows):
    w, x = random((70, 70), "f4"), random((rows, 70), "f4", seed=1)
    q, exact = (
        ops.quantize(rt.asarray(w, device=device), scheme, block),
        round_trip(w, scheme, block),
    )
    given = rt.asarray(x, device=device)
    assert_product(ops.matmul(given, q).numpy(), x, exact)
    assert_product(ops.matmul(given, q.T).numpy(), x, exact.T)
    assert_product(ops.matmul(q, given.T).numpy(), exact, x.T)


def test_no_vector_straddles_two_blocks_whatever_the_size_of_the_cache():
    w, x = random((256, 90), "f4"), random((20, 90), "f4", seed=1)
    q, result = ops.quantize(w, "int8", 16).T, np.empty((20, 256), "f4")
    properties = dataclasses.replace(rt.device("cpu").properties, cache_bytes=(40 << 10,), cores=1)
    problem = dataclasses.replace(tuned.problem_of(x, q, properties), batches=8)
    tuned.matmul(x, q, result, None, None, plan=tuned.plans_for(problem)[0])
    assert_product(result, x, round_trip(w, "int8", 16).T)


def test_quantised_weights_serve_every_batch_of_a_tensor():
    w, x = random((20, 24), "f4"), random((2, 5, 3, 20), "f4")[:, ::2]
    result = ops.matmul(torch.from_numpy(x), ops.quantize(torch.from_numpy(w), "int8"))
    assert_product(result.numpy(), x, round_trip(w, "int8", 32))


@rt.kernel
def pick(q, out: rt.Tensor, column: rt.Const[int]):
    i = rt.position()
    out[i] = q[column, i] if q.transposed else q[i, column]


@pytest.mark.parametrize("scheme", GREATEST)
def test_a_negative_index_counts_from_the_end_and_padding_is_out_of_range(scheme):
    x = np.float32([[1, 2, 3, 4, 7, 90, -50]])
    q, out = ops.quantize(x, scheme, 4), np.zeros(1, np.float32)
    want = round_trip(x, scheme, 4)
    assert [q[-1, j] for j in range(-7, 7)] == 2 * want[0].tolist()
    with rt.settings(device="sim"):
        for weights, column in [(q, -1), (q, -4), (q.T, -7)]:
            pick.over(1)(weights, out, column)
            assert out[0] == want[0, column]
        for column in (7, -8):
            with pytest.raises(IndexError, match=f"index {column} is out of range"):
                pick.over(1)(q, out, column)
    with pytest.raises(IndexError, match="takes 2 ints"):
        q[0]


def test_out_is_filled_in_place():
    x = random((4, 40), "f4")
    q, back = ops.quantize(np.zeros_like(x), "int8"), np.empty_like(x)
    assert ops.quantize(x, "int8", out=q) is q and ops.dequantize(q, out=back) is back
    assert (back == round_trip(x, "int8", 32)).all()


def test_bad_input_is_named():
    x = np.ones((4, 40), np.float32)
    q = ops.quantize(x, "int8")
    for call, message in [
        (lambda: ops.quantize(x, "int3"), r"quantize: unknown scheme.*\(4, 40\)"),
        (lambda: ops.quantize(x, "int4", 5), "even"),
        (lambda: ops.quantize(x, "int8", 0), "positive"),
        (lambda: ops.quantize(x, "int4", out=q), "same length, scheme"),
        (lambda: ops.dequantize(x), "what quantize gives"),
        (lambda: ops.dequantize(dataclasses.replace(q, length=99)), "should have values"),
        (lambda: ops.matmul(x, ops.quantize(x[0], "int8")), "2 axes"),
        (lambda: ops.matmul(x, q), "last axis of a"),
    ]:
        with pytest.raises(rt.LaunchError, match=message):
            call()
