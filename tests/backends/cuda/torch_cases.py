"""Torch's and CuPy's own arrays, streams and graphs. These need a real GPU."""

import pytest
import torch

import rooftile as rt
from rooftile import ops


@rt.kernel
def double(x, out):
    out[rt.position()] = 2 * x[rt.position()]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int64])
def test_tensors_are_used_in_place(dtype):
    x = torch.arange(101, device="cuda").to(dtype)
    for view in (x, x[1:], x[::3]):
        out = torch.empty_like(view)
        double.over(len(view))(view, out)
        assert torch.equal(out, 2 * view)


def test_a_launch_stays_between_two_torch_ops_on_a_side_stream():
    x, out = torch.zeros(2, 1 << 20, device="cuda")
    double.over(len(x))(x, out)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(100_000_000)
        x += 1
        double.over(len(x))(x, out)
        assert (out + 1).eq(3).all()


def test_a_captured_launch_is_replayed():
    x, out = torch.zeros(2, 1000, device="cuda")
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        middle = rt.empty(1000, device="cuda:0")
        double.over(1000)(x, middle)
        double.over(1000)(middle, out)
    for value in (1, 5):
        x.fill_(value)
        graph.replay()
        assert out.eq(4 * value).all()


def test_an_op_is_captured_cold_and_then_tunes_on_tensors():
    x = torch.randn(300, 1000, device="cuda")
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured = ops.softmax(x)
    graph.replay()
    for out in (captured, ops.softmax(x)):
        torch.testing.assert_close(out, x.softmax(-1))


def test_torch_sees_our_arrays():
    x = rt.asarray([1.0, 2.0, 3.0], "cuda:0", dtype=rt.bf16)
    torch.from_dlpack(x[1:]).add_(1)
    assert x.numpy().tolist() == [1, 3, 4]


def test_cupy_arrays_are_used_in_place_on_their_stream():
    cupy = pytest.importorskip("cupy")
    with cupy.cuda.Stream(non_blocking=True):
        x = cupy.arange(1 << 20, dtype="f4")
        out = cupy.empty_like(x)
        double.over(len(x))(x[::-1], out)
        assert (out == 2 * x[::-1]).all()
        with rt.settings(tune_effort="off"):
            assert cupy.array_equal(ops.cumsum(x[:100], 0), x[:100].cumsum())


def test_warm_ops_and_graphs_make_tensors_on_the_current_stream():
    graph = rt.graph(lambda x: ops.softmax(ops.gelu(x)))
    for stream in (torch.cuda.current_stream(), torch.cuda.Stream()):
        with torch.cuda.stream(stream):
            xs = [torch.randn(8, 100 + 4 * (turn % 3), device="cuda") for turn in range(9)]
            for x, got in zip(xs, [graph(x) for x in xs], strict=True):
                torch.testing.assert_close(got, torch.nn.functional.gelu(x).softmax(-1))


def test_a_warm_graph_is_captured_and_its_streams_stay_in_order():
    graph, x = rt.graph(lambda x: ops.gelu(ops.gelu(x))), torch.zeros(1 << 20, device="cuda")
    middle, out = rt.empty(len(x), device="cuda:0"), torch.empty_like(x)
    for _ in range(3):
        double.over(len(x))(graph(x), middle)
        double.over(len(x))(middle, out)
    captured, side = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    with torch.cuda.graph(captured):
        side.wait_stream(first := torch.cuda.current_stream())
        double.over(len(x))(graph(x), middle)
        with torch.cuda.stream(side):
            double.over(len(x))(middle, out)
        first.wait_stream(side)
    for value in (30, 50):
        x.fill_(value)
        captured.replay()
        assert out.eq(4 * value).all()
