"""Tiles whose sizes are chosen at run time."""

import pickle
import random

import numpy as np
import pytest

import rooftile as rt
from rooftile import tile
from rooftile.runtime.observe import counters
from rooftile.tile import Levels, Partitioning, Space
from tests.devices import DEVICES
from tests.tile.cases import LEAF, UNITS, integers, run
from tests.tile.test_placement import visits

STEPS = UNITS.walk(k=3).walk(m=2, n=2).walk_every("k").evened()
LEVELS = [
    STEPS.cubes("m", "n").evened(),
    STEPS.reversed().cubes("n", "m").evened("n").flattened().swizzled(2).reversed("n"),
    STEPS.cubes("m", "n").across(k=3).evened(),
    LEAF.walk(m=3, k=2).walk_every("m", "k").evened().swizzled(2).cubes("n").evened(),
]


@pytest.mark.parametrize("seed", range(40))
def test_each_element_is_visited_once_whatever_the_counts(seed):
    draw, levels = random.Random(seed), LEVELS[seed % len(LEVELS)]
    p = Partitioning(Space(**{axis: draw.randint(0, 30) for axis in "mnk"}), levels)
    p = p.with_counts(**{axis: draw.randint(0, 9) for axis in levels._evened})
    assert (visits(p.all_dynamic() if seed % 3 else p, traced=seed % 2) == 1).all()


@rt.kernel
def note_sizes(p: Partitioning, sizes: rt.Tensor):
    for cube in p:
        sizes[rt.cube_pos(0)] = cube.size("m")


def sizes_of(extent, count):
    levels = Levels.leaf(m=4).walk(m=10).cubes("m").evened()
    p = Partitioning(Space(m=extent), levels).all_dynamic().with_counts(m=count)
    note_sizes[p](sizes := np.zeros(p.cube_count()[0], int))
    return sizes


def test_tiles_are_even_and_so_are_runs_of_them():
    assert sizes_of(208, 8).tolist() == [24, 28] * 4
    assert sizes_of(100, 1).tolist() == [32, 32, 36]  # no more than the levels state
    assert sizes_of(10, 8).tolist() == [4, 4, 2]  # and none empty
    many = sizes_of(70_001, 3000)
    assert many.sum() == 70_001 and many.min() > 0 and {*many[:-1]} == {20, 24}


def test_sizes_and_counts_share_one_kernel():
    sizes_of(1, 1)
    compiled = counters["compiled"]
    for extent, count in [(40, 1), (80, 2), (81, 5), (4000, 0)]:
        assert sizes_of(extent, count).sum() == extent
    assert counters["compiled"] == compiled


def product(p, a, b, c):
    for cube in p:
        out = tile.view(c, "m", "n").at(cube)
        acc = tile.accumulator(out, rt.f32)
        for step, sides in tile.staged(cube, tile.view(a, "m", "k"), tile.view(b, "k", "n")):
            acc.at(step).mma(*sides)
        out.store(acc, combine="add")


@pytest.mark.parametrize(("device", "number"), [*((d, 0) for d in DEVICES), ("sim", 2)])
def test_a_staged_product_takes_evened_tiles(device, number):
    a, b = integers(19, 23), integers(23, 29, seed=1)
    p = Partitioning(Space(m=19, n=29, k=23), LEVELS[number]).with_counts(m=4, k=5)
    assert (run(product, p, a, b, np.zeros((19, 29), "f4"), device=device) == a @ b).all()


def gated(p, a, b, gate, c):
    for cube in p:
        out, lhs = tile.view(c, "m", "n").at(cube), tile.view(a, "m", "k")
        sums, gates = tile.accumulator(out, rt.f32), tile.accumulator(out, rt.f32, zeroed=False)
        gates.store(1)
        sums.mma(lhs, tile.view(b, "k", "n"))
        gates.mma(lhs, tile.view(gate, "k", "n"))
        out.store(sums, through=lambda piece, at, gates=gates: piece * gates.at(at).load())


def test_through_reads_another_accumulator_at_a_row_of_an_edge():
    a, b, gate = integers(11, 5), integers(5, 21, seed=1), integers(5, 21, seed=2)
    levels = Levels.leaf(m=3, n=8).walk(m=2, n=2).walk_every("k").cubes("m", "n").evened()
    p = Partitioning(Space(m=11, n=21, k=5), levels)
    got = run(gated, p, a, b, gate, np.zeros((11, 21), "f4"), device="cpu", plane_dim=1)
    assert (got == (a @ b) * (1 + a @ gate)).all()


def test_counts_are_part_of_the_value():
    p = Partitioning(Space(m=50, n=50, k=9), LEVELS[0]).with_counts(m=9).with_counts(n=6)
    assert pickle.loads(pickle.dumps(p)) == p != p.with_counts(n=7)
    assert p.all_dynamic().cube_count() == (9, 6, 1)
    assert eval(repr(LEVELS[0])) == LEVELS[0]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: UNITS.evened(), "goes on cubes"),
        (lambda: LEAF.walk(m=2).evened(), "goes on cubes"),
        (lambda: LEAF.cubes("m").evened("n"), "unknown axis"),
        (lambda: LEAF.cubes("m").evened().across(m=2), "can't be evened"),
        (lambda: STEPS.cubes("m", "n").shared_by(2), "can't be evened"),
        (lambda: STEPS.cubes("m", "n").across(k=2).interleaved(), "can't be evened"),
        (lambda: Partitioning(Space(m=1, n=1, k=1), STEPS).with_counts(m=2), "'m' is not"),
        (lambda: Partitioning(Space(m=1, n=1, k=1), STEPS).with_counts(k=1.5), "must be an int"),
    ],
)
def test_what_cannot_be_evened_is_refused(make, message):
    with pytest.raises(rt.InvalidConfig, match=message):
        make()
