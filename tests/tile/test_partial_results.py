"""A reduction covers its whole axis, or says that it does not."""

import numpy as np
import pytest

import rooftile as rt
from rooftile import tile
from rooftile.tile import Levels, Partitioning, Space
from tests.tile.cases import integers, run

X = integers(3, 14)
LEAF = Levels.leaf(m=1, n=4)
SPLITS = {
    "units": LEAF.units(n=4).cubes("m"),
    "turns": LEAF.units_in_turns(n=4).cubes("m"),
    "planes": LEAF.planes(n=4).cubes("m"),
    "groups": LEAF.plane_groups(2, n=4).cubes("m"),
    "runs": LEAF.planes_across(n=2).cubes("m"),
    "cubes": LEAF.cubes("m", "n"),
    "across": LEAF.walk_every("n").cubes("m").across(n=2),
    "stream": LEAF.walk_every("n").cubes("m").shared_by(5),
    "launch": LEAF.launch_units("m", "n", plane_dim=4, planes=2),
}


@rt.function
def leaves(region, depth):
    if depth:
        for inner in region:
            yield from leaves(inner, depth - 1)
    else:
        yield region


def on_leaves(work, levels, depth=None):
    """`work(rows, totals, region, out)`, where `totals` is the region's view of `out`."""

    def kernel(p, x: rt.Tensor, out: rt.Tensor):
        for leaf in leaves(p, depth or len(levels)):
            work(tile.view(x, "m", "n").at(leaf), tile.view(out, "m").at(leaf), leaf, out)

    p = Partitioning(Space(m=3, n=14), levels)
    return run(kernel, p, X, np.zeros(3, "f4"), device="sim")


def by_hand(partial):
    @rt.function
    def work(rows, totals, leaf, out):
        part = rows.load().sum("n", partial=partial)[0]
        rt.atomic_add(out, leaf.origin("m"), part)

    return work


@pytest.mark.parametrize("name", SPLITS)
def test_a_split_axis_is_named_and_its_parts_can_be_added(name):
    with pytest.raises(rt.CompileError, match=r"splits 'n', so this reduces only"):
        on_leaves(by_hand(False), SPLITS[name])

    def added(rows, totals, *_):
        totals.store((rows.load() + 1).sum("n") * 2, combine="add")

    assert on_leaves(added, SPLITS[name]).tolist() == (2 * (X + 1).sum(1)).tolist()


def test_partial_allows_it():
    assert on_leaves(by_hand(True), SPLITS["units"]).tolist() == X.sum(1).tolist()


@rt.function
def through_a_loop(rows, totals, leaf, out):
    total = tile.full(0, rt.f32, m=1, n=4)
    for _ in range(leaf.origin("m") + 1):
        total += rows.load(fill=0)
    out[0] = total.sum("n")[0]


@rt.function
def through_a_branch(rows, totals, leaf, out):
    if rows.load().max("n")[0] > 0:
        out[0] = 1


@rt.function
def through_an_exit(rows, totals, leaf, out):
    if rows.load().min("n")[0] > 0:
        return
    out[0] = 1


@rt.function
def through_local_memory(rows, totals, leaf, out):
    kept = rt.local(1, rt.f32)
    kept[0] = tile.dot(rows.load(), rows.load(), "n")[0]
    out[0] = kept[0]


@rt.function
def to_two_stores(rows, totals, leaf, out):
    part = rows.load()[:, 1:].transpose("n", "m").sum("n")
    totals.store(part, combine="add")
    out[0] = part[0]


@rt.function
def to_a_store_that_keeps_the_axis(rows, totals, leaf, out):
    rows.store(rows.load() / rows.load().sum("n"), combine="separate")


@pytest.mark.parametrize(
    "work",
    [
        *(through_a_loop, through_a_branch, through_an_exit, through_local_memory),
        *(to_two_stores, to_a_store_that_keeps_the_axis),
    ],
)
def test_a_partial_result_is_followed_wherever_it_goes(work):
    with pytest.raises(rt.CompileError, match=r"(?s)units\(n=4\) splits 'n'.*\(.*\"n\"\)"):
        on_leaves(work, SPLITS["units"])


@rt.function
def walking(rows, totals, leaf, out):
    total = tile.full(0, rt.f32, m=1)
    for step in leaf:
        total += rows.at(step).load().sum("n")
    totals.store(total)


def test_a_walks_steps_may_be_reduced():
    levels = LEAF.walk_every("n").cubes("m")
    assert on_leaves(walking, levels, depth=1).tolist() == X.sum(1).tolist()


def test_levels_below_the_tiles_region_do_not_split_it():
    def whole(rows, totals, leaf, out):
        out[leaf.origin("m")] = rows.load().max("n")[0]

    def kernel(p, x: rt.Tensor, out: rt.Tensor):
        for cube in p:
            for unit in cube:
                if unit.origin("n") == 0:
                    whole(tile.view(x, "m", "n").at(cube), None, cube, out)

    p = Partitioning(Space(m=3, n=14), SPLITS["units"])
    assert run(kernel, p, X, np.zeros(3, "f4"), device="sim").tolist() == X.max(1).tolist()


@pytest.mark.parametrize("loaded", [False, True])
@pytest.mark.parametrize(
    "change",
    [lambda t: t.sum("n"), lambda t: t.max("m", partial=True), lambda t: tile.dot(t, t, "n")],
)
def test_through_cannot_reduce(change, loaded):
    def work(rows, *_):
        rows.store(rows.load() if loaded else rows, through=lambda t, _: t - change(t))

    with pytest.raises(rt.CompileError, match="through= sees pieces"):
        on_leaves(work, Levels.leaf(m=1, n=16).cubes("m"))
