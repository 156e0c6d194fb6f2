"""A graph gives what its function gives, and runs that function seldom."""

import cProfile
import gc
import math
import tracemalloc
import weakref
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np
import pytest

import rooftile as rt
from rooftile import ops
from tests.devices import DEVICES
from tests.graphs.common import KINDS, axpy, data, host, plus, torch


@pytest.mark.parametrize("kind", KINDS)
def test_decoding_records_seldom_and_sees_new_weights(kind):
    make, runs = KINDS[kind], []
    keys, values = data(2, 300, 8, seed=1) / 9, data(2, 300, 8, seed=2)
    layer = SimpleNamespace(wq=make(data(16, 16) / 9), keys=make(keys), values=make(values))

    def heads(q):
        return q.reshape(2, 1, 8)

    @rt.graph
    def step(x, n):
        runs.append(n)
        q = ops.matmul(ops.rms_norm(x), layer.wq)
        return ops.attention(heads(q), layer.keys[:, :n], layer.values[:, :n])

    for n in range(1, 301):
        x = data(1, 16, seed=n)
        if n % 50 == 0:
            layer.wq = make(data(16, 16, seed=n) / 9)
        result = step(make(x), n)
        q = (x / np.sqrt((x * x).mean() + 1e-6) @ host(layer.wq)).reshape(2, 1, 8)
        weights = np.exp(q.astype(float) @ keys[:, :n].mT / math.sqrt(8))
        expected = weights / weights.sum(-1, keepdims=True) @ values[:, :n]
        assert type(result) is type(layer.wq)
        np.testing.assert_allclose(host(result), expected, atol=1e-3)
    assert len(runs) <= 16


@pytest.mark.parametrize("device", DEVICES)
def test_a_graph_works_on_every_device(device):
    runs, table = [], rt.asarray(data(8, 4), device)

    @rt.graph
    def step(x, n, scale):
        runs.append(1)
        total = rt.zeros((n, 4), rt.f32, device)
        total[1:] = table[: n - 1]
        axpy.over((n, 4))(scale, x[:n], total, total)
        return ops.sum(total, axis=0), total.T

    for n in range(3, 9):
        x = data(8, 4, seed=n)
        sums, total = step(rt.asarray(x, device), n, n / 2)
        expected = x[:n] * (n / 2) + np.vstack([np.zeros(4), data(8, 4)[: n - 1]])
        assert sums.device is rt.device(device)
        assert (total.numpy() == expected.T).all() and (sums.numpy() == expected.sum(0)).all()
    assert len(runs) <= 3


def test_numbers_are_run_time_values_and_a_branch_is_a_guard():
    runs = []

    @rt.graph
    def step(x, n, dt):
        runs.append(1)
        assert isinstance(n, int) and type(dt) is float
        a = math.sqrt(dt) * n if n > 5 else np.float32(dt) / 2
        return plus(x, x, a), n // 2 + int(dt), np.sqrt(dt), float(n)

    for n in range(12):
        result, *numbers = step(x := data(5), n, dt := (n + 1.0) ** 2)
        assert (result.numpy() == x * ((n + 1) * n if n > 5 else dt / 2) + x).all()
        assert numbers == [n // 2 + int(dt), n + 1, n]
        assert [*map(type, numbers)] == [int, np.float64, float]
    assert len(runs) <= 3


def test_other_shapes_strides_and_types_give_their_own_results():
    double = rt.graph(lambda x: plus(x, x))
    grid = data(6, 6)
    for x in [grid, grid[:3], grid.T, grid[::2], grid.astype(int), grid[0], grid[:0], grid] * 2:
        assert np.array_equal(double(x).numpy(), 2 * x) and double(x).dtype == x.dtype


def test_results_are_new_and_temporaries_are_not():
    @rt.graph
    def chain(x):
        for _ in range(10):
            x = plus(x, x)
        return x[:1], ops.sum(x)

    x = np.ones(1 << 16, np.float32)
    first, second = chain(x), chain(2 * x)
    assert first[0].numpy() == 1024 and second[0].numpy() == 2048 and second[1] == 2**27
    tracemalloc.start()
    chain(x)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1.1 * x.nbytes


class Pair(NamedTuple):
    left: object
    right: object


@dataclass
class Box:
    value: object


def test_arguments_and_results_may_be_containers():
    given = Box(data(3))

    @rt.graph
    def step(pair, *rest, scale, named):
        y = plus(pair.left, named["x"][0], scale)
        return {
            "pair": Pair(y, rest[0]),
            "box": Box([y, "text"]),
            "given": given,
            "c": np.arange(2),
        }

    for scale in range(4):
        x, z = data(3, seed=scale), data(2)
        result = step(Pair(x, None), z, scale=scale, named={"x": [x]})
        assert result["pair"].right is z and result["given"] is given
        assert result["box"].value[0] is result["pair"].left
        assert (result["pair"].left.numpy() == (scale + 1) * x).all()
        assert result["c"].tolist() == [0, 1]
        result["c"] += 1


def test_overlap_is_noticed_at_each_call():
    @rt.graph
    def norm(x, out):
        ops.cumsum(x, 0, out=out)

    x = data(8)
    for _ in range(2):
        norm(x[:4], x[4:])
    with pytest.raises(rt.LaunchError, match=r"(?s)overlaps x.*ops.cumsum\(x, 0, out=out\)"):
        norm(x[:4], x[2:6])


def test_writes_to_tensors_are_counted_and_gradients_recorded():
    held = torch.zeros(4)

    @rt.graph
    def step(x):
        axpy.over(3)(1, x, x, held[1:])

    for _ in range(3):
        before = held._version
        step(torch.ones(3))
        assert held._version > before
    step(x := torch.ones(3, requires_grad=True))
    assert torch.autograd.grad(held.sum(), x)[0].tolist() == [2, 2, 2]


def test_threads_share_a_graph():
    @rt.graph
    def step(x, a):
        return plus(plus(plus(x, x, a), x), x)

    def work(a):
        x = np.full(5000, a, np.float32)
        return all((step(x, a).numpy() == a * a + 3 * a).all() for _ in range(200))

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(work, range(8)))


