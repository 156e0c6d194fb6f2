"""The cases in parallel Numba. Each constant is an f32, since a bare one would bring in f64."""
# mypy: ignore-errors

import math

import numba
import numpy as np
from numba import float32, njit, prange


def start(threads):
    numba.set_num_threads(min(threads, numba.config.NUMBA_NUM_THREADS))


@njit(parallel=True)
def saxpy(a, x, y):
    for i in prange(len(y)):
        y[i] = float32(a) * x[i] + y[i]


@njit(parallel=True)
def gelu(x, out):
    for i in prange(len(x)):
        v = x[i]
        inner = float32(0.7978845608) * (v + float32(0.044715) * v * v * v)
        out[i] = float32(0.5) * v * (float32(1) + math.tanh(inner))


@njit
def _normal_cdf(d):
    k = float32(1) / (float32(1) + float32(0.2316419) * abs(d))
    series = float32(1.781477937) + k * (float32(-1.821255978) + k * float32(1.330274429))
    series = float32(0.31938153) + k * (float32(-0.356563782) + k * series)
    tail = float32(0.3989422804) * math.exp(float32(-0.5) * d * d) * k * series
    if d > 0:
        return float32(1) - tail
    return tail


@njit(parallel=True)
def black_scholes(rate, volatility, price, strike, years, out):
    for i in prange(len(out)):
        s, x, t, r = price[i], strike[i], years[i], float32(rate)
        spread = float32(volatility) * math.sqrt(t)
        d = (math.log(s / x) + r * t) / spread + float32(0.5) * spread
        out[i] = s * _normal_cdf(d) - x * math.exp(-r * t) * _normal_cdf(d - spread)


@njit(parallel=True)
def mandelbrot(pitch, limit, out):
    for row in prange(out.shape[0]):
        for col in range(out.shape[1]):
            cx = float32(col) * float32(pitch) - float32(2)
            cy = float32(row) * float32(pitch) - float32(1.5)
            x, y, steps = float32(0), float32(0), 0
            while steps < limit and x * x + y * y <= float32(4):
                x, y = x * x - y * y + cx, float32(2) * x * y + cy
                steps += 1
            out[row, col] = steps


@njit(parallel=True)
def stencil(x, out):
    for i in prange(1, x.shape[0] - 1):
        for j in range(1, x.shape[1] - 1):
            total = x[i, j] + x[i - 1, j] + x[i + 1, j] + x[i, j - 1] + x[i, j + 1]
            out[i, j] = float32(0.2) * total


@njit(parallel=True)
def n_body(mass, place, out):
    for i in prange(len(mass)):
        ax, ay, az = float32(0), float32(0), float32(0)
        for j in range(len(mass)):
            dx = place[j, 0] - place[i, 0]
            dy = place[j, 1] - place[i, 1]
            dz = place[j, 2] - place[i, 2]
            squared = dx * dx + dy * dy + dz * dz + float32(0.01)
            pull = mass[j] / (squared * math.sqrt(squared))
            ax, ay, az = ax + pull * dx, ay + pull * dy, az + pull * dz
        out[i, 0], out[i, 1], out[i, 2] = ax, ay, az


@njit(parallel=True)
def histogram(x, bins):
    """Numba has no atomics on the CPU, so each thread counts a part into bins of its own."""
    parts = numba.get_num_threads()
    counts = np.zeros((parts, len(bins)), np.int32)
    for part in prange(parts):
        for value in x[part * len(x) // parts : (part + 1) * len(x) // parts]:
            counts[part, int(value * float32(256))] += 1
    for part in range(parts):
        for index in range(len(bins)):
            bins[index] += counts[part, index]


@njit(parallel=True)
def transpose(x, out):
    for row in prange(out.shape[0]):
        for col in range(out.shape[1]):
            out[row, col] = x[col, row]


@njit(parallel=True)
def softmax(x, out):
    for row in prange(x.shape[0]):
        peak, total = float32(-np.inf), float32(0)
        for col in range(x.shape[1]):
            peak = max(peak, x[row, col])
        for col in range(x.shape[1]):
            term = math.exp(x[row, col] - peak)
            out[row, col] = term
            total += term
        for col in range(x.shape[1]):
            out[row, col] /= total
