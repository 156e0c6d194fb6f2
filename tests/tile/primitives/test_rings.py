"""Kernels of the user's own, on swizzled stages and accumulators of fragments."""

import numpy as np
import pytest

import rooftile as rt
from rooftile import tile
from rooftile.tile import Levels, Partitioning, Reader, Space, primitives
from tests.tile.primitives.cases import H100, aligned, having, small_ints

PLANES = Levels.leaf(m=32, n=16, k=16).walk(k=4).planes(m=2)
GROUP = Levels.leaf(m=64, n=16, k=64).plane_groups(4, m=1)
UNITS = Levels.leaf(m=4, n=4, k=64).units(m=8, n=4).planes(m=2)


@rt.kernel
def gram(p, a, b, c, reader: rt.Const, kind: rt.Const = "f16", odd: rt.Const = None):
    a, b, c = tile.view(a, "m", "k"), tile.view(b, "n", "k"), tile.view(c, "m", "n")
    for cube in primitives.by_role(p) if p.fillers() and odd != "no roles" else p:
        acc = tile.accumulator(c.at(cube), rt.f32, matrix=kind)
        for step, (lhs, rhs) in tile.staged(cube, a, b, depth=2, readers=reader):
            acc.at(step).mma(lhs, rhs)
            if odd == "stored each step":
                c.at(cube).store(acc)
            if odd == "break" and step.origin("k") > 0:
                break
        c.at(cube).store(acc)


def run(levels, reader, device=H100, *, k=136, space=None, dtype="f2", **how):
    a, b = small_ints((70, k), dtype), small_ints((20, k), dtype, 1)
    c = rt.zeros((70, 20), rt.f32, device)
    levels = levels.walk_every("k").filled_by(4 * (reader is Reader.BULK)).cubes("m", "n")
    p = Partitioning(space or Space(m=70, n=20, k=k), levels)
    gram[p](rt.asarray(a, device=device), rt.asarray(b, device=device), c, reader, **how)
    return c.numpy(), a.astype("f8") @ b.astype("f8").T


@pytest.mark.parametrize("device", having("wgmma.f16"))
@pytest.mark.parametrize(
    ("levels", "reader", "how"),
    [
        (PLANES, Reader.BULK, {}),
        (PLANES, Reader.ASYNC, {}),
        (GROUP, Reader.ASYNC, {}),
        (GROUP, Reader.SWIZZLED, {}),
        (GROUP, Reader.BULK, {"odd": "stored each step"}),
        (UNITS, Reader.BULK, {"kind": None}),
    ],
)
def test_any_reader_feeds_any_leaf(device, levels, reader, how):
    got, expected = run(levels, reader, device, **how)
    assert (got == expected).all()


@pytest.mark.parametrize(
    ("levels", "reader", "how", "refusal"),
    [
        (PLANES, Reader.CYCLIC, {}, "multiplies swizzled stages of f16"),
        (PLANES, Reader.ASYNC, {"kind": "bf16"}, "multiplies swizzled stages of bf16"),
        (PLANES, Reader.ASYNC, {"kind": "fp8"}, r"kind is one of \['f16'"),
        (PLANES, Reader.ASYNC, {"kind": "i8"}, "sums in i32"),
        (UNITS, Reader.ASYNC, {}, "give one leaf .* to each plane"),
        (Levels.leaf(m=16, n=16, k=32).planes(k=2), Reader.ASYNC, {}, "give one leaf"),
        (Levels.leaf(m=8, n=16, k=64).planes(m=2), Reader.ASYNC, {}, "multiple of 16 rows"),
        (Levels.leaf(m=16, n=16, k=32).planes(m=2), Reader.ASYNC, {}, "multiple of 128 bytes"),
        (GROUP, Reader.BULK, {"odd": "no roles"}, r"for cube in primitives.by_role\(p\)"),
        (GROUP, Reader.BULK, {"odd": "break"}, "cannot follow a `break`"),
    ],
)
def test_what_the_hardware_cannot_do_is_refused(levels, reader, how, refusal):
    with pytest.raises(rt.CompileError, match=refusal):
        run(levels, reader, **how)


