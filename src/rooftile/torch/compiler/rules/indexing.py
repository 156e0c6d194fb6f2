"""Ops whose indices are data. A bad index fails its launch, and torch then raises."""

from __future__ import annotations

import math
from collections.abc import Sequence

import rooftile as rt
from rooftile.ops._arguments import computed_in
from rooftile.torch.compiler.building import Lazy
from rooftile.torch.compiler.kernels.elementwise import sum_rows_by_id
from rooftile.torch.compiler.rules.table import Lowerer, axis_of, lowers, need
from rooftile.torch.compiler.terms import ElementTerm, Number, requiring, where


def _as_index(b: Lowerer, index: Lazy) -> Lazy:
    need(index.dtype in (rt.i32, rt.i64), "its index is a mask")
    return b.cast(index, rt.i64)


def _picked(b: Lowerer, x: Lazy, axes: Sequence[int], indices: Sequence[Lazy], place: int) -> Lazy:
    """The indices' own axes take the place of `axes`, starting at `place` in the result."""
    source, shape = b.stored(x), b.result.shape
    kept = [stride for axis, stride in enumerate(source.strides) if axis not in axes]
    table = source._replace(
        shape=shape,
        strides=(*kept[:place], *[0] * (len(shape) - len(kept)), *kept[place:]),
        indexed=tuple((source.shape[axis], source.strides[axis]) for axis in axes),
    )
    after = (1,) * (len(kept) - place)
    return b.gather(table, *[b.reshape(index, index.shape + after) for index in indices])


@lowers("embedding")
def _embedding(b: Lowerer, table: Lazy, ids: Lazy, *_: object) -> Lazy:
    return _picked(b, table, [0], [_as_index(b, ids)], 0)


@lowers("index_select")
def _index_select(b: Lowerer, x: Lazy, dim: int, index: Lazy) -> Lazy:
    axis = axis_of(dim, x.ndim)
    return _picked(b, x, [axis], [_as_index(b, index)], axis)


@lowers("index.Tensor _unsafe_index.Tensor")
def _index(b: Lowerer, x: Lazy, indices: Sequence[Lazy | None]) -> Lazy:
    given = {axis: _as_index(b, index) for axis, index in enumerate(indices) if index is not None}
    wrapped = [
        b.map(lambda i, n: where(i < 0, i + n, i), index, b.full((), x.shape[axis], rt.i64))
        for axis, index in given.items()
    ]
    together = max(given) - min(given) == len(given) - 1
    return _picked(b, x, [*given], wrapped, min(given) if together else 0)


@lowers("gather")
def _gather(b: Lowerer, x: Lazy, dim: int, index: Lazy, *, sparse_grad: bool = False) -> Lazy:
    need(x.ndim == index.ndim, "its index has other axes than its input")
    axis, source = axis_of(dim, x.ndim), b.stored(x)
    indexed = ((source.shape[axis], source.strides[axis]),)
    table = source.sliced(axis, 0, 1, 0)._replace(shape=index.shape, indexed=indexed)
    return b.gather(table, _as_index(b, index))


@lowers("scatter.value")
def _scatter_one(b: Lowerer, x: Lazy, dim: int, index: Lazy, value: Number) -> Lazy:
    """As the gradient of a loss has it: one place in each line."""
    axis = axis_of(dim, x.ndim)
    lines = tuple(1 if at == axis else n for at, n in enumerate(x.shape))
    need(index.shape == lines, "it writes other than one place in each line")

    def element(
        old: ElementTerm,
        new: ElementTerm,
        chosen: ElementTerm,
        at: ElementTerm,
        length: ElementTerm,
    ) -> ElementTerm:
        return where(requiring((chosen >= 0) & (chosen < length), chosen).equals(at), new, old)

    new, length = b.full((), value, x.dtype), b.full((), x.shape[axis], rt.i64)
    return b.map(element, x, new, _as_index(b, index), b.positions(x.shape, axis), length)


@lowers("embedding_dense_backward")
def _embedding_gradient(
    b: Lowerer, grad: Lazy, ids: Lazy, rows: object, skipped: int, by_frequency: bool
) -> Lazy:
    need(not by_frequency and type(skipped) is int, "it scales by frequency")
    need(computed_in(grad.dtype) is grad.dtype, "it sums narrow floats")
    need(b.properties.serial_units, "a row's columns are too few to fill this device")
    count = math.prod(ids.shape)
    inputs = b.reshape(grad, (count, grad.shape[-1])), b.reshape(_as_index(b, ids), (count,))
    target = b.allocate(b.result.shape, grad.dtype)
    return b.call(sum_rows_by_id, [b.stored(x) for x in inputs], target, skipped=skipped)
