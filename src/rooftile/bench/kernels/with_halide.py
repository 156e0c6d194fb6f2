"""The cases in Halide, each with the faster schedule of its two automatic ones for the CPU.

Its first axis is NumPy's last, and a Python float beside an f32 is an f32.
"""
# mypy: ignore-errors

import functools
import os
import timeit
from contextlib import suppress
from pathlib import Path

import halide as hl
import numpy as np

_SCHEDULERS = ("Adams2019", "Mullapudi2016")
_SHORT_AXIS = 4  # an axis of up to this length, such as RGB, has a fixed extent
_TYPES = {"float32": hl.Float(32), "int32": hl.Int(32), "uint8": hl.UInt(8)}

x, y, z = map(hl.Var, "xyz")


@functools.cache
def start(threads):
    os.environ["HL_NUM_THREADS"] = str(threads)
    for name in _SCHEDULERS:
        library = next(Path(hl.__file__).parent.rglob(f"*autoschedule_{name.lower()}.*"))
        hl.load_plugin(str(library))


def _parameter(arg):
    if not isinstance(arg, np.ndarray):
        scalar = hl.Param(hl.Int(32) if isinstance(arg, int) else hl.Float(32))
        scalar.set_estimate(arg)
        return scalar
    image = hl.ImageParam(_TYPES[arg.dtype.name], arg.ndim)
    _describe(image, arg)
    return image


def _describe(buffer, array):
    buffer.set_estimates([hl.Range(0, extent) for extent in array.shape[::-1]])
    for axis in range(array.ndim):
        buffer.dim(axis).set_min(0)
    if array.ndim > 1 and array.shape[-1] <= _SHORT_AXIS:
        buffer.dim(0).set_extent(array.shape[-1])
        buffer.dim(1).set_stride(array.shape[-1])


def _scheduled(define, outputs, args, scheduler):
    inputs, funcs = list(map(_parameter, args[:-outputs])), [hl.Func() for _ in range(outputs)]
    define(*inputs, *funcs)
    for func, array in zip(funcs, args[-outputs:], strict=True):
        func.set_estimates([hl.Range(0, extent) for extent in array.shape[::-1]])
        _describe(func.output_buffer(), array)
    whole, threads = hl.Pipeline(funcs), {"parallelism": os.environ["HL_NUM_THREADS"]}
    target = hl.get_jit_target_from_environment()
    whole.apply_autoscheduler(target, hl.AutoschedulerParams(scheduler, threads))
    return whole.compile_to_callable(inputs)


def pipeline(define, outputs=1):
    """Compile at the first call with each set of shapes. `define` gets a parameter for each
    input, and a function to define for each output."""
    fastest = {}

    def seconds(compiled, args):
        spare = [array.copy() for array in args[-outputs:]]
        return min(timeit.repeat(lambda: compiled(*args[:-outputs], *spare), number=1, repeat=3))

    @functools.wraps(define)
    def run(*args):
        shape = args[-1].shape
        if shape not in fastest:
            found = {}
            for name in _SCHEDULERS:
                with suppress(hl.HalideError):  # a schedule may not fit the very sizes it is for
                    compiled = _scheduled(define, outputs, args, name)
                    found[seconds(compiled, args)] = compiled
            fastest[shape] = found[min(found)]
        fastest[shape](*args)

    return run


@pipeline
def saxpy(a, xs, out):
    out[x] = hl.undef(hl.Float(32))
    out[x] += a * xs[x]


@pipeline
def gelu(xs, out):
    v = xs[x]
    out[x] = 0.5 * v * (1 + hl.tanh(hl.f32(0.7978845608) * (v + hl.f32(0.044715) * v * v * v)))


def _normal_cdf(d):
    k, series = 1 / (1 + hl.f32(0.2316419) * hl.abs(d)), 0
    for term in (1.330274429, -1.821255978, 1.781477937, -0.356563782, 0.31938153):
        series = k * (hl.f32(term) + series)
    tail = hl.f32(0.3989422804) * hl.exp(-0.5 * d * d) * series
    return hl.select(d > 0, 1 - tail, tail)


@pipeline
def black_scholes(rate, volatility, price, strike, years, out):
    s, k, t = price[x], strike[x], years[x]
    spread = volatility * hl.sqrt(t)
    d = (hl.log(s / k) + rate * t) / spread + 0.5 * spread
    out[x] = s * _normal_cdf(d) - k * hl.exp(-t * rate) * _normal_cdf(d - spread)


@pipeline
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


@pipeline
def _stencil(xs, out):
    total = xs[x + 1, y + 1] + xs[x + 1, y] + xs[x + 1, y + 2] + xs[x, y + 1] + xs[x + 2, y + 1]
    out[x, y] = hl.f32(0.2) * total


def stencil(xs, out):
    _stencil(xs, out[1:-1, 1:-1])


@pipeline
def n_body(mass, place, out):
    total, j = hl.Func(), hl.RDom([(0, mass.width())])
    gaps = [place[axis, j.x] - place[axis, y] for axis in range(3)]
    squared = gaps[0] * gaps[0] + gaps[1] * gaps[1] + gaps[2] * gaps[2] + hl.f32(0.01)
    pull = mass[j.x] / (squared * hl.sqrt(squared))
    total[y] = (hl.f32(0),) * 3
    total[y] = tuple(total[y][axis] + pull * gaps[axis] for axis in range(3))
    out[x, y] = hl.mux(x, [total[y][axis] for axis in range(3)])


@pipeline
def histogram(xs, out):
    i = hl.RDom([(0, xs.width())])
    out[x] = 0
    out[hl.clamp(hl.i32(xs[i.x] * 256), 0, 255)] += 1


@pipeline
def transpose(xs, out):
    out[x, y] = xs[y, x]


@pipeline
def softmax(xs, out):
    peak, terms, total, col = hl.Func(), hl.Func(), hl.Func(), hl.RDom([(0, xs.width())])
    peak[y] = hl.Float(32).min()
    peak[y] = hl.max(peak[y], xs[col.x, y])
    terms[x, y] = hl.exp(xs[x, y] - peak[y])
    total[y] = hl.f32(0)
    total[y] += terms[col.x, y]
    out[x, y] = terms[x, y] / total[y]
