"""Narrow weights and caches beside f32 activations."""

import numpy as np
import pytest
import torch

import rooftile as rt
from rooftile import ops
from tests.devices import DEVICES
from tests.ops.matmul_cases import assert_product, random
from tests.ops.streaming import BF16, untuned  # noqa: F401

CASES = [("cpu", BF16), ("sim:h100", np.dtype(np.float16))]  # whose matrix instructions take f16


def wide(x):
    return torch.from_numpy(x.astype(np.float64))


@pytest.mark.parametrize(("device", "narrow"), [*CASES, (DEVICES[-1], BF16)], ids=str)
def test_matmul_widens_either_operand_and_rounds_neither(device, narrow):
    x, w = random((37, 50), "f4"), random((50, 21), narrow, seed=1)
    for a, b in [(x, w), (x[:1], np.asfortranarray(w)), (w.T, x.T)]:
        result = ops.matmul(rt.asarray(a, device), rt.asarray(b, device)).numpy()
        assert result.dtype == np.float32
        assert_product(result, a, b)


@pytest.mark.parametrize(("device", "narrow"), CASES, ids=str)
@pytest.mark.parametrize(("last", "groups"), [(False, 1), (True, 1), (True, 6)])
def test_conv_widens_its_weights(device, narrow, last, groups):
    x, w = random((2, 9, 8, 6), "f4").transpose(0, 3, 1, 2), random((12, 6 // groups, 3, 2), narrow)
    x, bias = x if last else x.copy(), random(12, narrow)
    placed = rt.asarray(x.transpose(0, 2, 3, 1), device).transpose(0, 3, 1, 2) if last else x
    arrays = (rt.asarray(array, device) for array in (placed, w, bias))
    result = ops.conv(*arrays, padding=1, groups=groups).numpy()
    expected = torch.conv2d(wide(x), wide(w), wide(bias), padding=1, groups=groups)
    assert result.dtype == np.float32
    np.testing.assert_allclose(result, expected, atol=1e-5)


@pytest.mark.parametrize(("device", "narrow"), CASES, ids=str)
@pytest.mark.parametrize("queries", [1, 20])
def test_attention_widens_its_cache(device, narrow, queries):
    q = random((4, queries, 16), "f4")
    k, v = random((2, 2, 45, 16), narrow, seed=1)
    result = ops.attention(*(rt.asarray(x, device) for x in (q, k, v))).numpy()
    attend = torch.nn.functional.scaled_dot_product_attention
    assert result.dtype == np.float32
    np.testing.assert_allclose(result, attend(*map(wide, (q, k, v)), enable_gqa=True), atol=2e-6)


def test_torch_sees_the_wider_type_and_gets_gradients():
    import rooftile.torch

    a = torch.randn(3, 8, dtype=torch.bfloat16, requires_grad=True)
    b = torch.randn(8, 5, requires_grad=True)
    torch.library.opcheck(torch.ops.rooftile.matmul, (a, b), test_utils="test_faketensor")
    rooftile.torch.matmul(a, b).sum().backward()
    torch.testing.assert_close(b.grad, a.float().sum(0)[:, None].expand(8, 5))
    torch.testing.assert_close(a.grad, b.sum(1).expand(3, 8).bfloat16())


def test_other_mixtures_are_refused():
    x = np.ones((2, 2, 2), np.float32)
    for call in [
        lambda: ops.matmul(x.astype(BF16), x.astype("f2")),
        lambda: ops.matmul(x.astype("f8"), x),
        lambda: ops.matmul(x, x.astype("i1")),
        lambda: ops.conv(x.astype("f2"), x),
        lambda: ops.attention(x.astype("f2"), x, x),
    ]:
        with pytest.raises(rt.LaunchError, match="one type, or"):
            call()
