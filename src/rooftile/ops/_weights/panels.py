"""A weight as a CPU's register tiles read it: panels of a few columns, each from top to bottom."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import rooftile as rt
from rooftile.ops._arguments import Properties, computed_in
from rooftile.ops._quantization import Quantized
from rooftile.ops._weights.words import PER_WORD, level

CHUNK = 32  # the most terms of a quantised sum that are scaled together
_ONE_BLOCK = 2**31  # rows, which takes in the padding too


@rt.struct
class PanelMatrix:
    """A matrix of `rows` by `columns`. Each step of a panel has a number for each of its columns.

    That number is an element, or of int8 and int4 a word of several rows. Quantised panels have
    whole chunks of rows, which zeros fill out.
    """

    values: Any  # [panels, steps * width]
    scales: Any  # [panels, blocks * width], or None
    rows: int
    columns: int
    width: rt.Const[int]
    scheme: rt.Const[str | None] = None
    block: rt.Const[int] = 0
    chunk: rt.Const[int] = 1  # rows that are sure to have one scale
    transposed: rt.Const[bool] = False

    @property
    def shape(self) -> tuple[int, int]:
        return (self.columns, self.rows) if self.transposed else (self.rows, self.columns)

    @property
    def T(self) -> PanelMatrix:
        return dataclasses.replace(self, transposed=not self.transposed)

    @property
    def per_step(self) -> int:
        return PER_WORD.get(self.scheme or "", 1)

    def __getitem__(self, index: tuple[Any, Any]) -> Any:
        row, column = index[::-1] if self.transposed else index
        row, column = rt.check_index(row, self.rows), rt.check_index(column, self.columns)
        panel, lane = divmod(column, self.width)
        value = self.values[panel, row // self.per_step * self.width + lane]
        if self.scheme is None:
            return value
        if self.scheme in PER_WORD:
            value = level(rt.i32(value), self.scheme, row % self.per_step)
        return rt.f32(value) * self.scales[panel, row // self.block * self.width + lane]

    def step(self, panel: Any, step: Any) -> Any:
        """In a kernel: a vector of what is stored."""
        return self.values.load((panel, step * self.width), self.width)

    def floats(self, panel: Any, step: Any) -> list[Any]:
        """In a kernel: a vector for each row of a step, yet to be scaled."""
        stored = self.step(panel, step)
        if self.scheme in PER_WORD:
            return [rt.f32(level(stored, self.scheme, i)) for i in range(self.per_step)]
        return [computed_in(self.values.dtype)(stored)]

    def scales_at(self, panel: Any, row: Any) -> Any:
        return self.scales.load((panel, row // self.block * self.width), self.width)


def chunk_of(q: Quantized) -> int | None:
    """None if its blocks run along the columns, or are too ragged to be worth summing apart."""
    chunk = CHUNK if q.block % CHUNK == 0 or q.block >= q.length else math.gcd(q.block, CHUNK)
    return chunk if q.transposed and chunk >= max(PER_WORD.values()) else None


def empty_panels(
    weight: Any, properties: Properties, allocate: Callable[[tuple[int, int], Any], Any]
) -> PanelMatrix:
    """For a matrix of floats, or a `Quantized` that has a chunk."""
    rows, columns = weight.shape
    quantised = isinstance(weight, Quantized)
    lanes = properties.vector_bytes // (4 if quantised else computed_in(weight.dtype).itemsize)
    width = lanes * (2 if properties.vector_registers < 32 else 4)
    count = rt.cdiv(columns, width)
    if not quantised:
        return PanelMatrix(
            allocate((count, rows * width), weight.dtype), None, rows, columns, width
        )
    chunk, per_step = chunk_of(weight), PER_WORD.get(weight.scheme, 1)
    assert chunk is not None
    steps = rt.cdiv(rows, chunk) * (chunk // per_step)
    values = allocate((count, steps * width), rt.i32.dtype if per_step > 1 else weight.values.dtype)
    block = weight.block if weight.block < rows else _ONE_BLOCK
    scales = allocate((count, rt.cdiv(rows, block) * width), rt.f32.dtype)
    return PanelMatrix(values, scales, rows, columns, width, weight.scheme, block, chunk)


@rt.kernel(checked=False)
def _fill(source: rt.Tensor, target: rt.Tensor, width: rt.Const[int]) -> None:
    """`source` has a row for each column. Its last column stands in for those past the end."""
    panel, step, lane = rt.position()
    line = source[min(panel * width + lane, len(source) - 1)]
    count = target.dtype.itemsize // source.dtype.itemsize
    if count == 1:
        value = line[step] if step < len(line) else source.dtype(0)
    else:
        value = rt.i32(0)
        for i in rt.unroll(range(count)):
            if step * count + i < len(line):
                value |= (rt.i32(line[step * count + i]) & 255) << 8 * i
    target[panel, step * width + lane] = value


def fill(weight: Any, panels: PanelMatrix) -> None:
    """A plain `weight` is given transposed."""
    parts = [(weight, panels.values)]
    if isinstance(weight, Quantized):
        parts = [(weight.values, panels.values), (weight.scales, panels.scales)]
    for source, target in parts:
        shape = target.shape[0], target.shape[1] // panels.width, panels.width
        _fill.over(shape)(source, target, panels.width)
