"""Packed and quantised weights. `python -m tests.ops.weight_products` tries many more cases."""

import dataclasses

import ml_dtypes
import numpy as np
import pytest
import torch

import rooftile as rt
from rooftile import ops
from tests.devices import DEVICES
from tests.ops.matmul_cases import assert_product, random
from tests.ops.streaming import BF16, untuned  # noqa: F401
from tests.ops.weight_products import Case, check, on_device, stands_for

ON_A_CPU = [
    Case("f32", 1, 100, 70, extra="bias"),
    Case("bf16", 200, 300, 150, extra="bias"),
    Case("f64", 3, 40, 17, dtype="f64", extra="left"),
    Case("f16", 2, 33, 5, extra="turned batches"),
    Case("int4", 9, 40, 17, block=1000, dtype="bf16", extra="epilogue batches bias"),
    Case("int4", 7, 100, 48, activations="int8", block=16),
    Case("int8", 40, 96, 17, packed=False, activations="int8", block=96, extra="strided"),
    Case("int8", 2, 33, 5, activations="int8", block=2),
    Case("fp8", 2, 64, 48),
    Case("fp8", 1, 45, 5, packed=False),
]
ANYWHERE = [
    Case("int4", 1, 1056, 17, packed=False),
    Case("int8", 5, 112, 70, packed=False, activations="int8", extra="bias"),
    Case("int4", 1, 256, 5, activations="int8", block=128, extra="left"),
]
CASES = [("cpu", case) for case in ON_A_CPU] + [(d, case) for d in DEVICES for case in ANYWHERE]
CASES += [("cpu:64", ON_A_CPU[4]), ("cpu:64", ANYWHERE[0]), ("cpu:16", ANYWHERE[1])]


@pytest.mark.parametrize(("device", "case"), CASES, ids=str)
def test_a_product_is_within_the_rounding_of_its_sum(device, case):
    with on_device(device) as name:
        check(case, name)


def test_one_packed_weight_serves_any_number_of_rows_and_is_a_copy():
    w, x = random((64, 40), "f4"), random((13, 64), "f4", seed=1)
    packed, exact = ops.pack(w), w.copy()
    w[...] = np.nan
    assert (packed.shape, packed.T.shape) == ((64, 40), (40, 64))
    for rows in (13, 0, 1, 5, 6, 7, 1):
        assert_product(ops.matmul(x[:rows], packed), x[:rows], exact)
    assert_product(ops.matmul(torch.from_numpy(x[0]), packed).numpy(), x[0], exact)


@pytest.mark.parametrize(("rows", "packed"), [(1, True), (5, True), (1, False)])
def test_a_long_sum_does_not_drift(rows, packed):
    count = 2**20
    q = ops.quantize(np.ones((1, count), np.float32), "int8").T
    result = ops.matmul(np.full((rows, count), 0.1, np.float32), ops.pack(q) if packed else q)
    exact = count * float(np.float32(0.1)) * 127 * float(q.scales[0, 0])
    np.testing.assert_allclose(result, exact, rtol=5e-6)


@pytest.mark.parametrize(
    ("device", "scheme", "packed"),
    [("cpu", "int8", True), ("cpu", "int4", True), ("cpu", "int4", False), ("sim", "int8", False)],
)
def test_int8_activations_meet_weights_of_any_size(device, scheme, packed):
    w, x = random((5, 64), "f4"), random((3, 64), "f4", seed=1)
    w[::2] *= 3e37
    x[:2] *= 1e-30
    x[2, 40] = np.nan
    q = ops.quantize(rt.asarray(w, device), scheme)
    got = ops.matmul(rt.asarray(x, device), ops.pack(q.T) if packed else q.T, activations="int8")
    left = ops.dequantize(ops.quantize(x[:2], "int8")).astype("f8")
    right = ops.dequantize(q).numpy().astype("f8").T
    assert (abs(got.numpy()[:2] - left @ right) <= 1e-6 * (abs(left) @ abs(right))).all()
    assert np.isnan(got.numpy()[2]).all()


@pytest.mark.parametrize("packed", [False, True])
def test_the_least_level_is_multiplied_exactly(packed):
    values = np.full((3, 64), -128, np.int8)
    q = ops.Quantized(values, np.ones((3, 2), np.float32), 64, "int8", 32).T
    x = np.full((1, 64), -127, np.float32)
    result = ops.matmul(x, ops.pack(q) if packed else q, activations="int8")
    assert (result == 64 * 127 * 128).all()


@pytest.mark.parametrize("activations", [None, "int8"])
def test_nan_reaches_only_its_own_row_or_column(activations):
    w, x = random((20, 40), "f4"), random((4, 40), "f4")
    w[3, 39], x[1, 0], x[2] = np.nan, np.nan, 0
    result = ops.matmul(x, ops.pack(ops.quantize(w, "int4").T), activations=activations)
    assert (np.isnan(result) == np.isnan(x @ w.T)).all() and np.nansum(abs(result[2])) == 0


