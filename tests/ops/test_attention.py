"""`ops.attention` against its definition in f64, and against torch."""

import itertools
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import rooftile as rt
from rooftile import ops
from rooftile.ops._attention import decoding, plans, tuned
from rooftile.ops._attention.plans import Blocks, Runs
from tests.devices import DEVICES
from tests.ops.streaming import (
    BF16,
    assert_close,
    need,
    noise,
    on_every_device,
    untuned,  # noqa: F401
)

QUERIES = pytest.mark.parametrize("queries", [3, 45], ids=["decoding", "flash"])


def definition(q, k, v, mask=None, causal=False, scale=None):
    q, k, v = (np.asarray(x, np.float64) for x in (q, k, v))
    if q.ndim > 2:
        k, v = (
            x.repeat(max(1, q.shape[-3] // x.shape[-3]), -3) if x.ndim > 2 else x for x in (k, v)
        )
    scores = q @ k.swapaxes(-1, -2) * (q.shape[-1] ** -0.5 if scale is None else scale)
    if mask is not None:
        scores = np.where(mask, scores, -np.inf) if mask.dtype == bool else scores + mask
    if causal:
        scores = np.where(np.tri(*scores.shape[-2:], dtype=bool), scores, -np.inf)
    weights = np.exp(scores - scores.max(-1, keepdims=True, initial=-1e308))
    return weights @ v / np.maximum(weights.sum(-1, keepdims=True), 1)


def operands(queries, keys=77, d=12, e=10, dtype=np.float32, heads=2):
    shapes = (heads, queries, d), (heads, keys, d), (heads, keys, e)
    return [noise(shape, dtype, seed) for seed, shape in enumerate(shapes)]


def run(device, q, k, v, mask=None, **options):
    q, k, v, mask = (x if x is None else rt.asarray(x, device) for x in (q, k, v, mask))
    return ops.attention(q, k, v, mask=mask, **options).numpy()


def assert_right(got, *args, **options):
    assert_close(got, definition(*args, **options), ulps=8 if got.itemsize > 2 else 1, scale=1)


def coins(*shape):
    return noise(shape, seed=9) > -0.3


@on_every_device
@QUERIES
@pytest.mark.parametrize("causal", [False, True])
def test_attention_is_its_definition(device, queries, causal):
    q, k, v = operands(queries)
    assert_right(run(device, q, k, v, causal=causal), q, k, v, causal=causal)


@pytest.mark.parametrize("queries, keys", [(130, 70), (70, 130)])
def test_a_causal_mask_starts_at_the_top_left(queries, keys):
    q, k, v = operands(queries, keys)
    assert_right(ops.attention(q, k, v, causal=True, scale=-0.3), q, k, v, None, True, -0.3)


@QUERIES
@pytest.mark.parametrize(
    "device, dtype",
    [("cpu", np.float16), ("cpu", BF16), ("cpu", np.float64), (DEVICES[-1], np.float16)],
)
def test_every_float_type_is_rounded_once(device, dtype, queries):
    need(device, dtype)
    q, k, v = operands(queries, dtype=dtype)
    assert_right(got := run(device, q, k, v), q, k, v)
    assert got.dtype == dtype


@QUERIES
@pytest.mark.parametrize("device, additive", [("cpu", False), *((d, True) for d in DEVICES)])
def test_hidden_keys_have_no_effect_and_a_fully_masked_row_is_zeros(device, queries, additive):
    q, k, v = operands(queries)
    mask = coins(queries, 77)
    mask[1], mask[:, [0, 30, 76]], mask[2, :70] = False, False, False
    if additive:
        mask = np.where(mask, noise(mask.shape), np.float32(-np.inf))
    want = definition(q, k, v, mask)
    k[:, 0], v[:, 0], k[:, 30], v[:, 76] = np.nan, np.nan, np.inf, -np.inf
    got = run(device, q, k, v, mask)
    assert_close(got, want, ulps=8, scale=1)
    assert not got[:, 1].any()


@pytest.mark.parametrize("device", ["cpu", "sim"])
@QUERIES
@pytest.mark.parametrize("poisoned", [1, 2], ids=["key", "value"])
def test_a_nan_reaches_only_the_queries_that_see_it(device, queries, poisoned):
    given = operands(queries)
    want = definition(*given, causal=True)
    given[poisoned][0, 2], want[0, 2:] = np.nan, np.nan
    assert_close(run(device, *given, causal=True), want, ulps=8, scale=1)


@QUERIES
def test_the_least_float_as_a_mask_hides_only_beside_a_greater_one(queries):
    q, k, v = operands(queries)
    mask = np.where(coins(queries, 77), 0, np.finfo(np.float32).min).astype(np.float32)
    mask[0] = np.finfo(np.float32).min
    assert_right(got := ops.attention(q, k, v, mask=mask), q, k, v, mask)
    assert_close(got[:, 0], v.mean(1, np.float64), ulps=8, scale=1)


@QUERIES
def test_huge_scores_do_not_overflow(queries):
    q, k, v = operands(queries)
    q[:], k[:] = 1, np.arange(77)[:, None] * -1000 - 1e6
    k[1, -1] = 1e6
    assert_close(ops.attention(q, k, v)[:, 0], [v[0, 0], v[1, -1]])


def test_many_narrow_terms_are_summed_in_f32():
    k, v = np.zeros((5000, 12), np.float16), np.full((5000, 10), 200, np.float16)
    assert (ops.attention(k[:45], k, v) == 200).all() and (ops.attention(k[:1], k, v) == 200).all()


@QUERIES
@pytest.mark.parametrize("mask_shape", [(3, 1, 1, 37), (6, -1, 1), ()])
def test_grouped_heads_and_broadcast_masks_mean_what_they_do_in_torch(queries, mask_shape):
    torch = pytest.importorskip("torch")
    q, k, v = noise((3, 6, queries, 8)), noise((3, 2, 37, 8), seed=1), noise((1, 3, 37, 8), seed=2)
    mask = np.asarray(coins(*(queries if n < 0 else n for n in mask_shape)) | (not mask_shape))
    q, k, v, mask = map(torch.from_numpy, (q, k, v, mask))
    want = torch.nn.functional.scaled_dot_product_attention(
        q.double(), k.double(), v.double(), mask.expand(3, 6, queries, 37), enable_gqa=True
    )
    assert_close(ops.attention(q, k, v, mask=mask).numpy(), want.numpy(), ulps=8, scale=1)


@QUERIES
def test_leading_axes_broadcast_in_every_operand(queries):
    q, k, v = noise((queries, 8)), noise((2, 1, 9, 8), seed=1), noise((3, 9, 4), seed=2)
    assert_right(ops.attention(q, k, v), q, k, v)


@pytest.mark.parametrize("device", ["cpu", DEVICES[-1]])
@QUERIES
def test_any_strides_serve_and_only_out_is_written(device, queries):
    q, k, v = noise((12, queries, 2)), noise((2, 154, 24), seed=1), noise((10, 77), seed=2)
    mask, whole = coins(77, queries), np.full((2, 21, queries + 1), 7, np.float32)

    def views(q, k, v, mask):
        return q.T, k[:, ::-2, ::2], v.T, mask.T

    *given, hidden = views(*(rt.asarray(x, device) for x in (q, k, v, mask)))
    whole = rt.asarray(whole, device)
    out = whole[:, 1::2, 1:].transpose((0, 2, 1))
    assert ops.attention(*given, mask=hidden, causal=True, out=out) is out
    assert_right(out.numpy(), *views(q, k, v, mask), causal=True)
    assert (whole.numpy()[:, ::2] == 7).all() and (whole.numpy()[..., 0] == 7).all()


@settings(max_examples=40)
@given(st.integers(1, 3), st.integers(1, 140), st.integers(1, 140), st.booleans())
def test_attention_is_right_at_any_length(heads, queries, keys, causal):
    q, k, v = operands(queries, keys, heads=heads)
    assert_right(ops.attention(q, k, v, causal=causal), q, k, v, causal=causal)


@pytest.mark.parametrize("d, e", [(1, 1), (5, 130), (2000, 3000)])
def test_any_head_size_serves(d, e):
    q, k, v = operands(9, 20, d, e, heads=1)
    ulps = 8 * max(1, d / 64) ** 0.5  # a score's rounding grows as the root of its d terms
    for device in ("cpu", "sim"):
        assert_close(run(device, q, k, v), definition(q, k, v), ulps, scale=1)


@on_every_device
def test_empty_axes(device):
    assert run(device, *operands(0)).shape == (2, 0, 10)
    assert run(device, *operands(9, heads=0)).shape == (0, 9, 10)
    assert run(device, *operands(9, e=0)).shape == (2, 9, 0)
    assert np.array_equal(run(device, *operands(9, keys=0)), np.zeros((2, 9, 10)))
    q, k, v = operands(9, d=0)
    assert_right(run(device, q, k, v), q, k, v, scale=1)


def offered(device):
    properties = rt.device(device).properties
    problems = [plans.AttentionProblem(8, n, 1024, 12, 10, 4, properties) for n in (1024, 8)]
    found = [plan for problem in problems for plan in plans.plans(problem)]
    return [(device, plan) for plan in dict.fromkeys([*found, Runs(3), Runs(40)])]


@pytest.mark.parametrize("device, plan", [*offered("cpu"), *offered("sim")], ids=str)
def test_every_plan_is_right(device, plan):
    queries = plan.width * plan.strips + 5 if isinstance(plan, Blocks) else 70
    q, k, v = operands(queries, 141, heads=1)
    mask = coins(queries, 141)
    mask[3] = False
    out = rt.empty((1, queries, 10), rt.f32, device)
    tuned.attention(*(rt.asarray(x, device) for x in (q, k, v, mask)), out, 0.25, True, plan=plan)
    assert_right(out.numpy(), q, k, v, mask, True, 0.25)


def test_wider_vectors_get_plans_that_fit_their_registers():
    properties = replace(rt.device("cpu").properties, vector_bytes=64, vector_registers=32)
    for plan in plans.plans(plans.AttentionProblem(8, 1024, 1024, 64, 64, 4, properties)):
        assert 16 < plan.width // 16 * (plan.rows + 1) < 32 and plan.keys % plan.rows == 0


def test_a_growing_cache_compiles_nothing_per_length(monkeypatch):
    q, k, v = operands(1, 4100, heads=1)
    for length in (5, 1024, 4100):
        ops.attention(q, k[:, :length], v[:, :length])
    monkeypatch.setattr(type(rt.device("cpu")), "_load", None)
    for length in (*range(2, 40), 1024, 4097, 4099):
        cache = k[:, :length], v[:, :length]
        assert_right(ops.attention(q, *cache), q, *cache)


def test_a_long_cache_is_tuned_among_splits():
    q, k, v = operands(1, 9000, heads=1)
    assert len(tuned.plans_for(k, q)) > 1
    with rt.settings(tune_effort="balanced"):
        assert_right(ops.attention(q, k, v), q, k, v)


def test_hidden_work_is_not_counted():
    for queries, keys in itertools.product((3, 8), (5, 8)):
        q, k, v = operands(queries, keys)
        out, seen = np.empty((2, queries, 10), np.float32), np.tri(queries, keys, dtype=bool)
        work = tuned._work(q, k, v, None, out, True)
        assert work.flops == 2 * 2 * seen.sum() * (12 + 10)
        assert work.bytes == q.nbytes + out.nbytes + 2 * seen.any(0).sum() * 22 * 4
        assert tuned._work(q, k, v, None, out, False).flops == 2 * 2 * seen.size * 22
        assert tuned._work(q, k, v, seen, out, False).flops == 0


MEMORY = """
import resource, numpy as np, rooftile as rt
from rooftile import ops
x, out = np.ones((2, 16384, 8), np.float32)
with rt.settings(tune_effort="off"):
    ops.attention(x[:50], x[:50], x[:50])
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    out[:] = 0
    ops.attention(x, x, x, out=out)
print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before, np.allclose(out, 1))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="ru_maxrss is in KiB on Linux")
def test_16384_tokens_take_under_64_mb():
    done = subprocess.run([sys.executable, "-c", MEMORY], capture_output=True, text=True)
    grown, right = done.stdout.split()
    assert int(grown) < 64_000 and right == "True", done.stderr


@pytest.mark.parametrize("queries, kernels", [(1, 2), (300, 1)])
def test_attention_builds_to_cubins(queries, kernels, monkeypatch):
    from tests.ops.test_cubins import Building

    cubins = []
    for table in (tuned.FLASH, decoding.DECODE, decoding.MERGE):
        monkeypatch.setitem(table, False, Building(table[False], cubins))
    monkeypatch.setattr(tuned, "_flash", tuned._flash.__wrapped__)
    q, k = (rt.empty((2, n, 128), rt.bf16, "sim:h100") for n in (queries, 4000))
    ops.attention(q, k, k, mask=rt.empty((4000,), rt.bool_, "sim:h100"), causal=True)
    assert len(cubins) == kernels and all(cubin.startswith(b"\x7fELF") for cubin in cubins)


Q, K, V = operands(5, 7, heads=4)
BAD = {
    "an axis of tokens": {"q": Q[0, 0]},
    "last axes of q and k": {"k": K[..., 1:]},
    "as many tokens": {"v": V[:, 1:]},
    r"heads of k and v must divide.*k has shape \(3, 7, 12\)": {"k": K[:3], "v": V[:3]},
    "axes before them broadcast": {"q": np.stack([Q] * 2), "k": np.stack([K] * 3)},
    "f32, f64, f32: convert": {"k": K.astype(np.float64)},
    "q is i32": {"q": Q.astype(np.int32)},
    "mask is i32": {"mask": np.ones(7, np.int32)},
    r"mask does not broadcast.*\(4, 5, 7\)": {"mask": coins(7, 5)},
    "mask does not broadcast": {"mask": coins(2, 4, 5, 7)},
    "causal must be True or False": {"causal": coins(5, 7)},
    "scale must be a finite number": {"scale": np.nan},
    "not '1'": {"scale": "1"},
    "out is f32 of shape": {"v": V[..., 1:]},
    "out overlaps v": {"out": V[:, :5]},
}


@pytest.mark.parametrize("message", BAD)
def test_bad_input_is_named_and_nothing_is_written(message):
    arguments = {"q": Q, "k": K, "v": V, "out": np.zeros((4, 5, 10), np.float32)} | BAD[message]
    before = arguments["out"].copy()
    with pytest.raises(rt.Error, match=f"attention: .*{message}"):
        ops.attention(**arguments)
    assert np.array_equal(arguments["out"], before)


# Powers of two for q, k, v and the scale. Scores, sums or the scale leave f32, and results do not.
EXTREMES = [(0, 0, 127, 0), (70, 70, 0, 0), (127, 127, 127, 0), (63, 63, 0, 0), (64, 64, 0, -126)]
EXTREMES += [(0, 0, 0, 127), (-100, 100, 100, 0), (127, -110, 0, 4), (80, 80, -100, -160)]
EXTREMES += [(-80, -80, 0, 160), (0, 0, -120, 0)]


@pytest.mark.parametrize(
    ("device", "kind", "masked"),
    [("cpu", "flash", False), ("cpu", "flash", True), ("cpu", 1, True), ("sim", 3, False)],
)
def test_a_result_that_fits_is_right_whatever_overflows_on_the_way(device, kind, masked):
    draw, mask = np.random.default_rng(0), None
    for *powers, scale in EXTREMES if device == "cpu" else EXTREMES[2:3]:
        shapes, lows = [(9, 12), (20, 12), (20, 10)], (-1, -1, 0)
        q, k, v = (
            np.ldexp(draw.uniform(low, 1, shape), power).astype("f4")
            for shape, low, power in zip(shapes, lows, powers, strict=True)
        )
        if masked:
            mask = np.where(coins(9, 20), noise((9, 20)), np.float32(-np.inf))
            mask[3] = mask[:, 7] = -np.inf
        want = definition(q, k, v, mask, masked, 2.0**scale)
        if masked:
            k[7] = v[7] = np.nan
        given = [x if x is None else rt.asarray(x, device) for x in (q, k, v, mask)]
        out = rt.zeros((9, 10), rt.f32, device)
        plan = tuned.plans_for(given[1], out)[0] if kind == "flash" else Runs(kind)
        tuned.attention(*given, out, 2.0**scale, masked, plan=plan)
        assert abs(out.numpy() - want).max() <= 8 * np.finfo("f4").eps * 2.0 ** powers[2], powers
