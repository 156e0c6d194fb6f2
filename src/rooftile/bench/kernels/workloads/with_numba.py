"""The workloads in Numba: with `prange` where that is free of races, and on one thread where it
would need atomics."""
# mypy: ignore-errors

import math

import numba
import numpy as np
from numba import prange

f32 = np.float32
serial, parallel = numba.njit, numba.njit(parallel=True)

longest = 48  # of the strings that `edit_distance` takes


@parallel
def blur(image, out):
    height, width, channels = image.shape
    for y in prange(height):
        for x in range(width):
            for c in range(channels):
                total = 0
                for dy in range(-1, 2):
                    for dx in range(-1, 2):
                        row = min(max(y + dy, 0), height - 1)
                        total += image[row, min(max(x + dx, 0), width - 1), c]
                out[y, x, c] = total // 9


@parallel
def spmv(starts, cols, values, x, out):
    for row in prange(len(out)):
        total = f32(0)
        for k in range(starts[row], starts[row + 1]):
            total += values[k] * x[cols[k]]
        out[row] = total


@serial
def particles(place, velocity, mass, grid):
    grid.fill(0)
    for p in range(len(mass)):
        left, top = int(place[p, 0] - 0.5), int(place[p, 1] - 0.5)
        u, v = place[p, 0] - left, place[p, 1] - top
        across = 0.5 * (1.5 - u) ** 2, 0.75 - (u - 1) ** 2, 0.5 * (u - 0.5) ** 2
        down = 0.5 * (1.5 - v) ** 2, 0.75 - (v - 1) ** 2, 0.5 * (v - 0.5) ** 2
        for i in range(3):
            for j in range(3):
                share = f32(across[i] * down[j]) * mass[p]
                grid[left + i, top + j, 0] += share * velocity[p, 0]
                grid[left + i, top + j, 1] += share * velocity[p, 1]
                grid[left + i, top + j, 2] += share


@parallel
def kmeans_assign(points, centres, labels):
    for i in prange(len(points)):
        best, least = 0, f32(math.inf)
        for k in range(len(centres)):
            distance = f32(0)
            for d in range(points.shape[1]):
                distance += (points[i, d] - centres[k, d]) ** 2
            if distance < least:
                best, least = k, distance
        labels[i] = best


@serial
def kmeans_update(points, labels, sums, counts):
    sums.fill(0)
    counts.fill(0)
    for i in range(len(points)):
        label = labels[i]
        for d in range(points.shape[1]):
            sums[label, d] += points[i, d]
        counts[label] += 1


@serial
def _compact(x, threshold, out):
    count = 0
    for i in range(len(x)):
        if x[i] > threshold:
            out[count] = x[i]
            count += 1
    return count


def compact(x, threshold, out):
    return out[: _compact(x, threshold, out)]


@parallel
def _wave(before, now, after, courant):
    for y in prange(1, now.shape[0] - 1):
        for x in range(1, now.shape[1] - 1):
            around = now[y - 1, x] + now[y + 1, x] + now[y, x - 1] + now[y, x + 1]
            curve = around - f32(4) * now[y, x]
            after[y, x] = f32(2) * now[y, x] - before[y, x] + f32(courant) * curve


def wave(start, steps, out):
    before, now, after = start.copy(), start.copy(), start.copy()
    for _ in range(steps):
        _wave(before, now, after, 0.25)
        before, now, after = now, after, before
    out[:] = now


@parallel
def fft_pass(re, im, cos, sin, out_re, out_im):
    half = len(cos)
    for row in prange(len(re)):
        for k in range(half):
            odd_re = cos[k] * re[row, 2 * k + 1] - sin[k] * im[row, 2 * k + 1]
            odd_im = cos[k] * im[row, 2 * k + 1] + sin[k] * re[row, 2 * k + 1]
            even_re, even_im = re[row, 2 * k], im[row, 2 * k]
            out_re[row, k], out_re[row, k + half] = even_re + odd_re, even_re - odd_re
            out_im[row, k], out_im[row, k + half] = even_im + odd_im, even_im - odd_im


