"""Partitionings in a kernel: who visits what, and which accesses are masked."""

import numpy as np
import pytest

import rooftile as rt
from rooftile import tile
from rooftile.backends.sim.tracing import trace
from rooftile.tile import Level, Levels, Partitioning, Scope, Space
from tests.devices import DEVICES
from tests.tile.cases import LEVELS, SPACE, WALKED, on_devices, random_partitioning, run

ROWS = Levels.leaf(m=1, n=4).units(m=4).cubes("m", "n")


@rt.function
def leaves(region, levels):
    if not levels:
        yield region
        return
    for inner in region:
        yield from leaves(inner, levels - 1)


@rt.function
def mark(region, visits):
    for m in range(region.size("m")):
        for n in range(region.size("n")):
            for k in range(region.size("k")):
                at = region.origin("m") + m, region.origin("n") + n, region.origin("k") + k
                rt.atomic_add(visits, at, 1)


def by_hand(p, visits: rt.Tensor):
    for leaf in leaves(p, len(p.levels)):
        mark(leaf, visits)


def by_store(p, visits: rt.Tensor):
    tile.view(visits, "m", "n", "k").at(p).store(1, combine="add")


def zeros(p):
    return np.zeros(tuple(p.space.values()), "i4")


def holders(p):
    """The units that hold each leaf, where no level tells them apart."""
    group = p.level_distributed(Scope.PLANE_GROUP)
    return (group.group_size if group else 1) * (1 if p.level_distributed(Scope.UNIT) else 4)


@on_devices(LEVELS)
def test_every_builder_call_visits_each_element_once(device, name):
    p = Partitioning(SPACE, LEVELS[name]).dynamic(*"mnk"[: len(name) % 4])
    assert (run(by_store, p, zeros(p), device=device) == 1).all()


@pytest.mark.parametrize("seed", range(12))
def test_loops_over_any_levels_give_each_leaf_to_its_holders_once(seed):
    p = random_partitioning(seed)
    assert (run(by_hand, p, zeros(p)) == holders(p)).all()


@pytest.mark.parametrize("device", DEVICES)
def test_a_kernel_walks_levels_of_its_own(device):
    def kernel(p, visits: rt.Tensor):
        for slab in p.over(Level.every(k=5)):
            for cube in slab:
                for part in cube.over(Level.every(n=2, k=3)):
                    if rt.unit_pos() == 0:
                        mark(part, visits)

    p = Partitioning(SPACE, Levels.leaf(m=4, n=5, k=9).cubes("m", "n")).dynamic("m")
    assert (run(kernel, p, zeros(p), device=device) == 1).all()


def test_an_interleaved_region_counts_only_its_own_elements():
    def kernel(p, sizes: rt.Tensor):
        for cube in p:
            if rt.unit_pos() == 0:
                sizes[cube.share("k")[0]] = cube.size("k")

    levels = Levels.leaf(k=4).walk_every("k").cubes().across(k=3).interleaved("k")
    assert run(kernel, Partitioning(Space(k=18), levels), np.zeros(3, "i4")).tolist() == [8, 6, 4]


@pytest.mark.parametrize("device", DEVICES)
def test_surplus_workers_reach_barriers_and_touch_nothing(device):
    def kernel(p, out: rt.Tensor):
        board = rt.shared(rt.cube_dim(), rt.i32)
        board[rt.unit_pos()] = -1
        rt.sync_cube()
        for plane in p:
            board[rt.unit_pos()] = plane.origin("m")
            rt.sync_cube()
            if rt.lane() == 0:
                out[plane.origin("m")] = board[(rt.unit_pos() + rt.plane_dim()) % rt.cube_dim()]

    p = Partitioning(Space(m=5), Levels.leaf().launch_planes("m", planes=3))
    assert run(kernel, p, np.zeros(5, "i4"), device=device).tolist() == [1, 2, 0, 4, -1]


def copy(p, x: rt.Tensor, out: rt.Tensor):
    tile.view(out, "m", "n").at(p).store(tile.view(x, "m", "n"))


def masked_loads(m, n):
    """Whether each vector load that ran had a mask."""
    p = Partitioning(Space(m=m, n=n), ROWS)
    x = np.arange(m * n, dtype="f4").reshape(m, n)
    with trace() as events:
        assert (run(copy, p.all_dynamic(), x, np.zeros_like(x)) == x).all()
    return {len(event.op.args) > 2 for event in events if event.op.kind == "load"}


def test_only_tiles_that_overhang_are_masked():
    assert masked_loads(8, 8) == {False}
    assert masked_loads(7, 8) == {False}  # whole rows are left out, and no vector is cut
    assert masked_loads(8, 7) == {False, True}
    assert masked_loads(8, 3) == {True}


def test_sizes_that_overhang_alike_share_a_kernel():
    def ir(m, n):
        p = Partitioning(Space(m=m, n=n), ROWS)
        x = np.zeros((m, n), "f4")
        return rt.kernel(copy)[p.all_dynamic()].compile(x, x, target="sim").ir

    assert ir(5, 8) == ir(9, 16) != ir(8, 8)


@pytest.mark.parametrize("device", DEVICES)
def test_a_tensor_smaller_than_the_space_is_a_fault_and_nothing_is_written(device):
    p = Partitioning(Space(m=4, n=8), ROWS)
    x, out = (
        rt.asarray(np.ones((4, 7), "f4"), device=device),
        rt.zeros((4, 8), rt.f32, device=device),
    )
    with pytest.raises(IndexError, match="has 7 elements along 'n', and the space 8"):
        rt.kernel(copy)[p](x, out)
        out.numpy()
    assert not out.numpy().any()


def test_the_levels_answer_queries_in_a_kernel():
    def kernel(p, out: rt.Tensor):
        if rt.unit_pos() == 0 and rt.cube_pos() == 0:
            out[0], out[1], out[2] = p.leaf()["n"], p.planes_per_cube(), p.space["m"]

    p = Partitioning(SPACE, WALKED.filled_by(1).cubes("m", "n")).all_dynamic()
    assert run(kernel, p, np.zeros(3, "i4")).tolist() == [3, 3, 11]
