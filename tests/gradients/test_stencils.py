"""Gathers, scatters, and the stencils whose gradients are gathered."""

import numpy as np
import pytest

import rooftile as rt
from rooftile.runtime.observe import observe
from tests.devices import DEVICES
from tests.gradients.checking import agrees_with_differences, gradients_of


@rt.function
def stepped(i, by, n):
    j = i + by
    if j >= n:
        j -= n
    return (j if j >= 0 else j + n) % n


BORDERS = {
    "clamp": lambda i, by, n: min(max(i + by, 0), n - 1),
    "wrap": lambda i, by, n: (i + by) % n,
    "wrap from above": lambda i, by, n: (i + n + by) % n,
    "mirror": lambda i, by, n: min(abs(i + by), n - 1),
    "choose": lambda i, by, n: i + by if 0 <= i + by < n else n - 1,
    "step": stepped,
}
BORDERS = {name: rt.function(f) for name, f in BORDERS.items()}
SHIFTS = (0, 1), (0, -1), (1, 0), (-2, 1)


@rt.kernel
def wave(near, before, now, speed, out):
    y, x = rt.position()
    rows, columns = now.shape
    around = sum(now[near(y, dy, rows), near(x, dx, columns)] for dy, dx in SHIFTS)
    out[y, x] = speed[y, x] * around - before[y, x]


def wave_by_numpy(near, now, speed, weights):
    of_now, of_speed = np.zeros(now.shape), np.zeros(speed.shape)
    for (y, x), weight in np.ndenumerate(weights):
        for dy, dx in SHIFTS:
            at = near(y, dy, now.shape[0]), near(x, dx, now.shape[1])
            of_now[at] += weight * speed[y, x]
            of_speed[y, x] += weight * now[at]
    return {"before": -weights, "now": of_now, "speed": of_speed}


@pytest.mark.parametrize(
    ("border", "device"),
    [*((name, "sim") for name in BORDERS), *(("clamp", x) for x in DEVICES if x != "sim")],
)
def test_a_stencil_of_any_size(border, device):
    random, near = np.random.default_rng(0), BORDERS[border]
    shapes = [((5, 37), (5, 37)), ((2, 2), (2, 2)), ((3, 4), (6, 7)), ((6, 7), (3, 4))]
    for shape, other in shapes + [((1, 5), (1, 5)), ((4, 1), (4, 1))] * (device == "sim"):
        before, speed, weights = random.normal(size=(3, *shape)).astype("f")
        now = random.normal(size=other).astype("f")
        arguments = {"near": near, "before": before, "now": now, "speed": speed, "out": speed * 0}
        want = wave_by_numpy(near, now, speed, weights)
        got = gradients_of(wave.over(shape), arguments, {"out": weights}, [*want], device)
        for name in want:
            np.testing.assert_allclose(got[name], want[name], atol=1e-5)


@pytest.mark.parametrize("border", BORDERS)
def test_a_stencil_needs_atomics_only_at_its_border(border):
    x, units = np.ones((30, 40)), []

    def note(launch, run):
        if "atomic" in launch.program.census() and launch.name.startswith("wave"):
            units.append(np.prod(launch.grid))
        run()

    arguments = {"near": BORDERS[border], "before": x, "now": x + 1, "speed": x + 2, "out": x * 0}
    with observe(note):
        gradients_of(wave.over(x.shape), arguments, {"out": x}, ["now"], "sim")
    assert 0 < sum(units) < x.size / 4


@rt.kernel
def padded(x, w, out):
    row, column = rt.position()
    total = 0.0
    for dy in range(3):
        for dx in range(3):
            total += x[row + dy, column + dx] * w[dy, dx]
    out[row + 1, column + 1] = total


@rt.kernel
def leapfrog(x, w, out):
    i, j = rt.position()
    if 0 < i < len(x) - 1 and 0 < j < x.shape[1] - 1:
        out[i, j] = w[1, 1] * (x[i - 1, j] + x[i + 1, j] * x[i, j - 1]) - out[i, j] ** 2


