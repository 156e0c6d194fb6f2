"""The kernels that take a gradient back through a softmax or a norm."""

from __future__ import annotations

import operator
from dataclasses import replace
from typing import Any

from rooftile.language import api as rt
from rooftile.ops._arguments import Call, computed_in, streaming
from rooftile.ops._lines import axes as _axes
from rooftile.ops._lines.spread import Spread, configs, spreads
from rooftile.ops._lines.walk import Product, walk
from rooftile.ops._rows.normalising import Eps, eps_argument, measure
from rooftile.tune import autotune


@rt.kernel(checked=False)
def softmax_gradient_rows(
    y: rt.Tensor, grad: rt.Tensor, out: rt.Tensor, log: rt.Const[bool], spread: rt.Const[Spread]
) -> None:
    unit, dtype = walk(y.shape, spread), computed_in(y.dtype)

    def terms(at: Any, mask: Any) -> Any:
        given = dtype(unit.load(grad, at, mask))
        return given if log else Product(given, dtype(unit.load(y, at, mask)))

    total = unit.total(terms, operator.add, dtype(0))

    def write(at: Any, mask: Any) -> None:
        given, result = dtype(unit.load(grad, at, mask)), dtype(unit.load(y, at, mask))
        result = rt.fma(rt.exp(result), -total, given) if log else result * (given - total)
        unit.store(out, at, result, mask)

    unit.each(write)


@rt.kernel(checked=False)
def norm_gradient_rows(
    x: rt.Tensor,
    grad: rt.Tensor,
    weight: rt.Tensor,
    out: rt.Tensor,
    shares: rt.Tensor,
    eps: Eps,
    centred: rt.Const[bool],
    spread: rt.Const[Spread],
) -> None:
    """A row is measured again, since it is in cache. `shares` sum to the weight's gradient."""
    unit, dtype = walk(x.shape, spread), computed_in(x.dtype)

    def mean(term: Any) -> Any:
        return unit.total(term, operator.add, dtype(0)) / x.shape[-1]

    row = measure(unit, x, eps, centred)

    def normals(at: Any, mask: Any) -> Any:
        return row.of(dtype(unit.load(x, at, mask)))

    def weighted(at: Any, mask: Any) -> Any:
        given = dtype(unit.load(grad, at, mask))
        return given if weight is None else given * dtype(unit.load_common(weight, at, mask))

    offset = mean(weighted) if centred else 0
    slope = mean(lambda at, mask: Product(weighted(at, mask), normals(at, mask)))

    def write(at: Any, mask: Any) -> None:
        normal = normals(at, mask)
        unit.store(out, at, rt.fma(normal, -slope, weighted(at, mask) - offset) * row.slope, mask)
        if shares is not None:
            unit.store(shares, at, dtype(unit.load(grad, at, mask)) * normal, mask)

    unit.each(write)


def _configs(x: Any) -> list[dict[str, Any]]:
    return configs([replace(spread, span=0) for spread in spreads(x)])  # a row is never split


@autotune(
    _configs,
    work=lambda x, grad, out: streaming(3, x, grad, out),
    name="ops.softmax.gradient",
    writes=("out",),
)
def tuned_softmax_gradient(x: Any, grad: Any, out: Any, log: bool, *, spread: Spread) -> None:
    softmax_gradient_rows[spread.launch(x.shape)](x, grad, out, log, spread)


@autotune(
    _configs,
    work=lambda x, grad, out, shares: streaming(6, x, grad, out, shares),
    name="ops.norm.gradient",
    writes=("out", "shares"),
)
def tuned_norm_gradient(
    x: Any,
    grad: Any,
    out: Any,
    shares: Any,
    weight: Any,
    eps: float,
    centred: bool,
    *,
    spread: Spread,
) -> None:
    launch = norm_gradient_rows[spread.launch(x.shape)]
    launch(x, grad, weight, out, shares, eps_argument(eps), centred, spread)


def _inputs(call: Call, x: Any, grad: Any) -> list[Any]:
    operands = [call.input("x", x), call.input("grad", grad)]
    if operands[0].shape != operands[1].shape:
        raise call.error("grad must have the shape of x")
    return operands


def _lines(call: Call, axis: int, operands: list[Any]) -> list[Any]:
    shape, *strides = _axes.lines(operands[0].shape, axis, *(x.strides for x in operands))
    return [call.view(x, shape, own) for x, own in zip(operands, strides, strict=True)]


def softmax_gradient(y: Any, grad: Any, axis: int, log: bool) -> Any:
    """That of the input, from the result `y` and its gradient."""
    call = Call("softmax_gradient")
    operands = _inputs(call, y, grad)
    shape = operands[0].shape
    axis = call.axis(axis, len(shape) or 1)
    result, target = call.output(None, shape, operands[0].dtype)
    if 0 not in shape:
        tuned_softmax_gradient(*_lines(call, axis, [*operands, target]), log)
    return result


def norm_gradient(x: Any, grad: Any, weight: Any, eps: float, centred: bool, shares: bool) -> Any:
    """A list: that of `x`, and with `shares`, each row's share of the weight's."""
    call = Call("norm_gradient")
    operands = _inputs(call, x, grad)
    shape, dtype = operands[0].shape, operands[0].dtype
    scales = None if weight is None else call.input("weight", weight)
    if not shape or (scales is not None and scales.shape != shape[-1:]):
        raise call.error("x needs a last axis, as long as weight")
    outputs = [call.output(None, shape, t) for t in (dtype, computed_in(dtype).dtype)[: 1 + shares]]
    if 0 not in shape:
        rows = [*_lines(call, -1, [*operands, *(target for _, target in outputs)]), None][:4]
        tuned_norm_gradient(*rows, None if scales is None else call.bind(scales), eps, centred)
    return [result for result, _ in outputs]
