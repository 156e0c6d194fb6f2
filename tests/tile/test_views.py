"""Loading and storing views of tensors and of functions."""

import numpy as np
import pytest

import rooftile as rt
from rooftile import tile
from rooftile.tile import Level, Levels, Partitioning, Space
from tests.devices import DEVICES
from tests.tile.cases import LEVELS, SPACE, integers, on_devices, run

M, N, K = SPACE.values()
ROWS = Partitioning(Space(m=M, n=N), Levels.leaf(m=2, n=16).units(m=3).cubes("m"))


@on_devices(["units along k", "planes across", "groups along k", "split-K", "stream-K", "fillers"])
def test_a_copy_is_made_once_whatever_splits_the_other_axes(device, name):
    def kernel(p, x: rt.Tensor, out: rt.Tensor):
        tile.view(out, "m", "n").at(p).store(tile.view(x, "n", "m"), combine="add")

    x, p = integers(N, M), Partitioning(SPACE, LEVELS[name])
    assert (run(kernel, p, x, np.ones((M, N), "f4"), device=device) == x.T + 1).all()


@pytest.mark.parametrize("device", DEVICES)
def test_a_softmax_fills_what_overhangs(device):
    def kernel(p, x: rt.Tensor, out: rt.Tensor):
        for cube in p:
            for unit in cube:
                rows = tile.view(x, "m", "n").at(unit).load(fill=-np.inf)
                weights = (rows - rows.max("n")).map(rt.exp)
                tile.view(out, "m", "n").at(unit).store(weights / weights.sum("n"))

    x = integers(M, N) / 4 - 5
    out = run(kernel, ROWS, x, np.full((M + 1, N + 1), 7, "f4"), device=device)
    np.testing.assert_allclose(out[:M, :N], np.exp(x) / np.exp(x).sum(1, keepdims=True), rtol=1e-5)
    assert (out[M] == 7).all() and (out[:, N] == 7).all()


@pytest.mark.parametrize("device", DEVICES)
def test_a_function_is_a_view_and_is_called_only_inside_the_space(device):
    def kernel(p, pages: rt.Tensor, table: rt.Tensor, out: rt.Tensor):
        def paged(m, n, width=0):
            at = table[m // 2], m % 2, n
            return pages.load(at, width) if width else pages[at]

        source = tile.view(paged, "m", "n", dtype=rt.f32, vectors_along="n")
        target = tile.view(out, "m", "n").at(p)
        target.store(source, through=lambda rows, region: rows + region.indices("m"))

    pages, table = integers(6, 2, N), np.array([3, 0, 5, 1, 4, 2], "i4")
    p = Partitioning(ROWS.space, Levels.leaf(m=2, n=4).units(n=3).cubes("m", "n"))
    out = run(kernel, p, pages, table, np.zeros((M, N), "f4"), device=device)
    assert (out == pages[table].reshape(-1, N)[:M] + np.arange(M)[:, None]).all()


def test_a_cubes_own_memory_is_no_race_between_cubes():
    def kernel(p, x: rt.Tensor, out: rt.Tensor):
        row, own = rt.shared(N, rt.f32), rt.local(N, rt.f32)
        for cube in p:
            tile.view(row, "n").at(cube).store(tile.view(x, "n"))
            rt.sync_cube()
            tile.view(own, "n").at(cube).store(tile.view(row, "n").at(cube).load() * 2)
            tile.view(out, "m", "n").at(cube).store(tile.view(own, "n"))

    x = integers(N)
    assert (run(kernel, ROWS, x, np.zeros((M, N), "f4")) == 2 * x).all()


@pytest.mark.parametrize("device", DEVICES)
def test_units_add_their_tiles_atomically(device):
    def kernel(p, x: rt.Tensor, out: rt.Tensor):
        for cube in p:
            for unit in cube:
                sums = tile.view(x, "m", "n").at(unit).load().sum("m")
                tile.view(out, "n").at(unit).store(sums, combine="add")

    x = integers(M, N)
    assert (run(kernel, ROWS, x, np.zeros(N, "f4"), device=device) == x.sum(0)).all()


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda x, p, cube, unit: tile.view(x, "m"), "has 2 axes, but the view names"),
        (lambda x, p, cube, unit: tile.view(x, "m", "m"), "distinct axis names"),
        (lambda x, p, cube, unit: tile.view(x, "m", "z").at(cube), "'z'"),
        (lambda x, p, cube, unit: tile.view(x, "m", "n", dtype=rt.f16), "view of a function"),
        (lambda x, p, cube, unit: tile.view(abs, "m"), "together with dtype="),
        (lambda x, p, cube, unit: tile.view(x, "m", "n").load(), "no region yet"),
        (lambda x, p, cube, unit: tile.view(x, "m", "n").at(0), "takes a region"),
        (lambda x, p, cube, unit: tile.view(x, "m", "n").at(p).load(), "only known at run time"),
        (lambda x, p, cube, unit: tile.view(x, "m", "n").at(unit).store(x), "a tile, a number"),
        (lambda x, p, cube, unit: tile.view(x[0], "n").at(cube).store(0), "cubes.* splits 'm'"),
        (
            lambda x, p, cube, unit: tile.view(x[0], "n").at(unit).store(0, combine="separate"),
            r"units\(m=3\) splits 'm'",
        ),
        (
            lambda x, p, cube, unit: tile.view(x, "m", "n").at(unit).store(0, combine="max"),
            "not 'max'",
        ),
        (
            lambda x, p, cube, unit: tile.view(abs, "m", dtype=rt.f32).at(unit).store(0),
            "cannot be written",
        ),
        (
            lambda x, p, cube, unit: tile.view(x[:, 0], "m").at(unit).store(unit.indices("n")),
            "cannot be stored in a region",
        ),
        (
            lambda x, p, cube, unit: tile.view(x[0], "n").at(p).store(p.indices("n")),
            "a plain store would race",
        ),
        (lambda x, p, cube, unit: iter(unit), "is a leaf"),
        (lambda x, p, cube, unit: cube.over("n"), "takes a level"),
    ],
)
def test_a_mistake_with_a_view_is_named(mistake, message):
    def kernel(p, x: rt.Tensor):
        for cube in p:
            for unit in cube:
                mistake(x, p, cube, unit)

    with pytest.raises((rt.CompileError, rt.InvalidConfig), match=message):
        run(kernel, ROWS.dynamic("m"), integers(M, N))


def test_a_store_that_every_cube_would_make_is_refused():
    def kernel(p, x: rt.Tensor):
        for rows in p.over(Level.every(m=4)):
            tile.view(x, "m", "n").at(rows).store(0)

    with pytest.raises(rt.CompileError, match="a plain store would race"):
        run(kernel, ROWS, integers(M, N))


def test_views_at_unrelated_regions_are_refused():
    def kernel(p, x: rt.Tensor):
        for cube in p:
            for unit in cube:
                for rows in cube.over(Level.every(m=2)):
                    view = tile.view(x, "m", "n")
                    view.at(unit).store(view.at(rows))

    with pytest.raises(rt.CompileError, match="regions of different loops"):
        run(kernel, ROWS, integers(M, N))
