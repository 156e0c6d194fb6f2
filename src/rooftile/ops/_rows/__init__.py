"""Ops that measure a row and then rewrite it. The passes after the first find it in cache."""

from __future__ import annotations

import math
import operator
from dataclasses import replace
from typing import Any

from rooftile.language import api as rt
from rooftile.ops._arguments import Call, computed_in, listed, streaming
from rooftile.ops._lines import axes as _axes
from rooftile.ops._lines.spread import Spread, configs, spreads
from rooftile.ops._lines.walk import walk
from rooftile.ops._rows.normalising import Eps, eps_argument, measure
from rooftile.tune import autotune


def _greater(a: Any, b: Any) -> Any:
    """Cheaper than `rt.maximum`, since it may drop a NaN. The sum that follows finds that."""
    return rt.where(a > b, a, b)


@rt.kernel(checked=False)
def softmax_rows(
    x: rt.Tensor, out: rt.Tensor, log: rt.Const[bool], spread: rt.Const[Spread]
) -> None:
    unit, dtype = walk(x.shape, spread), computed_in(x.dtype)
    # Where `out` stays in a core's cache, reading the exponentials back beats taking them again.
    keeps = spread.units == 1 and out.dtype == dtype and not log

    def values(at: Any, mask: Any) -> Any:
        return dtype(unit.load(x, at, mask))

    peak = unit.total(values, _greater, dtype(-math.inf), rounds=False)

    def exponentials(at: Any, mask: Any) -> Any:
        unit.prefetch(x, at)
        terms = rt.exp(values(at, mask) - peak)
        if keeps:
            unit.store(out, at, terms, mask)
        return terms

    total = unit.total(exponentials, operator.add, dtype(0))
    scale = rt.log(total) if log else 1 / total

    def write(at: Any, mask: Any) -> None:
        if log:
            result = values(at, mask) - peak - scale
        else:
            result = scale * (
                unit.load(out, at, mask) if keeps else rt.exp(values(at, mask) - peak)
            )
        unit.store(out, at, result, mask)

    unit.each(write)


@rt.kernel(checked=False)
def norm_rows(
    x: rt.Tensor,
    weight: rt.Tensor,
    bias: rt.Tensor,
    out: rt.Tensor,
    eps: Eps,
    centred: rt.Const[bool],
    spread: rt.Const[Spread],
) -> None:
    unit, dtype = walk(x.shape, spread), computed_in(x.dtype)
    row = measure(unit, x, eps, centred)

    def write(at: Any, mask: Any) -> None:
        def common(vector: Any) -> Any:
            return dtype(unit.load_common(vector, at, mask))

        unit.prefetch(x, at)
        result = row.of(dtype(unit.load(x, at, mask)))
        if weight is not None and bias is not None:
            result = rt.fma(result, common(weight), common(bias))
        elif weight is not None:
            result = result * common(weight)
        elif bias is not None:
            result = result + common(bias)
        unit.store(out, at, result, mask)

    unit.each(write)


def _configs(x: Any) -> list[dict[str, Any]]:
    found = [replace(spread, span=0) for spread in spreads(x)]  # a row is never split
    first = found[0]
    if first.units == 1 and not first.across and len(found) > 1:
        found = [replace(first, prefetch=True), first]  # else memory idles during later passes
    return configs(found)


@autotune(
    configs=_configs, work=lambda x, out: streaming(4, x, out), name="ops.softmax", writes=("out",)
)
def tuned_softmax(x: Any, out: Any, log: bool, *, spread: Spread) -> None:
    softmax_rows[spread.launch(x.shape)](x, out, log, spread)


@autotune(
    configs=_configs,
    work=lambda x, weight, bias, out: streaming(3, x, weight, bias, out),
    name="ops.norm",
    writes=("out",),
)
def tuned_norm(
    x: Any, weight: Any, bias: Any, out: Any, eps: float, centred: bool, *, spread: Spread
) -> None:
    norm_rows[spread.launch(x.shape)](x, weight, bias, out, eps_argument(eps), centred, spread)


def _softmax(name: str, x: Any, axis: int, out: Any, log: bool) -> Any:
    call = Call(name)
    source = call.input("x", x)
    axis = call.axis(axis, len(source.shape) or 1)
    result, target = call.output(out, source.shape, source.dtype, in_place="x")
    if 0 not in source.shape:
        shape, strides, out_strides = _axes.lines(
            source.shape, axis, source.strides, target.strides
        )
        tuned_softmax(call.view(source, shape, strides), call.view(target, shape, out_strides), log)
    return result


@listed
def softmax(x: Any, axis: int = -1, *, out: Any = None) -> Any:
    """exp(x) / sum(exp(x)) along `axis`, without overflow."""
    return _softmax("softmax", x, axis, out, False)


@listed
def log_softmax(x: Any, axis: int = -1, *, out: Any = None) -> Any:
    """x - logsumexp(x) along `axis`."""
    return _softmax("log_softmax", x, axis, out, True)


def _per_column(call: Call, name: str, given: Any, shape: tuple[int, ...]) -> Any:
    operand = call.input(name, given)
    if operand.shape != shape[-1:]:
        raise call.error(f"{name} must have shape {shape[-1:]}, as the last axis of x")
    return call.bind(operand)


def _norm(name: str, x: Any, weight: Any, bias: Any, eps: Any, out: Any, centred: bool) -> Any:
    call = Call(name)
    source = call.input("x", x)
    shape = source.shape
    if not shape:
        raise call.error("x needs an axis to normalise")
    if weight is not None:
        weight = _per_column(call, "weight", weight, shape)
    if bias is not None:
        bias = _per_column(call, "bias", bias, shape)
    if (eps := call.real("eps", eps)) < 0:
        raise call.error(f"eps must be a number from 0 up, not {eps!r}")
    result, target = call.output(out, shape, source.dtype, in_place="x")
    if 0 not in shape:
        shape, strides, out_strides = _axes.lines(shape, -1, source.strides, target.strides)
        rows, out_rows = call.view(source, shape, strides), call.view(target, shape, out_strides)
        tuned_norm(rows, weight, bias, out_rows, eps, centred)
    return result


@listed
def layer_norm(
    x: Any, weight: Any = None, bias: Any = None, eps: float = 1e-5, *, out: Any = None
) -> Any:
    """(x - mean) / sqrt(var + eps) * weight + bias, along the last axis."""
    return _norm("layer_norm", x, weight, bias, eps, out, True)


@listed
def rms_norm(x: Any, weight: Any = None, eps: float = 1e-6, *, out: Any = None) -> Any:
    """x / sqrt(mean(x * x) + eps) * weight, along the last axis."""
    return _norm("rms_norm", x, weight, None, eps, out, False)