@pytest.mark.parametrize("combine", ["add", None])
def test_an_accumulator_of_one_step_can_only_be_added_to_the_result(combine):
    @rt.kernel
    def by_steps(p, a, c):
        lhs, rhs, out = tile.view(a, "m", "k"), tile.view(a, "n", "k"), tile.view(c, "m", "n")
        for cube in p:
            for step, (x, y) in tile.staged(cube, lhs, rhs, depth=2, readers=Reader.ASYNC):
                acc = tile.accumulator(out.at(step), rt.f32, matrix="f16")
                acc.mma(x, y)
                out.at(step).store(acc, combine=combine)

    a, c = small_ints((64, 128), "f2"), rt.zeros((64, 16), rt.f32, H100)
    launch = by_steps[Partitioning(Space(m=64, n=16, k=128), GROUP.walk_every("k").cubes("m", "n"))]
    if combine is None:
        with pytest.raises(rt.CompileError, match='combine="add"'):
            launch(rt.asarray(a, device=H100), c)
        return
    launch(rt.asarray(a, device=H100), c)
    assert (c.numpy() == a.astype("f8") @ a[:16].astype("f8").T).all()


@pytest.mark.parametrize(("levels", "fenced"), [(PLANES, True), (GROUP, False)])
def test_only_planes_that_read_a_stage_themselves_fence_before_they_free_it(levels, fenced):
    p = Partitioning(Space(m=64, n=16, k=512), levels.walk_every("k").filled_by(4).cubes("m", "n"))
    a, b, c = aligned((64, 512), "f2"), aligned((16, 512), "f2"), aligned((64, 16), "f4")
    code = str(gram[p].compile(a, b, c, Reader.BULK, target=H100).ir)
    assert ("fence_shared" in code) == fenced


def test_a_bulk_copy_cannot_stop_short_of_its_tensors_edge():
    with pytest.raises(rt.KernelError, match="has 136 elements along 'k', and the space 100"):
        run(GROUP, Reader.BULK, space=Space(m=70, n=20, k=100))


@rt.kernel
def block_of(x, out, view: rt.Const):
    stage, barriers = primitives.swizzled((8, 32), rt.f32), primitives.Barriers(1)
    if rt.unit_pos() == 0:
        barriers.init(0, 1)
        barriers.arrive(0, 1024)
        primitives.bulk_copy(stage, view(x, rt.cube_pos()), (1, 4), barriers, 0)
    rt.sync_cube()
    barriers.wait(0, 0)
    for row in range(8):
        out[rt.cube_pos(), row, rt.lane()] = stage[row, rt.lane()]


@pytest.mark.parametrize("device", having("tma"))
@pytest.mark.parametrize("view", [lambda x, i: x[1, i], lambda x, i: x[i, :, 2]])
def test_a_bulk_copy_finds_a_view_in_its_argument(device, view):
    x, out = (
        np.arange(8000, dtype="f4").reshape(2, 10, 10, 40),
        rt.zeros((2, 8, 32), rt.f32, device),
    )
    block_of[2, 32](rt.asarray(x, device=device), out, view)
    assert (out.numpy() == [view(x, i)[1:9, 4:36] for i in range(2)]).all()


@pytest.mark.parametrize("view", [lambda x, i: x[0, i, 1:], lambda x, i: x[0, i, ::-1]])
def test_a_bulk_copy_refuses_a_slice(view):
    with pytest.raises(rt.CompileError, match="two whole axes of an argument"):
        block_of[2, 32](
            rt.zeros((2, 2, 16, 40), rt.f32, H100), rt.zeros((2, 8, 32), rt.f32, H100), view
        )
