"""A few of the random tile programs. `programs.py` says how to run more."""

import pytest

from tests.devices import DEVICES
from tests.tile import programs

SEEDS = {"cpu": [0, 2, 3], "sim": [4, 6]}


@pytest.mark.parametrize(
    ("device", "seed"), [(device, seed) for device in DEVICES for seed in SEEDS.get(device, [8])]
)
def test_a_random_program_equals_numpy(device, seed):
    programs.check(seed, device)


def test_a_loop_settles_in_which_two_ragged_tiles_trade_places():
    programs.check(11, "sim", small=True)
