"""The gradients of ops, on a tape and in torch, beside those of torch's own ops."""

import numpy as np
import pytest
import torch
from torch.nn import functional

import rooftile as rt
from rooftile import ops

CASES = {
    "matmul": (
        lambda a, b, bias: ops.matmul(a, b, bias=bias),
        lambda a, b, bias: a @ b + bias,
        [(2, 3, 4), (4, 5), (5,)],
    ),
    "matmul of a vector": (ops.matmul, torch.matmul, [(4,), (2, 4, 5)]),
    "matmul by a vector": (ops.matmul, torch.matmul, [(3, 4), (4,)]),
    "softmax": (lambda x: ops.softmax(x, 0), lambda x: x.softmax(0), [(3, 4)]),
    "log_softmax": (ops.log_softmax, lambda x: x.log_softmax(-1), [(3, 4)]),
    "layer_norm": (
        ops.layer_norm,
        lambda x, *scales: functional.layer_norm(x, (4,), *scales),
        [(3, 4), (4,), (4,)],
    ),
    "rms_norm": (ops.rms_norm, lambda x: functional.rms_norm(x, (4,), eps=1e-6), [(3, 4)]),
    "attention": (
        lambda q, k, v, mask: ops.attention(q, k, v, mask=mask),
        lambda *given: functional.scaled_dot_product_attention(*given, enable_gqa=True),
        [(4, 3, 8), (2, 5, 8), (2, 5, 8), (3, 5)],
    ),
    "sum": (ops.sum, torch.sum, [(3, 4)]),
    "mean": (lambda x: ops.mean(x, (0, -1)), lambda x: x.mean((0, -1)), [(2, 3, 4)]),
    "cumsum": (lambda x: ops.cumsum(x, -1), lambda x: x.cumsum(-1), [(3, 4)]),
    "gelu": (ops.gelu, functional.gelu, [(3, 4)]),
    "gelu by tanh": (lambda x: ops.gelu(x, "tanh"), torch.nn.GELU("tanh"), [(3, 4)]),
    "sort": (lambda x: ops.sort(x, 0), lambda x: x.sort(0).values, [(5, 2)]),
    "sort, descending": (
        lambda x: ops.sort(x, 0, descending=True),
        lambda x: x.sort(0, descending=True).values,
        [(5, 2)],
    ),
    "irfft, padded": (
        lambda x: ops.irfft(ops.fft(x), 10),
        lambda x: torch.fft.irfft(torch.fft.fft(x), 10),
        [(2, 4)],
    ),
    "fft, cropped": (lambda x: ops.fft(x, 4), lambda x: torch.fft.fft(x, 4), [(2, 6)]),
    "ifft, padded": (
        lambda x: ops.ifft(ops.fft(x), 6),
        lambda x: torch.fft.ifft(torch.fft.fft(x), 6),
        [(2, 4)],
    ),
    "rfft and irfft": (
        lambda x: ops.irfft(ops.irfft(ops.rfft(x, 5), 4), 5),
        lambda x: torch.fft.irfft(torch.fft.irfft(torch.fft.rfft(x, 5), 4), 5),
        [(2, 6)],
    ),
}


@rt.kernel
def weigh(x, weights, loss):
    at = rt.position()
    loss[0] += (x[at] * weights[at]).real


@pytest.mark.parametrize("name", CASES)
def test_an_op_has_torchs_gradient(name):
    op, twin, shapes = CASES[name]
    torch.manual_seed(0)
    given = [torch.randn(shape, requires_grad=True) for shape in shapes]
    weights = torch.randn_like(result := twin(*given))
    expected = torch.autograd.grad((result * weights).real.sum(), given)
    got = torch.autograd.grad((op(*given) * weights).real.sum(), given)
    torch.testing.assert_close(got, expected, atol=1e-4, rtol=1e-4)

    arrays, loss = [x.detach().numpy() for x in given], np.zeros(1, np.float32)
    with rt.Tape() as tape:
        weigh.over(tuple(weights.shape))(op(*arrays), weights.numpy(), loss)
    for got, wanted in zip(tape.gradient(loss, arrays), expected, strict=True):
        np.testing.assert_allclose(got, wanted, atol=1e-4, rtol=1e-4)


def test_an_op_may_work_in_place():
    x = torch.randn(3, 4, requires_grad=True)
    y = 2 * x
    assert ops.log_softmax(y, out=y) is y
    got, expected = (torch.autograd.grad(z[:, 0].sum(), x) for z in (y, (2 * x).log_softmax(-1)))
    torch.testing.assert_close(got, expected)


def test_positions_and_draws_are_constants_and_other_ops_are_refused():
    x = torch.arange(4.0, requires_grad=True)
    assert ops.argmax(x) == 3
    with pytest.raises(rt.LaunchError, match=r"ops.prod has no gradient.*torch.no_grad"):
        ops.prod(x)
    with pytest.raises(rt.LaunchError, match="no gradient with an epilogue"):
        ops.matmul(x, x, epilogue=rt.exp)

    source = np.ones((3, 4), np.float32)
    with rt.Tape() as tape:
        copy = ops.cumsum(source, -1)
        ops.uniform((2, 4), seed=0, out=copy[1:])
        loss = ops.sum(copy)
    assert tape.gradient(loss, source).tolist() == [[4, 3, 2, 1], [0] * 4, [0] * 4]
