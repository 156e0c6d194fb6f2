"""torch's own layers are lowered, also those that it runs as one op in inference."""

import pytest
import torch
from torch import nn

from tests.torch.compiler.comparing import assert_same, check, compiled, left_to_torch, run

PADDING = torch.tensor([[0, 0, 0, 1, 1], [0] * 5, [1] * 5]).bool()
FUTURE = torch.ones(5, 5).triu(1).bool()


@pytest.fixture(autouse=True)
def inference():
    torch.compiler.reset()
    torch.manual_seed(0)
    with torch.no_grad():
        yield


def with_random_weights(layer):
    for weight in layer.parameters():
        weight.normal_(std=0.5)
    return layer.eval()


@pytest.mark.parametrize(
    ("options", "masks"),
    [
        ({}, (None, PADDING)),
        ({"norm_first": True, "activation": "gelu"}, (FUTURE, PADDING)),
        ({}, ()),
    ],
)
def test_an_encoder_layer(options, masks):
    layer = with_random_weights(nn.TransformerEncoderLayer(8, 2, 16, batch_first=True, **options))
    check(lambda x: layer(x, *masks), torch.randn(3, 5, 8))


@pytest.mark.parametrize("options", [{}, {"need_weights": False}, {"average_attn_weights": False}])
def test_multi_head_attention(options):
    layer = with_random_weights(nn.MultiheadAttention(8, 2, batch_first=True))
    x = torch.randn(3, 5, 8)
    ours = compiled(lambda x: layer(x, x, x, PADDING[[0, 1, 0]], **options), fullgraph=True)
    assert_same(run(ours, [x]), run(lambda x: layer(x, x, x, PADDING[[0, 1, 0]], **options), [x]))
    assert not left_to_torch(ours)


def test_a_recurrent_cell_and_a_normalised_weight():
    cell, linear = nn.GRUCell(8, 8), nn.utils.parametrizations.weight_norm(nn.Linear(8, 8))
    check(lambda x: cell(linear(x), x), torch.randn(3, 8))


def test_a_slice_is_filled_and_a_remainder_keeps_the_sign_of_zero():
    def f(x):
        y = x.clone()
        y[3:] = 7
        return 1 / (y % 2), 1 / (x % -2)

    check(f, torch.tensor([-0.0, -2, 4, -1.5, 0]))
