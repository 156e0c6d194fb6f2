"""Block tiles that are loaded from swizzled stages, also by the main planes beside loaders."""

import random

import numpy as np
import pytest

import rooftile as rt
from rooftile import tile
from rooftile.tile import Levels, Partitioning, Reader, Space, primitives
from tests.tile.primitives.cases import H100, small_ints


@rt.kernel
def staged_products(p, a, b, c, peaks, steps, reader: rt.Const, how: rt.Const):
    a, b = tile.view(a, "m", "k"), tile.view(b, "k", "n")
    for cube in primitives.by_role(p) if reader is Reader.BULK else p:
        total = tile.full(0, c.dtype, **cube.shape("m", "n"))
        for _, (lhs, rhs) in tile.staged(cube, a, b, depth=2, readers=reader, steps=steps):
            x, y = (lhs.load(), rhs.load()) if how == "padded" else (lhs.load(0), rhs.load(0))
            if how == "halves":
                half = x.shape[1] // 2
                total += tile.dot(x[:, half:], y[half:], "k") + tile.dot(x[:, :half], y[:half], "k")
            else:
                total += tile.dot(-x if how == "left" else x, -y if how == "right" else y, "k")
        tile.view(c, "m", "n").at(cube).store(total)
        tile.view(peaks, "n").at(cube).store(abs(total).max("m"))  # across planes


@pytest.mark.parametrize("seed", range(10))
def test_products_read_their_stages_in_any_layout(seed):
    draw = random.Random(seed)
    how = ["whole", "halves", "left", "right", "padded"][seed % 5]
    reader = [Reader.BULK, Reader.ASYNC, Reader.SWIZZLED][seed % 3]
    dtype = rt.i8 if seed % 4 == 3 else rt.bf16
    side = 128 // dtype.itemsize
    if seed % 2:
        levels = Levels.leaf(m=64, n=side, k=side).plane_groups(4, m=side // 64)
    else:
        levels = Levels.leaf(m=side // 2, n=side // 2, k=side).planes(m=2, n=2)
    levels = levels.walk_every("k")
    levels = levels.filled_by(draw.choice([1, 4])) if reader is Reader.BULK else levels
    m, n, k, steps = side - 16, side - 16, 3 * side + 16, draw.choice([3, 9])
    a, b = (small_ints(shape, dtype, i) // 2 for i, shape in enumerate([(m, k), (k, n)]))
    given = [x.astype(dtype.dtype, order=draw.choice("CF")) for x in (a, b)]
    c, peaks = (np.zeros(shape, "i4" if dtype is rt.i8 else "f4") for shape in [(m, n), n])
    launch = staged_products[Partitioning(Space(m=m, n=n, k=k), levels.cubes("n"))]
    with rt.settings(device=H100):
        launch(*given, c, peaks, steps, reader, how)
    want = a[:, : steps * side].astype("f8") @ b[: steps * side].astype("f8")
    np.testing.assert_array_equal(c, -want if how in ("left", "right") else want)
    np.testing.assert_array_equal(peaks, abs(want).max(0))


@rt.kernel
def differences(p, x, out, apart: rt.Const):
    """Each step less the one before, whose stage may have been filled again by then."""
    for cube in primitives.by_role(p):
        before = tile.full(0, rt.f32, m=8, n=32)
        for step, (stage,) in tile.staged(
            cube, tile.view(x, "m", "n"), depth=2, readers=Reader.BULK
        ):
            now = stage.load(0)
            if apart:  # each unit then has its own copy
                now = now + 0 * rt.f32(rt.lane())
            tile.view(out, "m", "n").at(step).store(now - before)
            before = now


@pytest.mark.parametrize("apart", [False, True])
def test_a_tile_outlives_its_stage(apart):
    x, out = small_ints((40, 32), "f4"), np.zeros((40, 32), "f4")
    levels = Levels.leaf(m=4, n=32).planes(m=2).walk_every("m").filled_by(1).cubes("n")
    with rt.settings(device=H100):
        differences[Partitioning(Space(m=40, n=32), levels)](x, out, apart)
    np.testing.assert_array_equal(out, x - np.pad(x, [(8, 0), (0, 0)])[:40])


@rt.kernel
def gather_rows(p, table, ids, out):
    def locate(m, n):
        row = ids[rt.minimum(m, len(ids) - 1)]
        return table, (row, n), row >= 0

    rows = tile.view(lambda m, n: 0, "m", "n", dtype=rt.f32, vectors_along="n", locate=locate)
    for cube in p:
        for step, (stage,) in tile.staged(cube, rows, depth=2, readers=Reader.ASYNC):
            tile.view(out, "m", "n").at(step).store(stage.load() + tile.arange(n=32))


def test_async_copies_gather_what_a_function_locates_and_check_it():
    table, ids = small_ints((5, 28), "f4"), np.array([3, -1, 0, 4, 4, 1, -1, 2, 0, 3, 1])
    levels = Levels.leaf(m=8, n=32).planes(m=1).walk_every("m").cubes("n")
    launch, out = gather_rows[Partitioning(Space(m=11, n=28), levels)], np.zeros((11, 28), "f4")
    with rt.settings(device=H100):
        launch(table, ids, out)
        assert (out == np.where(ids[:, None] >= 0, table[ids], 0) + np.arange(28)).all()
        with pytest.raises(IndexError, match="5"):
            launch(table, ids + 1, out)
