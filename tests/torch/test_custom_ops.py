"""`rooftile.torch` against torch's own ops, `opcheck`, `gradcheck` and the compiler."""

import pytest

import rooftile as rt
from tests.ops.streaming import untuned  # noqa: F401

torch = pytest.importorskip("torch")

import rooftile.torch as rtt  # noqa: E402
from rooftile.ops._rows import gradients  # noqa: E402

F = torch.nn.functional


def tensors(*shapes, dtype=torch.float64, grad=True):
    seeded = torch.Generator().manual_seed(0)
    return [torch.randn(s, generator=seeded).to(dtype).requires_grad_(grad) for s in shapes]


def assert_same_with_gradients(ours, theirs, inputs, **tolerance):
    """`theirs` runs in f64."""
    exact = [x.detach().double().requires_grad_() for x in inputs]
    got, want = ours(*inputs), theirs(*exact)
    (grad,) = tensors(got.shape, dtype=got.dtype, grad=False)
    results = got, *torch.autograd.grad(got, inputs, grad)
    wanted = want, *torch.autograd.grad(want, exact, grad.double())
    for result, expected, like in zip(results, wanted, [inputs[0], *inputs], strict=True):
        torch.testing.assert_close(result, expected.to(like.dtype), **tolerance)


PRODUCTS = [
    ((3, 4), (4, 5)),
    ((4,), (4,)),
    ((4,), (2, 4, 5)),
    ((2, 3, 4), (4,)),
    ((2, 3, 4), (4, 5)),
    ((3, 4), (2, 4, 5)),
    ((2, 1, 3, 4), (3, 4, 5)),
    ((3, 0), (0, 5)),
    ((0, 3, 4), (1, 4, 5)),
]


@pytest.mark.parametrize("shapes", PRODUCTS, ids=str)
def test_matmul_has_torchs_values_and_gradients(shapes):
    assert_same_with_gradients(rtt.matmul, torch.matmul, tensors(*shapes))


def test_matmul_has_second_derivatives():
    assert torch.autograd.gradgradcheck(rtt.matmul, tensors(*PRODUCTS[6]), fast_mode=True)


ROWS = {
    "softmax": (rtt.softmax, lambda x: x.softmax(-1), 0),
    "softmax down": (lambda x: rtt.softmax(x, 0), lambda x: x.softmax(0), 0),
    "log_softmax": (rtt.log_softmax, lambda x: x.log_softmax(-1), 0),
    "layer_norm": (rtt.layer_norm, lambda x, w, b: F.layer_norm(x, w.shape, w, b), 2),
    "bare layer_norm": (rtt.layer_norm, lambda x: F.layer_norm(x, x.shape[-1:]), 0),
    "rms_norm": (rtt.rms_norm, lambda x, w: F.rms_norm(x, w.shape, w, 1e-6), 1),
}


@pytest.mark.parametrize("name", ROWS)
@pytest.mark.parametrize("shape", [(2, 9, 37), (37,), (0, 37)], ids=str)
def test_row_ops_have_torchs_values_and_gradients(name, shape):
    ours, theirs, extras = ROWS[name]
    assert_same_with_gradients(ours, theirs, tensors(shape, *[shape[-1:]] * extras))


@pytest.mark.parametrize("name", ROWS)
def test_row_gradients_match_finite_differences(name):
    ours, _, extras = ROWS[name]
    assert torch.autograd.gradcheck(ours, tensors((2, 37), *[(37,)] * extras), fast_mode=True)


def test_a_transposed_input_and_a_broadcast_gradient():
    x, weight = tensors((37, 20), (37,))
    got = torch.autograd.grad(rtt.rms_norm(x.T, weight).sum(), (x, weight))
    want = torch.autograd.grad(F.rms_norm(x.T, (37,), weight, 1e-6).sum(), (x, weight))
    torch.testing.assert_close(got, want)


