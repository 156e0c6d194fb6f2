"""Block quantisation: each run of a row's elements shares one scale."""

from __future__ import annotations

import dataclasses
from typing import Any

import numpy as np

import rooftile as rt
from rooftile.ops._arguments import Call, computed_in, find_dtype, listed, scratch, shown
from rooftile.ops._exponents import is_finite, least_normal

# The type that holds a scheme's values, and their greatest magnitude.
_SCHEMES = {"int8": (rt.i8, 127), "int4": (rt.u8, 7), "fp8": (rt.f8e4m3, 448)}
_LEAST = np.finfo(np.float32).smallest_subnormal
# How far past the greatest level a search puts a block's extreme.
_REACHES = [step / 4 for step in range(9)]
_LEAST_WEIGHT = 1 / 8  # of an element's error, where the extreme's has 1 more


@rt.struct
class Quantized:
    """An array as `values[..., j] * scales[..., j // block]`. In a kernel, `q[i, j]` is an f32.

    int4 keeps two two's-complement values in each byte, the even one in the low half.
    """

    values: Any
    scales: Any  # f32
    length: int  # of the last axis
    scheme: rt.Const[str]
    block: rt.Const[int]
    dtype: rt.Const[Any] = rt.f32  # what `dequantize` gives
    transposed: rt.Const[bool] = False  # whether this stands for the array with its axes reversed

    @property
    def shape(self) -> tuple[int, ...]:
        stored = (*self.scales.shape[:-1], self.length)
        return stored[::-1] if self.transposed else stored

    @property
    def T(self) -> Quantized:
        return dataclasses.replace(self, transposed=not self.transposed)

    __iter__ = None  # or Python would index it by rows, and take the IndexError for its end

    def __getitem__(self, index: Any) -> Any:
        index = index if isinstance(index, tuple) else (index,)
        *row, j = index[::-1] if self.transposed else index
        views = any(at is None or at is ... or isinstance(at, slice) for at in index)
        if len(index) != self.scales.ndim or views:
            raise (rt.CompileError if rt.in_kernel() else IndexError)(
                f"this Quantized takes {self.scales.ndim} ints as an index, and has no views. "
                "Read its elements one by one, or pass ops.dequantize(q)"
            )
        index = (*row, rt.check_index(j, self.length))  # `values` and `scales` have other lengths
        return self._read(index[::-1] if self.transposed else index, 0)

    def _prefetch(self, *index: Any) -> None:
        *row, j = index[::-1] if self.transposed else index
        rt.prefetch(self.values, (*row, j // 2 if self.scheme == "int4" else j))

    def _read(self, index: tuple[Any, ...], width: int, dtype: Any = rt.f32) -> Any:
        """One element, or `width` of one block, from an index that `width` divides."""
        *row, j = index[::-1] if self.transposed else index
        values, scale = self.values[tuple(row)], self.scales[(*row, j // self.block)]
        if self.scheme != "int4":
            return dtype(values.load(j, width) if width else values[j]) * scale
        if not width:
            return dtype(rt.i32(values[j // 2]) << (28 - 4 * (j % 2)) >> 28) * scale
        pairs = rt.i32(values.load(j // 2, width // 2))
        spread = rt.vector([pairs[i // 2] for i in range(width)])
        return dtype(spread << rt.i32(rt.vector([28, 24] * (width // 2))) >> 28) * scale


@rt.function
def scale_for(largest: Any, greatest: int) -> Any:
    """The f32 that makes `largest` the `greatest` level."""
    scale = rt.f32(largest / greatest)
    if scale < least_normal(rt.f32) and largest > 0:
        # A denormal is coarse: rounded down, it would cut off the largest elements.
        scale += rt.where(largest.dtype(scale) * greatest < largest, _LEAST, rt.f32(0))
        if scale == 0:  # the device takes denormals for zero
            scale = rt.f32(least_normal(rt.f32))
    elif largest.dtype is rt.f64:
        assert is_finite(scale) or not is_finite(largest), (
            f"quantize: {largest} is too large for an f32 scale. Divide x by a power of two"
        )
    elif is_finite(scale) and not is_finite(scale * greatest):
        scale *= 1 - 2.0**-24
    return scale


def within(ratio: Any, least: int, greatest: int) -> Any:
    """A block of zeros gives zeros. One with NaN or an infinity has a scale that shows it."""
    ratio = rt.where(rt.isnan(ratio), 0, ratio)
    return rt.where(ratio < least, least, rt.where(ratio > greatest, greatest, ratio))


@rt.function
def _searched_scale(source: rt.Tensor, start: Any, stop: Any, usual: Any, greatest: int) -> Any:
    """Of several ways to round the block, the one whose best scale leaves the least error.

    Errors in large elements count for more: a model suffers when those are shrunk to suit the rest.
    The scale's sign makes the extreme element negative, since that side has one more level.
    """
    dtype = computed_in(source.dtype)
    extreme = dtype(0)
    for j in range(start, stop):
        extreme = dtype(source[j]) if abs(dtype(source[j])) > abs(extreme) else extreme
    products = squares = (dtype(0),) * len(_REACHES)
    for j in range(start, stop):
        part = dtype(source[j]) / -extreme
        scaled = [rt.rint(part * (greatest + reach)) for reach in _REACHES]
        levels = [max(-greatest - 1, min(level, greatest)) for level in scaled]
        weighted = [(_LEAST_WEIGHT + part * part) * level for level in levels]
        products = tuple([s + w * part for s, w in zip(products, weighted, strict=True)])
        squares = tuple([s + w * n for s, w, n in zip(squares, weighted, levels, strict=True)])
    fit = explained = dtype(0)
    for product, square in zip(products, squares, strict=True):
        if product * (product / square) > explained:
            fit, explained = product / square, product * (product / square)
    scale = rt.f32(fit * -extreme)
    most = (65504 if source.dtype is rt.f16 else 2.0**127) / (greatest + 1)  # for `dequantize`
    return scale if least_normal(rt.f32) <= abs(scale) < most and is_finite(usual) else usual


@rt.kernel(checked=False)
def _quantize(x: rt.Tensor, q: Quantized, search: rt.Const[bool]) -> None:
    *row, block = rt.position()
    source, values = x[tuple(row)], q.values[tuple(row)]
    start, greatest = block * q.block, _SCHEMES[q.scheme][1]
    stop = min(start + q.block, q.length)
    dtype = computed_in(x.dtype)
    largest = dtype(0)
    for j in range(start, stop):
        largest = rt.maximum(largest, abs(dtype(source[j])))
    scale = scale_for(largest, greatest)
    if search:
        scale = _searched_scale(source, start, stop, scale, greatest)
    q.scales[(*row, block)] = scale

    def level(j: Any) -> Any:
        ratio = within(dtype(source[j]) / scale, -greatest - search, greatest)
        return ratio if q.scheme == "fp8" else rt.i32(rt.rint(ratio))

    if q.scheme == "int4":
        for j in range(start, stop, 2):
            values[j // 2] = level(j) & 15 | (level(j + 1) if j + 1 < stop else 0) << 4
    else:
        for j in range(start, stop):
            values[j] = level(j)


@rt.kernel(checked=False)
def _dequantize(q: Quantized, x: rt.Tensor) -> None:
    x[rt.position()] = q._read(rt.position(), 0, computed_in(x.dtype))


def _work(x: Any, q: Quantized) -> rt.Work:
    return rt.Work(flops=x.size, bytes=x.nbytes + q.values.nbytes + q.scales.nbytes, dtype=rt.f32)


def _bound(call: Call, q: Quantized, values: Any, scales: Any) -> Quantized:
    parts = call.bind(values), call.bind(scales)
    if parts[0] is q.values and parts[1] is q.scales:
        return q
    return Quantized(*parts, q.length, q.scheme, q.block, q.dtype, q.transposed)


def _stored_shapes(call: Call, shape: tuple[int, ...], scheme: Any, block: Any) -> list[Any]:
    """The shapes of the values and of the scales."""
    if not isinstance(scheme, str) or scheme not in _SCHEMES:
        raise call.error(f"unknown scheme {shown(scheme)}: there are {', '.join(_SCHEMES)}")
    paired = scheme == "int4"
    if not 1 <= int(call.integer("block", block)) < 2**31 or (paired and block % 2):
        raise call.error(
            f"block is {block}, but must be positive, under 2**31{', and even' * paired}"
        )
    if not shape:
        raise call.error("the array has no axes, and blocks run along the last")
    return [(*shape[:-1], -(-shape[-1] // per)) for per in (1 + paired, block)]


def checked_input(call: Call, name: str, q: Quantized) -> Quantized:
    """`q` as a launch's argument, once its parts are known to agree."""
    scales = call.input(f"{name}.scales", q.scales, frozenset([rt.f32.dtype]))
    length = call.integer(f"{name}.length", q.length)
    if length < 0:
        raise call.error(f"{name}.length is {length}, but must be the length of the last axis")
    shapes = _stored_shapes(call, (*scales.shape[:-1], length), q.scheme, q.block)
    values = call.input(f"{name}.values", q.values, frozenset([_SCHEMES[q.scheme][0].dtype]))
    if [values.shape, scales.shape] != shapes:
        raise call.error(f"{name} should have values of {shapes[0]} and scales of {shapes[1]}")
    return _bound(call, q, values, scales)


@rt.autotune([{}], work=_work, name="ops.quantize", writes=("q",), ranked=True)
def _tuned_quantize(x: Any, q: Quantized, search: bool | None) -> None:
    """None is no part of a key, so results that were stored without `search` still serve."""
    _quantize.over(q.scales.shape)(x, q, bool(search))


@rt.autotune([{}], work=_work, name="ops.dequantize", writes=("x",), ranked=True)
def _tuned_dequantize(x: Any, q: Quantized) -> None:
    _dequantize.over(x.shape)(q, x)


def rounded_to_bytes(x: Any, block: int) -> Any:
    """Of a launch's argument: `dequantize(quantize(x, "int8", block))`, not rounded again."""
    *rows, length = x.shape
    scales = scratch(x, (*rows, rt.cdiv(length, block)), rt.f32)
    q = Quantized(scratch(x, x.shape, rt.i8), scales, length, "int8", block)
    _quantize.over(scales.shape)(x, q, False)
    _dequantize.over(x.shape)(q, rounded := scratch(x, x.shape, computed_in(x.dtype)))
    return rounded


@listed
def quantize(
    x: Any, scheme: str, block: int = 32, *, search: bool = False, out: Quantized | None = None
) -> Quantized:
    """`x` in "int8", "int4" or "fp8", with one f32 scale for each `block` along the last axis.

    With `search`, each block of ints takes the best of several scales.
    """
    call = Call("quantize")
    source = call.input("x", x)
    shapes = _stored_shapes(call, source.shape, scheme, block)
    if search is not False and (search is not True or scheme == "fp8"):
        raise call.error(f"search must be False, or True for int8 and int4, not {shown(search)}")
    form = source.shape[-1], scheme, int(block), find_dtype(source.dtype), False
    if out is not None and (
        not isinstance(out, Quantized)
        or (out.length, out.scheme, out.block, out.dtype, out.transposed) != form
    ):
        raise call.error("out must be a Quantized of the same length, scheme, block and dtype")
    types = _SCHEMES[scheme][0].dtype, rt.f32.dtype
    (values, own_values), (scales, own_scales) = (
        call.output(out and getattr(out, part), shape, dtype, name=f"out.{part}")
        for part, shape, dtype in zip(("values", "scales"), shapes, types, strict=True)
    )
    result = out or Quantized(values, scales, *form)
    _tuned_quantize(call.bind(source), _bound(call, result, own_values, own_scales), search or None)
    return result


@listed
def dequantize(q: Quantized, *, out: Any = None) -> Any:
    """The array that `q` stands for."""
    call = Call("dequantize")
    if not isinstance(q, Quantized):
        raise call.error(f"q must be what quantize gives, not a {type(q).__name__}")
    source, dtype = checked_input(call, "q", q), find_dtype(q.dtype)
    if dtype is None or not dtype.is_float:
        raise call.error(f"q.dtype is {shown(q.dtype)}, but must be a float type")
    result, target = call.output(out, source.shape, dtype.dtype)
    _tuned_dequantize(call.bind(target), source)
    return result
