"""The cases in Rooftile: one unit's work, with no vectors, no tuning, and bounds checks on."""

import math
import operator
from collections.abc import Callable
from typing import Any

import rooftile as rt


@rt.kernel
def _saxpy(a: float, x: rt.Tensor, y: rt.Tensor) -> None:
    i = rt.position()
    y[i] = a * x[i] + y[i]


@rt.kernel
def _gelu(x: rt.Tensor, out: rt.Tensor) -> None:
    i = rt.position()
    v = x[i]
    out[i] = 0.5 * v * (1 + rt.tanh(0.7978845608 * (v + 0.044715 * v * v * v)))


@rt.function
def _normal_cdf(d: Any) -> Any:
    k = 1 / (1 + 0.2316419 * abs(d))
    series = 0.31938153 + k * (
        -0.356563782 + k * (1.781477937 + k * (-1.821255978 + k * 1.330274429))
    )
    tail = 0.3989422804 * rt.exp(-0.5 * d * d) * k * series
    if d > 0:
        return 1 - tail
    return tail


@rt.kernel
def _black_scholes(
    rate: float,
    volatility: float,
    price: rt.Tensor,
    strike: rt.Tensor,
    years: rt.Tensor,
    out: rt.Tensor,
) -> None:
    i = rt.position()
    s, x, t = price[i], strike[i], years[i]
    spread = volatility * rt.sqrt(t)
    d = (rt.log(s / x) + rate * t) / spread + 0.5 * spread
    out[i] = s * _normal_cdf(d) - x * rt.exp(-rate * t) * _normal_cdf(d - spread)


@rt.kernel
def _mandelbrot(pitch: float, limit: int, out: rt.Tensor) -> None:
    row, col = rt.position()
    cx, cy = rt.f32(col) * pitch - 2, rt.f32(row) * pitch - 1.5
    x, y, steps = rt.f32(0), rt.f32(0), 0
    while steps < limit and x * x + y * y <= 4:
        x, y = x * x - y * y + cx, 2 * x * y + cy
        steps += 1
    out[row, col] = steps


@rt.kernel
def _stencil(x: rt.Tensor, out: rt.Tensor) -> None:
    row, col = rt.position()
    i, j = row + 1, col + 1
    out[i, j] = 0.2 * (x[i, j] + x[i - 1, j] + x[i + 1, j] + x[i, j - 1] + x[i, j + 1])


@rt.kernel
def _n_body(mass: rt.Tensor, place: rt.Tensor, out: rt.Tensor) -> None:
    i = rt.position()
    ax, ay, az = 0.0, 0.0, 0.0
    for j in range(len(mass)):
        dx, dy, dz = place[j, 0] - place[i, 0], place[j, 1] - place[i, 1], place[j, 2] - place[i, 2]
        squared = dx * dx + dy * dy + dz * dz + 0.01
        pull = mass[j] / (squared * rt.sqrt(squared))
        ax, ay, az = ax + pull * dx, ay + pull * dy, az + pull * dz
    out[i, 0], out[i, 1], out[i, 2] = ax, ay, az


@rt.kernel
def _histogram(x: rt.Tensor, bins: rt.Tensor) -> None:
    rt.atomic_add(bins, int(x[rt.position()] * 256), 1)


@rt.kernel
def _transpose(x: rt.Tensor, out: rt.Tensor) -> None:
    row, col = rt.position()
    out[row, col] = x[col, row]


@rt.function
def _across_cube(value: Any, combine: Any) -> Any:
    partial, unit = rt.shared(rt.cube_dim(), rt.f32), rt.unit_pos()
    partial[unit] = value
    for step in rt.unroll(range(1, rt.cube_dim().bit_length())):
        rt.sync_cube()
        half = rt.cube_dim() >> step
        if unit < half:
            partial[unit] = combine(partial[unit], partial[unit + half])
    rt.sync_cube()
    return partial[0]


@rt.kernel
def _softmax(x: rt.Tensor, out: rt.Tensor) -> None:
    row, unit = rt.cube_pos(), rt.unit_pos()
    peak = -math.inf
    for col in range(unit, x.shape[1], rt.cube_dim()):
        peak = rt.maximum(peak, x[row, col])
    peak = _across_cube(peak, rt.maximum)
    total = 0.0
    for col in range(unit, x.shape[1], rt.cube_dim()):
        term = rt.exp(x[row, col] - peak)
        out[row, col] = term
        total += term
    total = _across_cube(total, operator.add)
    for col in range(unit, x.shape[1], rt.cube_dim()):
        out[row, col] /= total


def saxpy(a: float, x: Any, y: Any) -> None:
    _saxpy.over(len(y))(a, x, y)


def _over_output(kernel: Any) -> Callable[..., None]:
    return lambda *args: kernel.over(args[-1].shape if args[-1].ndim > 1 else len(args[-1]))(*args)


gelu = _over_output(_gelu)
black_scholes = _over_output(_black_scholes)
mandelbrot = _over_output(_mandelbrot)
transpose = _over_output(_transpose)


def stencil(x: Any, out: Any) -> None:
    _stencil.over((x.shape[0] - 2, x.shape[1] - 2))(x, out)


def n_body(mass: Any, place: Any, out: Any) -> None:
    _n_body.over(len(mass))(mass, place, out)


def histogram(x: Any, bins: Any) -> None:
    _histogram.over(len(x))(x, bins)


def softmax(x: Any, out: Any) -> None:
    _softmax[len(x), 128](x, out)
