"""The kernels that take a gradient back through a softmax or a norm."""

from __future__ import annotations

from functools import partial
from typing import Any

import rooftile as rt
from rooftile.ops import _axes
from rooftile.ops._arguments import Call, computed_in, streaming
from rooftile.ops._rows import configs_for, load_columns
from rooftile.ops._rows.normalising import Eps, Normaliser, eps_argument, measure
from rooftile.ops._rows.passes import Rows
from rooftile.ops._tiling import load, partitioning, store
from rooftile.tile import Partitioning, Region


@rt.kernel(checked=False)
def softmax_gradient_rows(
    p: Partitioning, y: rt.Tensor, grad: rt.Tensor, out: rt.Tensor, log: rt.Const[bool]
) -> None:
    for cube in p:
        rows = Rows(cube, bool(p.walks()), computed_in(y.dtype))
        total = rows.total(lambda s: load(grad, s), None if log else lambda s: load(y, s))
        for step in rows.steps():
            given, result = load(grad, step), load(y, step)
            result = rt.fma(rt.exp(result), -total, given) if log else result * (given - total)
            store(out, step, result)


@rt.kernel(checked=False)
def norm_gradient_rows(
    p: Partitioning,
    x: rt.Tensor,
    grad: rt.Tensor,
    weight: rt.Tensor,
    out: rt.Tensor,
    shares: rt.Tensor,
    eps: Eps,
    centred: rt.Const[bool],
) -> None:
    """A row is measured again, since it is in cache. `shares` sum to the weight's gradient."""
    dtype, length = computed_in(x.dtype), x.shape[-1]

    def weighted(step: Region) -> Any:
        given = load(grad, step)
        return given if weight is None else given * load_columns(weight, step, dtype)

    def normals(row: Normaliser, step: Region) -> Any:
        return row.of(load(x, step))

    for cube in p:
        rows = Rows(cube, bool(p.walks()), dtype)
        row = measure(rows, x, lambda step: load(x, step), eps, centred)
        offset = rows.total(weighted) / length if centred else 0
        slope = rows.total(weighted, partial(normals, row)) / length
        for step in rows.steps():
            store(
                out,
                step,
                rt.fma(normals(row, step), -slope, weighted(step) - offset) * row.slope,
            )
            if shares is not None:
                store(shares, step, load(grad, step) * normals(row, step))


@rt.autotune(
    configs_for,
    work=lambda x, grad, out: streaming(3, x, grad, out),
    name="ops.softmax.gradient",
    writes=("out",),
)
def tuned_softmax_gradient(
    x: Any, grad: Any, out: Any, log: bool, *, m: int, n: int, planes: int
) -> None:
    softmax_gradient_rows[partitioning(x, m, n, planes, steps=None)](x, grad, out, log)


@rt.autotune(
    configs_for,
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
    m: int,
    n: int,
    planes: int,
) -> None:
    launch = norm_gradient_rows[partitioning(x, m, n, planes, steps=None)]
    launch(x, grad, weight, out, shares, eps_argument(eps), centred)


def _inputs(call: Call, x: Any, grad: Any) -> list[Any]:
    operands = [call.input("x", x), call.input("grad", grad)]
    if operands[0].shape != operands[1].shape:
        raise call.error("grad must have the shape of x")
    return operands


def softmax_gradient(y: Any, grad: Any, axis: int, log: bool) -> Any:
    """That of the input, from the result `y` and its gradient."""
    call = Call("softmax_gradient")
    operands = _inputs(call, y, grad)
    shape = operands[0].shape
    axis = call.axis(axis, len(shape) or 1)
    result, target = call.output(None, shape, operands[0].dtype)
    if 0 not in shape:
        tuned_softmax_gradient(*_axes.as_lines(call, axis, *operands, target), log)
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
        rows = [*_axes.as_lines(call, -1, *operands, *(target for _, target in outputs)), None][:4]
        tuned_norm_gradient(*rows, None if scales is None else call.bind(scales), eps, centred)
    return [result for result, _ in outputs]
