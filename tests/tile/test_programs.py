"""A few of the random tile programs. `programs.py` says how to run more."""

import pytest

from tests.devices import DEVICES
from tests.tile import programs

SEEDS = {"cpu": range(4), "sim": range(4, 8)}


@pytest.mark.parametrize(
    ("device", "seed"), [(device, seed) for device in DEVICES for seed in SEEDS.get(device, [8])]
)
def test_a_random_program_equals_numpy(device, seed):
    programs.check(seed, device)
