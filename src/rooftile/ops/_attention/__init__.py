"""`ops.attention`: torch's rules for shapes and masks."""

from __future__ import annotations

import math
from typing import Any, Literal, NamedTuple

import numpy as np

import rooftile as rt
from rooftile.ops._arguments import FLOATS, Call, computed_in, find_dtype, listed, shown, widens_to
from rooftile.ops._attention import tuned
from rooftile.ops._attention.plans import AttentionProblem, candidates
from rooftile.ops._attention.scores import Band

Causal = bool | Literal["end"]

_SHORT_CACHE = 1024  # keys


@listed
def attention(
    q: Any,
    k: Any,
    v: Any,
    *,
    mask: Any = None,
    causal: Causal = False,
    window: int | None = None,
    scale: float | None = None,
    out: Any = None,
) -> Any:
    """`softmax(q @ k.mT * scale + mask) @ v`, without ever holding the scores.

    `q` is (..., heads, queries, d), `k` is (..., heads, keys, d) and `v` is (..., heads, keys, e).
    Leading axes broadcast, and `k` and `v` may have fewer heads, each shared by a run of those of
    `q`. `mask` broadcasts to (..., heads, queries, keys): it is True where a query sees a key, or
    else floats to add. With `causal=True`, query i sees only keys 0 to i, and with "end" the last
    query is lined up with the last key instead. With `window`, a query sees only the last so many
    of those keys, lined up as by "end" unless `causal` is True. `scale` is by default 1 / sqrt(d).
    Hidden keys and values have no effect, and a query that sees no key gives zeros.
    """
    call = Call("attention")
    given = _checked(call, q, k, v, mask, causal, window, scale)
    result, target = call.output(out, given.shape, given.q.dtype)
    if 0 not in given.shape:
        target = call.bind(target)
        tuned.attention(*given[:4], target, given.scale, given.causal, **_pinned(given, target))
    return result


@listed
def attention_with_totals(
    q: Any, k: Any, v: Any, mask: Any, causal: Causal, window: int | None, scale: float | None
) -> tuple[Any, ...]:
    """The result, and what `attention_gradients` needs of each query's softmax."""
    call = Call("attention")
    given = _checked(call, q, k, v, mask, causal, window, scale)
    *batches, queries, _ = given.shape
    outputs = [
        call.output(None, given.shape, given.q.dtype),
        call.output(None, (*batches, 2, queries), computed_in(given.q.dtype).dtype),
    ]
    if 0 not in given.shape:
        target, totals = (call.bind(memory) for _, memory in outputs)
        how = given.scale, given.causal
        tuned.attention_with_totals(*given[:4], target, totals, *how, **_pinned(given, target))
    return tuple(result for result, _ in outputs)


@listed
def attention_gradients(
    q: Any,
    k: Any,
    v: Any,
    mask: Any,
    causal: Causal,
    window: int | None,
    scale: float | None,
    out: Any,
    totals: Any,
    grad: Any,
    of_scores: bool,
) -> tuple[Any, ...]:
    """Those of `q`, `k` and `v`, and with `of_scores` that of the scores, given that of `out`.

    Each has all the result's leading axes, and the type that is computed in. It is for the caller
    to sum over the axes that were broadcast.
    """
    call = Call("attention")
    given = _checked(call, q, k, v, mask, causal, window, scale)
    (*batches, queries, e), (keys, d) = given.shape, given.k.shape[-2:]
    dtype = computed_in(given.q.dtype).dtype
    kept = [call.input("out", out), call.input("totals", totals), call.input("grad", grad)]
    if [x.shape for x in kept] != [given.shape, (*batches, 2, queries), given.shape]:
        raise call.error("out, totals and grad must have the shapes of the forward pass")
    matrices = [(queries, d), (keys, d), (keys, e), (queries, keys)][: 3 + of_scores]
    outputs = [call.output(None, (*batches, *matrix), dtype) for matrix in matrices]
    if 0 not in batches:
        targets = [*(call.bind(memory) for _, memory in outputs), None][:4]
        tuned.gradients(*given[:4], *map(call.bind, kept), *targets, given.scale, given.causal)
    return tuple(result for result, _ in outputs)


class _Given(NamedTuple):
    """A call's checked arguments, as launches take them."""

    q: Any
    k: Any
    v: Any
    mask: Any
    scale: float
    causal: bool | Band
    shape: tuple[int, ...]  # of the result


def _checked(
    call: Call, q: Any, k: Any, v: Any, mask: Any, causal: Any, window: Any, scale: Any
) -> _Given:
    operands = q, k, v = call.input("q", q), call.input("k", k), call.input("v", v)
    if not (widens_to(k.dtype, q.dtype) and widens_to(v.dtype, q.dtype)):
        types = ", ".join(str(find_dtype(x.dtype)) for x in operands)
        raise call.error(f"q, k and v are {types}: give all one type, or an f32 q with f16 or bf16")
    shape = _result_shape(call, q.shape, k.shape, v.shape)
    keys, d = k.shape[-2:]
    if mask is not None:
        mask = _mask(call, mask, q.dtype, (*shape[:-1], keys))
    causal = _band(call, causal, window, shape[-2], keys)
    scale = 1 / math.sqrt(d or 1) if scale is None else call.real("scale", scale)
    return _Given(call.bind(q), call.bind(k), call.bind(v), mask, scale, causal, shape)


def _pinned(given: _Given, out: Any) -> dict[str, Any]:
    """A short cache has one plan worth trying, and decoding would stall at each power of two."""
    keys = given.k.shape[-2]
    if isinstance(given.causal, Band):
        keys = min(keys, given.causal.width)
    if out.shape[-2] == 1 and keys <= _SHORT_CACHE:
        return {"plan": candidates(AttentionProblem.of(given.k, out)._replace(keys=keys))[0]}
    return {}


def _band(call: Call, causal: Any, window: Any, queries: int, keys: int) -> bool | Band:
    from_start = isinstance(causal, bool | np.bool_) and bool(causal)
    at_end = isinstance(causal, str) and causal == "end"
    if not (at_end or isinstance(causal, bool | np.bool_)):
        raise call.error(f'causal must be True, False or "end", not {shown(causal)}')
    if window is None:
        return Band(keys - queries, keys) if at_end and queries > 1 else from_start
    if (width := call.integer("window", window)) < 1:
        raise call.error(f"window is {width}, but must be at least 1, or None for no window")
    return Band(0 if from_start else keys - queries, min(width, queries + keys))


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
    allowed = FLOATS & {dtype, rt.f32.dtype} | {rt.bool_.dtype}
    mask = call.input("mask", given, allowed)
    pairs = zip(mask.shape[::-1], shape[::-1], strict=False)
    if len(mask.shape) > len(shape) or any(n not in (1, whole) for n, whole in pairs):
        raise call.error(f"mask does not broadcast to the scores' shape, {shape}")
    own = [stride if n > 1 else 0 for n, stride in zip(mask.shape, mask.strides, strict=True)]
    strides = (*[0] * (2 - len(own)), *own)
    return call.view(mask, (*mask.shape[:-2], *shape[-2:]), strides)
