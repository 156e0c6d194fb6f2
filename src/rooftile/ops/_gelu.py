"""The Gaussian error linear unit."""

from __future__ import annotations

import math
from typing import Any

import rooftile as rt
from rooftile.ops import _axes
from rooftile.ops._arguments import Call, listed, shown, streaming
from rooftile.ops._tiling import Config, configs, load, partitioning, store
from rooftile.tile import Partitioning

_SLOPE = 2 * math.sqrt(2 / math.pi)
_FLAT = -200.0  # both forms give 0 from here down, where -inf itself would give NaN


def gelu_of(v: Any, approximate: str) -> Any:
    v = rt.where(v < _FLAT, _FLAT, v)
    if approximate == "tanh":  # (1 + tanh(u)) / 2 is 1 / (1 + exp(-2u)), which cannot cancel
        return v / (1 + rt.exp(v * rt.fma(v * v, -_SLOPE * 0.044715, -_SLOPE)))
    half = 0.5 * v
    return rt.fma(half, rt.erf(v * math.sqrt(0.5)), half)


@rt.kernel(checked=False)
def gelu_tiles(p: Partitioning, x: rt.Tensor, out: rt.Tensor, approximate: rt.Const[str]) -> None:
    for cube in p:
        store(out, cube, gelu_of(load(x, cube), approximate))


def configs_for(x: Any) -> list[Config]:
    return configs(x, along=[(1, 4096)], across=[(32, 128)], per_unit=8)


@rt.autotune(
    configs_for,
    work=lambda x, out: streaming(8, x, out),
    name="ops.gelu",
    writes=("out",),
    ranked=True,
)
def tuned_gelu(x: Any, out: Any, approximate: str, *, m: int, n: int, planes: int) -> None:
    gelu_tiles[partitioning(x, m, n, planes)](x, out, approximate)


@listed
def gelu(x: Any, approximate: str = "none", *, out: Any = None) -> Any:
    """x times the normal distribution function of x, or with "tanh" the usual approximation."""
    call = Call("gelu")
    source = call.input("x", x)
    if not isinstance(approximate, str) or approximate not in ("none", "tanh"):
        raise call.error(f'approximate must be "none" or "tanh", not {shown(approximate)}')
    result, target = call.output(out, source.shape, source.dtype, in_place="x")
    if 0 not in source.shape:
        tuned_gelu(*_axes.as_elements(call, False, source, target), approximate)
    return result
