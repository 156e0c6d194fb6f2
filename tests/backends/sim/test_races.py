import tracemalloc

import numpy as np
import pytest

import rooftile as rt
from tests.backends.sim.reports import fault


@rt.kernel
def matmul(a: rt.Tensor, b: rt.Tensor, c: rt.Tensor, barriers: rt.Const):
    tile_a = rt.shared((16, 16), rt.f32)
    tile_b = rt.shared((16, 16), rt.f32)
    x, y = rt.unit_pos(0), rt.unit_pos(1)
    row, col = rt.cube_pos(1) * 16 + y, rt.cube_pos(0) * 16 + x
    total = 0.0
    for start in range(0, a.shape[1], 16):
        tile_a[y, x] = a[row, start + x]
        tile_b[y, x] = b[start + y, col]
        if "filled" in barriers:
            rt.sync_cube()
        for k in range(16):
            total += tile_a[y, k] * tile_b[k, x]
        if "used" in barriers:
            rt.sync_cube()
    c[row, col] = total


@pytest.mark.parametrize("device", ["sim", "sim:h100"])
def test_a_tiled_matmul_of_256_cubed_is_right_and_free_of_races(device):
    a, b = np.random.default_rng(0).integers(-8, 8, (2, 256, 256)).astype(np.float32)
    c = np.zeros_like(a)
    with rt.settings(device=device):
        matmul[(16, 16), (16, 16)](a, b, c, "filled used")
    np.testing.assert_array_equal(c, a @ b)


@pytest.mark.parametrize("barriers", ["filled", "used"])
def test_a_matmul_without_either_barrier_races_on_both_lines(barriers):
    a, c = np.ones((2, 32, 32), np.float32)
    text = fault(matmul[(2, 2), (16, 16)], a, a, c, barriers)
    assert "race in shared memory, on element [0, 0] of" in text
    assert "tile_a[y, x] = a[row, start + x]" in text
    assert "total += tile_a[y, k] * tile_b[k, x]" in text


@rt.kernel
def neighbours(out: rt.Tensor, distance: int, barrier: rt.Const):
    board = rt.shared(64, rt.i32)
    unit = rt.unit_pos()
    board[unit] = unit
    barrier()
    out[unit] = board[unit ^ distance]


def test_sync_plane_orders_the_units_of_one_plane_and_no_others():
    out = np.zeros(64, np.int32)
    neighbours[1, 64](out, 31, rt.sync_plane)
    np.testing.assert_array_equal(out, np.arange(64) ^ 31)
    text = fault(neighbours[1, 64], out, 32, rt.sync_plane)
    assert "Unit 32 of cube 0 writes it" in text
    assert "unit 0 of cube 0 reads it" in text


def test_lockstep_alone_orders_nothing_but_a_unit_never_races_with_itself():
    out = np.zeros(64, np.int32)
    assert "race in shared memory, on element [1] of" in fault(
        neighbours[1, 64], out, 1, lambda: None
    )
    neighbours[1, 64](out, 0, lambda: None)
    np.testing.assert_array_equal(out, np.arange(64))