@rt.kernel
def channels(x, w, out):
    i = rt.position()
    for c in range(x.shape[1]):
        out[i, c] = x[i + 1, c] * x[i, c] + x[max(i - 1, 0), c] * w[0, 0]


@rt.kernel
def halved(x, w, out):
    i, j = rt.position()
    out[i, j] = x[2 * i, 2 * j] * x[2 * i + 1, 2 * j + 1] + x[2 * i + 2, 2 * j + 2] + w[i, j // 2]


@rt.kernel
def red_and_black(x, w, out):
    i, j = rt.position()
    if (i + j) % 2 and i > 0:
        out[i, j] = out[i - 1, j] * out[i, j + 1] + x[i, j] * w[0, 0]


@rt.kernel
def by_data(x, w, out):
    i = rt.position()
    place = int(abs(w[0, 0]) * 0) + (7 * i) % 5
    out[place, 0] = x[place // 2, i] ** 2
    out[place % 2, 1] += x[0, place] * w[1, 1]
    rt.atomic_add(out, (0, 2), x[i, i])


@pytest.mark.parametrize("device", ["sim", "cpu"])
@pytest.mark.parametrize(
    "launcher",
    [
        padded.over((4, 19)),
        leapfrog.over((6, 21)),
        channels.over(5),
        halved.over((2, 6)),
        red_and_black.over((6, 20)),
        by_data.over(5),
    ],
)
def test_other_patterns(launcher, device):
    random = np.random.default_rng(0)
    shapes = {"x": (6, 21), "w": (3, 3), "out": (6, 21)}
    arguments = {name: random.normal(size=shape) for name, shape in shapes.items()}
    agrees_with_differences(launcher, arguments, ["out"], device)
    if device == "sim":
        turned = {name: np.asfortranarray(x) for name, x in arguments.items()}
        agrees_with_differences(launcher, turned, ["out"], device)


def test_a_stencil_of_complex_numbers():
    @rt.kernel
    def hop(z, out):
        i = rt.position()
        out[i] = 1j * z[(i + 1) % len(z)] + z[i - 1 if i else 0]

    z = np.arange(6) * (1 + 2j)
    got = gradients_of(hop.over(6), {"z": z, "out": z * 0}, {"out": z + 1}, ["z"], "sim")
    want = -1j * np.roll(z + 1, 1) + np.append(z[1:] + 1, 0) + np.eye(6)[0]
    np.testing.assert_allclose(got["z"], want)


@pytest.mark.parametrize("t", [0, 1, 2])
def test_a_step_through_a_history_of_states(t):
    @rt.kernel
    def step(u, t):
        i = rt.position()
        u[(t + 1) % 3, i] = u[t, i] * u[t, (i + 1) % u.shape[1]] - (u[t - 1, i] if t else 0.0)

    u = np.random.default_rng(0).normal(size=(3, 9))
    agrees_with_differences(step.over(9), {"u": u, "t": t}, ["u"], "sim")


@rt.kernel
def spread_by_parts(z, cells, grid):
    i = rt.position()
    grid[cells[i], 0] += z[i]
    grid[cells[i], 1] -= z[i].real
    grid[cells[i], 2:4] = grid[cells[i], 2:4] + 2 * z[i]


@pytest.mark.parametrize("device", DEVICES)
def test_complex_numbers_and_rows_that_units_add_to_one_element(device):
    cells, weights = np.int32([0, 1, 1, 0, 1]), np.arange(8).reshape(2, 4) * np.complex64(1 + 2j)
    weights = weights.astype(np.complex64)
    arguments = {"z": np.ones(5, np.complex64), "cells": cells, "grid": 0 * weights}
    got = gradients_of(spread_by_parts.over(5), arguments, {"grid": weights}, ["z"], device)
    want = weights[:, 0] - weights[:, 1].real + 2 * weights[:, 2:].sum(1)
    np.testing.assert_array_equal(got["z"], want[cells])
