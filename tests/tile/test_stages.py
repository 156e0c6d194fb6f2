"""Stages hold the right elements, and the simulator finds no race on them."""

import numpy as np
import pytest

import rooftile as rt
from rooftile import tile
from rooftile.tile import (
    Level,
    Levels,
    LoadSpecialization,
    Partitioning,
    PlaneRoles,
    Reader,
    Role,
    Space,
)
from tests.devices import DEVICES
from tests.tile.cases import LEAF, LEVELS, SPACE, UNITS, WALKED, integers, on_devices, run

M, N, K = SPACE.values()
A, B = integers(M, K), integers(K, N, seed=1)


def with_stages(body, levels, device="sim", plane_dim=4, space=SPACE):
    """The sum of what `body(cube, acc, a, b)` accumulates."""

    def kernel(p, a: rt.Tensor, b: rt.Tensor, c: rt.Tensor):
        for cube in p:
            out = tile.view(c, "m", "n").at(cube)
            acc = tile.accumulator(out, rt.f32)
            body(cube, acc, tile.view(a, "m", "k"), tile.view(b, "k", "n"))
            out.store(acc, combine="add")

    p = Partitioning(space, levels)
    return run(kernel, p, A, B, np.zeros((M, N), "f4"), device=device, plane_dim=plane_dim)


def stepping(**options):
    @rt.function
    def body(cube, acc, a, b):
        for _, (lhs, rhs) in tile.staged(cube, a, b, **options):
            acc.mma(lhs, rhs)

    return body


STAGED = ["walks", "groups", "turns", "units along k", "interleaved split-K", "stream-K", "fillers"]


@on_devices(STAGED)
def test_a_ring_of_any_depth_serves_any_levels_below(device, name):
    i = STAGED.index(name)
    body = stepping(depth=1 + i % 3, readers=(list(Reader)[i % 4], list(Reader)[i % 3]))
    assert (with_stages(body, LEVELS[name], device) == A @ B).all()


@pytest.mark.parametrize("device", DEVICES)
def test_a_kernel_may_go_down_the_levels_itself(device):
    @rt.function
    def body(cube, acc, a, b):
        for step, (lhs, rhs) in tile.staged(cube, a, b, depth=2, dense=("k", "k")):
            for plane in step:
                acc.at(plane).mma(lhs.at(plane), rhs.at(plane))

    assert (with_stages(body, LEVELS["fillers"], device) == A @ B).all()


@pytest.mark.parametrize(("device", "plane_dim"), [("sim", 4), ("cpu", 1)])
def test_a_stage_has_room_for_leaves_that_overhang_it(device, plane_dim):
    levels = Levels.leaf(m=4, n=4, k=2).walk_every("m", "n").walk_every("k").cubes()
    assert (with_stages(stepping(), levels, device, plane_dim) == A @ B).all()


@pytest.mark.parametrize(("device", "plane_dim"), [("sim", 4), ("cpu", 1)])
def test_a_walk_of_the_kernels_own_need_not_divide_a_stage(device, plane_dim):
    @rt.function
    def body(cube, acc, a, b):
        for step, (lhs, rhs) in tile.staged(cube, a, b):
            for part in step.over(Level.every(k=3)):
                acc.at(part).mma(lhs, rhs)

    levels = Levels.leaf(m=2, n=4, k=4).walk(n=2).walk_every("k").cubes("m", "n")
    assert (with_stages(body, levels, device, plane_dim) == A @ B).all()


def test_stages_may_be_staged_again():
    @rt.function
    def body(cube, acc, a, b):
        for step, outer in tile.staged(cube, a, b, depth=2):
            for _, (lhs, rhs) in tile.staged(step, *outer):
                acc.mma(lhs, rhs)

    levels = UNITS.planes(m=2).walk(k=2).walk_every("k")
    assert (with_stages(body, levels.cubes("m", "n")) == A @ B).all()
    assert (with_stages(body, levels.filled_by(1).cubes("m", "n")) == A @ B).all()


@pytest.mark.parametrize("depth", [1, 2])
def test_a_ring_is_safe_to_reuse_after_a_break(depth):
    @rt.function
    def body(cube, acc, a, b):
        for step, (lhs, rhs) in tile.staged(cube, a, b, depth=depth):
            acc.mma(lhs, rhs)
            if step.origin("k") == 4:
                break

    assert (with_stages(body, LEVELS["persistent"]) == A[:, :6] @ B[:6]).all()


def test_a_stage_converts_and_loads_like_any_view():
    def kernel(p, x: rt.Tensor, out: rt.Tensor):
        for cube in p:
            for step, (stage,) in tile.staged(cube, tile.view(x, "m", "n"), dtype=rt.i32):
                for unit in step:
                    tile.view(out, "m", "n").at(unit).store(stage.at(unit).load() * 2)

    p = Partitioning(Space(m=M, n=N), Levels.leaf(n=3).units(m=4).walk_every("n").cubes("m"))
    x = integers(M, N) / 4
    assert (run(kernel, p, x, np.zeros((M, N), "f4")) == np.trunc(x) * 2).all()


@rt.function
def outside_its_step(cube, acc, a, b):
    for _, (lhs, _rhs) in tile.staged(cube, a, b):
        lhs.at(cube)


@rt.function
def in_a_plane(cube, acc, a, b):
    for plane in cube:
        stepping()(plane, acc, a, b)


@pytest.mark.parametrize(
    ("body", "levels", "message"),
    [
        (stepping(depth=0), WALKED, "at least one stage"),
        (stepping(readers=[Reader.CYCLIC]), WALKED, "2 views, but 1 readers"),
        (stepping(readers="sideways"), WALKED, "not a valid Reader"),
        (stepping(loads=LoadSpecialization(Role.LOAD_ONLY)), WALKED, "needs fillers"),
        (stepping(depth=1000), WALKED, "bytes of shared memory"),
        (stepping(), LEAF.walk_every("k").planes(m=2), "next level is a walk"),
        (in_a_plane, LEAF.walk_every("k").planes(m=2), "belong to a whole cube"),
        (outside_its_step, WALKED, "holds only the region"),
        (lambda cube, acc, a, b: stepping()(cube, acc, a, acc), WALKED, "views made by tile.view"),
    ],
)
def test_a_mistake_with_stages_is_named(body, levels, message):
    with pytest.raises(rt.CompileError, match=message):
        with_stages(body, levels.cubes("m", "n"))


def test_roles_must_match_the_levels():
    def kernel(p, out: rt.Tensor):
        p.with_roles(PlaneRoles(2, 1))

    with pytest.raises(rt.CompileError, match="2 working planes and 2 fillers"):
        run(kernel, Partitioning(SPACE, LEVELS["fillers"]), A)