def test_graphs_tuned_functions_and_untuned_ops_may_be_called_inside(empty_store):
    runs, bodies = [], []

    @rt.autotune([{"a": 1}, {"a": 1.0}])
    def tuned(x, out=None, *, a):
        bodies.append(float(np.asarray(x)[0]))
        out = np.empty_like(x) if out is None else out
        axpy.over(len(x))(a, x, x, out)
        return out, len(bodies)

    inner = rt.graph(lambda x: ops.cumsum(x, 0))

    @rt.graph
    def outer(x):
        runs.append(1)
        out = np.empty_like(x)
        assert tuned(inner(x), out)[0] is out
        y, count = tuned(out[1:])
        return inner(y), count

    with rt.settings(tune_effort="minimal"):
        for seed in range(6):
            result, count = outer(x := data(7, seed=seed))
            assert (result == np.cumsum(4 * np.cumsum(x)[1:])).all() and count == len(bodies)
            assert bodies[-1] == 2 * x[:2].sum()
    assert len(runs) <= 3


def test_a_tuned_function_whose_result_changes_shape_is_an_error():
    positive = rt.autotune([{"n": 0}])(lambda x, *, n: x[x > 0])
    step = rt.graph(lambda x: ops.sum(positive(x)))
    assert step(np.float32([1, -1, 2])) == 3 and step(np.float32([-1, 4, 2])) == 6
    with pytest.raises(rt.Error, match=r"(?s)another shape.*positive\(x\)"):
        step(np.float32([1, 1, 2]))


def test_a_list_keeps_no_array_or_object_alive():
    step = rt.graph(lambda box, x: plus(box.value, x))
    box, x = Box(data(4)), data(4)
    references = [weakref.ref(each) for each in (box, box.value, x, step(box, x), step(box, x))]
    del box, x
    gc.collect()
    assert [reference() for reference in references] == [None] * 5


def test_a_profile_sees_the_launches_of_a_graph():
    step, x = rt.graph(lambda x: plus(x, x)), data(4)
    step(x), step(x)
    with rt.profile() as profile:
        step(x)
    assert "axpy" in str(profile)


def test_a_fault_in_a_replay_is_raised_and_stops_the_rest():
    @rt.kernel
    def pick(x, at, out):
        out[0] = x[at]

    @rt.graph
    def step(x, at, out):
        pick.over(1)(x, at, out)
        out[1:] = at

    x, out = data(4), np.zeros(2, np.float32)
    step(x, 1, out), step(x, 2, out)
    with pytest.raises(IndexError, match=r"x\[at\]"):
        step(x, 9, out)
    assert out.tolist() == [x[2], 2]


def test_a_slice_may_be_an_argument():
    runs, x = [], data(9)
    step = rt.graph(lambda x, part: runs.append(1) or plus(x[part], x[part]))
    for n in range(3, 9):
        assert np.array_equal(step(x, slice(1, n)).numpy(), 2 * x[1:n])
    assert len(runs) == 1


def test_a_graph_that_has_run_may_be_sent_to_another_process():
    cloudpickle = pytest.importorskip("cloudpickle")
    step, x = rt.graph(lambda x, n: x[n:]), data(4)
    step(x, 1), step(x, 1)
    assert np.array_equal(cloudpickle.loads(cloudpickle.dumps(step))(x, 2), x[2:])


def test_a_recording_frees_each_temporary_as_the_plain_function_does(no_collector):
    @rt.graph
    def chain(x):
        for _ in range(20):
            x = ops.gelu(x, out=rt.empty(x.shape, rt.f32)).reshape(1000, -1)
        return x

    x = np.ones((1000, 1000), np.float32)
    ops.gelu(x)
    tracemalloc.start()
    chain(x)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 6 * x.nbytes


def test_a_graph_records_under_a_profiler():
    x = np.ones(4, np.float32)
    assert cProfile.Profile().runcall(rt.graph(lambda x: ops.sum(x)), x) == 4
