"""Every plan of the family, pinned. CI samples them; ALL_PLANS=1 runs them all."""

import itertools
import os
import random as sampling
from dataclasses import replace

import numpy as np
import pytest

import rooftile as rt
from rooftile.backends.sim.tracing import trace
from rooftile.ops._matmul import gpu_plans, tuned
from rooftile.ops._matmul.kernels import product
from rooftile.tile import Reader, Role
from tests.devices import DEVICES
from tests.ops.matmul_cases import assert_product, random, surrounded

GPUS = [name for name in DEVICES if not rt.device(name).properties.serial_units]
SIZES = [(1, 1, 4096, 512), (1, 4, 256, 4096), (1, 16, 2048, 512), (64, 16, 16, 16)]
SIZES += [(1, 64, 64, 16384), (1, 256, 256, 256), (1, 2048, 2048, 2048), (1, 512, 8, 512)]
SAMPLES = {"cpu": 12, "sim": 6}  # a GPU's driver takes far longer to compile a kernel


def sample(cases, count):
    cases = list(cases)
    every = os.environ.get("ALL_PLANS") or len(cases) <= count
    return cases if every else sampling.Random(0).sample(cases, count)


def shipped(device):
    """Each distinct plan, with the operands' layouts that it was made for."""
    found = {}
    for (batches, m, n, k), turned, dtype in itertools.product(
        SIZES, [(False, False), (False, True), (True, False)], ["f4", "f8", "i1"]
    ):
        properties = rt.device(device).properties
        a, b = (
            np.empty((1, *shape[:: -1 if turn else 1]), dtype).swapaxes(1, 2 if turn else 1)
            for shape, turn in zip([(m, k), (k, n)], turned, strict=True)
        )
        problem = replace(tuned.problem_of(a, b, properties), batches=batches)
        for plan in tuned.plans_for(problem) if problem.dtype in properties.dtypes else ():
            found.setdefault((plan, dtype), turned)
    return [
        pytest.param(device, *key, turned, id=f"{device}-{i}")
        for i, (key, turned) in enumerate(found.items())
    ]


def check(device, plan, dtype="f4", turned=(False, False), shape=(2, 37, 43, 67)):
    batches, m, n, k = shape
    a, b = random((batches, m, k), dtype), random((batches, k, n), dtype, seed=1)
    x, y = (surrounded(v, device, turn)[1] for v, turn in zip((a, b), turned, strict=True))
    blank = np.full((batches, m, n), 99, "i4" if dtype == "i1" else dtype)
    whole, c = surrounded(blank, device)
    before = whole.numpy()
    tuned.matmul(x, y, c, None, None, plan=plan)
    after = whole.numpy()
    assert_product(after[:, 1:-1, 2:-3], a, b)
    after[:, 1:-1, 2:-3] = blank
    assert np.array_equal(after, before, equal_nan=True)


@pytest.mark.parametrize(
    ("device", "plan", "dtype", "turned"),
    [case for device in DEVICES for case in sample(shipped(device), SAMPLES.get(device, 2))],
)
def test_a_shipped_plan_is_right_on_ragged_shapes_amid_nan(device, plan, dtype, turned):
    check(device, plan, dtype, turned)


@pytest.mark.parametrize(
    ("leaf", "dtype", "turned"),
    [(4, "f4", (False, False)), (4, "f8", (True, True)), (8, "f4", (False, False))],
)
def test_rows_of_three_vectors_are_right_on_ragged_shapes(leaf, dtype, turned):
    properties = replace(rt.device("cpu").properties, vector_registers=4 * leaf)
    a = np.empty((256, 256), dtype)
    a = a.T if turned[0] else a
    plans = tuned.plans_for(tuned.problem_of(a, a, properties))
    plan = next(plan for plan in plans if plan.leaf[1] % 3 == 0)
    check("cpu", plan, dtype, turned)


def problem(properties):
    a = np.empty((2, 64, 64), "f4")
    return tuned.problem_of(a, a, properties)


STAGED = [Reader.CYCLIC, Reader.STRIDED, Reader.BY_TILE]
FAMILY = [
    gpu_plans.CubeTiling((2, 2, 8), (2, 1), depth, readers, loads, first, **cubes)
    for depth, readers, loads, first, cubes in itertools.product(
        (1, 2),
        zip(STAGED, STAGED[1:] + STAGED[:1], strict=True),
        gpu_plans.SPECIALISATIONS,
        (False, True),
        ({}, {"split": 3}, {"streamed": 5}),
    )
    if loads.is_specialized or not first
]


def number_of(value):
    return FAMILY.index(value) if value in FAMILY else None


@pytest.mark.parametrize(
    ("device", "tiling"),
    [(device, tiling) for device in GPUS for tiling in sample(FAMILY, 4)],
    ids=number_of,
)
def test_each_variant_is_a_value(device, tiling):
    check(device, tiling.plan(problem(rt.device(device).properties)))