@parallel
def rope(x, cos, sin, out):
    for token in prange(x.shape[0]):
        for head in range(x.shape[1]):
            for i in range(x.shape[2] // 2):
                a, b = x[token, head, 2 * i], x[token, head, 2 * i + 1]
                out[token, head, 2 * i] = a * cos[token, i] - b * sin[token, i]
                out[token, head, 2 * i + 1] = a * sin[token, i] + b * cos[token, i]


@parallel
def lattice(f, dy, dx, out):
    _, height, width = f.shape
    for y in prange(height):
        for q in range(9):
            for x in range(width):
                out[q, (y + dy[q]) % height, (x + dx[q]) % width] = f[q, y, x]


@parallel
def distances(a, b, out):
    for i in prange(len(a)):
        for j in range(len(b)):
            total = f32(0)
            for d in range(a.shape[1]):
                total += (a[i, d] - b[j, d]) ** 2
            out[i, j] = math.sqrt(total)


@parallel
def edit_distance(a, a_length, b, b_length, out):
    for p in prange(len(out)):
        row = np.empty(longest + 1, np.int32)
        for j in range(b_length[p] + 1):
            row[j] = j
        for i in range(a_length[p]):
            diagonal, row[0] = row[0], i + 1
            for j in range(b_length[p]):
                change = diagonal + (a[p, i] != b[p, j])
                diagonal = row[j + 1]
                row[j + 1] = min(change, diagonal + 1, row[j] + 1)
        out[p] = row[b_length[p]]


@parallel
def demosaic(raw, gains, out):
    for y in prange(out.shape[0]):
        for x in range(out.shape[1]):
            red, blue = np.int32(raw[2 * y, 2 * x]), np.int32(raw[2 * y + 1, 2 * x + 1])
            green = (np.int32(raw[2 * y, 2 * x + 1]) + np.int32(raw[2 * y + 1, 2 * x])) // 2
            out[y, x, 0] = min(red * gains[0] // 256, 255)
            out[y, x, 1] = min(green * gains[1] // 256, 255)
            out[y, x, 2] = min(blue * gains[2] // 256, 255)


@parallel
def skinning(rest, ids, weights, bones, out):
    for v in prange(len(out)):
        for axis in range(3):
            total = f32(0)
            for k in range(ids.shape[1]):
                moved = bones[ids[v, k], axis, 3]
                for c in range(3):
                    moved += bones[ids[v, k], axis, c] * rest[v, c]
                total += weights[v, k] * moved
            out[v, axis] = total


@parallel
def drawdown(prices, out):
    for i in prange(len(out)):
        peak = prices[i, 0]
        for day in range(prices.shape[1]):
            peak = max(peak, prices[i, day])
            out[i, day] = f32(1) - prices[i, day] / peak


@parallel
def gray_scott(state, out):
    height, width, _ = state.shape
    for row in prange(height):
        y = np.int64(row)  # a `prange` counts in unsigned ints
        up, down = (y - 1) % height, (y + 1) % height
        for x in range(width):
            left, right = (x - 1) % width, (x + 1) % width
            u, v = state[y, x, 0], state[y, x, 1]
            around_u = state[up, x, 0] + state[down, x, 0] + state[y, left, 0] + state[y, right, 0]
            around_v = state[up, x, 1] + state[down, x, 1] + state[y, left, 1] + state[y, right, 1]
            spread_u, spread_v = around_u - f32(4) * u, around_v - f32(4) * v
            out[y, x, 0] = u + f32(0.16) * spread_u - u * v * v + f32(0.035) * (f32(1) - u)
            out[y, x, 1] = v + f32(0.08) * spread_v + u * v * v - f32(0.1) * v


@parallel
def checksums(starts, data, out):
    for p in prange(len(out)):
        low, high = 1, 0
        for k in range(starts[p], starts[p + 1]):
            low = (low + data[k]) % 65521
            high = (high + low) % 65521
        out[p] = high * 65536 + low


@serial
def density(points, weights, grid):
    grid.fill(0)
    for i in range(len(points)):
        x, y = points[i, 0], points[i, 1]
        if 0 <= x < 1 and 0 <= y < 1:
            grid[int(y * f32(grid.shape[0])), int(x * f32(grid.shape[1]))] += weights[i]
