"""The workloads in Warp. Its `%` keeps the sign of what is divided, as C's does."""
# mypy: ignore-errors

import numpy as np
import warp as wp

from rooftile.bench.kernels.with_warp import Grid, Line, over, over_output, over_rows

longest = 48  # of the strings that `edit_distance` takes
Ints, Block = wp.array(dtype=int), wp.array3d(dtype=float)
Bytes, Image = wp.array2d(dtype=wp.uint8), wp.array3d(dtype=wp.uint8)
Row = wp.types.vector(longest + 1, wp.int32)

over_pixels = over(lambda *args: args[-1].shape[:2])


@over_output
def blur(image: Image, out: Image):
    y, x, c = wp.tid()
    total = wp.int32(0)
    for dy in range(-1, 2):
        for dx in range(-1, 2):
            row = wp.clamp(y + dy, 0, image.shape[0] - 1)
            total += wp.int32(image[row, wp.clamp(x + dx, 0, image.shape[1] - 1), c])
    out[y, x, c] = wp.uint8(total // 9)


@over_output
def spmv(starts: Ints, cols: Ints, values: Line, x: Line, out: Line):
    row = wp.tid()
    total = wp.float32(0.0)
    for k in range(starts[row], starts[row + 1]):
        total += values[k] * x[cols[k]]
    out[row] = total


@wp.func
def _shares(u: float):
    return wp.vec3(
        0.5 * (1.5 - u) * (1.5 - u), 0.75 - (u - 1.0) * (u - 1.0), 0.5 * (u - 0.5) * (u - 0.5)
    )


@over_rows
def _particles(place: Grid, velocity: Grid, mass: Line, grid: Block):
    p = wp.tid()
    left, top = int(place[p, 0] - 0.5), int(place[p, 1] - 0.5)
    across, down = _shares(place[p, 0] - float(left)), _shares(place[p, 1] - float(top))
    for i in range(3):
        for j in range(3):
            share = across[i] * down[j] * mass[p]
            wp.atomic_add(grid, left + i, top + j, 0, share * velocity[p, 0])
            wp.atomic_add(grid, left + i, top + j, 1, share * velocity[p, 1])
            wp.atomic_add(grid, left + i, top + j, 2, share)


def particles(place, velocity, mass, grid):
    grid.fill(0)
    _particles(place, velocity, mass, grid)


@wp.func
def _squared_distance(a: Grid, i: int, b: Grid, j: int):
    total = wp.float32(0.0)
    for d in range(a.shape[1]):
        gap = a[i, d] - b[j, d]
        total += gap * gap
    return total


@over_rows
def kmeans_assign(points: Grid, centres: Grid, labels: Ints):
    i = wp.tid()
    best = wp.int32(0)
    least = wp.float32(wp.inf)
    for k in range(centres.shape[0]):
        distance = _squared_distance(points, i, centres, k)
        if distance < least:
            best = k
            least = distance
    labels[i] = best


@over_rows
def _kmeans_update(points: Grid, labels: Ints, sums: Grid, counts: Ints):
    i = wp.tid()
    for d in range(points.shape[1]):
        wp.atomic_add(sums, labels[i], d, points[i, d])
    wp.atomic_add(counts, labels[i], 1)


def kmeans_update(points, labels, sums, counts):
    sums.fill(0)
    counts.fill(0)
    _kmeans_update(points, labels, sums, counts)


@over_rows
def _compact(x: Line, threshold: float, count: Ints, out: Line):
    i = wp.tid()
    if x[i] > threshold:
        out[wp.atomic_add(count, 0, 1)] = x[i]


def compact(x, threshold, out):
    count = np.zeros(1, np.int32)
    _compact(x, threshold, count, out)
    return out[: count[0]]


@over(lambda before, *args: (before.shape[0] - 2, before.shape[1] - 2))
def _wave(before: Grid, now: Grid, after: Grid, courant: float):
    row, col = wp.tid()
    y, x = row + 1, col + 1
    around = now[y - 1, x] + now[y + 1, x] + now[y, x - 1] + now[y, x + 1]
    after[y, x] = 2.0 * now[y, x] - before[y, x] + courant * (around - 4.0 * now[y, x])


def wave(start, steps, out):
    before, now, after = start.copy(), start.copy(), start.copy()
    for _ in range(steps):
        _wave(before, now, after, 0.25)
        before, now, after = now, after, before
    out[:] = now


@over(lambda re, im, cos, *args: (len(re), len(cos)))
def fft_pass(re: Grid, im: Grid, cos: Line, sin: Line, out_re: Grid, out_im: Grid):
    row, k = wp.tid()
    odd_re = cos[k] * re[row, 2 * k + 1] - sin[k] * im[row, 2 * k + 1]
    odd_im = cos[k] * im[row, 2 * k + 1] + sin[k] * re[row, 2 * k + 1]
    even_re, even_im = re[row, 2 * k], im[row, 2 * k]
    out_re[row, k] = even_re + odd_re
    out_im[row, k] = even_im + odd_im
    out_re[row, k + cos.shape[0]] = even_re - odd_re
    out_im[row, k + cos.shape[0]] = even_im - odd_im


@over(lambda x, *args: (*x.shape[:2], x.shape[2] // 2))
def rope(x: Block, cos: Grid, sin: Grid, out: Block):
    token, head, i = wp.tid()
    a, b = x[token, head, 2 * i], x[token, head, 2 * i + 1]
    out[token, head, 2 * i] = a * cos[token, i] - b * sin[token, i]
    out[token, head, 2 * i + 1] = a * sin[token, i] + b * cos[token, i]


@over_output
def lattice(f: Block, dy: Ints, dx: Ints, out: Block):
    q, y, x = wp.tid()
    height, width = f.shape[1], f.shape[2]
    out[q, (y + dy[q] + height) % height, (x + dx[q] + width) % width] = f[q, y, x]


@over_output
def distances(a: Grid, b: Grid, out: Grid):
    i, j = wp.tid()
    out[i, j] = wp.sqrt(_squared_distance(a, i, b, j))


@over_output
def edit_distance(a: Bytes, a_length: Ints, b: Bytes, b_length: Ints, out: Ints):
    p = wp.tid()
    row = Row()
    for j in range(b_length[p] + 1):
        row[j] = j
    for i in range(a_length[p]):
        diagonal = wp.int32(row[0])
        row[0] = i + 1
        for j in range(b_length[p]):
            change = diagonal + wp.where(a[p, i] != b[p, j], 1, 0)
            diagonal = row[j + 1]
            row[j + 1] = wp.min(change, wp.min(diagonal, row[j]) + 1)
    out[p] = row[b_length[p]]


@over_pixels
def demosaic(raw: Bytes, gains: Ints, out: Image):
    y, x = wp.tid()
    red, blue = int(raw[2 * y, 2 * x]), int(raw[2 * y + 1, 2 * x + 1])
    green = (int(raw[2 * y, 2 * x + 1]) + int(raw[2 * y + 1, 2 * x])) // 2
    out[y, x, 0] = wp.uint8(wp.min(red * gains[0] // 256, 255))
    out[y, x, 1] = wp.uint8(wp.min(green * gains[1] // 256, 255))
    out[y, x, 2] = wp.uint8(wp.min(blue * gains[2] // 256, 255))


@over_rows
def skinning(rest: Grid, ids: wp.array2d(dtype=int), weights: Grid, bones: Block, out: Grid):
    v = wp.tid()
    for axis in range(3):
        total = wp.float32(0.0)
        for k in range(ids.shape[1]):
            moved = bones[ids[v, k], axis, 3]
            for c in range(3):
                moved += bones[ids[v, k], axis, c] * rest[v, c]
            total += weights[v, k] * moved
        out[v, axis] = total


@over_rows
def drawdown(prices: Grid, out: Grid):
    i = wp.tid()
    peak = prices[i, 0]
    for day in range(prices.shape[1]):
        peak = wp.max(peak, prices[i, day])
        out[i, day] = 1.0 - prices[i, day] / peak


@over_pixels
def gray_scott(state: Block, out: Block):
    y, x = wp.tid()
    height, width = state.shape[0], state.shape[1]
    up, down = (y + height - 1) % height, (y + 1) % height
    left, right = (x + width - 1) % width, (x + 1) % width
    u, v = state[y, x, 0], state[y, x, 1]
    around_u = state[up, x, 0] + state[down, x, 0] + state[y, left, 0] + state[y, right, 0]
    around_v = state[up, x, 1] + state[down, x, 1] + state[y, left, 1] + state[y, right, 1]
    out[y, x, 0] = u + 0.16 * (around_u - 4.0 * u) - u * v * v + 0.035 * (1.0 - u)
    out[y, x, 1] = v + 0.08 * (around_v - 4.0 * v) + u * v * v - 0.1 * v


@over_output
def checksums(starts: Ints, data: wp.array(dtype=wp.uint8), out: wp.array(dtype=wp.int64)):
    p = wp.tid()
    low = wp.int32(1)
    high = wp.int32(0)
    for k in range(starts[p], starts[p + 1]):
        low = (low + int(data[k])) % 65521
        high = (high + low) % 65521
    out[p] = wp.int64(high) * wp.int64(65536) + wp.int64(low)


@over_rows
def _density(points: Grid, weights: Line, grid: Grid):
    i = wp.tid()
    x, y = points[i, 0], points[i, 1]
    if x >= 0.0 and x < 1.0 and y >= 0.0 and y < 1.0:
        wp.atomic_add(
            grid, int(y * float(grid.shape[0])), int(x * float(grid.shape[1])), weights[i]
        )


def density(points, weights, grid):
    grid.fill(0)
    _density(points, weights, grid)
