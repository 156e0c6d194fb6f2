"""The fused ops that `scaled_dot_product_attention` becomes, by `rooftile.ops`."""

from __future__ import annotations

import math
from functools import partial
from typing import Any

from rooftile import ops
from rooftile.ops._arguments import computed_in
from rooftile.ops._attention import attention_gradients, attention_with_totals
from rooftile.ops._attention.scores import score_unit
from rooftile.torch.compiler.building import Lazy
from rooftile.torch.compiler.memory import StridedView, TensorMemory
from rooftile.torch.compiler.rules.table import Lowerer, lowers, need
from rooftile.torch.compiler.sizes import all_same, is_fixed, order_of
from rooftile.torch.compiler.steps import AllocatingStep
from rooftile.torch.compiler.terms import apply, where


def _operands(
    b: Lowerer, q: Lazy, k: Lazy, v: Lazy, mask: Lazy | None, dropout: Any, scale: Any
) -> list[StridedView | None]:
    need(dropout == 0, "its dropout is torch's to draw")
    need(scale is None or (isinstance(scale, int | float) and math.isfinite(scale)), "odd scale")
    need(q.dtype is k.dtype is v.dtype and q.dtype.is_float, "torch refuses these types")
    need(mask is None or mask.dtype in (q.dtype, computed_in(q.dtype)), "its mask has another type")
    need(q.ndim == 4 and all_same(k.shape[1:2], v.shape[1:2]), "its keys' and values' heads differ")
    return [b.stored_if_given(x) for x in (q, k, v, mask)]


def _unrepeated(b: Lowerer, x: Lazy) -> Lazy:
    """If each head of `x` is repeated for a run of the queries' heads: one of each run."""
    source = x.before_reshape
    if source is None or source.ndim != 5 or (view := source.in_memory) is None:
        return x
    shape = view.shape[:2] + view.shape[3:]
    if view.strides[2] != 0 or not all_same(shape[:1] + shape[2:], x.shape[:1] + x.shape[2:]):
        return x
    return b.reshape(b.slice(source, 2, 0, 1), shape)


@lowers("_scaled_dot_product_flash_attention_for_cpu")
def _attention(
    b: Lowerer,
    q: Lazy,
    k: Lazy,
    v: Lazy,
    dropout: float = 0.0,
    causal: bool = False,
    *,
    attn_mask: Lazy | None = None,
    scale: float | None = None,
) -> list[Lazy | None]:
    """The second result is each query's logarithm of its sum of exponentials."""
    keys, values = _unrepeated(b, k), _unrepeated(b, v)
    if keys.shape[1] == values.shape[1]:
        k, v = keys, values
    *inputs, mask = _operands(b, q, k, v, attn_mask, dropout, scale)
    shape = (*q.shape[:-1], v.shape[-1])
    if b.wants_only_first():
        target = b.allocate(shape, q.dtype, order_of(b.result.strides))
        found = b.call(ops.attention, inputs, target, {"mask": mask}, causal=causal, scale=scale)
        return [found, *[None] * (len(b.results) - 1)]
    out = TensorMemory(q.dtype, shape)
    totals = TensorMemory(computed_in(q.dtype), (*shape[:2], 2, shape[2]))
    run = partial(attention_with_totals, causal=causal, window=None, scale=scale)
    b.steps.append(AllocatingStep((b.origin,), "attention", run, [*inputs, mask], [out, totals]))
    top, total = (b.slice(Lazy.of(StridedView.whole(totals)), 2, at, 1) for at in (0, 1))
    unit = score_unit(adds_mask=mask is not None)
    logs = b.map(lambda peak, n: where(n.equals(0), 0, peak / unit + apply("log", n)), top, total)
    return [Lazy.of(StridedView.whole(out)), b.reshape(logs, shape[:3])]


@lowers("_scaled_dot_product_flash_attention")
def _attention_on_a_gpu(
    b: Lowerer,
    q: Lazy,
    k: Lazy,
    v: Lazy,
    dropout: float = 0.0,
    causal: bool = False,
    debug: bool = False,
    *,
    scale: float | None = None,
) -> list[Lazy | None]:
    need(b.wants_only_first(), "its backward pass is torch's")
    need(not causal or all_same(q.shape[2:3], k.shape[2:3]), "its diagonal starts elsewhere")
    return _attention(b, q, k, v, dropout, causal, scale=scale)


@lowers("_scaled_dot_product_efficient_attention _scaled_dot_product_cudnn_attention")
def _masked_attention_on_a_gpu(
    b: Lowerer,
    q: Lazy,
    k: Lazy,
    v: Lazy,
    mask: Lazy | None,
    with_logs: bool,
    dropout: float = 0.0,
    causal: bool = False,
    *_: Any,
    scale: float | None = None,
) -> list[Lazy | None]:
    need(b.wants_only_first(), "its backward pass is torch's")
    return _attention(b, q, k, v, dropout, causal, attn_mask=mask, scale=scale)


def _gradients(causal: bool, scale: float | None, *arrays: Any) -> Any:
    q, k, v, mask, out, totals, grad = arrays
    return attention_gradients(q, k, v, mask, causal, None, scale, out, totals, grad, False)


@lowers("_scaled_dot_product_flash_attention_for_cpu_backward")
def _attention_backward(
    b: Lowerer,
    grad: Lazy,
    q: Lazy,
    k: Lazy,
    v: Lazy,
    out: Lazy,
    logs: Lazy,
    dropout: float,
    causal: bool,
    *,
    attn_mask: Lazy | None = None,
    scale: float | None = None,
) -> list[Lazy | None]:
    inputs = _operands(b, q, k, v, attn_mask, dropout, scale)
    need(all_same(q.shape[:1], k.shape[:1]), "its batches broadcast")
    need(is_fixed((q.shape[1], k.shape[1])), "its heads vary from call to call")
    # Measured from `logs`, the scores have exponentials that add up to 1.
    unit = score_unit(adds_mask=attn_mask is not None)
    top = b.reshape(b.map(lambda v: v * unit, logs), (*q.shape[:2], 1, q.shape[2]))
    totals = b.join([top, b.full(top.shape, 1, top.dtype)], 2)
    inputs += [b.stored(out), b.stored(totals, range(4)), b.stored(grad)]
    results = [TensorMemory(computed_in(q.dtype), (*q.shape[:2], *x.shape[2:])) for x in (q, k, v)]
    run = partial(_gradients, causal, scale)
    b.steps.append(AllocatingStep((b.origin,), "attention_gradients", run, [*inputs], results))
    found: list[Lazy | None] = []
    for x, result in zip((q, k, v), results, strict=True):
        grouped = (*x.shape[:2], q.shape[1] // x.shape[1], *x.shape[2:])
        summed = b.reduce(b.reshape(Lazy.of(StridedView.whole(result)), grouped), "sum", [2])
        found.append(b.cast(b.reshape(summed, x.shape), x.dtype))
    return found