def test_wide_parameters_of_a_narrow_input_get_wide_gradients():
    (x,), (weight, bias) = (
        tensors((300, 37), dtype=torch.bfloat16),
        tensors(37, 37, dtype=torch.float),
    )
    ours, theirs, _ = ROWS["layer_norm"]
    assert_same_with_gradients(ours, theirs, [x, weight, bias], rtol=None, atol=None)


def test_the_gradient_kernels_are_right_where_a_row_has_many_units():
    x, grad, weight = tensors((3, 70), (3, 70), (70,))
    y, normed = x.softmax(-1), F.layer_norm(x, (70,), weight)
    want = *torch.autograd.grad(y, x, grad), *torch.autograd.grad(normed, (x, weight), grad)
    x, grad, weight, y = (rt.asarray(t.detach().numpy(), "sim") for t in (x, grad, weight, y))
    of_x, shares = gradients.norm_gradient(x, grad, weight, 1e-5, True, True)
    got = (
        gradients.softmax_gradient(y, grad, -1, False).numpy(),
        of_x.numpy(),
        shares.numpy().sum(0),
    )
    torch.testing.assert_close(tuple(map(torch.from_numpy, got)), want)


def turned(*shapes, grad=True):
    """The last two axes are not in memory order, which the result's strides must not follow."""
    return [x.detach().mT.requires_grad_(grad) for x in tensors(*shapes)]


CHECKED = {
    "matmul": lambda: turned((2, 1, 4, 3), (3, 5, 4)),
    "softmax": lambda: [*turned((37, 3)), -1],
    "log_softmax": lambda: [*tensors((3, 37)), 1],
    "layer_norm": lambda: [*tensors((3, 37), 37, 37), 1e-5],
    "rms_norm": lambda: [*turned((37, 20)), *tensors(37), 1e-6],
    "attention": lambda: [*turned((4, 8, 3), (2, 2, 8, 7), (7, 7)), None, True, None],
}


@pytest.mark.parametrize("name", CHECKED)
def test_opcheck(name):
    results = torch.library.opcheck(getattr(torch.ops.rooftile, name), tuple(CHECKED[name]()))
    assert set(results.values()) == {"SUCCESS"}


def test_a_model_compiles_whole_for_any_batch_size():
    def ours(x, weight, gain):
        hidden = rtt.softmax(rtt.matmul(rtt.layer_norm(x, gain, gain), weight))
        return rtt.log_softmax(rtt.rms_norm(hidden, gain))

    def theirs(x, weight, gain):
        hidden = (F.layer_norm(x, (37,), gain, gain) @ weight).softmax(-1)
        return F.rms_norm(hidden, (37,), gain, 1e-6).log_softmax(-1)

    compiled = torch.compile(ours, fullgraph=True, backend="aot_eager", dynamic=True)
    for batch in (2, 4):
        assert_same_with_gradients(compiled, theirs, tensors((batch, 3, 37), (37, 37), 37))


def test_a_second_derivative_of_a_row_op_is_refused():
    (x,) = tensors((2, 37))
    (first,) = torch.autograd.grad(rtt.softmax(x)[0, 0], x, create_graph=True)
    with pytest.raises(RuntimeError, match="no autograd formula"):
        first.sum().backward()


@pytest.mark.parametrize("op", [rtt.rms_norm, rtt.matmul])
def test_a_forward_mode_gradient_is_refused_and_not_zero(op):
    x, weight = tensors((2, 37), (37,), grad=False)
    with torch.autograd.forward_ad.dual_level():
        dual = torch._make_dual(weight, weight.clone(), 0)  # the public one imports TorchScript
        with pytest.raises(rt.Error, match="no forward-mode"):
            op(x, dual)


def test_bad_input_is_the_ops_own_error():
    with pytest.raises(rt.Error, match=r"matmul: .*a has shape \(3, 4\)"):
        rtt.matmul(*tensors((3, 4), (5, 6)))
