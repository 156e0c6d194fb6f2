"""A fault in a kernel with primitives. These run on "cuda:0": an H100, or the stand-in.

The stand-in complains if a team is not whole at a matrix instruction, if a cube ends with a copy in
flight, or if a barrier gets an arrival too many. It would crash at a wild address.
"""

import numpy as np
import pytest

import rooftile as rt
from rooftile import tile
from rooftile.tile import Levels, Partitioning, Reader, Space, primitives

FAR = 1 << 40


@pytest.fixture(autouse=True)
def hopper(request, monkeypatch):
    if "wgmma.f16" not in rt.device("cuda:0").properties.matrix_instructions:
        pytest.skip("this GPU has no plane groups")
    if "stand_in" in request.fixturenames:
        monkeypatch.setattr(request.getfixturevalue("stand_in"), "plays_ptx", True)


def put(x):
    return rt.asarray(np.asarray(x), "cuda:0")


def with_one(count, unit, value):
    return put(np.where(np.arange(count) == unit, value, 0))


@rt.function
def plane_product(stage, row):
    lhs = primitives.load_matrices(stage, (row, 0))
    return primitives.mma("f16", lhs, lhs[:2], rt.vector([rt.f32(0)] * 4))[0]


@rt.function
def group_product(stage, row):
    sums = rt.local(4, rt.f32)
    for i in rt.unroll(range(4)):
        sums[i] = 0
    primitives.group_fence()
    primitives.group_mma("f16", sums, stage, (row, 0), stage, (0, 0))
    primitives.group_commit()
    primitives.group_wait()
    return sums[0]


@pytest.mark.parametrize("product", [plane_product, group_product], ids=["plane", "group"])
def test_a_failed_unit_stays_with_its_team_and_writes_nothing(product):
    @rt.kernel
    def gather(x, places, rounds, out, product: rt.Const):
        stage, unit = primitives.swizzled((64, 64), rt.f16), rt.unit_pos()
        if unit % 3 == 1:
            stage[unit % 64, 0] = x[places[unit]]
        primitives.fence_shared()
        rt.sync_cube()
        total = rt.f32(0)
        for _ in range(rounds[0]):  # which a failed unit must still read
            total += product(stage, 0)
        out[unit] = 1 + (total > 0)

    x, out = rt.zeros(9, rt.f16, "cuda:0"), rt.zeros(128, rt.i32, "cuda:0")
    for place in (9, FAR, -FAR):
        gather[1, 128](x, with_one(128, 37, place), put([3]), out, product)
        with pytest.raises(IndexError, match=str(place)):
            rt.synchronize()
        assert np.flatnonzero(out.numpy() == 0).tolist() == [37]
    gather[1, 128](x, with_one(128, 37, 8), put([3]), out, product)
    assert out.numpy().all()


@pytest.mark.parametrize("product", [plane_product, group_product], ids=["plane", "group"])
def test_a_place_outside_a_stage_is_not_touched(product):
    @rt.kernel
    def at(row, out, product: rt.Const):
        stage = primitives.swizzled((64, 64), rt.f16)
        out[rt.unit_pos()] = product(stage, row)

    for row in (64, -8, 1 << 20):
        at[1, 128](row, rt.zeros(128, rt.f32, "cuda:0"), product)
        with pytest.raises(IndexError):
            rt.synchronize()


def test_a_failed_unit_waits_for_its_copies():
    @rt.kernel
    def fetch(x, places):
        stage, unit = primitives.swizzled((32, 32), rt.f32), rt.unit_pos()
        primitives.async_copy(stage, (unit, 0), x, 0)
        primitives.async_copy(stage, (unit, 4), x, places[unit])
        primitives.async_commit()
        primitives.async_wait()

    fetch[1, 32](rt.zeros(64, rt.f32, "cuda:0"), with_one(32, 5, FAR))
    with pytest.raises(IndexError, match=str(FAR)):
        rt.synchronize()


@pytest.mark.parametrize("start", [-1, 33, 2])
@pytest.mark.parametrize("wrong", range(3), ids=["source", "stage", "row"])
def test_a_misaligned_place_is_a_fault_like_any_other(wrong, start):
    @rt.kernel
    def fetch(x, starts, out):
        stage, unit = primitives.swizzled((32, 32), rt.f32), rt.unit_pos()
        primitives.async_copy(stage, (unit, starts[1]), x, (1, starts[0]))
        primitives.async_commit()
        primitives.async_wait()
        rt.sync_cube()
        out[unit] = primitives.load_matrices(stage, (1 + unit % 8, starts[2]))[0]

    x, out = rt.zeros((4, 32), rt.f32, "cuda:0"), rt.zeros(32, rt.u32, "cuda:0")
    fetch[1, 32](x, with_one(3, wrong, start), out)
    with pytest.raises(rt.KernelError, match="misaligned" if start == 2 else f"index {start} "):
        rt.synchronize()
    fetch[1, 32](x, with_one(3, wrong, 4), out)
    rt.synchronize()


