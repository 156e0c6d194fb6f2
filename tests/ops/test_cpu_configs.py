"""What a CPU's configs promise: their order of summation, shared code, and work for every core."""

import itertools
import math
from collections import defaultdict
from dataclasses import replace
from functools import partial
from unittest import mock

import numpy as np
import pytest

import rooftile as rt
from rooftile import ops
from rooftile.ops import _conv
from rooftile.ops._conv import depthwise, implicit
from rooftile.ops._matmul import tuned
from rooftile.ops._matmul.cpu_configs import Blocked, ByStride, CallTraits, Dotted, Streamed
from rooftile.ops._matmul.plan import MatmulProblem
from rooftile.runtime.observe import observe
from tests.ops.matmul_cases import assert_product, random, surrounded
from tests.ops.streaming import untuned  # noqa: F401

CPU = rt.device("cpu").properties
LANES = CPU.vector_bytes // 4
WIDE, FLAT = (6, 2 * LANES), (4, 3 * LANES)
FAMILIES = {
    "blocked": [
        Blocked(WIDE, (1032, 64, 576)),
        Blocked(WIDE, (12, 256, 576), (2, 3)),
        Blocked(FLAT, (258, 48, 576), (1, 2), packs="ab"),
        Blocked(WIDE, (258, 64, 576), packs=""),
        Blocked(WIDE, (258, 64, 576), packs="ab", if_it_spans=FLAT),
        Blocked(WIDE, (258, 64, 288)),
    ],
    "split": [Blocked(WIDE, (258, n, 576), parts=3) for n in (16, 256)],
    "streamed": [
        Streamed((1, 4 * LANES), (1, 4096, 8)),
        Streamed((4, 2 * LANES), (16, 32, 16), (1, 2)),
    ],
    "dotted": [Dotted((4, 3), (16, 48, 1024)), Dotted((3, 4), (16, 8, 1024), (1, 3))],
    "dotted whole": [Dotted((1, 4), (1, 64, 4096)), Dotted((2, 4), (2, 8, 2048), (1, 3))],
}


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("shape", [(19, 3 * LANES - 1, 1301), (7, 130, 2500)], ids=str)
def test_equal_orders_of_summation_give_equal_bits(family, shape):
    (m, n, k), results = shape, defaultdict(list)
    a, b = random((m, k), "f4", seed=m), random((k, n), "f4", seed=n)
    x, y = surrounded(a, "cpu")[1], surrounded(b, "cpu", turned="dotted" in family)[1]
    for config in FAMILIES[family]:
        tuned.matmul(x, y, c := np.empty((m, n), "f4"), None, None, plan=config)
        assert_product(c, a, b)
        results[tuned.sum_order({"plan": config})].append(c.tobytes())
    assert max(map(len, results.values())) > 1
    assert all(len(set(found)) == 1 for found in results.values())


def test_rows_that_collide_take_the_other_config():
    a, wide = random((9, 300), "f4"), random((300, 512), "f4", seed=1)
    config = ByStride(FAMILIES["blocked"][3], FAMILIES["streamed"][1])
    for b, alone in [(wide[:, :70], config.if_rows_collide), (wide[:, :70].copy(), config.usual)]:
        results = np.empty((2, 9, 70), "f4")
        for c, plan in zip(results, (config, alone), strict=True):
            tuned.matmul(a, b, c, None, None, plan=plan)
        assert_product(results[0], a, b)
        assert results[0].tobytes() == results[1].tobytes()


def convolved(function, config, *operands, **options):
    name = function.__name__
    with mock.patch.object(_conv, name, partial(function, **config)):
        return ops.conv.__wrapped__(*operands, **options).tobytes()


@pytest.mark.parametrize("last", [False, True])
def test_a_convolutions_blocks_do_not_change_its_bits(last):
    x, weight = random((2, 70, 9, 11), "f4"), random((37, 70, 3, 3), "f4", seed=1)
    x = np.ascontiguousarray(x.transpose(0, 2, 3, 1)).transpose(0, 3, 1, 2) if last else x
    configs = [replace(c, packs="ab" if last else "b") for c in FAMILIES["blocked"][:2]]
    assert len({convolved(implicit.implicit_matmul, {"plan": c}, x, weight) for c in configs}) == 1


def test_a_depthwise_convolutions_runs_do_not_change_its_bits():
    x, weight = random((1, 3, 11, 13), "f4"), random((3, 1, 3, 3), "f4", seed=1)
    found = {convolved(depthwise.depthwise_conv, {"run": n}, x, weight, groups=3) for n in (1, 4)}
    assert len(found) == 1


