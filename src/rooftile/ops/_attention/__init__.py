"""`ops.attention`: torch's rules for shapes and masks."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from rooftile.ir.types import bool_, f32, find_dtype
from rooftile.ops._arguments import FLOATS, Call, listed, shown
from rooftile.ops._attention import tuned
from rooftile.ops._attention.plans import Runs
from rooftile.runtime.operands import ArrayView

_SHORT_CACHE = 1024  # keys


@listed
def attention(
    q: Any,
    k: Any,
    v: Any,
    *,
    mask: Any = None,
    causal: bool = False,
    scale: float | None = None,
    out: Any = None,
) -> Any:
    """`softmax(q @ k.mT * scale + mask) @ v`, without ever holding the scores.

    `q` is (..., heads, queries, d), `k` is (..., heads, keys, d) and `v` is (..., heads, keys, e).
    Leading axes broadcast, and `k` and `v` may have fewer heads, each shared by a run of those of
    `q`. `mask` broadcasts to (..., heads, queries, keys): it is True where a query sees a key, or
    else floats to add. With `causal`, query i sees only keys 0 to i. `scale` is by default
    1 / sqrt(d). Hidden keys and values have no effect, and a query that sees no key gives zeros.
    """
    call = Call("attention")
    queries, keys, values = call.input("q", q), call.input("k", k), call.input("v", v)
    dtype = queries.dtype
    if not dtype == keys.dtype == values.dtype:
        types = ", ".join(str(find_dtype(x.dtype)) for x in (queries, keys, values))
        raise call.error(f"q, k and v are {types}: convert them to one type")
    shape = _result_shape(call, queries.shape, keys.shape, values.shape)
    count, d = keys.shape[-2:]
    if mask is not None:
        mask = _mask(call, mask, dtype, (*shape[:-1], count))
    if not isinstance(causal, bool | np.bool_):
        raise call.error(f"causal must be True or False, not {shown(causal)}")
    scale = 1 / math.sqrt(d or 1) if scale is None else call.real("scale", scale)
    result, target = call.output(out, shape, dtype)
    if 0 in shape:
        return result
    operands = call.bind(queries), call.bind(keys), call.bind(values), mask, call.bind(target)
    pinned: dict[str, Any] = {}
    if not count or not d:
        pinned["plan"] = Runs(1)
    elif shape[-2] == 1 and count <= _SHORT_CACHE:
        # Its candidates are all the same one, and decoding would stall at each power of two.
        pinned["plan"] = tuned.plans_for(operands[1], operands[4])[0]
    tuned.attention(*operands, scale, bool(causal), **pinned)
    return result


def _result_shape(
    call: Call, q: tuple[int, ...], k: tuple[int, ...], v: tuple[int, ...]
) -> tuple[int, ...]:
    if min(len(q), len(k), len(v)) < 2:
        raise call.error("q, k and v each need an axis of tokens and an axis of features")
    if q[-1] != k[-1]:
        raise call.error("the last axes of q and k must be equally long")
    if k[-2] != v[-2]:
        raise call.error("k and v must have as many tokens as each other")
    batches = q[:-2]
    if not batches == k[:-2] == v[:-2]:
        heads = q[-3] if batches else 1
        shared = [
            (*x[:-3], heads) if len(x) > 2 and x[-3] and heads % x[-3] == 0 else x[:-2]
            for x in (k, v)
        ]
        try:
            batches = np.broadcast_shapes(batches, *shared)
        except ValueError:
            raise call.error(
                "the heads of k and v must divide those of q, and the axes before them broadcast"
            ) from None
    return (*batches, q[-2], v[-1])


def _mask(call: Call, given: Any, dtype: np.dtype[Any], shape: tuple[int, ...]) -> Any:
    """A view whose last two axes are whole."""
    allowed = FLOATS & {dtype, f32.dtype} | {bool_.dtype}
    mask: ArrayView = call.input("mask", given, allowed)
    pairs = zip(mask.shape[::-1], shape[::-1], strict=False)
    if len(mask.shape) > len(shape) or any(n not in (1, whole) for n, whole in pairs):
        raise call.error(f"mask does not broadcast to the scores' shape, {shape}")
    own = [stride if n > 1 else 0 for n, stride in zip(mask.shape, mask.strides, strict=True)]
    strides = (*[0] * (2 - len(own)), *own)
    return call.view(mask, (*mask.shape[:-2], *shape[-2:]), strides)
