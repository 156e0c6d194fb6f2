"""`ops.attention` against its definition in f64, and against torch."""

import ctypes
import itertools
import mmap
import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import rooftile as rt
from rooftile import ops
from rooftile.ops._attention import plans, tuned
from rooftile.ops._attention.plans import AttentionProblem, Blocks, Runs
from rooftile.ops._attention.scores import Band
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
LENGTHS, CAUSALITIES = st.integers(1, 140), st.sampled_from([False, True, "end"])


def band(queries, keys, causal, window=None):
    """Which keys each query sees."""
    last = np.arange(queries)[:, None] + (0 if causal is True else keys - queries)
    behind = last - np.arange(keys)
    return (behind >= 0) & (behind < (window or np.inf)) | (not causal and not window)


def definition(q, k, v, mask=None, causal=False, scale=None, window=None):
    q, k, v = (np.asarray(x, np.float64) for x in (q, k, v))
    if q.ndim > 2:
        k, v = (
            x.repeat(max(1, q.shape[-3] // x.shape[-3]), -3) if x.ndim > 2 else x for x in (k, v)
        )
    scores = q @ k.swapaxes(-1, -2) * (q.shape[-1] ** -0.5 if scale is None else scale)
    if mask is not None:
        scores = np.where(mask, scores, -np.inf) if mask.dtype == bool else scores + mask
    scores = np.where(band(*scores.shape[-2:], causal, window), scores, -np.inf)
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
def test_attention_is_its_definition(device, queries):
    q, k, v = operands(queries)
    for causal, window in [(False, None), (True, None), ("end", None), (True, 2), ("end", 35)]:
        options = {"causal": causal, "window": window}
        assert_right(run(device, q, k, v, **options), q, k, v, **options)


@pytest.mark.parametrize("window", [None, 1, 50, 2**63])
def test_a_prompt_in_pieces_gives_what_it_does_whole(window):
    q, k, v = operands(150, 150)
    whole = definition(q, k, v, causal=True, window=window)
    for start, end in itertools.pairwise([0, 70, 71, 74, 75, 150]):
        cache = k[:, :end], v[:, :end]
        got = ops.attention(q[:, start:end], *cache, causal="end", window=window)
        assert_close(got, whole[:, start:end], ulps=8, scale=1)
        if window:
            assert np.array_equal(ops.attention(q[:, start:end], *cache, window=window), got)


def untouched_but_for_the_end(x, count):
    memory = mmap.mmap(-1, x.nbytes)
    copy = np.frombuffer(memory, x.dtype).reshape(x.shape)
    copy[:, -count:] = x[:, -count:]
    return copy


def pages_touched(x):
    pages = np.zeros(-(-x.nbytes // mmap.PAGESIZE), np.uint8)
    where = ctypes.c_void_p(x.ctypes.data), ctypes.c_size_t(x.nbytes)
    assert ctypes.CDLL(None).mincore(*where, ctypes.c_void_p(pages.ctypes.data)) == 0
    return (pages & 1).sum()


@pytest.mark.skipif(sys.platform != "linux", reason="it asks Linux which pages were read")
@pytest.mark.parametrize("how", ["window", "mask"])
def test_hidden_blocks_are_skipped(how):
    q, k, v = operands(45, 40_000, heads=1)
    seen = {"window": 9} if how == "window" else {"mask": np.arange(40_000) >= 39_950}
    want = definition(q, k, v, **seen)
    copies = [untouched_but_for_the_end(x, 1000) for x in (k, v)]
    assert_close(ops.attention(q, *copies, **seen), want, ulps=8, scale=1)
    assert all(pages_touched(x) < x.nbytes / mmap.PAGESIZE / 10 for x in copies)


@pytest.mark.parametrize("queries, keys", [(130, 70), (70, 130)])
def test_a_causal_mask_starts_at_the_top_left(queries, keys):
    q, k, v = operands(queries, keys)
    assert_right(ops.attention(q, k, v, causal=True, scale=-0.3), q, k, v, None, True, -0.3)


@QUERIES
@pytest.mark.parametrize(
    "device, dtype",
    [("cpu", np.float16), ("cpu", BF16), ("cpu", np.float64), (DEVICES[-1], np.float16)],
)
@pytest.mark.long("wgpu")
def test_every_float_type_is_rounded_once(device, dtype, queries):
    need(device, dtype)
    q, k, v = operands(queries, dtype=dtype)
    assert_right(got := run(device, q, k, v), q, k, v)
    assert got.dtype == dtype


@QUERIES
@pytest.mark.parametrize("device, additive", [("cpu", False), *((d, True) for d in DEVICES)])
@pytest.mark.long("wgpu")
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
@pytest.mark.long("wgpu")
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
@given(st.integers(1, 3), LENGTHS, LENGTHS, CAUSALITIES, st.none() | LENGTHS)
def test_attention_is_right_at_any_length(heads, queries, keys, causal, window):
    q, k, v = operands(queries, keys, heads=heads)
    options = {"causal": causal, "window": window}
    assert_right(ops.attention(q, k, v, **options), q, k, v, **options)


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
    problems = [AttentionProblem(8, n, 1024, 12, 10, rt.f32, properties) for n in (1024, 8)]
    found = [plan for problem in problems for plan in plans.candidates(problem)]
    return [(device, plan) for plan in dict.fromkeys([*found, Runs(3), Runs(40)])]


@pytest.mark.parametrize("device, plan", [*offered("cpu"), *offered("sim")], ids=str)
def test_every_plan_is_right(device, plan):
    queries = plan.queries + 5 if isinstance(plan, Blocks) else 9
    q, k, v = operands(queries, 141, heads=1)
    mask = coins(queries, 141)
    mask[3] = False
    out = rt.empty((1, queries, 10), rt.f32, device)
    tuned.attention(*(rt.asarray(x, device) for x in (q, k, v, mask)), out, 0.25, True, plan=plan)
    assert_right(out.numpy(), q, k, v, mask, True, 0.25)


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
    with rt.settings(tune_effort="balanced"):
        assert_right(ops.attention(q, k, v), q, k, v)
        assert len(ops.attention.explain(q, k, v).candidates) > 1


def test_hidden_work_is_not_counted():
    for queries, keys in itertools.product((3, 8), (5, 8)):
        q, k, v = operands(queries, keys)
        out, seen = np.empty((2, queries, 10), np.float32), np.tri(queries, keys, dtype=bool)
        work = tuned._work(q, k, v, None, out, True)
        assert work.flops == 2 * 2 * seen.sum() * (12 + 10)
        assert work.bytes == q.nbytes + out.nbytes + 2 * seen.any(0).sum() * 22 * 4
        assert tuned._work(q, k, v, None, out, False).flops == 2 * 2 * seen.size * 22
        assert tuned._work(q, k, v, seen, out, False).flops == 0
        windowed = tuned._work(q, k, v, None, out, Band(keys - queries, 2))
        assert windowed.flops == 2 * 2 * band(queries, keys, "end", 2).sum() * 22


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


def test_decoding_builds_for_cuda():
    pytest.importorskip("cuda.bindings.nvrtc")
    q, k = np.empty((2, 1, 128), BF16), np.empty((2, 4000, 128), BF16)
    built = ops.attention.compile(q, k, k, mask=np.empty(4000, bool), target="cuda:sm_90a")
    assert len(built) == 2 and all("EXIT" in kernel.assembly for kernel in built)


def test_more_heads_than_a_grid_is_deep():
    x = np.empty((70_000, 1, 8), np.float32)
    assert len(ops.attention.compile(x, x, x, target="cuda:sm_90a")) == 1


@pytest.mark.parametrize("dtype, queries, d", [(np.float16, 131, 64), (BF16, 70, 40)])
def test_matrix_instructions_give_the_same(dtype, queries, d):
    q, k, v = operands(queries, 141, d, d, dtype, heads=1)
    options = {"mask": coins(queries, 141), "causal": "end", "window": 100}
    assert_right(run("sim:h100", q, k, v, **options), q, k, v, **options)


Q, K, V = operands(5, 7, heads=4)
BAD = {
    "an axis of tokens": {"q": Q[0, 0]},
    "last axes of q and k": {"k": K[..., 1:]},
    "as many tokens": {"v": V[:, 1:]},
    r"heads of k and v must divide.*k has shape \(3, 7, 12\)": {"k": K[:3], "v": V[:3]},
    "axes before them broadcast": {"q": np.stack([Q] * 2), "k": np.stack([K] * 3)},
    "f32, f64, f32: give all one type": {"k": K.astype(np.float64)},
    "q is i32": {"q": Q.astype(np.int32)},
    "mask is i32": {"mask": np.ones(7, np.int32)},
    r"mask does not broadcast.*\(4, 5, 7\)": {"mask": coins(7, 5)},
    "mask does not broadcast": {"mask": coins(2, 4, 5, 7)},
    "causal must be True, False or": {"causal": coins(5, 7)},
    "not 'start'": {"causal": "start"},
    "window is 0, but must be at least 1": {"window": 0},
    "window must be an int, not 2.0": {"window": 2.0},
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
        plan = (
            plans.candidates(AttentionProblem.of(given[1], out))[0]
            if kind == "flash"
            else Runs(kind)
        )
        tuned.attention(*given, out, 2.0**scale, masked, plan=plan)
        assert abs(out.numpy() - want).max() <= 8 * np.finfo("f4").eps * 2.0 ** powers[2], powers
