"""Seeded random products of tiles on matrix instructions, in which one result feeds the next."""

import random

import numpy as np
import pytest

import rooftile as rt
from rooftile import tile
from rooftile.tile import Levels, Partitioning, Space
from tests.tile.primitives.cases import H100


@rt.kernel
def products(p, a, b, c, out, second: rt.Const):
    a, b = tile.view(a, "m", "k"), tile.view(b, "k", "n")
    for cube in p:
        total = tile.full(1, c.dtype, **cube.shape("m", "n"))
        for step in cube:
            total += tile.dot(a.at(step).load(), b.at(step).load(), "k", tf32=True)
        tile.view(c, "m", "n").at(cube).store(total)
        small = (total % 5 + 1).astype(a.dtype)  # not 0 in its padding
        for step in cube:
            if second == "turned":
                sums = tile.dot(small, a.at(step).load(), "m", tf32=True)
                tile.view(out, "k", "n").at(step).store(sums, combine="add")
            else:
                sides = (small, b.at(step).load() + 1)[:: 1 if second == "left" else -1]
                tile.view(out, "m", "k").at(step).store(tile.dot(*sides, "n", tf32=True))


def random_partitioning(draw, itemsize):
    leaf = {"n": draw.choice([16, 32, 48, 64]), "k": draw.choice([64, 128]) // itemsize}
    if draw.random() < 0.5:
        counts, leaf["m"] = draw.choice([{"m": 1}, {"m": 2}, {"n": 2}]), 64
        levels = Levels.leaf(**leaf).plane_groups(4, **counts)
    else:
        counts = draw.choice([{"m": 1}, {"m": 3}, {"n": 2}, {"m": 2, "n": 2}, {"k": 2}])
        leaf["m"] = draw.choice([16, 32])
        levels = Levels.leaf(**leaf).planes(**counts)
    m, n, k = (leaf[axis] * counts.get(axis, 1) for axis in "mnk")
    space = Space(m=draw.randint(1, m + 20), n=draw.randint(1, n), k=draw.randint(1, 2 * k + 5))
    return Partitioning(space, levels.walk_every("k").cubes("m"))


@pytest.mark.parametrize("seed", range(8))
def test_products_are_exact_on_small_ints(seed):
    draw, numbers = random.Random(seed), np.random.default_rng(seed)
    dtype = [rt.f16, rt.bf16, rt.i8, rt.f32][seed % 4]
    p, second = random_partitioning(draw, dtype.itemsize), ["left", "right", "turned"][seed % 3]
    m, n, k = p.space.values()
    a, b = (numbers.integers(-2, 3, shape) for shape in [(m, k), (k, n)])
    given = [x.astype(dtype.dtype, order=draw.choice("CF")) for x in (a, b)]
    shapes = (m, n), (k, n) if second == "turned" else (m, k)
    c, out = (np.zeros(shape, "i4" if dtype is rt.i8 else "f4") for shape in shapes)
    with rt.settings(device=H100):
        products[p](*given, c, out, second)
        assert "mma" in products[p].compile(*given, c, out, second).ir
    np.testing.assert_array_equal(c, a @ b + 1)
    small = (a @ b + 1) % 5 + 1
    np.testing.assert_array_equal(out, a.T @ small if second == "turned" else small @ (b + 1).T)
