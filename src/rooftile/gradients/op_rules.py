"""The ops that have gradients. A rule calls its op, and says how a gradient goes back through it.

On the way back, arrays are `rt.Array`s, and gradients have at least 32 bits. A rule's `back` must
hold no array of the call: it is given those that it `needs`.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from rooftile import ops
from rooftile.gradients.calls import GradientError, assign
from rooftile.language import api as rt
from rooftile.runtime.array import Array, empty
from rooftile.runtime.operands import is_array, to_operand
from rooftile.runtime.outputs import empty_like_kind
from rooftile.runtime.settings import current

RESULT = "result"

Terms = Iterator[tuple[str, Array]]


class Differentiated(NamedTuple):
    result: Any
    needs: Mapping[str, tuple[str, ...]]  # for each argument, the arrays that its gradient needs
    # `back(gradient, wanted, **needed)` gives a term for each of the sums in `wanted`, by the
    # argument's name. A term may still have to be broadcast to its shape, or summed to it.
    back: Callable[..., Terms]
    others: Mapping[str, Any] = {}  # arrays that are neither an argument nor the result


def refusal(problem: str) -> GradientError:
    without = "tape.paused()" if current.tape else "torch.no_grad()"
    return GradientError(f"{problem}. If none is wanted, call it under {without}")


@rt.kernel(checked=False)
def accumulate(term: rt.Tensor, total: rt.Tensor) -> None:
    at = rt.position()
    total[at] += term[at]


def _broadcast(x: Array, shape: tuple[int, ...]) -> Array:
    own = [stride if n > 1 else 0 for n, stride in zip(x.shape, x.strides, strict=True)]
    return x._strided(shape, (*[0] * (len(shape) - x.ndim), *own), 0)


def add(term: Array, total: Array, is_blank: bool) -> None:
    shape = (1,) * (term.ndim - total.ndim) + total.shape
    lined_up = zip(range(-1, -term.ndim - 1, -1), shape[::-1], strict=False)
    if axes := tuple([axis for axis, n in lined_up if n == 1 != term.shape[axis]]):
        term = ops.sum(_as(term, total.dtype), axes, keepdims=True)
    (assign if is_blank else accumulate).over(shape)(
        _broadcast(term, shape), _broadcast(total, shape)
    )


def _as(x: Array, dtype: Any) -> Array:
    if x.dtype == dtype:
        return x
    assign.over(x.shape)(x, made := empty(x.shape, dtype, x.device))
    return made


def _flipped(x: Array) -> Array:
    return x.transpose(*range(x.ndim - 2), x.ndim - 1, x.ndim - 2)


def _product(a: Array, b: Array, rank: int, tf32: bool) -> Any:
    """`a @ b`. Batches that a matrix of this rank lacks become one longer sum, where they can."""
    if rank <= 2 < a.ndim and a.shape[:-2] == b.shape[:-2] and a.size and b.size:
        rows = [_flipped(a), b]
        if all(
            x.strides[at] == x.shape[at + 1] * x.strides[at + 1]
            for x in rows
            for at in range(x.ndim - 2)
        ):
            left, b = (x.reshape(-1, x.shape[-1]) for x in rows)
            a = left.T
    return ops.matmul(a, b, tf32=tf32)


def _matmul(a: Any, b: Any, bias: Any, tf32: bool, epilogue: Any, **options: Any) -> Differentiated:
    if epilogue is not None or not (is_array(a) and is_array(b)):
        raise refusal("ops.matmul has no gradient with an epilogue, or packed or quantised weights")
    result = ops.matmul(a, b, bias=bias, tf32=tf32, **options)
    left, right = len(a.shape), len(b.shape)

    def back(gradient: Array, wanted: Collection[str], a: Any = None, b: Any = None) -> Terms:
        if "bias" in wanted:
            yield "bias", gradient
        if (operand := b if a is None else a) is None:
            return
        gradient = _as(gradient, rt.f64 if operand.dtype == rt.f64 else rt.f32)
        gradient = gradient[..., None] if right == 1 else gradient
        gradient = gradient[..., None, :] if left == 1 else gradient
        if "a" in wanted:
            yield "a", _product(gradient, b[None] if right == 1 else _flipped(b), left, tf32)
        if "b" in wanted:
            term = _product(a[:, None] if left == 1 else _flipped(a), gradient, right, tf32)
            yield "b", term[..., 0] if right == 1 else term

    return Differentiated(result, {"a": ("b",), "b": ("a",), "bias": ()}, back)


def _softmax(log: bool) -> Callable[..., Differentiated]:
    def rule(x: Any, axis: int) -> Differentiated:
        from rooftile.ops._rows.gradients import softmax_gradient

        def back(gradient: Array, wanted: Collection[str], result: Array) -> Terms:
            yield "x", softmax_gradient(result, gradient, axis, log)

        result = (ops.log_softmax if log else ops.softmax)(x, axis)
        return Differentiated(result, {"x": (RESULT,)}, back)

    return rule


def _norm(centred: bool) -> Callable[..., Differentiated]:
    def rule(x: Any, eps: float, **scales: Any) -> Differentiated:
        from rooftile.ops._rows.gradients import norm_gradient

        def back(
            gradient: Array, wanted: Collection[str], x: Any = None, weight: Any = None
        ) -> Terms:
            if "bias" in wanted:
                yield "bias", gradient
            if x is not None:
                terms = norm_gradient(x, gradient, weight, eps, centred, "weight" in wanted)
                yield from (x for x in zip(("x", "weight"), terms, strict=False) if x[0] in wanted)

        result = (ops.layer_norm if centred else ops.rms_norm)(x, eps=eps, **scales)
        return Differentiated(result, {"x": ("x", "weight"), "weight": ("x",), "bias": ()}, back)

    return rule


def _attention(
    q: Any, k: Any, v: Any, mask: Any, causal: Any, window: Any, scale: Any
) -> Differentiated:
    from rooftile.ops._attention import attention_gradients, attention_with_totals

    options = causal, window, scale
    result, totals = attention_with_totals(q, k, v, mask, *options)

    def back(gradient: Array, wanted: Collection[str], **kept: Array) -> Terms:
        q, k, v, mask, result = (kept.get(name) for name in ("q", "k", "v", "mask", RESULT))
        given: Any = result, kept["totals"], _as(gradient, kept[RESULT].dtype), "mask" in wanted
        terms = attention_gradients(q, k, v, mask, *options, *given)
        for name, term in zip(("q", "k", "v", "mask"), terms, strict=False):
            if name in wanted:
                heads = kept[name].shape[-3] if name in ("k", "v") and kept[name].ndim > 2 else 1
                if 1 < heads < term.shape[-3]:  # each is shared by a run of the queries' heads
                    runs = (*term.shape[:-3], heads, term.shape[-3] // heads, *term.shape[-2:])
                    term = ops.sum(term.reshape(runs), -3)
                yield name, term

    names = "q", "k", "v", "mask"
    needs = dict.fromkeys(names, (*names, RESULT, "totals"))
    return Differentiated(result, needs, back, {"totals": totals})


@rt.kernel(checked=False)
def divide(x: rt.Tensor, count: int, out: rt.Tensor) -> None:
    at = rt.position()
    out[at] = x[at] / count


def _sum(is_mean: bool) -> Callable[..., Differentiated]:
    def rule(x: Any, axis: Any, keepdims: bool) -> Differentiated:
        result = (ops.mean if is_mean else ops.sum)(x, axis, keepdims=keepdims)
        shape = tuple(x.shape)
        axes = np.lib.array_utils.normalize_axis_tuple(
            tuple(range(len(shape))) if axis is None else axis, len(shape)
        )

        def back(gradient: Array, wanted: Collection[str]) -> Terms:
            if is_mean:
                share = empty(gradient.shape, gradient.dtype, gradient.device)
                divide.over(share.shape)(gradient, math.prod(shape[at] for at in axes), share)
                gradient = share
            spread = [None if at in axes else slice(None) for at in range(len(shape))]
            yield "x", gradient if keepdims else gradient[tuple(spread)]

        return Differentiated(result, {"x": ()}, back)

    return rule


def _cumsum(x: Any, axis: int) -> Differentiated:
    def back(gradient: Array, wanted: Collection[str]) -> Terms:
        backwards = (*[slice(None)] * (axis % gradient.ndim), slice(None, None, -1))
        yield "x", ops.cumsum(gradient[backwards], axis)[backwards]

    return Differentiated(ops.cumsum(x, axis), {"x": ()}, back)


@rt.kernel(checked=False)
def gelu_back(x: rt.Tensor, gradient: rt.Tensor, by_tanh: rt.Const[bool], out: rt.Tensor) -> None:
    at = rt.position()
    v = rt.minimum(rt.maximum(out.dtype(x[at]), -40), 40)  # past that, the slope is 0 or 1
    if by_tanh:
        slope = 2 * math.sqrt(2 / math.pi)
        share = 1 / (1 + rt.exp(-slope * v * (1 + 0.044715 * v * v)))
        density = share * (1 - share) * slope * (1 + 3 * 0.044715 * v * v)
    else:
        share = 0.5 * rt.erfc(-v * math.sqrt(0.5))
        density = rt.exp(-0.5 * v * v) / math.sqrt(2 * math.pi)
    out[at] = gradient[at] * (share + v * density)


def _gelu(x: Any, approximate: str) -> Differentiated:
    def back(gradient: Array, wanted: Collection[str], x: Array) -> Terms:
        term = empty(x.shape, gradient.dtype, x.device)
        gelu_back.over(x.shape)(x, gradient, approximate == "tanh", term)
        yield "x", term

    return Differentiated(ops.gelu(x, approximate), {"x": ("x",)}, back)


@rt.kernel(checked=False)
def reorder(
    x: rt.Tensor, order: rt.Tensor, axis: rt.Const[int], undo: rt.Const[bool], out: rt.Tensor
) -> None:
    at = rt.position()
    unsorted = (*at[:axis], order[at], *at[axis + 1 :])
    out[unsorted if undo else at] = x[at if undo else unsorted]


def _sort(x: Any, axis: int, descending: bool) -> Differentiated:
    order = ops.argsort(x, axis, descending=descending)
    shape, axis = tuple(order.shape), int(axis) % order.ndim
    result = empty_like_kind(x, shape, to_operand(x, "x").dtype)
    reorder.over(shape)(x, order, axis, False, result)

    def back(gradient: Array, wanted: Collection[str], order: Array) -> Terms:
        term = empty(shape, gradient.dtype, gradient.device)
        reorder.over(shape)(gradient, order, axis, True, term)
        yield "x", term

    return Differentiated(result, {"x": ("order",)}, back, {"order": order})


@rt.kernel(checked=False)
def fit_points(
    points: rt.Tensor, axis: rt.Const[int], scale: float, doubled: int, out: rt.Tensor
) -> None:
    """Crop, or pad with zeros. Points 1 to `doubled` stand for their conjugates too."""
    at = rt.position()
    if at[axis] < points.shape[axis]:
        point = points[at] * (2 * scale if 0 < at[axis] <= doubled else scale)
        out[at] = point if out.dtype.is_complex else point.real
    else:
        out[at] = 0


def _fourier(name: str, adjoint: str) -> Callable[..., Differentiated]:
    def rule(x: Any, n: int | None, axis: int) -> Differentiated:
        result = getattr(ops, name)(x, n, axis)
        shape, axis = tuple(x.shape), int(axis) % result.ndim
        length = result.shape[axis] if name != "rfft" else shape[axis] if n is None else int(n)
        scale = float(length) if adjoint == "ifft" else 1 / length
        doubled = (length - 1) // 2 if name == "irfft" else 0

        def back(gradient: Array, wanted: Mapping[str, Array]) -> Terms:
            points = getattr(ops, adjoint)(gradient, length, axis)
            term = empty(shape, wanted["x"].dtype, gradient.device)
            fit_points.over(shape)(points, axis, scale, doubled, term)
            yield "x", term

        return Differentiated(result, {"x": ()}, back)

    return rule


RULES: dict[str, Callable[..., Differentiated]] = {
    "matmul": _matmul,
    "softmax": _softmax(log=False),
    "log_softmax": _softmax(log=True),
    "layer_norm": _norm(centred=True),
    "rms_norm": _norm(centred=False),
    "attention": _attention,
    "sum": _sum(is_mean=False),
    "mean": _sum(is_mean=True),
    "cumsum": _cumsum,
    "gelu": _gelu,
    "sort": _sort,
    "fft": _fourier("fft", adjoint="ifft"),
    "ifft": _fourier("ifft", adjoint="fft"),
    "rfft": _fourier("rfft", adjoint="ifft"),
    "irfft": _fourier("irfft", adjoint="rfft"),
}
