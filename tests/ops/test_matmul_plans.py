"""Every plan of the family, pinned. CI samples them; ALL_PLANS=1 runs them all."""

import itertools
import os
import random as sampling
from dataclasses import replace

import numpy as np
import pytest

import rooftile as rt
from rooftile.ops._matmul import gpu_plans, tuned
from rooftile.ops._matmul.kernels import product
from rooftile.tile import Reader
from tests.devices import DEVICES
from tests.ops.matmul_cases import assert_product, random, surrounded

GPUS = [name for name in DEVICES if not rt.device(name).properties.serial_units]
SIZES = [(1, 1, 4096, 512), (1, 4, 256, 4096), (1, 16, 2048, 512), (64, 16, 16, 16)]
SIZES += [(1, 64, 64, 16384), (1, 256, 256, 256), (1, 2048, 2048, 2048), (1, 512, 8, 512)]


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
    [case for device in DEVICES for case in sample(shipped(device), 16 if device == "cpu" else 8)],
)
def test_a_shipped_plan_is_right_on_ragged_shapes_amid_nan(device, plan, dtype, turned):
    check(device, plan, dtype, turned)


def problem(properties):
    a = np.empty((2, 64, 64), "f4")
    return tuned.problem_of(a, a, properties)


STAGED = [Reader.CYCLIC, Reader.STRIDED, Reader.BY_TILE]
FAMILY = [
    gpu_plans.Tiling((2, 2, 8), (2, 1), depth, readers, loads, first, **cubes)
    for depth, readers, loads, first, cubes in itertools.product(
        (1, 2),
        zip(STAGED, STAGED[1:] + STAGED[:1], strict=True),
        gpu_plans.SPECIALISATIONS,
        (False, True),
        ({}, {"split": 3}, {"streamed": 5}),
    )
    if loads.is_specialized or not first
]


@pytest.mark.parametrize("device", GPUS)
@pytest.mark.parametrize("tiling", sample(FAMILY, 6), ids=lambda tiling: FAMILY.index(tiling))
def test_each_variant_is_a_value(device, tiling):
    check(device, tiling.plan(problem(rt.device(device).properties)))


@pytest.mark.parametrize(
    ("plane_dim", "tiling"), sample(itertools.product((8, 32, 64), FAMILY), 12)
)
def test_each_variant_is_free_of_races_at_any_plane_size(plane_dim, tiling):
    plan = tiling.plan(problem(replace(rt.device("sim").properties, plane_dim=plane_dim)))
    a, b, c = random((21, 45), "f4"), random((45, 19), "f4"), np.zeros((21, 19), "f4")
    p = tuned.partitioning_of(plan, c.shape, 45).all_dynamic()
    partials = np.zeros((6, 1, *c.shape), "f4")
    with rt.settings(device="sim"):
        rt.kernel(plane_dim=plane_dim)(product)[p](a, b, c, None, partials, plan, None)
    assert_product(c + partials.sum((0, 1)), a, b)


@pytest.mark.parametrize("device", DEVICES)
def test_ones_give_k_for_every_k(device):
    properties = rt.device(device).properties
    lengths = range(1, 131) if device == "cpu" or os.environ.get("ALL_PLANS") else (1, 7, 64, 130)
    widest = tuned.problem_of(np.empty((33, 130), "f4"), np.empty((130, 17), "f4"), properties)
    for plan, k in itertools.product(sample(tuned.plans_for(widest), 2), lengths):
        a, b = (surrounded(np.ones(shape, "f4"), device)[1] for shape in ((33, k), (k, 17)))
        c = rt.zeros((33, 17), rt.f32, device=device)
        tuned.matmul(a, b, c, None, None, plan=plan)
        assert (c.numpy() == k).all()
