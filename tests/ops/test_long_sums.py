"""Long sums stay accurate in every kind of plan. `python -m tests.ops.long_sums` tries them all."""

from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest

import rooftile as rt
from rooftile import ops
from rooftile.ops._attention import tuned as attention
from rooftile.ops._attention.plans import AttentionProblem, Runs, candidates
from rooftile.ops._matmul import gpu_plans, tuned
from rooftile.tile import Reader
from tests.devices import DEVICES
from tests.ops import test_matmul_plans, test_matmul_tensor
from tests.ops.long_sums import error, operands, plans_for, product
from tests.ops.streaming import untuned  # noqa: F401
from tests.ops.test_attention import definition
from tests.tile.primitives.cases import H100

EPS = np.finfo("f4").eps


@pytest.mark.parametrize(
    ("m", "n", "k", "turned", "number"),
    [(3, 3, 1 << 21, False, 0), (3, 3, 1 << 21, False, -1), (1, 3, 1 << 21, True, 0)],
    ids=["streaming", "packed", "dot products"],
)
def test_a_cpus_long_product_is_right_to_the_last_bits(m, n, k, turned, number):
    a, b = operands(m, n, k + 5, turned)
    exact = a.astype("f8") @ b.astype("f8")
    got = product("cpu", plans_for("cpu", a, b)[number], a, b)
    assert error(got, exact) <= EPS * exact.max()


def test_ones_count_past_2_to_the_24():
    ones = np.broadcast_to(np.float32(1), (3, 3 << 23))
    assert (ops.matmul(ones, ones.T) == 3 << 23).all()


@pytest.mark.parametrize("device", DEVICES[1:])
def test_a_gpu_keeps_what_its_total_cannot_hold(device):
    """Each later run adds a quarter of the total's last place."""
    a, b = np.ones((5, 9 * 512), "f4"), np.zeros((9 * 512, 3), "f4")
    b[::512], b[0] = 1, 1 << 25
    tiling = gpu_plans.CubeTiling((1, 1, 64), (1, 1), readers=(Reader.CYCLIC, Reader.CYCLIC))
    chosen = tiling.plan(tuned.problem_of(a, b, rt.device(device).properties))
    assert (product(device, chosen, a, b) == (1 << 25) + 8).all()


@pytest.mark.parametrize("tiling", test_matmul_plans.FAMILY[40::31], ids=lambda _: "")
def test_runs_suit_loaders_and_shared_tiles(tiling):
    """Runs of one step, so that the simulator gets through several."""
    problem = test_matmul_plans.problem(rt.device("sim").properties)
    test_matmul_plans.check("sim", replace(tiling.plan(problem), run=1), shape=(1, 9, 19, 67))


@pytest.mark.parametrize("reader", [Reader.ASYNC, Reader.BULK])
def test_runs_suit_matrix_instructions(reader):
    shipped = test_matmul_tensor.shipped(H100)
    cases = [case for case in shipped if (case[0].matrix, case[0].readers[0]) == ("bf16", reader)]
    plan, turned = cases[-1]
    test_matmul_tensor.check(H100, replace(plan, run=1), turned, (1, 20, 24, 150))


def test_an_infinity_in_a_long_sum_stays_one():
    a, b = operands(3, 3, 3000)
    a[0, 5], a[1, 2999], a[2, [5, 2000]] = np.inf, -np.inf, (np.inf, -np.inf)
    np.testing.assert_array_equal(ops.matmul(a, b)[:, 0], [np.inf, -np.inf, np.nan])


@pytest.mark.parametrize("channels", [1, 3], ids=["depthwise", "implicit"])
def test_a_long_window_is_right_to_the_last_bits(channels):
    taps = 200_001
    x, weight = (operands(channels, 1, n)[0] for n in (taps + 2, taps))
    exact = [(x[:, i : i + taps].astype("f8") * weight).sum() for i in range(3)]
    assert error(ops.conv(x, weight[None])[0], exact) <= 2 * EPS * max(exact)


@pytest.mark.parametrize(
    ("keys", "d", "kind"),
    [(400_003, 2, "flash"), (400_003, 2, 1), (400_003, 2, 5000), (9, 1100, "flash"), (9, 9000, 1)],
)
def test_attention_over_many_keys_or_features_is_right_to_the_last_bits(keys, d, kind):
    q, k = operands(9, keys, d, turned=True)
    k, v = k.T * np.float32(4 / d), operands(keys, 1, 3)[0]
    k[:, 0] += np.linspace(0, 1, keys, dtype="f4")  # so that the greatest score keeps rising
    out = np.empty((9, 3), "f4")
    chosen = candidates(AttentionProblem.of(k, out))[0] if kind == "flash" else Runs(kind)
    attention.attention(q, k, v, None, out, 1.0, False, plan=chosen)
    assert error(out, definition(q, k, v, scale=1)) <= EPS


@pytest.mark.parametrize("dtype", ["f4", ml_dtypes.bfloat16, "f8"])
def test_products_hold_over_the_whole_range_of_exponents(dtype):
    limits = ml_dtypes.finfo(dtype)
    low, high = limits.minexp + 30, limits.maxexp - 12
    a, b = (x.astype(dtype).astype("f8") for x in operands(2, 3, 1500))
    for x, y in [(high, 0), (0, low), (high, low), (low, high), (high // 2,) * 2, (low // 2,) * 2]:
        got = ops.matmul(np.ldexp(a, x).astype(dtype), np.ldexp(b, y).astype(dtype))
        np.testing.assert_allclose(np.ldexp(got.astype("f8"), -x - y), a @ b, 8 * float(limits.eps))
