"""The matmul problems that the benchmarks and the demo run."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np

from rooftile.errors import Error

Matrix = np.ndarray[Any, Any]


class MatmulCase(NamedTuple):
    m: int
    n: int
    k: int
    batch: int = 0  # 0: no batch axis
    transposed: str = ""  # which operands: "A", "B"
    dtype: str = "f32"

    @property
    def name(self) -> str:
        batch = f"{self.batch} of " if self.batch else ""
        transposed = "".join(f" {operand}.T" for operand in self.transposed)
        return f"{self.dtype} {batch}{self.m}x{self.n}x{self.k}{transposed}"

    @property
    def flops(self) -> int:
        return 2 * self.m * self.n * self.k * (self.batch or 1)

    def operands(self) -> tuple[Matrix, Matrix]:
        random = np.random.default_rng(0)
        dtype: Any = {"f32": np.float32, "f64": np.float64}[self.dtype]

        def draw(name: str, rows: int, columns: int) -> Matrix:
            batch = (self.batch,) if self.batch else ()
            if name in self.transposed:
                return random.standard_normal((*batch, columns, rows), dtype).mT
            return random.standard_normal((*batch, rows, columns), dtype)

        return draw("A", self.m, self.k), draw("B", self.k, self.n)


CASES = (
    MatmulCase(256, 256, 256),
    MatmulCase(1024, 1024, 1024),
    MatmulCase(2048, 2048, 2048),
    MatmulCase(1000, 1001, 999),
    MatmulCase(128, 3072, 768),
    MatmulCase(128, 768, 3072),
    MatmulCase(8, 3072, 768),
    MatmulCase(1, 3072, 768),
    MatmulCase(1, 50257, 768, transposed="B"),
    MatmulCase(64, 64, 16384),
    MatmulCase(16, 16, 16, batch=4096),
    MatmulCase(128, 128, 64, batch=96),
    MatmulCase(1024, 1024, 1024, transposed="A"),
    MatmulCase(1024, 1024, 1024, dtype="f64"),
)
MORE_CASES = (
    MatmulCase(384, 384, 384),
    MatmulCase(97, 101, 103),
    MatmulCase(768, 768, 768, transposed="B"),
    MatmulCase(2048, 2048, 32),
    MatmulCase(4096, 48, 512),
    MatmulCase(32, 2304, 768),
    MatmulCase(3000, 1, 1000),
    MatmulCase(31, 33, 35, batch=500),
    MatmulCase(300, 500, 200, dtype="f64"),
)


def check(a: Matrix, b: Matrix, results: dict[str, Any]) -> None:
    """Refuse to time a wrong answer. The bound is a few roundings, grown as a random walk."""
    exact = a.astype(np.float64) @ b.astype(np.float64)
    bound = 4 * np.finfo(a.dtype).eps * math.sqrt(a.shape[-1]) * np.abs(exact).max()
    for name, result in results.items():
        if not (error := np.abs(np.asarray(result) - exact).max()) <= bound:
            raise Error(f"{name}'s product of {a.shape} and {b.shape} is wrong, by {error:.3g}")
