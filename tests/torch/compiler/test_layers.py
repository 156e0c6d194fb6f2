"""torch's own layers are lowered, also those that it runs as one op in inference."""

import pytest
import torch
from torch import nn

from tests.torch.compiler.comparing import check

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


def test_a_recurrent_cell_and_a_normalised_weight():
    cell, linear = nn.GRUCell(8, 8), nn.utils.parametrizations.weight_norm(nn.Linear(8, 8))
    check(lambda x: cell(linear(x), x), torch.randn(3, 8))


@pytest.mark.parametrize(("shape", "dim"), [((3,), 0), ((3, 2, 4), 0), ((3, 2, 4), 2)])
def test_a_weight_is_normalised_along_each_axis_but_one(shape, dim):
    lengths = torch.randn([n if axis == dim else 1 for axis, n in enumerate(shape)])
    check(lambda v, g: torch._weight_norm(v, g, dim), torch.randn(shape), lengths, lowered=False)


def test_a_slice_is_filled_and_a_remainder_keeps_the_sign_of_zero():
    def f(x):
        y = x.clone()
        y[3:] = 7
        return 1 / (y % 2), 1 / (x % -2)

    # An older torch may not describe the constant, which is then left to it.
    check(f, torch.tensor([-0.0, -2, 4, -1.5, 0]), lowered=torch.__version__ >= "2.13")
