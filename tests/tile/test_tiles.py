"""Tile math against NumPy. Rows of 11 are held as vectors of several widths and a scalar."""

import numpy as np
import pytest

import rooftile as rt
from rooftile import tile
from rooftile.tile import Levels, Partitioning, Space
from tests.devices import DEVICES
from tests.tile.cases import integers, run

M, N, K = 4, 11, 4
WHOLE = Partitioning(Space(m=M, n=N, k=K), Levels.leaf(m=M, n=N, k=K).units(m=1).cubes())
X, Y = integers(M, N), integers(N, K, seed=1)


@rt.function
def staircase(v, limit):
    if v < 0:
        return -v
    step = 1.0
    if v > limit:
        step = 2.0
    return v * step


@rt.function
def halvings(v):
    count = 0
    while abs(v) >= 1:
        v, count = v / 2, count + 1
    return count


def every_operation(x, y, leaf):
    rows, columns = leaf.indices("m"), leaf.indices("n")
    return {
        "arithmetic": (2 * x - x * x) / 4 + abs(-x),
        "broadcast": x - x.max("n") + x.min("m"),
        "outer": rows * 100 + columns,
        "turned": x.transpose("n", "m"),
        "two orders": x + x.transpose("n", "m"),
        "row sums": x.sum("n"),
        "column sums": x.sum("m"),
        "three axes": (x * y).sum("m").max("k"),
        "counted": ((x > 0) & (columns != 3)).sum("n"),
        "sub-tile": x[1:4, 2:9],
        "strided": x[::-2, 1::3],
        "column": x[:, -1] * x[2, 3] + x.sum("n").sum("m"),
        "dot": tile.dot(x, y, "n"),
        "dot of rows": tile.dot(x, y.transpose("k", "n"), "n"),
        "narrow dot": tile.dot((x * 14).astype(rt.i8), (y * 14).astype(rt.i8), "n"),
        "branching": x.map(staircase, rows),
        "looping": x.map(halvings),
        "math": rt.where(x > 0, rt.sqrt(x * x), rt.maximum(x, -3)),
        "full": tile.full(7, rt.i32, m=2, n=3) // 2,
    }


ROWS, COLUMNS = np.indices((M, N))
EXPECTED = {
    "arithmetic": (2 * X - X * X) / 4 + abs(X),
    "broadcast": X - X.max(1, keepdims=True) + X.min(0),
    "outer": ROWS * 100 + COLUMNS,
    "turned": X.T,
    "two orders": 2 * X,
    "row sums": X.sum(1),
    "column sums": X.sum(0),
    "three axes": (X[:, :, None] * Y).sum(0).max(1),
    "counted": ((X > 0) & (COLUMNS != 3)).sum(1),
    "sub-tile": X[1:4, 2:9],
    "strided": X[::-2, 1::3],
    "column": X[:, -1] * X[2, 3] + X.sum(),
    "dot": X @ Y,
    "dot of rows": X @ Y,
    "narrow dot": X @ Y * 14 * 14,
    "branching": np.where(X < 0, -X, np.where(X > ROWS, 2 * X, X)),
    "looping": np.frexp(X)[1],
    "math": np.maximum(X, -3),
    "full": np.full((2, 3), 3),
}
SHAPES = {name: expected.shape for name, expected in EXPECTED.items()}


@pytest.mark.parametrize("device", DEVICES)
def test_tile_math_is_numpys(device):
    def kernel(p, x: rt.Tensor, y: rt.Tensor, out: rt.Tensor):
        for cube in p:
            for leaf in cube:
                tiles = (
                    tile.view(x, "m", "n").at(leaf).load(),
                    tile.view(y, "n", "k").at(leaf).load(),
                )
                for i, (name, result) in enumerate(every_operation(*tiles, leaf).items()):
                    assert result.shape == SHAPES[name]
                    for j, place in enumerate(np.ndindex(result.shape)):
                        out[i, j] = result[place]

    blank = np.zeros((len(EXPECTED), M * N), "f4")
    # A driver is slow to compile hundreds of checks, and the simulator makes its own.
    out = run(kernel, WHOLE, X, Y, blank, device=device, checked=False)
    for row, (name, expected) in zip(out, EXPECTED.items(), strict=True):
        assert row[: expected.size].tolist() == expected.ravel().tolist(), name


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda x: x + x[:, :4], "tiles of 11 and 4 along 'n' differ"),
        (lambda x: x.sum("k"), "'k'"),
        (lambda x: x[4], "has no element 4 along 'm'"),
        (lambda x: x[0, 0, 0], "fewer indices"),
        (lambda x: x[rt.lane()], "a tile's index"),
        (lambda x: x[rt.lane() :], "a tile's slice"),
        (lambda x: x[3:3], "at least one element"),
        (lambda x: x.transpose("n"), "in some order"),
        (lambda x: bool(x > 0), "no single truth"),
        (lambda x: x + rt.vector(rt.f32(1), 4), "a vector has no named axis"),
        (lambda x: tile.dot(x, 2, "n"), "dot multiplies tiles"),
        (lambda x: tile.full(0, rt.f32), "at least one axis"),
        (lambda x: tile.full(0, rt.f32, m=10**5, n=10**5), "10,000,000,000 elements"),
    ],
)
def test_a_mistake_with_a_tile_is_named(mistake, message):
    def kernel(p, x: rt.Tensor):
        mistake(tile.view(x, "m", "n").at(p).load())

    with pytest.raises((rt.CompileError, rt.InvalidConfig), match=message):
        run(kernel, WHOLE, X)


@pytest.mark.parametrize("device", DEVICES[:3])
def test_print_shows_a_tiles_values(device, capsys):
    def kernel(p, x: rt.Tensor):
        for cube in p:
            for leaf in cube:
                rows = tile.view(x, "m", "n").at(leaf).load()
                print(rows.astype(rt.i32))
                print(f"first {rows[0, :2]:.1f}")

    run(kernel, WHOLE, X, device=device)
    rows = "\n ".join(f"[{' '.join(str(int(v)) for v in row)}]" for row in X)
    assert capsys.readouterr().out == f"[{rows}]\nfirst [{X[0, 0]:.1f} {X[0, 1]:.1f}]\n"
