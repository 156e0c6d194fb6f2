"""Kernels on small arrays and complex numbers, each with a twin whose scalars are written out.

`python -m tests.language.array_twins` times them.
"""

import timeit

import numpy as np

import rooftile as rt

f32 = np.float32


@rt.kernel
def pull(x, out):
    i = rt.position()
    p, total = x[i, :3], np.zeros(3, f32)
    for j in range(min(len(x), 64)):
        d = x[j, :3] - p
        square = d @ d + 0.01
        total += d / (square * np.sqrt(square))
    out[i, :3] = total


@rt.kernel
def pull_by_scalars(x, out):
    i = rt.position()
    px, py, pz = x[i, 0], x[i, 1], x[i, 2]
    tx = ty = tz = f32(0)
    for j in range(min(len(x), 64)):
        dx, dy, dz = x[j, 0] - px, x[j, 1] - py, x[j, 2] - pz
        square = dx * dx + dy * dy + dz * dz + 0.01
        cube = square * np.sqrt(square)
        tx, ty, tz = tx + dx / cube, ty + dy / cube, tz + dz / cube
    out[i, 0], out[i, 1], out[i, 2] = tx, ty, tz


@rt.kernel
def normal(x, out):
    i = rt.position()
    n = np.cross(x[i, :3], x[i, 3:6])
    out[i, :3] = n / np.linalg.norm(n)


@rt.kernel
def normal_by_scalars(x, out):
    i = rt.position()
    a, b, c, d, e, f = (x[i, k] for k in range(6))
    u, v, w = b * f - c * e, c * d - a * f, a * e - b * d
    length = np.sqrt(u * u + v * v + w * w)
    out[i, 0], out[i, 1], out[i, 2] = u / length, v / length, w / length


@rt.kernel
def bounce(x, out):
    i = rt.position()
    p, v = x[i, :2], x[i, 2:4]
    for _ in range(40):
        p = p + 0.1 * v
        if p @ p > 1:
            v = -v
    out[i, :2] = p


@rt.kernel
def bounce_by_scalars(x, out):
    i = rt.position()
    px, py, vx, vy = x[i, 0], x[i, 1], x[i, 2], x[i, 3]
    for _ in range(40):
        px, py = px + 0.1 * vx, py + 0.1 * vy
        if px * px + py * py > 1:
            vx, vy = -vx, -vy
    out[i, 0], out[i, 1] = px, py


@rt.kernel
def turn(x, out):
    i = rt.position()
    out[i, :2] += x[:2, :2].T @ x[i, :2]


@rt.kernel
def turn_by_scalars(x, out):
    i = rt.position()
    u, v = x[0, 0] * x[i, 0] + x[1, 0] * x[i, 1], x[0, 1] * x[i, 0] + x[1, 1] * x[i, 1]
    out[i, 0] += u
    out[i, 1] += v


@rt.kernel
def escape(x, out):
    i = rt.position()
    z = c = np.complex64(complex(x[i, 0], x[i, 1]))
    steps = 0
    while steps < 50 and z.real**2 + z.imag**2 < 4:
        z, steps = z * z + c, steps + 1
    out[i, 0] = steps


@rt.kernel
def escape_by_scalars(x, out):
    i = rt.position()
    u, v = a, b = x[i, 0], x[i, 1]
    steps = 0
    while steps < 50 and u**2 + v**2 < 4:
        u, v, steps = u * u - v * v + a, u * v + v * u + b, steps + 1
    out[i, 0] = steps


TWINS = {
    "pull": (pull, pull_by_scalars),
    "normal": (normal, normal_by_scalars),
    "bounce": (bounce, bounce_by_scalars),
    "turn": (turn, turn_by_scalars),
    "escape": (escape, escape_by_scalars),
}


def arguments(count):
    return np.random.default_rng(0).uniform(-1, 1, (count, 6)).astype(f32), np.zeros(
        (count, 3), f32
    )


if __name__ == "__main__":
    x, out = arguments(100_000)
    for name, kernels in TWINS.items():
        calls = [lambda k=k: k.over(len(x))(x, out) for k in kernels]
        rounds = [[timeit.timeit(call, number=1) for call in calls] for _ in range(30)]
        arrays, scalars = np.min(rounds, axis=0) * 1e6
        print(f"{name:8} {arrays:7.0f} µs, and {scalars:7.0f} µs by scalars")