def test_two_units_that_write_the_same_value_race():
    @rt.kernel
    def flag(out: rt.Tensor):
        out[rt.position() // 2] = 1

    text = fault(flag.over(4), np.zeros(2))
    assert "race in global memory, on element [0] of out" in text
    assert "position 0 writes" in text and "position 1 writes" in text


@pytest.mark.parametrize("cubes", [2, 600])
def test_no_barrier_orders_two_cubes_however_far_apart(cubes):
    @rt.kernel
    def relay(x: rt.Tensor):
        if rt.cube_pos() == 0 and rt.unit_pos() == 0:
            x[0] = 1
        rt.sync_cube()
        if rt.cube_pos() == rt.cube_count() - 1 and rt.unit_pos() == 0:
            x[1] = x[0]

    text = fault(relay[cubes, 128], np.zeros(2))
    assert "Unit 0 of cube 0 writes it" in text
    assert f"unit 0 of cube {cubes - 1} reads it" in text


def test_a_barrier_orders_global_memory_within_a_cube():
    @rt.kernel
    def reverse(x: rt.Tensor):
        value = x[rt.cube_pos(), 39 - rt.unit_pos()]
        rt.sync_cube()
        x[rt.cube_pos(), rt.unit_pos()] = value

    x = np.arange(120).reshape(3, 40)
    reverse[3, 40](x)
    np.testing.assert_array_equal(x, np.arange(120).reshape(3, 40)[:, ::-1])


@rt.kernel
def copy(source: rt.Tensor, target: rt.Tensor):
    i = rt.position()
    target[i] = source[i]


def test_arguments_that_overlap_race_through_both_names():
    x = np.arange(9)
    text = fault(copy.over(8), x[:-1], x[1:])
    assert (
        "race in global memory, on element [0] of target" in text
        and "reads it through source" in text
    )


def test_arguments_of_different_types_race_on_the_bytes_they_share():
    x = np.zeros(4, np.uint32)
    assert "race in global memory, on element [1] of target" in fault(
        copy.over(4), x, x.view(np.uint8)[:4]
    )
    copy.over(4)(x, x.view(np.uint8)[3::4])


def test_arguments_that_coincide_or_interleave_do_not_race():
    x = np.arange(8)
    copy.over(8)(x, x)
    copy.over(4)(x[::2], x[1::2])
    assert x.tolist() == [0, 0, 2, 2, 4, 4, 6, 6]


@rt.kernel
def count(total: rt.Tensor, seen: rt.Tensor, peek: bool):
    i = rt.position()
    seen[i] = rt.atomic_add(total, 0, 1)
    if peek and i == 99:
        seen[i] = total[0]


def test_atomics_race_with_plain_accesses_only():
    total, seen = np.zeros(1, np.int32), np.zeros(100, np.int32)
    count.over(100)(total, seen, False)
    assert total[0] == 100 and sorted(seen) == list(range(100))
    assert "atomically updates it" in fault(count.over(100), total, seen, True)


def test_the_shadow_of_a_huge_array_grows_with_what_is_touched():
    @rt.kernel
    def corners(x: rt.Tensor, spread: int):
        x[x.shape[0] - 1 - rt.position() * spread, 0] = 7

    x = np.zeros((70000, 32768), np.uint8)
    tracemalloc.start()
    corners.over(2)(x, 69999)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert x[0, 0] == x[-1, 0] == 7
    assert peak < x.nbytes // 8  # nearly all of it a page table, which stays untouched
    assert "race in global memory, on element [69999, 0] of x" in fault(corners.over(2), x, 0)


SKIP, READ, WRITE, ATOMIC = range(4)
NOTHING, PLANE, CUBE = range(3)


@rt.kernel(plane_dim=4)
def scripted(actions: rt.Tensor, barriers: rt.Tensor, x: rt.Tensor, in_shared: rt.Const):
    cell = rt.shared(1, rt.i32) if in_shared else x
    if in_shared:
        if rt.unit_pos() == 0:
            cell[0] = 0
        rt.sync_cube()
    for step in range(len(actions)):
        action = actions[step, rt.cube_pos(), rt.unit_pos()]
        if action == READ:
            assert cell[0] >= 0
        elif action == WRITE:
            cell[0] = 1
        elif action == ATOMIC:
            rt.atomic_add(cell, 0, 1)
        if barriers[step, rt.cube_pos(), rt.plane_pos()] == PLANE:
            rt.sync_plane()
        if barriers[step, rt.cube_pos(), 0] == CUBE:
            rt.sync_cube()


def any_pair_races(actions, barriers, in_shared):
    """The definition, tried on every pair of accesses."""
    accesses = np.argwhere(actions).tolist()
    for n, (early, cube, unit) in enumerate(accesses):
        for late, other_cube, other in accesses[n + 1 :]:
            if actions[early, cube, unit] == actions[late, other_cube, other] != WRITE:
                continue
            between = barriers[early:late, cube]
            by_plane = unit // 4 == other // 4 and PLANE in between[:, unit // 4]
            ordered = unit == other or by_plane or CUBE in between[:, 0]
            if not (ordered if cube == other_cube else in_shared):
                return True
    return False


@pytest.mark.parametrize("in_shared", [False, True])
def test_random_scripts_race_exactly_when_some_pair_of_accesses_does(in_shared):
    random, verdicts = np.random.default_rng(1), []
    for _ in range(300):
        actions = np.zeros((5, 2, 8), np.int32)
        for step in actions:
            action = random.choice([READ, WRITE, ATOMIC], p=[0.6, 0.25, 0.15])
            for _ in range(1 if action == WRITE else 2):
                step[int(random.random() < 0.06), random.choice([0, 0, 1, 1, 2, 5])] = action
        barriers = random.choice(3, (5, 2, 2), p=[0.2, 0.45, 0.35])
        args = (actions, barriers, np.zeros(1, np.int32), in_shared)
        verdicts.append(any_pair_races(actions, barriers, in_shared))
        if verdicts[-1]:
            assert "race in" in fault(scripted[2, 8], *args)
        else:
            scripted[2, 8](*args)
    assert 50 < sum(verdicts) < 250
