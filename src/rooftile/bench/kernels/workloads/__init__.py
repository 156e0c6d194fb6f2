"""Everyday kernels whose accesses are irregular: their inputs, and how contenders are compared.

A module `with_<name>` has one function for each workload, which takes its arguments and fills the
last of them. If the function returns an array, that is the answer instead, in any order.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.random import Generator

from rooftile.bench.kernels.cases import Arguments, Values
from rooftile.errors import Error

f32 = np.float32


@dataclass(frozen=True)
class Workload:
    size: int
    make: Callable[[Generator, int], Arguments]  # from the size
    outputs: int = 1

    @property
    def name(self) -> str:
        return self.make.__name__

    def arguments(self) -> Arguments:
        return self.make(np.random.default_rng(0), self.size)

    def check(self, kernels: Mapping[str, Callable[..., Any]], args: Arguments) -> None:
        """Run each kernel once from the same start, and refuse an answer that is not Numba's."""

        def answer(kernel: Callable[..., Any]) -> list[Values]:
            outputs = [array.copy() for array in args[-self.outputs :]]
            kept = kernel(*args[: -self.outputs], *outputs)
            return [np.sort(kept)] if isinstance(kept, np.ndarray) else outputs

        expected = answer(kernels["numba"])
        for name, kernel in kernels.items():
            for got, want in zip(answer(kernel), expected, strict=True):
                if got.shape != want.shape or not np.allclose(got, want, rtol=1e-4, atol=1e-4):
                    raise Error(f"{name} and Numba disagree on {self.name}")


