"""Launches a plan, and lets the tuner choose it."""

from __future__ import annotations

import math
from typing import Any

from rooftile.language.launch.kernel import Launcher
from rooftile.ops._arguments import computed_in, device_for, scratch, streaming
from rooftile.ops._attention.decoding import DECODE, MERGE
from rooftile.ops._attention.flash import FLASH
from rooftile.ops._attention.plans import AttentionProblem, Blocks, Runs, plans
from rooftile.runtime.device import Device
from rooftile.tile import Partitioning, Space
from rooftile.tune import Work, autotune


def _rounded(size: int) -> int:
    return 1 << (size - 1).bit_length()


def plans_for(k: Any, out: Any) -> list[Blocks | Runs]:
    *batches, queries, e = out.shape
    counts = _rounded(math.prod(batches)), _rounded(queries), _rounded(k.shape[-2])
    sizes = *counts, int(k.shape[-1]), int(e), computed_in(out.dtype).itemsize
    return plans(AttentionProblem(*sizes, device_for(out).properties))


def _configs(k: Any, out: Any) -> list[dict[str, Any]]:
    return [{"plan": plan} for plan in plans_for(k, out)]


def _work(q: Any, k: Any, v: Any, mask: Any, out: Any, causal: bool) -> Work:
    """A mask's contents are unknown, and might hide every key: only it and `out` are certain."""
    dtype, queries = computed_in(q.dtype), q.shape[-2]
    if mask is not None:
        return Work(
            bytes=streaming(0, out).bytes + streaming(0, mask).bytes / (1 + causal), dtype=dtype
        )
    keys = min(k.shape[-2], queries) if causal else k.shape[-2]
    pairs = queries * keys - (keys * (keys - 1) // 2 if causal else 0)
    flops = 2 * math.prod(out.shape[:-2]) * pairs * (q.shape[-1] + v.shape[-1])
    cached = streaming(0, k, v).bytes * keys / max(k.shape[-2], 1)
    return Work(flops=flops, bytes=streaming(0, q, out).bytes + cached, dtype=dtype)


def _flash(plan: Blocks, shape: tuple[int, ...], keys: int, d: int, device: Device) -> Launcher:
    *batches, queries, e = *shape[:-1], int(shape[-1])
    space = Space(b=math.prod(batches), m=queries, n=keys, d=d, e=e)
    p = Partitioning(space, plan.levels(d, e, device.properties)).all_dynamic()
    return FLASH[device.properties.serial_units][p]


@autotune(_configs, name="ops.attention", work=_work, writes=("out",))
def attention(
    q: Any, k: Any, v: Any, mask: Any, out: Any, scale: float, causal: bool, *, plan: Blocks | Runs
) -> None:
    """The last two axes of `mask` are whole. Others may be missing, or divide those of `out`."""
    device, shape, keys = device_for(out), out.shape, k.shape[-2]
    d, e = int(k.shape[-1]), int(shape[-1])  # each has code of its own
    if isinstance(plan, Blocks):
        launcher = _flash(plan, shape, keys, d, device)
        launcher(q, k, v, mask, out, scale, causal, plan.rows, plan.is_long(keys))
        return
    one_unit, rows = device.properties.serial_units, math.prod(shape[:-1])
    units = 1 if one_unit else device.properties.plane_dim
    if plan.parts == 1:
        DECODE[one_unit][rows, units](q, k, v, mask, out, None, scale, causal, d, e)
        return
    partials = scratch(out, (rows, plan.parts, e + 2), computed_in(q.dtype))
    DECODE[one_unit][(rows, plan.parts), units](q, k, v, mask, out, partials, scale, causal, d, e)
    MERGE[one_unit][rows, units](q, k, v, mask, out, partials, scale, causal, e)