def simulate(tiling, plane_dim):
    """Run one variant at this plane size, amid NaN, and give the simulator's trace."""
    plan = tiling.plan(problem(replace(rt.device("sim").properties, plane_dim=plane_dim)))
    m, n = (side + 3 for side in tiling.box(plane_dim))
    a, b = random((m, 45), "f4"), random((45, n), "f4", seed=1)
    p = plan.partitioning((m, n), 45).all_dynamic()
    assert p.cube_dim(plane_dim) == tiling.resource(plane_dim).cube_dim(plane_dim)
    x, y = (surrounded(operand, "sim")[1] for operand in (a, b))
    parts = rt.zeros((p.sharers("k"), m, n), rt.f32, device="sim")
    with trace() as events:
        rt.kernel(plane_dim=plane_dim)(product)[p](x, y, parts, None, None, plan, None, True)
    assert_product(parts.numpy().sum(0), a, b)
    return events


@pytest.mark.parametrize(
    ("plane_dim", "tiling"), sample(itertools.product((8, 32, 64), FAMILY), 12), ids=number_of
)
def test_each_variant_is_free_of_races_at_any_plane_size(plane_dim, tiling):
    simulate(tiling, plane_dim)


def planes_that(events, kind, *names):
    """The planes that load from, or store to, buffers with these names."""
    return {
        plane
        for op, planes in events
        if op.kind == kind and op.attr.name in names
        for plane in planes
    }


STAGES = {"lhs": "the stage of ('m', 'k')", "rhs": "the stage of ('k', 'n')"}


@pytest.mark.parametrize("first", [False, True])
@pytest.mark.parametrize("loads", gpu_plans.SPECIALISATIONS, ids="MM ML LM LL".split())
def test_each_operand_is_loaded_by_its_own_role_and_loaders_never_multiply(loads, first):
    tiling = gpu_plans.CubeTiling((4, 4, 8), (2, 2), 2, loads=loads, loaders_first=first)
    events, roles = simulate(tiling, 8), tiling.resource(8).roles(8)
    loaders = set(range(roles.load_only) if first else range(roles.main, roles.total))
    main = set(range(roles.total)) - loaders
    assert len(main) == 4 and len(loaders) == 4 * loads.is_specialized
    for side, operand in (("lhs", "a"), ("rhs", "b")):
        own = loaders if getattr(loads, side) is Role.LOAD_ONLY else main
        assert planes_that(events, "load", operand) == own
        assert planes_that(events, "store", STAGES[side]) == own
        assert planes_that(events, "load", STAGES[side]) == main  # only `mma` reads a stage
    assert planes_that(events, "store", "c") == main


@pytest.mark.parametrize(("depth", "overlapped"), [(1, 0), (2, 5), (3, 4)])
def test_loaders_fill_a_later_stage_while_the_main_planes_multiply(depth, overlapped):
    """Work between two barriers is concurrent, and the simulator finds no race in it."""
    tiling = gpu_plans.CubeTiling((2, 2, 8), (2, 1), depth, loads=gpu_plans.SPECIALISATIONS[-1])
    split = itertools.groupby(simulate(tiling, 8), lambda event: event.op.kind == "sync_cube")
    phases = [list(events) for is_barrier, events in split if not is_barrier]
    filling, multiplying = (
        {i for i, phase in enumerate(phases) if planes_that(phase, kind, *STAGES.values())}
        for kind in ("store", "load")
    )
    assert len(filling) == len(multiplying) == 6  # the steps of 8 in 45
    assert len(filling & multiplying) == overlapped


def plans_for_ones(device):
    a, b = np.empty((33, 130), "f4"), np.empty((130, 17), "f4")
    plans = tuned.plans_for(tuned.problem_of(a, b, rt.device(device).properties))
    return [
        pytest.param(device, plan, id=f"{device}-{plans.index(plan)}")
        for plan in sample(plans, 1 + (device == "cpu"))
    ]


@pytest.mark.parametrize(("device", "plan"), [case for d in DEVICES for case in plans_for_ones(d)])
def test_ones_give_k_for_every_k(device, plan):
    for k in range(1, 131) if device == "cpu" or os.environ.get("ALL_PLANS") else (1, 7, 130):
        a, b = (surrounded(np.ones(shape, "f4"), device)[1] for shape in ((33, k), (k, 17)))
        c = rt.zeros((33, 17), rt.f32, device=device)
        tuned.matmul(a, b, c, None, None, plan=plan)
        assert (c.numpy() == k).all()


@pytest.mark.parametrize("n", [33, 100])
def test_a_sum_is_right_on_both_sides_of_what_one_step_holds(n):
    a, b = np.empty((31, 35), "f4"), np.empty((35, n), "f4")
    plans = tuned.plans_for(tuned.problem_of(a, b, rt.device("cpu").properties))
    for plan in sample(plans, 2):
        for k in (0, plan.block[2] - 3, plan.block[2] + 1):
            check("cpu", plan, shape=(2, 31, n, k))
