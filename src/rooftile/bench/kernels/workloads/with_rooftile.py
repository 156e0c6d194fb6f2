"""The workloads in Rooftile, as a newcomer would first write them. Leave them so: it is the
compiler that should make them fast."""
# mypy: ignore-errors

import math

import numpy as np

import rooftile as rt

longest = 48  # of the strings that `edit_distance` takes


@rt.kernel
def _blur(image: rt.Tensor, out: rt.Tensor):
    y, x, c = rt.position()
    height, width, _ = image.shape
    total = 0
    for dy in range(-1, 2):
        for dx in range(-1, 2):
            row, col = min(max(y + dy, 0), height - 1), min(max(x + dx, 0), width - 1)
            total += rt.i32(image[row, col, c])
    out[y, x, c] = total // 9


def blur(image, out):
    _blur.over(image.shape)(image, out)


@rt.kernel
def _spmv(starts: rt.Tensor, cols: rt.Tensor, values: rt.Tensor, x: rt.Tensor, out: rt.Tensor):
    row = rt.position()
    total = 0.0
    for k in range(starts[row], starts[row + 1]):
        total += values[k] * x[cols[k]]
    out[row] = total


def spmv(starts, cols, values, x, out):
    _spmv.over(len(out))(starts, cols, values, x, out)


@rt.kernel
def _particles(place: rt.Tensor, velocity: rt.Tensor, mass: rt.Tensor, grid: rt.Tensor):
    p = rt.position()
    left, top = int(place[p, 0] - 0.5), int(place[p, 1] - 0.5)
    u, v = place[p, 0] - left, place[p, 1] - top
    across = 0.5 * (1.5 - u) ** 2, 0.75 - (u - 1) ** 2, 0.5 * (u - 0.5) ** 2
    down = 0.5 * (1.5 - v) ** 2, 0.75 - (v - 1) ** 2, 0.5 * (v - 0.5) ** 2
    for i in range(3):
        for j in range(3):
            share = across[i] * down[j] * mass[p]
            rt.atomic_add(grid, (left + i, top + j, 0), share * velocity[p, 0])
            rt.atomic_add(grid, (left + i, top + j, 1), share * velocity[p, 1])
            rt.atomic_add(grid, (left + i, top + j, 2), share)


def particles(place, velocity, mass, grid):
    grid.fill(0)
    _particles.over(len(mass))(place, velocity, mass, grid)


@rt.kernel
def _kmeans_assign(points: rt.Tensor, centres: rt.Tensor, labels: rt.Tensor):
    i = rt.position()
    best, least = 0, math.inf
    for k in range(len(centres)):
        distance = 0.0
        for d in range(points.shape[1]):
            distance += (points[i, d] - centres[k, d]) ** 2
        if distance < least:
            best, least = k, distance
    labels[i] = best


def kmeans_assign(points, centres, labels):
    _kmeans_assign.over(len(labels))(points, centres, labels)


@rt.kernel
def _kmeans_update(points: rt.Tensor, labels: rt.Tensor, sums: rt.Tensor, counts: rt.Tensor):
    i = rt.position()
    for d in range(points.shape[1]):
        rt.atomic_add(sums, (labels[i], d), points[i, d])
    rt.atomic_add(counts, labels[i], 1)


def kmeans_update(points, labels, sums, counts):
    sums.fill(0)
    counts.fill(0)
    _kmeans_update.over(len(points))(points, labels, sums, counts)


@rt.kernel
def _compact(x: rt.Tensor, threshold, count: rt.Tensor, out: rt.Tensor):
    i = rt.position()
    if x[i] > threshold:
        out[rt.atomic_add(count, 0, 1)] = x[i]


def compact(x, threshold, out):
    count = np.zeros(1, np.int32)
    _compact.over(len(x))(x, threshold, count, out)
    return out[: count[0]]


@rt.kernel
def _wave(before: rt.Tensor, now: rt.Tensor, after: rt.Tensor, courant: rt.f32):
    y, x = rt.position()
    y, x = y + 1, x + 1
    around = now[y - 1, x] + now[y + 1, x] + now[y, x - 1] + now[y, x + 1]
    after[y, x] = 2 * now[y, x] - before[y, x] + courant * (around - 4 * now[y, x])


def wave(start, steps, out):
    before, now, after = start.copy(), start.copy(), start.copy()
    side = len(start)
    for _ in range(steps):
        _wave.over((side - 2, side - 2))(before, now, after, 0.25)
        before, now, after = now, after, before
    out[:] = now


@rt.kernel
def _fft_pass(re, im, cos, sin, out_re, out_im):
    row, k = rt.position()
    half = len(cos)
    odd_re = cos[k] * re[row, 2 * k + 1] - sin[k] * im[row, 2 * k + 1]
    odd_im = cos[k] * im[row, 2 * k + 1] + sin[k] * re[row, 2 * k + 1]
    even_re, even_im = re[row, 2 * k], im[row, 2 * k]
    out_re[row, k], out_re[row, k + half] = even_re + odd_re, even_re - odd_re
    out_im[row, k], out_im[row, k + half] = even_im + odd_im, even_im - odd_im


def fft_pass(re, im, cos, sin, out_re, out_im):
    _fft_pass.over((len(re), len(cos)))(re, im, cos, sin, out_re, out_im)


