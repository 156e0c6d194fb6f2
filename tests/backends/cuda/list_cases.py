"""Launch lists and `rt.graph` on "cuda:0": a GPU, or the stand-in."""

import threading

import numpy as np
import pytest

import rooftile as rt
from rooftile import ops
from tests.backends.fault_cases import elsewhere


@rt.kernel
def affine(x, scale, shift, out):
    out[rt.position()] = scale * x[rt.position()] + shift


@rt.kernel
def take(x, by, out):
    out[rt.position()] = x[rt.position() + by]


def put(x):
    return rt.asarray(x, "cuda:0")


def chain(x, scale, by):
    """Its first two arrays are temporaries."""
    first, second, out = (rt.empty(len(x) - 2, x.dtype, x.device) for _ in range(3))
    take.over(len(out))(x, by, first)
    affine.over(len(out))(first, scale, 1, second)
    affine.over(len(out))(second, 1, by, out)
    return out


def chained(x, scale, by):
    return scale * x[by:][: len(x) - 2] + 1 + by


def test_replays_follow_every_address_size_stride_and_number():
    random, graph = np.random.default_rng(0), rt.graph(chain)
    hosts = [random.integers(-99, 99, 400).astype("f4") for _ in range(2)]
    arrays, results = [*map(put, hosts)], []
    for _ in range(40):
        which, by, scale = random.integers(2), int(random.integers(3)), float(random.integers(9))
        part = np.s_[
            4 * random.integers(9) : random.integers(99, 400) : random.choice([1, 1, 2, 3])
        ]
        want = chained(hosts[which][part], scale, by)
        results += [(call(arrays[which][part], scale, by), want) for call in (chain, graph, graph)]
    for got, want in results:
        assert got.numpy().tolist() == want.tolist()


def test_numbers_of_every_size_reach_a_replay_whole():
    @rt.kernel
    def spread(a, b, c, d, e, f, out):
        for i, value in rt.unroll(enumerate((a, b, c, d, e, f))):
            out[i] = value

    out = rt.zeros(6, rt.f64, "cuda:0")
    for n in (1, 2, 3, 3, 4):
        values = (
            np.int8(-n),
            0.1 * n,
            np.float16(n / 2),
            np.uint64(2**63 + 2048 * n),
            rt.bf16(-n),
            np.float32(n),
        )
        spread[1, 1](*values, out)
        assert out.numpy().tolist() == [float(value) for value in values]


def test_a_graphs_fault_is_on_the_result_of_the_replay_that_failed_and_no_other():
    graph, x = rt.graph(chain), put(np.arange(8, dtype="f4"))
    results = [graph(x, 2.0, by) for by in (0, 1, 2, 3, 1, 4, 0)]
    raised = [elsewhere(result.numpy) for result in results]
    assert [type(error).__name__ for error in raised] == [
        "KernelIndexError" if by > 2 else "NoneType" for by in (0, 1, 2, 3, 1, 4, 0)
    ]
    with pytest.raises(IndexError):
        rt.synchronize()
    assert graph(x, 2.0, 1).numpy().tolist() == chained(np.arange(8), 2, 1).tolist()


def test_a_fault_passes_through_a_temporary_that_outlives_a_call_of_python():
    @rt.autotune(configs=[{"factor": 1}])
    def own(x, *, factor):
        affine.over(len(x))(x, factor, 0, x)

    @rt.graph
    def split(x, by, other):
        middle, out = (rt.empty(4, x.dtype, x.device) for _ in range(2))
        take.over(4)(x, by, middle)
        own(other)
        affine.over(4)(middle, 2, 0, out)
        return out

    x, other = put(np.ones(4, "f4")), put(np.ones(4, "f4"))
    results = [split(x, by, other) for by in (0, 0, 1, 0)]
    assert [bool(elsewhere(result.numpy)) for result in results] == [False, False, True, False]
    with pytest.raises(IndexError):
        rt.synchronize()


def test_a_graph_prints_at_each_replay(capsys):
    @rt.kernel
    def tell(x, turn):
        print(turn, x[0])

    @rt.graph
    def both(x, turn):
        affine.over(1)(x, 1, 1, x)
        tell.over(1)(x, turn)

    x = rt.zeros(1, rt.i32, "cuda:0")
    for turn in range(4):
        both(x, turn)
    rt.synchronize()
    assert capsys.readouterr().out.splitlines() == [f"{n} {n + 1}" for n in range(4)]


def test_threads_that_share_a_graph_keep_their_own_values():
    graph, host, found = rt.graph(chain), np.arange(50, dtype="f4"), {}

    def work(n):
        x = put(host + n)
        found[n] = [graph(x, float(n), turn % 3) for turn in range(15)]

    threads = [threading.Thread(target=work, args=(n,)) for n in range(4)]
    for step in ("start", "join"):
        for thread in threads:
            getattr(thread, step)()
    for n in range(4):
        for turn, got in enumerate(found[n]):
            assert got.numpy().tolist() == chained(host + n, n, turn % 3).tolist()


def test_a_graph_of_ops_on_the_gpu_and_on_the_cpu():
    def step(x, y):
        return ops.sum(ops.gelu(x), axis=1), ops.gelu(ops.gelu(y))

    graph, random = rt.graph(step), np.random.default_rng(0)
    for _ in range(3):
        x, y = random.standard_normal((2, 4, 32), np.float32)
        sums, twice = graph(put(x), y)
        np.testing.assert_allclose(sums.numpy(), step(x, y)[0], rtol=1e-5, atol=1e-5)
        np.testing.assert_array_equal(twice, step(x, y)[1])
