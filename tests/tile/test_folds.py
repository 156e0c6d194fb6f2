"""What long reductions and running sums promise, under any levels."""

import numpy as np
import pytest

import rooftile as rt
from rooftile import tile
from rooftile.tile import Levels, Partitioning, Space
from tests.devices import DEVICES


@rt.kernel
def apply(p: Partitioning, x: rt.Tensor, out: rt.Tensor, function: rt.Const):
    for cube in p:
        result = function(tile.view(x, "m", "n").at(cube).load())
        tile.view(out, *("m", "n")[: out.ndim]).at(cube).store(result)


def run(function, x, out, below, device="cpu"):
    p = Partitioning(Space(m=x.shape[0], n=x.shape[1]), below.cubes("m")).all_dynamic()
    x, out = rt.asarray(x, device), rt.asarray(out, device)
    apply[p](x, out, function)
    return out.numpy()


@pytest.mark.parametrize(("rows", "order"), [(1, "C"), (4, "C"), (16, "F")])
def test_the_error_of_a_sum_does_not_grow_with_its_length(rows, order):
    x = np.full((18, 60_013), 0.1, np.float32, order)
    got = run(lambda t: t.sum("n"), x, np.empty(18, "f4"), Levels.leaf(m=rows, n=1 << 16))
    np.testing.assert_allclose(got, x.sum(1, np.float64), rtol=8 * 2.0**-23)


@pytest.mark.parametrize("device", DEVICES)
def test_a_running_sum_neither_falls_nor_moves_at_a_zero(device):
    rng = np.random.default_rng(0)
    x = (rng.random((3, 500)) ** 9 * (rng.random((3, 500)) < 0.4)).astype(np.float32)
    below = Levels.leaf(m=1, n=128).planes(n=4)
    got = run(lambda t: t.cumsum("n"), x, np.empty_like(x), below, device)
    np.testing.assert_allclose(got, x.cumsum(1, np.float64), rtol=1e-5)
    assert (np.diff(got) >= 0).all() and not np.diff(got)[x[:, 1:] == 0].any()


@rt.function
def gcd(a, b):
    while b != 0:
        a, b = b, a % b
    return a


@pytest.mark.parametrize("device", DEVICES)
def test_a_function_that_loops_reduces_given_an_identity(device):
    x = np.random.default_rng(0).integers(1, 50, (3, 61), np.int32) * np.int32([[6], [35], [1]])
    out, below = np.empty(3, np.int32), Levels.leaf(m=2, n=64)
    assert run(lambda t: t.reduce(gcd, "n", 0), x, out, below, device).tolist() == [6, 35, 1]
    with pytest.raises(rt.CompileError, match="nor loop or check without an identity"):
        run(lambda t: t.reduce(gcd, "n"), x, out, below, device)


@pytest.mark.parametrize("length", [3, 9000])
def test_the_first_nan_or_tie_is_found_in_a_tile_of_any_length(length):
    x = np.random.default_rng(0).integers(-3, 3, (5, length)).astype(np.float32)
    x[0], x[1, -1], x[2, [1, -1]] = -np.inf, 9, np.nan
    below = Levels.leaf(m=2, n=1 << length.bit_length())
    for name in ("argmax", "argmin"):
        got = run(lambda t, name=name: getattr(t, name)("n"), x, np.empty(5, "i4"), below)
        np.testing.assert_array_equal(got, getattr(np, name)(x, 1))


def test_flattened_cubes_all_lie_along_x():
    @rt.kernel
    def number(p: Partitioning, out: rt.Tensor):
        for cube in p:
            out[cube.origin("b"), cube.origin("m")] = rt.cube_pos(0)

    p = Partitioning(Space(m=3, b=4), Levels.leaf().cubes("m").batches("b").flattened())
    number[p](out := np.zeros((4, 3), np.int32))
    assert p.cube_count() == (12, 1, 1) and out.ravel().tolist() == [*range(12)]