@pytest.mark.parametrize("device", DEVICES[:2])
def test_conv_takes_a_packed_weight_for_either_layout(device):
    x, w = random((1, 7, 6, 5), "f4").transpose(0, 3, 1, 2), random((8, 5, 3, 3), BF16)
    packed = ops.pack(rt.asarray(w, device))
    expected = torch.conv2d(*(torch.from_numpy(array.astype("f8")) for array in (x, w)))
    last = rt.asarray(x.transpose(0, 2, 3, 1), device).transpose(0, 3, 1, 2)
    for image in (last, rt.asarray(x.copy(), device)):
        np.testing.assert_allclose(ops.conv(image, packed).numpy(), expected, atol=1e-5)


@rt.kernel
def copy_out(w, out: rt.Tensor):
    out[rt.position()] = w[rt.position()]


def test_a_kernel_reads_a_packed_weights_elements():
    q = ops.quantize(rt.asarray(random((19, 45), "f4")), "int4")
    packed, out = ops.pack(q.T), np.empty((19, 46), np.float32)
    copy_out.over((19, 45))(packed.T, out)
    assert (out[:, :45] == stands_for(q).astype("f4")).all()
    with pytest.raises(IndexError, match="index 45 is out of range"):
        copy_out.over(out.shape)(packed.T, out)


@pytest.mark.parametrize("scheme", ["int8", "int4"])
def test_python_reads_elements_too_but_has_no_rows_to_loop_over(scheme):
    q = ops.quantize(rt.asarray(random((19, 45), "f4")), scheme)
    packed = ops.pack(q.T)
    assert [packed[j, -1] for j in range(45)] == stands_for(q)[-1].astype("f4").tolist()
    for weight in (q, packed):
        with pytest.raises(TypeError, match="not iterable"):
            list(weight)


@pytest.mark.parametrize("scheme", ["int8", "int4"])
def test_a_search_lessens_each_blocks_error_or_leaves_it(scheme):
    x = random((40, 64), "f4")
    x[0], x[1], x[2], x[3, 5] = 0, x[1] * 1e-42, np.sign(x[2]) * np.finfo("f4").max, np.nan
    blocks = x.astype("f8").reshape(-1, 32)
    weights = 1 / 8 + (blocks / np.maximum(abs(blocks).max(1, keepdims=True), 1e-50)) ** 2
    found = [stands_for(ops.quantize(rt.asarray(x), scheme, search=way)) for way in (False, True)]
    usual, searched = ((weights * (y.reshape(-1, 32) - blocks) ** 2).sum(1) for y in found)
    assert np.isnan(searched).nonzero()[0].tolist() == [6]
    assert not (searched > usual * 1.0001).any() and searched[8:].sum() < 0.85 * usual[8:].sum()


@pytest.mark.parametrize(
    ("target", "instruction"),
    [("cpu:avx512vnni", "vpdpbusd"), ("cpu:neon", "sdot"), ("cuda:sm_80", "IDP.4A")],
)
def test_int8_activations_use_the_dot_product_instructions(target, instruction):
    x, q = np.ones((1, 128), np.float32), ops.quantize(np.ones((8, 128), np.float32), "int4")
    assert instruction in ops.matmul.compile(x, q.T, activations="int8", target=target)[-1].assembly


def test_bad_input_is_named():
    x = np.ones((4, 64), np.float32)
    packed, q = ops.pack(x.T), ops.quantize(x, "int8")
    on_sim = ops.pack(rt.asarray(x.T, "sim"))

    def simulated():
        with rt.settings(device="sim"):
            ops.matmul(x, packed)

    for call, message in [
        (lambda: ops.matmul(x.T, packed), r"last axis of a.*b has shape \(64, 4\)"),
        (lambda: ops.matmul(rt.asarray(x, "sim"), packed), "a is on sim and b is on cpu"),
        (lambda: ops.matmul(x, on_sim), "a is on cpu and b is on sim"),
        (simulated, "packed for the CPU, not for sim"),
        (lambda: ops.matmul(x.astype("f8"), packed), "a is f64 and b is f32"),
        (lambda: ops.matmul(x.astype("i1"), q.T), "multiply floats"),
        (lambda: ops.matmul(packed.T, packed), "multiplies a plain array"),
        (lambda: ops.matmul(x, packed, activations="int8"), "needs weights from ops.quantize"),
        (lambda: ops.matmul(x, q.T, activations="int4"), 'must be "int8" or None'),
        (lambda: ops.conv(x, packed), "packed for matmul"),
        (lambda: ops.pack(packed), "packed already"),
        (lambda: ops.pack(x[0, 0, ...]), "no axes"),
        (lambda: ops.pack(x.astype(ml_dtypes.float8_e5m2)), "weight is f8e5m2"),
        (lambda: ops.pack(ops.quantize(x[0], "int8")), "2 axes"),
        (lambda: ops.pack(dataclasses.replace(q, length=99)), "should have values"),
        (lambda: ops.quantize(x, "fp8", search=True), "True for int8 and int4"),
    ]:
        with pytest.raises(rt.LaunchError, match=message):
            call()