def blur(rng: Generator, height: int) -> Arguments:
    """A 3 × 3 box blur of an RGB image of bytes, clamped at the edges. The last axis is short."""
    image = rng.integers(0, 256, (height, height * 16 // 9, 3), np.uint8)
    return image, np.zeros_like(image)


def spmv(rng: Generator, n: int) -> Arguments:
    """A CSR matrix times a vector. Most rows are short and a few are long, as in a web graph."""
    lengths = np.minimum(1 + 4 * rng.pareto(1.1, n), 5000).astype(np.int32)
    starts = np.concatenate([[0], lengths.cumsum()]).astype(np.int32)
    cols = rng.integers(0, n, starts[-1], np.int32)
    return starts, cols, rng.random(len(cols), f32), rng.random(n, f32), np.zeros(n, f32)


def particles(rng: Generator, n: int) -> Arguments:
    """The material point method's scatter: each particle adds mass and momentum to 3 × 3 nodes."""
    side = 128
    place = rng.uniform(2, side - 2, (n, 2)).astype(f32)
    inputs = place, rng.standard_normal((n, 2), f32), rng.random(n, f32)
    return *inputs, np.zeros((side, side, 3), f32)


def _clusters(rng: Generator, n: int, k: int, dims: int) -> tuple[Values, Values, Values]:
    """Points around k centres, the centres, and the centre that each point was drawn from."""
    centres, labels = 4 * rng.standard_normal((k, dims), f32), rng.integers(0, k, n, np.int32)
    return centres[labels] + rng.standard_normal((n, dims), f32), centres, labels


def kmeans_assign(rng: Generator, n: int) -> Arguments:
    """Each point finds its nearest centre. A unit reads along its own row."""
    points, centres, labels = _clusters(rng, n, 16, 16)
    return points, centres, np.zeros_like(labels)


def kmeans_update(rng: Generator, n: int) -> Arguments:
    """Each point adds itself to its cluster's sum and count. All units meet in a few rows."""
    points, centres, labels = _clusters(rng, n, 16, 16)
    points = np.abs(points)  # so that no sum is near zero, where the order of the adds would show
    return points, labels, np.zeros_like(centres), np.zeros(len(centres), np.int32)


def compact(rng: Generator, n: int) -> Arguments:
    """Keeps the values above a threshold, in any order. One atomic counter hands out the slots."""
    return rng.random(n, f32), 0.5, np.zeros(n, f32)


def wave(rng: Generator, steps: int) -> Arguments:
    """Steps of the wave equation on a small grid, each launched from Python."""
    start = np.pad(rng.random((62, 62), f32), 1)
    return start, steps, np.zeros_like(start)


def fft_pass(rng: Generator, rows: int) -> Arguments:
    """One radix-2 pass over many signals: even and odd points in, two halves out."""
    half = 512
    re, im = rng.standard_normal((2, rows, 2 * half), f32)
    angle = (-np.pi * np.arange(half) / half).astype(f32)
    return re, im, np.cos(angle), np.sin(angle), np.zeros_like(re), np.zeros_like(im)


def rope(rng: Generator, tokens: int) -> Arguments:
    """Rotary position embedding, with the two numbers of each pair side by side."""
    heads, pairs = 16, 64
    x = rng.standard_normal((tokens, heads, 2 * pairs), f32)
    angle = np.outer(np.arange(tokens), 10_000 ** -(np.arange(pairs) / pairs)).astype(f32)
    return x, np.cos(angle), np.sin(angle), np.zeros_like(x)


def lattice(rng: Generator, height: int) -> Arguments:
    """Lattice-Boltzmann streaming in nine directions, on a grid that wraps round."""
    f = rng.random((9, height, 2 * height), f32)
    dy, dx = np.array([[0, 0, 1, 0, -1, 1, 1, -1, -1], [0, 1, 0, -1, 0, 1, -1, -1, 1]], np.int32)
    return f, dy, dx, np.zeros_like(f)


def distances(rng: Generator, n: int) -> Arguments:
    """The Euclidean distance from every point of one set to every point of another."""
    a, b = rng.standard_normal((2, n, 16), f32)
    return a, b, np.zeros((n, n), f32)


def edit_distance(rng: Generator, n: int) -> Arguments:
    """The Levenshtein distance of many pairs of strings, each of its own length."""
    longest = 48
    a, b = rng.integers(ord("a"), ord("z") + 1, (2, n, longest), np.uint8)
    a_length, b_length = rng.integers(4, longest + 1, (2, n), np.int32)
    return a, a_length, b, b_length, np.zeros(n, np.int32)


def demosaic(rng: Generator, height: int) -> Arguments:
    """A camera's Bayer mosaic of bytes as an RGB image of half the size, with white balance."""
    raw = rng.integers(0, 256, (2 * height, 3 * height), np.uint8)
    return (
        raw,
        np.array([410, 256, 380], np.int32),
        np.zeros((height, 3 * height // 2, 3), np.uint8),
    )


def skinning(rng: Generator, n: int) -> Arguments:
    """Each vertex of a mesh moves by a blend of the 3 × 4 matrices of its four bones."""
    bones = rng.standard_normal((64, 3, 4), f32)
    inputs = rng.random((n, 3), f32), rng.integers(0, 64, (n, 4), np.int32), rng.random((n, 4), f32)
    return *inputs, bones, np.zeros((n, 3), f32)


def drawdown(rng: Generator, n: int) -> Arguments:
    """How far each of many price series stands below its peak so far, day by day."""
    prices = np.exp(0.01 * rng.standard_normal((n, 250), f32).cumsum(1))
    return prices, np.zeros_like(prices)


def gray_scott(rng: Generator, side: int) -> Arguments:
    """A step of two chemicals that react and diffuse, side by side on a grid that wraps round."""
    state = rng.random((side, side, 2), f32)
    return state, np.zeros_like(state)


def checksums(rng: Generator, n: int) -> Arguments:
    """Adler-32 of many packets of bytes, which lie end to end."""
    starts = np.concatenate([[0], rng.choice([40, 64, 576, 1500], n).cumsum()]).astype(np.int32)
    return starts, rng.integers(0, 256, starts[-1], np.uint8), np.zeros(n, np.int64)


def density(rng: Generator, n: int) -> Arguments:
    """A weighted histogram of points in the plane, which crowd round its middle."""
    points = rng.normal(0.5, 0.2, (n, 2)).astype(f32)
    return points, rng.random(n, f32), np.zeros((200, 200), f32)


WORKLOADS = (
    Workload(720, blur),
    Workload(50_000, spmv),
    Workload(100_000, particles),
    Workload(50_000, kmeans_assign),
    Workload(100_000, kmeans_update, outputs=2),
    Workload(2_000_000, compact),
    Workload(1000, wave),
    Workload(2048, fft_pass, outputs=2),
    Workload(2048, rope),
    Workload(300, lattice),
    Workload(1000, distances),
    Workload(10_000, edit_distance),
    Workload(720, demosaic),
    Workload(100_000, skinning),
    Workload(4000, drawdown),
    Workload(500, gray_scott),
    Workload(2000, checksums),
    Workload(1_000_000, density),
)
