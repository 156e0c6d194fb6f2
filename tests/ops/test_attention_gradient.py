"""The kernels of attention's gradient on every device, against its formula in f64."""

import numpy as np
import pytest

import rooftile as rt
from rooftile.ops._attention import attention_gradients, attention_with_totals, tuned
from rooftile.ops._attention.plans import AttentionProblem, gradient_candidates
from tests.ops.streaming import BF16, assert_close, noise, on_every_device, untuned  # noqa: F401
from tests.ops.test_attention import band, coins, operands


def formula(q, k, v, grad, mask=None, causal=False, window=None):
    """The gradients of q, k, v and the scores."""
    q, k, v, grad = (x.astype("f8") for x in (q, k, v, grad))
    scale = max(q.shape[-1], 1) ** -0.5
    scores = q @ k.swapaxes(-1, -2) * scale
    if mask is not None:
        scores = np.where(mask, scores, -np.inf) if mask.dtype == bool else scores + mask
    scores = np.where(band(*scores.shape[-2:], causal, window), scores, -np.inf)
    weights = np.exp(scores - scores.max(-1, keepdims=True, initial=-1e308))
    weights /= np.maximum(weights.sum(-1, keepdims=True), 1)
    of_weights = grad @ v.swapaxes(-1, -2)
    slopes = weights * (of_weights - (weights * of_weights).sum(-1, keepdims=True))
    turned = slopes.swapaxes(-1, -2)
    return slopes @ k * scale, turned @ q * scale, weights.swapaxes(-1, -2) @ grad, slopes


def run(device, q, k, v, grad, mask=None, causal=False, window=None, of_scores=False):
    q, k, v, grad, mask = (x if x is None else rt.asarray(x, device) for x in (q, k, v, grad, mask))
    given = q, k, v, mask, causal, window, None
    return attention_gradients(*given, *attention_with_totals(*given), grad, of_scores)


def assert_right(got, want, dtype=np.float32):
    for ours, exact in zip(got, want, strict=False):
        size = max(1, abs(exact).max(initial=0))
        assert_close(ours.numpy().astype(dtype), exact, 8 if dtype is np.float32 else 1, size)


@on_every_device
def test_the_gradients_follow_their_formula(device):
    given = *operands(45, 77), noise((2, 45, 10), seed=3)
    assert_right(run(device, *given), formula(*given))


@on_every_device
@pytest.mark.long("wgpu")
def test_what_is_hidden_gets_no_gradient_and_gives_none(device):
    q, k, v = operands(45, 77, heads=1)
    mask = np.where(coins(45, 77), noise((45, 77)), np.float32(-np.inf))
    mask[1] = mask[:, [40, 76]] = mask[:32, :64] = -np.inf
    given = q, k, v, noise((1, 45, 10), seed=3), mask, "end", 50
    want = formula(*given)
    q[:, 1] = k[:, 40] = v[:, 40] = np.nan
    k[:, 76], v[:, 76] = np.inf, -np.inf
    assert_right(got := run(device, *given, of_scores=True), want)
    assert len(got) == 4 and not got[1].numpy()[:, 40].any()


def test_a_row_of_the_least_float_is_an_even_mean():
    mask = np.where(coins(45, 77), 0, np.finfo("f4").min).astype("f4")
    mask[0] = np.finfo("f4").min
    given = *operands(45, 77), noise((2, 45, 10), seed=3), mask
    assert_right(run("cpu", *given), formula(*given))


@pytest.mark.parametrize("sign", [1, -1])
def test_scores_that_overflow_give_nan_and_not_a_wrong_number(sign):
    q, k, v = operands(45, 77)
    q[0, 7], k[0] = sign * 1e30, abs(k[0]) * 1e10
    of_q, _, of_v = (x.numpy() for x in run("cpu", q, k, v, noise((2, 45, 10))))
    assert np.isnan(of_q[0, 7]).all() and np.isnan(of_v[0]).all() and np.isfinite(of_v[1]).all()


@pytest.mark.parametrize(
    "queries, keys, d, e",
    [(0, 5, 12, 10), (5, 0, 12, 10), (5, 6, 0, 10), (5, 6, 12, 0), (5, 6, 300, 270)],
)
def test_any_sizes_serve(queries, keys, d, e):
    given = *operands(queries, keys, d, e), noise((2, queries, e), seed=3)
    assert_right(run("cpu", *given), formula(*given))


def offered(device):
    problem = AttentionProblem(1, 1024, 1024, 12, 10, rt.f32, rt.device(device).properties)
    return [(device, plan) for plan in gradient_candidates(problem)]


@pytest.mark.parametrize("device, plan", [*offered("cpu")[1::2], offered("sim")[2]], ids=str)
def test_other_plans_are_right(device, plan):
    queries, keys = plan.queries + 5, 2 * plan.keys + 3
    given = *operands(queries, keys, heads=1), noise((1, queries, 10), seed=3)
    q, k, v, grad = (rt.asarray(x, device) for x in given)
    kept = attention_with_totals(q, k, v, None, False, None, None)
    got = [rt.empty(x.shape, rt.f32, device) for x in (q, k, v)]
    tuned.gradients(q, k, v, None, *kept, grad, *got, None, 12**-0.5, False, plan=plan)
    assert_right(got, formula(*given))


def test_matrix_instructions_give_the_same():
    device, dtype = "sim:h100", np.float16
    given = *operands(70, 75, 40, 32, dtype, heads=1), noise((1, 70, 32), dtype, 3)
    assert_right(run(device, *given, causal=True), formula(*given, causal=True), dtype)
