"""A quick sample of `tests.ops.extremes`, and the cases that it cannot express."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.nn import functional

import rooftile as rt
from rooftile import ops
from rooftile.ops import _cumsum, _reductions, _rows
from tests.devices import DEVICES
from tests.ops import extremes
from tests.ops.streaming import (
    BF16,
    gpu_with_planes_of,
    noise,
    offered_configs,
    pin,
    untuned,  # noqa: F401
)

pytestmark = pytest.mark.skipif(not extremes.HAS_ORACLE, reason="long double is no wider than f64")

F32, F64 = np.dtype(np.float32), np.dtype(np.float64)
CALLS = {
    _reductions: [(name, {}) for name in ("sum", "var", "prod")],
    _cumsum: [("cumsum", {})],
    _rows: [("layer_norm", {"eps": 1e-5}), ("rms_norm", {"eps": 0})],
}


def a_config(module, device, across):
    fitting = [config for config in offered_configs(module, device) if config.across == across]
    return max(fitting, key=lambda config: config["n"])


@pytest.mark.parametrize("module", CALLS, ids=lambda module: module.__name__)
@pytest.mark.parametrize(("device", "across"), [("cpu", False), ("cpu", True), ("sim", False)])
def test_ops_keep_their_bounds_over_the_whole_range(module, device, across):
    config = a_config(module, device, across)
    if device == "sim":  # two planes show what eight would
        config.update(m=1, n=256, planes=2)
    extremes.check_config(module, device, config, F32, 2 if device == "sim" else 9, CALLS[module])


@pytest.mark.parametrize(("device", "dtype"), [("cpu", F64), (DEVICES[-1], BF16)], ids=str)
def test_other_types_keep_their_bounds_too(device, dtype):
    host = extremes.lines(device, dtype, 100, 5)
    for name in ("mean", "prod", "cumsum"):
        extremes.check(name, device, host)
    extremes.check("layer_norm", device, host, eps=1e-70)


def test_gelu_and_quantisation_keep_their_bounds():
    extremes.check_gelu("cpu", F32)
    extremes.check_quantize("cpu", F32, "int8", 99)
    extremes.check_quantize("cpu", F64, "fp8", 99)
    with pytest.raises(rt.KernelError, match="too large for an f32 scale"):
        ops.quantize(np.full(3, 1e300), "fp8")


def test_a_running_sum_never_falls_across_groups_of_chunks(monkeypatch):
    pin(monkeypatch, _cumsum, {"m": 1, "n": 8, "planes": 1, "steps": 1})
    rng = np.random.default_rng(0)
    host = (rng.random((2, 140_000)) ** 9 * (rng.random(140_000) < 0.3)).astype(F32)
    host[1, :6:2], host[1, -9::4] = 3e38, -3e38  # it leaves the range, and comes back
    extremes.check("cumsum", "cpu", host)


def test_a_product_counts_its_exponent_past_32_bits():
    assert ops.prod(np.broadcast_to(1e-300, 3_000_000)) == 0
    there_and_back = np.broadcast_to([[2.0**1000], [2.0**-1000]], (2, 2_200_000))
    assert ops.prod(there_and_back) == 1


def test_a_long_row_is_summed_as_well_as_a_short_one():
    host = np.broadcast_to(np.float32(0.3), (1 << 21, 8)).copy()
    assert abs(ops.rms_norm(host.T, eps=0) - 1).max() < 16 * 2.0**-23


def test_the_gradient_of_a_norm_of_huge_values():
    from rooftile.ops._rows.gradients import norm_gradient

    host, grad = noise((2, 64)) * np.float32(1e25), noise((2, 64), seed=1)
    x = torch.tensor(host, dtype=torch.float64, requires_grad=True)
    functional.layer_norm(x, (64,)).backward(torch.tensor(grad, dtype=torch.float64))
    (got,) = norm_gradient(host, grad, None, 1e-5, True, False)
    np.testing.assert_allclose(got, x.grad, atol=1e-30)


@pytest.fixture
def bare_gpu():
    """It has neither 64-bit types nor plane operations."""
    device = gpu_with_planes_of.__wrapped__(32)
    narrow = frozenset(dtype for dtype in device.properties.dtypes if dtype.bits < 64)
    device._target.properties = replace(device.properties, dtypes=narrow, features=frozenset())
    return device


def test_rows_scans_and_draws_need_neither(bare_gpu):
    host = extremes.lines("sim", F32, 300, 1)[-12:]
    for name in ("softmax", "cumsum", "prod"):
        extremes.check(name, "sim", host, lambda host: rt.asarray(host.copy(), bare_gpu))
    draws = ops.uniform((3, 50), seed=2**40, device=bare_gpu).numpy()
    np.testing.assert_array_equal(draws, ops.uniform((3, 50), seed=2**40).numpy())


@pytest.mark.parametrize(
    ("name", "values", "fits"),
    [
        ("sum", np.int32([2**31 - 1] * 1500 + [1 - 2**31] * 1499), True),
        ("sum", np.int32([2**30] * 2048), False),
        ("sum", np.int32([-(2**31), -1]), False),
        ("sum", np.uint32([2**31, 2**31 - 1]), True),
        ("sum", np.uint32([2**31, 2**31]), False),
        ("prod", np.int32([2] * 30 + [-2]), True),
        ("prod", np.int32([9] * 1500 + [0]), True),
        ("prod", np.int32([2] * 31), False),
        ("cumsum", np.int32([-(2**31)] + [2**21] * 2047), True),
        ("cumsum", np.int32([2**30, 2**30, -5]), False),
    ],
)
def test_an_int_total_of_32_bits_is_right_or_a_fault(bare_gpu, name, values, fits):
    x = rt.asarray(values, bare_gpu)
    if fits:
        np.testing.assert_array_equal(getattr(ops, name)(x, 0).numpy(), getattr(np, name)(values))
    else:
        with pytest.raises(rt.KernelError, match=f"{name}: the result needs 64 bits"):
            getattr(ops, name)(x, 0).numpy()
