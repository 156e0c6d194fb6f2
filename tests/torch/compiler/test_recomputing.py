"""What the backward pass computes again is what the forward pass computed."""

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

from tests.torch.compiler.comparing import check, compiled


@pytest.fixture
def x():
    torch.compiler.reset()
    torch.manual_seed(0)
    return torch.randn(4, requires_grad=True)


@pytest.mark.parametrize(
    "draw",
    [
        torch.randn_like,
        lambda x: torch.randint_like(x, 99),
        lambda x: torch.empty_like(x).uniform_(),
        lambda x: torch.zeros(4).normal_(),
        lambda x: torch.zeros(4).exponential_(),
    ],
)
def test_two_draws_that_look_alike_are_not_merged(x, draw):
    check(lambda x: (x * draw(x), x * draw(x)), x, lowered=False)


@pytest.mark.parametrize("read", [lambda b: b[0].clone(), lambda b: b.unbind()[1] + 1])
def test_a_buffer_may_change_after_it_was_read(x, read):
    def loss(x, buffer):
        return (x * read(buffer)).sin()

    def loss_and_change(x, buffer):
        return loss(x, buffer), buffer.add_(1)

    buffer = torch.randn(2, 4)
    check(loss_and_change, x, buffer)
    expected, found = torch.autograd.grad(loss(x, buffer).sum(), x), compiled(loss)(x, buffer)
    buffer.add_(1)
    torch.testing.assert_close(torch.autograd.grad(found.sum(), x), expected)


def test_a_checkpoint_keeps_only_its_input_and_draws_the_same_again(x):
    def f(x):
        return checkpoint(lambda x: F.dropout(x.exp(), 0.5).sin(), x, use_reentrant=False)

    result = check(f, x, lowered=False)(x)
    saved = result.grad_fn.saved_tensors
    assert [t.data_ptr() for t in saved if t.is_floating_point()] == [x.data_ptr()]


def test_a_graph_can_be_retained_after_a_backward_pass_that_retained_none(x):
    def f(x):
        return x.softmax(0).softmax(0).square().sum()

    ours, expected = check(f, x), torch.autograd.grad(f(x), x)
    loss = ours(x)
    for _ in range(2):
        torch.testing.assert_close(torch.autograd.grad(loss, x, retain_graph=True), expected)
