"""Flash attention in twenty lines: one source, and a partitioning for each device."""

import math
import re

import numpy as np
import pytest

import rooftile as rt
from rooftile import tile
from rooftile.backends.cuda import toolkit
from rooftile.runtime import registry
from rooftile.tile import Levels, Partitioning, Space
from tests.devices import DEVICES
from tests.tile.primitives.cases import aligned


@rt.kernel
def attention(p: Partitioning, q, k, v, out, scale: float, rows: rt.Const):
    q, k, v = tile.view(q, "i", "d"), tile.view(k, "j", "d"), tile.view(v, "j", "e")
    for cube in p:
        queries = q.at(cube).load()
        top, total = tile.full(-math.inf, rt.f32, i=rows), tile.full(0, rt.f32, i=rows)
        mixed = tile.full(0, rt.f32, i=rows, e=64)
        for step in cube:
            scores = tile.dot(queries, k.at(step).load(), "d") * scale
            new_top = rt.maximum(top, scores.max("j"))
            weights, fade = rt.exp(scores - new_top), rt.exp(top - new_top)
            total = total * fade + weights.sum("j")
            mixed = mixed * fade + tile.dot(weights.astype(v.dtype), v.at(step).load(), "j")
            top = new_top
        tile.view(out, "i", "e").at(cube).store(mixed / total)


LEVELS = {
    "cpu": (96, Levels.leaf(i=96, j=64, d=64, e=64)),
    "small": (4, Levels.leaf(i=2, j=16, d=64, e=64).planes(i=2)),
    "ampere": (64, Levels.leaf(i=16, j=64, d=64, e=64).planes(i=4)),
    "hopper": (128, Levels.leaf(i=64, j=64, d=64, e=64).plane_groups(4, i=2)),
}


def launcher(name, queries, keys):
    space = Space(i=queries, j=keys, d=64, e=64).dynamic("i", "j")
    return attention[Partitioning(space, LEVELS[name][1].walk_every("j").cubes("i"))]


@pytest.mark.parametrize(
    ("device", "name", "dtype", "queries", "keys"),
    [
        ("cpu", "cpu", "f4", 192, 128),
        ("cpu", "cpu", "f4", 101, 150),
        ("cpu", "ampere", "f2", 1, 1),
        ("sim:h100", "ampere", "f2", 70, 75),
        ("sim:h100", "hopper", "f2", 130, 75),
        *[(device, "small", "f4", 7, 37) for device in DEVICES[1:]],
    ],
)
def test_it_is_right_for_any_number_of_queries_and_keys(device, name, dtype, queries, keys):
    random = np.random.default_rng(0)
    q, k, v = (random.standard_normal((n, 64)).astype(dtype) for n in (queries, keys, keys))
    given = [rt.asarray(x, device=device) for x in (q, k, v, np.zeros_like(q))]
    launcher(name, queries, keys)(*given, 0.125, LEVELS[name][0])
    weights = np.exp(q.astype("f8") @ k.astype("f8").T * 0.125)
    expected = weights / weights.sum(1, keepdims=True) @ v
    np.testing.assert_allclose(given[-1].numpy(), expected, atol=2e-3 if dtype == "f2" else 2e-6)


@pytest.mark.parametrize(
    ("architecture", "name", "instruction", "count"),
    [
        ("sm_80", "ampere", "HMMA.16816.F32", 2 * 32),
        ("sm_90a", "hopper", "HGMMA.64x64x16.F32", 2 * 4),
    ],
)
def test_both_products_are_matrix_instructions(architecture, name, instruction, count):
    pytest.importorskip("cuda.bindings.nvrtc")
    x, target = aligned((1000, 64), rt.f16), f"cuda:{architecture}"
    code = launcher(name, 1000, 1000).compile(x, x, x, x, 0.125, LEVELS[name][0], target=target)
    log = toolkit.build(code.source, registry.target(target).architecture)[1]
    assert " 0 bytes stack frame, 0 bytes spill stores, 0 bytes spill loads" in log
    assert not re.search(r"\(C75\d\d\)|warning", log), log  # such as wgmma being serialised
    assert code.assembly.count(instruction) == count