@pytest.mark.parametrize("team", ["none", "argument", "group", "group in cube"])
def test_a_wild_count_does_not_keep_a_failed_launch_running(team):
    @rt.kernel
    def add_up(x, counts, count, out, team: rt.Const):
        stage, total = primitives.swizzled((64, 64), rt.f16), rt.f32(0)
        for _ in range(counts[0]):
            for i in range(count if team == "argument" else counts[1]):
                if rt.unit_pos() % 128 == 37 or "group" not in team:
                    total += x[i]
                if "group" in team:
                    total += rt.f32(group_product(stage, 0) > FAR)
            if team == "group in cube":
                rt.sync_cube()
        out[rt.unit_pos()] = total + (plane_product(stage, 0) > FAR)

    x, out = put(np.ones(3, "f4")), rt.zeros(256, rt.f32, "cuda:0")
    add_up[1, 256](x, put([2, FAR]), FAR, out, team)
    with pytest.raises(IndexError, match="index 3 "):
        rt.synchronize()
    add_up[1, 256](x, put([2, 3]), 3, out, team)
    assert out.numpy()[37] >= 6


@pytest.mark.parametrize("team", ["none", "plane", "group", "cube"])
def test_a_loop_that_only_a_fault_would_end_is_left_by_the_whole_team(team):
    @rt.kernel
    def search(x, out, team: rt.Const):
        stage, i, total = primitives.swizzled((64, 64), rt.f16), 0, rt.f32(0)
        while x[i] != 1:
            i += 1
            if team != "none":
                total += (plane_product if team == "plane" else group_product)(stage, 0)
            if team == "cube":
                rt.sync_cube()
        out[rt.unit_pos()] = 2 * i + (total + plane_product(stage, 0) > 0)

    out = rt.zeros(256, rt.i32, "cuda:0")
    search[1, 256](put([0, 0, 0]), out, team)
    with pytest.raises(IndexError, match="index 3 "):
        rt.synchronize()
    search[1, 256](put([0, 0, 1]), out, team)
    assert (out.numpy() // 2 == 2).all()


def test_a_wrong_barrier_holds_up_nobody_and_the_cube_outlasts_its_copies():
    @rt.kernel
    def ring(x, wrong):
        stage, barriers = primitives.swizzled((8, 32), rt.f32), primitives.Barriers(2)
        if rt.unit_pos() == 0:
            barriers.init(0, 1)
            barriers.init(1, 32)
        rt.sync_cube()
        for step in range(3):
            if rt.unit_pos() == 32:
                barriers.wait(1, step - 1)
                barriers.arrive(0, expect_bytes=1024)
                primitives.bulk_copy(stage, x, (0, 0), barriers, wrong[0] * step)
            elif rt.unit_pos() < 32:
                barriers.wait(wrong[1] * step, step)
                barriers.arrive(1 + wrong[2] * step)

    x = rt.zeros((8, 32), rt.f32, "cuda:0")
    for which in range(3):
        ring[2, 64](x, with_one(3, which, 7))
        with pytest.raises(IndexError, match=r"index [78] "):
            rt.synchronize()
    ring[2, 64](x, put([0, 0, 0]))
    rt.synchronize()


def test_a_pipeline_runs_to_its_end_when_one_unit_has_failed():
    @rt.kernel
    def matmul(p, a, b, c, allowed):
        assert allowed[rt.unit_pos()] == 0
        a, b, c = tile.view(a, "m", "k"), tile.view(b, "k", "n"), tile.view(c, "m", "n")
        for cube in primitives.by_role(p):
            acc = tile.accumulator(c.at(cube), rt.f32, matrix="f16")
            for step, (lhs, rhs) in tile.staged(cube, a, b, depth=2, readers=Reader.BULK):
                acc.at(step).mma(lhs, rhs)
            c.at(cube).store(acc)

    levels = Levels.leaf(m=64, n=64, k=64).plane_groups(4, m=1).walk_every("k").filled_by(4)
    p = Partitioning(Space(m=64, n=64, k=320), levels.cubes("m", "n"))
    a, b = (rt.zeros(shape, rt.f16, "cuda:0") for shape in [(64, 320), (320, 64)])
    for unit in (0, 70, 128):
        matmul[p](a, b, rt.empty((64, 64), rt.f32, "cuda:0"), with_one(256, unit, 1))
        with pytest.raises(AssertionError, match="allowed"):
            rt.synchronize()
