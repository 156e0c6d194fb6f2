"""The same forward kernels, with adjoints that were derived for each whole simulation."""
# mypy: ignore-errors

import numpy as np

import rooftile as rt
from rooftile.bench.gradients import with_rooftile as forward
from rooftile.bench.gradients.with_rooftile import COURANT, DT, STATES, laplacian

CHUNK = 32  # steps of a scan whose states are computed again together


@rt.kernel
def misfit_and_gradient(result, target, loss, of_result):
    i = rt.position()
    loss[0] += (result[i] - target[i]) ** 2
    of_result[i] = 2 * (result[i] - target[i])


def gradient_of_misfit(result, target):
    of_result = np.empty_like(result)
    misfit_and_gradient.over(result.shape)(result, target, np.zeros(1, np.float32), of_result)
    return of_result


@rt.kernel
def wave_back(now, speed, of_following, of_other, of_speed):
    """`of_other` holds the gradient of the step after `following`, and ends as that of `now`."""
    y, x = rt.position()
    given = of_following[y, x]
    spread = laplacian(lambda y, x: speed[y, x] ** 2 * of_following[y, x], y, x, *now.shape)
    bend = laplacian(lambda y, x: now[y, x], y, x, *now.shape)
    of_other[y, x] = 2 * given - of_other[y, x] + COURANT * spread
    of_speed[y, x] += 2 * COURANT * speed[y, x] * bend * given


def wave(speed, start, seen, steps):
    fields = [start, start]
    for _ in range(steps):
        fields.append(np.empty_like(start))
        forward.wave_step.over(start.shape)(fields[-3], fields[-2], speed, fields[-1])
    of_following = gradient_of_misfit(fields.pop(), seen)
    of_other, of_speed = np.zeros_like(start), np.zeros_like(start)
    for _ in range(steps):
        wave_back.over(start.shape)(fields.pop(), speed, of_following, of_other, of_speed)
        of_following, of_other = of_other, of_following
    return [of_speed]


@rt.kernel
def move_back(of_place, of_velocity):
    i = rt.position()
    of_velocity[i] += DT * of_place[i]


@rt.kernel
def pull_back(place, ends, rest, stiffness, of_velocity, of_place, of_stiffness):
    i = rt.position()
    a, b = ends[i, 0], ends[i, 1]
    way = place[b, :3] - place[a, :3]
    of_tension = DT * (of_velocity[a, :3] - of_velocity[b, :3])
    inverse = 1 / np.linalg.norm(way)
    along, slack = of_tension @ way, rest[i] * inverse
    of_stiffness[i] += (1 - slack) * along
    of_way = stiffness[i] * ((1 - slack) * of_tension + slack * inverse * inverse * along * way)
    of_place[a, :3] -= of_way
    of_place[b, :3] += of_way


def springs(stiffness, velocity, place, ends, rest, target, steps):
    places = [place]
    for _ in range(steps):
        place, velocity = forward.spring_step(np, place, velocity, ends, rest, stiffness)
        places.append(place)
    of_place = gradient_of_misfit(places.pop(), target)
    of_velocity, of_stiffness = np.zeros_like(place), np.zeros_like(stiffness)
    for _ in range(steps):
        move_back.over(place.shape)(of_place, of_velocity)
        given = places.pop(), ends, rest, stiffness
        pull_back.over(len(ends))(*given, of_velocity, of_place, of_stiffness)
    return [of_stiffness, of_velocity]


@rt.kernel
def scan_with_starts(x, delta, a, b, c, y, starts):
    n, d = rt.position()
    state, decay = np.zeros(STATES, np.float32), a[d, :STATES].copy()
    for chunk in range(starts.shape[1]):
        starts[n, chunk, :STATES, d] = state
        for t in range(chunk * CHUNK, min(chunk * CHUNK + CHUNK, x.shape[1])):
            step = delta[n, t, d]
            state = np.exp(step * decay) * state + step * x[n, t, d] * b[n, t, :STATES]
            y[n, t, d] = state @ c[n, t, :STATES]


@rt.kernel
def scan_back(x, delta, a, b, c, starts, of_y, of_x, of_delta, of_a, of_b, of_c):
    n, d = rt.position()
    decay, states = a[d, :STATES].copy(), rt.local((CHUNK + 1, STATES), rt.f32)
    of_state, of_decay = np.zeros(STATES, np.float32), np.zeros(STATES, np.float32)
    for chunk in range(starts.shape[1] - 1, -1, -1):
        first, state = chunk * CHUNK, starts[n, chunk, :STATES, d].copy()
        count = min(CHUNK, x.shape[1] - first)
        states[0, :] = state
        for k in range(count):
            t = first + k
            step = delta[n, t, d]
            state = np.exp(step * decay) * state + step * x[n, t, d] * b[n, t, :STATES]
            states[k + 1, :] = state
        for k in range(count - 1, -1, -1):
            t = first + k
            step, value, given = delta[n, t, d], x[n, t, d], of_y[n, t, d]
            of_c[n, t, :STATES] += given * states[k + 1, :]
            of_state = of_state + given * c[n, t, :STATES]
            of_b[n, t, :STATES] += step * value * of_state
            of_input = of_state @ b[n, t, :STATES]
            of_state = of_state * np.exp(step * decay)
            of_exponent = of_state * states[k, :]
            of_decay = of_decay + step * of_exponent
            of_x[n, t, d] = step * of_input
            of_delta[n, t, d] = value * of_input + of_exponent @ decay
    of_a[d, :STATES] += of_decay


def scan(x, delta, a, b, c, target):
    (batch, length, channels), y = x.shape, np.empty_like(x)
    starts = np.empty((batch, -(-length // CHUNK), STATES, channels), np.float32)
    scan_with_starts.over((batch, channels))(x, delta, a, b, c, y, starts)
    found = [np.empty_like(x), np.empty_like(x), *map(np.zeros_like, (a, b, c))]
    of_y = gradient_of_misfit(y, target)
    scan_back.over((batch, channels))(x, delta, a, b, c, starts, of_y, *found)
    return found
