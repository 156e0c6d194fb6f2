"""One compiled kernel for many run-time sizes, each after a launch that left NaN in its scratch."""

import math

import numpy as np
import pytest

import rooftile as rt
from rooftile import tile
from rooftile.tile import Levels, Partitioning, Space


@rt.kernel
def windowed(p, q, k, v, out, most, sizes, window):
    for whole in p:
        cube = whole.until(i=sizes[0], j=sizes[1], d=sizes[2], e=sizes[3])
        queries, i = tile.view(q, "i", "d").at(cube).load(), cube.indices("i")
        top = tile.full(-1e30, rt.f32, **cube.shape("i"))
        total, mixed = (tile.full(0, rt.f32, **cube.shape(*axes)) for axes in ("i", "ie"))
        for step in cube.since(j=cube.origin("i") - window + 1):
            scores, j = (
                tile.dot(queries, tile.view(k, "j", "d").at(step).load(), "d"),
                step.indices("j"),
            )
            scores = rt.where((j <= i + 40) & (j > i - window), scores, -math.inf)
            new_top = rt.maximum(top, scores.max("j"))
            weights, fade = rt.exp(scores - new_top), rt.exp(top - new_top)
            total = total * fade + weights.sum("j")
            mixed = mixed * fade + tile.dot(weights, tile.view(v, "j", "e").at(step).load(), "j")
            top = new_top
        result = mixed / rt.maximum(total, 1)
        tile.view(out, "i", "e").at(cube).store(result)
        tile.view(most, "i").at(cube).store(result.cumsum("e").max("e"))


@pytest.mark.parametrize(("i", "j", "d", "e"), [(48, 32, 24, 40), (7, 300, 16, 16)])
def test_attention_in_a_window_reads_and_writes_nothing_past_its_bounds(i, j, d, e):
    random, space = np.random.default_rng(0), Space(i=110, j=400, d=d, e=e)
    launch = windowed[
        Partitioning(space, Levels.leaf(i=i, j=j, d=d, e=e).walk_every("j").cubes("i"))
    ]
    shapes = (110, d), (400, d), (400, e), (110, e), (110,)
    for _ in range(100):
        arrays = [np.full(shape, np.nan, "f4") for shape in shapes]
        launch(*arrays, np.array([*space.values()]), 999)
        sizes = np.array([random.choice([n, random.integers(1, n)]) for n in space.values()])
        (rows, keys, depth, width), window = sizes, int(random.integers(1, 200))
        q, k, v = arrays[0][:rows, :depth], arrays[1][:keys, :depth], arrays[2][:keys, :width]
        for x in (q, k, v):
            x[...] = random.standard_normal(x.shape)
        out, most = arrays[3:]
        out[...] = most[...] = 7
        launch(*arrays, sizes, window)

        ahead = np.arange(keys) - np.arange(rows)[:, None]
        weights = np.exp(q.astype("f8") @ k.T) * ((ahead <= 40) & (ahead > -window))
        expected = np.full(out.shape, 7.0)
        expected[:rows, :width] = weights @ v / np.maximum(weights.sum(1, keepdims=True), 1e-300)
        np.testing.assert_allclose(out, expected, atol=2e-5)
        np.testing.assert_allclose(most[:rows], out[:rows, :width].cumsum(1).max(1), atol=2e-5)
        assert (most[rows:] == 7).all()