@pytest.mark.parametrize("last", [False, True])
@pytest.mark.parametrize("columns", [slice(None), slice(1, -1)], ids=["whole", "cropped"])
def test_a_window_of_one_pixel_is_a_plain_product_of_each_group(last, columns):
    draw = np.random.default_rng(0).integers
    x, weight = draw(-9, 9, (3, 5, 7, 12)).astype("f4"), draw(-9, 9, (2, 20, 6)).astype("f4")
    x = x.transpose(0, 3, 1, 2)
    x = (x if last else x.copy())[..., columns]
    exact = np.einsum("igcyx,goc->igoyx", x.reshape(3, 2, 6, 5, -1), weight)
    got = ops.conv(x, weight.reshape(40, 6, 1, 1), groups=2)
    assert (got == exact.reshape(3, 40, 5, -1)).all()


def kernels_of(calls):
    """The distinct programs that these calls launch. Nothing is run."""
    programs = {}
    with observe(lambda launch, _: programs.setdefault(id(launch.program), launch), alone=True):
        for call in calls:
            call()
    return len(programs)


def test_a_new_length_or_edge_needs_no_new_kernel():
    shapes = [(17, 768, 96), (96, 96, 1152), (200, 1001, 999), (1024, 256, 64), (2500, 48, 300)]
    pairs = [(np.empty((m, k), "f4"), np.empty((n, k), "f4").T) for m, n, k in shapes]
    with rt.settings(threads=1):
        assert kernels_of(partial(ops.matmul, *pair) for pair in pairs) == 1
        heads = [np.empty((12, n, 16), "f4") for n in (2, 5, 32, 33, 256, 1000)]
        assert kernels_of(partial(ops.attention, x, x, x, causal=True) for x in heads) == 1


def test_windows_over_channels_that_come_last_share_a_kernel():
    def call(taps, stride):
        x, weight = np.empty((1, 40, 40, 8), "f4"), np.empty((64, taps, taps, 8), "f4")
        operands = (a.transpose(0, 3, 1, 2) for a in (x, weight))
        return partial(ops.conv, *operands, stride=stride, padding=taps // 2)

    with rt.settings(threads=1):
        assert kernels_of([call(7, 2), call(3, 1), call(3, 2), call(1, 2)]) == 1


@rt.function
def leaky(x):
    return x if x > 0 else 0.25 * x


@pytest.mark.parametrize("k", [511, 512])
def test_an_epilogue_is_right_within_the_product_and_after_it(k):
    generator = np.random.default_rng(k)
    a, b, bias = (
        generator.integers(-9, 9, s).astype("f4") for s in [(2, 21, k), (2, k, 1030), 1030]
    )
    whole, out = surrounded(np.zeros((2, 21, 1030), "f4"), "cpu")
    ops.matmul(a, b, bias=bias, epilogue=leaky, out=out)
    exact = a @ b + bias
    assert (out.numpy() == np.where(exact > 0, exact, exact / 4)).all()
    assert np.isnan(whole.numpy()).sum() == whole.size - exact.size


MACHINES = [
    replace(CPU, vector_bytes=size, vector_registers=count, cores=cores, cache_bytes=caches)
    for size, count, cores, caches in [
        (32, 16, 1, (32 << 10, 256 << 10, 8 << 20)),
        (32, 16, 6, (32 << 10, 512 << 10, 32 << 20)),
        (64, 32, 56, (48 << 10, 2 << 20, 100 << 20)),
        (16, 32, 7, (128 << 10, 12 << 20)),
    ]
]


@pytest.mark.parametrize("machine", MACHINES, ids=lambda machine: f"{machine.cores} cores")
def test_any_machine_has_a_short_list_whose_first_occupies_every_core(machine):
    sizes = (1, 4, 16, 256, 4096)
    for m, n, k, dtype, turned in itertools.product(
        sizes, sizes, sizes, (rt.f32, rt.f64, rt.i8), (False, True)
    ):
        problem = MatmulProblem(1, m, n, k, dtype, True, not turned, turned, machine)
        first, *rivals = tuned.plans_for(problem)
        assert len(rivals) < 8
        first = first.usual if isinstance(first, ByStride) else first
        if min(n, k) == 4096:
            call = CallTraits(machine.vector_bytes, max(dtype.itemsize, 4), 1)
            p = first.plan(call, k).partitioning((m, n), k).with_counts(**first.counts(m, n, k))
            assert math.prod(p.cube_count()) >= machine.cores
