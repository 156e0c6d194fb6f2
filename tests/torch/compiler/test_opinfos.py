"""A few of torch's samples for each kind of rule. `make torch-sweep` runs them all."""

import pytest
import torch

pytest.importorskip("expecttest")

from tests.torch.compiler.opinfos import NAMES, infos_named, problems

QUICK = ["__getitem__", "constant_pad_nd", "fmod", "nn.functional.avg_pool1d"]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", QUICK)
def test_samples_match_eager_torch(name):
    for info in infos_named([name]):
        assert problems(info, torch.float32, 3)[0] == []


def test_the_sweep_names_only_ops_that_torch_has_samples_of():
    assert set(NAMES) == {info.name for info in infos_named(NAMES)}
