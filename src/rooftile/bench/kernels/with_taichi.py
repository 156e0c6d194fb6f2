"""The cases in Taichi, whose floats are f32 by default, and whose outermost loops are parallel."""
# mypy: ignore-errors

import os

import taichi as ti

Line = ti.types.ndarray(ti.f32, ndim=1)
Grid = ti.types.ndarray(ti.f32, ndim=2)


def start(threads):
    os.environ["TI_SKIP_VERSION_CHECK"] = "ON"  # or `init` reports to Taichi's server
    ti.init(arch=ti.cpu, cpu_max_num_threads=threads, offline_cache=False)


@ti.kernel
def saxpy(a: ti.f32, x: Line, y: Line):
    for i in y:
        y[i] = a * x[i] + y[i]


@ti.kernel
def gelu(x: Line, out: Line):
    for i in x:
        v = x[i]
        out[i] = 0.5 * v * (1 + ti.tanh(0.7978845608 * (v + 0.044715 * v * v * v)))


@ti.func
def _normal_cdf(d):
    k = 1 / (1 + 0.2316419 * abs(d))
    series = 0.31938153 + k * (
        -0.356563782 + k * (1.781477937 + k * (-1.821255978 + k * 1.330274429))
    )
    tail = 0.3989422804 * ti.exp(-0.5 * d * d) * k * series
    return 1 - tail if d > 0 else tail


@ti.kernel
def black_scholes(
    rate: ti.f32, volatility: ti.f32, price: Line, strike: Line, years: Line, out: Line
):
    for i in out:
        s, x, t = price[i], strike[i], years[i]
        spread = volatility * ti.sqrt(t)
        d = (ti.log(s / x) + rate * t) / spread + 0.5 * spread
        out[i] = s * _normal_cdf(d) - x * ti.exp(-rate * t) * _normal_cdf(d - spread)


@ti.kernel
def mandelbrot(pitch: ti.f32, limit: ti.i32, out: ti.types.ndarray(ti.i32, ndim=2)):
    for row, col in out:
        cx, cy = col * pitch - 2, row * pitch - 1.5
        x, y, steps = 0.0, 0.0, 0
        while steps < limit and x * x + y * y <= 4:
            x, y = x * x - y * y + cx, 2 * x * y + cy
            steps += 1
        out[row, col] = steps


@ti.kernel
def stencil(x: Grid, out: Grid):
    for i, j in ti.ndrange((1, x.shape[0] - 1), (1, x.shape[1] - 1)):
        out[i, j] = 0.2 * (x[i, j] + x[i - 1, j] + x[i + 1, j] + x[i, j - 1] + x[i, j + 1])


@ti.kernel
def n_body(
    mass: Line,
    place: ti.types.ndarray(ti.math.vec3, ndim=1),
    out: ti.types.ndarray(ti.math.vec3, ndim=1),
):
    for i in mass:
        total = ti.math.vec3(0)
        for j in range(mass.shape[0]):
            gap = place[j] - place[i]
            squared = gap.norm_sqr() + 0.01
            total += mass[j] / (squared * ti.sqrt(squared)) * gap
        out[i] = total


@ti.kernel
def histogram(x: Line, bins: ti.types.ndarray(ti.i32, ndim=1)):
    for i in x:
        bins[int(x[i] * 256)] += 1


@ti.kernel
def transpose(x: Grid, out: Grid):
    for row, col in out:
        out[row, col] = x[col, row]


@ti.kernel
def softmax(x: Grid, out: Grid):
    for row in range(x.shape[0]):
        peak, total = -ti.math.inf, 0.0
        for col in range(x.shape[1]):
            peak = max(peak, x[row, col])
        for col in range(x.shape[1]):
            term = ti.exp(x[row, col] - peak)
            out[row, col] = term
            total += term
        for col in range(x.shape[1]):
            out[row, col] = out[row, col] / total
