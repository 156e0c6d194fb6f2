"""Ops that measure a row and then rewrite it. The passes after the first find it in cache."""

from __future__ import annotations

import math
from functools import partial
from typing import Any

import rooftile as rt
from rooftile import tile
from rooftile.ops import _axes
from rooftile.ops._arguments import Call, computed_in, device_for, listed, streaming
from rooftile.ops._rows.normalising import Eps, eps_argument, measure
from rooftile.ops._rows.passes import Rows
from rooftile.ops._tiling import Config, configs, is_small, load, partitioning, side_by_side, store
from rooftile.tile import Partitioning, Region, Tile

_PER_UNIT = 32  # elements in a GPU's unit, or twice as many where that lets a cube hold a row
_MOST_PLANES = 16  # with more, a unit would have only 64 registers


def _stored(out: Any, step: Region, values: Tile) -> Tile:
    store(out, step, values)
    return load(out, step)


@rt.function
def _softmax_of(rows: Rows, x: Any, out: Any, log: bool) -> None:
    # A GPU would mask the padding in each pass, and a CPU stops its loops there.
    fill = None if rt.device_properties().serial_units else -math.inf
    values = rows.kept(lambda step: load(x, step, fill))
    peak = rows.greatest(values)
    weights = rows.kept(lambda step: rt.exp(values(step) - peak))
    if rows.walks and rt.device_properties().serial_units and out.dtype == rows.dtype and not log:
        # From a CPU's cache, reading the exponentials back beats taking them again.
        total = rows.total(lambda step: _stored(out, step, rt.exp(values(step) - peak)))
        weights = partial(load, out)
    else:
        total = rows.total(weights)
    scale = rt.log(total) if log else 1 / total
    for step in rows.steps():
        store(out, step, values(step) - peak - scale if log else weights(step) * scale)


@rt.kernel(checked=False)
def softmax_rows(p: Partitioning, x: rt.Tensor, out: rt.Tensor, log: rt.Const[bool]) -> None:
    for cube in p:
        _softmax_of(Rows(cube, bool(p.walks()), computed_in(x.dtype)), x, out, log)


def load_columns(vector: Any, step: Region, dtype: Any) -> Any:
    return None if vector is None else tile.view(vector, "n").at(step).load().astype(dtype)


@rt.kernel(checked=False)
def norm_rows(
    p: Partitioning,
    x: rt.Tensor,
    weight: rt.Tensor,
    bias: rt.Tensor,
    out: rt.Tensor,
    eps: Eps,
    centred: rt.Const[bool],
) -> None:
    for cube in p:
        rows = Rows(cube, bool(p.walks()), computed_in(x.dtype))
        values = rows.kept(lambda step: load(x, step))
        normaliser = measure(rows, x, values, eps, centred)
        for step in rows.steps():
            result = normaliser.of(values(step))
            scale, shift = [load_columns(v, step, rows.dtype) for v in (weight, bias)]
            if scale is not None:
                result = result * scale if shift is None else rt.fma(result, scale, shift)
            elif shift is not None:
                result = result + shift
            store(out, step, result)


def _in_registers(x: Any) -> list[Config]:
    """On a GPU: cubes that hold whole rows, and so read them once. The fewest planes come first."""
    properties, length = device_for(x).properties, x.shape[-1]
    if properties.serial_units or side_by_side(x):
        return []
    plane, n = properties.plane_dim, 1 << max(length - 1, 3).bit_length()
    if n < _PER_UNIT * plane // 2:
        return [{"m": _PER_UNIT * plane // 2 // n, "n": n, "planes": 1}]
    planes = min(rt.cdiv(n, _PER_UNIT * plane), _MOST_PLANES, properties.max_units // plane)
    most = _PER_UNIT * plane * planes
    return [{"m": 1, "n": n if n <= 2 * most else most, "planes": planes}]


def configs_for(x: Any) -> list[Config]:
    # Several tiles of strided lines may be held at once, and must fit a core's scratch memory.
    across = [(32, 1024 if x.dtype.itemsize == 8 else 2048)]
    first, others = _in_registers(x), configs(x, [(1, 4096)], across, per_unit=_PER_UNIT)
    return first if first and is_small(x) else first + [c for c in others if c not in first]


@rt.autotune(
    configs_for,
    work=lambda x, out: streaming(4, x, out),
    name="ops.softmax",
    writes=("out",),
    ranked=True,
)
def tuned_softmax(x: Any, out: Any, log: bool, *, m: int, n: int, planes: int) -> None:
    softmax_rows[partitioning(x, m, n, planes, steps=None)](x, out, log)


@rt.autotune(
    configs_for,
    work=lambda x, weight, bias, out: streaming(3, x, weight, bias, out),
    name="ops.norm",
    writes=("out",),
    ranked=True,
)
def tuned_norm(
    x: Any,
    weight: Any,
    bias: Any,
    out: Any,
    eps: float,
    centred: bool,
    *,
    m: int,
    n: int,
    planes: int,
) -> None:
    p = partitioning(x, m, n, planes, steps=None)
    norm_rows[p](x, weight, bias, out, eps_argument(eps), centred)


def _softmax(name: str, x: Any, axis: int, out: Any, log: bool) -> Any:
    call = Call(name)
    source = call.input("x", x)
    axis = call.axis(axis, len(source.shape) or 1)
    result, target = call.output(out, source.shape, source.dtype, in_place="x")
    if 0 not in source.shape:
        tuned_softmax(*_axes.as_lines(call, axis, source, target), log)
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
        rows, out_rows = _axes.as_lines(call, -1, source, target)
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
