"""An epilogue's operands, in each kernel that finishes a sum."""

import numpy as np
import pytest
import torch

import rooftile as rt
from rooftile import ops

random = np.random.default_rng(0)


def whole(*shape):
    return random.integers(-3, 4, shape).astype(np.float32)


@rt.function
def scaled_and_added(v, scale, residual):
    return max(v * scale + residual, 0)


@pytest.mark.parametrize(
    ("device", "rows", "terms", "packs"),
    [("cpu", 37, 20, False), ("cpu", 37, 600, False), ("cpu", 3, 20, True), ("sim", 9, 8, False)],
)
def test_a_products_epilogue_gets_an_element_of_each_operand(device, rows, terms, packs):
    a, b, bias = whole(2, rows, terms), whole(terms, 21), whole(21)
    scale, residual = whole(rows, 1), whole(2, rows, 21)
    with rt.settings(device=device):
        right = ops.pack(b) if packs else b
        c = ops.matmul(a, right, bias=bias, epilogue=scaled_and_added, operands=(scale, residual))
    np.testing.assert_array_equal(c, np.maximum((a @ b + bias) * scale + residual, 0))


@pytest.mark.parametrize(
    ("taps", "groups", "last"), [(3, 2, True), (3, 1, False), (1, 1, True), (3, 8, False)]
)
def test_a_convolutions_epilogue_gets_an_element_of_each_operand(taps, groups, last):
    x, weight = whole(2, 8, 7, 6), whole(8, 8 // groups, taps, taps)
    x = np.ascontiguousarray(x.transpose(0, 2, 3, 1)).transpose(0, 3, 1, 2) if last else x
    sums = torch.conv2d(torch.tensor(x), torch.tensor(weight), groups=groups).numpy()
    scale, residual = whole(8, 1, 1), whole(sums.shape[2], 1)  # the second's pixels are uneven
    y = ops.conv(x, weight, groups=groups, epilogue=scaled_and_added, operands=(scale, residual))
    np.testing.assert_array_equal(y, np.maximum(sums * scale + residual, 0))


def test_operands_reach_the_kernels_of_matrix_instructions():
    x, weight = whole(1, 16, 6, 6), whole(16, 16, 3, 3)
    a, residual = whole(32, 64), whole(32, 32)
    q = ops.quantize(whole(32, 64), "int8")
    options = {"epilogue": lambda v, other: v + other}
    with rt.settings(device="sim:h100"):
        y = ops.conv(x.astype("f2"), weight.astype("f2"), operands=(x[..., :4, :4],), **options)
        c = ops.matmul(a.astype("f2"), q.T, operands=(residual,), **options)
    sums = torch.conv2d(torch.tensor(x), torch.tensor(weight)).numpy()
    np.testing.assert_array_equal(y, sums + x[..., :4, :4])
    np.testing.assert_allclose(c, a @ ops.dequantize(q).T + residual, atol=0.2)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"operands": (whole(4, 4),)}, "there is none"),
        ({"epilogue": max, "operands": whole(4, 4)}, "must be a tuple of arrays"),
        ({"epilogue": max, "operands": (whole(3),)}, r"operands\[0\] does not broadcast"),
    ],
)
def test_bad_operands_are_refused(options, message):
    with pytest.raises(rt.LaunchError, match=message):
        ops.matmul(whole(4, 4), whole(4, 4), **options)


def test_an_operand_may_not_be_the_result():
    c = whole(4, 4)
    with pytest.raises(rt.LaunchError, match=r"out overlaps operands\[0\]"):
        ops.matmul(whole(4, 4), whole(4, 4), epilogue=max, operands=(c,), out=c)
