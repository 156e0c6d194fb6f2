from dataclasses import replace

import pytest

from tests.devices import DEVICES
from tests.differential import accesses, gradients, python_numbers, run, updates
from tests.differential.generator import generate

BATCH = 10
# A device that compiles takes about ten times as long as the simulator over each kernel.
SEEDS = {"sim": 300, "cpu": 40}
BATCHES = [
    (device, first) for device in DEVICES for first in range(0, SEEDS.get(device, 20), BATCH)
]


@pytest.mark.parametrize(("device", "first"), BATCHES)
def test_random_kernels_mean_what_they_mean_in_cpython(first, device, tmp_path):
    for seed in range(first, first + BATCH):
        case = generate(seed, wide=run.has_64_bits(device) and seed % 5 > 0)
        found = run.failure(case, device, tmp_path)
        assert not found, run.report(case, device, found)


@pytest.mark.parametrize("device", [device for device in SEEDS if device in DEVICES])
def test_random_python_numbers_are_right_or_a_fault(device, tmp_path):
    seeds = range(max(100, SEEDS[device]))
    outcomes = [python_numbers.outcome(seed, device, tmp_path) for seed in seeds]
    assert outcomes.count("right") > 0.75 * len(outcomes)
    assert "fault" in outcomes


@pytest.mark.parametrize("seed", range(16))
def test_random_access_patterns_mean_the_same_under_each_strategy(seed, tmp_path):
    found = accesses.failure(accesses.generate(seed), accesses.STRATEGIES, tmp_path)
    assert not found, found


@pytest.mark.parametrize("seed", range(18))
def test_random_updates_mean_the_same_under_each_strategy(seed, tmp_path):
    case = updates.generate(seed)
    expected, strategies = updates.in_cpython(case), list(updates.STRATEGIES)
    updates.check(case, expected, tmp_path)
    with updates.dealt(strategies[seed % len(strategies)], seed=seed):
        updates.check(case, expected, tmp_path)


@pytest.mark.parametrize("device", [device for device in DEVICES if device != "cpu"])
def test_random_updates_mean_the_same_on_gpus(device, tmp_path):
    for seed in range(100, 106):
        case = updates.generate(seed, wide=False)
        updates.check(case, updates.in_cpython(case), tmp_path, device)


@pytest.mark.parametrize(
    ("device", "first", "count"), [("sim", 0, 12), ("sim", 12, 12), ("cpu", 24, 4)]
)
def test_random_gradients_agree_with_finite_differences(device, first, count, tmp_path):
    for seed in range(first, first + count):
        found = gradients.failure(case := gradients.generate(seed), device, tmp_path)
        assert not found, f"seed {seed}: {found}\n{case.source}"


@pytest.mark.parametrize("seed", [272, 418, 442])
def test_gradients_through_exits_in_loops(seed, tmp_path):
    assert not gradients.failure(gradients.generate(seed), "sim", tmp_path)


def test_a_seed_always_gives_the_same_kernel():
    assert generate(7) == generate(7) != generate(8)


def test_a_difference_is_found_and_shrunk_to_its_line(tmp_path):
    case = generate(3)
    planted = "    log[i] += int(hasattr(rt, 'Error'))\n"  # the oracle's `rt` has no such name
    smallest = run.shrink(replace(case, source=case.source + planted), "sim", tmp_path)
    assert run.failure(smallest, "sim", tmp_path)[0] == "a wrong result"
    assert planted in smallest.source
    assert len(smallest.source.splitlines()) <= 6
