"""Barriers under conditions that WGSL doubts. `tint.py` shows that these kernels obey its rules."""

import linecache
import os
import random
import re

import numpy as np
import pytest

import rooftile as rt
from tests.backends.wgpu.variants import needs_64_bits

# Of the cube: the same for all its units, though mostly not by WGSL's rules.
COMMON = ["board[0]", "board[5]", "state[1]", "given[2]", "common", "rt.cube_pos()", "2"]


def statements(rng, depth):
    def common():
        return f"({rng.choice(COMMON)} % 3)"

    def inner(*more):
        return [f"    {line}" for line in [*statements(rng, depth - 1), *more]]

    lines = []
    for _ in range(rng.randint(1, 2)):
        exchange = ["rt.sync_cube()", "board[unit] = own", "rt.sync_cube()"]
        choices = [
            lambda: [*exchange, "own = (own + board[15 - unit]) % 101"],  # noqa: B023
            lambda: [f"common = rt.i32(common + given[{common()}])"],
            lambda: [f"for _ in range(unit % 3 + {common()}):", "    own += given[own % 4]"],
            lambda: [f"if {common()} == 1:", *inner(), "else:", *inner()],
            lambda: [f"for _ in range({common()}):", *inner(f"if {common()} == 0: break")],
            lambda: ["for _ in range(2):", *inner("if own % 2: continue", "own += 3")],
        ]
        lines += rng.choice(choices if depth else choices[:3])()
    return lines


def generated(seed):
    body = [
        "board, unit, common = rt.shared(16, rt.i32), rt.unit_pos(), rt.i32(1)",
        "own = board[unit] = rt.i32(7 * unit + 1)",
        "rt.sync_cube()",
        *statements(random.Random(seed), 2),
        "rt.sync_cube()",
        "if unit > 12: return",
        "state[3 + 16 * rt.cube_pos() + unit] = own + common",
    ]
    source = "".join(["def flow(given, state):\n", *(f"    {line}\n" for line in body)])
    name, scope = f"<flow {seed}>", {"rt": rt}
    linecache.cache[name] = len(source), None, source.splitlines(True), name
    exec(compile(source, name, "exec"), scope)
    return rt.kernel(scope["flow"])


@pytest.mark.parametrize("seed", range(int(os.environ.get("FLOW_SEEDS", 4))))
def test_random_flow_around_barriers_agrees_with_the_simulator(seed):
    flow, results = generated(seed), []
    for device in ("sim", "wgpu:0"):
        given, state = (rt.asarray(np.arange(1, n, dtype="i4"), device) for n in (5, 40))
        flow[2, 16](given, state)
        results.append(state.numpy().tolist())
    assert results[0] == results[1]


@rt.kernel
def rounds(x):
    board, unit = rt.shared(8, x.dtype), rt.unit_pos()
    board[unit] = x[unit]
    rt.sync_cube()
    for _ in range(board[0]):
        x[unit] += 1
        rt.sync_cube()


def test_a_loop_with_a_barrier_is_steered_only_by_uniform_loads():
    source = rounds[1, 8].compile(np.zeros(8, "i4"), target="wgpu:baseline").source
    (stop,) = re.findall(r"for \(.*< bitcast<i32>\((\w+)\);", source)
    assert f"let {stop} = workgroupUniformLoad(" in source
    assert set(re.findall(r"stopped = (\w+)", source)) == {"false", "workgroupUniformLoad"}


def test_a_bound_of_64_bits_is_relayed_whole():
    @rt.kernel
    def between(x):
        for _ in range(x[0], x[1]):
            rt.sync_cube()
            x[2 + rt.unit_pos()] += 1

    needs_64_bits()
    x = rt.asarray(np.int64([2**32 - 2, 2**32 + 1, 0, 0]))
    between[1, 2](x)
    assert x.numpy()[2:].tolist() == [3, 3]
