"""Products under every kind of level, and the ways in which their parts are put together."""

import os

import numpy as np
import pytest

import rooftile as rt
from rooftile import tile
from rooftile.tile import Level, Levels, Partitioning, Space
from tests.devices import DEVICES
from tests.tile.cases import (
    LEAF,
    LEVELS,
    SPACE,
    UNITS,
    integers,
    on_devices,
    random_partitioning,
    run,
)

M, N, K = SPACE.values()
A, B = integers(M, K), integers(K, N, seed=1)


def product(p, a: rt.Tensor, b: rt.Tensor, combine: rt.Const, parts: rt.Tensor):
    for cube in p:
        own = parts[cube.share("k")[0] if combine == "separate" else 0]
        out = tile.view(own, "m", "n").at(cube)
        acc = tile.accumulator(out, rt.f32)
        acc.mma(tile.view(a, "m", "k"), tile.view(b, "k", "n"))
        out.store(acc, combine=combine)


def multiply(p, a, b, combine, device="sim"):
    parts = np.zeros((p.sharers("k"), len(a), b.shape[1]), "f4")
    return run(product, p, a, b, combine, parts, device=device).sum(0)


def with_product(body, levels, device="sim", space=SPACE):
    """The result of `body(cube, acc, lhs, rhs, out)`."""

    def kernel(p, a: rt.Tensor, b: rt.Tensor, c: rt.Tensor):
        for cube in p:
            out = tile.view(c, "m", "n").at(cube)
            acc = tile.accumulator(out, rt.f32)
            body(cube, acc, tile.view(a, "m", "k"), tile.view(b, "k", "n"), out)

    p = Partitioning(space, levels)
    return run(kernel, p, A, B, np.zeros((M, N), "f4"), device=device)


@on_devices(LEVELS)
def test_one_kernel_multiplies_under_every_builder_call(device, name):
    p = Partitioning(SPACE, LEVELS[name]).dynamic(*"kmn"[: len(name) % 4])
    assert (multiply(p, A, B, "separate", device) == A @ B).all()


@pytest.mark.parametrize("seed", range(100 if os.environ.get("ALL_PLANS") else 12))
def test_any_levels_give_the_product_or_a_refusal(seed):
    p = random_partitioning(seed)
    m, n, k = p.space.values()
    a, b = integers(m, k), np.asarray(integers(k, n, seed=1), order="CCF"[seed % 3])
    try:
        assert (multiply(p, a, b, ["separate", "add"][seed % 2]) == a @ b).all()
    except rt.CompileError as error:
        assert error.__cause__.__class__ is rt.CompileError and "accumulator" in str(error)


def test_the_workers_of_a_launch_share_a_sum():
    p = Partitioning(SPACE, LEAF.launch_planes("m", "n", "k", planes=3))
    assert (multiply(p, A, B, "separate") == A @ B).all()


@pytest.mark.parametrize("device", DEVICES)
def test_accumulators_made_in_each_plane_are_summed_across_planes(device):
    @rt.function
    def body(cube, _, lhs, rhs, out):
        for plane in cube:
            acc = tile.accumulator(out.at(plane), rt.f32)
            acc.mma(lhs, rhs)
            out.at(plane).store(acc, combine="sum")

    levels = UNITS.walk(k=2).filled_by(1).planes(k=3, m=2).cubes("m", "n")
    assert (with_product(body, levels, device) == A @ B).all()


@pytest.mark.parametrize("name", ["planes", "split-K", "stream-K"])
def test_an_empty_sum_stores_zeros(name):
    p = Partitioning(Space(m=M, n=N, k=0), LEVELS[name])
    parts = np.ones((p.sharers("k"), M, N), "f4")
    assert not run(product, p, A[:, :0], B[:0], "separate", parts).any()


@pytest.mark.parametrize(
    ("levels", "combine", "message"),
    [
        (LEVELS["split-K"], None, r"across\(k=3\) splits 'k'"),
        (LEVELS["split-K"], "sum", 'Pass combine="add" or combine="separate"'),
        (LEVELS["stream-K"], None, r"shared_by\(5\) splits 'k'"),
        (LEVELS["units along k"], None, 'Pass combine="sum" or combine="add"'),
        (LEAF.launch_planes("m", "n", "k", planes=2), "sum", "launch_planes.* splits 'k'"),
        (LEAF.units_in_turns(k=5).cubes("m", "n"), "sum", 'Pass combine="add"'),
        (LEAF.planes(m=2, k=5).swizzled(2).cubes("m", "n"), "sum", "no unit can stand for"),
        (LEAF.cubes("m", "n", "k").across(k=2), "separate", "overwrite the last"),
    ],
)
def test_a_store_that_would_lose_partial_sums_is_refused(levels, combine, message):
    with pytest.raises(rt.CompileError, match=message):
        multiply(Partitioning(SPACE, levels), A, B, combine)


