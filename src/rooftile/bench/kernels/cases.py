"""The nine problems, all in f32: their inputs, and their answers by NumPy."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from rooftile.errors import Error

Values = np.ndarray[Any, Any]
Arguments = tuple[Any, ...]

_SOME_ROWS = slice(None, None, 31)  # where NumPy would take long over all of them


@dataclass(frozen=True)
class KernelCase:
    name: str
    size: int
    make: Callable[[int], Arguments]  # from the size. The last argument is the output
    answer: Callable[..., Values]  # from the arguments: the output's `rows`
    rows: Any = ...
    tolerance: float = 1e-5  # as a share of the answer's largest magnitude
    chaotic: float = 0.0  # the share of elements that a peer's fused multiply-adds may change
    arrays_streamed: int = 0  # where bandwidth is the limit: traffic, in sizes of the output

    def arguments(self) -> Arguments:
        return self.make(self.size)

    def check(self, kernels: Mapping[str, Callable[..., object]], args: Arguments) -> None:
        """Run each kernel once from the same start, and refuse a wrong answer."""
        out, start, expected = args[-1], args[-1].copy(), self.answer(*args)
        allowed = self.tolerance * float(np.abs(expected).max())
        for name, kernel in kernels.items():
            out[...] = start
            kernel(*args)
            right = np.count_nonzero(np.abs(out[self.rows] - expected) <= allowed)
            if (wrong := expected.size - right) > self.chaotic * expected.size:
                raise Error(f"{name} got {wrong} of {expected.size} elements of {self.name} wrong")


def _uniform(
    shape: int | tuple[int, ...], low: float = 0, high: float = 1, seed: int = 0
) -> Values:
    values = np.random.default_rng(seed).random(shape, np.float32)
    values *= high - low
    values += low
    return values


def _with_output(*inputs: Values) -> Arguments:
    return *inputs, np.zeros_like(inputs[0])


def _gelu(x: Values, out: Values) -> Values:
    x = x.astype(np.float64)
    return np.asarray(x / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * x * (1 + 0.044715 * x * x))))


def _options(count: int) -> Arguments:
    spans = ((5, 30), (1, 100), (0.25, 10))  # of prices, strikes and years
    return 0.02, 0.3, *_with_output(*(_uniform(count, *s, seed) for seed, s in enumerate(spans)))


def _normal_cdf(d: Values) -> Values:
    """Abramowitz and Stegun's 26.2.17, which every kernel uses, since not every peer has erf."""
    terms = [1.330274429, -1.821255978, 1.781477937, -0.356563782, 0.31938153, 0]
    tail = np.exp(-d * d / 2) / np.sqrt(2 * np.pi) * np.polyval(terms, 1 / (1 + 0.2316419 * abs(d)))
    return np.asarray(np.where(d > 0, 1 - tail, tail))


def _call_prices(rate: float, volatility: float, *arrays: Values) -> Values:
    price, strike, years = (array.astype(np.float64) for array in arrays[:3])
    spread = volatility * np.sqrt(years)
    d = (np.log(price / strike) + rate * years) / spread + spread / 2
    discounted = strike * np.exp(-rate * years)
    return np.asarray(price * _normal_cdf(d) - discounted * _normal_cdf(d - spread))


def _escape_steps(pitch: float, limit: int, out: Values) -> Values:
    places = np.arange(len(out), dtype=np.float32) * pitch
    c = (places - 2) + 1j * (places[_SOME_ROWS, None] - 1.5)
    z, steps = np.zeros_like(c), np.zeros(c.shape, np.int32)
    for _ in range(limit):
        inside = z.real**2 + z.imag**2 <= 4
        z[inside] = z[inside] ** 2 + c[inside]
        steps += inside
    return steps


def _neighbour_means(x: Values, out: Values) -> Values:
    means = out.copy()
    means[1:-1, 1:-1] = (
        x[1:-1, 1:-1] + x[:-2, 1:-1] + x[2:, 1:-1] + x[1:-1, :-2] + x[1:-1, 2:]
    ) / 5
    return means


def _accelerations(mass: Values, place: Values, out: Values) -> Values:
    gaps = place.astype(np.float64) - place[_SOME_ROWS, None]
    pull = mass * ((gaps**2).sum(-1) + 0.01) ** -1.5
    return np.asarray((gaps * pull[..., None]).sum(1))


def _softmax(x: Values, out: Values) -> Values:
    terms = np.exp(x.astype(np.float64))
    return np.asarray(terms / terms.sum(1, keepdims=True))


CASES = (
    KernelCase(
        "saxpy",
        64 << 20,
        lambda n: (2.5, _uniform(n), _uniform(n, seed=1)),
        lambda a, x, y: a * x + y,
        arrays_streamed=3,
    ),
    KernelCase("gelu", 4 << 20, lambda n: _with_output(_uniform(n, -4, 4)), _gelu),
    KernelCase("black_scholes", 4 << 20, _options, _call_prices),
    KernelCase(
        "mandelbrot",
        2048,
        lambda n: (3 / n, 256, np.zeros((n, n), np.int32)),
        _escape_steps,
        rows=_SOME_ROWS,
        tolerance=0,
        chaotic=0.005,
    ),
    KernelCase(
        "stencil",
        8192,
        lambda n: _with_output(_uniform((n, n))),
        _neighbour_means,
        arrays_streamed=2,
    ),
    KernelCase(
        "n_body",
        8192,
        lambda n: (_uniform(n), *_with_output(_uniform((n, 3), seed=1))),
        _accelerations,
        rows=_SOME_ROWS,
        tolerance=1e-4,  # each is a sum of thousands of f32 terms, in order
    ),
    KernelCase(
        "histogram",
        16 << 20,
        lambda n: (_uniform(n), np.zeros(256, np.int32)),
        lambda x, bins: np.bincount((x * 256).astype(np.intp), minlength=256),
        tolerance=0,
    ),
    KernelCase(
        "transpose",
        4096,
        lambda n: _with_output(_uniform((n, n))),
        lambda x, out: x.T.copy(),
        tolerance=0,
    ),
    KernelCase("softmax", 4096, lambda n: _with_output(_uniform((n, n // 4), -4, 4)), _softmax),
)
