"""Views, and the ops that only move elements: concatenation, padding, flips and repeats."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import sympy

from rooftile.torch.compiler.building import Lazy
from rooftile.torch.compiler.memory import with_item
from rooftile.torch.compiler.rules.table import Lowerer, axis_of, lowers, need
from rooftile.torch.compiler.sizes import Extent, plain, same
from rooftile.torch.compiler.terms import Number

_END = 1 << 62  # a bound from here on stands for none


@lowers("view _unsafe_view unsqueeze squeeze squeeze.dim squeeze.dims alias detach", view=True)
def _reshape(b: Lowerer, x: Lazy, *_: Any) -> Lazy:
    return b.reshape(x, b.result.shape)


@lowers("expand", view=True)
def _expand(b: Lowerer, x: Lazy, *_: Any, **__: Any) -> Lazy:
    return b.expand(x, b.result.shape)


@lowers("permute", view=True)
def _permute(b: Lowerer, x: Lazy, dims: Sequence[int]) -> Lazy:
    return b.permute(x, [axis_of(dim, x.ndim) for dim in dims])


@lowers("transpose.int t", view=True)
def transpose(b: Lowerer, x: Lazy, first: int = 0, second: int = -1) -> Lazy:
    if not (axes := list(range(x.ndim))):
        return x
    axes[first], axes[second] = axes[second], axes[first]
    return b.permute(x, axes)


def _from_start(index: Extent, length: Extent) -> Extent:
    """A slice's bound, as Python reads it."""
    if type(index) is int and (index >= _END or type(length) is int):
        return length if index >= _END else slice(index, None).indices(length)[0]
    if type(index) is int:
        return plain(sympy.Max(length + index, 0) if index < 0 else sympy.Min(index, length))
    # With no branch on its sign: `negative` is 1 or 0.
    negative = sympy.Min(sympy.Max(-index, 0), 1)
    return plain(sympy.Min(sympy.Max(index + negative * length, 0), length))


@lowers("slice.Tensor", view=True)
def _slice(
    b: Lowerer, x: Lazy, dim: int = 0, start: Any = None, end: Any = None, step: Extent = 1
) -> Lazy:
    axis = axis_of(dim, x.ndim)
    length = b.result.shape[axis]
    if step == 1 and same(length, x.shape[axis]):
        return x
    return b.slice(x, axis, _from_start(start or 0, x.shape[axis]), length, step)


@lowers("select.int", view=True)
def _select(b: Lowerer, x: Lazy, dim: int, index: Extent) -> Lazy:
    axis = axis_of(dim, x.ndim)
    return b.reshape(b.slice(x, axis, _from_start(index, x.shape[axis]), 1), b.result.shape)


@lowers("split_with_sizes", view=True)
def _split_with_sizes(b: Lowerer, x: Lazy, lengths: Sequence[Extent], dim: int = 0) -> list[Lazy]:
    axis = axis_of(dim, x.ndim)
    return [b.slice(x, axis, sum(lengths[:at]), length) for at, length in enumerate(lengths)]


@lowers("split.Tensor", view=True)
def _split(b: Lowerer, x: Lazy, length: Extent, dim: int = 0) -> list[Lazy | None]:
    axis = axis_of(dim, x.ndim)
    forms = enumerate(b.results)
    return [form and b.slice(x, axis, at * length, form.shape[axis]) for at, form in forms]


@lowers("unbind.int", view=True)
def _unbind(b: Lowerer, x: Lazy, dim: int = 0) -> list[Lazy | None]:
    axis = axis_of(dim, x.ndim)
    forms = enumerate(b.results)
    return [form and b.reshape(b.slice(x, axis, at, 1), form.shape) for at, form in forms]


@lowers("cat")
def _cat(b: Lowerer, parts: Sequence[Lazy | None], dim: int = 0) -> Lazy:
    """An empty part comes as None."""
    given = [b.cast(part, b.result.dtype) for part in parts if part is not None]
    return b.join(given, axis_of(dim, given[0].ndim))


@lowers("stack")
def _stack(b: Lowerer, parts: Sequence[Lazy], dim: int = 0) -> Lazy:
    axis = axis_of(dim, parts[0].ndim + 1)
    return _cat(b, [b.reshape(x, with_item(b.result.shape, axis, 1)) for x in parts], axis)


def padded(b: Lowerer, x: Lazy, axis: int, before: Extent, after: Extent, fill: Number) -> Lazy:
    ends = [b.full(with_item(x.shape, axis, plain(n)), fill, x.dtype) for n in (before, after)]
    return b.join([ends[0], x, ends[1]], axis)


@lowers("constant_pad_nd")
def _pad(b: Lowerer, x: Lazy, widths: Sequence[Extent], fill: Number = 0) -> Lazy:
    """A negative width crops."""
    sides = [(x.ndim - 1 - at // 2, *widths[at : at + 2]) for at in range(0, len(widths), 2)]
    for axis, before, after in sides:
        cut = [plain(sympy.Max(-n, 0)) for n in (before, after)]
        if cut != [0, 0]:
            length = plain(x.shape[axis] - sum(cut))
            need(length != 0, "it crops all of its input")
            x = b.slice(x, axis, cut[0], length)
    for axis, *both in sides:
        before, after = (sympy.Max(n, 0) for n in both)
        x = padded(b, x, axis, before, after, fill)
    return x


def _replaced(b: Lowerer, x: Lazy, new: Lazy, axis: int, start: Extent) -> Lazy:
    stop = start + new.shape[axis]
    ends = b.slice(x, axis, 0, start), b.slice(x, axis, stop, x.shape[axis] - stop)
    return b.join([ends[0], b.cast(new, x.dtype), ends[1]], axis)


@lowers("slice_scatter")
def _slice_scatter(
    b: Lowerer, x: Lazy, new: Lazy, dim: int = 0, start: Any = None, end: Any = None, step: int = 1
) -> Lazy:
    need(step == 1, "its slice has a step")
    axis = axis_of(dim, x.ndim)
    length = x.shape[axis]
    start, end = _from_start(start or 0, length), _from_start(_END if end is None else end, length)
    need(new.ndim == x.ndim, "torch refuses these shapes")
    return _replaced(b, x, b.expand(new, with_item(x.shape, axis, plain(end - start))), axis, start)


@lowers("select_scatter")
def _select_scatter(b: Lowerer, x: Lazy, new: Lazy, dim: int, index: Extent) -> Lazy:
    axis = axis_of(dim, x.ndim)
    shape = with_item(x.shape, axis, 1)
    new = b.reshape(b.expand(new, shape[:axis] + shape[axis + 1 :]), shape)
    return _replaced(b, x, new, axis, _from_start(index, x.shape[axis]))


@lowers("flip")
def _flip(b: Lowerer, x: Lazy, dims: Sequence[int]) -> Lazy:
    for axis in (axis_of(dim, x.ndim) for dim in dims):
        x = b.slice(x, axis, x.shape[axis] - 1, x.shape[axis], -1)
    return x


@lowers("repeat")
def _repeat(b: Lowerer, x: Lazy, counts: Sequence[Extent]) -> Lazy:
    shape = (1,) * (len(counts) - x.ndim) + x.shape
    spread = b.reshape(x, [n for extent in shape for n in (1, extent)])
    tiled = b.expand(spread, tuple(n for pair in zip(counts, shape, strict=True) for n in pair))
    return b.reshape(tiled, b.result.shape)
