"""Whole models: what fuses, frozen weights, training, and `explain`."""

import copy
import gc
import tomllib
import weakref
from importlib.metadata import EntryPoint
from pathlib import Path

import pytest
import torch
from torch import nn

import rooftile as rt
import rooftile.torch as rtt
from rooftile.runtime.observe import counters
from rooftile.torch.compiler import freezing
from rooftile.torch.compiler.backend import backend
from tests.torch.compiler.comparing import compiled

FROZEN = {"options": {"freeze": True}}


@pytest.fixture(autouse=True)
def fresh():
    torch.compiler.reset()
    torch.manual_seed(0)


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.norm = nn.Conv2d(8, 8, 3, padding=1), nn.BatchNorm2d(8)
        self.norm.running_mean.normal_()

    def forward(self, x):
        return (self.norm(self.conv(x)) + x).relu()


class Gated(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(16, 32), nn.Linear(32, 16)

    def forward(self, x):
        return x + self.down(self.up(x).relu())


def fused(explanation):
    return {(row.name, *row.fused) for row in explanation.kernels}


@torch.no_grad()
def test_bias_activation_and_residual_are_epilogues():
    model, x = Gated(), torch.randn(2, 5, 16)
    ours = compiled(model)
    torch.testing.assert_close(ours(x), model(x))
    assert fused(rtt.explain(ours)) == {("matmul", "addmm", "relu"), ("matmul", "addmm", "add")}


@torch.no_grad()
def test_a_batch_norm_is_an_epilogue_and_sees_a_write_through_data():
    model, x = nn.Sequential(Residual()).eval(), torch.randn(2, 8, 6, 6)
    ours = compiled(model)
    for _ in range(2):
        torch.testing.assert_close(ours(x), model(x))
        for tensor in model.state_dict().values():
            tensor.data.mul_(2)
    norm = "_native_batch_norm_legit_no_training"
    assert ("conv", "convolution", norm, "add", "relu") in fused(rtt.explain(ours))


@pytest.mark.parametrize(("kind", "shape"), [(Gated, (3, 16)), (Residual, (2, 8, 6, 6))])
@torch.no_grad()
def test_frozen_weights_follow_each_change_that_torch_records(kind, shape):
    model, other, x = kind().eval(), kind().eval(), torch.randn(shape)
    ours, weight = compiled(model, **FROZEN), next(model.parameters())

    def replace_data():
        weight.data = torch.randn_like(weight)

    def step():
        weight.grad = torch.ones_like(weight)
        torch.optim.SGD([weight], 0.1, fused=True).step()  # which counts no version

    changes = [
        lambda: None,
        lambda: weight[0].mul_(2),
        replace_data,
        step,
        lambda: model.load_state_dict(other.state_dict()),
        lambda: model.load_state_dict(kind().state_dict(), assign=True),
        lambda: (model.train()(x), model.eval()),  # a batch norm's statistics move
    ]
    for change in changes:
        change()
        torch.testing.assert_close(ours(x), model(x))
    torch.testing.assert_close(compiled(other, **FROZEN)(x), other(x))  # on the same graph
    torch.testing.assert_close(ours(x), model(x))


@torch.no_grad()
def test_frozen_convolutions_of_few_pixels_are_products_with_packed_weights():
    wide = nn.Conv2d(3, 32, (3, 2), stride=(2, 1), padding=(1, 2), dilation=(1, 3))
    model, x = nn.Sequential(wide, nn.ReLU(), nn.Conv2d(32, 5, 1)), torch.randn(2, 3, 5, 4)
    found = (ours := compiled(model, **FROZEN))(x)
    torch.testing.assert_close(found, model(x), check_stride=True)
    assert {("matmul", "convolution", "relu"), ("matmul", "convolution")} <= fused(
        rtt.explain(ours)
    )


@torch.no_grad()
def test_graphs_share_packed_weights_and_free_them_with_the_model():
    model = Gated()
    ours = compiled(model, dynamic=False, **FROZEN)
    ours(torch.randn(3, 16)), ours(torch.randn(2, 16))
    assert len(freezing._copies) == 2
    alive = weakref.ref(model.up.weight)
    del model, ours
    gc.collect()
    assert alive() is None and not freezing._copies


def test_training_follows_eager_torch():
    layers = nn.Embedding(20, 16, padding_idx=1), nn.LayerNorm(16), Gated(), nn.Linear(16, 20)
    model, ids = nn.Sequential(*layers), torch.randint(20, (12,))
    twin = copy.deepcopy(model)

    def loss(model):
        return nn.functional.cross_entropy(model(ids), ids)

    ours = compiled(loss, **FROZEN)  # which training ignores
    for each, function in ((model, ours), (twin, loss)):
        optimiser = torch.optim.SGD(each.parameters(), 0.1)
        for _ in range(3):
            optimiser.zero_grad()
            function(each).backward()
            optimiser.step()
    torch.testing.assert_close(model.state_dict(), twin.state_dict())
    found = rtt.explain(ours)
    assert {row.graph for row in found.kernels} == {"forward", "backward"} and not found.fallbacks


@torch.no_grad()
def test_a_new_batch_size_compiles_and_records_nothing():
    model = Gated()
    ours = compiled(model, dynamic=True)
    for rows in (40, 41):
        ours(torch.randn(rows, 16))
    before = counters.copy()
    for rows in (42, 43):
        torch.testing.assert_close(ours(x := torch.randn(rows, 16)), model(x))
    assert counters == before


def test_explain_times_a_call_and_names_each_fallback():
    ours = compiled(lambda x: (x * 2).sort().values.sum(0))
    found = rtt.explain(ours, torch.randn(4, 5))
    assert fused(found) == {("elementwise", "mul"), ("sum", "sum")}
    assert [(row.op, row.calls) for row in found.fallbacks] == [("aten.sort.default", 1)]
    assert 0 < found.fallback_share < 1 and all(row.share > 0 for row in found.kernels)
    assert "there is no rule for it" in str(found)
    with pytest.raises(rt.Error, match="explain needs what torch"):
        rtt.explain(lambda: None)


def test_an_unknown_option_is_named():
    with pytest.raises(Exception, match="but not 'frozen'"):
        compiled(lambda x: x + 1, options={"frozen": True})(torch.ones(2))


def test_the_same_kernels_run_on_a_simulated_gpu():
    def f(x, ids):
        return (x[ids] * x).square().sum(-1) + x.amax(0)[:6]

    x, ids = torch.randn(6, 70), torch.randint(6, (6,))
    with rt.settings(device="sim"):
        torch.testing.assert_close(compiled(f)(x, ids), f(x, ids))


def test_the_entry_point_names_the_back_end():
    project = tomllib.loads((Path(__file__).parents[3] / "pyproject.toml").read_text())["project"]
    target = project["entry-points"]["torch_dynamo_backends"]["rooftile"]
    assert EntryPoint("rooftile", target, "torch_dynamo_backends").load() is backend
