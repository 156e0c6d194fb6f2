"""What launches of primitives hand to the stand-in for the driver, which cannot run them."""

import pytest

import rooftile as rt
from rooftile import ops
from rooftile.ops._matmul import tensor_plans, tuned
from tests.tile.primitives.test_asynchrony import copy_rows


def test_a_persistent_matmul_describes_each_operand(stand_in, monkeypatch):
    monkeypatch.setattr(stand_in, "unrun", [])
    a = rt.empty((3, 64, 208), rt.bf16, "cuda:0")[:, :50, :200]
    b, c = rt.empty((3, 200, 56), rt.bf16, "cuda:0"), rt.empty((3, 50, 56), rt.bf16, "cuda:0")
    properties, before = rt.device("cuda:0").properties, len(stand_in.tensor_maps)
    fit = tensor_plans.fit_of(a, b, properties, tf32=False)
    plan = tensor_plans.plans(tuned.problem_of(a, b, properties), fit)[0]
    tuned.matmul(a, b, c, None, None, plan=plan)
    assert len(stand_in.unrun) == 1
    assert [(m.extents, m.strides, m.box, m.swizzle) for m in stand_in.tensor_maps[before:]] == [
        ([200, 50, 3], [416, 64 * 416], [64, 64, 1], 128),
        ([56, 200, 3], [112, 200 * 112], [64, 64, 1], 128),
    ]


def test_a_misaligned_async_copy_is_refused_before_it_can_fault(stand_in, monkeypatch):
    monkeypatch.setattr(stand_in, "unrun", [])
    x = rt.empty((16, 33), rt.f32, "cuda:0")
    with pytest.raises(rt.LaunchError, match=r"async copies from x, .* multiples of 16 bytes"):
        copy_rows[1, 64](x, x, None)
    assert not stand_in.unrun


def test_a_graphs_tensor_maps_follow_its_sizes(stand_in, monkeypatch):
    monkeypatch.setattr(stand_in, "plays_ptx", True)
    a, b = (rt.zeros((256, 256), rt.bf16, "cuda:0") for _ in range(2))
    graph = rt.graph(lambda rows: ops.matmul(ops.matmul(a[:rows], b), b))
    before = stand_in.calls["cuGraphLaunch"]
    for rows in (130, 131, 140, 133):
        graph(rows)
        assert [made.extents[1] for made in stand_in.tensor_maps[-4:]] == [rows, 256] * 2
    assert stand_in.calls["cuGraphLaunch"] - before >= 2


def test_the_stand_in_refuses_local_memory_that_resident_units_have_no_room_for(stand_in):
    @rt.kernel
    def roomy(x):
        own = rt.local(1 << 15, rt.i32)
        own[x[0]] = 1
        x[0] = own[x[1]]

    x, hog = (
        rt.zeros(2, rt.i32, "cuda:0"),
        rt.empty(stand_in.capacity - (400 << 20), rt.u8, "cuda:0"),
    )
    with pytest.raises(rt.DeviceError, match="out of memory"):
        roomy[1, 1](x)
    del hog
    rt.synchronize()
    roomy[1, 1](x)
    assert x[0] == 1
