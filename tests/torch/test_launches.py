"""A plain launch keeps autograd honest."""

import pytest

import rooftile as rt
from rooftile import ops

torch = pytest.importorskip("torch")


@rt.kernel
def double(x: rt.Tensor, out: rt.Tensor):
    i = rt.unit_pos()
    if i < x.shape[0]:
        out[i] = 2 * x[i]


@rt.struct
class Pair:
    x: rt.Tensor
    out: rt.Tensor


@rt.kernel
def double_pair(pair: Pair):
    pair.out[rt.position()] = 2 * pair.x[rt.position()]


@rt.autotune([{"units": 4}, {"units": 8}])
def tuned_double(x, out, *, units):
    double[1, units](x, out)


WRITERS = {
    "launch": lambda x, out: double[1, 4](x, out),
    "over, in a struct": lambda x, out: double_pair.over(4)(Pair(x, out)),
    "tuned": tuned_double,
    "op": lambda x, out: ops.matmul(x[None], 2 * torch.eye(4, dtype=x.dtype), out=out[None]),
}
every_writer = pytest.mark.parametrize("write", WRITERS.values(), ids=WRITERS)


@every_writer
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_write_is_seen_by_autograd_and_a_read_is_not(write, dtype):
    x, out = torch.ones(4, dtype=dtype), torch.ones(4, dtype=dtype)
    weight = torch.ones(4, dtype=dtype, requires_grad=True)
    for _ in range(3):  # later launches take a shorter path
        read, stale = (weight * x).sum(), (weight * out).sum()
        write(x, out)
        assert out.tolist() == [2] * 4
        read.backward()
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            stale.backward()


@every_writer
def test_a_leaf_that_needs_gradients_is_written_only_while_they_are_off(write):
    arguments = torch.ones(4), torch.zeros(4, requires_grad=True)
    for _ in range(2):
        with pytest.raises(rt.Error, match="requires grad"):
            write(*arguments)
        assert not arguments[1].any()
        with torch.no_grad():
            write(*arguments)
            assert arguments[1].tolist() == [2] * 4
            arguments[1].zero_()


def test_an_inference_tensor_can_be_written():
    with torch.inference_mode():
        x = torch.ones(4)
        double[1, 4](x, x)
    assert x.tolist() == [2] * 4
