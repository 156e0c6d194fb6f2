"""The plans on matrix instructions, run. CI samples them; ALL_PLANS=1 runs them all."""

import itertools
import os
import random as sampling
from dataclasses import replace

import numpy as np
import pytest

import rooftile as rt
from rooftile import ops
from rooftile.backends.sim.tracing import trace
from rooftile.ir.matrix import KINDS
from rooftile.ops._matmul import tensor_plans, tuned
from rooftile.ops._matmul.plan import MatmulProblem
from rooftile.tile import Reader
from tests.ops.matmul_cases import assert_product, random
from tests.tile.primitives.cases import H100, having

SIZES = [(1, 4096, 4096, 4096), (1, 1024, 1024, 512), (1, 128, 128, 8192), (64, 16, 64, 64)]
TURNS = list(itertools.product([False, True], repeat=2))


def framed(values, device, turned=False, shift=0):
    """The values amid NaN (or 99), starting `shift` elements past a multiple of 16 bytes."""
    values = values.swapaxes(-1, -2) if turned else values
    *batches, rows, columns = values.shape
    shape = (*batches, rows + 2, columns // 16 * 16 + 48)
    frame = np.full(shape, 99 if values.dtype.kind == "i" else np.nan).astype(values.dtype)
    inner = (..., slice(1, -1), slice(16 + shift, 16 + shift + columns))
    frame[inner] = values
    whole = rt.asarray(frame, device=device)
    order = [*range(len(batches)), len(batches) + 1, len(batches)]
    return whole, whole[inner].transpose(*order) if turned else whole[inner]


def operand(shape, kind, seed):
    """For tf32, values that it holds exactly, so that the bound of f32 applies."""
    values = random(shape, KINDS[kind][0].dtype, seed)
    return (values.view("u4") & 0xFFFFE000).view("f4") if kind == "tf32" else values


def shipped(device):
    """Each distinct plan, with the layouts that it was made for. Few cores make cubes persist."""
    properties, found = rt.device(device).properties, {}
    for size, kind, turned, reader in itertools.product(
        SIZES, ["f16", "bf16", "tf32", "i8"], TURNS, [Reader.BULK, Reader.SWIZZLED]
    ):
        fit = tensor_plans.Fit(kind, (reader, reader), (not turned[0], turned[1]))
        few = replace(properties, cores=3)
        problem = MatmulProblem(*size, KINDS[kind][0], not turned[0], not turned[1], turned[1], few)
        found |= {(plan, turned): None for plan in tensor_plans.plans(problem, fit)}
    return list(found)


def sampled(device):
    """Every kind meets every reader, and every pair of layouts occurs."""
    every = shipped(device)
    sampling.Random(0).shuffle(every)
    by_kind = {(plan.matrix, plan.readers): (plan, turned) for plan, turned in every}
    halves = [case for case in every if case[0].matrix == "bf16"]
    by_turn = {(t, p.readers): (p, t) for p, t in halves if p.readers[0] is not Reader.SWIZZLED}
    rest = every if os.environ.get("ALL_PLANS") else []  # last, in case time runs out
    cases = dict.fromkeys([*by_kind.values(), *by_turn.values(), *rest])
    return [pytest.param(device, *case, id=f"{device}-{i}") for i, case in enumerate(cases)]


def check(device, plan, turned, shape):
    batches, m, n, k = shape
    a, b = operand((batches, m, k), plan.matrix, 0), operand((batches, k, n), plan.matrix, 1)
    shift = int(plan.readers[0] is Reader.SWIZZLED)
    x, y = (framed(v, device, turn, shift)[1] for v, turn in zip((a, b), turned, strict=True))
    blank = np.full((batches, m, n), 99, "i4" if plan.matrix == "i8" else a.dtype)
    whole, c = framed(blank, device)
    before = whole.numpy()
    tuned.matmul(x, y, c, None, None, plan=plan)
    after = whole.numpy()
    assert_product(after[:, 1:-1, 16 : 16 + n], a, b)
    after[:, 1:-1, 16 : 16 + n] = blank
    assert after.tobytes() == before.tobytes()


@pytest.mark.parametrize(
    ("device", "plan", "turned"), [case for d in having("mma.f16") for case in sampled(d)]
)
def test_a_shipped_plan_is_right_on_ragged_shapes_amid_nan(device, plan, turned):
    tile = next(iter(plan.levels)).tile
    step = 128 // KINDS[plan.matrix][0].itemsize
    check(device, plan, turned, (2, tile["m"] - 3, tile["n"] + 5, min(plan.depth, 4) * step + 7))


def preferred(device, cores):
    properties = replace(rt.device(device).properties, cores=cores)
    problem = MatmulProblem(1, 4096, 4096, 4096, rt.bf16, True, True, False, properties)
    fit = tensor_plans.Fit("bf16", (Reader.BULK, Reader.BULK), (True, False))
    return tensor_plans.plans(problem, fit)[0]


def test_the_loaders_only_load_and_their_ring_outlives_a_tile():
    """One cube takes three tiles of three steps, so its four stages wrap within a tile."""
    with trace() as events:
        check(H100, preferred(H100, 1), (False, False), (1, 300, 256, 192))
    planes = {}
    for op, active in events:
        if op.kind != "store" or op.attr.space == "global":
            planes.setdefault(op.kind, set()).update(active)
    assert planes["bulk_copy"] == {0}
    assert planes["group_mma"] == planes["store"] == set(range(4, 12))
    kinds = [op.kind for op, _ in events]
    assert (kinds.count("sync_cube"), kinds.count("barrier_init")) == (1, 8)
    shares = {op.attr: active for op, active in events if op.kind == "set_registers"}
    assert shares == {40: set(range(4)), 232: set(range(4, 12))}


@rt.function
def leaky(x):
    return x if x > 0 else x * 0.25


def instructions(events):
    return {op.kind for op, _ in events} & {"mma", "group_mma", "async_copy", "bulk_copy"}


@pytest.mark.parametrize("device", having("mma.f16"))
def test_one_tuned_call_serves_aligned_broadcast_and_misaligned_operands(device):
    """The shapes are the same each time, so the tuner must not reuse a winner that is unfit."""
    a, b, bias = random((2, 40, 72), "f2"), random((2, 72, 24), "f2", 1), random(24, "f4", 2)
    for shift, right, expected in [
        (0, b, {"group_mma", "bulk_copy"}),
        (1, b, {"mma", "async_copy"}),
        (0, b[:1], {"group_mma", "async_copy"}),
    ]:
        x, y = framed(a, device, shift=shift)[1], framed(right, device)[1]
        extra = rt.asarray(bias, device=device)
        with trace() as events:
            got = ops.matmul(x, y, bias=extra, epilogue=leaky, out_dtype=rt.f32).numpy()
        exact = a.astype("f8") @ right.astype("f8") + bias
        assert np.abs(got - np.where(exact > 0, exact, exact / 4)).max() < 1e-4
        assert device != H100 or expected <= instructions(events)


@pytest.mark.parametrize("device", having("mma.tf32"))
def test_tf32_is_used_only_when_it_is_asked_for(device):
    a, b = np.full((16, 32), 1 + 2**-12, "f4"), np.ones((32, 16), "f4")
    x, y = rt.asarray(a, device=device), rt.asarray(b, device=device)
    assert (ops.matmul(x, y, tf32=True).numpy() == 32).all()
    assert (ops.matmul(x, y).numpy() == 32 + 2**-7).all()


def test_tf32_changes_nothing_without_matrix_instructions_and_is_a_bool():
    a = np.full((16, 16), 1 + 2**-12, "f4")
    assert (ops.matmul(a, np.ones_like(a), tf32=True) == 16 + 2**-8).all()
    with pytest.raises(rt.LaunchError, match="tf32 must be True or False, not 'no'"):
        ops.matmul(a, a, tf32="no")


@pytest.mark.parametrize("device", having("mma.f16"))
def test_an_empty_sum_is_zero(device):
    x, y = rt.zeros((16, 0), rt.f16, device), rt.zeros((0, 16), rt.f16, device)
    assert (
        not ops.matmul(x, y, out=rt.asarray(np.ones((16, 16), "f2"), device=device)).numpy().any()
    )
