"""The simulations in Rooftile. `arrays` is NumPy or torch, and each function gives its loss."""
# mypy: ignore-errors

import numpy as np

import rooftile as rt

COURANT, DT, STATES = 0.2, 0.01, 16


@rt.function
def laplacian(at, y, x, height, width):
    around = at(max(y - 1, 0), x) + at(min(y + 1, height - 1), x)
    return around + at(y, max(x - 1, 0)) + at(y, min(x + 1, width - 1)) - 4 * at(y, x)


@rt.kernel
def wave_step(before, now, speed, following):
    y, x = rt.position()
    bend = laplacian(lambda y, x: now[y, x], y, x, *now.shape)
    following[y, x] = 2 * now[y, x] - before[y, x] + COURANT * speed[y, x] ** 2 * bend


@rt.kernel
def pull(place, ends, rest, stiffness, force):
    i = rt.position()
    a, b = ends[i, 0], ends[i, 1]
    way = place[b, :3] - place[a, :3]
    tension = stiffness[i] * (1 - rest[i] / np.linalg.norm(way)) * way
    force[a, :3] += tension
    force[b, :3] -= tension


@rt.kernel
def move(place, velocity, force, next_place, next_velocity):
    i = rt.position()
    moving = velocity[i] + DT * force[i]
    next_velocity[i] = moving
    next_place[i] = place[i] + DT * moving


@rt.kernel
def selective_scan(x, delta, a, b, c, y):
    n, d = rt.position()
    state, decay = np.zeros(STATES, np.float32), a[d, :STATES].copy()
    for t in range(x.shape[1]):
        step = delta[n, t, d]
        state = np.exp(step * decay) * state + step * x[n, t, d] * b[n, t, :STATES]
        y[n, t, d] = state @ c[n, t, :STATES]


@rt.kernel
def squared_distance(result, target, loss):
    i = rt.position()
    loss[0] += (result[i] - target[i]) ** 2


def misfit(arrays, result, target):
    loss = arrays.zeros(1, dtype=arrays.float32)
    squared_distance.over(result.shape)(result, target, loss)
    return loss


def wave(arrays, speed, start, seen, steps):
    before = now = start
    for _ in range(steps):
        following = arrays.empty_like(start)
        wave_step.over(start.shape)(before, now, speed, following)
        before, now = now, following
    return misfit(arrays, now, seen)


def spring_step(arrays, place, velocity, ends, rest, stiffness):
    force = arrays.zeros_like(place)
    pull.over(len(ends))(place, ends, rest, stiffness, force)
    moved = arrays.empty_like(place), arrays.empty_like(place)
    move.over(place.shape)(place, velocity, force, *moved)
    return moved


def springs(arrays, stiffness, velocity, place, ends, rest, target, steps):
    for _ in range(steps):
        place, velocity = spring_step(arrays, place, velocity, ends, rest, stiffness)
    return misfit(arrays, place, target)


def scan(arrays, x, delta, a, b, c, target):
    y = arrays.empty_like(x)
    selective_scan.over((len(x), len(a)))(x, delta, a, b, c, y)
    return misfit(arrays, y, target)
