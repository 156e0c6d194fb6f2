"""The melting crystal, beside a sum over all pairs and the laws of motion."""

import numpy as np
import pytest

import rooftile as rt
from examples import molecules


def all_pairs(place, width):
    """Each atom's force, and the mean potential energy."""
    ways = place[:, None] - place
    ways -= width * np.rint(ways / width)
    squared = (ways**2).sum(axis=-1)
    np.fill_diagonal(squared, np.inf)
    felt = squared < molecules.REACH**2
    strength = felt * (48 * squared**-7 - 24 * squared**-4)
    energy = felt * (4 * (squared**-6 - squared**-3) - molecules.ENERGY_AT_REACH)
    return (strength[..., None] * ways).sum(axis=1), energy.sum() / 2 / len(place)


@pytest.mark.parametrize(("side", "kept"), [(7, 1.0), (12, 0.05)], ids=["dense", "empty cells"])
def test_the_cell_list_finds_the_force_of_all_pairs(side, kept):
    random, width = np.random.default_rng(0), 1.1 * side
    place = 1.1 * np.indices((side,) * 3).reshape(3, -1).T + random.uniform(-0.1, 0.1, (side**3, 3))
    place = random.permutation(place)[: int(kept * side**3)]
    simulation = molecules.Simulation(place, 0 * place, width)
    force, potential = all_pairs(place, width)
    np.testing.assert_allclose(simulation.by_name(simulation.force), force, atol=2e-3)
    assert simulation.energies() == pytest.approx([0, potential], abs=1e-4)


def test_energy_and_momentum_are_kept_as_the_crystal_melts():
    simulation = molecules.crystal(5)
    before = simulation.energies()
    for _ in range(200):
        simulation.advance()
    after = simulation.energies()
    assert after[0] < 0.6 * before[0] and after.sum() == pytest.approx(before.sum(), abs=2e-3)
    np.testing.assert_allclose(simulation.atoms.velocity.numpy().mean(axis=1), 0, atol=1e-5)


def test_a_run_repeats_bit_for_bit_with_any_number_of_threads(capsys):
    fingerprints = []
    for threads, steps in ((1, "6"), (2, "6"), (5, "6"), (2, "5")):
        with rt.settings(threads=threads):
            molecules.main(
                ["--side", "17", "--steps", steps]
            )  # enough for threads to share the sort
        fingerprints.append(capsys.readouterr().out.split()[-1])
    assert len({*fingerprints[:3]}) == 1 and fingerprints[3] != fingerprints[0]
