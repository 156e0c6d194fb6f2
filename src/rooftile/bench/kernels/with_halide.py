"""The cases in Halide, each with the schedule that its tutorials teach. Its first axis is NumPy's
last, and a Python float beside an f32 is an f32."""
# mypy: ignore-errors

import functools
import os

import halide as hl
import numpy as np

_LANES = 16
_CHUNK = 4096
_GUARD = hl.TailStrategy.GuardWithIf

x, y, outer, inner, tile_x, tile_y = map(hl.Var, ("x", "y", "outer", "inner", "tile_x", "tile_y"))


def start(threads):
    os.environ["HL_NUM_THREADS"] = str(threads)


def _pipeline(define):
    """Compile at the first call. `define` gets a parameter for each input, and the output."""
    compiled = None

    def parameter(arg):
        if isinstance(arg, np.ndarray):
            return hl.ImageParam(hl.Float(32), arg.ndim)
        return hl.Param(hl.Int(32) if isinstance(arg, int) else hl.Float(32))

    @functools.wraps(define)
    def run(*args):
        nonlocal compiled
        if compiled is None:
            inputs, out = list(map(parameter, args[:-1])), hl.Func()
            define(*inputs, out)
            compiled = out.compile_to_callable(inputs)
        compiled(*args)

    return run


def _in_chunks(stage):
    stage.split(x, outer, inner, _CHUNK, _GUARD).parallel(outer).vectorize(inner, _LANES)


@_pipeline
def saxpy(a, xs, out):
    out[x] = hl.undef(hl.Float(32))
    out[x] += a * xs[x]
    _in_chunks(out.update())


@_pipeline
def gelu(xs, out):
    v = xs[x]
    out[x] = 0.5 * v * (1 + hl.tanh(hl.f32(0.7978845608) * (v + hl.f32(0.044715) * v * v * v)))
    _in_chunks(out)


def _normal_cdf(d):
    k, series = 1 / (1 + hl.f32(0.2316419) * hl.abs(d)), 0
    for term in (1.330274429, -1.821255978, 1.781477937, -0.356563782, 0.31938153):
        series = k * (hl.f32(term) + series)
    tail = hl.f32(0.3989422804) * hl.exp(-0.5 * d * d) * series
    return hl.select(d > 0, 1 - tail, tail)


@_pipeline
def black_scholes(rate, volatility, price, strike, years, out):
    s, k, t = price[x], strike[x], years[x]
    spread = volatility * hl.sqrt(t)
    d = (hl.log(s / k) + rate * t) / spread + 0.5 * spread
    out[x] = s * _normal_cdf(d) - k * hl.exp(-t * rate) * _normal_cdf(d - spread)
    _in_chunks(out)


@_pipeline
def mandelbrot(pitch, limit, out):
    """Halide has no loop that ends early, so every point takes every step."""
    state, step = hl.Func(), hl.RDom([(0, limit)])
    state[x, y] = (hl.f32(0), hl.f32(0), 0)
    re, im, steps = (state[x, y][part] for part in range(3))
    inside = (re * re + im * im <= 4) & (step.x >= 0)
    state[x, y] = (
        hl.select(inside, re * re - im * im + (hl.f32(x) * pitch - 2), re),
        hl.select(inside, 2 * re * im + (hl.f32(y) * pitch - 1.5), im),
        hl.select(inside, steps + 1, steps),
    )
    out[x, y] = state[x, y][2]
    out.parallel(y).vectorize(x, _LANES)
    state.compute_at(out, x).vectorize(x).update().reorder(x, step.x).vectorize(x)


@_pipeline
def _stencil(xs, out):
    total = xs[x + 1, y + 1] + xs[x + 1, y] + xs[x + 1, y + 2] + xs[x, y + 1] + xs[x + 2, y + 1]
    out[x, y] = hl.f32(0.2) * total
    out.parallel(y, 16).vectorize(x, _LANES)


def stencil(xs, out):
    _stencil(xs, out[1:-1, 1:-1])


@_pipeline
def n_body(mass, place, out):
    total, j = hl.Func(), hl.RDom([(0, mass.width())])
    gaps = [place[axis, j.x] - place[axis, y] for axis in range(3)]
    squared = gaps[0] * gaps[0] + gaps[1] * gaps[1] + gaps[2] * gaps[2] + hl.f32(0.01)
    pull = mass[j.x] / (squared * hl.sqrt(squared))
    total[y] = (hl.f32(0),) * 3
    total[y] = tuple(total[y][axis] + pull * gaps[axis] for axis in range(3))
    out[x, y] = hl.mux(x, [total[y][axis] for axis in range(3)])
    out.bound(x, 0, 3).unroll(x).split(y, outer, inner, _LANES).parallel(outer)
    total.compute_at(out, outer).vectorize(y).update().reorder(y, j.x).vectorize(y)


@_pipeline
def histogram(xs, out):
    i = hl.RDom([(0, xs.width())])
    out[x] = 0
    out[hl.clamp(hl.i32(xs[i.x] * 256), 0, 255)] += 1
    chunk, within = hl.RVar("chunk"), hl.RVar("within")
    counts = out.update().split(i.x, chunk, within, 64 * _CHUNK).rfactor(chunk, y)
    counts.compute_root().update().parallel(y)


@_pipeline
def transpose(xs, out):
    out[x, y] = xs[y, x]
    out.tile(x, y, tile_x, tile_y, 64, 64).parallel(y)
    out.tile(tile_x, tile_y, outer, inner, 8, 8).vectorize(outer).unroll(inner)
    block = xs.in_(out).compute_at(out, tile_x)
    block.vectorize(block.args()[0]).unroll(block.args()[1])


@_pipeline
def softmax(xs, out):
    peak, terms, total, col = hl.Func(), hl.Func(), hl.Func(), hl.RDom([(0, xs.width())])
    peak[y] = hl.Float(32).min()
    peak[y] = hl.max(peak[y], xs[col.x, y])
    terms[x, y] = hl.exp(xs[x, y] - peak[y])
    total[y] = hl.f32(0)
    total[y] += terms[col.x, y]
    out[x, y] = terms[x, y] / total[y]
    out.parallel(y).vectorize(x, _LANES)
    terms.compute_at(out, y).vectorize(x, _LANES)
    for reduction in (peak, total):
        reduction.compute_at(out, y).update().atomic().vectorize(col.x, _LANES)
