"""Products of quantised operands on matrix instructions, against NumPy on what they stand for."""

import numpy as np
import pytest

import rooftile as rt
from rooftile import ops
from rooftile.ops._matmul import scaled
from tests.ops.sass import built, count, loop_around, some_of
from tests.ops.streaming import BF16, noise, untuned  # noqa: F401
from tests.ops.test_attention_matrices import instructions
from tests.tile.primitives.cases import H100, having

everywhere = pytest.mark.parametrize("device", having("wgmma.f16"))


def quantised(device, shape, scheme, block, seed=0):
    """Random levels and scales, and in f64 the array that they stand for."""
    random, (rows, length) = np.random.default_rng(seed), shape
    scales = random.uniform(0.001, 0.1, (rows, -(-length // block))).astype("f4")
    if scheme == "fp8":
        levels = values = (random.standard_normal(shape) * 30).astype(rt.f8e4m3.dtype)
    elif scheme == "int8":
        levels = values = random.integers(-128, 128, shape).astype("i1")
    else:
        levels = random.integers(-8, 8, shape)
        values = (levels[:, ::2] & 15 | (levels[:, 1::2] & 15) << 4).astype("u1")
    parts = rt.asarray(values, device), rt.asarray(scales, device)
    exact = levels.astype("f8") * scales.repeat(block, 1)[:, :length]
    return ops.Quantized(*parts, length, scheme, block), exact


def assert_product(got, a, b, bias=0, bits=20):
    a, b = a.astype("f8"), b.astype("f8")
    assert (abs(got.numpy() - (a @ b + bias)) <= (abs(a) @ abs(b) + abs(bias)) * 2.0**-bits).all()


def kept_bits(device, scheme):
    """Hardware adds products of 8-bit floats with about 14 bits, and the simulator exactly."""
    return 11 if scheme == "fp8" and device != H100 else 20


@everywhere
@pytest.mark.parametrize(
    ("scheme", "block", "dtype", "k"),
    [("int8", 32, BF16, 144), ("int4", 64, np.float16, 160), ("fp8", 256, BF16, 784)],
)
def test_weights_are_never_rounded(device, scheme, block, dtype, k):
    (w, exact), x = quantised(device, (70, k), scheme, block), noise((19, k), dtype)
    bias, got = noise((70,)), rt.empty((19, 70), rt.f32, device)
    given = {"bias": rt.asarray(bias, device), "out": got, "out_dtype": rt.f32}
    assert "group_mma" in instructions(lambda: ops.matmul(rt.asarray(x, device), w.T, **given))
    assert_product(got, x, exact.T, bias)


@everywhere
@pytest.mark.parametrize(
    ("scheme", "blocks"), [("fp8", (128, 128)), ("fp8", (1000, 32)), ("int8", (64, 128))]
)
def test_both_operands_may_be_quantised(device, scheme, blocks):
    a, left = quantised(device, (67, 176), scheme, blocks[0])
    b, right = quantised(device, (21, 176), scheme, blocks[1], 1)
    got = rt.empty((67, 21), rt.f32, device)
    assert {"group_mma", "bulk_copy"} <= instructions(lambda: ops.matmul(a, b.T, out=got))
    assert_product(got, left, right.T, bits=kept_bits(device, scheme))


@pytest.mark.parametrize(("device", "block"), [("cpu", 128), (H100, 48)])
def test_without_such_instructions_one_is_unpacked_first(device, block):
    (a, left), (b, right) = (quantised(device, (n, 96), "fp8", block, n) for n in (9, 7))
    assert_product(ops.matmul(a, b.T), left, right.T)
    narrow = ops.Quantized(a.values, a.scales, 96, "fp8", block, rt.bf16)
    assert ops.matmul(narrow, b.T, bias=rt.zeros(7, rt.bf16, device)).dtype == BF16


@rt.function
def doubled(x):
    return 2 * x


@pytest.mark.parametrize("both", [False, True])
def test_planes_and_cubes_that_share_a_sum_give_the_same(both):
    plan = scaled.ScaledPlan(32, 16, 2, grouped=False, by_loaders=False, split=2)
    (w, exact), got = quantised(H100, (37, 400), "int8", 32), rt.empty((18, 37), rt.f32, H100)
    x = noise((18, 401), BF16)
    a, left = (
        quantised(H100, (18, 400), "int8", 64) if both else (rt.asarray(x, H100)[:, 1:], x[:, 1:])
    )
    assert "mma" in instructions(lambda: scaled.multiply(a, w.T, got, None, doubled, plan=plan))
    assert_product(got, 2 * left, exact.T)


def test_a_long_sum_is_carried(monkeypatch):
    monkeypatch.setattr(scaled, "_LONG", 128)
    (w, exact), x = quantised(H100, (5, 384), "int8", 128), noise((384, 6), BF16)
    assert_product(ops.matmul(w, rt.asarray(x, H100), out_dtype=rt.f32), exact, x)


@pytest.mark.parametrize(
    ("architecture", "scheme", "both", "instruction"),
    some_of(
        [
            ("sm_90a", "fp8", True, "QGMMA"),
            ("sm_90a", "int4", False, "HGMMA"),
            ("sm_80", "int8", False, "HMMA"),
        ]
    ),
)
def test_the_first_config_builds_with_no_spills(architecture, scheme, both, instruction):
    pytest.importorskip("cuda.bindings.nvrtc")
    values = {"fp8": rt.f8e4m3, "int8": rt.i8, "int4": rt.u8}[scheme].dtype
    parts = np.empty((4096, 2048 if scheme == "int4" else 4096), values), np.empty((4096, 32), "f4")
    w = ops.Quantized(*parts, 4096, scheme, 128, rt.bf16)
    sass = built(ops.matmul, architecture, w if both else np.empty((4096, 4096), BF16), w.T)[-1]
    loop = loop_around(sass, instruction)
    assert count(loop, instruction) >= 4 and not count(loop, "STS") + count(loop, "I2F")
