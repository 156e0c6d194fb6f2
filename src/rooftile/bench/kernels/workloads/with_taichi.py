"""The workloads in Taichi, where `+=` on an array is atomic."""
# mypy: ignore-errors

import numpy as np
import taichi as ti

longest = 48  # of the strings that `edit_distance` takes
Array = ti.types.ndarray()


@ti.kernel
def blur(image: Array, out: Array):
    height, width = image.shape[0], image.shape[1]
    for y, x in ti.ndrange(height, width):
        for c in range(image.shape[2]):
            total = 0
            for dy, dx in ti.static(ti.ndrange((-1, 2), (-1, 2))):
                row, col = min(max(y + dy, 0), height - 1), min(max(x + dx, 0), width - 1)
                total += ti.i32(image[row, col, c])
            out[y, x, c] = ti.u8(total // 9)


@ti.kernel
def spmv(starts: Array, cols: Array, values: Array, x: Array, out: Array):
    for row in out:
        total = 0.0
        for k in range(starts[row], starts[row + 1]):
            total += values[k] * x[cols[k]]
        out[row] = total


@ti.kernel
def _particles(place: Array, velocity: Array, mass: Array, grid: Array):
    for p in mass:
        left, top = int(place[p, 0] - 0.5), int(place[p, 1] - 0.5)
        u, v = place[p, 0] - left, place[p, 1] - top
        across = [0.5 * (1.5 - u) ** 2, 0.75 - (u - 1) ** 2, 0.5 * (u - 0.5) ** 2]
        down = [0.5 * (1.5 - v) ** 2, 0.75 - (v - 1) ** 2, 0.5 * (v - 0.5) ** 2]
        for i, j in ti.static(ti.ndrange(3, 3)):
            share = across[i] * down[j] * mass[p]
            grid[left + i, top + j, 0] += share * velocity[p, 0]
            grid[left + i, top + j, 1] += share * velocity[p, 1]
            grid[left + i, top + j, 2] += share


def particles(place, velocity, mass, grid):
    grid.fill(0)
    _particles(place, velocity, mass, grid)


@ti.kernel
def kmeans_assign(points: Array, centres: Array, labels: Array):
    for i in labels:
        best, least = 0, ti.math.inf
        for k in range(centres.shape[0]):
            distance = 0.0
            for d in range(points.shape[1]):
                distance += (points[i, d] - centres[k, d]) ** 2
            if distance < least:
                best, least = k, distance
        labels[i] = best


@ti.kernel
def _kmeans_update(points: Array, labels: Array, sums: Array, counts: Array):
    for i in labels:
        for d in range(points.shape[1]):
            sums[labels[i], d] += points[i, d]
        counts[labels[i]] += 1


def kmeans_update(points, labels, sums, counts):
    sums.fill(0)
    counts.fill(0)
    _kmeans_update(points, labels, sums, counts)


@ti.kernel
def _compact(x: Array, threshold: ti.f32, count: Array, out: Array):
    for i in x:
        if x[i] > threshold:
            out[ti.atomic_add(count[0], 1)] = x[i]


def compact(x, threshold, out):
    count = np.zeros(1, np.int32)
    _compact(x, threshold, count, out)
    return out[: count[0]]


@ti.kernel
def _wave(before: Array, now: Array, after: Array, courant: ti.f32):
    for y in range(1, now.shape[0] - 1):
        for x in range(1, now.shape[1] - 1):
            around = now[y - 1, x] + now[y + 1, x] + now[y, x - 1] + now[y, x + 1]
            after[y, x] = 2 * now[y, x] - before[y, x] + courant * (around - 4 * now[y, x])


def wave(start, steps, out):
    before, now, after = start.copy(), start.copy(), start.copy()
    for _ in range(steps):
        _wave(before, now, after, 0.25)
        before, now, after = now, after, before
    out[:] = now


@ti.kernel
def fft_pass(re: Array, im: Array, cos: Array, sin: Array, out_re: Array, out_im: Array):
    half = cos.shape[0]
    for row in range(re.shape[0]):
        for k in range(half):
            odd_re = cos[k] * re[row, 2 * k + 1] - sin[k] * im[row, 2 * k + 1]
            odd_im = cos[k] * im[row, 2 * k + 1] + sin[k] * re[row, 2 * k + 1]
            even_re, even_im = re[row, 2 * k], im[row, 2 * k]
            out_re[row, k], out_re[row, k + half] = even_re + odd_re, even_re - odd_re
            out_im[row, k], out_im[row, k + half] = even_im + odd_im, even_im - odd_im


@ti.kernel
def rope(x: Array, cos: Array, sin: Array, out: Array):
    for token, head in ti.ndrange(x.shape[0], x.shape[1]):
        for i in range(x.shape[2] // 2):
            a, b = x[token, head, 2 * i], x[token, head, 2 * i + 1]
            out[token, head, 2 * i] = a * cos[token, i] - b * sin[token, i]
            out[token, head, 2 * i + 1] = a * sin[token, i] + b * cos[token, i]


@ti.kernel
def lattice(f: Array, dy: Array, dx: Array, out: Array):
    height, width = f.shape[1], f.shape[2]
    for q, y in ti.ndrange(9, height):
        for x in range(width):
            out[q, (y + dy[q]) % height, (x + dx[q]) % width] = f[q, y, x]


@ti.kernel
def distances(a: Array, b: Array, out: Array):
    for i, j in out:
        total = 0.0
        for d in range(a.shape[1]):
            total += (a[i, d] - b[j, d]) ** 2
        out[i, j] = ti.sqrt(total)


@ti.kernel
def edit_distance(a: Array, a_length: Array, b: Array, b_length: Array, out: Array):
    for p in out:
        row = ti.Vector.zero(ti.i32, longest + 1)
        for j in range(b_length[p] + 1):
            row[j] = j
        for i in range(a_length[p]):
            diagonal = row[0]
            row[0] = i + 1
            for j in range(b_length[p]):
                change = diagonal + (1 if a[p, i] != b[p, j] else 0)
                diagonal = row[j + 1]
                row[j + 1] = min(change, diagonal + 1, row[j] + 1)
        out[p] = row[b_length[p]]


@ti.kernel
def demosaic(raw: Array, gains: Array, out: Array):
    for y in range(out.shape[0]):
        for x in range(out.shape[1]):
            red, blue = ti.i32(raw[2 * y, 2 * x]), ti.i32(raw[2 * y + 1, 2 * x + 1])
            green = (ti.i32(raw[2 * y, 2 * x + 1]) + ti.i32(raw[2 * y + 1, 2 * x])) // 2
            out[y, x, 0] = ti.u8(min(red * gains[0] // 256, 255))
            out[y, x, 1] = ti.u8(min(green * gains[1] // 256, 255))
            out[y, x, 2] = ti.u8(min(blue * gains[2] // 256, 255))


@ti.kernel
def skinning(rest: Array, ids: Array, weights: Array, bones: Array, out: Array):
    for v in range(out.shape[0]):
        for axis in ti.static(range(3)):
            total = 0.0
            for k in range(ids.shape[1]):
                moved = bones[ids[v, k], axis, 3]
                for c in ti.static(range(3)):
                    moved += bones[ids[v, k], axis, c] * rest[v, c]
                total += weights[v, k] * moved
            out[v, axis] = total


@ti.kernel
def drawdown(prices: Array, out: Array):
    for i in range(out.shape[0]):
        peak = prices[i, 0]
        for day in range(prices.shape[1]):
            peak = max(peak, prices[i, day])
            out[i, day] = 1 - prices[i, day] / peak


@ti.kernel
def gray_scott(state: Array, out: Array):
    height, width = state.shape[0], state.shape[1]
    for y in range(height):
        up, down = (y - 1) % height, (y + 1) % height
        for x in range(width):
            left, right = (x - 1) % width, (x + 1) % width
            u, v = state[y, x, 0], state[y, x, 1]
            around_u = state[up, x, 0] + state[down, x, 0] + state[y, left, 0] + state[y, right, 0]
            around_v = state[up, x, 1] + state[down, x, 1] + state[y, left, 1] + state[y, right, 1]
            out[y, x, 0] = u + 0.16 * (around_u - 4 * u) - u * v * v + 0.035 * (1 - u)
            out[y, x, 1] = v + 0.08 * (around_v - 4 * v) + u * v * v - 0.1 * v


@ti.kernel
def checksums(starts: Array, data: Array, out: Array):
    for p in out:
        low, high = 1, 0
        for k in range(starts[p], starts[p + 1]):
            low = (low + ti.i32(data[k])) % 65521
            high = (high + low) % 65521
        out[p] = ti.i64(high) * 65536 + low


@ti.kernel
def _density(points: Array, weights: Array, grid: Array):
    for i in weights:
        x, y = points[i, 0], points[i, 1]
        if 0 <= x < 1 and 0 <= y < 1:
            grid[int(y * grid.shape[0]), int(x * grid.shape[1])] += weights[i]


def density(points, weights, grid):
    grid.fill(0)
    _density(points, weights, grid)
