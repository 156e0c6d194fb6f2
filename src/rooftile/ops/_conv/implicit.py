"""Convolution as a product of weights and patches, by the matmul family's kernel."""

from __future__ import annotations

import math
from typing import Any

from rooftile import Const
from rooftile.ops._arguments import device_for, dtype_of
from rooftile.ops._conv.patches import Patches
from rooftile.ops._conv.window import AnyWindow, Window
from rooftile.ops._matmul import gpu_plans, tuned
from rooftile.ops._matmul.cpu_configs import CpuConfig
from rooftile.ops._matmul.cpu_plans import Ranking
from rooftile.ops._matmul.plan import MatmulProblem, Plan, rounded_sizes
from rooftile.tune import Work, autotune


def _problem(weights: Any, c: Any, last: bool) -> MatmulProblem:
    sizes = rounded_sizes(c.shape, weights.shape[-2 if last else -1])
    along_k = last or weights.strides[-1] == c.dtype.itemsize
    return MatmulProblem(*sizes, dtype_of(c), along_k, not last, last, device_for(c).properties)


def _packing(problem: MatmulProblem) -> list[CpuConfig]:
    """The patches are always staged, by whole vectors of 32-bit lanes."""
    ranking = Ranking.of(problem)
    in_place = problem.b_along_n and problem.a_along_k and ranking.as_is
    return ranking.blocked(
        "b" if in_place else "ab", ranking.itemsize // 4, gathers=problem.b_along_n
    )


def _configs(weights: Any, c: Any, channels_last: bool) -> list[dict[str, Plan | CpuConfig]]:
    problem = _problem(weights, c, channels_last)
    if problem.properties.serial_units:
        return [{"plan": config} for config in dict.fromkeys(_packing(problem))]
    return [{"plan": plan} for plan in dict.fromkeys(gpu_plans.plans(problem))]


def _work(x: Any, weights: Any, c: Any, window: Window) -> Work:
    return window.work(x, math.prod(weights.shape[-3:]), c, x.shape[2])


@autotune(
    _configs,
    name="ops.conv.implicit",
    work=_work,
    writes=("c",),
    ranked=True,
    sum_order=tuned.sum_order,
)
def implicit_matmul(
    x: Any,
    rows: Any,
    weights: Any,
    c: Any,
    bias: Any,
    sizes: tuple[int, ...],
    window: Const[Window],
    channels_last: bool,
    by_tap: bool,
    epilogue: Any = None,
    *,
    plan: Plan | CpuConfig,
) -> None:
    """`weights`, `c` and `bias` have the batch axes of the `Patches` that the rest describe."""
    dense = x.strides[-1] == x.dtype.itemsize
    if channels_last and isinstance(plan, CpuConfig):  # it copies whole runs, whatever the window
        window = AnyWindow(**vars(window))
    patches = Patches(x, rows, sizes, window, channels_last, by_tap, dense)
    if channels_last:
        tuned.launch(patches, weights, c, bias, epilogue, plan, weights.shape[-2])
    else:
        tuned.launch(weights, patches, c, bias, epilogue, plan, weights.shape[-1])