def test_a_product_runs_at_the_innermost_of_its_views():
    @rt.function
    def body(cube, acc, lhs, rhs, out):
        for step in cube:
            acc.mma(lhs.at(step), rhs.at(step))
        out.store(acc)

    assert (with_product(body, LEVELS["planes"]) == A @ B).all()


def test_a_walk_along_an_axis_that_the_product_lacks_does_not_repeat_it():
    @rt.function
    def body(cube, acc, lhs, rhs, out):
        acc.mma(lhs, rhs)
        out.store(acc)

    levels = UNITS.walk_every("k", "z").cubes("m", "n")
    assert (with_product(body, levels, space=Space(z=3, **SPACE)) == A @ B).all()


def test_planes_along_an_axis_that_the_product_lacks_are_not_summed():
    @rt.function
    def body(cube, acc, lhs, rhs, out):
        acc.mma(lhs, rhs)
        out.store(acc, combine="sum")

    with pytest.raises(rt.CompileError, match="neither keeps nor sums"):
        with_product(
            body, LEAF.planes(z=2).walk_every("k").cubes("m", "n"), space=Space(z=2, **SPACE)
        )


@pytest.mark.parametrize("name", ["planes", "units along k"])
def test_what_is_stored_in_an_accumulator_counts_once(name):
    @rt.function
    def body(cube, acc, lhs, rhs, out):
        acc.mma(lhs, rhs)
        acc.store(5)
        acc.mma(lhs, rhs)
        acc.store(tile.view(lambda n: n, "n", dtype=rt.f32), combine="add")
        acc.store(acc, combine="separate", through=lambda sums, _: 2 * sums)
        out.store(acc, combine="sum", through=lambda sums, _: abs(sums))

    assert (with_product(body, LEVELS[name]) == abs(2 * (A @ B + 5 + np.arange(N)))).all()


@pytest.mark.parametrize(
    ("device", "rows"), [*((device, 2) for device in DEVICES), ("sim", 10), ("cpu", 10)]
)
def test_a_units_sums_load_with_their_fill_and_store_again(device, rows):
    @rt.function
    def body(cube, acc, lhs, rhs, out):
        acc.mma(lhs, rhs)
        for unit in cube:
            sums = acc.at(unit).load(fill=10**6)
            acc.at(unit).store(2 * sums)
            acc.at(unit).store(-sums.min("n"), combine="add")
        out.store(acc)

    levels = Levels.leaf(m=rows, n=8 * rows, k=K).units(m=4).cubes("m")
    c = A @ B
    assert (with_product(body, levels, device) == 2 * c - c.min(1, keepdims=True)).all()


@rt.function
def for_each_step(cube, acc, lhs, rhs, out):
    for step in cube:
        part = tile.accumulator(out.at(step), rt.f32)
        part.mma(lhs, rhs)
        out.store(part)


@rt.function
def past_the_planes(cube, acc, lhs, rhs, out):
    for part in cube.over(Level.every(k=3)):
        acc.at(part).mma(lhs, rhs)


@rt.function
def from_above(cube, acc, lhs, rhs, out):
    for step in cube:
        tile.accumulator(out.at(step), rt.f32).at(cube)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (lambda cube, acc, lhs, rhs, out: acc.mma(lhs, out), "sums over one axis"),
        (lambda cube, acc, lhs, rhs, out: acc.mma(acc, rhs), "not an accumulator"),
        (lambda cube, acc, lhs, rhs, out: acc.mma(lhs, 2), "mma multiplies views"),
        (lambda cube, acc, lhs, rhs, out: acc.load(), "spread over several units"),
        (lambda cube, acc, lhs, rhs, out: lhs.at(cube).store(acc), "cannot be stored"),
        (lambda cube, acc, lhs, rhs, out: acc.store(acc, through=max), "would see partial sums"),
        (lambda cube, acc, lhs, rhs, out: tile.accumulator(cube, rt.f32), "like a view"),
        (
            lambda cube, acc, lhs, rhs, out: tile.accumulator(out, rt.i32).mma(lhs, rhs),
            "drop the fractions",
        ),
        (for_each_step, "overwrite the last"),
        (past_the_planes, "Go down those levels first"),
        (from_above, "holds only the region"),
    ],
)
def test_a_mistake_with_an_accumulator_is_named(body, message):
    with pytest.raises(rt.CompileError, match=message):
        with_product(body, LEVELS["planes" if body is for_each_step else "units along k"])
