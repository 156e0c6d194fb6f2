"""Fourier transforms along one axis, with NumPy's meaning."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

import rooftile as rt
from rooftile.ops import _axes
from rooftile.ops._arguments import NUMBERS, Call, computed_in, dtype_of, listed, streaming
from rooftile.ops._fft import steps
from rooftile.ops._fft.algorithms import Fourier
from rooftile.ops._fft.lines import Signals

_WITH_COMPLEX = NUMBERS | {np.dtype(f"c{size}") for size in (8, 16)}


def _work(x: Any, out: Any, kind: str, length: int) -> rt.Work:
    """A split-radix transform takes 4 n log2(n) flops, and a real one half of that."""
    flops = (2 if "r" in kind else 4) * math.prod(out.shape[:-1]) * length * int(math.log2(length))
    dtype = computed_in(dtype_of(out).part)
    return rt.Work(flops=flops, bytes=streaming(0, x, out).bytes, dtype=dtype)


@rt.autotune([{}], name="ops.fft", work=_work, writes=("out",), ranked=True)
def tuned_fft(x: Any, out: Any, kind: str, length: int) -> None:
    part = computed_in(dtype_of(out).part)
    fourier, source, result = Fourier(part), Signals.of(x), Signals.of(out)
    spectrum = length // 2 + 1
    result = result.cropped(spectrum if kind == "rfft" else length)
    source = source.cropped(min(source.length, spectrum if kind == "irfft" else length))
    if not source.holds(part) or source.length == 0:
        source = fourier.copied(source, max(source.length, 1))
    target = result if result.holds(part) else result.scratch(result.length, part, result.is_real)
    if kind == "rfft":
        fourier.of_real(source, target, length)
    elif kind == "irfft":
        fourier.to_real(source, target)
    else:
        fourier.complex(source, target, *((1.0, 1.0) if kind == "fft" else (-1.0, 1 / length)))
    if target is not result:
        steps.run(steps.copy_points, result.length, target, result, part)


def _transform(kind: str, x: Any, n: int | None, axis: int, out: Any) -> Any:
    call = Call(kind)
    source = call.input("x", x, NUMBERS if kind == "rfft" else _WITH_COMPLEX)
    axis = call.axis(axis, len(source.shape))
    if n is not None:
        if (length := int(call.integer("n", n))) < 1:
            raise call.error(f"n is {length}, but must be at least 1")
    else:
        given = int(source.shape[axis])
        if (length := 2 * (given - 1) if kind == "irfft" else given) < 1:
            raise call.error(f"axis {axis} has too few elements, and there is no n to pad it to")
    part = dtype_of(source).part
    real = part.dtype if part.is_float else call.widest(rt.f64)
    dtype = real if kind == "irfft" else np.dtype(f"c{2 * computed_in(real).itemsize}")
    points = length // 2 + 1 if kind == "rfft" else length
    shape = (*source.shape[:axis], points, *source.shape[axis + 1 :])
    result, target = call.output(out, shape, dtype, in_place="x")
    if 0 not in shape:
        tuned_fft(*_axes.as_lines(call, axis, source, target), kind, length)
    return result


@listed
def fft(x: Any, n: int | None = None, axis: int = -1, *, out: Any = None) -> Any:
    """The discrete Fourier transform along `axis`, of `x` cropped or padded with zeros to `n`."""
    return _transform("fft", x, n, axis, out)


@listed
def ifft(x: Any, n: int | None = None, axis: int = -1, *, out: Any = None) -> Any:
    """The inverse of `fft`."""
    return _transform("ifft", x, n, axis, out)


@listed
def rfft(x: Any, n: int | None = None, axis: int = -1, *, out: Any = None) -> Any:
    """The first `n // 2 + 1` points of the `fft` of a real `x`. The rest are their conjugates."""
    return _transform("rfft", x, n, axis, out)


@listed
def irfft(x: Any, n: int | None = None, axis: int = -1, *, out: Any = None) -> Any:
    """The inverse of `rfft`. `n` is the result's length, by default `2 * (x.shape[axis] - 1)`."""
    return _transform("irfft", x, n, axis, out)