@rt.kernel
def _rope(x: rt.Tensor, cos: rt.Tensor, sin: rt.Tensor, out: rt.Tensor):
    token, head, i = rt.position()
    a, b = x[token, head, 2 * i], x[token, head, 2 * i + 1]
    out[token, head, 2 * i] = a * cos[token, i] - b * sin[token, i]
    out[token, head, 2 * i + 1] = a * sin[token, i] + b * cos[token, i]


def rope(x, cos, sin, out):
    _rope.over((*x.shape[:2], x.shape[2] // 2))(x, cos, sin, out)


@rt.kernel
def _lattice(f: rt.Tensor, dy: rt.Tensor, dx: rt.Tensor, out: rt.Tensor):
    y, x = rt.position()
    _, height, width = f.shape
    for q in range(9):
        out[q, (y + dy[q]) % height, (x + dx[q]) % width] = f[q, y, x]


def lattice(f, dy, dx, out):
    _lattice.over(f.shape[1:])(f, dy, dx, out)


@rt.kernel
def _distances(a: rt.Tensor, b: rt.Tensor, out: rt.Tensor):
    i, j = rt.position()
    total = 0.0
    for d in range(a.shape[1]):
        total += (a[i, d] - b[j, d]) ** 2
    out[i, j] = math.sqrt(total)


def distances(a, b, out):
    _distances.over(out.shape)(a, b, out)


@rt.kernel
def _edit_distance(
    a: rt.Tensor, a_length: rt.Tensor, b: rt.Tensor, b_length: rt.Tensor, out: rt.Tensor
):
    p = rt.position()
    row = rt.local(longest + 1, rt.i32)
    for j in range(b_length[p] + 1):
        row[j] = j
    for i in range(a_length[p]):
        diagonal, row[0] = row[0], i + 1
        for j in range(b_length[p]):
            change = diagonal + (a[p, i] != b[p, j])
            diagonal = row[j + 1]
            row[j + 1] = min(change, diagonal + 1, row[j] + 1)
    out[p] = row[b_length[p]]


def edit_distance(a, a_length, b, b_length, out):
    _edit_distance.over(len(out))(a, a_length, b, b_length, out)


@rt.kernel
def _demosaic(raw: rt.Tensor, gains: rt.Tensor, out: rt.Tensor):
    y, x = rt.position()
    red, blue = rt.i32(raw[2 * y, 2 * x]), rt.i32(raw[2 * y + 1, 2 * x + 1])
    green = (rt.i32(raw[2 * y, 2 * x + 1]) + rt.i32(raw[2 * y + 1, 2 * x])) // 2
    out[y, x, 0] = min(red * gains[0] // 256, 255)
    out[y, x, 1] = min(green * gains[1] // 256, 255)
    out[y, x, 2] = min(blue * gains[2] // 256, 255)


def demosaic(raw, gains, out):
    _demosaic.over(out.shape[:2])(raw, gains, out)


@rt.kernel
def _skinning(
    rest: rt.Tensor, ids: rt.Tensor, weights: rt.Tensor, bones: rt.Tensor, out: rt.Tensor
):
    v = rt.position()
    for axis in range(3):
        total = 0.0
        for k in range(ids.shape[1]):
            moved = bones[ids[v, k], axis, 3]
            for c in range(3):
                moved += bones[ids[v, k], axis, c] * rest[v, c]
            total += weights[v, k] * moved
        out[v, axis] = total


def skinning(rest, ids, weights, bones, out):
    _skinning.over(len(out))(rest, ids, weights, bones, out)


@rt.kernel
def _drawdown(prices: rt.Tensor, out: rt.Tensor):
    i = rt.position()
    peak = prices[i, 0]
    for day in range(prices.shape[1]):
        peak = max(peak, prices[i, day])
        out[i, day] = 1 - prices[i, day] / peak


def drawdown(prices, out):
    _drawdown.over(len(out))(prices, out)


@rt.kernel
def _gray_scott(state: rt.Tensor, out: rt.Tensor):
    y, x = rt.position()
    height, width, _ = state.shape
    up, down, left, right = (y - 1) % height, (y + 1) % height, (x - 1) % width, (x + 1) % width
    u, v = state[y, x, 0], state[y, x, 1]
    around_u = state[up, x, 0] + state[down, x, 0] + state[y, left, 0] + state[y, right, 0]
    around_v = state[up, x, 1] + state[down, x, 1] + state[y, left, 1] + state[y, right, 1]
    out[y, x, 0] = u + 0.16 * (around_u - 4 * u) - u * v * v + 0.035 * (1 - u)
    out[y, x, 1] = v + 0.08 * (around_v - 4 * v) + u * v * v - 0.1 * v


def gray_scott(state, out):
    _gray_scott.over(out.shape[:2])(state, out)


@rt.kernel
def _checksums(starts: rt.Tensor, data: rt.Tensor, out: rt.Tensor):
    p = rt.position()
    low, high = 1, 0
    for k in range(starts[p], starts[p + 1]):
        low = (low + int(data[k])) % 65521
        high = (high + low) % 65521
    out[p] = high * 65536 + low


def checksums(starts, data, out):
    _checksums.over(len(out))(starts, data, out)


@rt.kernel
def _density(points: rt.Tensor, weights: rt.Tensor, grid: rt.Tensor):
    i = rt.position()
    x, y = points[i, 0], points[i, 1]
    if 0 <= x < 1 and 0 <= y < 1:
        grid[int(y * rt.f32(grid.shape[0])), int(x * rt.f32(grid.shape[1]))] += weights[i]


def density(points, weights, grid):
    grid.fill(0)
    _density.over(len(points))(points, weights, grid)
