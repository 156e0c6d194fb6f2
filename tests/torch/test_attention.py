"""`rooftile.torch.attention` trains: its gradients against those of torch's, in f64."""

import random
import subprocess
import sys

import pytest

import rooftile as rt
from tests.ops.streaming import untuned  # noqa: F401
from tests.ops.test_attention import band

torch = pytest.importorskip("torch")
rtt = pytest.importorskip("rooftile.torch")


def theirs(q, k, v, mask=None, causal=False, window=None, scale=None):
    seen = torch.from_numpy(band(q.shape[-2], k.shape[-2], causal, window))
    if mask is not None:
        seen = mask & seen if mask.dtype is torch.bool else mask.masked_fill(~seen, -torch.inf)
    k, v = (x.repeat_interleave(max(1, q.shape[-3] // x.shape[-3]), -3) for x in (k, v))
    batches = torch.broadcast_shapes(*(x.shape[:-2] for x in (q, k, v)))
    q, k, v = (x.expand(*batches, -1, -1) for x in (q, k, v))
    return torch.nn.functional.scaled_dot_product_attention(q, k, v, seen, scale=scale)


def ours(q, k, v, mask=None, **options):
    return rtt.attention(q, k, v, mask=mask, **options)


def tensors(*shapes, dtype=torch.float32, seed=0):
    draw = torch.Generator().manual_seed(seed)
    return [torch.randn(shape, generator=draw).to(dtype).requires_grad_() for shape in shapes]


def assert_trains_alike(function, inputs, tolerance=4e-6, **options):
    wide = [x.detach().double().requires_grad_() if x.requires_grad else x for x in inputs]
    got, want = function(*inputs, **options), theirs(*wide, **options)
    [grad] = tensors(got.shape, dtype=got.dtype, seed=1)
    got, want = (
        (y, *torch.autograd.grad(y, [x for x in xs if x.requires_grad], grad.detach().to(y.dtype)))
        for y, xs in ((got, inputs), (want, wide))
    )
    for a, b in zip(got, want, strict=True):
        atol = tolerance * max(1, b.abs().max().item())
        torch.testing.assert_close(a.double(), b, rtol=0, atol=atol)


@pytest.mark.parametrize("seed", range(10))
def test_random_shapes_and_options(seed):
    draw = random.Random(seed)
    queries, keys = draw.randint(9, 16), draw.randint(33, 200)
    queries, keys = (queries, keys) if seed % 2 else (keys, draw.randint(33, 200))
    batches = [(draw.choice([1, 2]), draw.choice(heads)) for heads in ([6], *[[1, 2, 3, 6]] * 2)]
    sizes = (queries, 12), (keys, 12), (keys, 10)
    inputs = tensors(*((*b, *size) for b, size in zip(batches, sizes, strict=True)), seed=seed)
    causal, window = draw.choice([True, "end"]), draw.choice([None, draw.randint(1, keys)])
    assert_trains_alike(ours, inputs, causal=causal, window=window, scale=draw.choice([None, -0.4]))


@pytest.mark.parametrize("shape", [(4, 40, 50), (2, 1, 1, 50)])
def test_a_mask_of_floats_gets_its_gradient(shape):
    assert_trains_alike(ours, tensors((2, 4, 40, 12), (2, 2, 50, 12), (2, 2, 50, 10), shape))


def test_a_mask_of_bools_and_operands_that_need_no_gradient():
    q, k, v, mask = tensors((4, 1, 12), (2, 50, 12), (2, 50, 10), (4, 1, 50))
    assert_trains_alike(ours, [q.detach().double(), k.double(), v.double(), mask > 0], 1e-14)


def test_narrow_operands_get_narrow_gradients():
    inputs = tensors((4, 40, 12), (2, 50, 12), (2, 50, 10), dtype=torch.bfloat16)
    assert_trains_alike(ours, inputs, 2**-7, causal=True)


def test_it_compiles_whole_for_any_length():
    compiled = torch.compile(ours, fullgraph=True, backend="aot_eager", dynamic=True)
    for n in (40, 45):
        inputs = tensors((2, 6, n, 12), (2, 2, n + 10, 12), (2, 3, n + 10, 10), (6, n, n + 10))
        assert_trains_alike(compiled, inputs, causal="end", window=n // 2)


def test_opcheck_with_every_option():
    inputs = tensors((2, 6, 40, 12), (2, 2, 50, 12), (2, 3, 50, 10), (6, 40, 50))
    results = torch.library.opcheck(torch.ops.rooftile.attention, (*inputs, True, 0.5, 20, True))
    assert set(results.values()) == {"SUCCESS"}


def test_bad_options_and_a_second_derivative_are_refused():
    q, k, v = tensors((2, 6, 40, 12), (2, 2, 50, 12), (2, 3, 50, 10))
    with pytest.raises(rt.Error, match=r"causal must be True, False or .*not 'start'"):
        ours(q, k, v, causal="start")
    with pytest.raises(rt.Error, match="window is -1"):
        ours(q, k, v, window=-1)
    (first,) = torch.autograd.grad(ours(q, k, v, causal=True).sum(), q, create_graph=True)
    with pytest.raises(RuntimeError, match="no autograd formula"):
        first.sum().backward()


MEMORY = """
import resource, torch, rooftile as rt, rooftile.torch as rtt
x = torch.ones(16384, 8, requires_grad=True)
with rt.settings(tune_effort="off"):
    rtt.attention(x[:2048], x[:2048], x[:2048], causal=True).sum().backward()
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    rtt.attention(x, x, x, causal=True).sum().backward()
print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="ru_maxrss is in KiB on Linux")
def test_training_on_16384_tokens_takes_under_64_mb():
    done = subprocess.run([sys.executable, "-c", MEMORY], capture_output=True, text=True)
    assert done.stdout and int(done.stdout) < 64_000, done.stderr
